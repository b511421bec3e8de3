"""Selecting and grouping rows, in any kind of container."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from .columns import unwrap_column


def split_rows_by_class(codes: np.ndarray) -> list[np.ndarray]:
    """Return the rows of each class, in ascending order, with one sort."""
    # numpy sorts 16-bit integers by radix, in linear time.
    keys = codes.astype(np.uint16) if codes.max() < 2**16 else codes
    return np.split(np.argsort(keys, kind="stable"), np.cumsum(np.bincount(codes))[:-1])


def draw_in_cycles(items: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return `size` items from successive permutations, so all are used evenly."""
    n_shuffles = -(-size // len(items))
    return rng.permuted(np.tile(items, (n_shuffles, 1)), axis=1).ravel()[:size]


def count_rows(X: Any) -> int:
    """Return `len(X)`, which sparse matrices do not support."""
    return X.shape[0] if hasattr(X, "shape") else len(X)


def take_rows(X: Any, rows: np.ndarray) -> Any:
    """Return rows of `X` by integer index, in the same kind of container."""
    X = unwrap_column(X)
    if hasattr(X, "iloc"):
        return X.iloc[rows]
    if isinstance(X, list | tuple):
        return [X[row] for row in rows]
    return X[rows]


def as_indexable(X: Any) -> Any:
    """Return `X` in a form that `take_rows` can index. Only nested lists are copied."""
    X = unwrap_column(X)
    is_nested = isinstance(X, list) and bool(X) and isinstance(X[0], list)
    has_rows = hasattr(X, "shape") or isinstance(X, list | tuple | str)
    return X if has_rows and not is_nested else np.asarray(X)


def factorize(values: Iterable[Hashable]) -> np.ndarray:
    """Return an integer code for each value, from 0 in order of appearance."""
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values], dtype=np.int64)
