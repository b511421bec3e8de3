"""The directory behind `memory=`: one value for each image, shared by processes."""

import os
import sqlite3
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import Any, Self

import numpy as np

from ._fingerprint import compute_fingerprint

_TIMEOUT_SECONDS = 600
_KEYS_PER_QUERY = 500
_CREATE_TABLE = "CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, value, checksum)"
type Fill = Callable[[np.ndarray], Iterator[np.ndarray]]
type Record = tuple[bytes, bytes, int]
_warned_directories: set[Path] = set()


def warn_unusable_directory(directory: Path, error: Exception) -> None:
    """Warn, once for each directory, that results are not stored in it."""
    if directory not in _warned_directories:
        _warned_directories.add(directory)
        warnings.warn(
            f"Cannot use the directory {directory} ({error}). Results are not affected, but are "
            "not stored. Free disk space, or set memory or checkpoint to a writable directory.",
            stacklevel=2,
        )


class Cache:
    """Rows of arrays by key, in SQLite, whose writes are atomic and serialised.

    Everything in it can be recomputed, so a failing directory costs only time and a warning.
    """

    directory: Path | None

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path = directory / "rows.sqlite"
        self._is_writable = True

    @classmethod
    def from_memory(cls, memory: Any) -> Self | None:
        """Return the cache for a path or a `joblib.Memory`, or None for None."""
        location = getattr(memory, "location", memory)
        if location is None:
            return None
        if not isinstance(location, str | os.PathLike):
            raise ValueError(
                f"memory must be None, a directory or a joblib.Memory, got {memory!r}."
            )
        return cls(Path(location).expanduser() / "sklt")

    def fill_rows(self, out: np.ndarray, namespace: Any, keys: list[bytes], compute: Fill) -> None:
        """Fill the rows of `out` from the cache, and compute and store the others.

        `compute(indices)` writes those rows of `out`, and yields the indices to store as it
        goes, so that an interruption loses only the latest few. It omits a row whose
        content no longer matches its key.
        """
        prefix = bytes.fromhex(compute_fingerprint((namespace, out.shape[1:], out.dtype.str)))[:16]
        keys = [prefix + key[:16] for key in keys]
        first_indices: dict[bytes, int] = {}
        originals = np.array([first_indices.setdefault(key, i) for i, key in enumerate(keys)])
        missing = dict(first_indices)
        for key, value, checksum in self._read_records(list(first_indices)):
            if isinstance(value, bytes) and zlib.crc32(key + value) == checksum:
                out[missing.pop(key)] = np.frombuffer(value, out.dtype).reshape(out.shape[1:])
        is_valid = np.ones(len(keys), dtype=bool)
        is_valid[list(missing.values())] = False

        def compute_and_store(indices: np.ndarray) -> None:
            for done in compute(indices) if len(indices) else ():
                is_valid[done] = True
                pairs = ((keys[index], out[index].tobytes()) for index in done)
                self._write_records([(key, value, zlib.crc32(key + value)) for key, value in pairs])

        compute_and_store(np.flatnonzero(~is_valid))
        duplicates = np.flatnonzero(originals != np.arange(len(keys)))
        out[duplicates] = out[originals[duplicates]]
        compute_and_store(duplicates[~is_valid[originals[duplicates]]])

    def _write_records(self, records: list[Record]) -> None:
        if not self._is_writable:
            return
        try:
            self._run_transaction("REPLACE INTO rows VALUES (?, ?, ?)", records)
        except (OSError, sqlite3.Error) as error:
            self._disable_writes(error)

    def _read_records(self, keys: list[bytes]) -> Iterator[Record]:
        try:
            for chunk in batched(keys, _KEYS_PER_QUERY):  # noqa: B911
                query = f"SELECT * FROM rows WHERE key IN ({','.join('?' * len(chunk))})"
                yield from self._run_transaction(query, chunk)
        except (OSError, sqlite3.Error) as error:
            self._disable_writes(error)

    def _disable_writes(self, error: Exception) -> None:
        """Stop writing. A read-only or full directory can still be read."""
        self._is_writable = False
        warn_unusable_directory(self._path.parent, error)

    def _run_transaction(self, statement: str, values: Any, is_retry: bool = False) -> list[Record]:
        """Run `statement` with a tuple of values, or with each of a list of tuples."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            database = sqlite3.connect(self._path, timeout=_TIMEOUT_SECONDS)
            with closing(database), database:
                database.execute(_CREATE_TABLE)
                if isinstance(values, list):
                    return database.executemany(statement, values).fetchall()
                return database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            # Its subclasses mean other failures than corruption, such as a full disk or a lock.
            if is_retry or type(error) is not sqlite3.DatabaseError:
                raise
        # A corrupt file is only a cache. Windows cannot delete it while it is open.
        self._path.unlink(missing_ok=True)
        return self._run_transaction(statement, values, is_retry=True)
