"""Plots. Each draws on `ax` or on a new figure, returns the axes, and shows nothing."""

from ._charts import (
    class_accuracy,
    class_counts,
    confusion_matrix,
    strategy_comparison,
    training_curves,
)
from ._decisions import recall_tradeoff, suspects
from ._heat_maps import heat_maps
from ._image_grids import augmented_samples, confident_mistakes
from ._tags import tag_scores

__all__ = [
    "augmented_samples",
    "class_accuracy",
    "class_counts",
    "confident_mistakes",
    "confusion_matrix",
    "heat_maps",
    "recall_tradeoff",
    "strategy_comparison",
    "suspects",
    "tag_scores",
    "training_curves",
]
