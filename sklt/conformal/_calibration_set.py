"""Conformal quantiles of scores whose independent unit is the group."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

#: In floating point, (1 - 0.9) * 10 is below 1.
TOLERANCE = 1e-9


@dataclass(frozen=True)
class CalibrationSet:
    """Held-out rows, with their class indices, groups and weights.

    The weights sum to 1 over each sample: the rows of one class in one group.
    """

    codes: np.ndarray
    group_ids: np.ndarray
    weights: np.ndarray

    def select_rows(self, indices: np.ndarray) -> Self:
        return type(self)(self.codes[indices], self.group_ids[indices], self.weights[indices])

    def count_groups(self) -> int:
        """Return the number of groups. Those with the same near-duplicates count once."""
        return min(len(np.unique(self.group_ids)), int(self.weights.sum() + 1e-6))

    def count_effective_groups(self) -> float:
        """Return Kish's effective sample size of the groups, when classes weigh equally."""
        return float(1 / ((self.weights * self._sample_weights) @ self._group_weights))

    def find_threshold(self, scores: np.ndarray, miss_rate: float) -> float:
        """Return the score that at most `miss_rate` of a new group's rows fall below, on average.

        Classes weigh equally. This is conformal risk control: the new group is counted as
        missed entirely. For n groups of one row, it is the usual rank miss_rate·(n + 1).
        """
        order, new_weight = np.argsort(scores), 1 / self.count_effective_groups()
        weights = (self.weights * self._sample_weights)[order]
        # The new group resembles those near the threshold, which are often of a rare class.
        # The lower bound keeps the miss rate on these rows within `miss_rate` as well.
        correction = np.maximum(self._group_weights[order], miss_rate * new_weight)
        risks = weights.cumsum() - weights + correction
        max_risk = miss_rate * (1 + new_weight) + TOLERANCE
        rank = np.searchsorted(np.maximum.accumulate(risks), max_risk)
        return float(scores[order[max(int(rank) - 1, 0)]])

    def find_order_statistic(self, scores: np.ndarray, rank: int) -> float:
        """Return the highest score below which the rows weigh at most `rank - 1` samples."""
        order = np.argsort(scores)
        return float(scores[order[np.searchsorted(self.weights[order].cumsum(), rank - 1 + 1e-6)]])

    @cached_property
    def _sample_weights(self) -> np.ndarray:
        """The weight of each row's sample, when the classes have equal weights that sum to 1."""
        sample_counts = np.bincount(self.codes, self.weights)
        return 1 / (sample_counts[self.codes] * np.count_nonzero(sample_counts))

    @cached_property
    def _group_weights(self) -> np.ndarray:
        """The weight of each row's group: the sum over its samples."""
        pairs = self.group_ids * (self.codes.max() + 1) + self.codes
        rows = np.unique(pairs, return_index=True)[1]
        return np.bincount(self.group_ids[rows], self._sample_weights[rows])[self.group_ids]
