"""A loss bound to class counts: the module that a training loop calls."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import clone
from torch import nn

from ._state import TrainingState


class Criterion(nn.Module):
    """The batch's loss, as a module of `(logits, y)`. `Loss.build` makes one.

    Parameters
    ----------
    loss : Loss
        The loss to compute. It is cloned.
    state : TrainingState
        The class counts and the current epoch.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import BalancedSoftmax
    >>> criterion = BalancedSoftmax().build({"cat": 90, "lynx": 10})
    >>> criterion.set_epoch(3)(torch.zeros(2, 2), torch.tensor([0, 1]))
    tensor(1.2040)
    >>> criterion.learned_prior()
    array([0.5, 0.5])
    """

    def __init__(self, loss: Any, state: TrainingState) -> None:
        super().__init__()
        self.loss = clone(loss)
        # Registered, so that a user's loss module has its own parameters trained.
        self.loss_modules = nn.ModuleList(
            part for part in self.loss.get_params().values() if isinstance(part, nn.Module)
        )
        self._set_state(state)

    def _set_state(self, state: TrainingState) -> None:
        self.state = state
        self.loss.begin_epoch(state)
        weights = self.loss.class_weights(state)
        self._weights = state.tensor(np.ones(len(state.counts)) if weights is None else weights)

    def set_epoch(
        self, epoch: int, n_epochs: int | None = None, delivered: np.ndarray | None = None
    ) -> Self:
        """Set the current epoch and, with `delivered`, the expected class counts after sampling."""
        n_epochs = n_epochs or self.state.n_epochs
        delivered = self.state.delivered if delivered is None else np.asarray(delivered)
        self._set_state(replace(self.state, epoch=epoch, n_epochs=n_epochs, delivered=delivered))
        return self

    def learned_prior(self) -> np.ndarray | None:
        """Return the class prior that the logits assume at this epoch, or None if unknown."""
        prior = self.loss.learned_prior(self.state)
        if prior is None:
            return None
        # A class of weight 0 must not become certain when the prior is divided out.
        prior = np.maximum(prior / prior.sum(), 1e-12)
        return prior / prior.sum()

    @staticmethod
    def probabilities(logits: torch.Tensor) -> torch.Tensor:
        """Return the probabilities for the logits."""
        return logits.softmax(1)

    @staticmethod
    def log_loss(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Return the plain log loss, which is comparable between losses."""
        return F.cross_entropy(logits, y)

    def _compute_row_losses(
        self, logits: torch.Tensor, y: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each row's loss, and its weight."""
        y = y.long().flatten()
        return self.loss.per_sample(logits, y), self._weights[y]

    def forward(
        self,
        logits: torch.Tensor,
        y: torch.Tensor,
        *,
        features: torch.Tensor | None = None,
        sample_weight: torch.Tensor | None = None,
        share: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Return the batch's loss.

        With mixed images, call it for each of the two labels, with that label's mixing
        coefficient as `share` (one for each image, or one for all), and add the results.
        """
        if logits.device != self.state.device:
            self._set_state(replace(self.state, device=logits.device))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        self.state.features, self.state.mixed = features, share is not None
        try:
            losses, weights = self._compute_row_losses(logits, y)
        finally:
            self.state.features = None
        is_mixed_by_row = share is not None and len(share) > 1
        if losses.ndim == 0 and (sample_weight is not None or is_mixed_by_row):
            raise ValueError(
                "sample_weight and TailMix need one loss for each row, but the loss returned a "
                "scalar. Set reduction='none' on it."
            )
        if sample_weight is not None:
            weights = weights * sample_weight
        if losses.shape not in ((), weights.shape):
            raise ValueError(
                f"The loss must return a scalar or shape {tuple(weights.shape)}, one value "
                f"for each row; got {tuple(losses.shape)}."
            )
        losses = losses.expand(len(weights))
        if share is None:
            return self.loss.reduce(losses, weights)
        mean_coefficient = share.mean()
        weights = weights * share / mean_coefficient.clamp_min(1e-12)
        return mean_coefficient * self.loss.reduce(losses, weights)


class TagCriterion(Criterion):
    """The multi-label loss: `y` is N×K, with NaN if unknown. Its prior is each tag's odds."""

    def learned_prior(self) -> np.ndarray:
        return self.loss.learned_odds(self.state)

    @staticmethod
    def probabilities(logits: torch.Tensor) -> torch.Tensor:
        return logits.sigmoid()

    @staticmethod
    def log_loss(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        logits, y = _mask_unknown(logits, y)
        return F.binary_cross_entropy_with_logits(logits, y, reduction="sum") / len(y)

    def _compute_row_losses(
        self, logits: torch.Tensor, y: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        losses = self.loss.per_sample(*_mask_unknown(logits, y.to(logits)))
        if losses.shape == y.shape:
            losses = losses.masked_fill(y.isnan(), 0).sum(1)
        return losses, logits.new_ones(len(y))


def _mask_unknown(logits: torch.Tensor, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Replace each unknown label with a negative that is predicted with certainty.

    It then has no loss and no gradient, even in a user's loss that sums over the tags.
    """
    return logits.masked_fill(y.isnan(), -30.0), y.nan_to_num(0.0)
