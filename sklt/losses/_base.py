"""The base class of the losses."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import clone

from .._targets import check_counts
from .._utils.params import NamedParamsEstimator, resolve_strategy
from ._criterion import Criterion, TagCriterion
from ._state import HeadSpec, TagState, TrainingState


class Loss(NamedParamsEstimator):
    """Base class of the losses. A subclass writes `per_sample`.

    Attributes
    ----------
    state_ : TrainingState
        Set before each epoch, on the clone that is used for training.
    suits_mixing : bool
        False keeps `augment="auto"` from using Mixup and CutMix.
    takes_labels, takes_tags : bool
        Whether it supports single-label and multi-label targets. A multi-label `y` is N×K.
    supports_head_refit : bool
        Whether a fine-tuned softmax head may be averaged with LDA. True for the built-in
        losses and their subclasses.
    supports_cuda_graphs : bool
        Whether the loss may be captured in a CUDA graph, whose replays run no Python. False
        for a subclass that defines a method other than `__init__`, unless it sets True.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import Loss
    >>> class Brier(Loss):
    ...     def per_sample(self, logits, y):
    ...         targets = torch.zeros_like(logits).scatter(1, y[:, None], 1.0)
    ...         return (logits.softmax(1) - targets).square().sum(1)
    >>> Brier().build([90, 10])(torch.zeros(2, 2), torch.tensor([0, 1]))
    tensor(0.5000)
    """

    state_: TrainingState
    suits_mixing = True
    takes_labels = True
    takes_tags = False
    supports_head_refit = False

    @property
    def supports_cuda_graphs(self) -> bool:
        return not any(
            callable(member) or isinstance(member, property)
            for base in type(self).__mro__
            if not base.__module__.startswith(("sklt.", "sklearn."))
            for name, member in vars(base).items()
            if not name.startswith("__")
        )

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Return one loss for each row of `logits`; `y` holds class indices."""
        raise NotImplementedError(f"{type(self).__name__} must define per_sample.")

    def prepare(self, state: TrainingState) -> None:
        """Check parameters, and precompute the tensors that are constant within an epoch."""

    def class_weights(self, state: TrainingState) -> np.ndarray | None:
        """Return each class's weight in the batch's mean loss, or None for equal weights."""
        return None

    def learned_prior(self, state: TrainingState) -> np.ndarray | None:
        """Return the class prior that the trained logits assume, unnormalised; None if unknown."""
        return self._compute_weighted_prior(state)

    def _compute_weighted_prior(self, state: TrainingState) -> np.ndarray:
        weights = self.class_weights(state)
        return state.prior if weights is None else state.prior * weights

    def learned_odds(self, state: TagState) -> np.ndarray:
        """Return the prior odds of each tag that the trained logits assume."""
        return state.odds

    def head(self, n_classes: int) -> HeadSpec:
        """Return the specification of the head that this loss needs."""
        return HeadSpec()

    def reduce(self, losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Return the batch's loss from the rows' losses and weights."""
        return (losses * weights).sum() / weights.sum().clamp_min(1e-12)

    def begin_epoch(self, state: TrainingState) -> None:
        """Set `state_` and call `prepare`."""
        self.state_ = state
        self.prepare(state)

    def build(
        self, class_counts: Any, epoch: int = 0, n_epochs: int = 200, *, n_rows: int | None = None
    ) -> Criterion:
        """Return an `nn.Module` of `(logits, y)` that gives the batch's loss.

        Parameters
        ----------
        class_counts : array-like or dict
            The number of training rows in each class.
        epoch, n_epochs : int, default=0 and 200
            The current epoch and the total. The module's `set_epoch` updates them.
        n_rows : int or None, default=None
            The number of training rows, which makes `y` an N×K matrix of tags. For a
            loss that takes only tags, None is the sum of the counts.
        """
        classes, counts = check_counts(class_counts)
        fields = (classes, counts, counts, epoch, n_epochs)
        if n_rows is None and self.takes_labels:
            return Criterion(self, TrainingState(*fields))
        if not self.takes_tags:
            raise ValueError(f"{self!r} is single-label, so n_rows must be None; got {n_rows}.")
        return TagCriterion(self, TagState(*fields, n_rows=n_rows or counts.sum()))


class SoftmaxLoss(Loss):
    """A loss built on cross-entropy, with the label smoothing of the recipe."""

    supports_head_refit = True

    def begin_epoch(self, state: TrainingState) -> None:
        super().begin_epoch(state)
        # Smooth towards the weighted class prior: a uniform target would
        # outweigh the few real labels of a rare class.
        prior = self._compute_weighted_prior(state)
        self.smoothing_target_ = state.tensor(prior / prior.sum())

    def compute_cross_entropy(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        log_p, smoothing = logits.log_softmax(1), self.state_.smoothing
        nll = F.nll_loss(log_p, y, reduction="none")
        if not smoothing:
            return nll
        return nll.lerp(-(log_p * self.smoothing_target_).sum(1), smoothing)


class _CallableLoss(Loss):
    """A user's module or function of `(logits, y)`."""

    # It may return a scalar, and mixing needs one loss for each image.
    suits_mixing = False
    supports_cuda_graphs = False

    def __init__(self, function: Any) -> None:
        self.function = function

    @property
    def takes_tags(self) -> bool:  # type: ignore[override]
        # On a matrix, torch's softmax loss would run, and make the tags compete.
        is_softmax = isinstance(self.function, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss)
        return not (is_softmax or self.function is F.cross_entropy)

    def prepare(self, state: TrainingState) -> None:
        if isinstance(self.function, torch.nn.Module):
            self.function.to(state.device)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.function(logits, y)

    def learned_prior(self, state: TrainingState) -> None:
        return None


def as_loss(loss: Any, copy: bool = True) -> Loss:
    """Return a `Loss` for a name, a `Loss`, or a callable of `(logits, y)`."""
    loss = resolve_strategy("loss", clone(loss, safe=False) if copy else loss)
    if isinstance(loss, Loss):
        return loss
    if callable(loss):
        return _CallableLoss(loss)
    raise TypeError(f"loss must be a name, a Loss or a callable of (logits, y), got {loss!r}.")


def compute_focal_factor(nll: torch.Tensor, gamma: float) -> torch.Tensor:
    """Return the focal factor (1 − p)^γ, from −log p."""
    # For gamma < 1 the power has an infinite slope at 0: NaN gradients.
    return (-torch.expm1(-nll)).clamp_min(1e-12) ** gamma


def encode_one_hot(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Return N×K targets for class indices. Multi-label targets are returned unchanged."""
    if y.ndim == 2:
        return y
    # F.one_hot reads the labels' range back from the device.
    return torch.zeros_like(logits).scatter_(1, y[:, None], 1.0)
