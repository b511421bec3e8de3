"""The base class of the augmentation steps."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import BaseEstimator

from .._images import Size
from .._utils.device import to_device
from .._utils.params import check_number


class Step(BaseEstimator):
    """Base class of the augmentation steps. A subclass writes `apply`.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import Step
    >>> class Dim(Step):
    ...     def apply(self, images, rng):
    ...         factors = images.new_tensor(rng.uniform(0.5, 1, len(images)))
    ...         return images * factors[:, None, None, None]
    >>> Dim()(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        """Return new images, with a separate draw from `rng` for each."""
        raise NotImplementedError(f"{type(self).__name__} must define apply.")

    def __call__(
        self, images: torch.Tensor, rng: np.random.Generator | None = None
    ) -> torch.Tensor:
        """Augment a float N×C×H×W batch in 0–1. Without `rng`, it is seeded from torch."""
        if images.ndim != 4 or not images.is_floating_point():
            raise ValueError(
                f"{type(self).__name__} requires a float N×C×H×W batch, got "
                f"{images.dtype} of shape {tuple(images.shape)}."
            )
        rng = rng or np.random.default_rng(int(torch.randint(2**31, ())))
        return self.apply(images, rng)


def transform_selected(
    images: torch.Tensor, selected: np.ndarray, transform: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Return the batch with `transform` applied to the images where `selected` is True."""
    if not selected.any():
        return images
    rows = to_device(np.flatnonzero(selected), images.device)
    # With the channels last, as batches have them, each image is one block to copy.
    blocks = images.permute(0, 2, 3, 1)
    transformed = transform(blocks.index_select(0, rows).permute(0, 3, 1, 2))
    return blocks.index_copy(0, rows, transformed.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def warp_affine(images: torch.Tensor, matrices: np.ndarray) -> torch.Tensor:
    """Resample each image by its 2×3 affine matrix, and pad by reflection."""
    affine = to_device(matrices, images.device).to(images.dtype)
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def draw_bernoulli_mask(p: float, n_images: int, rng: np.random.Generator) -> np.ndarray:
    return rng.random(n_images) < check_number("p", p, 0, 1)


def draw_boxes(fractions: np.ndarray, size: Size, rng: np.random.Generator) -> list[np.ndarray]:
    """Return N×H and N×W masks of boxes with random centres, cut at the edges of `size`."""
    distances = [np.arange(n) + 0.5 - n * rng.random((len(fractions), 1)) for n in size]
    return [np.abs(each) < fractions[:, None] * n / 2 for each, n in zip(distances, size)]


def compute_outer_product(
    rows: np.ndarray, columns: np.ndarray, images: torch.Tensor
) -> torch.Tensor:
    """Return N×1×H×W masks: the outer products of N×H and N×W factors."""
    device = images.device
    return to_device(rows, device)[:, None, :, None] * to_device(columns, device)[:, None, None]
