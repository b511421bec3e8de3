"""The base class of the second stages."""

from typing import Any, Protocol

import numpy as np
import torch
from sklearn.base import clone

from .._model import Head
from .._utils.params import NamedParamsEstimator, resolve_strategy


class SecondStage(Protocol):
    """The trained head and the training data that `Rebalancer.apply` is given.

    Attributes
    ----------
    head : Head
        The first stage's head, on the CPU. Change it in place, or replace it.
    prior : ndarray or None
        The class prior that the head's logits assume. Update it with the head.
    y, weights : Tensor
        The training images' class indices and sample weights.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> from sklt.rebalance import Rebalancer, SecondStage
    >>> class RetrainBias(Rebalancer):
    ...     def apply(self, stage: SecondStage):
    ...         stage.head.requires_grad_(False).bias.requires_grad_(True)
    ...         stage.train("cross_entropy", epochs=1)
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> clf = LongTailImageClassifier("linear", max_epochs=2, rebalance=RetrainBias())
    >>> clf.fit(X, y).prior_.round(2)[[0, -1]]  # The commonest and the rarest class.
    array([0.1, 0.1])
    """

    head: Head
    prior: np.ndarray | None
    y: torch.Tensor
    weights: torch.Tensor

    @property
    def features(self) -> torch.Tensor:
        """The training images' features, unaugmented; computed on first use."""

    def new_head(self, loss: Any) -> None:
        """Replace `head` by an untrained one, of the kind that `loss` needs."""

    def train(self, loss: Any, epochs: int, lr_factor: float = 1.0) -> None:
        """Train the head's unfrozen parameters on class-balanced batches; set `prior`."""


class Rebalancer(NamedParamsEstimator):
    """Base class of the second stages. A subclass writes `apply`.

    Examples
    --------
    >>> import numpy as np
    >>> import torch
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> from sklt.rebalance import Rebalancer
    >>> class SubtractLogPrior(Rebalancer):
    ...     def apply(self, stage):
    ...         stage.head.bias.data -= torch.tensor(stage.prior).log()
    ...         stage.prior = np.full_like(stage.prior, 1 / len(stage.prior))
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> clf = LongTailImageClassifier("linear", max_epochs=2, rebalance=SubtractLogPrior())
    >>> clf.fit(X, y).prior_.round(2)[[0, -1]]  # The commonest and the rarest class.
    array([0.1, 0.1])
    """

    def check(self, counts: np.ndarray, prior: np.ndarray | None) -> None:
        """Validate before training starts. `prior` is what the first stage will learn."""

    def apply(self, stage: SecondStage) -> None:
        """Change `stage.head`, and `stage.prior` with it."""
        raise NotImplementedError(f"{type(self).__name__} must define apply.")


def as_rebalancer(rebalance: Any) -> Rebalancer | None:
    """Return a fresh `Rebalancer` for a name or an instance, and None for None."""
    rebalance = resolve_strategy("rebalance", rebalance)
    if rebalance is None or isinstance(rebalance, Rebalancer):
        return clone(rebalance, safe=False)
    raise TypeError(f"rebalance must be None, a name or a Rebalancer, got {rebalance!r}.")
