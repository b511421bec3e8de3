"""A backbone's default hyperparameters, and how a user's values override them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from .._utils.params import check_choice, check_number

#: The "auto" settings when the user chooses another optimizer than the backbone's.
OPTIMIZER_DEFAULTS: dict[str, dict[str, float]] = {
    "muon": {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01},
    "sgd": {"lr": 0.05, "momentum": 0.9, "weight_decay": 5e-4},
    "adam": {"lr": 2e-3, "momentum": 0.9, "weight_decay": 0.0},
    "adamw": {"lr": 2e-3, "momentum": 0.9, "weight_decay": 0.05},
    "adadelta": {"lr": 1.0, "momentum": 0.9, "weight_decay": 0.0},
}
SCHEDULES = {
    "linear": lambda progress: 1 - progress,
    "warmup_linear": lambda progress: min(0.1 + 9 * progress, (1 - progress) / 0.9),
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "step": lambda progress: 0.1 ** ((progress >= 0.6) + (progress >= 0.8)),
    "constant": lambda progress: 1.0,
}
OPTIMIZER_PARAMETERS = ("lr", "momentum", "weight_decay")
#: The fields that are also parameters of the estimator.
RECIPE_PARAMETERS = ("max_epochs", "batch_size", "optimizer", *OPTIMIZER_PARAMETERS, "schedule")


@dataclass(frozen=True)
class HeadSettings:
    """The settings of the AdamW optimizer that trains the head when Muon trains the body.

    Parameters
    ----------
    lr : float, default=0.005
        The head's learning rate.
    weight_decay : float, default=0.1
        The head's weight decay.
    separate : bool, default=False
        Give the head this optimizer whichever one trains the body.

    Examples
    --------
    >>> from sklt.backbones import HeadSettings
    >>> HeadSettings(lr=0.001)
    HeadSettings(lr=0.001, weight_decay=0.1, separate=False)
    """

    lr: float = 0.005
    weight_decay: float = 0.1
    separate: bool = False


@dataclass(frozen=True)
class MuonSettings:
    """The settings that apply only with `optimizer="muon"`.

    Parameters
    ----------
    vector_lr : float, default=0.005
        The learning rate of biases and normalisation layers, which AdamW trains.
    fixed_norm : bool, default=False
        Keep each weight matrix at a constant norm, instead of weight decay.

    Examples
    --------
    >>> from sklt.backbones import MuonSettings
    >>> MuonSettings(fixed_norm=True)
    MuonSettings(vector_lr=0.005, fixed_norm=True)
    """

    vector_lr: float = 0.005
    fixed_norm: bool = False


@dataclass(frozen=True)
class AutoAugment:
    """What `augment="auto"` does. By default, nothing.

    Parameters
    ----------
    shift : float, default=0.0
        The largest shift, as a fraction of the shorter side.
    mix : float, default=0.0
        The probability that a batch goes through `TailMix`.
    mix_alpha : float, default=1.0
        The `alpha` of `TailMix`.
    n_views : int, default=1
        The views of an image, up to the encoder's `most_views`. 2 adds FastNet's mirrored view.
    operations : float, default=0.0
        With two views, the probability that an image gets one of `TrivialAugment`'s
        operations. They can change a label, so the encoder is told which it was.
    flip_weight : float, default=1.0
        With two views, a factor on the features that a flip changes. Under 1, the head is
        slower to memorise which way a rare class's few images happen to face.

    Examples
    --------
    >>> from sklt.backbones import AutoAugment, ResNet
    >>> ResNet().recipe(5000, {}).augment == AutoAugment(shift=1 / 8)
    True
    """

    shift: float = 0.0
    mix: float = 0.0
    mix_alpha: float = 1.0
    n_views: int = 1
    operations: float = 0.0
    flip_weight: float = 1.0


@dataclass(frozen=True)
class LogitSettings:
    """Label smoothing, and the corrections that the logits get after training.

    Parameters
    ----------
    smoothing : float, default=0.0
        Label smoothing, towards the class prior.
    sharpen : float, default=1.0
        An inverse temperature on the logits, since label smoothing and mixing leave
        a model under-confident.
    tilt : float, default=0.0
        A network that has memorised its rare classes predicts them too seldom on new images.
        Above 0, post-hoc logit adjustment raises their logits, with a tau of this multiple
        of the bias that is measured on mosaics of training images.

    Examples
    --------
    >>> from sklt.backbones import LogitSettings
    >>> LogitSettings(smoothing=0.1).sharpen
    1.0
    """

    smoothing: float = 0.0
    sharpen: float = 1.0
    tilt: float = 0.0


@dataclass(frozen=True)
class Recipe:
    """How to train one backbone on one amount of data.

    Parameters
    ----------
    max_epochs, batch_size : int
        The length of training, and the rows in a batch.
    optimizer : str or torch optimizer class
        As in `LongTailImageClassifier`.
    lr : float or None
        The peak learning rate. Here and in the next two, None is an optimizer class's default.
    momentum : float or None, default=0.9
        The momentum, or Adam's first beta.
    weight_decay : float or None, default=0.0
        The weight decay.
    schedule : str or callable, default="linear"
        The learning-rate schedule, as in `LongTailImageClassifier`.
    head : HeadSettings, default=HeadSettings()
        The head's own optimizer.
    muon : MuonSettings, default=MuonSettings()
        The further settings of Muon.
    augment : AutoAugment, default=AutoAugment()
        What `augment="auto"` does.
    logits : LogitSettings, default=LogitSettings()
        Label smoothing, and corrections to the logits after training.
    sam_radius : float, default=0.0
        Above 0, steps are sharpness-aware and take twice as long: the gradient is taken
        after each weight matrix has moved along its gradient by this fraction of its norm.
    lr_spread : float, default=1.0
        Layer-wise learning rates: they rise from `lr / lr_spread` in the encoder's first
        layers to `lr * lr_spread` in its last. Muon ignores it.

    Examples
    --------
    >>> from sklt.backbones import Recipe
    >>> recipe = Recipe(max_epochs=30, batch_size=128, optimizer="sgd", lr=0.1)
    >>> recipe.overridden({"max_epochs": 5}).max_epochs
    5
    """

    max_epochs: int
    batch_size: int
    optimizer: Any
    lr: Any
    momentum: Any = 0.9
    weight_decay: Any = 0.0
    schedule: Any = "linear"
    head: HeadSettings = HeadSettings()
    muon: MuonSettings = MuonSettings()
    augment: AutoAugment = AutoAugment()
    logits: LogitSettings = LogitSettings()
    sam_radius: float = 0.0
    lr_spread: float = 1.0

    def overridden(self, given: dict[str, Any]) -> Self:
        """Return the recipe with the user's overrides, `given`, applied."""
        recipe, optimizer = self, given.get("optimizer", self.optimizer)
        if optimizer != self.optimizer:
            defaults: dict[str, Any] = dict.fromkeys(OPTIMIZER_PARAMETERS)
            defaults |= OPTIMIZER_DEFAULTS.get(optimizer, {})
            # Pretrained weights need a low rate under any optimizer.
            default_lr = OPTIMIZER_DEFAULTS.get(self.optimizer, {}).get("lr")
            lr_ratio = self.lr / default_lr if self.lr and default_lr else 1
            if lr_ratio < 0.5:
                defaults["lr"] = lr_ratio * defaults["lr"] if defaults["lr"] else self.lr
            # Some optimizers, such as L-BFGS, take only one parameter group.
            recipe = replace(self, **defaults, lr_spread=1.0)
        if given.get("weight_decay"):
            recipe = replace(recipe, muon=replace(self.muon, fixed_norm=False))
        return replace(recipe, **given)

    def for_head(self, n_rows: int, epochs: int, lr_factor: float) -> "Recipe":
        """Return the recipe of a second stage, which trains the head on features."""
        # An epoch of a small set is too few steps to learn a head in.
        epochs = ensure_min_steps(epochs, 15 * epochs, n_rows, self.batch_size)
        if self.head.separate or self.optimizer == "muon":
            lr = self.head.lr * lr_factor
            return Recipe(epochs, self.batch_size, "adamw", lr, 0.9, self.head.weight_decay)
        lr = self.lr and self.lr * lr_factor
        return Recipe(epochs, self.batch_size, self.optimizer, lr, self.momentum, self.weight_decay)


