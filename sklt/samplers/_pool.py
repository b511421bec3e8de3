"""Epochs drawn from one fixed resampling: how imbalanced-learn's samplers train."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from imblearn.over_sampling import RandomOverSampler
from imblearn.under_sampling import RandomUnderSampler
from imblearn.under_sampling.base import BaseCleaningSampler, BaseUnderSampler
from sklearn.base import clone

from .._utils.params import check_known_labels, resolve_strategy
from .._utils.rows import draw_in_cycles
from .._utils.seeds import seed_params
from ._base import Plan, Sampler, TrainingSet


def make_pool_plan(pool: np.ndarray, data: TrainingSet) -> Plan:
    """Return epochs that cycle through `pool`, an array of row indices with repeats."""
    n_rows, rng = len(data.y), data.rng
    fractions = np.bincount(pool, minlength=n_rows) / len(pool)
    return Plan(lambda _: fractions, lambda _: draw_in_cycles(pool, n_rows, rng), n_rows)


def make_synthetic_plan(X: np.ndarray, y: np.ndarray, data: TrainingSet) -> Plan:
    """Return epochs that cycle through synthetic rows, which replace the training set."""
    plan, fractions = make_pool_plan(np.arange(len(y)), data), np.full(len(y), 1 / len(y))
    return replace(plan, row_probabilities=lambda _: fractions, X=X, y=y)


def as_sampler(sampler: Any) -> Sampler:
    """Return a new `Sampler` for None, a name, or any imbalanced-learn sampler."""
    sampler = resolve_strategy("sampler", "instance" if sampler is None else sampler)
    if not hasattr(sampler, "fit_resample"):
        raise TypeError(
            "sampler must be a name or have a fit_resample method, as the samplers "
            f"of sklt and imbalanced-learn do; got {sampler!r}."
        )
    sampler = clone(sampler, safe=False)
    return sampler if isinstance(sampler, Sampler) else _SamplerAdapter(sampler)


class _SamplerAdapter(Sampler):
    """Any object with `fit_resample`, adapted to the interface of `Sampler`."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.random_state = None

    @property
    def depends_on_rows(self) -> bool:  # type: ignore[override]
        is_random = type(self.sampler) in (RandomOverSampler, RandomUnderSampler)
        return not is_random or getattr(self.sampler, "shrinkage", None) is not None

    def plan(self, data: TrainingSet) -> Plan:
        y, sampler = data.y, copy.copy(seed_params(self.sampler, data.rng))
        adds_noise = getattr(sampler, "shrinkage", None) is not None
        X = data.read_rows() if self.depends_on_rows else np.arange(len(y))[:, None]
        try:
            new_X, new_y = _fit_resample(sampler, X, y)
        except ValueError as error:
            if "n_neighbors" not in str(error):
                raise
            classes, counts = np.unique(y, return_counts=True)
            raise ValueError(
                f"{sampler!r} needs more images in each class than its number of neighbours, but "
                f"class {classes.tolist()[counts.argmin()]!r} has {counts.min()} in the "
                "training data. Lower that number, or use sampler='smote', which "
                "lowers k_neighbors automatically and supports a single image."
            ) from error
        if hasattr(sampler, "sample_indices_") and not adds_noise:
            return make_pool_plan(sampler.sample_indices_, data)
        return make_synthetic_plan(new_X, np.asarray(new_y), data)


def _fit_resample(sampler: Any, X: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    """Resample. Under-samplers get class indices, since some use labels as array indices."""
    if not isinstance(sampler, BaseUnderSampler | BaseCleaningSampler):
        return sampler.fit_resample(X, y)
    classes, codes = np.unique(y, return_inverse=True)
    strategy = sampler.sampling_strategy
    strategy = strategy(y) if callable(strategy) else strategy
    if isinstance(strategy, Mapping | list):
        check_known_labels("sampling_strategy", strategy, classes)
        label_to_code = {label: code for code, label in enumerate(classes.tolist())}
        indices = [label_to_code[label] for label in strategy]
        sampler.sampling_strategy = (
            indices if isinstance(strategy, list) else dict(zip(indices, strategy.values()))
        )
    new_X, new_codes = sampler.fit_resample(X, codes)
    return new_X, classes[new_codes]
