"""The head and the decision of a model for multi-label targets."""

from dataclasses import dataclass, field

import numpy as np
import torch

from .._utils.device import to_device
from ._decision import Decision
from ._head import Head


class TagHead(Head):
    """A head whose logits are separate log-odds, so a shift of all of them matters."""

    @torch.no_grad()
    def lean(self, odds: np.ndarray) -> None:
        self.bias.add_(to_device(np.log(odds), self.bias.device))


@dataclass(frozen=True)
class TagDecision(Decision):
    """A sigmoid and a threshold for each tag.

    Attributes
    ----------
    slopes, offsets : ndarray
        From scores to log-odds at the tags' frequencies in the training data.
    thresholds : ndarray
        The probability from which each tag is predicted.
    """

    slopes: np.ndarray = field(kw_only=True)
    offsets: np.ndarray = field(kw_only=True)
    thresholds: np.ndarray = field(kw_only=True)

    def compute_logits(self, scores: torch.Tensor) -> torch.Tensor:
        slopes, offsets = (scores.new_tensor(v.tolist()) for v in (self.slopes, self.offsets))
        return torch.addcmul(offsets, scores, slopes)

    def compute_probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        return self.compute_logits(scores).sigmoid_()

    def compute_attribution_scores(self, scores: torch.Tensor) -> torch.Tensor:
        return scores

    def select_classes(
        self, probabilities: torch.Tensor, familiarity: torch.Tensor | None = None
    ) -> torch.Tensor:
        return probabilities >= probabilities.new_tensor(self.thresholds.tolist())

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return self.select_classes(torch.from_numpy(probabilities)).numpy().astype(int)
