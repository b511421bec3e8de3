"""One file or PIL image, decoded as an image viewer displays it."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from ._items import CONTENT_TYPES, READ_LOCK, get_orientation, resolve_item
from ._levels import check_finite_pixels
from ._resize import Box, Resizer, Size

MAX_PIXELS = 175_000_000
#: A large JPEG is decoded at 1/2, 1/4 or 1/8 scale, while each side keeps this many pixels,
#: and this multiple of the output size. Lower values would change predictions or duplicates.
_INPUT_DRAFT, _THUMBNAIL_DRAFT = (480, 3), (1, 2)
_GREY_MODES = ("1", "L", "LA", "La")
_NEAR_WHITE = 224
_Tag, _Transpose = ExifTags.Base, Image.Transpose
#: For each EXIF orientation: the transposition, and whether it mirrors the x and the y origin.
_EXIF_TRANSPOSES = {
    2: (_Transpose.FLIP_LEFT_RIGHT, True, False),
    3: (_Transpose.ROTATE_180, True, True),
    4: (_Transpose.FLIP_TOP_BOTTOM, False, True),
    5: (_Transpose.TRANSPOSE, False, False),
    6: (_Transpose.ROTATE_270, True, False),
    7: (_Transpose.TRANSVERSE, True, True),
    8: (_Transpose.ROTATE_90, False, True),
}


class ImageHeader(NamedTuple):
    """An image's shape and value type: "uint8", "other integers" or "floats"."""

    channels: int
    height: int
    width: int
    type: str


class DecodedImage(NamedTuple):
    """Decoded pixels, with the EXIF orientation applied and in the stored value range.

    `size` is the full height and width, and `box` the valid region of a downscaled JPEG.
    """

    pixels: Image.Image | np.ndarray
    size: Size
    box: Box | None = None


def _make_unsupported_error(reason: str, loader: str = "tifffile.imread") -> ValueError:
    return ValueError(f"{reason}; read it with loader=, such as {loader}")


@contextmanager
def _open_image(item: Any) -> Iterator[Image.Image]:
    item = resolve_item(item)
    if isinstance(item, Image.Image):
        _check_decoder_support(item)
        with READ_LOCK:
            item.load()
        yield item
    elif isinstance(item, (str, os.PathLike, *CONTENT_TYPES)):
        with Image.open(io.BytesIO(item) if isinstance(item, CONTENT_TYPES) else item) as image:
            if image.format == "TIFF":
                image.seek(_find_main_page(image))
            _check_decoder_support(image)
            yield image
    else:
        raise TypeError(f"expected a path, encoded bytes or a PIL image, got {type(item).__name__}")


def _find_main_page(tiff: Any) -> int:
    """Return the largest page, if the others are thumbnails, pyramid levels or masks."""
    pages = [
        (not tiff.tag_v2.get(_Tag.NewSubfileType, 0) & 0b101, tiff.width * tiff.height)
        for _ in ImageSequence.Iterator(tiff)
    ]
    if pages.count(max(pages)) > 1:
        raise _make_unsupported_error("a TIFF stack, of which Pillow reads one slice")
    return pages.index(max(pages))


