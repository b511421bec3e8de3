"""The base class of arrays and files as sources of images."""

import copy
import os
from typing import Self

import numpy as np
from sklearn import get_config

from .._cache import Cache
from ._levels import NOT_FINITE
from ._parallel import map_in_threads
from ._range import Limits
from ._resize import Resizer, Size

type Shape = tuple[int, int, int]
#: The channel counts of grey and RGB images with an alpha channel.
ALPHA_CHANNEL_COUNTS = (2, 4)


class ImageSource:
    """Images that are read on demand, in their stored values.

    Attributes
    ----------
    shape : (int, int, int)
        Channels, height and width; for mixed sizes, the median ones.
    kind : {"features", "array", "files"}
        Features are flat rows that need no scaling.
    dtype : numpy.dtype
    has_alpha : bool
        The input has a further, last channel, which is dropped and not counted in `shape`.
    """

    shape: Shape
    kind: str
    dtype: np.dtype
    channels_first = False
    has_alpha = False

    def __init__(self, row_count: int) -> None:
        self._rows = np.arange(row_count)
        self._instance_id = os.urandom(16)
        # Indexed by the original rows, and shared with the views that `select_rows` returns.
        self._digests: dict[int, bytes] = {}
        self._is_modified = np.zeros(row_count, dtype=bool)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def white(self) -> float | None:
        """The white level, if the dtype determines it. 16-bit files may hold 12-bit data."""
        return 255.0 if self.dtype == np.uint8 else None

    def select_rows(self, rows: np.ndarray) -> Self:
        """Return a view of some rows."""
        subset = copy.copy(self)
        subset._rows = self._rows[rows]
        return subset

    def get_content_digests(self) -> list[bytes]:
        """Return a hash of each image's content."""
        missing = [row for row in self._rows.tolist() if row not in self._digests]
        # Rows of an array are hashed too quickly to gain from threads.
        map_rows = map_in_threads if self.kind == "files" else map
        self._digests.update(zip(missing, map_rows(self._compute_digest, missing)))
        return [self._digests[row] for row in self._rows.tolist()]

    def get_digests(self) -> list[bytes]:
        """Return a hash of each image's content and of any loader, to key stored results."""
        return self.get_content_digests()

    def get_keys(self, rows: np.ndarray, cache: Cache) -> list[bytes]:
        """Return the keys of `rows` in `cache`. Only a persistent cache needs content hashes."""
        if cache.directory is not None:
            return self.select_rows(rows).get_digests()
        return [self._instance_id + row.tobytes() for row in self._rows[rows]]

    def match_digests(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask that is False where a file was modified between hashing and decoding."""
        return ~self._is_modified[self._rows[rows]]

    def retain_decoded_images(self) -> None:
        """Keep each first decode for later reads at any size. Call it before `select_rows`."""

    def read_images(
        self, rows: np.ndarray, resizer: Resizer, cache: Cache | None, limits: Limits | None = None
    ) -> np.ndarray:
        """Return an N×H×W×C array: files resized by `resizer`, arrays at their own size.

        Values are clipped to `limits` first.
        """
        raise NotImplementedError

    def get_statistics(self, rows: np.ndarray, cache: Cache | None = None) -> np.ndarray:
        """Return the `STATISTICS` of the images, at their own size."""
        raise NotImplementedError

    def get_white_levels(self, rows: np.ndarray) -> np.ndarray:
        """Return the white level of each file's bit depth, or 0 where there is none."""
        return np.zeros(len(rows))

    def check_finite(self, rows: np.ndarray, magnitudes: np.ndarray) -> None:
        """Raise unless each row's largest absolute value fits in float32."""
        is_finite = magnitudes <= np.finfo(np.float32).max
        if not is_finite.all():
            raise ValueError(
                f"X contains {NOT_FINITE}, first in {self.get_name(rows[is_finite.argmin()])}. "
                "Replace them, for example with numpy.nan_to_num, or remove those rows."
            )

    def get_sizes(self) -> np.ndarray:
        """Return the height and width of every image, as an N×2 array."""
        return np.tile(self.shape[1:], (len(self), 1))

    def has_constant_alpha(self) -> bool:
        """Return whether the last of 2 or 4 channels has one value in all the images."""
        return False

    def drop_alpha(self) -> None:
        """Ignore the last channel."""
        self.shape, self.has_alpha = (self.shape[0] - 1, *self.shape[1:]), True

    def get_image_size(self, row: int) -> Size:
        """Return one image's own height and width."""
        return self.shape[1:]

    def get_name(self, row: int) -> str:
        """Return an image's name for an error message."""
        return f"row {self._rows[row]}"

    def _compute_digest(self, row: int) -> bytes:
        raise NotImplementedError


def get_working_bytes() -> float:
    return get_config()["working_memory"] * 2**20
