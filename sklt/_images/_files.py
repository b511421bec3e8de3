"""Paths, files' contents and PIL images as a source of images."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import astuple
from functools import cache as memoize
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from .._cache import Cache, compute_fingerprint, hash_bytes
from .._utils.params import to_host
from ._decode import DecodedImage, ImageHeader, decode_image, read_header
from ._digests import compute_content_digest
from ._failures import describe_failure, make_read_error
from ._items import get_item_name, read_content
from ._levels import STATISTICS, compute_statistics
from ._loading import (
    PROBE_RESIZER,
    VALUE_TYPES,
    Loader,
    describe_type_mismatches,
    find_failure_reasons,
    get_value_type,
    ignore_size_warning,
    load_array,
)
from ._parallel import map_in_threads
from ._range import Limits
from ._resize import Resizer, Size
from ._source import ALPHA_CHANNEL_COUNTS, ImageSource, get_working_bytes
from ._temporary import ArraySpool

_PROBE_COUNT = 9
#: If not None, it collects the reason for each unreadable row, and nothing is raised.
type Errors = dict[int, str] | None


class _ItemSource(ImageSource):
    """Images that are read one at a time."""

    kind = "files"

    def __init__(self, items: list[Any], loader: Loader | None, errors: Errors) -> None:
        super().__init__(len(items))
        self._items = items
        self._loader = loader
        self._errors = errors
        # Measured as images are read, so that none is decoded twice.
        self._statistics = np.zeros(len(items), STATISTICS)
        self._is_measured = np.zeros(len(items), dtype=bool)
        self._was_decoded = np.zeros(len(items), dtype=bool)
        self._spool: ArraySpool | None = None

    def retain_decoded_images(self) -> None:
        is_decoded = self._loader is to_host or isinstance(self._items[0], Image.Image)
        if self._spool is None and not is_decoded:
            self._spool = ArraySpool(get_working_bytes() / 8)

    def _try_row[T](self, function: Callable[[int], T], row: int, placeholder: T) -> T:
        """Return `function(row)`, or `placeholder` for a failure if errors are collected."""
        try:
            return function(row)
        except Exception as error:
            if self._errors is None or isinstance(error, MemoryError):
                raise
            self._errors[int(row)] = describe_failure(error, self._items[row])
            # The placeholder must not be cached.
            self._is_modified[row] = True
            return placeholder

    def _get_decoded_image(self, row: int, resizer: Resizer) -> DecodedImage:
        if self._spool is None:
            return self._decode_row(row, resizer)
        if (stored := self._spool.read_array(row)) is not None:
            return DecodedImage(stored, stored.shape[:2])
        pixels, size, _ = decoded = self._decode_row(row, resizer)
        # A JPEG that was decoded at a reduced scale is of no use for the network's input.
        is_reduced = isinstance(pixels, Image.Image) and pixels.size[::-1] != size
        # Any later read is for the network, and `ImageLoader` stores its result.
        if not is_reduced and (resizer.is_thumbnail or not self._was_decoded[row]):
            self._spool.write_array(row, np.atleast_3d(pixels))
        self._was_decoded[row] = True
        return decoded

    def _decode_row(self, row: int, resizer: Resizer) -> DecodedImage:
        raise NotImplementedError

    def _record_statistics(self, row: int, pixels: Any) -> None:
        self._statistics[row] = compute_statistics(np.asarray(pixels)[None])[0]
        self._is_measured[row] = True

    def _read_row(self, row: int, resizer: Resizer, limits: Limits | None) -> np.ndarray:
        pixels, size, box = self._get_decoded_image(row, resizer)
        if (self.dtype != np.uint8 or limits) and not self._is_measured[row]:
            self._record_statistics(row, pixels)
        if limits:
            pixels = np.atleast_3d(np.asarray(pixels, np.float32)).clip(*limits)
        if not isinstance(pixels, np.ndarray):
            planes = [pixels]
        elif pixels.shape[:2] == size == resizer.size:
            return pixels
        elif pixels.dtype == np.uint8 and pixels.shape[2] == 3:
            planes = [Image.fromarray(pixels)]
        else:
            pixels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
            planes = [Image.fromarray(pixels[:, :, band]) for band in range(pixels.shape[2])]
        return resizer.resize_image(planes, resizer.compute_inner_size(*size), box)

    def read_images(
        self, rows: np.ndarray, resizer: Resizer, cache: Cache | None, limits: Limits | None = None
    ) -> np.ndarray:
        dtype = self.dtype if resizer.rounds and not limits else np.float32
        images = np.empty((len(rows), *resizer.size, self.shape[0]), dtype=dtype)
        namespace = ("pixels", astuple(resizer), limits)
        read_row = partial(self._read_row, resizer=resizer, limits=limits)
        self._fill_rows(images, rows, read_row, cache, namespace)
        return images

    def get_statistics(self, rows: np.ndarray, cache: Cache | None = None) -> np.ndarray:
        def measure_row(row: int) -> Any:
            if not self._is_measured[row]:
                self._record_statistics(row, self._get_decoded_image(row, PROBE_RESIZER).pixels)
            return self._statistics[row].item()

        table = np.empty((len(rows), STATISTICS.itemsize // 8))
        self._fill_rows(table, rows, measure_row, cache, ("statistics", self.shape[0]))
        return table.view(STATISTICS)[:, 0]

    def _fill_rows(
        self,
        out: np.ndarray,
        rows: np.ndarray,
        compute_value: Callable[[int], Any],
        cache: Cache | None,
        namespace: Any,
    ) -> None:
        """Set `out` to the value of each row, from `cache` or computed in parallel."""

        def fill_row(index: int) -> None:
            out[index] = self._try_row(compute_value, self._rows[rows[index]], 0)

        def compute_rows(indices: np.ndarray) -> Iterator[np.ndarray]:
            with self._report_failures():
                map_in_threads(fill_row, indices)
            yield indices[self.match_digests(rows[indices])]

        if cache is None or cache.directory is None:
            next(compute_rows(np.arange(len(rows))))
        else:
            cache.fill_rows(out, namespace, self.get_keys(rows, cache), compute_rows)

    @contextmanager
    def _report_failures(self) -> Iterator[None]:
        """On a failure, check every file, so that one error names them all."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            reasons = find_failure_reasons(self._items, self._loader)
            if not any(reasons):
                raise
            raise make_read_error(self._items, reasons) from error

    def get_image_size(self, row: int) -> Size:
        with self._report_failures():
            return self._decode_row(int(self._rows[row]), PROBE_RESIZER).size

    def get_name(self, row: int) -> str:
        return get_item_name(self._items[self._rows[row]], int(self._rows[row]))

    def _compute_digest(self, row: int) -> bytes:
        # A name that is not a file has no content to hash, so the salt keeps it uncached.
        return compute_content_digest(self._items[row], self._instance_id)


