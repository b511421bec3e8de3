"""Samplers that change how often a class or a row is drawn."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import brentq

from .._targets import effective_number
from .._utils.params import check_number, check_weights, resolve_per_class
from ._base import Plan, Sampler, TrainingSet


class PowerSampler(Sampler):
    """Draw a class in proportion to a power of its count.

    Parameters
    ----------
    q : float, default=0.5
        1 is a plain shuffle, 0.5 square-root sampling, 0 class-balanced
        sampling and -1 reversed sampling.
    random_state : int, RandomState or None, default=None
        Seeds the draws. In a classifier, None follows the classifier's seed.

    References
    ----------
    B. Kang et al., "Decoupling Representation and Classifier for Long-Tailed Recognition",
    ICLR 2020.

    Examples
    --------
    >>> from sklt.samplers import PowerSampler
    >>> PowerSampler(q=0.5).class_probabilities([900, 100])
    array([0.75, 0.25])
    """

    takes_tags = True
    depends_on_rows = False

    def __init__(self, q: float = 0.5, random_state: Any = None) -> None:
        self.q = q
        self.random_state = random_state

    def class_mass(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return counts ** check_number("q", self.q)

    def plan(self, data: TrainingSet) -> Plan:
        return _make_shuffle_plan(data) if self.q == 1 else super().plan(data)

    def plan_tags(self, data: TrainingSet) -> Plan:
        return _make_shuffle_plan(data) if self.q == 1 else super().plan_tags(data)


def _make_shuffle_plan(data: TrainingSet) -> Plan:
    n_rows = data.y.shape[0]
    fractions = np.full(n_rows, 1 / n_rows)
    return Plan(lambda _: fractions, lambda _: data.rng.permutation(n_rows), n_rows)


class EffectiveNumberSampler(Sampler):
    """Weight a row by the inverse of its class's effective number of samples.

    Parameters
    ----------
    beta : float, default=0.9999
        From 0, which keeps the class distribution, towards 1, which balances it.
    random_state : int, RandomState or None, default=None
        Seeds the draws. In a classifier, None follows the classifier's seed.

    References
    ----------
    Y. Cui et al., "Class-Balanced Loss Based on Effective Number of Samples", CVPR 2019.

    Examples
    --------
    >>> from sklt.samplers import EffectiveNumberSampler
    >>> EffectiveNumberSampler(beta=0.999).class_probabilities([900, 100]).round(2)
    array([0.59, 0.41])
    """

    takes_tags = True

    def __init__(self, beta: float = 0.9999, random_state: Any = None) -> None:
        self.beta = beta
        self.random_state = random_state

    def class_mass(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return counts / effective_number(counts, self.beta)


class ProgressiveSampler(Sampler):
    """Move from the data's class distribution to a balanced one over the epochs.

    `fit_resample` draws from the final, balanced distribution.

    Parameters
    ----------
    random_state : int, RandomState or None, default=None
        Seeds the draws. In a classifier, None follows the classifier's seed.

    References
    ----------
    B. Kang et al., "Decoupling Representation and Classifier for Long-Tailed Recognition",
    ICLR 2020.

    Examples
    --------
    >>> from sklt.samplers import ProgressiveSampler
    >>> ProgressiveSampler().class_probabilities([900, 100], progress=0.5)
    array([0.7, 0.3])
    """

    takes_tags = True

    def class_mass(self, counts: np.ndarray, progress: float) -> np.ndarray:
        return (1 - progress) * counts / counts.sum() + progress / len(counts)

    def row_mass(self, tags: sparse.csr_array, progress: float) -> np.ndarray:
        return (1 - progress) / tags.shape[0] + progress * super().row_mass(tags, 1.0)


class WeightedSampler(Sampler):
    """Draw rows in proportion to user-defined weights.

    Parameters
    ----------
    weights : dict, callable, array-like or None, default=None
        The weight of a row: by its label, from a function of `y`, or one for
        each row (which cannot follow the folds of a cross-validation).
        None is the inverse of its class's count.
    num_samples : int or None, default=None
        Draws in an epoch. None is the number of rows.
    replacement : bool, default=True
        Whether a row can be drawn twice in an epoch.
    random_state : int, RandomState or None, default=None
        Seeds the draws. In a classifier, None follows the classifier's seed.

    Examples
    --------
    >>> from sklt.samplers import WeightedSampler
    >>> WeightedSampler({"cat": 1, "lynx": 3}).class_probabilities({"cat": 900, "lynx": 100})
    array([0.75, 0.25])
    """

    takes_tags = True

    def __init__(
        self,
        weights: Any = None,
        num_samples: int | None = None,
        replacement: bool = True,
        random_state: Any = None,
    ) -> None:
        self.weights = weights
        self.num_samples = num_samples
        self.replacement = replacement
        self.random_state = random_state

    @property
    def depends_on_rows(self) -> bool:  # type: ignore[override]
        is_by_class = self.weights is None or hasattr(self.weights, "keys")
        return not is_by_class or self.num_samples is not None

    def _compute_class_weights(
        self, classes: np.ndarray, counts: np.ndarray, progress: float
    ) -> np.ndarray:
        codes = np.repeat(np.arange(len(classes)), counts.astype(int))
        weights = self._resolve_row_weights(classes[codes])
        return np.bincount(codes, self._compute_inclusion_fractions(weights))

    def plan(self, data: TrainingSet) -> Plan:
        return self._make_weighted_plan(self._resolve_row_weights(data.y), data.rng)

    def plan_tags(self, data: TrainingSet) -> Plan:
        if hasattr(self.weights, "keys"):
            raise ValueError(
                "WeightedSampler does not support weights by tag. For multi-label y, set weights "
                "to one value for each row, or to a function of the label matrix."
            )
        if self.weights is None:
            return self._make_weighted_plan(PowerSampler(q=0).row_mass(data.y, 1.0), data.rng)
        return self._make_weighted_plan(self._check_user_weights(data.y), data.rng)

    def _make_weighted_plan(self, weights: np.ndarray, rng: np.random.Generator) -> Plan:
        n_rows, weights = len(weights), weights / weights.sum()
        fractions, size = self._compute_inclusion_fractions(weights), self._get_epoch_size(n_rows)

        def draw(progress: float) -> np.ndarray:
            if self.replacement:
                rows = np.repeat(np.arange(n_rows), rng.multinomial(size, weights))
            else:
                # The largest random keys are a weighted sample (Efraimidis and Spirakis 2006).
                keys = weights / rng.exponential(size=n_rows)
                rows = np.argpartition(-keys, size - 1)[:size]
            return rng.permutation(rows)

        return Plan(lambda progress: fractions, draw, size)

    def _get_epoch_size(self, n_rows: int) -> int:
        if self.num_samples is None:
            return n_rows
        return check_number("num_samples", self.num_samples, 1, integer=True)

    def _resolve_row_weights(self, y: np.ndarray) -> np.ndarray:
        if self.weights is None or hasattr(self.weights, "keys"):
            classes, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
            by_class = 1 / counts if self.weights is None else self.weights
            weights = resolve_per_class("weights", by_class, classes)[codes]
        else:
            weights = self._check_user_weights(y)
        return weights / weights.sum()

    def _check_user_weights(self, y: Any) -> np.ndarray:
        by_row = self.weights(y) if callable(self.weights) else self.weights
        return check_weights("weights", by_row, y.shape[0], "row")

    def _compute_inclusion_fractions(self, weights: np.ndarray) -> np.ndarray:
        if self.replacement:
            return weights
        size, available = self._get_epoch_size(len(weights)), np.count_nonzero(weights)
        if size > available:
            raise ValueError(
                f"Cannot draw {size} rows without replacement from the {available} "
                "whose weight is above 0. Lower num_samples or set replacement=True."
            )
        if size == available:
            return (weights > 0) / size

        # Without replacement, a row's inclusion probability is about 1 − exp(−t · weight),
        # with t such that the probabilities sum to `size` (Rosén 1997).
        def compute_inclusion(log_time: float) -> np.ndarray:
            return -np.expm1(-np.exp(log_time) * weights)

        log_time = brentq(lambda t: compute_inclusion(t).sum() - size, -1, 700)
        return compute_inclusion(log_time) / size
