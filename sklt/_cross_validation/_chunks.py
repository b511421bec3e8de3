"""Probabilities of many rows and classes, processed in chunks within `working_memory`."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from scipy import sparse
from sklearn import get_config

from .._utils.rows import take_rows

# A chunk of float64 probabilities takes this fraction of `working_memory`, which leaves memory
# for the temporary arrays of the same shape.
_CHUNK_FRACTION = 1 / 16

#: An estimator's outputs for some rows, by method name.
type Outputs = dict[str, np.ndarray]


def _get_chunk_bytes() -> int:
    return max(1, int(get_config()["working_memory"] * 2**20 * _CHUNK_FRACTION))


def split_rows(rows: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Return consecutive chunks of `rows` whose probabilities fit in memory."""
    chunk_size = max(1, _get_chunk_bytes() // (8 * class_count))
    return [rows[start : start + chunk_size] for start in range(0, len(rows), chunk_size)]


def iterate_chunks(X: Any, class_count: int) -> Iterator[Any]:
    """Yield `X` in chunks. A small or invalid `X` is passed on for the estimator to validate."""
    shape = (len(X),) if isinstance(X, list | tuple) else getattr(X, "shape", ())
    chunks = split_rows(np.arange(shape[0] if shape else 0), class_count)
    if len(chunks) < 2:
        yield X
        return
    X = X.tocsr() if sparse.issparse(X) else X
    yield from (take_rows(X, rows) for rows in chunks)


@dataclass(frozen=True)
class ScoredRows:
    """A classifier's outputs for labelled rows. `iterate_probabilities` reads the N×K part.

    Attributes
    ----------
    rows, codes : ndarray
        Each entry's index in `X`, and its class index.
    label_probabilities, in_distribution_scores : ndarray
        Each entry's probability of its own class, and its `score_samples`.
    """

    rows: np.ndarray
    codes: np.ndarray
    label_probabilities: np.ndarray
    in_distribution_scores: np.ndarray
    class_count: int
    _file: IO[bytes]

    def iterate_probabilities(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of a chunk of entries, and their probabilities."""
        self._file.seek(0)
        for indices in split_rows(np.arange(len(self.rows)), self.class_count):
            buffer = bytearray(8 * len(indices) * self.class_count)
            self._file.readinto(buffer)  # type: ignore[attr-defined]
            yield indices, np.frombuffer(buffer).reshape(len(indices), -1)


@contextmanager
def store_outputs(
    chunks: Iterable[tuple[np.ndarray, Outputs]], codes: np.ndarray, class_count: int
) -> Iterator[ScoredRows]:
    """Consume `(rows, outputs)` pairs. Probabilities beyond one chunk go to a temporary file."""
    with tempfile.SpooledTemporaryFile(_get_chunk_bytes()) as file:
        columns = []
        for rows, outputs in chunks:
            probabilities = np.ascontiguousarray(outputs["predict_proba"], dtype=np.float64)
            file.write(probabilities.data)
            label_probabilities = probabilities[np.arange(len(rows)), codes[rows]]
            scores = outputs.get("score_samples", np.zeros(len(rows)))
            columns.append((rows, codes[rows], label_probabilities, scores))
        rows, row_codes, label_probabilities, scores = map(np.concatenate, zip(*columns))
        yield ScoredRows(rows, row_codes, label_probabilities, scores, class_count, file)
