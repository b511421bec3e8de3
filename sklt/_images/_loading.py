"""Loading one row, and finding the rows that cannot be loaded."""

import io
import statistics
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from PIL import Image

from .._utils.params import to_host
from ._arrays import has_channels_first_layout
from ._decode import ImageHeader, decode_image, read_header
from ._failures import describe_failure
from ._items import as_items, is_file, resolve_item
from ._levels import check_finite_pixels
from ._parallel import map_in_threads
from ._resize import Resizer

type Loader = Callable[[Any], Any]
# Each has its own white level, so they cannot be mixed in one input.
VALUE_TYPES = ("uint8", "other integers", "floats")
PROBE_RESIZER = Resizer((8, 8))


def get_value_type(image: Any) -> str:
    """Return which of `VALUE_TYPES` an array or a tensor has."""
    dtype = np.asarray(to_host(image)).dtype
    return VALUE_TYPES[0 if dtype == np.uint8 else 2 if dtype.kind == "f" else 1]


def load_array(item: Any, loader: Loader) -> np.ndarray:
    # A loader would move the position of the user's file object.
    image = np.asarray(to_host(loader(io.BytesIO(resolve_item(item)) if is_file(item) else item)))
    if image.ndim not in (2, 3) or image.dtype.kind not in "biuf" or not image.size:
        raise ValueError(
            f"loader must return an H×W or H×W×C array of numbers, got {image.dtype} "
            f"of shape {image.shape}"
        )
    check_finite_pixels(image)
    if image.ndim == 2:
        return image[:, :, None]
    is_channels_first = has_channels_first_layout(image.shape, image.shape)
    return image.transpose(1, 2, 0) if is_channels_first else image


def ignore_size_warning() -> AbstractContextManager[None]:
    """Ignore Pillow's warning about large images that are within `MAX_PIXELS`."""
    return warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning)


def describe_type_mismatches(headers: list[Any], loader: Loader | None) -> list[str]:
    """Return how each image's type or channels differ from the majority's, or ""."""

    def describe_type(header: ImageHeader | str) -> str:
        # Pillow converts channels, and an 8-bit file suits any scale.
        if isinstance(header, str) or (header.type == "uint8" and not loader):
            return ""
        return f"{header.type} with {header.channels} channels" if loader else header.type

    type_names = list(map(describe_type, headers))
    majority = statistics.mode([name for name in type_names if name] or [""])
    advice = f"but the others as {majority}; all images need one type, scale and channel count"
    return ["" if name in ("", majority) else f"loads as {name}, {advice}" for name in type_names]


def find_failure_reasons(items: list[Any], loader: Loader | None) -> list[str]:
    def probe_item(item: Any) -> ImageHeader | str:
        try:
            if loader:
                image = load_array(item, loader)
                height, width, channels = image.shape
                return ImageHeader(channels, height, width, get_value_type(image))
            decode_image(item, 1, PROBE_RESIZER)
            return read_header(item)
        # Decoders and users' loaders raise many exception types; report them all.
        except Exception as error:
            return describe_failure(error, item)

    with ignore_size_warning():
        results = map_in_threads(probe_item, items)
    mismatches = describe_type_mismatches(results, loader)
    return [result if isinstance(result, str) else m for result, m in zip(results, mismatches)]


def check_images(X: Any, loader: Loader | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Find the files that `fit` cannot read, by decoding each.

    Parameters
    ----------
    X : list, array or Series of paths, bytes, binary files or PIL images
    loader : callable or None, default=None
        A function from a path to an array, used instead of Pillow.

    Returns
    -------
    readable : ndarray of bool
        True for the readable rows: keep them with `itertools.compress(X, readable)`, or with
        `X[readable]` if `X` is an array or a Series.
    reasons : ndarray of str
        The error message of each row; empty for a readable one.
    """
    reasons = np.array(find_failure_reasons(as_items(X), loader), dtype=object)
    return reasons == "", reasons
