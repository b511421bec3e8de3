"""What the fits of one cross-validation have in common: a cache, a seed and a plan."""

import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator

from .._estimator import ImageEstimator, copy_plan, share_plan
from .._targets import DataWarning
from .._utils.params import is_auto


@contextmanager
def share_cache(estimators: Collection[Any], seed: int) -> Iterator[None]:
    """Set a seed, and a cache for this block, on the nested sklt estimators that lack them.

    The estimators are modified in place, so pass clones.
    """
    with tempfile.TemporaryDirectory(prefix="sklt-") as directory:
        defaults = {"memory": directory, "random_state": seed}
        for part in (part for estimator in estimators for part in _find_sklt_parts(estimator)):
            unset = {k: v for k, v in defaults.items() if getattr(part, k, False) is None}
            part.set_params(**unset)
        yield
        _remove_cache(list(estimators), directory)


@contextmanager
def share_work(
    estimators: Collection[Any], X: Any, y: np.ndarray, groups: Any, seed: int
) -> Iterator[None]:
    """As `share_cache`, with no progress bars, and each plan resolved once, on all rows."""
    with share_cache(estimators, seed):
        for estimator in map(_disable_progress, estimators):
            if isinstance(estimator, ImageEstimator):
                with warnings.catch_warnings(action="ignore", category=DataWarning):
                    plan = share_plan(estimator, X, y, groups)
                if is_auto(estimator.backbone):
                    estimator.set_params(backbone=plan.backbone)
        yield


def _disable_progress(estimator: Any) -> Any:
    """Turn off the progress bars of the library's estimators within `estimator`."""
    for part in _find_sklt_parts(estimator):
        if hasattr(part, "verbose"):
            part.set_params(verbose=False)
    return estimator


def get_verbosity(estimator: Any) -> Any:
    """Return the `verbose` of the first of the library's estimators within `estimator`."""
    parts = _find_sklt_parts(estimator)
    return next((part.verbose for part in parts if hasattr(part, "verbose")), "auto")


def find_param(estimator: Any, name: str) -> Any:
    """Return the first value of a parameter in `estimator` or its parts that is not None."""
    params = estimator.get_params().items()
    values = (v for k, v in params if k.rpartition("__")[2] == name and "callbacks__" not in k)
    return next((value for value in values if value is not None), None)


def clone_for_folds(fitted: Any) -> Any:
    """Return a clone with no progress bars, and with the resolved plan of `fitted`."""
    estimator = clone(fitted)
    for part, original in list(zip(_find_sklt_parts(estimator), _find_sklt_parts(fitted))):
        if isinstance(original, ImageEstimator):
            copy_plan(original, part)
    return _disable_progress(estimator)


def _find_sklt_parts(estimator: Any) -> list[Any]:
    parts = [estimator, *estimator.get_params().values()]
    # A frozen estimator is not cloned, so it is the user's own object.
    frozen = [part.estimator for part in parts if isinstance(part, FrozenEstimator)]
    return [
        part
        for part in parts
        if isinstance(part, BaseEstimator)
        and type(part).__module__.startswith("sklt.")
        and part not in frozen
    ]


def _remove_cache(value: Any, directory: str) -> None:
    """Unset a temporary `memory` on every nested estimator, or `predict` would recreate it."""
    if hasattr(value, "get_params") or hasattr(value, "predict_proba"):
        value = getattr(value, "__dict__", None)
    if isinstance(value, dict):
        if isinstance(value.get("memory"), str) and value["memory"] == directory:
            value["memory"] = None
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _remove_cache(item, directory)
