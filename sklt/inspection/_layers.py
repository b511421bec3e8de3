"""A network's main layers, and their outputs as grids over the image."""

import math
from collections.abc import Iterator

import torch
from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList)
# Class, distillation and register tokens, which come before the patches.
_MAX_EXTRA_TOKENS = 8


def iterate_main_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers and blocks that a network stacks, but not the insides of a block."""
    for child in module.children():
        yield child
        if any(isinstance(part, _CONTAINERS) for part in child.modules()):
            yield from iterate_main_layers(child)


def reshape_to_grid(values: torch.Tensor, image_shape: torch.Size) -> torch.Tensor | None:
    """Return a layer's values as N×C×h×w, or None if they are no grid over N×C×H×W images.

    They may have their channels first or last, or be a transformer's tokens.
    """
    n_images, _, height, width = image_shape

    def compute_aspect_error(grid: torch.Tensor) -> float:
        rows, columns = grid.shape[2:]
        return abs(rows * width - columns * height) if rows * columns > 1 else math.inf

    if values.shape[:1] != (n_images,):
        return None
    grids = []
    if values.ndim == 4:
        is_channels_first = compute_aspect_error(values) < max(height, width)
        grids.append(values if is_channels_first else values.permute(0, 3, 1, 2))
    if values.ndim == 3:
        for n_extra in range(min(_MAX_EXTRA_TOKENS + 1, values.shape[1])):
            n_patches = values.shape[1] - n_extra
            rows = max(1, round((n_patches * height / width) ** 0.5))
            if n_patches % rows == 0:
                grids.append(values[:, n_extra:].mT.unflatten(2, (rows, -1)))
    # On an oblong image, the extra tokens can pass for one more column, so take the best match.
    grids = [grid for grid in grids if compute_aspect_error(grid) < max(height, width)]
    return min(grids, key=compute_aspect_error, default=None)
