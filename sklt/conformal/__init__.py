"""Conformal prediction: thresholds and prediction sets with a recall guarantee."""

from ._classifier import ConformalClassifier

__all__ = ["ConformalClassifier"]
