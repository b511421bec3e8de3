"""The validated parameters of one fit."""

from dataclasses import dataclass
from typing import Any, Self

from skorch.callbacks import LRScheduler

from .._images import Limits, Size, check_image_size, check_pixel_range, check_resize
from .._utils.callback_params import name_callbacks
from .._utils.params import check_number, is_auto
from ..augment import Augmentation
from ..backbones._recipe import RECIPE_PARAMETERS, check_overrides
from ..losses import Loss, resolve_loss
from ..rebalance import Rebalancer, as_rebalancer
from ..samplers import Sampler, resolve_sampler
from .tasks import Task


@dataclass(frozen=True)
class TrainingConfig:
    """The estimator's training parameters as objects. It does not depend on the data."""

    task: Task
    sampler: Sampler
    loss: Loss
    #: The loss in the form that the user passed, for `recipe_`.
    loss_parameter: Any
    augment: Any
    rebalancer: Rebalancer | None
    image_size: Size | None
    resize: str
    pixel_range: Limits | None
    #: The recipe's fields that the user did not leave at "auto".
    overrides: dict[str, Any]
    early_stopping: int
    callbacks: list[Any]
    time_limit: float | None

    @classmethod
    def from_params(cls, params: Any, task: Task) -> Self:
        """Validate an estimator's parameters, and create new instances of its strategies."""
        if not is_auto(params.augment):
            Augmentation(params.augment)
        if not isinstance(params.early_stopping, bool):
            check_number("early_stopping", params.early_stopping, 0, integer=True)
        if params.time_limit is not None:
            check_number("time_limit", params.time_limit, 0, above=True)
        if not isinstance(params.callbacks, list | tuple | None):
            raise TypeError(
                f"callbacks must be a list of skorch callbacks, got {params.callbacks!r}."
            )
        overrides = {
            n: getattr(params, n) for n in RECIPE_PARAMETERS if not is_auto(getattr(params, n))
        }
        if any(isinstance(each, LRScheduler) for _, each in name_callbacks(params.callbacks)):
            overrides.setdefault("schedule", "constant")
        rebalancer, loss = as_rebalancer(getattr(params, "rebalance", None)), params.loss
        if is_auto(loss):
            # A second stage corrects the imbalance itself.
            loss = task.default_loss if rebalancer is None else "cross_entropy"
        is_multilabel = task.targets_class.is_multilabel
        return cls(
            task=task,
            sampler=resolve_sampler(params.sampler, is_multilabel=is_multilabel),
            loss=resolve_loss(loss, is_multilabel=is_multilabel),
            loss_parameter=loss,
            augment=params.augment,
            rebalancer=rebalancer,
            image_size=check_image_size(params.image_size),
            resize=check_resize(params.resize),
            pixel_range=check_pixel_range(params.pixel_range),
            overrides=check_overrides(overrides),
            early_stopping=params.early_stopping,
            callbacks=list(params.callbacks or []),
            time_limit=params.time_limit,
        )
