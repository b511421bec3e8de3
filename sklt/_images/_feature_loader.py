"""Feature vectors as the dataset of a head that trains without its encoder."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch

from .._utils.device import to_device
from ._arrays import FeatureSource
from ._batch_loader import BatchLoader


class FeatureLoader(BatchLoader):
    """N×F batches of an array of features, which is not copied on the CPU."""

    def __init__(self, features: np.ndarray) -> None:
        self._features = torch.as_tensor(features, dtype=torch.float32)
        super().__init__(FeatureSource(self._features.numpy()))
        self.shape = features.shape[1:]

    def to(self, device: torch.device) -> Self:
        moved = super().to(device)
        if moved._fits_on_device(self._features.nbytes):
            moved._features = self._features.to(device)
        return moved

    def iter_batches(self, row_lists: list[np.ndarray]) -> Iterator[torch.Tensor]:
        for rows in row_lists:
            batch = self._features.index_select(0, to_device(rows, self._features.device))
            yield to_device(batch, self.device)

    def read_flat_rows(self) -> np.ndarray:
        # A copy, since a user's sampler may write to it.
        return self._features.to("cpu", copy=True).numpy()

    def create_from_flat_rows(self, rows: np.ndarray) -> "FeatureLoader":
        return FeatureLoader(np.ascontiguousarray(rows))
