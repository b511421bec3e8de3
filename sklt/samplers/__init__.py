"""Samplers: which images make up an epoch. Each is an imbalanced-learn resampler."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._utils.params import check_choice
from ._base import BatchSampler, Plan, Sampler, TrainingSet
from ._class_sizes import ImageSMOTE, OverSampler, UnderSampler
from ._equal_batch import EqualBatchSampler
from ._frequency import EffectiveNumberSampler, PowerSampler, ProgressiveSampler, WeightedSampler
from ._pool import as_sampler
from ._repeat_factor import RepeatFactorSampler

SAMPLERS: dict[str, Callable[[], Sampler]] = {
    "instance": partial(PowerSampler, q=1.0),
    "sqrt": partial(PowerSampler, q=0.5),
    "balanced": partial(PowerSampler, q=0.0),
    "reversed": partial(PowerSampler, q=-1.0),
    "effective_number": EffectiveNumberSampler,
    "progressive": ProgressiveSampler,
    "repeat_factor": RepeatFactorSampler,
    "emsgd": EqualBatchSampler,
    "over": OverSampler,
    "under": UnderSampler,
    "smote": ImageSMOTE,
}


def from_name(name: str) -> Sampler:
    """Return a new sampler for a name in `SAMPLERS`."""
    return SAMPLERS[check_choice("sampler", name, SAMPLERS)]()


def resolve_sampler(sampler: Any, *, is_multilabel: bool) -> Sampler:
    """Return a new `Sampler` for an estimator's `sampler`, if it supports the target type."""
    if not is_multilabel:
        return as_sampler(sampler)
    if isinstance(sampler, str) and sampler not in SAMPLERS:
        check_choice("sampler", sampler, [name for name in SAMPLERS if from_name(name).takes_tags])
    resolved = as_sampler(sampler)
    resolved.check_takes_tags(sampler)
    return resolved


__all__ = [
    "SAMPLERS",
    "BatchSampler",
    "EffectiveNumberSampler",
    "EqualBatchSampler",
    "ImageSMOTE",
    "OverSampler",
    "Plan",
    "PowerSampler",
    "ProgressiveSampler",
    "RepeatFactorSampler",
    "Sampler",
    "TrainingSet",
    "UnderSampler",
    "WeightedSampler",
    "as_sampler",
    "from_name",
]
