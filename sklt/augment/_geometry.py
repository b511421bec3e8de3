"""Geometric transforms."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .._utils.device import to_device
from .._utils.params import check_choice, check_number, is_auto
from ._base import Step, compute_outer_product, draw_bernoulli_mask, transform_selected, warp_affine


def _gather_pixels(
    images: torch.Tensor, row_offsets: np.ndarray, column_offsets: np.ndarray
) -> torch.Tensor:
    """Take pixel (r, c) from flat index `row_offsets[r] + column_offsets[c]` of its own image.

    One pass for any shift, flip or rotation; torch's own are slow on channels-last tensors.
    """
    n, channels, height, width = images.shape
    rows = to_device(row_offsets + height * width * np.arange(n)[:, None], images.device)
    indices = rows[:, :, None] + to_device(column_offsets, images.device)[:, None]
    pixels = images.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, indices.flatten())
    return pixels.view(n, height, width, channels).permute(0, 3, 1, 2)


def _flip_images(
    images: torch.Tensor, horizontal: np.ndarray, vertical: np.ndarray, diagonal: np.ndarray
) -> torch.Tensor:
    """Flip each image along the axes whose mask is True for it, the diagonal first."""
    height, width = images.shape[2:]
    if height != width:
        resize = partial(F.interpolate, size=(height, width), mode="bilinear")
        images = transform_selected(images, diagonal, lambda subset: resize(subset.mT))
        diagonal = np.zeros_like(diagonal)

    def get_offsets(length: int, is_reversed: np.ndarray, is_strided: np.ndarray) -> np.ndarray:
        steps = np.where(is_reversed[:, None], np.arange(length)[::-1], np.arange(length))
        return steps * np.where(is_strided, width, 1)[:, None]

    row_offsets = get_offsets(height, vertical, ~diagonal)
    return _gather_pixels(images, row_offsets, get_offsets(width, horizontal, diagonal))


class HorizontalFlip(Step):
    """Flip left and right.

    Parameters
    ----------
    p : float, default=0.5
        The probability that an image is flipped.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import HorizontalFlip
    >>> HorizontalFlip(p=1)(torch.tensor([[[[0.0, 0.5, 1.0]]]])).flatten()
    tensor([1.0000, 0.5000, 0.0000])
    """

    #: The index of the flip among the masks of `_flip_images`.
    _flip_index = 0

    def __init__(self, p: float = 0.5) -> None:
        self.p = p

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        selected = np.zeros((3, len(images)), dtype=bool)
        selected[self._flip_index] = draw_bernoulli_mask(self.p, len(images), rng)
        return _flip_images(images, *selected)


class VerticalFlip(HorizontalFlip):
    """Flip top and bottom.

    Parameters
    ----------
    p : float, default=0.5
        The probability that an image is flipped.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import VerticalFlip
    >>> VerticalFlip(p=1)(torch.tensor([[[[0.0], [1.0]]]])).flatten()
    tensor([1., 0.])
    """

    _flip_index = 1


class Rotate90(Step):
    """Rotate by a random multiple of 90°. A non-square image is stretched to fit.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import Rotate90
    >>> Rotate90()(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        rotations = rng.integers(4, size=len(images))
        return _flip_images(images, rotations >= 2, np.isin(rotations, (1, 2)), rotations % 2 == 1)


class Dihedral(Step):
    """Apply one of the eight flips and 90° rotations, for images with no up or down.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import Dihedral
    >>> Dihedral()(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        return _flip_images(images, *(rng.random((3, len(images))) < 0.5))


class RandomCrop(Step):
    """Pad, then crop back to size at a random offset: a shift by whole pixels.

    Parameters
    ----------
    padding : int or "auto", default="auto"
        The largest shift. "auto" is an eighth of the shorter side.
    mode : {"reflect", "zeros"}, default="reflect"
        The padding mode. Most CIFAR papers use zeros.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import RandomCrop
    >>> RandomCrop(padding=4, mode="zeros")(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """

    def __init__(self, padding: int | str = "auto", mode: str = "reflect") -> None:
        self.padding = padding
        self.mode = mode

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        n, _, height, width = images.shape
        padding: Any = max(1, min(height, width) // 8) if is_auto(self.padding) else self.padding
        check_number("padding", padding, 0, integer=True)

        def draw_indices(length: int) -> tuple[np.ndarray, np.ndarray]:
            shifted = np.arange(length) + rng.integers(-padding, padding + 1, size=(n, 1))
            reflected = np.pad(np.arange(length), padding, mode="reflect")[shifted + padding]
            return reflected, reflected == shifted

        (rows, valid_rows), (columns, valid_columns) = draw_indices(height), draw_indices(width)
        shifted = _gather_pixels(images, rows * width, columns)
        if check_choice("mode", self.mode, ["reflect", "zeros"]) == "zeros":
            return shifted * compute_outer_product(valid_rows, valid_columns, images)
        return shifted


class RandomScale(Step):
    """Zoom in or out about the centre.

    Parameters
    ----------
    scale : (float, float), default=(0.8, 1.25)
        The smallest and the largest zoom.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import RandomScale
    >>> RandomScale((0.9, 1.1))(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """

    def __init__(self, scale: tuple[float, float] = (0.8, 1.25)) -> None:
        self.scale = scale

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        low = check_number("scale[0]", self.scale[0], 0, above=True)
        high = check_number("scale[1]", self.scale[1], low)
        zooms = np.exp(rng.uniform(np.log(low), np.log(high), len(images)))
        return warp_affine(images, np.eye(2, 3) / zooms[:, None, None])
