"""A source as the network's input: floats in 0–1, at one size, on the device."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from .._cache import Cache
from .._utils.device import to_device
from .._utils.progress import create_progress_bar
from ._arrays import FeatureSource
from ._aspect import resolve_resize
from ._batch_loader import BatchLoader
from ._format import InputFormat
from ._parallel import map_with_prefetch
from ._range import Limits, PixelRange
from ._resize import Size
from ._scale import ScaledReader
from ._source import ImageSource, Shape
from ._temporary import create_temporary_array

_COMPACT_DTYPES = (np.uint8, np.int16, np.float16, np.float32)


@dataclass
class _PixelStore:
    """The preloaded pixels, which all the copies of a loader share."""

    is_loaded: np.ndarray
    #: None until the first row is loaded, and if the images are streamed.
    values: np.ndarray | None = None
    #: All the images on each device, or None where they do not fit.
    device_copies: dict[torch.device, torch.Tensor | None] = field(default_factory=dict)


class ImageLoader(BatchLoader):
    """Batches of images, which are read ahead of the device.

    Preloaded images are stored in memory if they fit in half of `working_memory`, else in a
    temporary file, and are copied to a GPU once if they fit there.
    """

    format: InputFormat

    def __init__(
        self,
        source: ImageSource,
        format: InputFormat,
        cache: Cache | None = None,
        verbose: Any = False,
    ) -> None:
        super().__init__(source)
        self.format, self._verbose = format, verbose
        self._reader = ScaledReader(source, format, cache)
        self._store = _PixelStore(np.zeros(len(source), dtype=bool))
        # Files are resized as they are decoded. Arrays are stored at the smaller of two sizes.
        self._read_size = format.size if source.kind == "files" else source.shape[1:]
        self._downsamples = math.prod(self._read_size) > math.prod(format.size)
        stored_size = format.size if self._downsamples else self._read_size
        self._stored_shape = (len(source), *stored_size, source.shape[0])
        is_fractional = self._downsamples or (source.kind == "files" and not format.rounds)
        is_clipped = format.range.is_explicit and not format.skips_range_check(source.dtype)
        keeps_dtype = source.dtype in _COMPACT_DTYPES and not (is_fractional or is_clipped)
        self._dtype = source.dtype if keeps_dtype else np.dtype(np.float32)
        self._stored_bytes = math.prod(self._stored_shape) * self._dtype.itemsize
        self.fits_in_memory = self._stored_bytes <= self._working_bytes / 2

    @classmethod
    def from_training_source(
        cls,
        source: ImageSource,
        size: Size,
        cache: Cache | None = None,
        verbose: Any = False,
        resize: str = "stretch",
        pixel_range: Limits | None = None,
    ) -> Self:
        """Return a loader of training images, whose range is estimated unless they are 8-bit.

        `pixel_range` is the result of `check_pixel_range`.
        """
        format = InputFormat.from_source(source, size, resolve_resize(resize, source), pixel_range)
        loader = cls(source, format, cache, verbose)
        if format.skips_range_check(source.dtype):
            return loader
        reader, rows = loader._reader, np.arange(len(source))
        read = reader.read_scaled_images if pixel_range else reader.read_unscaled_images
        loader._store_rows(rows, read)
        # 8-bit files among deeper ones are converted to the range of those.
        is_high_bit_depth = source.get_white_levels(rows) != 255
        statistics = reader.statistics[is_high_bit_depth | ~is_high_bit_depth.any()]
        estimate = PixelRange.estimate(statistics, source.dtype)
        estimate = estimate.override_limits(*pixel_range) if pixel_range else estimate
        loader.format = reader.format = replace(format, range=estimate)
        reader.is_training_set = True
        if not pixel_range and loader._store.values is not None:
            is_changed = reader.find_outliers(rows) | (reader.get_conversion_whites(rows) > 0)
            loader._store_rows(rows[is_changed], reader.read_scaled_images)
        return loader

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return (self.source.shape[0], *self.format.size)

    @property
    def _row_bytes(self) -> int:
        return 4 * self.shape[0] * max(math.prod(self._read_size), math.prod(self.format.size))

    @property
    def _transferred_row_bytes(self) -> int:
        return self._stored_bytes // len(self)

    def preload_images(self, rows: np.ndarray | None = None) -> Self:
        """Read and store every image, or `rows`, so that errors are raised early."""
        rows = np.arange(len(self)) if rows is None else rows
        self._store_rows(rows[~self._store.is_loaded[rows]], self._reader.read_scaled_images)
        return self

    def iter_batches(self, row_lists: list[np.ndarray]) -> Iterator[torch.Tensor]:
        if row_lists and (stored := self._get_device_copy()) is not None:
            indices = to_device(np.concatenate(row_lists), self.device)
            sizes = list(map(len, row_lists))
            batches: Any = (stored.index_select(0, part) for part in indices.split(sizes))
        else:
            batches = map_with_prefetch(self._read_batch, row_lists)
        for batch in batches:
            yield self.format.to_network_input(to_device(batch, self.device), self.source.dtype)

    def sample_images(self, rng: np.random.Generator) -> torch.Tensor:
        """Return enough random images to estimate pixel statistics."""
        row_count = min(len(self), 2048, max(32, 2**21 // math.prod(self.shape)))
        rows = np.sort(rng.choice(len(self), row_count, replace=False))
        # Training reads these rows again.
        return next(self.preload_images(rows).iter_batches([rows]))

    def read_flat_rows(self) -> np.ndarray:
        """Return every image as one row of floats, in H×W×C order."""
        flat = np.empty((len(self), math.prod(self.shape)), dtype=np.float32)
        chunks = self.split_batches(np.arange(len(self)))
        for rows, images in zip(chunks, self.iter_batches(chunks)):
            flat[rows] = images.permute(0, 2, 3, 1).flatten(1).cpu().numpy()
        return flat

    def skip_upsampling(self) -> Self:
        """Return the same images at their own size, if that is smaller than the network's."""
        if math.prod(self._read_size) >= math.prod(self.format.size):
            return self
        smaller = copy.copy(self)
        smaller.format = replace(self.format, size=self._read_size)
        return smaller

    def create_from_flat_rows(self, rows: np.ndarray) -> "ImageLoader":
        source = FeatureSource(rows, self.skip_upsampling().shape)
        return self.from_training_source(source, self.format.size, resize=self.format.resize)

    def _to_stored_form(self, images: np.ndarray) -> np.ndarray:
        images = np.ascontiguousarray(images, dtype=self._dtype)
        if not self._downsamples:
            return images
        _, white = self.format.get_black_and_white(self.source.dtype)
        batch = torch.from_numpy(images).permute(0, 3, 1, 2)
        return self.format.resizer.resize_batch(batch, white).permute(0, 2, 3, 1).numpy()

    def _read_rows(self, rows: np.ndarray) -> np.ndarray:
        # Before it is downsampled, a whole batch may exceed `working_memory`.
        chunks = self.split_batches(rows) if self._downsamples else [rows]
        parts = [self._to_stored_form(self._reader.read_scaled_images(chunk)) for chunk in chunks]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _read_batch(self, rows: np.ndarray) -> np.ndarray:
        """Return the images in their stored form, from the store or else from the source."""
        is_missing = ~self._store.is_loaded[rows]
        if self._store.values is None or is_missing.all():
            return self._read_rows(rows)
        batch = self._store.values[rows]
        if is_missing.any():
            batch[is_missing] = self._read_rows(rows[is_missing])
        return batch

    def _store_rows(self, rows: np.ndarray, read: Callable[[np.ndarray], np.ndarray]) -> None:
        """Read `rows`, and store them if all the images fit in memory or on disk."""
        store = self._store
        if not len(rows):
            return
        if not store.is_loaded.any():
            if self.fits_in_memory:
                store.values = np.empty(self._stored_shape, self._dtype)
            # An array at its own size is read as quickly as a copy of it.
            elif self.source.kind == "files" or self._downsamples:
                store.values = create_temporary_array(self._stored_shape, self._dtype)
        read_bytes = self.shape[0] * math.prod(self._read_size) * self._dtype.itemsize
        chunks = self.split_batches(rows, row_bytes=read_bytes)
        with create_progress_bar(self._verbose, "Reading", len(rows), "image") as bar:
            for chunk, images in zip(chunks, map_with_prefetch(read, chunks)):
                if store.values is not None:
                    store.values[chunk] = self._to_stored_form(images)
                store.is_loaded[chunk] = True
                bar.update(len(chunk))

    def _get_device_copy(self) -> torch.Tensor | None:
        """Return all the images on the device, if they are preloaded and fit there."""
        store, device = self._store, self.device
        if device not in store.device_copies and store.is_loaded.all():
            fits = self._fits_on_device(self._stored_bytes)
            store.device_copies[device] = self._copy_to_device() if fits else None
        return store.device_copies.get(device)

    def _copy_to_device(self) -> torch.Tensor:
        if self._store.values is not None:
            return torch.from_numpy(self._store.values).to(self.device)
        dtype = getattr(torch, self._dtype.name)
        stored = torch.empty(self._stored_shape, dtype=dtype, device=self.device)
        chunks = self.split_batches(np.arange(len(self)))
        for rows, batch in zip(chunks, map_with_prefetch(self._read_rows, chunks)):
            stored[rows[0] : rows[-1] + 1] = to_device(batch, self.device)
        return stored
