"""Hashes of the rows' content, which identify exact duplicates and cached results."""

import hashlib
import os
from typing import Any

import numpy as np
from PIL import Image
from scipy import sparse

from .._cache import hash_bytes
from .._utils.columns import unwrap_column
from .._utils.params import to_host
from ._items import CONTENT_TYPES, get_orientation, is_cell, is_item, resolve_item


def compute_content_digest(item: Any, salt: bytes = b"") -> bytes:
    """Return a hash of an array, a PIL image or a file. Any other name is hashed with `salt`."""
    item = resolve_item(item)
    if isinstance(item, CONTENT_TYPES):
        return hash_bytes(item)
    if isinstance(item, Image.Image):
        extras = (item.mode, item.size, item.getpalette(), item.info.get("transparency"))
        return hash_bytes(repr((extras, get_orientation(item))).encode(), item.tobytes())
    if not isinstance(item, str | os.PathLike):
        return compute_array_digest(to_host(item), salt)
    if not (os.path.isfile(item) and os.access(item, os.R_OK)):
        return hash_bytes(os.fsencode(item), salt)
    # Not the modification time, which copying tools preserve and whose resolution is coarse.
    with open(item, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def compute_array_digest(array: Any, salt: bytes = b"") -> bytes:
    values = np.ascontiguousarray(array)
    header = f"{values.dtype.str}{values.shape}".encode()
    if values.dtype.kind not in "OSU":
        return hash_bytes(header, values.data)
    parts = (
        compute_content_digest(v, salt) if is_item(v) or is_cell(v) else repr(v).encode()
        for v in values.ravel().tolist()
    )
    return hash_bytes(header, *parts)


def compute_row_digests(X: Any) -> list[bytes]:
    """Return a hash for each row of any estimator input."""
    if sparse.issparse(X):
        return [compute_content_digest(np.append(row.indices, row.data)) for row in X.tocsr()]
    X = unwrap_column(X)
    rows = X if isinstance(X, list | tuple) else np.asarray(to_host(X))
    return [compute_content_digest(row) for row in rows]
