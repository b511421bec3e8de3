"""Interpolation between pretrained and fine-tuned weights (WiSE-FT: Wortsman et al., 2022)."""

import torch
from torch import nn

type Parameters = dict[str, torch.Tensor]

# Fine-tuning on few images overfits: reverting a part of it lowers the held-out Brier score.
_PRETRAINED_FRACTION = 0.25


def copy_parameters(module: nn.Module) -> Parameters:
    """Return copies on the host, since training needs the device's memory."""
    return {name: p.detach().to("cpu", copy=True) for name, p in module.named_parameters()}


@torch.no_grad()
def interpolate_parameters(module: nn.Module, pretrained: Parameters) -> None:
    """Move the module's parameters part of the way back to `pretrained`."""
    for name, value in pretrained.items():
        parameter = module.get_parameter(name)
        parameter.lerp_(value.to(parameter.device), _PRETRAINED_FRACTION)
