"""The scores by which strategies are compared, on pooled out-of-fold outputs."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.metaestimators import available_if

from .._targets import compute_nanmean
from ..metrics import long_tail_report
from ._chunks import Outputs
from ._out_of_fold import CrossValidation

# Bounds the memory of the repeated rows, as a multiple of the row count.
_MAX_EXPANSION = 4
_LABEL_COLUMNS = ("balanced_accuracy", "head_accuracy", "tail_accuracy")
_TAG_COLUMNS = ("average_precision", "head_average_precision", "tail_average_precision")


class ComparisonMetric:
    """Balanced accuracy, or mean average precision for tags, on the held-out rows.

    A score is a function of the outputs for those rows, and of `indices` into them.

    Attributes
    ----------
    columns : tuple of str
        The name of the default score, then of its means over the head and the tail classes.
    targets : Targets
        Those of the held-out rows, with weights that sum to 1 over each independent sample.
    """

    def __init__(self, data: CrossValidation) -> None:
        targets, rows = data.targets, data.rows
        self.columns = _TAG_COLUMNS if targets.is_multilabel else _LABEL_COLUMNS
        weights = data.compute_weights(rows)
        self.targets: Any = replace(targets.select_rows(rows), weights=weights)
        self._y_true = np.asarray(data.y)[rows]
        self._sample_ids = data.grouping.compute_sample_ids(targets.strata)[rows]
        self._sample_counts = targets.sample_counts
        self._repeats = _compute_repeats(weights, self._sample_ids)

    def compute_score(self, outputs: Outputs, indices: np.ndarray) -> float:
        """Return the default score, without input checks, which would slow the bootstrap."""
        targets = self.targets
        if targets.is_multilabel:
            return targets.select_rows(indices).compute_score(outputs["predict_proba"][indices])
        codes, weights = targets.y[indices], targets.weights[indices]
        is_correct = outputs["predict"][indices] == targets.classes[codes]
        with np.errstate(invalid="ignore"):
            recalls = np.bincount(codes, weights * is_correct) / np.bincount(codes, weights)
        return compute_nanmean(recalls)

    def apply_scorer(self, scorer: Any, outputs: Outputs, indices: np.ndarray) -> float:
        """Return a scikit-learn scorer's value on rows repeated in proportion to their weights."""
        indices = np.repeat(indices, self._repeats[indices])
        classifier = _PrecomputedClassifier(outputs, (self.targets.classes, self._sample_counts))
        return scorer(classifier, indices, self._y_true[indices])

    def summarize_outputs(self, outputs: Outputs) -> dict[str, float]:
        """Return the figures of `long_tail_report` that a comparison shows."""
        is_multilabel = self.targets.is_multilabel
        summary = long_tail_report(
            self.targets.original_labels,
            outputs["predict"],
            dict(zip(self.targets.classes.tolist(), self._sample_counts.round())),
            groups=self._sample_ids,
            y_proba=outputs["predict_proba"] if is_multilabel else None,
        ).summary
        names = (*self.columns, "f1", "tail_f1") if is_multilabel else self.columns
        return {name: summary[name] for name in names}


class _PrecomputedClassifier(ClassifierMixin, BaseEstimator):
    """Returns stored outputs to a scorer, which requires a classifier. `X` holds row indices."""

    def __init__(self, outputs: Outputs, classes_and_counts: tuple[np.ndarray, np.ndarray]) -> None:
        self.outputs, self.classes_and_counts = outputs, classes_and_counts
        self.classes_, self.class_counts_ = classes_and_counts

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.outputs["predict"][X]

    @available_if(lambda self: "predict_proba" in self.outputs)
    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return self.outputs["predict_proba"][X]


def _compute_repeats(weights: np.ndarray, sample_ids: np.ndarray) -> np.ndarray:
    """Return integers in proportion to `weights`, with the same total for every sample."""
    scale = round(min(1 / weights.min(), _MAX_EXPANSION / weights.mean()))
    order, repeats = np.argsort(sample_ids, kind="stable"), np.empty(len(weights), dtype=int)
    repeats[order] = np.diff(np.round(scale * weights[order].cumsum()), prepend=0)
    return repeats
