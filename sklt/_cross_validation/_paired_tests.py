"""Paired comparisons of models on the same rows: a bootstrap and a permutation test."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import t as student_t

from .._targets import Targets
from .._utils.rows import factorize, split_rows_by_class
from ._chunks import Outputs

_RESAMPLE_COUNT = 200
#: From a model's outputs, and indices into them, to its score.
type Score = Callable[[Outputs, np.ndarray], float]


def compute_interval_margins(
    score: Score, models: Sequence[Outputs], targets: Targets, rng: np.random.Generator
) -> np.ndarray:
    """Return the half-width of a 95% interval for each model's score minus the first's.

    It resamples whole groups, stratified by each group's rarest class.
    """
    codes, group_ids = targets.strata, targets.grouping.group_ids
    by_rarity = np.lexsort([codes, np.bincount(codes, targets.weights).round(6)[codes]])
    rarest_codes = codes[by_rarity[np.unique(group_ids[by_rarity], return_index=True)[1]]]
    strata = split_rows_by_class(factorize(rarest_codes.tolist()))
    groups, sizes = np.concatenate(strata), np.array([len(stratum) for stratum in strata])
    starts, lengths = np.repeat(sizes.cumsum() - sizes, sizes), np.repeat(sizes, sizes)
    scores = np.zeros((_RESAMPLE_COUNT, len(models)))
    for resample in range(_RESAMPLE_COUNT if len(models) > 1 else 0):
        draw_counts = np.bincount(groups[starts + rng.integers(lengths)], minlength=len(groups))
        indices = np.repeat(np.arange(len(group_ids)), draw_counts[group_ids])
        scores[resample] = [score(model, indices) for model in models]
    # With few groups, the bootstrap underestimates the variance, and that estimate is noisy.
    degrees_of_freedom = max(1, len(groups) - len(strata))
    errors = (scores - scores[:, :1]).std(0) * np.sqrt(len(groups) / degrees_of_freedom)
    return student_t.ppf(0.975, degrees_of_freedom) * errors


def is_significantly_better(
    score: Score, first: Outputs, second: Outputs, targets: Targets, rng: np.random.Generator
) -> bool:
    """Return whether `first` outscores `second` in a paired permutation test on groups.

    Unlike a bootstrap, it does not treat a difference on a class of two images as certain.
    """
    indices, group_ids = np.arange(len(targets)), targets.grouping.group_ids
    stacked = {name: np.concatenate([first[name], second[name]]) for name in first}

    def compute_difference(is_swapped: np.ndarray) -> float:
        one, other = (
            {name: values[indices + len(indices) * is_second] for name, values in stacked.items()}
            for is_second in (is_swapped, ~is_swapped)
        )
        return score(one, indices) - score(other, indices)

    swaps = rng.random((_RESAMPLE_COUNT, group_ids.max() + 1)) < 0.5
    null_differences = np.array([compute_difference(swap[group_ids]) for swap in swaps])
    observed = score(first, indices) - score(second, indices)
    return bool(np.mean(null_differences >= observed) <= 0.025)
