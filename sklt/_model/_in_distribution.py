"""The in-distribution score: the similarity of an image's features to the nearest known class."""

from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from .._targets import Targets
from ._head import Head

# More images of a class hardly move its mean, and a trained network must embed each again.
_MAX_ROWS_PER_CLASS = 64
# With many classes, fewer of each bound the memory.
_MAX_ROWS, _MIN_ROWS_PER_CLASS = 8192, 8
# Embedding the rows again must cost a small fraction of even a short training run.
_ROWS_PER_TRAINED_IMAGE, _MIN_ROWS = 1 / 32, 512
# Full centring separates the classes, but removes what they share and unknown classes lack.
_CENTRING = 0.5
# A class's variance is shrunk towards the average by this many pseudo-samples.
_PSEUDO_SAMPLES = 2
# The weight of the similarity to the head, which separates close classes better than means do.
_HEAD_WEIGHT = 0.3
# The mean of few images is noisy, so a rare class gets a wider margin.
_TAIL_MARGIN = 0.6


class InDistributionScorer(nn.Module):
    """The largest cosine similarity to a class prototype and to its weights in the head.

    Each class is scaled so that a new image of it scores about 1, however few it had.
    Until `fit`, only the head is used: that is all that older files hold.
    """

    centre: torch.Tensor
    prototypes: torch.Tensor
    head_factors: torch.Tensor

    def __init__(self, head: Head, n_features: int) -> None:
        """The prototypes use the first `n_features`: early layers match images of any class."""
        super().__init__()
        n_classes = len(head.anchor)
        self.register_buffer("centre", torch.zeros(n_features))
        self.register_buffer("prototypes", torch.zeros(n_classes, n_features))
        self.register_buffer("head_factors", torch.ones(n_classes))

    def forward(self, features: torch.Tensor, head: Head) -> torch.Tensor:
        prototype_scores = self._compute_directions(features) @ self.prototypes.to(features).T
        return (
            prototype_scores
            + _compute_head_cosines(features, head) * self.head_factors.to(features)
        ).amax(1)

    def _compute_directions(self, features: torch.Tensor) -> torch.Tensor:
        return F.normalize(F.normalize(features[:, : len(self.centre)]) - self.centre.to(features))

    @staticmethod
    def select_rows(targets: Targets, n_epochs: float, rng: np.random.Generator) -> np.ndarray:
        """Return the training rows whose features `fit` needs. Each represents its rarest class."""
        by_class = targets.shuffle_strata(rng)[: len(targets.classes)]
        cap = int(np.clip(_MAX_ROWS // len(by_class), _MIN_ROWS_PER_CLASS, _MAX_ROWS_PER_CLASS))
        budget = max(_MIN_ROWS, _ROWS_PER_TRAINED_IMAGE * n_epochs * len(targets))
        cap = int(min(cap, max(2, budget / len(by_class))))
        return np.sort(np.concatenate([rows[:cap] for rows in by_class]))

    @torch.no_grad()
    def fit(self, features: torch.Tensor, targets: Targets, head: Head) -> Self:
        """Learn from training features. Each independent sample counts as its rows' mean."""
        y = torch.from_numpy(targets.strata)
        ids = torch.from_numpy(targets.grouping.compute_sample_ids(targets.strata))
        weights = 1 / torch.bincount(ids)[ids]
        counts = torch.bincount(y, weights, len(self.prototypes)).round().clamp_min(1)
        self.centre.copy_(
            _CENTRING * weights @ F.normalize(features[:, : len(self.centre)]) / weights.sum()
        )
        directions = self._compute_directions(features) * weights[:, None]
        means = torch.zeros_like(self.prototypes).index_add_(0, y, directions) / counts[:, None]
        sample_means = torch.zeros_like(directions).index_add_(0, ids, directions)
        self_similarities = weights * sample_means.square().sum(1)[ids]
        self_similarity = torch.bincount(y, self_similarities, len(counts)) / counts
        cosines = (F.normalize(head.prepared(features)) * F.normalize(head.weight)[y]).sum(1)
        mean_cosine = (cosines * weights / counts[y]).sum() / len(y.unique())

        factors = (1 + _TAIL_MARGIN / counts.sqrt()) / (1 + _HEAD_WEIGHT)
        expected = _compute_expected_similarity(means, counts, self_similarity)
        self.prototypes.copy_(means * (factors / expected)[:, None])
        self.head_factors.copy_(factors * _HEAD_WEIGHT / mean_cosine.clamp_min(0.05))
        return self


def _compute_head_cosines(features: torch.Tensor, head: Head) -> torch.Tensor:
    """Return cosines, which unlike logits mean the same under every loss and prior."""
    return F.normalize(head.prepared(features)) @ F.normalize(head.weight.to(features)).T


def _compute_expected_similarity(
    means: torch.Tensor, counts: torch.Tensor, self_similarity: torch.Tensor
) -> torch.Tensor:
    """Return the product of each class's mean with a new image of that class.

    That is the mean cosine of two different images. The mean's own length would count each
    image with itself, `self_similarity`, which inflates it for a small class.
    """
    others = counts - 1
    pairs = (counts * means.square().sum(1) - self_similarity) / others.clamp_min(1)
    mean_pairs = pairs[others > 0].mean() if others.any() else 1.0
    return ((others * pairs + _PSEUDO_SAMPLES * mean_pairs) / (others + _PSEUDO_SAMPLES)).clamp_min(
        0.05
    )
