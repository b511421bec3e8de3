"""The built-in second stages."""

import warnings
from typing import Any

import numpy as np
import torch

from .._model import Head
from .._utils.params import check_number, resolve_strategy
from ._base import Rebalancer, SecondStage


class RetrainHead(Rebalancer):
    """Retrain the head on class-balanced batches (cRT).

    Parameters
    ----------
    reinitialize : bool, default=True
        True trains a new head for 10 epochs (cRT). False fine-tunes the old one for
        5, at a tenth of the learning rate (two-stage fine-tuning).
    loss : str, Loss or callable, default="cross_entropy"
        The loss of this stage; "label_aware_smoothing" follows MiSLAS.

    References
    ----------
    B. Kang et al., "Decoupling Representation and Classifier for Long-Tailed Recognition",
    ICLR 2020.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> from sklt.rebalance import RetrainHead
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> clf = LongTailImageClassifier("linear", max_epochs=2, rebalance=RetrainHead())
    >>> clf.fit(X, y).prior_.round(2)[[0, -1]]  # The commonest and the rarest class.
    array([0.1, 0.1])
    """

    def __init__(self, reinitialize: bool = True, loss: Any = "cross_entropy") -> None:
        self.reinitialize = reinitialize
        self.loss = loss

    def check(self, counts: np.ndarray, prior: np.ndarray | None) -> None:
        resolve_strategy("loss", self.loss)

    def apply(self, stage: SecondStage) -> None:
        if self.reinitialize:
            stage.new_head(self.loss)
            stage.train(self.loss, epochs=10)
        else:
            stage.train(self.loss, epochs=5, lr_factor=0.1)


class LearnedScaling(Rebalancer):
    """Learn one factor for each class's logit, on class-balanced batches (LWS).

    References
    ----------
    B. Kang et al., "Decoupling Representation and Classifier for Long-Tailed Recognition",
    ICLR 2020.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> from sklt.rebalance import LearnedScaling
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> clf = LongTailImageClassifier("linear", max_epochs=2, rebalance=LearnedScaling())
    >>> clf.fit(X, y).prior_.round(2)[[0, -1]]  # The commonest and the rarest class.
    array([0.1, 0.1])
    """

    def apply(self, stage: SecondStage) -> None:
        stage.head.requires_grad_(False).factors.requires_grad_(True)
        stage.train("cross_entropy", epochs=5)


class TauNorm(Rebalancer):
    """Divide each class's weights by a power of their norm, and drop the bias.

    Parameters
    ----------
    tau : float, default=1.0
        The power. Tune it between 0 and 2 by cross-validation.

    References
    ----------
    B. Kang et al., "Decoupling Representation and Classifier for Long-Tailed Recognition",
    ICLR 2020.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> from sklt.rebalance import TauNorm
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> clf = LongTailImageClassifier("linear", max_epochs=2, rebalance=TauNorm(tau=0.7))
    >>> clf.fit(X, y).prior_.round(2)[[0, -1]]  # The commonest and the rarest class.
    array([0.1, 0.1])
    """

    def __init__(self, tau: float = 1.0) -> None:
        self.tau = tau

    def check(self, counts: np.ndarray, prior: np.ndarray | None) -> None:
        check_number("tau", self.tau, 0)
        if prior is None or counts.max() < 2 * counts.min():
            return
        # A head counts as balanced if its prior grows more slowly than about sqrt(counts).
        if np.polyfit(np.log(counts), np.log(np.maximum(prior, 1e-12)), 1)[0] < 0.45:
            raise ValueError(
                "TauNorm would correct the imbalance a second time: sampler and "
                "loss already give a balanced prior. Use loss='cross_entropy' with "
                "sampler=None, or rebalance=None."
            )

    def apply(self, stage: SecondStage) -> None:
        head = stage.head
        if head.cosine:
            message = f"rebalance={self!r} has no effect: this loss trains a cosine head."
            warnings.warn(message, stacklevel=2)
            return
        weight = head.weight.detach()
        divisors = weight.norm(dim=1, keepdim=True) ** self.tau
        # Multiply by the mean divisor, so that the logits keep their overall scale.
        head.gain *= float(divisors.mean())
        _set_weights(stage, head, weight / divisors, 0)


class NearestClassMean(Rebalancer):
    """Predict the class whose mean of centred, L2-normalised features is nearest.

    Parameters
    ----------
    scale : float, default=8.0
        The logits are squared distances times `-scale`. It does not change
        the ranking; at 1, all probabilities would be nearly equal.

    References
    ----------
    B. Kang et al., "Decoupling Representation and Classifier for Long-Tailed Recognition",
    ICLR 2020.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> from sklt.rebalance import NearestClassMean
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> clf = LongTailImageClassifier("linear", max_epochs=2, rebalance=NearestClassMean())
    >>> clf.fit(X, y).prior_.round(2)[[0, -1]]  # The commonest and the rarest class.
    array([0.1, 0.1])
    """

    def __init__(self, scale: float = 8.0) -> None:
        self.scale = scale

    def check(self, counts: np.ndarray, prior: np.ndarray | None) -> None:
        check_number("scale", self.scale, 0, above=True)

    def apply(self, stage: SecondStage) -> None:
        n_classes, n_features = stage.head.anchor.shape
        head = Head(n_features, n_classes, scale=float(self.scale))
        means = head.class_means(stage.features, stage.y, stage.weights)
        # −‖x − μ‖² is linear in x, since x has unit norm.
        _set_weights(stage, head, 2 * means, -1 - means.square().sum(1))


@torch.no_grad()
def _set_weights(stage: SecondStage, head: Head, weight: torch.Tensor, bias: Any) -> None:
    head.anchor[:], head.delta[:], head.bias[:] = weight, 0, bias
    stage.head, stage.prior = head, np.full(len(weight), 1 / len(weight))
