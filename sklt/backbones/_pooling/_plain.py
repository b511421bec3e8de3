"""The poolings that depend on the model alone, and not on a training set."""

import math
from typing import Any

import torch
from torch import nn

# The depths that multi-layer pooling reads, as fractions of the blocks or stages.
_DEPTHS = (1 / 4, 1 / 2, 3 / 4, 1)


def is_plain_transformer(model: nn.Module) -> bool:
    """Return whether attention is global, so that the blocks accept any subset of the patches."""
    from timm.models import Eva, VisionTransformer

    return isinstance(model, VisionTransformer | Eva)


def has_class_token(model: Any) -> bool:
    """Return whether the model outputs a trained, normalised class token."""
    pool = getattr(model, "global_pool", None)
    # DINOv3 averages its patches, but trains and normalises its class token too. Models that
    # normalise after pooling were trained on the average alone.
    has_unused_token = (
        pool == "avg"
        and getattr(model, "cls_token", None) is not None
        and isinstance(getattr(model, "fc_norm", None), nn.Identity)
    )
    return hasattr(model, "num_prefix_tokens") and (pool == "token" or has_unused_token)


def select_layers(model: Any) -> list[int]:
    return sorted({math.ceil(depth * len(model.feature_info)) - 1 for depth in _DEPTHS})


class Pooling(nn.Module):
    """Concatenates several pooled vectors, of which the first describes the whole image."""

    def compute_parts(self, images: torch.Tensor) -> list[torch.Tensor]:
        raise NotImplementedError

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.compute_parts(images), 1)


class TokenPooling(Pooling):
    """A transformer's class token and pooled patches, from its last block to its first."""

    def __init__(self, transformer: Any, pooling: str) -> None:
        super().__init__()
        self.transformer, self.pooling = transformer, pooling

    def compute_parts(self, images: torch.Tensor) -> list[torch.Tensor]:
        if self.pooling == "multilayer":
            layers = self.transformer.forward_intermediates(
                images,
                select_layers(self.transformer),
                return_prefix_tokens=True,
                norm=True,
                output_fmt="NLC",
                intermediates_only=True,
            )
            return [
                part
                for patches, prefix in reversed(layers)
                for part in (prefix[:, 0].float(), patches.float().mean(1))
            ]
        tokens = self.transformer.forward_features(images).float()
        patches = tokens[:, self.transformer.num_prefix_tokens :]
        if self.pooling == "max":
            return [tokens[:, 0], patches.mean(1), patches.amax(1)]
        return [tokens[:, 0], patches.mean(1) / 2]


class StagePooling(Pooling):
    """A model's own pooled output, then the mean of each earlier stage, from last to first."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def compute_parts(self, images: torch.Tensor) -> list[torch.Tensor]:
        # After patch dropout, tokens do not form a grid.
        layout, axes = ("NLC", 1) if is_plain_transformer(self.model) else ("NCHW", (2, 3))
        output, stages = self.model.forward_intermediates(
            images, indices=select_layers(self.model), norm=True, output_fmt=layout
        )
        means = [stage.float().mean(axes) for stage in reversed(stages[:-1])]
        return [self.model.forward_head(output).flatten(1).float(), *means]
