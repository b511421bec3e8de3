"""Small classic networks, and a linear model."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from .._images import Shape, Size
from .._utils.params import check_choice
from ._base import Backbone
from ._recipe import Recipe

_ACTIVATIONS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU}


class _Classic(Backbone):
    #: The product of the pooling strides.
    _output_stride = 2

    def __init__(self, activation: str = "relu") -> None:
        self.activation = activation

    def resolve_size(self, size: Size) -> Size:
        height, width = (max(side, self.smallest_side) for side in size)
        return height + -height % self._output_stride, width + -width % self._output_stride

    def _create_activation(self) -> nn.Module:
        return _ACTIVATIONS[check_choice("activation", self.activation, _ACTIVATIONS)]()

    def _create_conv(self, in_channels: int, out_channels: int, padding: int = 0) -> nn.Module:
        # Pooling first gives the same values, since the activations are monotonic.
        convolution = nn.Conv2d(in_channels, out_channels, 5, padding=padding)
        return nn.Sequential(convolution, nn.MaxPool2d(2), self._create_activation())

    def _create_dense(self, n_features: int) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(n_features), self._create_activation())


class LeNet5(_Classic):
    """LeNet-5: convolutions of 6 and 16 filters, then layers of 120 and 84 units.

    Parameters
    ----------
    activation : {"relu", "tanh", "sigmoid"}, default="relu"
        The activation function of every layer.

    References
    ----------
    Y. LeCun, L. Bottou, Y. Bengio and P. Haffner, "Gradient-Based Learning Applied to
    Document Recognition", Proceedings of the IEEE 86, 1998.

    Examples
    --------
    >>> import torch
    >>> from sklt.backbones import LeNet5
    >>> encoder = LeNet5("tanh").build((1, 28, 28), sample=None)
    >>> encoder(torch.rand(4, 1, 28, 28)).shape
    torch.Size([4, 84])
    """

    smallest_side = 16
    supports_cuda_graphs = True
    _output_stride = 4

    def body(self, shape: Shape) -> nn.Module:
        return nn.Sequential(
            self._create_conv(shape[0], 6, padding=2),
            self._create_conv(6, 16),
            self._create_dense(120),
            self._create_dense(84),
        )


class SmallCNN(_Classic):
    """One convolution of 20 5×5 filters, 2×2 max-pooling and 100 hidden units.

    Parameters
    ----------
    activation : {"relu", "tanh", "sigmoid"}, default="relu"
        The activation function of every layer.

    References
    ----------
    Ma, Qian, Guo et al., doi:10.3969/j.issn.1671-8798.2020.03.004, 2020.

    Examples
    --------
    >>> import torch
    >>> from sklt.backbones import SmallCNN
    >>> encoder = SmallCNN().build((1, 28, 28), sample=None)
    >>> encoder(torch.rand(4, 1, 28, 28)).shape
    torch.Size([4, 100])
    """

    smallest_side = 8
    supports_cuda_graphs = True

    def body(self, shape: Shape) -> nn.Module:
        return nn.Sequential(self._create_conv(shape[0], 20), self._create_dense(100))


class Linear(Backbone):
    """No network: a linear model on standardised pixels, or on flat rows of features.

    Examples
    --------
    >>> import torch
    >>> from sklt.backbones import Linear
    >>> encoder = Linear().build((1, 28, 28), sample=None)
    >>> encoder(torch.rand(4, 1, 28, 28)).shape
    torch.Size([4, 784])
    """

    takes_features = supports_cuda_graphs = True
    head_gain = 4.0
    _channels_last = False

    def body(self, shape: Shape) -> nn.Module:
        return _ScaledFlatten()

    def recipe(self, n_rows: int, given: dict[str, Any]) -> Recipe:
        return replace(super().recipe(n_rows, given), lr=0.03, weight_decay=0.1)


class _ScaledFlatten(nn.Module):
    """Flat rows with a norm of about 1, so that one learning rate suits any image size."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.flatten(1) / math.sqrt(math.prod(images.shape[1:]))
