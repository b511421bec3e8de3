"""Backbones: networks from images to features, each with a recipe that trains it."""

from collections.abc import Callable
from functools import partial

from .._images import Shape
from .._model import Encoder
from .._utils.params import check_choice
from ._base import Backbone, Sample
from ._classic import LeNet5, Linear, SmallCNN
from ._fastnet import FastNet, FastNetLarge
from ._modules import as_backbone
from ._pretrained import Pretrained
from ._recipe import AutoAugment, HeadSettings, LogitSettings, MuonSettings, Recipe
from ._resnet import ResNet

BACKBONES: dict[str, Callable[[], Backbone]] = {
    "fastnet": FastNet,
    "fastnet_large": FastNetLarge,
    "resnet18": partial(ResNet, depth=18),
    "resnet32": partial(ResNet, depth=32),
    "lenet5": LeNet5,
    "smallcnn": SmallCNN,
    "linear": Linear,
    "pretrained": Pretrained,
}


def from_name(name: str) -> Backbone:
    """Return a new backbone for a name in `BACKBONES`, or for "timm/<name>"."""
    if name.startswith("timm/"):
        return Pretrained(name.removeprefix("timm/"))
    return BACKBONES[check_choice("backbone", name, [*BACKBONES, "timm/<name>"])]()


__all__ = [
    "BACKBONES",
    "AutoAugment",
    "Backbone",
    "Encoder",
    "FastNet",
    "FastNetLarge",
    "HeadSettings",
    "LeNet5",
    "Linear",
    "LogitSettings",
    "MuonSettings",
    "Pretrained",
    "Recipe",
    "ResNet",
    "Sample",
    "Shape",
    "SmallCNN",
    "as_backbone",
    "from_name",
]
