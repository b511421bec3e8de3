"""Columns of Hugging Face data sets and Arrow tables, as lists of undecoded cells."""

from typing import Any

from .params import format_items


def unwrap_column(X: Any) -> Any:
    """Return a `datasets` or Arrow column as a list, and any other `X` unchanged.

    An encoded image becomes a dict of "path" and "bytes", an Arrow buffer.
    """
    module = type(X).__module__
    if module == "pyarrow.lib" and hasattr(X, "type"):
        is_struct = "bytes" in getattr(X.type, "names", ())
        return [_to_cell(value) for value in X] if is_struct else X.to_pylist()
    if module in ("datasets.dataset_dict", "datasets.iterable_dataset"):
        raise TypeError(
            f"X must be a column of one split, loaded with streaming=False; got {type(X).__name__}."
        )
    if module != "datasets.arrow_dataset":
        return X
    if hasattr(X, "column_names"):
        if len(X.column_names) != 1:
            raise make_column_count_error(X.column_names)
        X = X[X.column_names[0]]
    dataset, is_image = X.source, type(X.features).__name__ == "Image"
    # Only `datasets` can apply a transform or a mode, or read a nested column.
    is_plain = hasattr(dataset, "format") and dataset.format["type"] != "custom"
    if not (is_image and is_plain) or X.features.mode:
        return list(X)
    tables = dataset.select_columns(X.column_name).with_format("arrow").iter(1024)
    return [_to_cell(value) for table in tables for value in table.column(0)]


def _to_cell(struct: Any) -> dict[str, Any] | None:
    if not struct.is_valid:
        return None
    path = struct["path"].as_py() if "path" in struct else None
    return {"bytes": struct["bytes"].as_buffer(), "path": path}


def make_column_count_error(columns: Any) -> ValueError:
    return ValueError(
        f"X has {len(columns)} columns ({format_items(list(columns), 5)}). Pass only the column "
        "of paths or images as X, and the labels as y."
    )
