"""A recipe's optimizers."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adadelta, Adam, AdamW, Optimizer

from ..._model import Network
from ...backbones._recipe import OPTIMIZER_PARAMETERS, Recipe
from ...backbones._tracing import get_layer_ids
from ...losses import Criterion
from .muon import Muon

_OPTIMIZER_CLASSES = {"sgd": SGD, "adam": Adam, "adamw": AdamW, "adadelta": Adadelta}
# Layer-wise learning rates have this many levels on each side of `lr`: each group slows a step.
_LR_LEVELS = 4


def create_optimizers(
    network: Network, criterion: Criterion, recipe: Recipe, precision: str
) -> list[Optimizer]:
    """Return the recipe's optimizer, then an AdamW for any remaining parameters."""
    body = [w for w in network.encoder.parameters() if w.requires_grad]
    head = [w for m in (network.head, criterion) for w in m.parameters() if w.requires_grad]
    if not body:
        body, head = head, []
    fused = network.head.delta.device.type in ("cpu", "cuda")
    matrices, vectors = _split_by_ndim(body)
    if recipe.optimizer == "muon" and matrices:
        main: Optimizer = Muon(matrices, recipe, precision, network.encoder.weight_blocks())
        other_groups = [{"params": vectors, "lr": recipe.muon.vector_lr, "weight_decay": 0.01}]
    else:
        by_factor = _group_by_lr_factor(body, network.encoder, recipe.lr_spread)
        groups, other_groups = [], []
        if not recipe.head.separate:
            by_factor[1.0], head = by_factor[1.0] + head, []
        # Weight decay would pull an initialised bias towards 0.
        has_bias_init = criterion.loss.head(len(network.head.bias)).bias is not None
        exempts_biases = recipe.optimizer == "adamw" or has_bias_init or network.head.sigmoid
        for factor, weights in by_factor.items():
            split = _group_by_weight_decay(weights) if exempts_biases else [{"params": weights}]
            groups += [group | {"lr_factor": factor} for group in split]
        main = _create_main_optimizer(recipe, groups, fused)
        for group in main.param_groups:
            group["lr"] *= group.pop("lr_factor")
    other_groups = [g for g in other_groups + _group_by_weight_decay(head) if g["params"]]
    if not other_groups:
        return [main]
    lr, decay = recipe.head.lr, recipe.head.weight_decay
    return [main, AdamW(other_groups, lr, (0.9, 0.99), weight_decay=decay, fused=fused)]


def _group_by_lr_factor(
    weights: list[nn.Parameter], encoder: nn.Module, spread: float
) -> dict[float, list[nn.Parameter]]:
    """Group weights by layer. The factor 1 comes first, since `history_` reports that group."""
    if spread == 1:
        return {1.0: weights}
    layer_ids = get_layer_ids(encoder)
    layer_count = max(layer_ids.values(), default=0) + 1
    groups: dict[float, list[nn.Parameter]] = {1.0: []}
    # Not timm's `param_groups_layer_decay`, which makes two groups for every layer.
    for weight in weights:
        depth = (layer_ids[weight] + 0.5) / layer_count if weight in layer_ids else 0.5
        level = round(_LR_LEVELS * (2 * depth - 1))
        groups.setdefault(spread ** (level / _LR_LEVELS), []).append(weight)
    return groups


def _split_by_ndim(weights: list[nn.Parameter]) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    return [w for w in weights if w.ndim > 1], [w for w in weights if w.ndim <= 1]


def _group_by_weight_decay(weights: list[nn.Parameter]) -> list[dict[str, Any]]:
    matrices, vectors = _split_by_ndim(weights)
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def _create_main_optimizer(recipe: Recipe, groups: list[Any], fused: bool) -> Optimizer:
    cls = _OPTIMIZER_CLASSES.get(recipe.optimizer, recipe.optimizer)
    parameters = inspect.signature(cls).parameters
    values = {name: getattr(recipe, name) for name in OPTIMIZER_PARAMETERS}
    values = {name: value for name, value in values.items() if value is not None}
    if "momentum" in values and "momentum" not in parameters:
        if "betas" in parameters:
            values["betas"] = (values.pop("momentum"), *parameters["betas"].default[1:])
        elif "rho" in parameters:
            values["rho"] = values.pop("momentum")
    for name in values.keys() - parameters.keys():
        raise ValueError(f"The optimizer {cls.__name__} has no {name}. Pass {name}='auto'.")
    if recipe.optimizer in ("sgd", "adam", "adamw"):
        values["fused"] = fused
    optimizer = cls(groups, **values)
    if recipe.optimizer == "sgd" and values.get("momentum"):
        # The fused kernel fails if only some weights have a buffer, as after an Unfreezer.
        for group in optimizer.param_groups:
            for weight in group["params"]:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer
