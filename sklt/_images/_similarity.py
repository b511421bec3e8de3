"""Pixel-wise comparison of image pairs. Tolerances are relative, so any pixel range works."""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F

# Luma and a quarter of the chroma, which JPEG keeps far less exactly.
_FROM_RGB = torch.tensor([[0.299, 0.587, 0.114], [-0.042, -0.083, 0.125], [0.125, -0.105, -0.02]])
_MIN_DETAIL_SIDE = 128
# In fine detail, JPEG and resampling leave errors of this fraction of an edge's contrast, and
# within this radius of a strong edge.
_DETAIL_EDGE_TOLERANCE, _RINGING_RADIUS = 0.15, 6


def transform_images(images: torch.Tensor, transform: int) -> torch.Tensor:
    """Apply one of the 8 dihedral transforms: bit 4 transposes, then bits 1 and 2 flip an axis."""
    axes = [axis for axis, bit in ((2, 1), (3, 2)) if transform & bit]
    images = images.mT if transform & 4 else images
    return images.flip(axes) if axes else images


def apply_transforms(images: torch.Tensor, transforms: np.ndarray) -> torch.Tensor:
    """Transform each image in place by its own entry of `transforms`."""
    for transform in set(transforms.tolist()) - {0}:
        mask = transforms == transform
        images[mask] = transform_images(images[mask], transform)
    return images


def are_near_duplicates(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return whether each pair differs only by compression, resizing and sensor noise."""
    shift = (first - second).mean((2, 3)).abs().amax(1)
    matches = shift <= 2.5 * first.abs().amax((1, 2, 3)) / 255
    kept = matches.nonzero()[:, 0]

    first, second = to_luma_chroma(first[kept]), to_luma_chroma(second[kept])
    residual, average = _compute_residual(first, second), (first + second) / 2
    gain = _fit_slope(residual, average - average.mean((2, 3), keepdim=True)).flatten()
    contrast = compute_contrast(first, compute_grey_level(first))
    is_close = (_compute_rms(residual) <= 0.13 * contrast) & (gain.abs() <= 0.04)

    has_defect, typical = _detect_defects(first[is_close], second[is_close], residual[is_close])
    matches[kept] = is_close.masked_scatter(is_close, ~has_defect & (typical <= 0.08))
    return matches


def have_equal_details(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return whether each pair of large images has no local difference, at any scale."""
    planes = to_luma_chroma(first), to_luma_chroma(second)
    residual = _compute_residual(*planes)
    # A smooth change of illumination would raise the noise estimate, and so hide a defect.
    residual -= F.interpolate(F.avg_pool2d(residual, 16), residual.shape[2:], mode="bilinear")
    matches = ~_detect_defects(*planes, residual, is_detail=True)[0]
    if first.shape[2] > _MIN_DETAIL_SIDE:
        matches &= have_equal_details(F.avg_pool2d(first, 2), F.avg_pool2d(second, 2))
    return matches


def _compute_residual(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the difference, without the part that the blur of resizing explains."""
    average = (first + second) / 2
    counts = _reduce_neighbourhoods(torch.ones_like(average[:1, :1]), torch.add)
    detail = average - _reduce_neighbourhoods(average, torch.add) / counts
    return first - second - _fit_slope(first - second, detail).clamp(-1, 1) * detail


def _detect_defects(
    first: torch.Tensor, second: torch.Tensor, residual: torch.Tensor, is_detail: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return whether each residual has a peak, and its typical size relative to the edges."""
    error, level = _compute_channel_norm(residual).flatten(1), compute_grey_level(first)
    # Compression leaves errors all over the image, mostly at edges. A defect leaves one peak.
    edges = _compute_local_range(first).minimum(_compute_local_range(second))[:, None]
    if is_detail:
        strong_edges = edges - 64 * level.view(-1, 1, 1, 1)
        for _ in range(_RINGING_RADIUS):
            strong_edges = _reduce_neighbourhoods(strong_edges, torch.maximum)
        edges = edges.maximum(strong_edges)
    edges = edges.flatten(1)
    relative, pixel_count = error / (edges + 32 * level[:, None]), error.shape[1]
    inlier_count = max(1, pixel_count - 8)
    inliers = np.partition(relative.numpy(), inlier_count - 1)[:, :inlier_count]
    typical = torch.from_numpy(inliers).norm(dim=1) / math.sqrt(inlier_count)
    has_peak = relative.amax(1) > 2.4 * pixel_count**0.25 * (typical + 0.004)

    # Sensor noise is uniform and has light tails, so a far lower peak is already a defect.
    ranks = [math.ceil(quantile * pixel_count) - 1 for quantile in (0.5, 0.9)]
    median, tail = torch.from_numpy(np.sort(error.numpy())[:, ranks]).T
    is_noise = tail <= 2.5 * median + level / 4
    if is_detail:
        # Without the errors that edges explain, the rest is noise, even if it is not uniform.
        error, is_noise = error - _DETAIL_EDGE_TOLERANCE * edges, torch.ones_like(is_noise)
    return has_peak | (is_noise & (error.amax(1) > 3.5 * tail + 3 * level)), typical.nan_to_num()


def _fit_slope(values: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    """Return, for each image, the multiple of `basis` that is nearest to `values`."""
    overlap, energy = ((part * basis).sum((1, 2, 3), keepdim=True) for part in (values, basis))
    return (overlap / energy).nan_to_num()


def to_luma_chroma(images: torch.Tensor) -> torch.Tensor:
    return (_FROM_RGB @ images.flatten(2)).view(images.shape) if images.shape[1] == 3 else images


def _compute_channel_norm(planes: torch.Tensor) -> torch.Tensor:
    return planes[:, 0].abs() if planes.shape[1] == 1 else planes.square().sum(1).sqrt_()


def _compute_rms(planes: torch.Tensor) -> torch.Tensor:
    return planes.flatten(1).norm(dim=1) / math.sqrt(math.prod(planes.shape[2:]))


def compute_grey_level(planes: torch.Tensor) -> torch.Tensor:
    """Return one step of 8 bits for each image, if its brightest pixel were white."""
    return _compute_channel_norm(planes).amax((1, 2)) / 255


def compute_contrast(planes: torch.Tensor, grey_level: torch.Tensor) -> torch.Tensor:
    """Return each image's standard deviation, plus a margin for rounding."""
    return _compute_rms(planes - planes.mean((2, 3), keepdim=True)) + 4 * grey_level


def _compute_local_range(planes: torch.Tensor) -> torch.Tensor:
    """Return the range of values in each pixel's 3×3 neighbourhood."""
    highest, lowest = (_reduce_neighbourhoods(planes, f) for f in (torch.maximum, torch.minimum))
    return _compute_channel_norm(highest - lowest)


def _reduce_neighbourhoods(planes: torch.Tensor, combine: Callable) -> torch.Tensor:
    """Reduce each 3×3 neighbourhood axis by axis, several times faster than torch's pooling."""
    for axis in (2, 3):
        result, length = planes.clone(), planes.shape[axis] - 1
        for start in (0, 1):
            view = result.narrow(axis, start, length)
            combine(view, planes.narrow(axis, 1 - start, length), out=view)
        planes = result
    return planes
