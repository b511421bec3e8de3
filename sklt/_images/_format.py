"""The input format of a fitted model."""

from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
import torch

from .._utils.params import check_number, is_auto
from ._arrays import has_channels_first_layout
from ._range import Limits, PixelRange
from ._resize import Resizer, Size
from ._source import ImageSource, Shape


@dataclass(frozen=True)
class InputFormat:
    """The form of the training images, and the network's input size."""

    kind: str
    shape: Shape
    channels_first: bool
    size: Size
    range: PixelRange
    #: The images had more than 8 bits, so `range` is in the units of 16-bit files.
    is_high_bit_depth: bool
    #: "stretch" or "pad".
    resize: str = "stretch"
    #: The images were 8-bit files, so every input is rounded to 8 bits when resized.
    rounds: bool = False
    #: The name of the pixels' dtype, which an exported file takes.
    dtype: str = "float32"
    #: The images had a constant alpha channel, which is optional in new input and is ignored.
    has_alpha: bool = False

    @classmethod
    def from_source(
        cls,
        source: ImageSource,
        size: Size = (0, 0),
        resize: str = "stretch",
        limits: Limits | None = None,
    ) -> Self:
        """Return the format of `source`, with the range of `limits` or else of its dtype."""
        is_float = source.kind == "features" or (source.kind, source.dtype.kind) == ("array", "f")
        white = source.white or 65535.0
        pixel_range = PixelRange() if is_float else PixelRange.from_white_level(white)
        if limits and source.kind == "features":
            raise ValueError(
                f"pixel_range={limits} requires images, but X is 2-D. Set image_shape, such as "
                "(32, 32, 3), or pixel_range='auto'."
            )
        if limits:
            # Until the values have been read, only an 8-bit dtype is informative.
            pixel_range = (pixel_range if source.white else PixelRange()).override_limits(*limits)
        is_8_bit = source.dtype == np.uint8 and limits in (None, (0, 255))
        return cls(
            source.kind,
            source.shape,
            source.channels_first,
            size,
            pixel_range,
            is_high_bit_depth=not is_float and source.dtype.itemsize > 1,
            resize=resize,
            rounds=source.kind == "files" and is_8_bit,
            dtype=source.dtype.name,
            has_alpha=source.has_alpha,
        )

    @property
    def resizer(self) -> Resizer:
        return Resizer(self.size, self.resize == "pad", self.rounds)

    @property
    def cache_key(self) -> tuple[Any, ...]:
        """Everything that determines the network's input, as a key for cached features."""
        return (
            astuple(self.resizer),
            astuple(self.range)[:6],
            self.is_high_bit_depth,
            self.shape[0],
        )

    @property
    def converts_uint8(self) -> bool:
        """Whether 8-bit pixels mean 0–255. After a fit on masks or z-scores, they do not."""
        pixel_range = self.range
        if self.dtype == "uint8" and pixel_range.high != 255:
            return False
        is_mask = pixel_range.has_integer_dtype and pixel_range.high == 1
        return pixel_range.is_standard_encoding and not is_mask and self.kind != "features"

    def skips_range_check(self, dtype: np.dtype) -> bool:
        """Return whether values of `dtype` need neither checking nor clipping."""
        return self.kind == "features" or (dtype == np.uint8 and self.converts_uint8)

    def get_black_and_white(self, dtype: np.dtype) -> Limits:
        """Return the values of `dtype` that map to 0 and 1."""
        if dtype == np.uint8 and self.converts_uint8:
            return 0.0, 255.0
        return self.range.low, self.range.high

    def to_network_input(self, raw: torch.Tensor, dtype: np.dtype) -> torch.Tensor:
        """Convert N×H×W×C values of source `dtype` to float N×C×H×W in 0–1, at `size`."""
        if self.has_alpha:
            # Unlike a slice, this exports with a channel axis of any length.
            raw = raw.index_select(3, torch.arange(self.shape[0], device=raw.device))
        low, high = self.get_black_and_white(dtype)
        images = self.resizer.resize_batch(raw.permute(0, 3, 1, 2).float(), high)
        return images if (low, high) == (0, 1) else (images - low if low else images) / (high - low)

    def has_channels_first(self, shape: tuple[int, ...]) -> bool:
        """Return the layout of new images of `shape`, which may differ from fit's."""
        channel_counts = (self.shape[0], self.shape[0] + self.has_alpha)
        first, last = shape[0] in channel_counts, shape[2] in channel_counts
        if first and last:
            return self.channels_first
        return first or (not last and has_channels_first_layout(shape, shape))

    def check_shape(self, source: ImageSource) -> None:
        # A network that was trained on arrays without resizing needs that same size.
        is_fixed = "files" not in (self.kind, source.kind) and self.size == self.shape[1:]
        if (
            (is_fixed and source.shape != self.shape)
            or source.shape[0] != self.shape[0]
            or (source.kind == "features") != (self.kind == "features")
        ):
            raise ValueError(
                f"X has {_format_shape(source.kind, source.shape)}, but the model was fitted on "
                f"{_format_shape(self.kind, self.shape)}. Pass a batch of that shape; for a single "
                "image, pass image[None]."
            )


def check_image_size(image_size: Any) -> Size | None:
    """Return a height and a width, or None for "auto"."""
    if is_auto(image_size):
        return None
    is_pair = isinstance(image_size, tuple | list) and len(image_size) == 2
    height, width = (
        int(check_number("image_size", side, 1, integer=True))
        for side in (image_size if is_pair else [image_size] * 2)
    )
    return height, width


def _format_shape(kind: str, shape: Shape) -> str:
    channels, height, width = shape
    if kind == "features":
        return f"flat rows of {channels} features"
    return f"images of shape {(height, width, channels)} (height, width, channels)"
