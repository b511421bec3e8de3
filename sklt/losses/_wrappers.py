"""Losses that wrap another loss."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .._utils.params import check_number
from ._base import Loss, as_loss
from ._state import HeadSpec, TagState, TrainingState
from ._weighted import compute_class_balanced_weights


def _make_inner_property(name: str) -> Any:
    return property(lambda wrapper: getattr(wrapper._inner_loss, name))


class _LossWrapper(Loss):
    """Behaves as the inner loss, except for what a subclass overrides."""

    loss: Any
    suits_mixing = _make_inner_property("suits_mixing")
    takes_labels = _make_inner_property("takes_labels")
    supports_head_refit = _make_inner_property("supports_head_refit")

    @property
    def _inner_loss(self) -> Loss:
        # Only `prepare` stores the inner loss, so the user's own instance stays unfitted.
        return self.inner_loss_ if hasattr(self, "inner_loss_") else as_loss(self.loss, copy=False)

    @property
    def supports_cuda_graphs(self) -> bool:
        return super().supports_cuda_graphs and self._inner_loss.supports_cuda_graphs

    def _make_inner_state(self, state: TrainingState) -> TrainingState:
        return state

    def prepare(self, state: TrainingState) -> None:
        self.inner_loss_: Loss = self._inner_loss
        self.inner_loss_.begin_epoch(self._make_inner_state(state))

    def head(self, n_classes: int) -> HeadSpec:
        return self._inner_loss.head(n_classes)

    def class_weights(self, state: TrainingState) -> np.ndarray | None:
        return self._inner_loss.class_weights(self._make_inner_state(state))

    def learned_prior(self, state: TrainingState) -> np.ndarray | None:
        return self._inner_loss.learned_prior(self._make_inner_state(state))

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        inner, outer = self._inner_loss.state_, self.state_
        inner.features, inner.mixed = outer.features, outer.mixed
        losses = self._inner_loss.per_sample(logits, y)
        if losses.ndim == 0:
            raise ValueError(
                f"{type(self).__name__} needs one loss for each row, but its inner "
                "loss returned a scalar. Set reduction='none' on it."
            )
        return losses

    def reduce(self, losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self._inner_loss.reduce(losses, weights)


class DeferredReweighting(_LossWrapper):
    """Enable class-balanced weights late in training (DRW).

    Parameters
    ----------
    loss : str, Loss or callable, default="ldam"
        The loss that is weighted.
    start : float, default=0.8
        The fraction of the epochs that train unweighted.
    beta : float, default=0.9999
        From 0, for equal weights, towards 1, for inverse counts; see `ClassBalanced`.

    References
    ----------
    K. Cao et al., "Learning Imbalanced Datasets with Label-Distribution-Aware Margin Loss",
    NeurIPS 2019.

    Examples
    --------
    >>> from sklt.losses import DeferredReweighting
    >>> criterion = DeferredReweighting("cross_entropy").build([90, 10], n_epochs=10)
    >>> criterion.set_epoch(7).learned_prior().round(2)
    array([0.9, 0.1])
    >>> criterion.set_epoch(8).learned_prior().round(2)
    array([0.5, 0.5])
    """

    def __init__(self, loss: Any = "ldam", start: float = 0.8, beta: float = 0.9999) -> None:
        self.loss = loss
        self.start = start
        self.beta = beta

    def _compute_deferred_weights(self, state: TrainingState) -> np.ndarray:
        weights = compute_class_balanced_weights(state, self.beta)
        start = check_number("start", self.start, 0, 1) * state.n_epochs
        # The margin keeps 0.29 * 100 from flooring to 28.
        return weights if state.epoch >= math.floor(start + 1e-9) else np.ones_like(weights)

    def _make_inner_state(self, state: TrainingState) -> TrainingState:
        # The inner loss gets the weighted counts, or it would correct the imbalance again.
        weighted = state.delivered * self._compute_deferred_weights(state)
        return replace(state, delivered=weighted * state.delivered.sum() / weighted.sum())

    def class_weights(self, state: TrainingState) -> np.ndarray:
        inner = super().class_weights(state)
        return self._compute_deferred_weights(state) * (1.0 if inner is None else inner)


class OHEM(_LossWrapper):
    """Online hard example mining: learn from the hardest rows of each batch.

    Parameters
    ----------
    loss : str, Loss or callable, default="cross_entropy"
        The loss that ranks the rows, and is averaged over those kept.
    keep : float, default=0.5
        The fraction of each batch to keep, largest losses first.

    References
    ----------
    A. Shrivastava, A. Gupta and R. Girshick, "Training Region-Based Object Detectors with
    Online Hard Example Mining", CVPR 2016.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import OHEM
    >>> criterion = OHEM(keep=0.5).build([90, 10])
    >>> criterion(torch.tensor([[2.0, 0.0], [2.0, 0.0]]), torch.tensor([0, 1]))
    tensor(2.1269)
    """

    # It would select the mixed images with the smallest mixing coefficient.
    suits_mixing = False
    takes_tags = _make_inner_property("takes_tags")

    def __init__(self, loss: Any = "cross_entropy", keep: float = 0.5) -> None:
        self.loss = loss
        self.keep = keep

    def learned_odds(self, state: TagState) -> np.ndarray:
        return self._inner_loss.learned_odds(state)

    def prepare(self, state: TrainingState) -> None:
        check_number("keep", self.keep, 0, 1, above=True)
        super().prepare(state)

    def reduce(self, losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        n_kept = max(1, math.ceil(self.keep * len(losses) - 1e-9))
        # The second label of an unmixed row has weight 0, and must not be selected.
        hardest = losses.detach().masked_fill(weights == 0, -math.inf).topk(n_kept).indices
        return super().reduce(losses[hardest], weights[hardest])


class PrototypeContrast(_LossWrapper):
    """Add a contrastive term that pulls features towards their class's prototype.

    A prototype is a running mean of a class's normalised features; in the reference it
    is learned. Mixed batches and classes not yet seen add nothing. The module from
    `build` needs the features: `criterion(logits, y, features=features)`.

    Parameters
    ----------
    loss : str, Loss or callable, default="cross_entropy"
        The classification loss.
    weight : float, default=0.35
        The weight of the contrastive term.
    temperature : float, default=0.1
        The temperature of the softmax over the cosines to the prototypes.
    momentum : float, default=0.9
        The fraction of a prototype that each update keeps.

    References
    ----------
    P. Wang et al., "Contrastive Learning Based Hybrid Networks for Long-Tailed Image
    Classification", CVPR 2021.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import PrototypeContrast
    >>> criterion = PrototypeContrast().build([90, 10])
    >>> logits, y = torch.zeros(2, 2), torch.tensor([0, 1])
    >>> criterion(logits, y, features=torch.eye(2))  # Sets the prototypes.
    tensor(0.6931)
    >>> criterion(logits, y, features=torch.eye(2).flip(0))  # Far from them.
    tensor(4.1932)
    """

    suits_mixing = False

    def __init__(
        self,
        loss: Any = "cross_entropy",
        weight: float = 0.35,
        temperature: float = 0.1,
        momentum: float = 0.9,
    ) -> None:
        self.loss = loss
        self.weight = weight
        self.temperature = temperature
        self.momentum = momentum

    def prepare(self, state: TrainingState) -> None:
        check_number("weight", self.weight, 0)
        check_number("temperature", self.temperature, 0, above=True)
        check_number("momentum", self.momentum, 0, 1, below=True)
        super().prepare(state)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        losses, state = super().per_sample(logits, y), self.state_
        if state.features is None or state.mixed:
            return losses
        features = F.normalize(state.features.float())
        zeros = features.new_zeros(len(state.classes), features.shape[1])
        # Updated in place, so that a CUDA graph's replay updates it too.
        prototypes = state.memory.setdefault("prototypes", zeros.clone())
        bank = prototypes.to(features.device, copy=True)
        is_seen = bank.any(1)
        similarities = (features @ bank.T / self.temperature).masked_fill(~is_seen, -1e4)
        contrast = F.cross_entropy(similarities, y, reduction="none") * is_seen[y]

        sums = zeros.index_add(0, y, features.detach())
        sizes = zeros[:, 0].index_add(0, y, torch.ones_like(losses, dtype=zeros.dtype))
        # After normalising, a new class gets its batch mean and an absent one is unchanged.
        means = sums / sizes.clamp_min(1)[:, None]
        prototypes.copy_(F.normalize(bank.lerp(means, 1 - self.momentum)))
        return losses + self.weight * contrast
