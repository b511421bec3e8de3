"""Simulated predictions whose errors are correlated within groups."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from sklt.metrics import long_tail_report


class Setting(NamedTuple):
    group_counts: list[int]
    recall: float
    correlation: float
    groups_span_classes: bool = False


class Coverage(NamedTuple):
    summary: float
    by_class: float
    width: float


SETTINGS = {
    "40 and 20 groups, identical frames": Setting([40, 20], 0.7, 1),
    "3 groups in each of 2 classes, identical frames": Setting([3, 3], 0.8, 1),
    "3 to 7 groups in 5 classes, correlated frames": Setting([7, 6, 5, 4, 3], 0.9, 0.6),
    "3 groups in each of 30 classes, identical frames": Setting([3] * 30, 0.6, 1),
    "1 group in each of 30 classes, identical frames": Setting([1] * 30, 0.7, 1),
    "4 groups that span 6 classes, identical frames": Setting([4] * 6, 0.7, 1, True),
    "20 groups that span up to 4 classes, correlated frames": Setting(
        [20, 12, 7, 3], 0.8, 0.6, True
    ),
    "30 groups that span 4 classes, independent frames": Setting([30] * 4, 0.8, 0, True),
}


def simulate_predictions(setting, rng):
    """Return true labels, predicted labels and groups, with 1 to 40 frames for each sample."""
    counts = setting.group_counts
    y = np.repeat(np.arange(len(counts)), counts)
    groups = np.arange(len(y))
    if setting.groups_span_classes:
        groups = np.concatenate([np.arange(count) for count in counts])
    frame_counts = np.exp(rng.uniform(0, np.log(41), len(y))).astype(int)
    y, groups = y.repeat(frame_counts), groups.repeat(frame_counts)
    shared, own = rng.normal(size=groups.max() + 1)[groups], rng.normal(size=len(y))
    difficulty = np.sqrt(setting.correlation) * shared + np.sqrt(1 - setting.correlation) * own
    return y, np.where(difficulty < ndtri(setting.recall), y, (y + 1) % len(counts)), groups


def convert_to_tags(labels, n_classes):
    """Return one tag for each label, and a last tag that every row has."""
    return np.column_stack([np.eye(n_classes)[labels], np.ones(len(labels))])


def measure_coverage(setting, set_count, rng, *, is_multilabel=False, use_groups=True):
    """Return the coverage of the worst summary interval and of the classes' intervals."""
    n_classes, summaries, by_class = len(setting.group_counts), [], []
    train_counts = {index: 200 // (index + 1) for index in range(n_classes + is_multilabel)}
    for _ in range(set_count):
        *labels, groups = simulate_predictions(setting, rng)
        if is_multilabel:
            labels = [convert_to_tags(part, n_classes) for part in labels]
        report = long_tail_report(*labels, train_counts, groups=groups if use_groups else None)
        low, high = (report.per_class[bound][:n_classes] for bound in ("low", "high"))
        by_class.append((low <= setting.recall) & (setting.recall <= high))
        if not is_multilabel:
            names = ("balanced_accuracy", "head_accuracy", "tail_accuracy")
            summaries.append([report.intervals[name] for name in names])
    if is_multilabel:
        return Coverage(np.nan, np.mean(by_class), np.nan)
    low, high = np.transpose(summaries)
    is_covered = (low <= setting.recall) & (setting.recall <= high)
    return Coverage(is_covered.mean(1).min(), np.mean(by_class), (high - low)[0].mean())
