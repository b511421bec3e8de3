"""The last layer, from features to logits."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from .._utils.device import to_device


class Head(nn.Module):
    """The last layer, from features to logits: linear or cosine.

    The class weights are `anchor + delta`. Only `delta` trains, so weight decay
    pulls the weights towards the anchor instead of towards 0.

    Parameters
    ----------
    n_features, n_classes : int
        The sizes of the input and the output.
    gain : float, default=1.0
        A fixed factor on the weights of a linear head.
    scale : float, default=1.0
        A fixed factor on the outputs in prediction.
    unit : bool, default=False
        Subtract the buffer `centre` from the features, multiply them by the buffer
        `feature_scales`, and L2-normalise them.
    cosine : bool, default=False
        Output the cosines between features and weights.
    sigmoid : bool, default=False
        The outputs are one-against-rest log-odds, not softmax logits.

    Attributes
    ----------
    anchor : Tensor of shape (n_classes, n_features)
        The fixed part of the weights.
    delta : Parameter of shape (n_classes, n_features)
        The trained part of the weights.
    bias : Parameter of shape (n_classes,)
        Unused by a cosine head.
    factors : Parameter of shape (n_classes,)
        A multiplier for each class's logit, frozen unless a second stage trains it.

    Examples
    --------
    >>> import torch
    >>> from sklt.rebalance import Head
    >>> Head(n_features=16, n_classes=3)(torch.rand(5, 16)).shape
    torch.Size([5, 3])
    """

    anchor: torch.Tensor
    centre: torch.Tensor
    feature_scales: torch.Tensor

    def __init__(
        self,
        n_features: int,
        n_classes: int,
        gain: float = 1.0,
        scale: float = 1.0,
        unit: bool = False,
        cosine: bool = False,
        sigmoid: bool = False,
    ) -> None:
        super().__init__()
        self.gain, self.scale = gain, scale
        self.unit, self.cosine, self.sigmoid = unit, cosine, sigmoid
        self.register_buffer("centre", torch.zeros(n_features))
        self.register_buffer("feature_scales", torch.ones(n_features))
        self.register_buffer("anchor", torch.zeros(n_classes, n_features))
        self.delta = nn.Parameter(torch.zeros(n_classes, n_features))
        self.bias = nn.Parameter(torch.zeros(n_classes), requires_grad=not cosine)
        self.factors = nn.Parameter(torch.ones(n_classes), requires_grad=False)

    @property
    def weight(self) -> torch.Tensor:
        return self.anchor + self.delta

    def prepared(self, features: torch.Tensor) -> torch.Tensor:
        """Return the features, centred and normalised if `unit` is set."""
        if not self.unit:
            return features
        centre, scales = self.centre.to(features), self.feature_scales.to(features)
        centred = (features - centre) * scales
        # At the centre itself only rounding is left, which must not be scaled up to length 1.
        min_norm = 1e-4 * (centre * scales).norm() + 1e-12
        return centred / torch.maximum(centred.norm(dim=1, keepdim=True), min_norm)

    def forward(
        self, features: torch.Tensor, split: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> torch.Tensor:
        """Return the outputs that the loss takes, in the features' dtype.

        `split` divides the features among experts, which then give one set of outputs
        each. Their mean equals the undivided output (approximately, for cosines).
        """
        features, weight, gain = self.prepared(features), self.weight.to(features), self.gain
        if split is not None:
            features, weight = split(features), split(weight)
            gain *= len(features)
        if self.cosine:
            outputs = F.normalize(features, dim=-1) @ F.normalize(weight, dim=-1).mT
        else:
            outputs = features @ (gain * weight).mT + self.bias.to(features)
        return outputs * self.factors.to(features)

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return logits whose softmax is the model's probabilities."""
        return F.logsigmoid(self.scale * outputs) if self.sigmoid else self.scale * outputs

    @torch.no_grad()
    def lean(self, odds: np.ndarray) -> None:
        """Add the log of `odds` to the bias, as a logit offset."""
        self.bias.add_(to_device(np.log(odds) - np.log(odds).mean(), self.bias.device))

    def follow_prior(self, change: np.ndarray) -> None:
        """Add a change of the prior to the bias, which learns it slowly if `gain` is above 1.

        Other heads are left to learn their bias, as in the papers.
        """
        if self.gain > 1 and not self.cosine:
            self.lean(change)

    @torch.no_grad()
    def convert(self, cosine: bool, scale: float, sigmoid: bool) -> None:
        """Become the kind of head that another loss needs, keeping the weights."""
        if self.cosine and not cosine:
            self.anchor[:], self.delta[:] = F.normalize(self.weight), 0
            self.unit, self.gain = True, self.scale
        if cosine != self.cosine:
            self.bias.requires_grad_(self.delta.requires_grad and not cosine)
        self.cosine, self.scale, self.sigmoid = cosine, scale, sigmoid

    @torch.no_grad()
    def fit_centre(self, features: torch.Tensor, weights: torch.Tensor) -> None:
        """Set `unit`, with the weighted mean of `features` as the centre."""
        self.unit = True
        self.centre.copy_(weights @ features / weights.sum())

    @torch.no_grad()
    def class_means(
        self, features: torch.Tensor, y: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Centre on the training features, and return each class's mean unit feature."""
        self.fit_centre(features, weights)
        sums = torch.zeros(self.anchor.shape).index_add_(
            0, y, self.prepared(features) * weights[:, None]
        )
        return sums / torch.bincount(y, weights, len(sums)).clamp_min(1e-12)[:, None]
