"""The feature cache of one fit, if `memory` is None."""

from typing import Any

import numpy as np

from ._fingerprint import compute_fingerprint
from ._store import Cache, Fill


class InMemoryCache(Cache):
    """References to the rows of the arrays that it has filled, so that none is stored twice.

    Those arrays belong to the callers, so a checksum detects a row that was modified in place.
    """

    def __init__(self) -> None:
        self.directory = None
        self._tables: dict[str, dict[bytes, tuple[np.ndarray, int, int]]] = {}

    def fill_rows(self, out: np.ndarray, namespace: Any, keys: list[bytes], compute: Fill) -> None:
        table = self._tables.setdefault(compute_fingerprint((namespace, out.shape[1:])), {})
        expected = np.full(len(keys), -1)
        for index, key in enumerate(keys):
            if key in table:
                array, row, expected[index] = table[key]
                out[index] = array[row]
        missing = np.flatnonzero(_compute_checksums(out) != expected)
        if not len(missing):
            return
        for _ in compute(missing):
            pass
        # Pointing all the keys at the new array frees an earlier subset of it.
        checksums = _compute_checksums(out).tolist()
        table.update((key, (out, row, checksums[row])) for row, key in enumerate(keys))


def _compute_checksums(rows: np.ndarray) -> np.ndarray:
    """Return the sum of the bit patterns in each float32 row."""
    return rows.view(np.uint32).sum(1, dtype=np.int64)
