"""Recall and false alarms of each class, on weighted held-out rows."""

import numpy as np
import torch

from .._cross_validation import ScoredRows
from .._utils.rows import split_rows_by_class
from ._decision import ThresholdDecision

#: The recalls at which a trade-off curve is kept.
RECALLS = np.linspace(0, 1, 101)


def compute_rates(
    decision: ThresholdDecision, scored: ScoredRows, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted fraction of each class's rows that select it, and of the other rows."""
    class_count = scored.class_count
    is_covered, false_alarms = np.zeros(len(weights), dtype=bool), np.zeros(class_count)
    for indices, probabilities in scored.iterate_probabilities():
        sets = decision.compute_sets(probabilities, scored.in_distribution_scores[indices])
        label_cells = np.arange(len(indices)), scored.codes[indices]
        is_covered[indices], sets[label_cells] = sets[label_cells], False
        false_alarms += weights[indices] @ sets
    totals = np.bincount(scored.codes, weights, class_count)
    covered = np.bincount(scored.codes, weights * is_covered, class_count)
    with np.errstate(invalid="ignore"):
        return covered / totals, (false_alarms / (totals.sum() - totals)).clip(0, 1)


def compute_false_alarm_curves(scored: ScoredRows, weights: np.ndarray) -> np.ndarray:
    """Return, for each class, the lowest false-alarm rate that reaches each of `RECALLS`."""
    ascending = torch.from_numpy(_find_recall_thresholds(scored, weights)).flip(1)
    histograms = torch.zeros(scored.class_count, len(RECALLS) + 1, dtype=torch.float64)
    for indices, probabilities in scored.iterate_probabilities():
        # A row is no false alarm for its own class.
        probabilities[np.arange(len(indices)), scored.codes[indices]] = -np.inf
        columns = torch.from_numpy(probabilities).T.contiguous()
        passed_counts = torch.searchsorted(ascending, columns, right=True)
        row_weights = torch.from_numpy(weights[indices]).expand_as(columns)
        histograms.scatter_add_(1, passed_counts, row_weights)
    totals = np.bincount(scored.codes, weights, scored.class_count)
    negatives = np.where((totals > 0) & (totals < totals.sum()), totals.sum() - totals, np.nan)
    return (histograms.numpy()[:, :0:-1].cumsum(1) / negatives[:, None]).clip(0, 1)


def _find_recall_thresholds(scored: ScoredRows, weights: np.ndarray) -> np.ndarray:
    """Return the highest threshold that reaches each of `RECALLS`, a row for each class."""
    thresholds = np.full((scored.class_count, len(RECALLS)), np.inf)
    for code, indices in enumerate(split_rows_by_class(scored.codes)):
        if len(indices):
            indices = indices[np.argsort(-scored.label_probabilities[indices])]
            recalls = weights[indices].cumsum() / weights[indices].sum()
            ranks = np.searchsorted(recalls, RECALLS[1:] - 1e-9)
            thresholds[code, 1:] = scored.label_probabilities[indices[ranks]]
    return thresholds
