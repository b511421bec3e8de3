"""Items: the rows of `X` that are paths, encoded bytes, cells, binary files or PIL images."""

import io
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from .._utils.columns import make_column_count_error, unwrap_column

CONTENT_TYPES = (bytes, bytearray, memoryview)
#: Repeated rows are one object, which only one thread at a time may read.
READ_LOCK = threading.Lock()
_MAX_NAME_LENGTH = 200


def is_item(item: Any) -> bool:
    return isinstance(item, (str, os.PathLike, Image.Image, *CONTENT_TYPES)) or is_file(item)


def is_file(item: Any) -> bool:
    return hasattr(item, "read") and hasattr(item, "seek")


def is_cell(item: Any) -> bool:
    """Return whether `item` is an image as Parquet files and `datasets` store it."""
    return isinstance(item, dict) and bool(item) and item.keys() <= {"bytes", "path"}


def as_items(X: Any) -> list[Any]:
    """Return the rows by position, from a list, array, Series or single-column table."""
    if is_item(X):
        raise ValueError(
            "X is a single path or image. Pass a list, such as ['a.jpg']; for a glob pattern, "
            "sorted(glob.glob(pattern)); for a directory, sklt.datasets.list_images(directory)."
        )
    if type(X).__module__.startswith("polars") and X.shape[1:] in ((), (1,)):
        # NumPy would split a struct column into its fields.
        X = (X.to_series() if X.shape[1:] else X).to_list()
    X = unwrap_column(X)
    if not isinstance(X, list | tuple):
        table = np.asarray(X)
        if table.size != len(table):
            raise make_column_count_error(getattr(X, "columns", range(table.shape[1])))
        X = table.reshape(len(table)).tolist()
    return [item[0] if isinstance(item, list) and len(item) == 1 else item for item in X]


def list_paths(X: Any) -> list[str | None]:
    """Return the path of each row, or None if it has none."""
    return [get_path(item) or None for item in as_items(X)]


def resolve_item(item: Any) -> Any:
    """Return a cell, a binary file or a lazily opened PIL image as its path or bytes."""
    if is_cell(item):
        return get_path(item) if item.get("bytes") is None else memoryview(item["bytes"])
    with READ_LOCK:
        if isinstance(item, Image.Image):
            if not getattr(item, "tile", None) or item.tell():
                return item
            path, file = getattr(item, "filename", ""), getattr(item, "fp", None)
            if path and os.path.isfile(path):
                return os.fsdecode(path)
            item = file if is_file(file) else item
        if not is_file(item):
            return item
        if isinstance(item, io.TextIOBase):
            raise ValueError("a file opened in text mode; open it with mode 'rb'")
        position = item.tell()
        item.seek(0)
        content = item.read()
        item.seek(position)
        return content


def read_content(item: Any) -> Any:
    """Return a file as its bytes, and a decoded image unchanged."""
    item = resolve_item(item)
    return Path(item).read_bytes() if isinstance(item, str | os.PathLike) else item


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8. Corrupt metadata is ignored."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    # Pillow's parser raises many exception types on a corrupt block.
    except Exception:
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def get_path(item: Any) -> str:
    """Return the path of an item, or "" if it has none."""
    path = item.get("path") if is_cell(item) else getattr(item, "filename", item)
    return os.fsdecode(path) if isinstance(path, str | os.PathLike) else ""


def get_item_name(item: Any, row: int) -> str:
    """Return the name of a row for error messages."""
    path = get_path(item)
    return path if 0 < len(path) <= _MAX_NAME_LENGTH else f"row {row}"
