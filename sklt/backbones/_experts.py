"""Layers that run several small networks (experts) in parallel, in one call.

As in RIDE (Wang et al. 2021), they share their first layers and have separate losses.
"""

import torch
import torch.nn.functional as F
from torch import nn

from .._model import Encoder

# The gates learn at this fraction of the rate of the biases.
_GATE_RATE = 0.3


class ExpertConvolution(nn.Conv2d):
    """The experts' convolutions as one grouped convolution, on `n_inputs` shared inputs."""

    def __init__(
        self, in_channels: int, out_channels: int, n_experts: int, n_inputs: int, kernel: int = 3
    ) -> None:
        sizes = (in_channels * n_inputs, out_channels * n_experts)
        super().__init__(*sizes, kernel, padding=kernel // 2, groups=n_inputs, bias=False)
        self.n_experts = n_experts
        # A 1×1 identity would only repeat its inputs.
        if kernel > 1:
            for weight in self.weight.data.chunk(n_experts):
                nn.init.dirac_(weight[:in_channels])
        #: Whether a 2×2 pooling follows, which drops an odd last row or column.
        self.is_pooled = False

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        height, width = maps.shape[2:]
        if not (self.is_pooled and height % 2 and width % 2 and max(height, width) < 16):
            return super().forward(maps)
        # On small maps, that row and column are up to a quarter of the work. On larger ones,
        # the padded copy costs more than it saves.
        return F.conv2d(F.pad(maps, (1, 0, 1, 0)), self.weight, groups=self.groups)


class ExpertPooling(nn.Module):
    """Each expert's global average pooling, L2-normalised so that no class gains from the norm.

    Feature i belongs to expert i % n_experts, as `ExpertEncoder` expects.
    """

    def __init__(self, n_experts: int) -> None:
        super().__init__()
        self.n_experts = n_experts

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        # This order keeps the gradient channels-last, which saves a tenth of a step.
        means = maps.permute(0, 2, 3, 1).float().mean((1, 2)).unflatten(1, (self.n_experts, -1))
        return F.normalize(means, dim=2).mT.flatten(1) / self.n_experts


class ExpertEncoder(Encoder):
    """A body that ends in `ExpertPooling`, with one loss for each expert, and two mirrored views.

    With two views, half of the features are unchanged by a horizontal flip and half change
    sign, so the head can learn whether a flip changes the label.

    The features of an image that an operation changed pass through that operation's learned
    gates, which can suppress distorted features. Other images, and prediction, have no gates.
    """

    most_views = 2

    def set_views(self, n_views: int, n_operations: int, flip_weight: float) -> None:
        super().set_views(n_views, n_operations, flip_weight)
        if n_operations:
            # Flat, so that the optimizers treat it as they do biases.
            self.gates = nn.Parameter(torch.zeros(n_operations * self.n_features))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.n_views == 1:
            return super().forward(images)
        views = super().forward(torch.cat([images, images.flip(3)])).unflatten(0, (2, -1))
        return self._join_views(views[0] + views[1], views[0] - views[1]) / 2

    def training_features(
        self, images: torch.Tensor, views: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if views is None:
            return super().training_features(images, views)
        mirrored = views[:, :1] == 0
        features = super().forward(torch.where(mirrored[..., None, None], images.flip(3), images))
        combined = self._join_views(features, torch.where(mirrored, -features, features))
        if self.n_operations:
            gates = views[:, 1:] @ self.gates.view(self.n_operations, -1)
            combined = combined.addcmul(combined, gates.float(), value=_GATE_RATE)
        return combined, features

    def _join_views(self, symmetric: torch.Tensor, antisymmetric: torch.Tensor) -> torch.Tensor:
        return torch.cat([symmetric, self.flip_weight * antisymmetric], 1)

    def split(self, values: torch.Tensor) -> torch.Tensor:
        *_, pooling = self.body.children()
        return values.unflatten(1, (-1, pooling.n_experts)).movedim(2, 0)

    def adjust_new_head(self, weights: torch.Tensor) -> None:
        # Start invariant to flips.
        weights[:, self.body_features :] = 0

    def weight_blocks(self) -> dict[torch.Tensor, int]:
        layers = (layer for layer in self.modules() if isinstance(layer, ExpertConvolution))
        return {layer.weight: layer.n_experts for layer in layers}
