"""Resizing, with the same bicubic filter for files, arrays and exports."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from .._utils.params import check_choice

type Size = tuple[int, int]
type Box = tuple[float, float, float, float]
_BLOCK_SIZE = 256


def check_resize(resize: Any) -> str:
    return check_choice("resize", resize, ("auto", "stretch", "pad"))


@dataclass(frozen=True)
class Resizer:
    """One way to resize, for Pillow images and for tensors, with equal results.

    Attributes
    ----------
    size : (int, int)
    pad : bool
        Keep each image's aspect ratio, and pad it with the mean of its border pixels.
    rounds : bool
        Round and clip 8-bit images after each axis, so that they stay 8-bit.
    is_thumbnail : bool
        The result is not a network's input, so a JPEG may be decoded at a lower resolution.
    """

    size: Size
    pad: bool = False
    rounds: bool = False
    is_thumbnail: bool = False

    def compute_inner_size(self, height: int, width: int) -> tuple[Any, Any]:
        """Return the part of `size` that an image fills. The sides may be symbolic."""
        if not self.pad:
            return self.size
        rows, columns = self.size
        return (
            torch.sym_max(1, torch.sym_min(rows, (height * columns + width // 2) // width)),
            torch.sym_max(1, torch.sym_min(columns, (width * rows + height // 2) // height)),
        )

    def resize_image(self, planes: list[Image.Image], inner: Size, box: Box | None) -> np.ndarray:
        """Return the H×W×C values of one image, whose channels are split among `planes`."""
        if not self.rounds:
            planes = [band.convert("F") for plane in planes for band in plane.split()]
        parts = [np.asarray(_resize_by_axis(plane, inner, box)) for plane in planes]
        values = np.atleast_3d(parts[0]) if len(parts) == 1 else np.dstack(parts)
        if inner == self.size:
            return values
        is_border = np.pad(np.zeros(inner, bool)[1:-1, 1:-1], 1, constant_values=True)
        fill = values[is_border[: inner[0], : inner[1]]].mean(0)
        padded = np.empty((*self.size, values.shape[2]), values.dtype)
        padded[:] = np.floor(fill + 0.5) if self.rounds else fill
        top, left = ((side - filled) // 2 for side, filled in zip(self.size, inner))
        padded[top : top + inner[0], left : left + inner[1]] = values
        return padded

    def resize_batch(self, images: torch.Tensor, white: float = 255.0) -> torch.Tensor:
        """Resize float N×C×H×W images. An exported graph may have dynamic H and W."""
        inner = self.compute_inner_size(*images.shape[2:])

        def round_values(values: torch.Tensor) -> torch.Tensor:
            if not self.rounds:
                return values
            return (values * (255 / white) + 0.5).floor().clamp(0, 255) * (white / 255)

        for axis in (3, 2):
            old, new, filled = images.shape[axis], self.size[axis - 2], inner[axis - 2]
            if _are_static(old, filled) and old == new == filled:
                continue
            images = round_values(_resample_axis(images, axis, new, filled))
        if _are_static(*inner) and inner == self.size:
            return images
        rows, columns = (
            _compute_border_distances(*sides, images.device) for sides in zip(self.size, inner)
        )
        distance = torch.minimum(rows[:, None], columns)
        fill = (images * (distance == 0)).sum((2, 3), keepdim=True) / (distance == 0).sum()
        return torch.where(distance >= 0, images, round_values(fill))


def _compute_border_distances(side: int, filled: int, device: torch.device) -> torch.Tensor:
    """Return each index's distance from the ends of the central `filled`: negative outside."""
    indices = torch.arange(side, device=device) - (side - filled) // 2
    return torch.minimum(indices, filled - 1 - indices)


def _resize_by_axis(plane: Image.Image, size: Size, box: Box | None) -> Image.Image:
    """Resize the width first. Pillow picks its own order, and clips 8-bit values in between."""
    (height, width), bicubic = size, Image.Resampling.BICUBIC
    left, top, right, bottom = box or (0, 0, *plane.size)
    if plane.width != width:
        plane = plane.resize((width, plane.height), bicubic, (left, 0, right, plane.height))
        left, right = 0, width
    return plane.resize((width, height), bicubic, (left, top, right, bottom))


def _are_static(*sides: Any) -> bool:
    return all(isinstance(side, int) for side in sides)


def _resample_axis(images: torch.Tensor, axis: int, new: int, filled: int) -> torch.Tensor:
    """Scale one axis to `filled` pixels, in the middle of `new`.

    As matrix products, the same arithmetic runs on every device and in ONNX.
    """
    old, offset, parts = images.shape[axis], (new - filled) // 2, []
    # Each block of the result needs only a band of the image, so memory stays linear.
    for start in range(0, new, _BLOCK_SIZE):
        first, last = start - offset, min(start + _BLOCK_SIZE, new) - offset
        low, high = 0, old
        if _are_static(old, filled):
            scale = old / filled
            low = min(max(0, math.floor(first * scale - 2 * max(scale, 1))), old - 1)
            high = max(min(old, math.ceil(last * scale + 2 * max(scale, 1))), low + 1)
        targets = torch.arange(min(_BLOCK_SIZE, new - start), device=images.device) + first
        sources = torch.arange(low, high, device=images.device)
        weights = _compute_bicubic_weights(targets, sources, old, filled)
        band = images.narrow(axis, low, high - low)
        parts.append(band @ weights.T if axis == 3 else weights @ band)
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _compute_bicubic_weights(
    targets: torch.Tensor, sources: torch.Tensor, old: int, new: int
) -> torch.Tensor:
    """Return Keys' cubic kernel (a = -0.5), widened when shrinking, as Pillow uses it."""
    # Integers keep the distances exact along a side of any length.
    distances = ((2 * targets[:, None] + 1) * old - (2 * sources + 1) * new).abs()
    x = distances.float() / torch.full_like(sources, 2).mul(torch.sym_max(old, new)).float()
    near, far = (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2
    inside = (x < 2) & ((targets >= 0) & (targets < new))[:, None]
    weights = torch.where(x < 1, near, far) * inside
    return weights / weights.sum(1, keepdim=True).clamp_min(1e-6)