def create_probe_recipe(n_rows: int, overrides: dict[str, Any]) -> Recipe:
    """Return the recipe of a linear probe."""
    batch_size = overrides.get("batch_size", min(256, max(32, n_rows // 3)))
    epochs = ensure_min_steps(scale_epochs(n_rows, 8), 60, n_rows, batch_size)
    # Weight decay pulls the head back towards its initial weights.
    return Recipe(epochs, batch_size, "adamw", lr=1.5e-3, weight_decay=3.0)


def plan_epochs(
    n_rows: int, overrides: dict[str, Any], n_epochs: int, min_steps: int, max_batch_size: int = 128
) -> tuple[int, int]:
    """Return the epochs, and the user's batch size or a power of two near a tenth of the rows."""
    tenth = 2 ** round(math.log2(max(n_rows / 12, 1)))
    size = overrides.get("batch_size", min(max_batch_size, max(32, tenth)))
    return ensure_min_steps(scale_epochs(n_rows, n_epochs), min_steps, n_rows, size), size


def scale_epochs(n_rows: int, n_epochs: int) -> float:
    """Return `n_epochs`, or fewer on large sets, which need fewer passes."""
    return max(n_epochs / 4, n_epochs * min(1.0, math.sqrt(15_000 / n_rows)))


def ensure_min_steps(epochs: float, min_steps: int, n_rows: int, batch_size: int) -> int:
    """Return `epochs`, or more if the data is too small to give `min_steps` steps."""
    return max(round(epochs), math.ceil(min_steps / math.ceil(n_rows / batch_size)))


def check_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
    """Validate the hyperparameters that are not "auto", and return them."""
    for name, value in overrides.items():
        if name in ("max_epochs", "batch_size"):
            overrides[name] = int(check_number(name, value, 1, integer=True))
        elif name == "optimizer":
            if not (isinstance(value, type) and issubclass(value, torch.optim.Optimizer)):
                check_choice(name, value, OPTIMIZER_DEFAULTS)
        elif name == "schedule":
            if not callable(value):
                check_choice(name, value, SCHEDULES)
        else:
            limit = 1 if name == "momentum" else math.inf
            check_number(name, value, 0, limit, above=name == "lr", below=True)
            overrides[name] = float(value)
    return overrides
