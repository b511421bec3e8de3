"""Arrays, tensors and memory maps as a source of images."""

import math
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.utils import gen_batches

from .._cache import Cache
from ._digests import compute_array_digest
from ._levels import compute_statistics
from ._range import Limits
from ._resize import Resizer
from ._source import ALPHA_CHANNEL_COUNTS, ImageSource, Shape

_CHUNK_VALUES = 2**22


class ArraySource(ImageSource):
    """A view of the user's array, which is neither copied whole nor written to."""

    kind = "array"

    def __init__(self, images: np.ndarray, channels_first: bool) -> None:
        super().__init__(len(images))
        self._images = images.transpose(0, 2, 3, 1) if channels_first else images
        _, height, width, channels = self._images.shape
        self.shape = (channels, height, width)
        self.channels_first = channels_first
        self.dtype = images.dtype

    def read_images(
        self, rows: np.ndarray, resizer: Resizer, cache: Cache | None, limits: Limits | None = None
    ) -> np.ndarray:
        images = self._images[self._rows[rows]]
        return images.astype(np.float64).clip(*limits) if limits else images

    def get_statistics(self, rows: np.ndarray, cache: Cache | None = None) -> np.ndarray:
        chunks = gen_batches(len(rows), max(1, _CHUNK_VALUES // math.prod(self.shape)))
        indices = self._rows[rows]
        return np.concatenate([compute_statistics(self._images[indices[c]]) for c in chunks])

    def has_constant_alpha(self) -> bool:
        if self.shape[0] not in ALPHA_CHANNEL_COUNTS:
            return False
        alpha = self._images[..., -1]
        return all((plane == alpha[0, 0, 0]).all() for plane in alpha)

    def drop_alpha(self) -> None:
        super().drop_alpha()
        self._images = self._images[..., :-1]

    def _compute_digest(self, row: int) -> bytes:
        return compute_array_digest(self._images[row])


class FeatureSource(ArraySource):
    """Flat rows that need no scaling: features, or a sampler's images of `shape`."""

    kind = "features"

    def __init__(self, rows: np.ndarray, shape: Shape | None = None) -> None:
        channels, height, width = shape or (rows.shape[1], 1, 1)
        super().__init__(rows.reshape(len(rows), height, width, channels), channels_first=False)

    def read_images(self, rows: np.ndarray, *args: Any, **kwargs: Any) -> np.ndarray:
        values = super().read_images(rows, *args, **kwargs)
        self.check_finite(rows, abs(values).max((1, 2, 3)))
        return values

    def has_constant_alpha(self) -> bool:
        return False


def check_image_shape(image_shape: Any) -> tuple[int, ...]:
    if not (
        isinstance(image_shape, tuple | list)
        and len(image_shape) in (2, 3)
        and all(isinstance(side, Integral) and int(side) > 0 for side in image_shape)
    ):
        raise ValueError(
            "image_shape must be the shape of one image, such as (28, 28) or "
            f"(32, 32, 3); got {image_shape!r}."
        )
    return tuple(map(int, image_shape))


def unflatten_rows(X: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
    if X.shape[1] != math.prod(image_shape):
        raise ValueError(
            f"X has shape {X.shape}, but image_shape={image_shape} requires "
            f"{math.prod(image_shape)} columns."
        )
    return X.reshape(len(X), *image_shape)


def has_channels_first_layout(shape: tuple[int, ...], image_shape: Any = None) -> bool:
    """Return whether one image of `shape` is C×H×W, not H×W×C."""
    first, middle, last = shape
    if image_shape is not None and len(image_shape) == 2:
        return image_shape != (first, middle)
    if image_shape == (middle, last, first) != shape:
        return True
    if (first in (1, 3)) != (last in (1, 3)):
        return first in (1, 3)
    if (first == middle) != (middle == last):
        return middle == last
    if image_shape == shape and first > 4 and 2 * first > min(middle, last):
        return False
    if first < min(middle, last) or last < min(first, middle):
        return first < last
    if image_shape is None:
        raise ValueError(
            f"The channel axis of images of shape {shape} is ambiguous. Put the channels last, "
            "and set image_shape=(height, width, channels)."
        )
    return False
