"""The chart of a tagger's scores."""

from typing import Any

import numpy as np

from .._targets import split_head_and_tail
from ..metrics import TagReport, long_tail_report
from ._axes import fit_tick_labels, resolve_axes, set_class_ticks, set_percent_format

_MARKERS = {"precision": "^", "recall": "v", "average_precision": "o"}


def select_tested_classes(report: Any) -> dict[str, np.ndarray]:
    """Return `report.per_class`, without the classes that have no test row."""
    is_tested = report.per_class["test_count"] > 0
    return {name: column[is_tested] for name, column in report.per_class.items()}


def tag_scores(
    y_true: Any,
    y_pred: Any,
    train_counts: Any,
    *,
    groups: Any = None,
    y_proba: Any = None,
    ax: Any = None,
) -> Any:
    """Draw each tag's precision, recall and average precision, from head to tail.

    Each tag is named with its training count. Tags that `y_true` lacks are left out.

    Parameters
    ----------
    y_true, y_pred, train_counts, groups, y_proba
        As in `sklt.metrics.long_tail_report`. Average precision needs `y_proba`.
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> from sklt.plot import tag_scores
    >>> y, predicted = [["sea", "ship"], ["sea"], []], [["sea"], ["sea"], []]
    >>> tag_scores(y, predicted, {"sea": 90, "ship": 4}).get_xticklabels()[1].get_text()
    'ship (4)'
    """
    report = long_tail_report(y_true, y_pred, train_counts, groups=groups, y_proba=y_proba)
    if not isinstance(report, TagReport):
        raise ValueError("tag_scores requires multi-label y_true. Use class_accuracy.")
    columns = select_tested_classes(report)
    tail = split_head_and_tail(report.per_class["train_count"])[1]
    is_tail = np.isin(columns["class"], report.per_class["class"][tail])
    ax, positions = resolve_axes(ax, 8, 4.5), np.arange(len(is_tail))
    is_small, ends = len(positions) <= 40, (-0.5, len(positions) - 0.5)
    size = 36 if is_small else 8
    for shift, (name, marker) in zip((-0.2, 0.2, 0), _MARKERS.items()):
        if name in columns:
            label = f"{name.replace('_', ' ')} {report.summary[name]:.0%}"
            ax.scatter(positions + shift, columns[name], size, marker=marker, label=label)
    if is_tail.any():
        start = positions[is_tail][0] - 0.5
        ax.axvspan(start, ends[1], color="0.93", zorder=0, label="tail (rarest third)")
    ax.set(xlabel="tag (training images)", xlim=ends, ylim=(-0.03, 1.03), axisbelow=True)
    ax.grid(is_small, axis="x")
    names = [f"{tag} ({count:,})" for tag, count in zip(columns["class"], columns["train_count"])]
    set_class_ticks(ax.xaxis, names)
    set_percent_format(ax.yaxis)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize="small")
    fit_tick_labels(ax)
    return ax
