"""The recipe for fine-tuning a pretrained network."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from .._images import Size
from .._utils.device import has_bfloat16
from ._recipe import AutoAugment, HeadSettings, Recipe, ensure_min_steps, scale_epochs

# Pixels to train on, before patch dropout. It is the same on every device, so that a fit does
# not depend on its machine.
_PIXEL_BUDGET = 4400 * 224**2
# By the largest side of a square of the input's area: the batch size, which keeps a step within
# 3 GB, and the epochs beyond which a small training set is only memorised.
_BATCH_SIZES_AND_EPOCHS = {112: (32, 5), 180: (16, 9), math.inf: (8, 6)}
_MIN_STEPS, _MAX_EPOCHS = 100, 15
# Beyond this many steps, larger batches do as well, and keep a GPU busy.
_MAX_STEPS, _MAX_BATCH_PIXELS = 600, 24 * 224**2
# For a transformer and for a CNN, at 32 rows a batch: the first loses its features at rates
# that the second needs.
_LEARNING_RATES = {"lora": (5e-4, 1e-3), "last": (1.2e-4, 8e-4), "full": (4e-5, 2e-4)}
# Early layers suit any images, so they change less than late ones.
_LR_SPREAD = 3.0
# In pixels: half a patch, which is enough to give a transformer new tokens in each epoch.
_MAX_SHIFT = 7


def create_finetuning_recipe(
    finetune: str,
    is_transformer: bool,
    size: Size,
    kept_fraction: float,
    n_rows: int,
    overrides: dict[str, Any],
) -> Recipe:
    """Return a recipe with as many epochs as the pixel budget holds, within what the method needs.

    `kept_fraction` is the fraction of the patches that remains after patch dropout.
    """
    area = math.prod(size)
    batch_size, max_epochs = next(
        v for side, v in _BATCH_SIZES_AND_EPOCHS.items() if area <= side**2
    )
    max_epochs = ensure_min_steps(
        max_epochs, _MIN_STEPS, n_rows, overrides.get("batch_size", batch_size)
    )
    min_epochs = 1 if finetune == "lora" else min(3, round(scale_epochs(5 * n_rows, 5)))
    n_epochs = max(min_epochs, min(max_epochs, _MAX_EPOCHS, _PIXEL_BUDGET // (n_rows * area)))
    # Activations take memory in proportion to the patches that are kept.
    batch_limit = _MAX_BATCH_PIXELS / (area * kept_fraction)
    n_draws = overrides.get("max_epochs", n_epochs) * n_rows
    while n_draws > _MAX_STEPS * batch_size and 2 * batch_size <= batch_limit:
        batch_size *= 2
    recipe = Recipe(
        n_epochs,
        overrides.get("batch_size", batch_size),
        "adamw",
        lr=_LEARNING_RATES[finetune][0 if is_transformer else 1] * (batch_size / 32) ** 0.25,
        weight_decay=0.05,
        schedule="warmup_linear",
        head=HeadSettings(lr=1e-3, weight_decay=1.0, separate=True),
    )
    if finetune != "full":
        return recipe
    augment = AutoAugment(shift=_MAX_SHIFT / max(min(size), 112))
    return replace(recipe, augment=augment, lr_spread=_LR_SPREAD)


def use_plain_attention(encoder: nn.Module, plain: bool) -> None:
    """Turn timm's fused attention off or back on. On a CPU, its bfloat16 backward pass is slow."""
    device = next(encoder.parameters()).device
    if device.type == "cpu" and has_bfloat16(device):
        layer: Any
        for layer in encoder.modules():
            if plain and getattr(layer, "fused_attn", False):
                layer.fused_attn, layer.was_fused = False, True
            elif not plain and vars(layer).pop("was_fused", False):
                layer.fused_attn = True
