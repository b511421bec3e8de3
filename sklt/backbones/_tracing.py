"""The structure of a timm model, from one forward pass on the meta device."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ._pooling import Pooling, add_pooling
from ._spec import ModelSpec, create_model

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ATTENTION_FUNCTIONS = {"scaled_dot_product_attention", "matmul", "__matmul__", "einsum"}


class ModelSummary(NamedTuple):
    #: The widths of the vectors that the pooling concatenates.
    part_sizes: tuple[int, ...]
    #: The names of the parameters from the last block on.
    last_parameters: frozenset[str]
    #: The fraction of all weights that are in linear layers.
    linear_fraction: float
    #: Whether it mixes positions by attention or by linear layers, not by convolutions alone.
    is_transformer: bool


class FunctionHook(TorchFunctionMode):
    """Calls `hook(function, args, kwargs, output)` after each torch function."""

    def __init__(self, hook: Callable[..., None]) -> None:
        super().__init__()
        self.hook = hook

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = function(*args, **kwargs or {})
        self.hook(function, args, kwargs or {}, output)
        return output


@cache
def trace_model(spec: ModelSpec, pooling: str) -> ModelSummary:
    """Run the model on the meta device, which takes no memory and does no arithmetic."""
    called: dict[nn.Module, None] = {}
    functions: list[str] = []
    with torch.device("meta"), torch.no_grad():
        network = create_model(spec, None)
        model = add_pooling(network, pooling).eval()
        for module in model.modules():
            module.register_forward_pre_hook(lambda module, _: called.setdefault(module))
        images = torch.zeros(2, *network.pretrained_cfg["input_size"])
        with FunctionHook(lambda function, *_: functions.append(getattr(function, "__name__", ""))):
            parts = model.compute_parts(images) if isinstance(model, Pooling) else [model(images)]
    order, blocks = list(called), _find_blocks(network)
    # A network without blocks, such as VGG, is tuned from its last layer.
    blocks = blocks.intersection(order) or set(filter(_count_matrices, order))
    start = max(map(order.index, blocks))
    last = {weight for module in order[start:] for weight in module.parameters()}
    names = frozenset(key for key, weight in model.named_parameters() if weight in last)
    n_linear = sum(layer.weight.numel() for layer in model.modules() if type(layer) is nn.Linear)
    linear_fraction = n_linear / sum(weight.numel() for weight in model.parameters())
    # ConvNeXt is mostly linear layers too, so `linear_fraction` cannot tell. A mixer's only
    # convolution is its patch embedding.
    is_transformer = bool(_ATTENTION_FUNCTIONS & set(functions)) or functions.count("conv2d") <= 1
    sizes = tuple(part[0].numel() for part in parts)
    return ModelSummary(sizes, names, linear_fraction, is_transformer)


@cache
def supports_multilayer_pooling(spec: ModelSpec) -> bool:
    try:
        trace_model(spec, "multilayer")
    # Some families have no `forward_intermediates`, or one with other options or outputs.
    except Exception:
        return False
    return True


def get_layer_ids(encoder: nn.Module) -> dict[nn.Parameter, int]:
    """Return each parameter's layer by timm's `group_matcher`, or without one, its index."""
    model: Any = next((m for m in encoder.modules() if hasattr(m, "group_matcher")), None)
    if model is None:
        return {weight: index for index, weight in enumerate(encoder.parameters())}
    from timm.models import group_parameters

    layers = group_parameters(model, model.group_matcher(), return_values=True)
    # A user's module may have layers of its own, which count as the last.
    layer_ids = dict.fromkeys(encoder.parameters(), max(layers))
    return layer_ids | {weight: index for index, weights in layers.items() for weight in weights}


def _find_blocks(network: nn.Module) -> set[nn.Module]:
    """Return the modules that the network stacks: several layers each, of a class that recurs."""
    class_counts = Counter(type(module) for module in network.modules())
    trees = {type(m) for m in network.modules() if type(m) in map(type, m.children())}
    stacked: list[nn.Module] = []
    for parent in network.modules():
        child_counts = Counter(type(child) for child in parent.children())
        if isinstance(parent, _CONTAINERS):
            stacked += [child for child in parent.children() if class_counts[type(child)] > 1]
        # Inception keeps its blocks in the network itself, RegNet in stages, and DLA in trees.
        elif parent is network or len(child_counts) == 1 or type(parent) in trees:
            stacked += [child for child in parent.children() if child_counts[type(child)] > 1]
    return {
        block
        for block in stacked
        if type(block) not in _CONTAINERS and sum(map(_count_matrices, block.children())) > 1
    }


def _count_matrices(module: nn.Module) -> int:
    return sum(weight.ndim > 1 for weight in module.parameters())
