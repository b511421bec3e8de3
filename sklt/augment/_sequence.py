"""The value of `augment=`, as one callable on a batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from .._utils.device import to_device
from .._utils.params import resolve_strategy
from ._base import Step
from ._mixing import Mixing

# torchvision's v1 classes of these names raise on floats, at random, when they draw a posterise or
# equalise operation. Most tutorials import v1, so they are given uint8 through hooks.
_UINT8_POLICIES = {"AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"}
_UINT8_TRANSFORMS = {*_UINT8_POLICIES, "RandomEqualize", "RandomPosterize"}


class Augmentation:
    """A sequence of steps. Of several mixing steps, each batch gets one at random.

    Parameters
    ----------
    augment : None, str, step, callable, or a list of them
        As in `LongTailImageClassifier`. Names and nested lists are expanded.

    Attributes
    ----------
    steps : list
        Every step, in order.
    mixers : list of Mixing
        The mixing steps among them.

    Examples
    --------
    >>> from sklt.augment import Augmentation
    >>> Augmentation(["basic", "mixup"]).steps
    [RandomCrop(), HorizontalFlip(), Mixup()]
    """

    def __init__(self, augment: Any) -> None:
        self.steps = list(_flatten_steps(augment))
        self.mixers = [step for step in self.steps if isinstance(step, Mixing)]
        split = self.steps.index(self.mixers[0]) if self.mixers else len(self.steps)
        self._steps_before_mixing = self.steps[:split]
        self._steps_after_mixing = [step for step in self.steps[split:] if isinstance(step, Step)]

    def chances(self, epoch: int, n_epochs: int) -> list[float]:
        """Return each mixing step's probability of being the one that mixes a batch."""
        return [mixer.chance(epoch, n_epochs) / len(self.mixers) for mixer in self.mixers]

    def draw_mixing(
        self, epoch: int, n_epochs: int, counts: np.ndarray, n: int, rng: np.random.Generator
    ) -> tuple[Mixing | None, np.ndarray]:
        """Return a batch's mixing step, and the classes of partners to fetch for it."""
        index = int(np.searchsorted(np.cumsum(self.chances(epoch, n_epochs)), rng.random()))
        mixer = self.mixers[index] if index < len(self.mixers) else None
        weights = None if mixer is None else mixer.partner_mass(counts)
        if weights is None:
            return mixer, np.zeros(0, dtype=np.int64)
        return mixer, rng.choice(len(counts), n, p=weights / weights.sum())

    def __call__(
        self, images: torch.Tensor, n: int, mixer: Mixing | None, rng: np.random.Generator
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """Augment `n` images, the first in `images`; any others are their mixing partners.

        Returns them with each partner's index in `images`, and its mixing weight.
        """
        partners = weights = None
        for step in self._steps_before_mixing:
            images = step(images, rng)
        if mixer is not None:
            indices = rng.permutation(n) if len(images) == n else np.arange(n, 2 * n)
            partners = to_device(indices, images.device)
            images, weights = mixer.mix(images[:n], images[partners], rng)
        for step in self._steps_after_mixing:
            images = step(images, rng)
        return images, partners, weights


class _CallableStep(Step):
    """A user's function of a batch, or a torchvision transform."""

    def __init__(self, function: Callable[[torch.Tensor], Any], per_image: bool) -> None:
        self.function = function
        self.per_image = per_image

    def apply(self, images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        if self.per_image:
            with ExitStack() as hooks:
                for part, cls in _iter_torchvision_bases(self.function):
                    if cls.__name__ in _UINT8_TRANSFORMS and ".v2." not in cls.__module__:
                        hooks.enter_context(part.register_forward_pre_hook(_convert_to_uint8))
                        hooks.enter_context(part.register_forward_hook(_convert_to_float))
                result = torch.stack([self.function(image) for image in images])
        else:
            result = self.function(images)
        if not isinstance(result, torch.Tensor) or result.shape != images.shape:
            actual = getattr(result, "shape", type(result).__name__)
            raise ValueError(
                f"The augment step {self.function!r} must return a tensor of its input's "
                f"shape, {tuple(images.shape)}; got {actual}. Set the size with "
                "image_size, which also applies in prediction."
            )
        return result


def _flatten_steps(augment: Any) -> Iterator[Any]:
    augment = resolve_strategy("augment", augment)
    if isinstance(augment, list | tuple):
        for part in augment:
            yield from _flatten_steps(part)
    elif isinstance(augment, Step | Mixing):
        yield augment
    elif callable(augment):
        transforms = {cls.__name__ for _, cls in _iter_torchvision_bases(augment)}
        for name in {"Normalize", "ToTensor", "PILToTensor"}.intersection(transforms):
            raise ValueError(
                f"Remove {name} from augment: it would apply in training only. Steps "
                "receive float tensors in 0–1, and the model normalises them."
            )
        # A torchvision transform draws once a call: a whole batch would get one crop.
        yield _CallableStep(augment, per_image=bool(transforms))
    elif augment is not None:
        raise TypeError(
            f"augment must be None, a name, a step, a callable or a list; got {augment!r}."
        )


def _iter_torchvision_bases(transform: Any) -> Iterator[tuple[Any, type]]:
    """Yield a transform, and any that it contains, with each of its torchvision classes."""
    bases = type(transform).__mro__
    yield from ((transform, cls) for cls in bases if cls.__module__.startswith("torchvision."))
    is_sequence = isinstance(transform, torch.nn.Sequential)
    for part in transform if is_sequence else getattr(transform, "transforms", ()):
        yield from _iter_torchvision_bases(part)


def _convert_to_uint8(transform: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    (image,) = inputs
    return (255 * image.clamp(0, 1)).round().byte() if image.is_floating_point() else image


def _convert_to_float(transform: Any, inputs: Any, image: torch.Tensor) -> torch.Tensor:
    return image if image.is_floating_point() else image / 255
