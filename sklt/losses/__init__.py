"""Loss functions for imbalanced classes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._utils.params import check_choice, format_items
from ._base import Loss, as_loss
from ._criterion import Criterion
from ._margin import LDAM, BalancedSoftmax, VectorScaling
from ._sigmoid import BinaryCrossEntropy, SigmoidFocal
from ._state import HeadSpec, TagState, TrainingState
from ._tags import Asymmetric, DistributionBalanced, TagLoss
from ._weighted import ClassBalanced, CrossEntropy, Focal, LabelAwareSmoothing
from ._wrappers import OHEM, DeferredReweighting, PrototypeContrast

LOSSES: dict[str, Callable[[], Loss]] = {
    "cross_entropy": CrossEntropy,
    "weighted": partial(CrossEntropy, class_weight="balanced"),
    "bce": BinaryCrossEntropy,
    "focal": Focal,
    "sigmoid_focal": SigmoidFocal,
    "class_balanced": ClassBalanced,
    "balanced_softmax": BalancedSoftmax,
    "ldam": LDAM,
    "vs": VectorScaling,
    "label_aware_smoothing": LabelAwareSmoothing,
    "ldam_drw": DeferredReweighting,
    "ohem": OHEM,
    "prototype": PrototypeContrast,
}
TAG_LOSSES: dict[str, Callable[[], Loss]] = {
    "bce": BinaryCrossEntropy,
    "sigmoid_focal": SigmoidFocal,
    "asymmetric": Asymmetric,
    "distribution_balanced": DistributionBalanced,
}


def from_name(name: str) -> Loss:
    """Return a new loss for a name in `LOSSES` or `TAG_LOSSES`."""
    known = LOSSES | TAG_LOSSES
    return known[check_choice("loss", name, known)]()


def resolve_loss(loss: Any, *, is_multilabel: bool) -> Loss:
    """Return a new `Loss` for an estimator's `loss`, if it supports the target type."""
    accepted = TAG_LOSSES if is_multilabel else LOSSES
    innermost = loss
    while isinstance(innermost, Loss):
        innermost = getattr(innermost, "loss", None)
    if isinstance(innermost, str) and innermost not in LOSSES | TAG_LOSSES:
        check_choice("loss", innermost, accepted)
    resolved = as_loss(loss)
    if is_multilabel and not resolved.takes_tags:
        raise ValueError(
            f"loss={loss!r} needs one label per image. For multi-label y, choose from "
            f"{format_items(accepted)}."
        )
    if not is_multilabel and not resolved.takes_labels:
        raise ValueError(
            f"loss={loss!r} requires multi-label y. Use it with "
            "LongTailImageTagger, or choose from sklt.losses.LOSSES."
        )
    return resolved


__all__ = [
    "LDAM",
    "LOSSES",
    "OHEM",
    "TAG_LOSSES",
    "Asymmetric",
    "BalancedSoftmax",
    "BinaryCrossEntropy",
    "ClassBalanced",
    "Criterion",
    "CrossEntropy",
    "DeferredReweighting",
    "DistributionBalanced",
    "Focal",
    "HeadSpec",
    "LabelAwareSmoothing",
    "Loss",
    "PrototypeContrast",
    "SigmoidFocal",
    "TagLoss",
    "TagState",
    "TrainingState",
    "VectorScaling",
    "as_loss",
    "from_name",
]
