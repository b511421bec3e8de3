"""Reading downscaled images for the duplicate search, and comparing pairs of rows."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from .._cache import Cache
from ._resize import Resizer, Size
from ._similarity import apply_transforms, are_near_duplicates, have_equal_details
from ._source import ImageSource, get_working_bytes

CHUNK_VALUES = 2**20
_THUMBNAIL_SIDES = (16, 64)
_MAX_DETAIL_SIDE = 512


class ThumbnailReader:
    """The concatenated images of several sources, at about half their size or less."""

    def __init__(self, sources: Sequence[ImageSource], cache: Cache | None) -> None:
        self._sources, self._cache = sources, cache
        shapes = np.array([source.shape for source in sources])
        sides = shapes[:, 1:].min(0)
        height, width = np.minimum(sides, (sides // 2).clip(*_THUMBNAIL_SIDES)).tolist()
        self.size, self.channels = (height, width), int(shapes[:, 0].max())
        if height != width and np.ptp(self._get_sizes(), axis=0).any():
            # Only a square thumbnail can be compared with its quarter turn.
            self.size = (min(height, width),) * 2
        # Holding the thumbnails of files saves decoding them again for each comparison.
        pixel_bytes = sum(len(s) * s.shape[0] * s.dtype.itemsize for s in sources)
        self._decoded = {
            source: self._decode_rows(source, np.arange(len(source)), self.size)
            for source in sources
            if source.kind == "files" and pixel_bytes * height * width <= get_working_bytes() / 4
        }
        self.original_sizes = self._get_sizes()

    def _get_sizes(self) -> np.ndarray:
        return np.concatenate([source.get_sizes() for source in self._sources])

    def _split_by_source(self, rows: np.ndarray) -> Iterator[tuple[ImageSource, np.ndarray]]:
        for source in self._sources:
            if len(source_rows := rows[(rows >= 0) & (rows < len(source))]):
                yield source, source_rows
            rows = rows - len(source)

    def _decode_rows(self, source: ImageSource, rows: np.ndarray, size: Size) -> np.ndarray:
        resizer = Resizer(size, rounds=True, is_thumbnail=size != source.shape[1:])
        return source.read_images(rows, resizer, self._cache if size == self.size else None)

    def get_digests(self, rows: np.ndarray) -> Iterator[bytes]:
        """Yield the content hashes of sorted `rows`."""
        for source, source_rows in self._split_by_source(rows):
            yield from source.select_rows(source_rows).get_content_digests()

    def count_chunk_rows(self, size: Size) -> int:
        # Arrays are read at their own size.
        areas = [math.prod(size if s.kind == "files" else s.shape[1:]) for s in self._sources]
        return max(1, CHUNK_VALUES // (self.channels * max(areas)))

    def read_images(self, rows: np.ndarray, size: Size) -> torch.Tensor:
        """Return float N×C×H×W images of sorted `rows`."""
        parts = []
        for source, indices in self._split_by_source(rows):
            if size == self.size and source in self._decoded:
                raw = self._decoded[source][indices]
            else:
                raw = self._decode_rows(source, indices, size)
            images = torch.from_numpy(raw.transpose(0, 3, 1, 2).astype(np.float32, order="C"))
            # `fit` reports NaN, with a better message.
            images = images.nan_to_num_(0, 0, 0) if raw.dtype.kind == "f" else images
            images = Resizer(size).resize_batch(images).div_(source.white or 1)
            parts.append(images.expand(-1, self.channels, -1, -1))
        return torch.cat(parts)

    def compare_thumbnails(self, pairs: np.ndarray, transforms: np.ndarray) -> np.ndarray:
        """Return whether each pair is a near-duplicate, once its second image is transformed."""
        first, second = self.original_sizes[pairs.T]
        second = np.where(transforms[:, None] < 4, second, second[:, ::-1])
        matches = _have_equal_aspect(first, second)
        matches[matches] = self._compare_pairs(
            are_near_duplicates, pairs[matches], transforms[matches], self.size
        )
        return matches

    def compare_details(self, pairs: np.ndarray, transforms: np.ndarray) -> np.ndarray:
        """Return False for the pairs that differ by a defect too small for their thumbnails."""
        # The largest power of two within half the smaller image's side.
        half_sides = np.sqrt(self.original_sizes[pairs].prod(2).min(1)) / 2
        sides = np.minimum(2 ** np.floor(np.log2(half_sides)), _MAX_DETAIL_SIDE).astype(int)
        matches = np.ones(len(pairs), dtype=bool)
        for side in np.unique(sides[(sides >= 16) & (sides**2 > math.prod(self.size))]).tolist():
            mask = sides == side
            matches[mask] = self._compare_pairs(
                have_equal_details, pairs[mask], transforms[mask], (side, side)
            )
        return matches

    def _compare_pairs(
        self, compare: Callable, pairs: np.ndarray, transforms: np.ndarray, size: Size
    ) -> np.ndarray:
        matches, step = np.empty(len(pairs), dtype=bool), self.count_chunk_rows(size)
        for start in range(0, len(pairs), step):
            chunk = slice(start, start + step)
            rows, indices = np.unique(pairs[chunk], return_inverse=True)
            first, second = self.read_images(rows, size)[torch.from_numpy(indices).view(-1, 2).T]
            matches[chunk] = compare(first, apply_transforms(second, transforms[chunk])).numpy()
        return matches


def _have_equal_aspect(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether N×2 sizes are proportional, within 1% or the rounding of a side."""
    products = first * second[:, ::-1]
    tolerance = np.maximum(np.maximum(first, second).max(1), 0.01 * products[:, 0])
    return np.abs(products[:, 0] - products[:, 1]) < tolerance
