"""Repeat factor sampling, for multi-label and single-label targets."""

from typing import Any

import numpy as np
from scipy import sparse

from .._utils.params import check_number
from ._base import Sampler


class RepeatFactorSampler(Sampler):
    """Repeat an image by the rarest of its tags, or by its class.

    A row's weight is the largest of `max(1, sqrt(threshold / f))` over its tags, where `f` is
    the fraction of the images that have the tag. A row with no tag has weight 1.

    Parameters
    ----------
    threshold : float or None, default=None
        The frequency below which a tag is repeated. None is the mean frequency.
    random_state : int, RandomState or None, default=None
        Seeds the draws. In an estimator, None follows the estimator's seed.

    References
    ----------
    A. Gupta et al., "LVIS: A Dataset for Large Vocabulary Instance Segmentation", CVPR 2019.

    Examples
    --------
    >>> from sklt.samplers import RepeatFactorSampler
    >>> RepeatFactorSampler(threshold=0.4).class_probabilities([900, 100]).round(2)
    array([0.82, 0.18])
    """

    takes_tags = True

    def __init__(self, threshold: float | None = None, random_state: Any = None) -> None:
        self.threshold = threshold
        self.random_state = random_state

    def _compute_repeat_factors(self, fractions: np.ndarray) -> np.ndarray:
        threshold = fractions.mean() if self.threshold is None else self.threshold
        return np.sqrt(check_number("threshold", threshold, 0, 1, above=True) / fractions).clip(1)

    def class_mass(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return counts * self._compute_repeat_factors(counts / counts.sum())

    def row_mass(self, tags: sparse.csr_array, progress: float) -> np.ndarray:
        counts, entries, weights = tags.sum(0), tags.tocoo(), np.ones(tags.shape[0])
        factors = np.ones(len(counts))
        factors[counts > 0] = self._compute_repeat_factors(counts[counts > 0] / len(weights))
        np.maximum.at(weights, entries.row, factors[entries.col])
        return weights
