"""Keeping an estimator's fitted state consistent."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.base import BaseEstimator, clone


@contextmanager
def atomic_fit[T](estimator: T) -> Iterator[T]:
    """Yield an unfitted copy, whose state replaces the estimator's only if the block succeeds."""
    staged = copy.copy(estimator)
    staged.__dict__ = {key: value for key, value in vars(staged).items() if not key.endswith("_")}
    yield staged
    estimator.__dict__ = staged.__dict__


def snapshot_params(estimator: BaseEstimator) -> dict[str, Any]:
    """Return parameters that a later `set_params(loss__gamma=...)` cannot modify."""
    return {
        name: clone(value) if isinstance(value, BaseEstimator) else value
        for name, value in estimator.get_params(deep=False).items()
    }
