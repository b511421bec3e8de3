"""Low-rank adapters (Hu et al., 2022) that are merged into the weights after training."""

import torch
import torch.nn.functional as F
from torch import nn


class LowRankLinear(nn.Module):
    """A frozen linear layer plus a trainable update `up @ down`, which starts at zero."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.layer = layer
        # Drawn on the CPU, so that a seed gives the same initial weights on every device.
        down = torch.randn(rank, layer.in_features) / layer.in_features**0.5
        self.down = nn.Parameter(down.to(layer.weight))
        self.up = nn.Parameter(layer.weight.new_zeros(layer.out_features, rank))

    @property
    def weight(self) -> torch.Tensor:
        """The merged weight. Some of timm's attention layers read it, and skip `forward`."""
        return torch.addmm(self.layer.weight, self.up, self.down)

    @property
    def bias(self) -> torch.Tensor | None:
        return self.layer.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # Two low-rank products avoid computing the gradient of the full weight matrix.
        return self.layer(inputs) + F.linear(F.linear(inputs, self.down), self.up)


def add_adapters(body: nn.Module, rank: int) -> None:
    """Add an adapter to every linear layer of `body`."""
    for name, layer in list(body.named_modules()):
        if type(layer) is nn.Linear:
            body.set_submodule(name, LowRankLinear(layer, rank))


@torch.no_grad()
def merge_adapters(body: nn.Module) -> None:
    """Merge each adapter into its layer, which restores the original architecture."""
    for name, adapter in list(body.named_modules()):
        if isinstance(adapter, LowRankLinear):
            adapter.layer.weight.copy_(adapter.weight)
            body.set_submodule(name, adapter.layer)
