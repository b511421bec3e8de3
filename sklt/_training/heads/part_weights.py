"""The scale of each part of multi-layer features, chosen by cross-validation."""

import numpy as np
import torch
import torch.nn.functional as F

from ..._model import Encoder
from ..._targets import Targets
from .out_of_fold import split_group_folds
from .scoring import N_PROBE_FOLDS, ProbeScores, score_linear_probe

# Candidate weights of the other parts, relative to the first: the network's own output.
_CANDIDATES = (0.0, 0.25, 0.5, 1.0)
_DEFAULT_WEIGHT = 0.5
# Training cannot restore a part of weight 0, so that candidate must win by more than the noise
# of grouped folds, which is about 2% of the loss.
_ZERO_WEIGHT_PENALTY = 1.03
_MAX_ROWS, _MIN_ROWS_PER_CLASS = 800, 8


def fit_feature_scales(features: torch.Tensor, targets: Targets, encoder: Encoder) -> torch.Tensor:
    """Return a factor for each column: the candidate with the least held-out log loss."""
    if len(encoder.part_sizes) == 1:
        return torch.ones(features.shape[1])
    rows = targets.subsample_classes(_MAX_ROWS, _MIN_ROWS_PER_CLASS, np.random.default_rng(0))
    features, targets = features[rows], targets.select_rows(rows)
    scales = standardize_parts(features, targets, encoder)
    # Clusters would give each candidate its own folds, or favour those they were not found in.
    folds = split_group_folds(targets, N_PROBE_FOLDS)

    def compute_loss(weight: float) -> tuple[float, bool]:
        scaled = features * _scale_other_parts(scales, encoder, weight)
        loss = score_linear_probe(scaled, targets, folds).log_loss
        return loss * (1 if weight else _ZERO_WEIGHT_PENALTY), weight != _DEFAULT_WEIGHT

    return _scale_other_parts(scales, encoder, min(_CANDIDATES, key=compute_loss))


def score_all_parts(features: torch.Tensor, targets: Targets, encoder: Encoder) -> ProbeScores:
    """Cross-validate a linear probe on all parts, at the default weights."""
    scales = standardize_parts(features, targets, encoder)
    return score_linear_probe(
        features * _scale_other_parts(scales, encoder, _DEFAULT_WEIGHT), targets
    )


def standardize_parts(features: torch.Tensor, targets: Targets, encoder: Encoder) -> torch.Tensor:
    """Return a factor for each column, which gives each part a spread of its `part_weights`."""
    weights = torch.from_numpy(targets.fit_weights / targets.fit_weights.sum()).float()
    mean = weights @ features
    # The second term exceeds rounding, where a part is constant.
    variances = weights @ (features - mean).square() + 1e-8 * (1 + mean.square())
    totals = torch.stack([part.sum() for part in variances.split(list(encoder.part_sizes))])
    scales = totals.rsqrt() * torch.tensor(encoder.part_weights or 1.0)
    return scales.repeat_interleave(torch.tensor(encoder.part_sizes))


def _scale_other_parts(scales: torch.Tensor, encoder: Encoder, weight: float) -> torch.Tensor:
    first, *others = encoder.part_sizes
    return scales * F.pad(torch.ones(first), (0, sum(others)), value=weight)
