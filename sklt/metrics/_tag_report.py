"""The report on a multi-label test set."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from .._targets import Tags, compute_nanmean
from ._base import BaseReport
from ._intervals import GroupedRecalls, compute_group_weights, read_group_ids
from ._mistakes import find_tag_mistakes
from ._recalls import count_classes, reorder_columns, select_head_and_tail
from ._tables import Table, format_interval, format_percent, make_class_table, make_table

_SUBSETS = {"": "all tags", "head_": "head (commonest third)", "tail_": "tail (rarest third)"}
_METRICS = {
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "average_precision": "average precision",
}


@dataclass(repr=False)
class TagReport(BaseReport):
    """What `long_tail_report` returns for tags. It prints as text, and as tables in a notebook.

    Parameters
    ----------
    summary : dict
        `precision`, `recall`, `f1` and, given probabilities, `average_precision`: each the
        mean over the tags that were tested, and with `head_` or `tail_` over a third of them.
        There, a tag that is never predicted has a precision of 0.
    per_class : dict of ndarray
        Columns, commonest tag first, ready for `pandas.DataFrame`. `low` and `high` are
        the interval of the recall. With `groups`, `test_count` counts groups.
    confidence : float
        The confidence level of that interval.
    confusion : ndarray of shape (n_tags, 4) or None, default=None
        Each tag's true positive, false negative, false positive and true negative images.
    mistakes : list, default=[]
        The most confident mistakes, at most one for each group, for `to_html`.
    is_grouped : bool, default=False
        Whether the report was computed with `groups`.
    y_pred, y_proba : ndarray or None, default=None
        From `cross_val_report`, the out-of-fold predictions for every row.
    unscored_rows : list of int, default=[]
        From `cross_val_report`, the rows that no fold could test.

    Examples
    --------
    >>> from sklt.metrics import long_tail_report
    >>> y_true, y_pred = [["sea", "ship"], ["sea", "ship"], []], [["sea", "ship"], ["sea"], []]
    >>> long_tail_report(y_true, y_pred, {"sea": 90, "ship": 4}).summary["tail_recall"]
    0.5
    """

    summary: dict[str, float]
    per_class: dict[str, np.ndarray]
    confidence: float

    def _make_tables(self) -> tuple[Table, Table]:
        overall, classes = {"": list(_SUBSETS.values())}, {}
        for name, title in _METRICS.items():
            if name in self.summary:
                overall[title] = [format_percent(self.summary[key + name]) for key in _SUBSETS]
                classes[title] = map(format_percent, self.per_class[name])
        intervals = map(format_interval, self.per_class["low"], self.per_class["high"])
        classes[f"recall's {self.confidence:.0%} interval"] = intervals
        return make_table(overall), make_class_table(self.per_class, "tag", classes)

    def _make_note(self) -> str:
        return "Each tag weighs the same in the means. Precision at test prevalence."


def make_tag_report(
    y_true: Any, y_pred: Any, train_counts: Any, groups: Any, y_proba: Any, confidence: float
) -> TagReport:
    trained = count_classes(train_counts)
    classes = np.array(list(trained))
    truth = Tags.from_extended_classes(classes, y_true, None, "y_true")
    predicted = Tags.from_known_classes(classes, y_pred, len(truth), "y_pred").original_labels
    if np.isnan(predicted.data).any():
        raise ValueError("y_pred has NaN, but only y_true may have unknown labels.")
    # A tag that was never trained on is never predicted.
    n_unseen = len(truth.classes) - len(classes)
    predicted.resize(truth.y.shape)
    if truth.unknown is not None:
        predicted -= predicted * truth.unknown
    if not truth.y.nnz:
        raise ValueError("No image in y_true has a tag. At least one positive is required.")
    group_ids, (rows, codes) = read_group_ids(groups, len(truth)), truth.y.nonzero()
    grouped = GroupedRecalls(codes, group_ids[rows], predicted[rows, codes], len(truth.classes))
    # Precision depends on prevalence, so a group's weight is shared by all of its rows: one
    # positive and one negative sample for each camera would put every tag at 50%.
    weights = compute_group_weights(group_ids)
    truth, n_true, recall = replace(truth, weights=weights), grouped.sample_counts, grouped.recalls
    with np.errstate(invalid="ignore"):
        precision = (weights @ (truth.y * predicted)) / (weights @ predicted)
        f1 = 2 * precision * recall / (precision + recall)
    f1[np.fmax(precision, recall) == 0] = 0
    metrics = {"precision": precision, "recall": recall, "f1": f1}
    if y_proba is not None:
        y_proba = reorder_columns(y_proba, classes).astype(float)
        if y_proba.shape != (len(truth), len(classes)) or np.isnan(y_proba).any():
            raise ValueError(
                f"y_proba must hold a number for each of {len(truth)} rows and {len(classes)} "
                f"tags, as from predict_proba. Its shape is {y_proba.shape}."
            )
        scores = np.pad(y_proba, [(0, 0), (0, n_unseen)])
        metrics["average_precision"] = truth.compute_average_precisions(scores)

    counts = np.pad(list(trained.values()), (0, n_unseen))
    subsets = [np.arange(len(counts)), *select_head_and_tail(counts, recall)]
    summary = {
        prefix + name: compute_nanmean(np.where(n_true > 0, np.nan_to_num(values), np.nan)[subset])
        for prefix, subset in zip(_SUBSETS, subsets)
        for name, values in metrics.items()
    }
    low, high = grouped.compute_class_intervals(confidence)
    columns = {"class": truth.classes, "train_count": counts, "test_count": n_true, **metrics}
    order = np.argsort(-counts, kind="stable")
    per_class = {name: v[order] for name, v in (columns | {"low": low, "high": high}).items()}
    report = TagReport(summary, per_class, confidence, is_grouped=groups is not None)
    report.confusion = _count_outcomes(truth, predicted)[order]
    report.mistakes = find_tag_mistakes(truth, predicted[:, : len(classes)], y_proba, group_ids)
    return report


def _count_outcomes(truth: Tags, predicted: sparse.csr_array) -> np.ndarray:
    """Return each tag's true positives, false negatives, false positives and true negatives."""
    n_known = len(truth) - (0 if truth.unknown is None else truth.unknown.count_nonzero(0))
    true_positives = (truth.y * predicted).count_nonzero(0)
    false_positives = predicted.count_nonzero(0) - true_positives
    true_negatives = n_known - truth.counts - false_positives
    return np.c_[true_positives, truth.counts - true_positives, false_positives, true_negatives]
