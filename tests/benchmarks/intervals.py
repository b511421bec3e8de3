"""Coverage of `long_tail_report`'s 95% intervals on simulated test sets with groups."""

import numpy as np

from ..helpers.grouped_predictions import SETTINGS, measure_coverage
from .common import print_row

SET_COUNT = 400


def print_coverage(bench, is_multilabel):
    print_row("Test set", "Recall", "Without groups", "Summary", "Width", "By class")
    for name, setting in SETTINGS.items():
        rng = np.random.default_rng(bench.seeds[0])
        result = measure_coverage(setting, SET_COUNT, rng, is_multilabel=is_multilabel)
        ungrouped = measure_coverage(
            setting, SET_COUNT // 2, rng, is_multilabel=is_multilabel, use_groups=False
        )
        summary = ["-"] * 2 if is_multilabel else [f"{result.summary:.1%}", f"{result.width:.2f}"]
        print_row(
            name, setting.recall, f"{ungrouped.by_class:.1%}", *summary, f"{result.by_class:.1%}"
        )


def measure_labels(bench):
    print_coverage(bench, is_multilabel=False)


def measure_tags(bench):
    print_coverage(bench, is_multilabel=True)


PARTS = [measure_labels, measure_tags]
