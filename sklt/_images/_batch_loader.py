"""What the training loop and prediction read: batches of rows, on a device."""

import copy
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import torch

from ._source import ImageSource, get_working_bytes

_MAX_BATCH_BYTES = 2**25


class BatchLoader:
    """Base class of the loaders of images and of features."""

    #: The shape of one row of a batch.
    shape: tuple[int, ...]
    #: With the source's digests, this determines the values of the batches.
    format: Any = None
    fits_in_memory = True

    def __init__(self, source: ImageSource) -> None:
        self.source, self.device = source, torch.device("cpu")
        # Threads do not inherit scikit-learn's configuration, so it is read here.
        self._working_bytes = get_working_bytes()

    def __len__(self) -> int:
        return len(self.source)

    def to(self, device: torch.device) -> Self:
        """Return a loader of the same rows, whose batches are on `device`."""
        moved = copy.copy(self)
        moved.device = device
        return moved

    def iter_batches(self, row_lists: list[np.ndarray]) -> Iterator[torch.Tensor]:
        """Yield a float32 batch for each array of row indices."""
        raise NotImplementedError

    def read_flat_rows(self) -> np.ndarray:
        """Return the whole dataset as a 2-D array, for a sampler."""
        raise NotImplementedError

    def create_from_flat_rows(self, rows: np.ndarray) -> "BatchLoader":
        """Return a loader of `rows`, in the layout of `skip_upsampling().read_flat_rows()`."""
        raise NotImplementedError

    def skip_upsampling(self) -> Self:
        return self

    @property
    def _row_bytes(self) -> int:
        """The size of one row as floats."""
        return 4 * math.prod(self.shape)

    @property
    def _transferred_row_bytes(self) -> int:
        return self._row_bytes

    def _fits_on_device(self, byte_count: int) -> bool:
        if self.device.type != "cuda":
            return byte_count <= self._working_bytes / 2
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        # The other two thirds are for activations and the optimizer's state.
        return byte_count <= (torch.cuda.mem_get_info(self.device)[0] + cached) / 3

    def split_batches(
        self, rows: np.ndarray, max_rows: int | None = None, row_bytes: int | None = None
    ) -> list[np.ndarray]:
        """Split `rows` into batches that stay well within `working_memory`."""
        step = min(_MAX_BATCH_BYTES, self._working_bytes / 8) // (row_bytes or self._row_bytes)
        return _split_rows(rows, min(step, max_rows or step))

    def split_prediction_batches(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split `rows` into batches of the size at which the device predicts fastest."""
        step = max(8, min(4096, _get_batch_pixel_count(self.device) // math.prod(self.shape[1:])))
        if self.device.type != "cuda":
            return self.split_batches(rows, step)
        # The floats are in the GPU's own memory, so only the host's bytes count.
        return _split_rows(rows, min(step, self._working_bytes / 8 // self._transferred_row_bytes))


class SubsetLoader(BatchLoader):
    """Some rows of another loader, whose stored pixels it shares."""

    def __init__(self, loader: BatchLoader, rows: np.ndarray) -> None:
        super().__init__(loader.source.select_rows(rows))
        self._loader, self._rows = loader, rows
        self.shape, self.format = loader.shape, loader.format

    def iter_batches(self, row_lists: list[np.ndarray]) -> Iterator[torch.Tensor]:
        return self._loader.to(self.device).iter_batches([self._rows[rows] for rows in row_lists])


def _get_batch_pixel_count(device: torch.device) -> int:
    """Return pixels per batch: for feature maps within a CPU's cache, or to saturate a GPU."""
    if device.type != "cuda":
        return 2**17 if device.type == "cpu" else 2**21
    # From 41 images of 224 px with 8 GB, to 334 with 64 GB.
    return min(max(torch.cuda.mem_get_info(device)[1] // 4096, 2**21), 2**24)


def _split_rows(rows: np.ndarray, batch_size: float) -> list[np.ndarray]:
    step = max(1, int(batch_size))
    return [rows[start : start + step] for start in range(0, len(rows), step)]
