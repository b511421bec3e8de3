"""The resolved plan of a fit: what each "auto" becomes for one training set."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import clone

from .._images import ImageSource, InputFormat, Limits, Shape, Size, resolve_resize
from .._model import FittedModel
from .._utils.params import is_auto
from ..augment import Augmentation, RandomCrop, TailMix
from ..backbones import AutoAugment, Backbone, Recipe
from ..backbones._recipe import RECIPE_PARAMETERS
from .config import TrainingConfig
from .dataset import TrainingData

# Samples outside the largest class from which a linear probe trains at its full learning rate.
_FULL_RATE_SAMPLES = 3000


@dataclass(frozen=True)
class TrainingPlan:
    """A backbone with its image size, recipe and augmentation, after the user's overrides.

    The folds of a cross-validation reuse the plan of the fit on all rows, so that their
    scores describe that model.
    """

    backbone: Backbone
    size: Size
    resize: str
    pixel_range: Limits | None
    recipe: Recipe
    augment: Any
    #: The learning rate if the user had given none.
    default_lr: float | None
    #: Why "auto" became this backbone.
    evidence: dict[str, Any] | None
    #: How to read the images. With None, their pixel range is measured.
    format: InputFormat | None = None

    @classmethod
    def from_backbone(
        cls,
        config: TrainingConfig,
        data: TrainingData,
        backbone: Backbone,
        size: Size | None = None,
        evidence: dict[str, Any] | None = None,
    ) -> Self:
        """Return the plan for a backbone that holds no choice of how much to tune."""
        source, targets = data.source, data.targets
        typical_shape = _get_mean_shape(source) if backbone.pretrained else source.shape
        size = backbone.resolve_size(
            config.image_size or size or backbone.input_size(typical_shape)
        )
        shape = (source.shape[0], *size)
        backbone = config.task.adapt_backbone(backbone).settled(shape)
        own = backbone.recipe_at(size, targets.n_images, config.overrides)
        if backbone.frozen:
            # A lower rate keeps the head from memorising few samples.
            n_tail = max(1, targets.sample_counts.sum() - targets.sample_counts.max())
            own = replace(own, lr=own.lr * min(1.0, math.sqrt(n_tail / _FULL_RATE_SAMPLES)))
        default_lr = own.overridden({k: v for k, v in config.overrides.items() if k != "lr"}).lr
        recipe = config.task.adapt_recipe(own.overridden(config.overrides))
        if not (is_auto(config.augment) and config.loss.suits_mixing):
            unmixed = replace(recipe.augment, mix=0, operations=0, flip_weight=1.0)
            recipe = replace(recipe, augment=unmixed if is_auto(config.augment) else AutoAugment())
        augment = (
            _create_default_steps(recipe.augment, shape)
            if is_auto(config.augment)
            else config.augment
        )
        resize = backbone.default_resize if is_auto(config.resize) else config.resize
        resize = resolve_resize(resize, source, targets, targets.group_weights)
        plan = cls(
            backbone, size, resize, config.pixel_range, recipe, augment, default_lr, evidence
        )
        plan.check_source(config, source)
        return plan

    @property
    def is_linear_probe(self) -> bool:
        """Whether only the head trains, on features that are computed once."""
        return self.backbone.frozen and not Augmentation(self.augment).steps

    def with_fitted_format(self, model: FittedModel) -> Self:
        """Return the plan with the pixel range of `model`, in which every fold's images lie."""
        return replace(self, format=model.format)

    def check_source(self, config: TrainingConfig, source: ImageSource) -> None:
        """Refuse flat rows of features where images are needed."""
        if source.kind != "features":
            return
        if not self.backbone.takes_features:
            raise ValueError(
                f"X has flat rows of {source.shape[0]} values. Give image_shape, such as "
                "(28, 28) or (32, 32, 3), or use backbone='linear' if they are features."
            )
        if Augmentation(self.augment).steps or config.image_size:
            raise ValueError(
                "image_shape is required with augment or image_size if X is 2-D; got "
                f"{source.shape[0]} features."
            )

    def to_report(self, config: TrainingConfig) -> dict[str, Any]:
        """Return the entries of `recipe_`."""
        return {
            **{name: getattr(self.recipe, name) for name in RECIPE_PARAMETERS},
            "loss": clone(config.loss_parameter, safe=False),
            "augment": self.augment,
            "mirror": self.recipe.augment.n_views > 1,
            "operations": self.recipe.augment.operations,
            "smoothing": self.recipe.logits.smoothing,
            "image_size": self.size,
            "resize": self.resize,
            "evidence": self.evidence,
        }


def _get_mean_shape(source: ImageSource) -> Shape:
    """Return the shape at the mean aspect ratio, which is square for mixed orientations."""
    channels, height, width = source.shape
    heights, widths = source.get_sizes().T
    ratio = math.exp(np.log(widths / heights).mean() / 2)
    side = math.sqrt(height * width)
    return channels, max(1, round(side / ratio)), max(1, round(side * ratio))


def _create_default_steps(auto: AutoAugment, shape: Shape) -> list[Any]:
    """Return the steps behind `augment="auto"`. None of them can change a label."""
    shift = round(auto.shift * min(shape[1:]))
    steps: list[Any] = [RandomCrop(shift)] if shift > 0 else []
    if auto.mix > 0:
        steps.append(TailMix(auto.mix_alpha, auto.mix))
    return steps
