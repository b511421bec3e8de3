"""A fitted model as one plain torch module."""

import copy

import numpy as np
import torch
from torch import nn

from .._model import Decision, FittedModel


class Predictor(nn.Module):
    """A float32 copy of a model, from pixels to probabilities, initially on the CPU."""

    def __init__(self, model: FittedModel, decision: Decision) -> None:
        super().__init__()
        self.network = copy.deepcopy(model.network).cpu()
        self.format, self.decision = model.format, decision
        self.requires_grad_(False).eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        format, (channels, *size) = self.format, self.format.shape
        if pixels.ndim == 2:
            channels = -1 if format.has_alpha else channels
            shape = (channels, *size) if format.channels_first else (*size, channels)
            pixels = pixels.unflatten(1, shape)
        elif pixels.ndim == 3:
            pixels = pixels[..., None]
        if format.has_channels_first(tuple(pixels.shape[1:])):
            pixels = pixels.permute(0, 2, 3, 1)
        return self.decision.compute_probabilities(self.network(self.preprocess_pixels(pixels)))

    def preprocess_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        """Turn N×H×W×C pixels into the network's input."""
        format = self.format
        dtype = np.dtype(np.uint8 if pixels.dtype == torch.uint8 else np.float32)
        if not format.skips_range_check(dtype):
            pixels = pixels.float().clamp(*format.range.limits)
        return format.to_network_input(pixels, dtype)
