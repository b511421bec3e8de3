"""Multi-label losses."""

import numpy as np
import torch
import torch.nn.functional as F

from .._targets import compute_tag_odds
from .._utils.params import check_number
from ._base import Loss, compute_focal_factor
from ._state import TagState, TrainingState


class TagLoss(Loss):
    """Base class of the multi-label losses. A subclass writes `per_sample`.

    There, `y` is N×K floats, each 0 or 1, and `state_` is a `TagState`. The result has
    one loss for each row, or one for each row and tag, which are summed over the tags.
    An unknown label arrives as 0 with a constant logit of -30, so it has no gradient.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import TagLoss
    >>> class Brier(TagLoss):
    ...     def per_sample(self, logits, y):
    ...         return (logits.sigmoid() - y).square()
    >>> Brier().build([90, 10])(torch.zeros(1, 2), torch.tensor([[1, 1]]))
    tensor(0.5000)
    """

    takes_labels = False
    takes_tags = True


class Asymmetric(TagLoss):
    """A focal loss that ignores easy negatives, which far outnumber a tag's positives.

    Parameters
    ----------
    gamma_neg : float, default=4.0
        The focusing exponent for images without the tag.
    gamma_pos : float, default=1.0
        The focusing exponent for images with it.
    clip : float, default=0.05
        The margin subtracted from a negative's probability. Below it, the loss is 0.

    References
    ----------
    T. Ridnik et al., "Asymmetric Loss for Multi-Label Classification", ICCV 2021.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import Asymmetric
    >>> Asymmetric().build([90, 10])(torch.zeros(1, 2), torch.tensor([[1, 0]]))
    tensor(0.3711)
    """

    def __init__(self, gamma_neg: float = 4.0, gamma_pos: float = 1.0, clip: float = 0.05) -> None:
        self.gamma_neg = gamma_neg
        self.gamma_pos = gamma_pos
        self.clip = clip

    def prepare(self, state: TrainingState) -> None:
        check_number("gamma_neg", self.gamma_neg, 0)
        check_number("gamma_pos", self.gamma_pos, 0)
        check_number("clip", self.clip, 0, 1, below=True)

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        positive, negative = F.softplus(-logits), F.softplus(logits)
        if self.clip:
            negative = -((-logits).sigmoid() + self.clip).clamp_max(1).log()
        positive = compute_focal_factor(positive, self.gamma_pos) * positive
        negative = compute_focal_factor(negative, self.gamma_neg) * negative
        return (y * positive + (1 - y) * negative).sum(1)


class DistributionBalanced(TagLoss):
    """Down-weight common tags that co-occur with rare ones, with negative-tolerant scaling.

    It is meant for `sampler="balanced"`.

    Parameters
    ----------
    alpha : float, default=0.1
        A term weighs `alpha + sigmoid(beta * (r - mu))`, where `r` is its tag's inverse
        count over the sum of those of the image's tags. An image with no tag weighs 1.
    beta : float, default=10.0
        How steeply the weight rises with `r`.
    mu : float, default=0.3
        The `r` at which it rises fastest.
    neg_scale : float, default=5.0
        A negative's logit is multiplied by this, and its weight is divided by it.
    init_bias : float, default=0.05
        The fraction of a tag's log-odds, over `neg_scale`, that is added to its logit.
    gamma : float, default=2.0
        The focusing exponent.

    References
    ----------
    T. Wu et al., "Distribution-Balanced Loss for Multi-Label Classification in
    Long-Tailed Datasets", ECCV 2020.

    Examples
    --------
    >>> import torch
    >>> from sklt.losses import DistributionBalanced
    >>> criterion = DistributionBalanced().build([90, 10], n_rows=100)
    >>> criterion(torch.zeros(1, 2), torch.tensor([[1, 1]]))
    tensor(0.2341)
    """

    def __init__(
        self,
        alpha: float = 0.1,
        beta: float = 10.0,
        mu: float = 0.3,
        neg_scale: float = 5.0,
        init_bias: float = 0.05,
        gamma: float = 2.0,
    ) -> None:
        self.alpha = alpha
        self.beta = beta
        self.mu = mu
        self.neg_scale = neg_scale
        self.init_bias = init_bias
        self.gamma = gamma

    def prepare(self, state: TagState) -> None:  # type: ignore[override]
        for name in ("alpha", "beta", "mu", "init_bias", "gamma"):
            check_number(name, getattr(self, name), 0)
        check_number("neg_scale", self.neg_scale, 0, above=True)
        log_odds = np.log(compute_tag_odds(state.counts, state.n_rows))
        self.offsets_ = state.tensor(self.init_bias * log_odds / self.neg_scale)
        self.inverse_counts_ = state.tensor(1 / np.maximum(state.counts, 1))

    def per_sample(self, logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        totals = (y * self.inverse_counts_).sum(1, keepdim=True)
        ratios = self.inverse_counts_ / totals.clamp_min(1e-12)
        weights = self.alpha + (self.beta * (ratios - self.mu)).sigmoid()
        weights, scales = torch.where(totals > 0, weights, 1), y + (1 - y) * self.neg_scale
        logits = (logits + self.offsets_) * scales
        nll = F.binary_cross_entropy_with_logits(logits, y, reduction="none")
        return (weights / scales * compute_focal_factor(nll, self.gamma) * nll).sum(1)
