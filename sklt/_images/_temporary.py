"""Decoded pixels in temporary files.

The operating system removes such a file when it is closed or its process ends: it has no
name on POSIX, and is opened as delete-on-close on Windows.
"""

import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress

import numpy as np

# Full-resolution images may be far larger than the network's input, so they have a limit.
_MAX_SPOOL_BYTES = 2**34


def _get_disk_budget() -> float:
    try:
        return shutil.disk_usage(tempfile.gettempdir()).free / 2
    except OSError:
        return 0


def create_temporary_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray | None:
    """Return a memory-mapped array, or None if the disk has too little space."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count > _get_disk_budget():
        return None
    try:
        # The mapping has its own handle, which keeps the file until the array is freed.
        with tempfile.TemporaryFile(prefix="sklt-") as file:
            if hasattr(os, "posix_fallocate"):
                # Writing to a sparse mapping on a full disk would kill the process.
                os.posix_fallocate(file.fileno(), 0, byte_count)
            file.truncate(byte_count)
            return np.frombuffer(mmap.mmap(file.fileno(), byte_count), dtype).reshape(shape)
    except OSError:
        return None


class ArraySpool:
    """Arrays of any shape by row: in memory up to `memory_bytes`, then on disk while they fit."""

    def __init__(self, memory_bytes: float) -> None:
        self._free_bytes = max(memory_bytes, min(_get_disk_budget(), _MAX_SPOOL_BYTES))
        self._file = tempfile.SpooledTemporaryFile(math.ceil(memory_bytes))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._records: dict[int, tuple[int, tuple[int, ...], np.dtype]] = {}
        self._lock = threading.Lock()

    def write_array(self, row: int, array: np.ndarray) -> None:
        content = np.ascontiguousarray(array)
        with self._lock:
            if content.nbytes > self._free_bytes:
                return
            self._free_bytes -= content.nbytes
            try:
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(content.data)
                self._file.flush()
                self._records[row] = (offset, array.shape, array.dtype)
            except OSError:
                # A failed move from memory to disk loses the earlier arrays too.
                self._free_bytes = 0
                self._records.clear()
                with suppress(OSError):
                    self._file.close()

    def read_array(self, row: int) -> np.ndarray | None:
        with self._lock:
            if row not in self._records:
                return None
            offset, shape, dtype = self._records[row]
            self._file.seek(offset)
            content = self._file.read(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(shape)
