"""Layer conductance: the attribution of a score to each spatial position of each layer."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .._model import Network
from ._layers import iterate_main_layers, reshape_to_grid

# The points on the path from baseline to image. Normalisation layers change fastest near 0.
_PATH_STEPS = (0, 0.08, 0.25, 0.55, 1)
# The standard deviation of the smoothing, as a fraction of the image's side.
_SMOOTHING = 1 / 20

type Grids = dict[int, tuple[torch.Tensor, torch.Tensor]]
type ScoreFunction = Callable[[torch.Tensor], torch.Tensor]


class Conductance:
    """Maps of conductance, added over the input and the main layers of a copy of `network`.

    A unit's conductance is its contribution to the integrated gradient of a score, along the
    straight path from a baseline image to the real one.

    No one layer suits all networks: the last ones of a small CNN are too coarse, and the
    first ones of a transformer too noisy. Each has the same weight, and noise cancels.
    """

    def __init__(self, network: Network) -> None:
        self.network = copy.deepcopy(network).requires_grad_(False)
        self._outputs: list[torch.Tensor] = []
        body = self.network.encoder.body
        body.register_forward_pre_hook(lambda _, inputs: self._record_output(inputs[0]))
        for layer in dict.fromkeys(iterate_main_layers(body)):
            layer.register_forward_hook(lambda _, inputs, output: self._record_output(output))

    def _record_output(self, output: Any) -> None:
        is_new = not any(output is recorded for recorded in self._outputs)
        if isinstance(output, torch.Tensor) and output.requires_grad and is_new:
            self._outputs.append(output)

    def __call__(
        self, images: torch.Tensor, baselines: torch.Tensor, compute_score: ScoreFunction
    ) -> torch.Tensor:
        """Return N×H×W maps, 0 or above. `compute_score` turns the head's outputs into N values."""
        conductances: dict[int, torch.Tensor] = {}
        previous: Grids = {}
        for step in _PATH_STEPS:
            point = baselines.lerp(images, step).requires_grad_()
            current = self._compute_layer_grids(point, compute_score)
            for layer in previous.keys() & current.keys():
                (old, old_gradient), (new, new_gradient) = previous[layer], current[layer]
                # The trapezoid rule.
                conductance = ((old_gradient + new_gradient) * (new - old)).sum(1, keepdim=True)
                conductances[layer] = conductances.get(layer, 0) + conductance
            previous = current
        views = self._outputs[0]
        total = torch.zeros_like(views[:, :1].detach())
        for conductance in conductances.values():
            smoothed = _upsample_and_smooth(conductance, views.shape[2:])
            total += smoothed.relu() / smoothed.abs().sum((2, 3), keepdim=True).clamp_min(1e-30)
        # The encoder may show the body mirrored views. Backpropagation undoes the mirroring.
        return torch.autograd.grad(views, point, total.expand_as(views))[0].sum(1)

    def _compute_layer_grids(self, images: torch.Tensor, compute_score: ScoreFunction) -> Grids:
        self._outputs.clear()
        total = compute_score(self.network.head(self.network.encoder(images))).sum()
        if not total.requires_grad:
            raise ValueError(
                "heat_maps requires gradients, but backbone propagates none to its input. "
                "Remove any detach or no_grad from its forward."
            )
        shape, grids = self._outputs[0].shape, {}
        gradients = torch.autograd.grad(total, self._outputs, allow_unused=True)
        for layer, (output, gradient) in enumerate(zip(self._outputs, gradients)):
            values = reshape_to_grid(output.detach(), shape)
            if values is not None and gradient is not None:
                grids[layer] = (values, reshape_to_grid(gradient, shape))
        return grids  # type: ignore[return-value]


def _upsample_and_smooth(maps: torch.Tensor, size: torch.Size) -> torch.Tensor:
    """Upsample N×1×h×w maps to `size`, and smooth them with a Gaussian."""
    deviation = _SMOOTHING * size.numel() ** 0.5
    axes = (torch.arange(side, device=maps.device) / deviation for side in size)
    row_kernel, column_kernel = (torch.exp(-((axis[:, None] - axis) ** 2) / 2) for axis in axes)
    return row_kernel @ F.interpolate(maps, size, mode="bilinear") @ column_kernel
