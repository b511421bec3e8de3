"""Fitting any estimator on a subset of the rows, with the arguments that it accepts."""

import time
import warnings
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

from .._targets import DataWarning
from .._utils.rows import take_rows

# Parameters that hold one value for each class, by label or in class order.
_PER_CLASS_PARAMETERS = ("target_prior", "class_weight", "alpha", "sampling_strategy")

#: Keyword arguments of `fit` that have one value for each row.
type RowParams = dict[str, np.ndarray]


def fit_rows(
    estimator: Any, X: Any, y: Any, row_params: RowParams, rows: np.ndarray | None = None
) -> Any:
    """Fit on `rows`, or on all rows if that is None."""
    if rows is not None:
        X, y = take_rows(X, rows), take_rows(y, rows)
        row_params = {name: values[rows] for name, values in row_params.items()}
    # The caller has validated all the rows, and warned once with their original indices.
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return estimator.fit(X, y, **row_params)


def fit_fold(
    estimator: Any, X: Any, y: Any, row_params: RowParams, classes: np.ndarray, train: np.ndarray
) -> tuple[Any, float]:
    """Fit on the rows `train`, which may lack some `classes`. Also return the fit time."""
    # Multi-label targets keep all their columns in every fold.
    if y.ndim == 1 and not (is_present := np.isin(classes, y[train])).all():
        _drop_absent_classes(estimator, classes, is_present)
    start = time.perf_counter()
    fit_rows(estimator, X, y, row_params, train)
    return estimator, time.perf_counter() - start


def _drop_absent_classes(estimator: Any, classes: np.ndarray, is_present: np.ndarray) -> None:
    """Restrict the per-class parameters of `estimator` to the classes in its training rows."""
    absent = set(classes[~is_present].tolist())
    for path, value in estimator.get_params().items():
        if path.rpartition("__")[2] not in _PER_CLASS_PARAMETERS:
            continue
        if hasattr(value, "items"):
            estimator.set_params(**{path: {k: v for k, v in value.items() if k not in absent}})
        elif np.shape(value) == classes.shape:
            estimator.set_params(**{path: np.asarray(value)[is_present]})


def make_group_params(estimator: Any, groups: np.ndarray | None) -> RowParams:
    """Return `groups` under the name by which the estimator's `fit` accepts them, if it does."""
    if groups is None:
        return {}
    is_routed = get_config()["enable_metadata_routing"]
    if hasattr(estimator, "steps"):
        name, final = estimator.steps[-1]
        # After a resampler the groups no longer align: an error only if a split requires them.
        is_resampled = any(hasattr(step, "fit_resample") for _, step in estimator.steps)
        splits = getattr(final, "validation_fraction", 0) or getattr(final, "early_stopping", False)
        params = make_group_params(final, groups) if splits or not is_resampled else {}
        return params if is_routed else {f"{name}__{key}": groups for key in params}
    if has_fit_parameter(estimator, "groups"):
        return {"groups": groups}
    # A search passes groups to its splitter and, with routing, to its estimator too.
    splitter = getattr(estimator, "cv", None)
    consumer, method = (estimator, "fit") if is_routed else (splitter, "split")
    return dict.fromkeys(get_routing_for_object(consumer).consumes(method, ["groups"]), groups)
