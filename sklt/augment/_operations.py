"""One random operation for each image, computed for the whole batch at once."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from .._utils.device import to_device
from ._base import Step, draw_bernoulli_mask, transform_selected, warp_affine

# Each operation's maximum strength. At strength 0, each is the identity.
_GEOMETRIC = {"rotate": 0.6, "shear_x": 0.4, "shear_y": 0.4, "shift_x": 0.3, "shift_y": 0.3}
_PHOTOMETRIC = {
    "brightness": 0.9,
    "saturation": 0.9,
    "contrast": 0.9,
    "sharpness": 0.9,
    "roll_channels": 0.6,
    "autocontrast": 1.0,
    "gamma": 1.0,
    "solarise": 1.0,
}
_MAX_STRENGTHS = np.array([*_GEOMETRIC.values(), *_PHOTOMETRIC.values()])
N_OPERATIONS = len(_MAX_STRENGTHS)


class TrivialAugment(Step):
    """Give each image one operation, drawn at random, at a random strength.

    The operations are a rotation of up to 34°; a shear or a shift along either axis; a
    change of brightness, saturation, contrast, sharpness or gamma; auto-contrast;
    solarisation; and a blend with the neighbouring channel. They can change a label that
    depends on angle, position, colour or brightness.

    Parameters
    ----------
    p : float, default=0.9
        The probability that an image is changed.

    References
    ----------
    S. Müller and F. Hutter, "TrivialAugment: Tuning-free Yet State-of-the-Art Data
    Augmentation", ICCV 2021.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import TrivialAugment
    >>> TrivialAugment(p=0.7)(torch.rand(8, 5, 16, 24)).shape
    torch.Size([8, 5, 16, 24])
    """

    def __init__(self, p: float = 0.9) -> None:
        self.p = p

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        return apply_operations(images, draw_strengths(self.p, len(images), rng))


def draw_strengths(p: float, n_images: int, rng: np.random.Generator) -> np.ndarray:
    """Return a row for each image and a column for each operation; a row has one at most."""
    selected = np.eye(N_OPERATIONS)[rng.integers(N_OPERATIONS, size=n_images)]
    strengths = rng.uniform(-1, 1, n_images) * draw_bernoulli_mask(p, n_images, rng)
    return selected * strengths[:, None] * _MAX_STRENGTHS


def apply_operations(images: torch.Tensor, strengths: np.ndarray) -> torch.Tensor:
    """Return the images after the operations that `draw_strengths` drew for them."""
    transforms = (_transform_geometry, _transform_colours)
    for transform, columns in zip(transforms, np.hsplit(strengths, [len(_GEOMETRIC)])):
        rows = columns.any(axis=1)
        images = transform_selected(images, rows, partial(transform, strengths=columns[rows]))
    return images


def _transform_geometry(images: torch.Tensor, strengths: np.ndarray) -> torch.Tensor:
    angle, shear_x, shear_y, shift_x, shift_y = strengths.T
    # The grid runs from -1 to 1 along both sides, whatever their lengths.
    aspect = images.shape[2] / images.shape[3]
    matrices = [
        [np.cos(angle), (shear_x - np.sin(angle)) * aspect, 2 * shift_x],
        [(shear_y + np.sin(angle)) / aspect, np.cos(angle), 2 * shift_y],
    ]
    return warp_affine(images, np.moveaxis(np.array(matrices), 2, 0))


def _transform_colours(images: torch.Tensor, strengths: np.ndarray) -> torch.Tensor:
    columns = to_device(strengths.T[:, :, None, None, None], images.device).to(images.dtype)
    brightness, saturation, contrast, sharpness, roll, stretch, gamma, solarise = columns
    grey = images.mean(1, keepdim=True)
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    blurred = F.avg_pool2d(F.pad(images, (1, 1, 1, 1), "replicate"), 3, stride=1)
    # Most operations interpolate towards a degenerate image, or extrapolate away from it.
    for strength, degenerate in [
        (saturation, grey),
        (contrast, grey.mean((2, 3), keepdim=True)),
        (sharpness, blurred),
        (roll.abs(), torch.where(roll > 0, images.roll(1, 1), images.roll(-1, 1))),
        (stretch.abs(), (images - low) / (high - low).clamp_min(0.05)),
    ]:
        images = images.lerp(degenerate, strength)
    images = images.addcmul(images, brightness).clamp_(0, 1).pow_(gamma.exp())
    return torch.where(images > 1 - solarise.abs(), 1 - images, images)
