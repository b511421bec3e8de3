"""The independent samples that a sampler draws, and the rows that represent them."""

import math
from dataclasses import replace

import numpy as np

from ..._targets import Targets
from ...samplers import Plan


class SampleIndex:
    """Presents each independent sample to a sampler as one row.

    Each sample is an interval, of length about 1, of the cumulative group weights of the rows,
    sorted by class. A draw of the sample takes the row at a random point in its interval.

    Attributes
    ----------
    targets : Targets
        One row for each sample.
    """

    def __init__(self, targets: Targets, is_identity: bool) -> None:
        weights, codes, grouping = targets.group_weights, targets.label_set_ids, targets.grouping
        self._is_identity = is_identity or bool((weights == 1).all())
        self.targets, self._images_per_sample = targets, 1.0
        if self._is_identity:
            return
        self._rows = np.lexsort((grouping.duplicate_ids, grouping.group_ids, codes))
        self._row_ends = weights[self._rows].cumsum()
        totals = np.bincount(codes, weights)
        counts = np.where(totals > 0, np.maximum(np.rint(totals), 1), 0).astype(int)
        self._lengths = np.repeat(totals / np.maximum(counts, 1), counts)
        self._ends = self._lengths.cumsum()
        self._images_per_sample = targets.n_images / len(self._ends)
        self.targets = targets.select_rows(self._find_rows(self._ends - self._lengths / 2))
        if targets.weights is not None:
            integral = np.append(0, (weights * targets.weights)[self._rows].cumsum())
            at_ends = np.interp(self._ends, np.append(0, self._row_ends), integral)
            means = np.diff(at_ends, prepend=0) / self._lengths
            self.targets = replace(self.targets, weights=means)

    def extend_plan(self, plan: Plan, batch_size: int) -> Plan:
        """Return a plan over the samples whose epochs have one draw for each distinct image."""
        if self._is_identity:
            return plan
        # A sampler that composes whole batches keeps them aligned.
        multiple = batch_size if plan.epoch_size % batch_size == 0 else 1
        size = multiple * max(1, round(plan.epoch_size * self._images_per_sample / multiple))
        n_draws = math.ceil(size / plan.epoch_size)

        def draw_epoch(progress: float) -> np.ndarray:
            return np.concatenate([plan.draw(progress) for _ in range(n_draws)])[:size]

        return replace(plan, draw=draw_epoch, epoch_size=size)

    def draw_rows(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a random row of each of `samples`."""
        if self._is_identity:
            return samples
        # The margin keeps rounding from reaching into the next class.
        offsets = rng.uniform(1e-6, 1 - 1e-6, len(samples))
        return self._find_rows(self._ends[samples] - offsets * self._lengths[samples])

    def _find_rows(self, points: np.ndarray) -> np.ndarray:
        return self._rows[np.searchsorted(self._row_ends, points)]
