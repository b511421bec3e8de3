"""Photometric transforms."""

import math

import numpy as np
import torch

from .._utils.device import to_device
from .._utils.params import check_number
from ._base import Step, compute_outer_product, draw_bernoulli_mask, draw_boxes, transform_selected

_BLUR_BLOCK_SIZE = 128


class ColorJitter(Step):
    """Change brightness, contrast, saturation and hue.

    Parameters
    ----------
    brightness, contrast, saturation : float, default=0.2
        Each is scaled by a factor within this much of 1.
    hue : float, default=0.0
        The largest hue shift, as a fraction of the colour wheel, up to 0.5. For RGB images.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import ColorJitter
    >>> ColorJitter(hue=0.1)(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """

    def __init__(
        self,
        brightness: float = 0.2,
        contrast: float = 0.2,
        saturation: float = 0.2,
        hue: float = 0.0,
    ) -> None:
        self.brightness = brightness
        self.contrast = contrast
        self.saturation = saturation
        self.hue = hue

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        n, channels, height, width = images.shape

        def draw_factors(name: str) -> np.ndarray:
            jitter = check_number(name, getattr(self, name), 0, 1)
            return rng.uniform(1 - jitter, 1 + jitter, (n, 1, 1))

        # All four are linear in a pixel's channels, so one matrix does them at once.
        grey = np.full((channels, channels), 1 / channels)
        colour = np.eye(channels) - grey
        if check_number("hue", self.hue, 0, 0.5) and channels == 3:
            angles = 2 * np.pi * rng.uniform(-self.hue, self.hue, (n, 1, 1))
            quarter_turn = np.cross(np.eye(3), np.full(3, 3**-0.5))
            colour = np.cos(angles) * colour + np.sin(angles) * quarter_turn
        brightness, contrast = draw_factors("brightness"), draw_factors("contrast")
        matrices = brightness * contrast * (grey + draw_factors("saturation") * colour)

        pixels = images.permute(0, 2, 3, 1).reshape(n, -1, channels)
        mean_weights = to_device(brightness * (1 - contrast), images.device)
        offsets = (mean_weights * pixels.mean((1, 2), keepdim=True)).to(pixels)
        pixels = offsets.baddbmm(pixels, to_device(matrices, images.device).to(pixels))
        return pixels.clamp_(0, 1).view(n, height, width, channels).permute(0, 3, 1, 2)


class Blur(Step):
    """Blur with a Gaussian.

    Parameters
    ----------
    sigma : (float, float), default=(0.1, 1.5)
        The smallest and the largest standard deviation, in pixels.
    p : float, default=0.5
        The probability that an image is changed.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import Blur
    >>> Blur(sigma=(0.5, 2.0))(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """

    def __init__(self, sigma: tuple[float, float] = (0.1, 1.5), p: float = 0.5) -> None:
        self.sigma = sigma
        self.p = p

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        low = check_number("sigma[0]", self.sigma[0], 0, above=True)
        high = check_number("sigma[1]", self.sigma[1], low)
        selected = draw_bernoulli_mask(self.p, len(images), rng)
        sigmas = to_device(rng.uniform(low, high, (len(images), 1, 1, 1))[selected], images.device)

        def blur_axis(subset: torch.Tensor, axis: int) -> torch.Tensor:
            length, radius, blocks = subset.shape[axis], math.ceil(5 * high), []
            # Each block of the result needs only a band of the image, so memory stays linear.
            for start in range(0, length, _BLUR_BLOCK_SIZE):
                stop = min(start + _BLUR_BLOCK_SIZE, length)
                first, last = max(0, start - radius), min(length, stop + radius)
                indices = torch.arange(first, last, device=subset.device)
                distances = indices - indices[start - first : stop - first, None]
                # The floor keeps denormal numbers, which are slow, out of the product.
                exponents = (-0.5 * (distances / sigmas) ** 2).clamp_min(-30)
                weights = exponents.softmax(-1).to(subset.dtype)
                band = subset.narrow(axis, first, last - first)
                blocks.append(weights @ band if axis == 2 else band @ weights.mT)
            return blocks[0] if len(blocks) == 1 else torch.cat(blocks, axis)

        return transform_selected(images, selected, lambda each: blur_axis(blur_axis(each, 2), 3))


class GaussianNoise(Step):
    """Add noise to every pixel.

    Parameters
    ----------
    sigma : float, default=0.05
        The standard deviation, on the scale of 0–1.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import GaussianNoise
    >>> GaussianNoise(sigma=0.1)(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """

    def __init__(self, sigma: float = 0.05) -> None:
        self.sigma = sigma

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        check_number("sigma", self.sigma, 0)
        generator = torch.Generator("cpu" if images.is_meta else images.device)
        generator.manual_seed(int(rng.integers(2**62)))
        noise = torch.randn(images.shape, generator=generator, device=images.device)
        return images.add(noise.to(images.dtype), alpha=self.sigma).clamp_(0, 1)


class Cutout(Step):
    """Cover a random box with the image's mean colour.

    Parameters
    ----------
    size : float, default=0.4
        The box's sides, as a fraction of the image's.
    p : float, default=1.0
        The probability that an image is changed.

    References
    ----------
    T. DeVries and G. W. Taylor, "Improved Regularization of Convolutional Neural Networks
    with Cutout", arXiv:1708.04552, 2017.

    Examples
    --------
    >>> import torch
    >>> from sklt.augment import Cutout
    >>> Cutout(size=0.5)(torch.rand(8, 3, 32, 32)).shape
    torch.Size([8, 3, 32, 32])
    """

    def __init__(self, size: float = 0.4, p: float = 1.0) -> None:
        self.size = size
        self.p = p

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        n, channels, height, width = images.shape
        sizes = check_number("size", self.size, 0, 1) * draw_bernoulli_mask(self.p, n, rng)
        rows, columns = draw_boxes(sizes, (height, width), rng)
        # Merge width and channels: a last axis of only three values vectorises poorly.
        lines = images.permute(0, 2, 3, 1).reshape(n, 1, height, width * channels)
        fill = lines.mean(2).view(n, 1, width, channels).mean(2, keepdim=True).tile(width)
        box = compute_outer_product(rows, columns.repeat(channels, axis=1), images)
        return torch.where(box, fill, lines).view(n, height, width, channels).permute(0, 3, 1, 2)
