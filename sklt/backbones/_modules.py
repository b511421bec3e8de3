"""A user's `nn.Module` as a backbone."""

import copy
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from torch import nn

from .._cache import compute_fingerprint
from .._images import Shape, Size
from .._model import Encoder
from .._utils.params import resolve_strategy
from ._base import Backbone, Sample, count_features
from ._pretrained import Pretrained, create_normalization
from ._recipe import Recipe, create_probe_recipe

_IMAGENET: dict[str, Any] = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}
# A wider output is a flattened map, of a network for smaller images.
_MAX_FEATURES = 16_384


class _Module(Backbone):
    """A user's network, of which each fit trains a copy."""

    # Its `view` calls may assume contiguous memory, and its layers a certain image size.
    _channels_last = False
    largest_side = 2**16

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def low_precision(self) -> bool:  # type: ignore[override]
        weights = (p for p in self.module.parameters() if not nn.parameter.is_lazy(p))
        return sum(weight.numel() for weight in weights) > 1_000_000

    def body(self, shape: Shape) -> nn.Module:
        return copy.deepcopy(self.module).cpu().float()


class _FrozenModule(_Module):
    """A user's pretrained network under a linear probe, with ImageNet's inputs if it takes them."""

    pretrained = frozen = True
    head_gain = Pretrained.head_gain

    def __init__(self, module: nn.Module, mean: Any = None, std: Any = None) -> None:
        self.module, self.mean, self.std = module, mean, std

    def _get_config(self) -> dict[str, Any]:
        return _IMAGENET | getattr(self.module, "pretrained_cfg", {})

    def _count_channels(self, shape: Shape) -> int:
        """Return the channels that the module gets: grey images are broadcast against the mean."""
        mean = self._get_config()["mean"] if self.mean is None else self.mean
        return np.size(mean) if shape[0] == 1 else shape[0]

    def _accepts_size(self, shape: Shape, size: Size) -> bool:
        try:
            shape = (self._count_channels(shape), *size)
            return count_features(self.body(shape), shape) <= _MAX_FEATURES
        except ValueError:
            return False

    def input_size(self, shape: Shape) -> Size:
        sizes = (tuple(config["input_size"][1:]) for config in (_IMAGENET, self._get_config()))
        return next((size for size in sizes if self._accepts_size(shape, size)), shape[1:])

    def body(self, shape: Shape) -> nn.Module:
        return _PooledOutput(super().body(shape))

    def build(self, shape: Shape, sample: Sample) -> Encoder:
        config, n_channels = self._get_config(), self._count_channels(shape)
        fits_config = n_channels == len(config["mean"]) and self._accepts_size(shape, shape[1:])
        if self.mean is None and self.std is None and not fits_config:
            encoder = super().build(shape, sample)
        else:
            mean, std = create_normalization(self.mean, self.std, config, n_channels)
            body = self.body(shape)
            n_features = count_features(body, (n_channels, *shape[1:]))
            encoder = Encoder(body, mean, std, n_features, channels_last=False)
        encoder.fixed_statistics = True
        encoder.identity = compute_fingerprint(encoder.requires_grad_(False).eval())
        return encoder

    def recipe(self, n_rows: int, given: dict[str, Any]) -> Recipe:
        return create_probe_recipe(n_rows, given)


class _PooledOutput(nn.Module):
    """A module's output as N×D features: maps are averaged, and tokens pooled as by "last"."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: torch.Tensor) -> Any:
        output = self.module(images)
        output = getattr(output, "last_hidden_state", output)
        if getattr(output, "ndim", None) == 3:
            return torch.cat([output[:, 0], output[:, 1:].mean(1) / 2], 1)
        return output.mean((2, 3)) if getattr(output, "ndim", None) == 4 else output


def as_backbone(backbone: Any) -> Backbone:
    """Return a new `Backbone` for a name, a `Backbone` or an `nn.Module`."""
    backbone = resolve_strategy("backbone", backbone)
    if isinstance(backbone, Pretrained) and isinstance(backbone.name, nn.Module):
        if not backbone.frozen or backbone.weights is not None:
            raise ValueError(
                "Pretrained(module) needs finetune='none' and weights=None, got "
                f"{backbone.finetune!r} and {backbone.weights!r}. To train it, use backbone=module."
            )
        return _FrozenModule(backbone.name, backbone.mean, backbone.std)
    if isinstance(backbone, nn.Module):
        is_frozen = {weight.requires_grad for weight in backbone.parameters()} == {False}
        return _FrozenModule(backbone) if is_frozen else _Module(backbone)
    if isinstance(backbone, Backbone):
        return clone(backbone)
    raise TypeError(f"backbone must be a name, a Backbone or an nn.Module, got {backbone!r}.")
