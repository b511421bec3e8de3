"""A small network that learns in few steps.

The whitening stem, identity initialisation and Muon settings follow Keller Jordan's
airbench and David Page's work before it.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.base import clone
from torch import nn

from .._images import Shape, Size
from .._model import Encoder
from .._utils.params import check_number, is_auto
from ._base import Backbone, Sample
from ._experts import ExpertConvolution, ExpertEncoder, ExpertPooling
from ._recipe import AutoAugment, HeadSettings, LogitSettings, MuonSettings, Recipe, plan_epochs

_EXPERTS_PER_TRUNK = 4
_MAX_EXPERTS = 16
_DEFAULT_EPOCHS, _LONG_EPOCHS = 27, 80
_DEFAULT_TAU = 0.6
_MAX_COMPONENTS = 32
_MAX_MAP_SIDE = 44
_TINY_AREA = 16 * 16


class FastNet(Backbone):
    """Seven convolutions behind a stem that whitens patches of the training images.

    The last five are divided among experts. Each has its own loss and their logits are
    averaged, which lowers the variance on classes with few images.

    Its recipe augments more strongly as `max_epochs` grows, so a longer run needs no other
    setting.

    Parameters
    ----------
    width : float, default=1.0
        Multiplies the 64, 128 and 256 channels, or half as many for images up to
        16×16. Time grows with its square.
    experts : int or "auto", default="auto"
        Up to 16. More experts are narrower, so that the time stays about the same. "auto" is
        one at width 0.5, four at 1 and sixteen from 2; images up to 16×16 count as half
        the width. In a multiple of four, each four share their own first group of layers.
    depth : int, default=1
        The convolutions in each of the three residual blocks, up to 4. Two suit a long run.
    expansion : int, default=3
        A last 1×1 convolution multiplies the channels by this before they are pooled, which
        gives the head more features for little time. Up to 8; at 1, it is left out.

    References
    ----------
    K. Jordan, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU", arXiv:2404.00498, 2024.

    X. Wang et al., "Long-Tailed Recognition by Routing Diverse Distribution-Aware Experts",
    ICLR 2021.

    Examples
    --------
    >>> import torch
    >>> from sklt.backbones import FastNet
    >>> encoder = FastNet(width=0.25).build((3, 32, 32), sample=None)
    >>> encoder(torch.rand(4, 3, 32, 32)).shape
    torch.Size([4, 192])
    """

    largest_side, smallest_side = 128, 4
    low_precision = supports_cuda_graphs = True
    head_gain = 12.0
    _widths, _first_pooled, _epochs = (64, 128, 256), 0, _DEFAULT_EPOCHS

    def __init__(
        self, width: float = 1.0, experts: int | str = "auto", depth: int = 1, expansion: int = 3
    ) -> None:
        self.width = width
        self.experts = experts
        self.depth = depth
        self.expansion = expansion

    def _get_width_multiplier(self, shape: Shape) -> float:
        check_number("width, a multiplier of the channels,", self.width, 0, 8, above=True)
        return self.width * (0.5 if shape[1] * shape[2] <= _TINY_AREA else 1)

    def _resolve_n_experts(self, shape: Shape) -> int:
        if not is_auto(self.experts):
            return int(check_number("experts", self.experts, 1, _MAX_EXPERTS, integer=True))
        cost = self._get_width_multiplier(shape) ** 2
        n_experts = int(_EXPERTS_PER_TRUNK * (cost if cost < 1 else round(cost)))
        return min(max(n_experts, 1), _MAX_EXPERTS)

    def _get_group_sizes(self, shape: Shape) -> list[tuple[int, int]]:
        """Return the number of parallel branches in each group, and the channels of one."""
        n_experts = self._resolve_n_experts(shape)
        # Experts on one trunk share its errors, so more than a few of them add little.
        n_trunks = 1 if n_experts % _EXPERTS_PER_TRUNK else n_experts // _EXPERTS_PER_TRUNK
        trunk_width, *expert_widths = self._widths
        groups = [(n_trunks, trunk_width / (n_experts * n_trunks) ** 0.25)]
        groups += [(n_experts, channels / n_experts**0.5) for channels in expert_widths]
        # Grouped convolutions are slow unless each group fills whole vector registers.
        step, multiplier = 8 if n_experts == 1 else 16, self._get_width_multiplier(shape)
        return [(n, step * max(1, round(channels * multiplier / step))) for n, channels in groups]

    def settled(self, shape: Shape) -> Backbone:
        return clone(self).set_params(experts=self._resolve_n_experts(shape))

    def resolve_size(self, size: Size) -> Size:
        height, width = (max(side, 2) for side in size)
        # The stem's kernel is its stride plus 1. Rounding up can raise the stride.
        stride = _get_stem_stride(height, width)
        rounded = height + (1 - height) % stride, width + (1 - width) % stride
        return rounded if rounded == (height, width) else self.resolve_size(rounded)

    def build(self, shape: Shape, sample: Sample) -> Encoder:
        encoder = super().build(shape, sample)
        return ExpertEncoder(encoder.body, encoder.mean, encoder.std, encoder.n_features)

    def body(self, shape: Shape) -> nn.Module:
        channels, height, width = shape
        kernel = _get_stem_stride(height, width) + 1
        stride = max(kernel - 1, 1)
        components = min(channels * kernel**2, max(_MAX_COMPONENTS, channels))
        stem = nn.Conv2d(channels, 2 * components, kernel, stride, bias=False)
        layers: list[nn.Module] = [stem.requires_grad_(False), nn.GELU()]

        side, in_channels = (min(height, width) - kernel) // stride + 1, 2 * components
        n_pools = min(len(self._widths), int(math.log2(max(side / 2.5, 1))))
        n_inputs, depth = 1, int(check_number("depth", self.depth, 1, 4, integer=True))
        for group, (n_experts, out_channels) in enumerate(self._get_group_sizes(shape)):
            first = ExpertConvolution(in_channels, out_channels, n_experts, n_inputs)
            first.is_pooled = self._first_pooled <= group < n_pools
            layers += [first, nn.MaxPool2d(2)] if first.is_pooled else [first]
            layers += _create_norm_activation(out_channels * n_experts)
            layers.append(_ResidualBlock(out_channels, n_experts, depth))
            in_channels, n_inputs = out_channels, n_experts
        if check_number("expansion", self.expansion, 1, 8, integer=True) > 1:
            out_channels *= int(self.expansion)
            layers += [ExpertConvolution(in_channels, out_channels, n_experts, n_experts, kernel=1)]
            layers += _create_norm_activation(out_channels * n_experts)
        return nn.Sequential(*layers, ExpertPooling(n_experts))

    def adapt(self, body: nn.Module, images: torch.Tensor) -> None:
        stem = next(layer for layer in body.children() if isinstance(layer, nn.Conv2d))
        size = stem.kernel_size[0]
        patches = F.unfold(images, size, stride=size).transpose(1, 2).flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        filters = (directions * (variances + 5e-4).rsqrt()).T[-stem.out_channels // 2 :]
        # With the negatives too, the activation that follows loses nothing.
        stem.weight.copy_(torch.cat([filters, -filters]).view_as(stem.weight))

    def recipe(self, n_rows: int, given: dict[str, Any]) -> Recipe:
        epochs, batch_size = plan_epochs(n_rows, given, self._epochs, 120, max_batch_size=256)
        epochs = given.get("max_epochs", epochs)
        # Mixing helps only when the run is long enough, and the network wide enough, to overfit.
        capacity = epochs * min(self.width, 1.5) / _DEFAULT_EPOCHS
        mixing = _compute_ramp(capacity, 0.5, 1)
        # Random operations replace some mixing, if there are steps enough to learn them.
        op_strength = mixing * _compute_ramp(epochs * n_rows / batch_size, 400, 1000)
        duration = op_strength * _compute_ramp(epochs, _DEFAULT_EPOCHS, _LONG_EPOCHS)
        # A longer or more augmented run needs a lower learning rate.
        lr_factor = min(1.0, _DEFAULT_EPOCHS / epochs) ** (0.25 + 0.25 * op_strength)
        lr = (0.2 - 0.105 * mixing - 0.035 * op_strength) * lr_factor
        return Recipe(
            epochs,
            batch_size,
            "muon",
            lr=lr * math.sqrt(min(batch_size, 1024) / 256),
            momentum=0.6 + 0.25 * mixing,
            head=HeadSettings(lr=0.02, weight_decay=1 - 0.7 * op_strength, separate=True),
            muon=MuonSettings(vector_lr=0.1, fixed_norm=True),
            augment=AutoAugment(
                shift=1 / 14 + mixing / 40 + duration / 35,
                mix=mixing - (op_strength - duration) / 2,
                mix_alpha=min(1.0, max(0.5, capacity / 2)),
                n_views=2,
                operations=0.65 * op_strength + 0.25 * duration,
                # A short run needs the full weight to learn classes that a flip does change.
                flip_weight=1 - 0.7 * op_strength,
            ),
            # A long run with CutMix memorises image parts, so mosaics underestimate the bias.
            logits=LogitSettings(smoothing=0.1, sharpen=1.3, tilt=_DEFAULT_TAU + 0.9 * duration),
        )


class FastNetLarge(FastNet):
    """A larger `FastNet` with a longer, sharpness-aware recipe, meant for a GPU.

    It has nine convolutions, keeps full resolution through the first three, and trains for
    80 epochs on about 10,000 images. That is about 70 times the arithmetic of `FastNet`.

    Parameters
    ----------
    width : float, default=1.0
        Multiplies the 64, 192 and 512 channels, or half as many for images up to 16×16.
    experts : int or "auto", default=1
        As in `FastNet`. Experts are grouped convolutions, which are slow on a GPU.
    depth : int, default=2
        The convolutions in each of the three residual blocks.
    expansion : int, default=1
        As in `FastNet`. The last group is wide enough without it.

    References
    ----------
    P. Foret et al., "Sharpness-Aware Minimization for Efficiently Improving
    Generalization", ICLR 2021.

    Examples
    --------
    >>> import torch
    >>> from sklt.backbones import FastNetLarge
    >>> encoder = FastNetLarge(width=0.25).build((3, 32, 32), sample=None)
    >>> encoder(torch.rand(4, 3, 32, 32)).shape
    torch.Size([4, 128])
    """

    _widths, _first_pooled, _epochs = (64, 192, 512), 1, _LONG_EPOCHS

    def __init__(
        self, width: float = 1.0, experts: int | str = 1, depth: int = 2, expansion: int = 1
    ) -> None:
        super().__init__(width, experts, depth, expansion)

    def recipe(self, n_rows: int, given: dict[str, Any]) -> Recipe:
        recipe = super().recipe(n_rows, given)
        # Sharpness-aware steps memorise less.
        logits = replace(recipe.logits, tilt=_DEFAULT_TAU)
        return replace(recipe, lr=1.15 * recipe.lr, logits=logits, sam_radius=0.025)


def _get_stem_stride(height: int, width: int) -> int:
    """Return the stride that keeps the cost of large images near that of small ones."""
    return min(math.ceil(math.sqrt(height * width) / _MAX_MAP_SIDE), min(height, width) - 1)


def _compute_ramp(value: float, start: float, end: float) -> float:
    """Return 0 up to `start`, 1 from `end`, and linear interpolation between."""
    return min(1.0, max(0.0, (value - start) / (end - start)))


def _create_norm_activation(channels: int) -> list[nn.Module]:
    norm = nn.BatchNorm2d(channels, momentum=0.4)
    norm.weight.requires_grad_(False)
    return [norm, nn.GELU()]


class _ResidualBlock(nn.Sequential):
    def __init__(self, channels: int, n_experts: int, depth: int) -> None:
        super().__init__()
        for _ in range(depth):
            self.append(ExpertConvolution(channels, channels, n_experts, n_experts))
            self.extend(_create_norm_activation(channels * n_experts))

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return maps + super().forward(maps)
