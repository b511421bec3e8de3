"""The base class of the backbones."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from sklearn.base import BaseEstimator
from torch import nn

from .._images import Shape, Size
from .._model import Encoder
from ._recipe import Recipe, plan_epochs

#: Returns some training images as floats in 0–1. None if saved weights will be loaded.
type Sample = Callable[[], torch.Tensor] | None
_NETWORK_METHODS = ("body", "build", "adapt", "unfreeze")


class Backbone(BaseEstimator):
    """Base class of the backbones. A subclass writes `body`.

    Examples
    --------
    >>> import torch
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> from sklt.backbones import Backbone
    >>> class Pooled(Backbone):
    ...     def body(self, shape):
    ...         return torch.nn.AdaptiveAvgPool2d(4)
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> LongTailImageClassifier(Pooled(), max_epochs=1).fit(X, y).embed(X[:5]).shape
    (5, 16)
    """

    #: Images are downscaled to the area `largest_side`², and no side is under `smallest_side`.
    largest_side, smallest_side = 64, 1
    #: Whether the network is large enough for bfloat16 to be faster.
    low_precision = False
    #: The head's scale factor on the features; for features of norm 1, about 12.
    head_gain = 1.0
    #: Whether `build` gives useful features, on which the head is fitted first.
    pretrained = False
    #: Whether the head is all that trains.
    frozen = False
    #: Whether flat rows without an `image_shape` are accepted.
    takes_features = False
    #: Whether the network has static shapes and never synchronises, so that a training step can
    #: be replayed as a CUDA graph. A subclass that changes the network must set it again.
    supports_cuda_graphs = False
    #: What `resize="auto"` becomes, if the weights were trained with one method.
    default_resize = "auto"
    _channels_last = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        owner = next(base for base in cls.__mro__ if "supports_cuda_graphs" in vars(base))
        if any(getattr(cls, name) is not getattr(owner, name, None) for name in _NETWORK_METHODS):
            cls.supports_cuda_graphs = False

    def body(self, shape: Shape) -> nn.Module:
        """Return a new network from normalised images of C×H×W `shape` to features."""
        raise NotImplementedError(f"{type(self).__name__} must define body.")

    def recipe(self, n_rows: int, given: dict[str, Any]) -> Recipe:
        """Return the hyperparameters for `n_rows` images; `given` holds the user's overrides."""
        epochs, batch_size = plan_epochs(n_rows, given, n_epochs=20, min_steps=300)
        return Recipe(epochs, batch_size, "adamw", lr=3e-3, weight_decay=0.05)

    def recipe_at(self, size: Size, n_rows: int, given: dict[str, Any]) -> Recipe:
        """Return `recipe`. Override this one if the hyperparameters depend on the input size."""
        return self.recipe(n_rows, given)

    def settled(self, shape: Shape) -> Self:
        """Return the backbone with each "auto" resolved for `shape`."""
        return self

    def input_size(self, shape: Shape) -> tuple[int, int]:
        """Return the network's input size, for images of `shape`."""
        _, height, width = shape
        scale = min(1.0, self.largest_side / math.sqrt(height * width))
        min_side = self.smallest_side
        return max(min_side, round(height * scale)), max(min_side, round(width * scale))

    def resolve_size(self, size: Size) -> Size:
        """Return the nearest size, at or above `size`, of which the network reads every pixel."""
        return size

    def build(self, shape: Shape, sample: Sample) -> Encoder:
        """Return a new encoder, adapted to the training images."""
        body = self.body(shape)
        mean, std = torch.zeros(shape[0]), torch.ones(shape[0])
        if sample is not None:
            if not len(images := sample()):
                raise ValueError(
                    "mean and std are required: Pretrained(module, mean=..., std=...)."
                )
            std, mean = torch.std_mean(images, (0, 2, 3), correction=0)
            std = torch.where(std > 1e-6 * mean.abs() + 1e-12, std, 1.0)
            self.adapt(body, (images - mean[:, None, None]) / std[:, None, None])
        return Encoder(body, mean, std, count_features(body, shape), self._channels_last)

    def adapt(self, body: nn.Module, images: torch.Tensor) -> None:
        """Set any initial weights that depend on normalised training images."""

    def unfreeze(self, encoder: Encoder) -> None:
        """For a pretrained backbone: unfreeze the weights that are to be fine-tuned."""

    def finish(self, encoder: Encoder) -> None:
        """Remove, after training, whatever `unfreeze` added to the network."""


def count_features(body: nn.Module, shape: Shape) -> int:
    try:
        with torch.no_grad():
            features = body.eval()(torch.zeros(2, *shape))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"The backbone cannot take images of shape {shape} (channels, height, "
            f"width): {error}. Set image_size to the size that it needs."
        ) from error
    if not isinstance(features, torch.Tensor) or features.ndim < 2:
        raise ValueError(f"The backbone must return N×D features, got {features!r:.60}.")
    return features[0].numel()
