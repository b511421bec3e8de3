"""Losses that shift or scale the logits by class."""

import numpy as np
import torch
import torch.nn.functional as F

from .._utils.params import check_number
from ._base import Loss, SoftmaxLoss, encode_one_hot
from ._state import HeadSpec, TrainingState


class BalancedSoftmax(SoftmaxLoss):
    """Cross-entropy with the log prior added to the logits (logit adjustment).

    The prior is added in training only, so the model's own logits are balanced.

    Parameters
    ----------
    tau : float, default=1.0
        The factor on the log prior. 1 gives a model that treats classes as equally
        common, more favours rare classes, and 0 is cross-entropy.

    References
    ----------
    J. Ren et al., "Balanced Meta-Softmax for Long-Tailed Visual Recognition", NeurIPS 2020.

    A. K. Menon et al., "Long-Tail Learning via Logit Adjustment", ICLR 2021.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import BalancedSoftmax
    >>> criterion = BalancedSoftmax().build([90, 10])
    >>> [criterion(torch.zeros(1, 2), torch.tensor([label])) for label in (0, 1)]
    [tensor(0.1054), tensor(2.3026)]
    """

    def __init__(self, tau: float = 1.0) -> None:
        self.tau = tau

    def prepare(self, state: TrainingState) -> None:
        check_number("tau", self.tau, 0)
        self.offsets_ = state.tensor(self.tau * np.log(state.prior))

    def learned_prior(self, state: TrainingState) -> np.ndarray:
        return state.prior ** (1 - self.tau)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.compute_cross_entropy(logits + self.offsets_, y)


class VectorScaling(BalancedSoftmax):
    """Balanced Softmax that also scales down the logits of rare classes (VS loss).

    Parameters
    ----------
    gamma : float, default=0.3
        Each logit is multiplied by `(count / largest count) ** gamma`.
    tau : float, default=1.0
        The factor on the log prior.

    References
    ----------
    G. R. Kini, O. Paraskevas, S. Oymak and C. Thrampoulidis, "Label-Imbalanced and
    Group-Sensitive Classification under Overparameterization", NeurIPS 2021.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import VectorScaling
    >>> criterion = VectorScaling().build([90, 10])
    >>> criterion(torch.tensor([[0.0, 2.0]]), torch.tensor([1]))
    tensor(1.4347)
    """

    def __init__(self, gamma: float = 0.3, tau: float = 1.0) -> None:
        self.gamma = gamma
        self.tau = tau

    def prepare(self, state: TrainingState) -> None:
        super().prepare(state)
        relative_counts = np.maximum(state.counts, 1) / state.counts.max()
        self.scales_ = state.tensor(relative_counts ** check_number("gamma", self.gamma, 0))

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return super().per_sample(logits * self.scales_, y)


class LDAM(Loss):
    """Cross-entropy on a cosine head, with a larger margin for rarer classes.

    Parameters
    ----------
    max_margin : float, default=0.5
        The margin of the rarest class. Margins are proportional to `count ** -0.25`.
    scale : float, default=30.0
        The factor that turns cosines into logits.

    References
    ----------
    K. Cao et al., "Learning Imbalanced Datasets with Label-Distribution-Aware Margin Loss",
    NeurIPS 2019.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import LDAM
    >>> criterion = LDAM().build([90, 10])
    >>> [criterion(torch.zeros(1, 2), torch.tensor([label])) for label in (0, 1)]
    [tensor(8.6604), tensor(15.)]
    """

    supports_head_refit = True

    def __init__(self, max_margin: float = 0.5, scale: float = 30.0) -> None:
        self.max_margin = max_margin
        self.scale = scale

    def prepare(self, state: TrainingState) -> None:
        check_number("max_margin", self.max_margin, 0)
        check_number("scale", self.scale, 0, above=True)
        min_count = state.counts[state.counts > 0].min()
        rarity = min_count / np.maximum(state.counts, min_count)
        self.margins_ = state.tensor(self.max_margin * rarity**0.25)

    def head(self, n_classes: int) -> HeadSpec:
        return HeadSpec(cosine=True, scale=self.scale)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        shifted = logits - self.margins_ * encode_one_hot(logits, y)
        return F.cross_entropy(self.scale * shifted, y, reduction="none")