class FileSource(_ItemSource):
    """Files and images that Pillow decodes, directly to the target size."""

    _has_large_image = True

    def __init__(self, items: list[Any], channels: int | None, errors: Errors) -> None:
        super().__init__(items, None, errors)
        placeholder = ImageHeader(1, 1, 1, "uint8")
        with self._report_failures():
            headers = [
                self._try_row(lambda row: read_header(items[row]), row, placeholder)
                for row in range(len(items))
            ]
            if any(describe_type_mismatches(headers, None)):
                raise ValueError("The files in X differ in dtype.")
        bands, heights, widths = np.array([header[:3] for header in headers]).T
        # Median sides, shorter and longer apart: a dataset mixes portrait and landscape.
        sides = np.median(np.sort([heights, widths], axis=0), axis=1).astype(int).tolist()
        height, width = sides if np.median(widths - heights) >= 0 else sides[::-1]
        self.shape = (channels or int(bands.max()), height, width)
        self._sizes = np.column_stack([heights, widths])
        white_levels = dict(zip(VALUE_TYPES, (255.0, 65535.0, 0.0)))
        self._white_levels = np.array([white_levels[header.type] for header in headers])
        self.dtype = np.dtype(np.uint8 if (self._white_levels == 255).all() else np.float32)
        self._has_large_image = (heights * widths).max() > (Image.MAX_IMAGE_PIXELS or np.inf)

    def get_sizes(self) -> np.ndarray:
        return self._sizes[self._rows]

    @contextmanager
    def _report_failures(self) -> Iterator[None]:
        # Warning filters are shared by all threads, so they are changed only if needed.
        with (
            super()._report_failures(),
            ignore_size_warning() if self._has_large_image else nullcontext(),
        ):
            yield

    def get_white_levels(self, rows: np.ndarray) -> np.ndarray:
        return self._white_levels[self._rows[rows]]

    def _decode_row(self, row: int, resizer: Resizer) -> DecodedImage:
        item = self._items[row]
        if row in self._digests:
            # One read serves the hash and the decoder, so a replaced file cannot go unnoticed.
            item = read_content(item)
            self._is_modified[row] |= compute_content_digest(item) != self._digests[row]
        return decode_image(item, self.shape[0], resizer)


