"""Losses that weight classes or rows."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .._targets import effective_number
from .._utils.params import check_choice, check_number, resolve_per_class
from ._base import Loss, SoftmaxLoss, compute_focal_factor
from ._sigmoid import compute_sigmoid_focal, make_sigmoid_head
from ._state import HeadSpec, TrainingState


def compute_class_balanced_weights(state: TrainingState, beta: float) -> np.ndarray:
    """Return inverse effective numbers that sum to the number of classes."""
    weights = _invert_counts(effective_number(state.delivered, beta), state)
    return weights * len(weights) / weights.sum()


def _invert_counts(values: np.ndarray, state: TrainingState) -> np.ndarray:
    return np.divide(1, values, out=np.zeros(len(values)), where=state.delivered > 0)


class CrossEntropy(SoftmaxLoss):
    """Cross-entropy, plain or weighted by class.

    Parameters
    ----------
    class_weight : "balanced", dict, array-like or None, default=None
        "balanced" is the inverse of the class counts after sampling. Weights by
        label or in class order are used as given.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import CrossEntropy
    >>> criterion = CrossEntropy(class_weight="balanced").build([90, 10])
    >>> criterion(torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 1]))
    tensor(1.9269)
    """

    def __init__(self, class_weight: Any = None) -> None:
        self.class_weight = class_weight

    def class_weights(self, state: TrainingState) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        if isinstance(self.class_weight, str):
            check_choice("class_weight", self.class_weight, ["balanced"])
            return state.delivered.mean() * _invert_counts(state.delivered, state)
        return resolve_per_class("class_weight", self.class_weight, state.classes)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.compute_cross_entropy(logits, y)


class Focal(Loss):
    """Cross-entropy that down-weights the images that are already classified well.

    Parameters
    ----------
    gamma : float, default=2.0
        The focusing exponent: each loss is scaled by (1 - p) ** gamma, where p is the
        probability of the true class. At least 0; 0 gives plain cross-entropy.
    alpha : dict, array-like or None, default=None
        A factor for each class, by label or in class order.

    References
    ----------
    T.-Y. Lin et al., "Focal Loss for Dense Object Detection", ICCV 2017.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import Focal
    >>> criterion = Focal(gamma=2.0).build([90, 10])
    >>> criterion(torch.zeros(4, 2), torch.tensor([0, 0, 0, 1]))
    tensor(0.1733)
    """

    supports_head_refit = True

    def __init__(self, gamma: float = 2.0, alpha: Any = None) -> None:
        self.gamma = gamma
        self.alpha = alpha

    def _resolve_alphas(self, state: TrainingState) -> np.ndarray:
        if self.alpha is None:
            return np.ones(len(state.classes))
        return resolve_per_class("alpha", self.alpha, state.classes)

    def prepare(self, state: TrainingState) -> None:
        check_number("gamma", self.gamma, 0)
        self.alphas_ = state.tensor(self._resolve_alphas(state))

    def learned_prior(self, state: TrainingState) -> np.ndarray:
        return state.prior * self._resolve_alphas(state)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        nll = F.cross_entropy(logits, y, reduction="none")
        return self.alphas_[y] * compute_focal_factor(nll, self.gamma) * nll


class ClassBalanced(SoftmaxLoss):
    """Weight each class by the inverse of its effective number of samples.

    Parameters
    ----------
    beta : float, default=0.9999
        From 0, for equal weights, towards 1, for inverse counts.
    base : {"softmax", "sigmoid", "focal"}, default="softmax"
        The loss that is weighted. "focal" is the sigmoid focal loss.
    gamma : float, default=2.0
        The focusing exponent, for `base="focal"`.

    References
    ----------
    Y. Cui et al., "Class-Balanced Loss Based on Effective Number of Samples", CVPR 2019.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import ClassBalanced
    >>> criterion = ClassBalanced(beta=0.99).build([90, 10])
    >>> criterion(torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 1]))
    tensor(1.8501)
    """

    def __init__(self, beta: float = 0.9999, base: str = "softmax", gamma: float = 2.0) -> None:
        self.beta = beta
        self.base = base
        self.gamma = gamma

    def prepare(self, state: TrainingState) -> None:
        check_choice("base", self.base, ["softmax", "sigmoid", "focal"])
        check_number("gamma", self.gamma, 0)

    def head(self, n_classes: int) -> HeadSpec:
        return HeadSpec() if self.base == "softmax" else make_sigmoid_head(n_classes)

    def class_weights(self, state: TrainingState) -> np.ndarray:
        return compute_class_balanced_weights(state, self.beta)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        if self.base == "softmax":
            return self.compute_cross_entropy(logits, y)
        return compute_sigmoid_focal(logits, y, self.gamma if self.base == "focal" else 0.0)

    def reduce(self, losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if self.base == "softmax":
            return super().reduce(losses, weights)
        # The authors' sigmoid forms divide by the rows, not by the weights.
        return (losses * weights).mean()


class LabelAwareSmoothing(Loss):
    """Label smoothing that is strongest for common classes, as in MiSLAS.

    Parameters
    ----------
    smooth_head : float, default=0.3
        The label smoothing of the commonest class.
    smooth_tail : float, default=0.0
        The label smoothing of the rarest class.
    shape : {"concave", "linear"}, default="concave"
        How smoothing grows with a class's count.

    References
    ----------
    Z. Zhong, J. Cui, S. Liu and J. Jia, "Improving Calibration for Long-Tailed
    Recognition", CVPR 2021.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import LabelAwareSmoothing
    >>> criterion = LabelAwareSmoothing().build([90, 10])
    >>> criterion(torch.tensor([[2.0, 0.0]]), torch.tensor([0]))
    tensor(0.4269)
    """

    supports_head_refit = True

    def __init__(
        self, smooth_head: float = 0.3, smooth_tail: float = 0.0, shape: str = "concave"
    ) -> None:
        self.smooth_head = smooth_head
        self.smooth_tail = smooth_tail
        self.shape = shape

    def _compute_smoothing(self, state: TrainingState) -> np.ndarray:
        head = check_number("smooth_head", self.smooth_head, 0, 1)
        tail = check_number("smooth_tail", self.smooth_tail, 0, 1)
        excess = np.maximum(state.counts - state.counts[state.counts > 0].min(), 0)
        rank = excess / excess.max() if excess.any() else np.ones(len(excess))
        if check_choice("shape", self.shape, ["concave", "linear"]) == "concave":
            rank = np.sin(rank * np.pi / 2)
        return tail + (head - tail) * rank

    def prepare(self, state: TrainingState) -> None:
        self.smoothing_ = state.tensor(self._compute_smoothing(state))

    def learned_prior(self, state: TrainingState) -> np.ndarray:
        smoothed = state.prior * self._compute_smoothing(state)
        return state.prior - smoothed + smoothed.mean()

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        log_p = logits.log_softmax(1)
        nll = F.nll_loss(log_p, y, reduction="none")
        return nll + self.smoothing_[y] * (-log_p.mean(1) - nll)
