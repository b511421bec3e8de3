"""Near-duplicates in any `X`, and warnings about label conflicts and validation leakage."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from .._cache import Cache
from .._targets import DataWarning
from .._utils.params import format_items
from .._utils.rows import factorize
from ._digests import compute_row_digests
from ._duplicates import find_duplicates, find_first_rows, match_duplicates
from ._inputs import as_source
from ._source import ImageSource


def find_input_duplicates(X: Any, estimators: Iterable[Any], labels: Any = None) -> np.ndarray:
    """Return the duplicate id of each row, reading `X` as the estimators do.

    Rows that are not images, or that only an estimator itself can read, must be identical.
    """
    options: dict[str, Any] = dict.fromkeys(("image_shape", "loader", "memory"))
    for estimator in estimators:
        for path, value in estimator.get_params().items():
            name = path.rpartition("__")[2]
            if name in options and options[name] is None and "callbacks__" not in path:
                options[name] = value
    cache = Cache.from_memory(options.pop("memory"))
    try:
        source = as_source(X, BaseEstimator(), cache=cache, **options)
    except (TypeError, ValueError):  # fmt: skip
        return factorize(compute_row_digests(X))
    return find_duplicates(source, cache, labels)


def warn_conflicting_labels(
    duplicate_ids: np.ndarray, labels: np.ndarray, rows: np.ndarray
) -> None:
    """Warn if duplicates have different labels. `rows` are their indices in the user's data."""
    first_rows = find_first_rows(duplicate_ids)
    is_conflicting: np.ndarray = labels[first_rows] != labels
    pairs = np.column_stack([first_rows, np.arange(len(rows))])[is_conflicting]
    if len(pairs):
        warnings.warn(
            "The same image has two labels, in these pairs of rows: "
            f"{format_items(map(tuple, rows[pairs].tolist()), 5)}. The first pair is labelled "
            f"{format_items(labels[pairs[0]].tolist())}. Correct the labels, or remove those rows.",
            DataWarning,
            stacklevel=2,
        )


def select_unseen_images(
    valid: ImageSource, train: ImageSource, cache: Cache | None, y_valid: Any, y_train: Any
) -> np.ndarray:
    """Return the rows of `valid` without a near-duplicate in `train`, and warn of the others."""
    is_leaked = match_duplicates(valid, train, cache, y_valid, y_train) >= 0
    if is_leaked.all():
        raise ValueError(
            "Every image in X_val is a near-duplicate of an image in X. Pass other images, or "
            "use validation_fraction."
        )
    if is_leaked.any():
        warnings.warn(
            f"{is_leaked.sum()} of the {len(valid)} images in X_val are near-duplicates of images "
            f"in X, so rows {format_items(np.flatnonzero(is_leaked).tolist(), 5)} are not scored.",
            DataWarning,
            stacklevel=2,
        )
    return np.flatnonzero(~is_leaked)
