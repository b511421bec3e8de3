"""Conversion of Polars containers, which imbalanced-learn takes for pandas ones."""

from typing import Any

import numpy as np


def is_polars(data: Any) -> bool:
    return type(data).__module__.partition(".")[0] == "polars"


def convert_from_polars(data: Any) -> Any:
    """Return a Polars Series or DataFrame as an array, and anything else unchanged."""
    return data.to_numpy() if is_polars(data) else data


def restore_polars(values: Any, original: Any, rows: np.ndarray | None) -> Any:
    """Return resampled `values` in the Polars container of `original`, if it has one.

    `rows` are the indices of `values` in `original`, or None if they include synthetic rows.
    """
    if not is_polars(original):
        return values
    if rows is not None:
        return original[rows]
    if hasattr(original, "columns"):
        columns = values.reshape(len(values), -1).T.tolist()
        return type(original)(columns, schema=original.schema, orient="col", strict=False)
    return type(original)(original.name, values.tolist(), dtype=original.dtype)
