"""The rule of a model with thresholds, for `predict`, `predict_set` and the export."""

from dataclasses import dataclass

import numpy as np
import torch

from .._model import Decision


@dataclass(frozen=True, kw_only=True)
class ThresholdDecision(Decision):
    """A decision in which a class is selected when its probability reaches its threshold.

    Attributes
    ----------
    thresholds : ndarray
        Infinite for a class that has no target.
    novelty_threshold : float or None
        An image with a lower in-distribution score selects no class.
    """

    thresholds: np.ndarray
    novelty_threshold: float | None = None

    def predict_labels(self, probabilities: np.ndarray) -> np.ndarray:
        return self.classes[self._predict_codes(torch.tensor(probabilities)).numpy()]

    def compute_sets(
        self, probabilities: np.ndarray, scores: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `select_classes` for arrays. Only a novelty threshold requires `scores`."""
        score_tensor = torch.empty(0) if scores is None else torch.tensor(scores)
        return self.select_classes(torch.tensor(probabilities), score_tensor).numpy()

    def select_classes(self, probabilities: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        columns = torch.arange(len(self.classes))
        is_predicted = columns == self._predict_codes(probabilities)[:, None]
        is_maximum = columns == probabilities.argmax(1, keepdim=True)
        # The most probable class stays in the set if it has no threshold to reach.
        is_fallback = (is_predicted | is_maximum) & torch.tensor(self._find_untargeted().tolist())
        selected = self._apply_thresholds(probabilities) | is_fallback
        if self.novelty_threshold is None:
            return selected
        # An empty set then means only that the image is out of distribution.
        return (selected | is_predicted) & (scores >= self.novelty_threshold)[:, None]

    def _apply_thresholds(self, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities >= probabilities.new_tensor(self.thresholds.tolist())

    def _find_untargeted(self) -> np.ndarray:
        """Return which classes have no target, and a non-zero prior."""
        return np.isinf(self.thresholds) & (self.target_prior is None or self.target_prior > 0)

    def _predict_codes(self, probabilities: torch.Tensor) -> torch.Tensor:
        """Return the most probable class that passes, or else of those with no target."""
        passes, is_untargeted = self._apply_thresholds(probabilities), self._find_untargeted()
        is_fallback = torch.tensor((is_untargeted | ~is_untargeted.any()).tolist())
        is_allowed = passes | (is_fallback & ~passes.any(1, keepdim=True))
        return probabilities.masked_fill(~is_allowed, -1).argmax(1)