class LoaderSource(_ItemSource):
    """Items that a user's function converts to arrays."""

    def __init__(
        self, items: list[Any], loader: Loader, cache: Cache | None, errors: Errors
    ) -> None:
        super().__init__(items, loader, errors)
        self._load_item, self._cache = loader, cache
        self._get_loader_fingerprint = memoize(partial(compute_fingerprint, loader))
        self._probed: dict[int, np.ndarray] = {}
        self._summaries: dict[int, tuple[float, ...]] = {}
        # Arrays that are already in memory are free to inspect.
        probe_count = len(items) if loader is to_host else _PROBE_COUNT
        positions = np.linspace(0, len(items) - 1, probe_count)
        self._probed_rows = np.unique(positions.round()).astype(int)
        probes = self._summarize_rows(self._probed_rows, keep_images=True)[:, :4].astype(int)
        # An unreadable row's summary is zeros.
        probes = probes[probes[:, 0] > 0] if probes.any() else probes
        height, width, channels, type_index = np.sort(probes, axis=0)[len(probes) // 2].tolist()
        self.shape, self._type = (channels, height, width), VALUE_TYPES[type_index]
        self.dtype = np.dtype(np.uint8 if self._type == "uint8" else np.float32)

    def get_sizes(self) -> np.ndarray:
        return self._summarize_rows(np.arange(len(self)))[:, :2].astype(int)

    def has_constant_alpha(self) -> bool:
        # The probes rule out most real fourth bands without a pass over all the files.
        return self.shape[0] in ALPHA_CHANNEL_COUNTS and all(
            np.ptp(self._summarize_rows(rows)[:, 4]) == 0
            for rows in (self._probed_rows, np.arange(len(self)))
        )

    def _summarize_rows(self, rows: np.ndarray, keep_images: bool = False) -> np.ndarray:
        """Return the columns height, width, channels, index in `VALUE_TYPES`, and constant alpha.

        The last is NaN for an image whose last channel varies.
        """

        def get_summary(row: int) -> tuple[float, ...]:
            if row not in self._summaries and self._spool is not None:
                self._get_decoded_image(row, PROBE_RESIZER)
            elif row not in self._summaries:
                image = self._load_row(row)
                if keep_images:
                    self._probed[row] = image
            return self._summaries[row]

        summaries = np.empty((len(rows), 5))
        self._fill_rows(summaries, rows, get_summary, self._cache, "summaries")
        return summaries

    def _load_row(self, row: int) -> np.ndarray:
        image = load_array(self._items[row], self._load_item)
        if row in self._digests:
            # The loader opens the file itself, so the file is hashed before and after.
            self._is_modified[row] |= self._compute_digest(row) != self._digests[row]
        alpha = image[0, 0, -1]
        is_constant = image.shape[2] in ALPHA_CHANNEL_COUNTS and (image[..., -1] == alpha).all()
        type_index = VALUE_TYPES.index(get_value_type(image))
        self._summaries[row] = (*image.shape, type_index, float(alpha) if is_constant else np.nan)
        return image

    def get_digests(self) -> list[bytes]:
        salt = self._get_loader_fingerprint().encode()
        return [hash_bytes(salt, digest) for digest in self.get_content_digests()]

    def _decode_row(self, row: int, resizer: Resizer) -> DecodedImage:
        image = self._probed.pop(row, None)
        if image is None:
            image = self._load_row(row)
        if self.has_alpha and image.shape[2] == self.shape[0] + 1:
            image = image[..., :-1]
        if (image.shape[2], get_value_type(image)) != (self.shape[0], self._type):
            raise ValueError("loader must return one dtype and channel count for all the images.")
        return DecodedImage(image, image.shape[:2])
