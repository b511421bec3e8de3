"""Muon (Jordan et al. 2024): momentum, with each matrix's update orthogonalized.

torch's own takes no convolutions, and both it and timm's always compute in
bfloat16, which a CPU without it emulates many times slower than float32.
"""

from collections import defaultdict
from typing import Any

import torch

from ...backbones._recipe import OPTIMIZER_PARAMETERS, Recipe

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 3


class Muon(torch.optim.Optimizer):
    """With `recipe.muon.fixed_norm`, weights are held at norm √(output channels).

    A weight in `block_counts` stacks that many matrices, each of which is updated separately.
    """

    def __init__(
        self, params: list[Any], recipe: Recipe, precision: str, block_counts: dict[Any, int]
    ) -> None:
        super().__init__(params, {name: getattr(recipe, name) for name in OPTIMIZER_PARAMETERS})
        self.fixed_norm, self.block_counts = recipe.muon.fixed_norm, block_counts
        self.dtype = getattr(torch, precision)
        # On a GPU a kernel launch costs more than the zeros that let widths share a batch.
        self.pads_matrices = params[0].device.type != "cpu"

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            buckets = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    height, width = self._view_as_matrices(weight, weight).shape[1:]
                    buckets[height, None if self.pads_matrices else width].append(weight)
            for weights in buckets.values():
                self._update_weights(weights, group)
        return loss

    def _view_as_matrices(self, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Return `values`, which are shaped like `weight`, as a batch of wide matrices."""
        matrices = self._view_as_blocks(values, weight).flatten(2)
        return matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices

    def _view_as_blocks(self, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        # With the input channels last, a channels-last weight flattens without a copy.
        return values.movedim(1, -1).unflatten(0, (self.block_counts.get(weight, 1), -1))

    def _update_weights(self, weights: list[torch.Tensor], group: dict[str, Any]) -> None:
        """Update weights whose matrices have one height, in one batch."""
        directions = [self._view_as_matrices(self._advance_momentum(w, group), w) for w in weights]
        counts, width = [len(each) for each in directions], max(d.shape[2] for d in directions)
        # Columns of zeros stay zero, and do not change the others.
        batch = weights[0].new_zeros(sum(counts), directions[0].shape[1], width, dtype=self.dtype)
        for padded, direction in zip(batch.split(counts), directions):
            padded[..., : direction.shape[2]] = direction
        # A CUDA graph needs the learning rate as a tensor.
        lr = group["lr"] if torch.is_tensor(group["lr"]) else weights[0].new_full((), group["lr"])
        updates = _orthogonalize_matrices(batch).split(counts)
        for weight, direction, padded in zip(weights, directions, updates):
            blocks, update = self._view_as_blocks(weight, weight), padded[..., : direction.shape[2]]
            if self.fixed_norm:
                blocks.mul_(blocks.shape[1] ** 0.5 / _compute_norms(blocks))
            elif group["weight_decay"]:
                blocks.mul_(1 - group["lr"] * group["weight_decay"])
            update = update if update.shape[1] == blocks.shape[1] else update.mT
            blocks.addcmul_(update.view(blocks.shape), lr, value=-1)

    def _advance_momentum(self, weight: Any, group: dict[str, Any]) -> torch.Tensor:
        """Add the gradient to the velocity, and return Nesterov's direction."""
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].lerp_(weight.grad, 1 - group["momentum"])
        return weight.grad.lerp(velocity, group["momentum"])


def _compute_norms(blocks: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(blocks, dim=tuple(range(1, blocks.ndim)), keepdim=True)


def _orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    a, b, c = _COEFFICIENTS
    matrices = matrices / _compute_norms(matrices).clamp_min(1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), matrices, beta=a)
    return matrices
