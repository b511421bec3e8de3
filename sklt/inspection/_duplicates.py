"""Near-duplicate images, within one set or between two."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from .._cache import Cache
from .._images import as_source, find_duplicates, match_duplicates
from .._utils.params import to_host


def near_duplicates(
    X: Any,
    other: Any = None,
    *,
    y: Any = None,
    y_other: Any = None,
    image_shape: tuple[int, ...] | None = None,
    loader: Any = None,
    memory: Any = None,
) -> np.ndarray:
    """Find near-duplicates: images that are identical, re-encoded, resized or with other noise.

    Flips and quarter turns match too. Classes such as "b" and "d" differ only by those, so pass
    `y` where it is known. Crops, other aspect ratios and other views do not match. The
    library's own splits keep near-duplicates together.

    Parameters
    ----------
    X : images
        As in `fit`. Rows of features match only if they are identical.
    other : images, default=None
        A second set, such as the training images when `X` is the test set.
    y, y_other : array-like of shape (n_samples,) or (n_samples, n_tags), default=None
        The labels of `X` and of `other`. A flipped or turned image then matches only an image
        with the same label.
    image_shape, loader, memory : default=None
        As in `LongTailImageClassifier`.

    Returns
    -------
    ndarray of int, of shape (n_samples,)
        An id for each image, from 0, equal among near-duplicates. It can be passed as `groups`.
        With `other`, the index of each image's first near-duplicate in `other`, or -1.

    Examples
    --------
    >>> from sklt.datasets import load_digits_lt
    >>> X = load_digits_lt().X
    >>> near_duplicates(X[[0, 1, 0, 2]]).tolist()
    [0, 1, 0, 2]
    >>> near_duplicates(X[[5, 1]], other=X[:3]).tolist()
    [-1, 1]
    """
    cache = Cache.from_memory(memory)
    read_source = partial(
        as_source, estimator=BaseEstimator(), image_shape=image_shape, loader=loader, cache=cache
    )
    source = read_source(X)
    labels = _resolve_labels("y", y, len(source))
    if other is None:
        return find_duplicates(source, cache, labels)
    if (y is None) != (y_other is None):
        raise ValueError("With other, pass both y and y_other, or neither.")
    other_source = read_source(other)
    other_labels = _resolve_labels("y_other", y_other, len(other_source))
    return match_duplicates(source, other_source, cache, labels, other_labels)


def _resolve_labels(parameter: str, labels: Any, row_count: int) -> np.ndarray:
    """Return the labels as an array. Without labels, all rows have the same one."""
    values = np.zeros(row_count) if labels is None else np.asarray(to_host(labels))
    if values.shape[:1] != (row_count,):
        raise ValueError(f"{parameter} must have {row_count} rows, got shape {values.shape}.")
    return values
