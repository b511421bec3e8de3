"""The residual networks that long-tail papers use on CIFAR."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .._images import Shape
from .._utils.params import check_choice
from ._base import Backbone
from ._recipe import AutoAugment, Recipe, plan_epochs


class ResNet(Backbone):
    """A ResNet for small images, with a 3×3 stem and no max-pooling after it.

    Parameters
    ----------
    depth : {18, 34, 50, 20, 32, 44, 56, 110}, default=18
        18, 34 and 50 are torchvision's. The others are the narrow CIFAR networks,
        with shortcuts that have no parameters.

    References
    ----------
    K. He, X. Zhang, S. Ren and J. Sun, "Deep Residual Learning for Image Recognition", CVPR
    2016.

    Examples
    --------
    >>> import torch
    >>> from sklt.backbones import ResNet
    >>> encoder = ResNet(depth=20).build((3, 32, 32), sample=None)
    >>> encoder(torch.rand(4, 3, 32, 32)).shape
    torch.Size([4, 64])
    """

    low_precision = supports_cuda_graphs = True

    def __init__(self, depth: int = 18) -> None:
        self.depth = depth

    def body(self, shape: Shape) -> nn.Module:
        from torchvision.models import get_model

        depth = check_choice("depth", self.depth, (18, 34, 50, 20, 32, 44, 56, 110))
        if depth not in (18, 34, 50):
            return _create_cifar_resnet(shape[0], (depth - 2) // 6)
        network = get_model(f"resnet{depth}")
        network.conv1 = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        network.maxpool = network.fc = nn.Identity()
        return network

    def recipe(self, n_rows: int, given: dict[str, Any]) -> Recipe:
        epochs, batch_size = plan_epochs(n_rows, given, n_epochs=30, min_steps=120)
        # Not Muon: its Newton-Schulz steps on wide layers would cost a quarter of the training.
        augment = AutoAugment(shift=1 / 8)
        return Recipe(epochs, batch_size, "adamw", lr=3e-3, weight_decay=0.1, augment=augment)


class _PaddingShortcut(nn.Module):
    """Halve the map by skipping pixels, and double the channels with zeros."""

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        extra = maps.shape[1] // 2
        return F.pad(maps[:, :, ::2, ::2], (0, 0, 0, 0, extra, extra))


def _create_cifar_resnet(channels: int, blocks_per_group: int) -> nn.Module:
    from torchvision.models.resnet import BasicBlock

    layers = [nn.Conv2d(channels, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()]
    for width in (16, 32, 64):
        downsampling = (width // 2, width, 2, _PaddingShortcut())
        layers.append(BasicBlock(*downsampling) if width > 16 else BasicBlock(width, width))
        layers += [BasicBlock(width, width) for _ in range(blocks_per_group - 1)]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return network