def _check_decoder_support(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if image.format == "FITS" and image.mode.startswith("I"):
        raise _make_unsupported_error(
            "a FITS file of 16- or 32-bit integers, whose sign or BZERO offset Pillow ignores",
            "astropy.io.fits.getdata",
        )
    tags = getattr(image, "tag_v2", {})
    bands, bits = tags.get(_Tag.SamplesPerPixel, 1), max(tags.get(_Tag.BitsPerSample, (1,)))
    if (bits > 8 and bands > 1) or bands > len(image.getbands()):
        raise _make_unsupported_error(f"a multi-band {bits}-bit TIFF, which Pillow would truncate")


def _get_mode_type(image: Image.Image) -> str:
    return {"I": "other integers", "F": "floats"}.get(image.mode[0], "uint8")


def _get_oriented_size(image: Image.Image) -> Size:
    # A PNG is decoded whole to look for EXIF at its end, and Pillow rotates a TIFF itself.
    is_transposed = "exif" in image.info and get_orientation(image) > 4
    return image.size if is_transposed else image.size[::-1]


def read_header(item: Any) -> ImageHeader:
    """Return the shape and the value type, without decoding the pixels."""
    with _open_image(item) as image:
        is_grey = image.mode in _GREY_MODES or _get_mode_type(image) != "uint8"
        return ImageHeader(1 if is_grey else 3, *_get_oriented_size(image), _get_mode_type(image))


def decode_image(item: Any, channels: int, resizer: Resizer) -> DecodedImage:
    """Return an 8-bit image with `channels`, or the H×W×1 values if it has more bits."""
    with _open_image(item) as image:
        size, draft = image.size, None
        tiles, is_8_bit = getattr(image, "tile", None), _get_mode_type(image) == "uint8"
        loses_low_byte = tiles and is_8_bit and _has_16_bits(tiles[0][3])
        if image.format in ("JPEG", "MPO") and tiles:
            output_size = resizer.compute_inner_size(*_get_oriented_size(image))
            min_side, margin = _THUMBNAIL_DRAFT if resizer.is_thumbnail else _INPUT_DRAFT
            height, width = (max(min_side, margin * side) for side in output_size)
            is_transposed = get_orientation(image) > 4
            draft = image.draft(None, (height, width) if is_transposed else (width, height))
        image.load()
        orientation = get_orientation(image)
    if loses_low_byte and np.asarray(image)[..., :3].max() <= 16:
        raise _make_unsupported_error(
            "16-bit colour with dark or 12-bit values, which Pillow truncates to 16 levels",
            "imagecodecs.imread",
        )
    size, (width, height) = (size, draft[1][2:]) if draft else (image.size, image.size)
    image = _composite_alpha(image, channels) if is_8_bit else _convert_to_float(image)
    left, top = 0.0, 0.0
    if orientation in _EXIF_TRANSPOSES:
        method, from_right, from_bottom = _EXIF_TRANSPOSES[orientation]
        image = image.transpose(method)
        if orientation > 4:
            size, width, height = size[::-1], height, width
        left = image.width - width if from_right else 0.0
        top = image.height - height if from_bottom else 0.0
    pixels = np.asarray(image)[:, :, None] if image.mode == "F" else image
    return DecodedImage(pixels, size[::-1], (left, top, left + width, top + height))


def _has_16_bits(decoder_arguments: Any) -> bool:
    """Return whether a PNG's raw mode, or a PPM's largest value, means 16-bit colour."""
    last = decoder_arguments[-1:] if isinstance(decoder_arguments, tuple) else ()
    return str(decoder_arguments).endswith(";16B") or last == (65535,)


def _convert_to_float(image: Image.Image) -> Image.Image:
    values, tags = np.array(image, dtype=np.float32), getattr(image, "tag_v2", {})
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = 65535
    # Pillow inverts a WhiteIsZero TIFF only up to 8 bits.
    if tags.get(_Tag.PhotometricInterpretation) == 0:
        if image.mode == "F":
            raise _make_unsupported_error("a WhiteIsZero float TIFF, which has no black level")
        black = tags.get(_Tag.MaxSampleValue, 2 ** max(tags[_Tag.BitsPerSample]) - 1)
        values = np.float32(np.max(black)) - values
    check_finite_pixels(values)
    return Image.fromarray(values)


def _composite_alpha(image: Image.Image, channels: int) -> Image.Image:
    """Composite over a white background, or over a black one if the foreground is white."""
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
        histogram = np.array(image.convert("L").histogram(alpha))
        if not histogram.any() and np.ptp(np.asarray(image), axis=(0, 1)).any():
            raise _make_unsupported_error(
                "alpha is 0 in every pixel", "a function that selects the colour channels"
            )
        background = "black" if histogram[_NEAR_WHITE:].sum() > 0.9 * histogram.sum() else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)
