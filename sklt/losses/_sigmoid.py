"""One-vs-rest losses, with a sigmoid for each class."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .._utils.params import check_choice, check_number
from ._base import Loss, compute_focal_factor, encode_one_hot
from ._state import HeadSpec, TagState, TrainingState


def make_sigmoid_head(n_classes: int) -> HeadSpec:
    # Starting each class at 1/K keeps the many negatives from dominating the first steps.
    return HeadSpec(bias=-math.log(max(1, n_classes - 1)), sigmoid=True)


def compute_sigmoid_focal(
    logits: torch.Tensor, y: torch.Tensor, gamma: float, alpha: float | None = None
) -> torch.Tensor:
    """Return each row's focal binary cross-entropy, summed over the classes."""
    targets = encode_one_hot(logits, y)
    nll = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    losses = compute_focal_factor(nll, gamma) * nll
    if alpha is not None:
        losses = losses * (alpha * targets + (1 - alpha) * (1 - targets))
    return losses.sum(1)


class BinaryCrossEntropy(Loss):
    """Binary cross-entropy with a weight on the positive term.

    With two classes the second is the positive one, and `logits` may be a single
    column. With more, each class is one-vs-rest.

    Parameters
    ----------
    pos_weight : "balanced", float or None, default="balanced"
        The weight of the positive term. "balanced" is the ratio of negatives to
        positives after sampling, and None is 1.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import BinaryCrossEntropy
    >>> criterion = BinaryCrossEntropy().build([90, 10])
    >>> [criterion(torch.zeros(1, 2), torch.tensor([label])) for label in (0, 1)]
    [tensor(0.6931), tensor(6.2383)]
    """

    takes_tags = True
    supports_head_refit = True

    def __init__(self, pos_weight: Any = "balanced") -> None:
        self.pos_weight = pos_weight

    def _compute_pos_weights(self, state: TrainingState) -> np.ndarray:
        if isinstance(self.pos_weight, str):
            check_choice("pos_weight", self.pos_weight, ["balanced"])
            return (1 - state.prior) / state.prior
        weight = 1.0 if self.pos_weight is None else self.pos_weight
        return np.full(len(state.prior), check_number("pos_weight", weight, 0, above=True))

    def prepare(self, state: TrainingState) -> None:
        self.pos_weights_ = state.tensor(self._compute_pos_weights(state))

    def head(self, n_classes: int) -> HeadSpec:
        if n_classes == 2:
            return HeadSpec()
        if self.pos_weight == "balanced":
            # Positives and negatives then weigh the same, so the bias starts at 0.
            return HeadSpec(sigmoid=True)
        return make_sigmoid_head(n_classes)

    def learned_prior(self, state: TrainingState) -> np.ndarray:
        positives = state.prior * self._compute_pos_weights(state)
        if len(positives) == 2:
            return np.array([state.prior[0], positives[1]])
        return positives / (positives + 1 - state.prior)

    def learned_odds(self, state: TagState) -> np.ndarray:
        return state.odds * self._compute_pos_weights(state)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        weights = self.pos_weights_
        if len(weights) == 2 and y.ndim == 1:
            logits = logits.reshape(len(y), -1)
            logits = logits.diff(dim=1) if logits.shape[1] == 2 else logits
            targets, weights = y[:, None].to(logits), weights[1:]
        else:
            targets = encode_one_hot(logits, y)
        return F.binary_cross_entropy_with_logits(
            logits, targets, pos_weight=weights, reduction="none"
        ).sum(1)


class SigmoidFocal(Loss):
    """The focal loss of RetinaNet: a sigmoid for each class, summed over the classes.

    Parameters
    ----------
    gamma : float, default=2.0
        The focusing exponent; 0 gives binary cross-entropy.
    alpha : float or None, default=None
        The weight of the true class's term; the others get `1 - alpha`.

    References
    ----------
    T.-Y. Lin et al., "Focal Loss for Dense Object Detection", ICCV 2017.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import SigmoidFocal
    >>> criterion = SigmoidFocal(alpha=0.25).build([90, 10])
    >>> criterion(torch.zeros(2, 2), torch.tensor([0, 1]))
    tensor(0.1733)
    """

    takes_tags = True
    supports_head_refit = True

    def __init__(self, gamma: float = 2.0, alpha: float | None = None) -> None:
        self.gamma = gamma
        self.alpha = alpha

    def prepare(self, state: TrainingState) -> None:
        check_number("gamma", self.gamma, 0)
        if self.alpha is not None:
            check_number("alpha", self.alpha, 0, 1)

    def head(self, n_classes: int) -> HeadSpec:
        return make_sigmoid_head(n_classes)

    def learned_odds(self, state: TagState) -> np.ndarray:
        alpha = 0.5 if self.alpha is None else np.clip(self.alpha, 1e-6, 1 - 1e-6)
        return state.odds * alpha / (1 - alpha)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return compute_sigmoid_focal(logits, y, self.gamma, self.alpha)
