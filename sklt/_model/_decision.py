"""From a network's scores to probabilities and labels, for every caller."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class Decision:
    """A softmax with a temperature, adjusted from the learned prior to the target prior.

    Attributes
    ----------
    classes : ndarray
    prior : ndarray or None
        The class prior that the scores assume, if it is known.
    temperature : float
    target_prior : ndarray or None
        The class prior to give probabilities for. None leaves `prior`.
    """

    classes: np.ndarray
    prior: np.ndarray | None = None
    temperature: float = 1.0
    target_prior: np.ndarray | None = None

    def compute_logits(self, scores: torch.Tensor) -> torch.Tensor:
        logits = scores / self.temperature
        if self.target_prior is None:
            return logits
        # A class with a target prior of 0 is never predicted.
        with np.errstate(divide="ignore"):
            shift = np.log(self.target_prior / self.require_prior("target_prior"))
        return logits + logits.new_tensor(shift.tolist())

    def compute_probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        return self.compute_logits(scores).softmax(1)

    def compute_attribution_scores(self, scores: torch.Tensor) -> torch.Tensor:
        """Return the scores that a heat map explains: centred, as a softmax ignores a shift."""
        return scores - scores.mean(1, keepdim=True)

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return self.classes[probabilities.argmax(1)]

    def select_classes(
        self, probabilities: torch.Tensor, familiarity: torch.Tensor
    ) -> torch.Tensor | None:
        """Return which classes pass their thresholds, N×K, or None for a rule without any."""
        return None

    def require_prior(self, purpose: str) -> np.ndarray:
        if self.prior is None:
            raise ValueError(
                f"{purpose} requires the learned class prior, which a plain "
                "callable loss does not report. Subclass sklt.losses.Loss, which does."
            )
        return self.prior
