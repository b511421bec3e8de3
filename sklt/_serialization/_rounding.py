"""Weight rounding with error compensation (GPTQ, Frantar et al. 2023).

ONNX Runtime rounds each weight to the nearest level. Weights that already lie on its levels
pass unchanged, so they are rounded here first, to minimise the error of each layer's output.
"""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

# With `reduce_range`, ONNX Runtime maps each output channel's largest magnitude to this level.
_MAX_LEVEL = 64
# Errors are compensated within blocks of this many inputs, which bounds time and memory.
_BLOCK_SIZE = 384
# The ridge on the Gram matrix, as a fraction of its mean diagonal.
_DAMPING = 0.01


@torch.no_grad()
def round_weights(model: nn.Module, layers: list[Any], batches: Iterable[torch.Tensor]) -> None:
    """Round the weights of linear and 2-D convolutional `layers` of `model`, in place."""
    grams: dict[Any, torch.Tensor] = {}

    def accumulate_gram(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if isinstance(layer, nn.Conv2d):
            padding: Any = (0, 0) if isinstance(layer.padding, str) else layer.padding
            # That omits "same" padding, without which a map may be smaller than the kernel.
            axes = zip(padding, inputs[0].shape[2:], layer.kernel_size, layer.dilation)
            padding = [max(pad, (step * (k - 1) + 2 - side) // 2) for pad, side, k, step in axes]
            patches = F.unfold(inputs[0], layer.kernel_size, layer.dilation, padding, layer.stride)
            rows = patches.mT.flatten(0, 1).unflatten(1, (layer.groups, -1)).transpose(0, 1)
        else:
            rows = inputs[0].reshape(1, -1, layer.in_features)
        blocks = _split_blocks(rows)
        grams[layer] = grams.get(layer, 0) + blocks.mT @ blocks

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(accumulate_gram))
        for batch in batches:
            model(batch)
    for layer, gram in grams.items():
        weight = layer.weight.flatten(1).unflatten(0, (len(gram), -1))
        layer.weight.copy_(_round_matrix(weight, gram).reshape(layer.weight.shape))


def _split_blocks(matrices: torch.Tensor) -> torch.Tensor:
    """Reshape groups × rows × columns to groups × blocks × rows × block size, padded with zeros."""
    column_count = matrices.shape[2]
    block_count = math.ceil(column_count / _BLOCK_SIZE)
    padded = F.pad(matrices, (0, -column_count % block_count))
    return padded.unflatten(2, (block_count, -1)).transpose(1, 2)


def _round_matrix(weight: torch.Tensor, gram: torch.Tensor) -> torch.Tensor:
    """Round one column at a time, and offset its error in the columns that remain."""
    scale = weight.abs().amax(2, keepdim=True).clamp_min(1e-30) / _MAX_LEVEL
    # Columns first, so that each step reads and writes contiguous memory.
    original = _split_blocks(weight / scale).mT.contiguous()
    ridge = _DAMPING * gram.diagonal(dim1=2, dim2=3).mean(2)[..., None, None] + 1e-12
    inverse = torch.linalg.inv((gram + ridge * torch.eye(gram.shape[2])).double())
    factor = torch.linalg.cholesky(inverse, upper=True).float()
    factor = factor / factor.diagonal(dim1=2, dim2=3)[..., None]
    levels, errors = original.round(), torch.zeros_like(original)
    for index in range(original.shape[2]):
        offset = factor[:, :, None, :index, index] @ errors[:, :, :index]
        target = original[:, :, index] - offset[:, :, 0]
        # The largest weight keeps its level, since it defines the scale.
        is_largest = levels[:, :, index].abs() == _MAX_LEVEL
        nearest = target.round().clamp(-_MAX_LEVEL, _MAX_LEVEL)
        levels[:, :, index] = torch.where(is_largest, levels[:, :, index], nearest)
        errors[:, :, index] = target - levels[:, :, index]
    return levels.flatten(1, 2).mT[:, :, : weight.shape[2]] * scale
