"""The final head of a fine-tuned network: its trained head, averaged with LDA."""

from dataclasses import replace

import numpy as np
import torch

from ..._model import Head
from ..._targets import Targets, split_validation
from .lda import initialize_lda_head

#: The fewest images of a class from which the head is fitted again.
MIN_REFIT_ROWS = 30
# Two parameters need few rows, and a smaller class cannot spare a sample.
_CALIBRATION_FRACTION, _MAX_CALIBRATION_ROWS, _MIN_CLASS_SAMPLES = 0.1, 400, 5
# The trained head has seen only part of each image's patches, and is the weaker of the two.
_TRAINED_WEIGHT = 1 / 3


def split_calibration(targets: Targets, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to fine-tune on, and rows of other groups on which to calibrate."""
    fraction = min(_CALIBRATION_FRACTION, _MAX_CALIBRATION_ROWS / len(targets))
    _, held_out = split_validation(targets, targets.grouping, fraction, rng)
    group_ids, is_small = targets.grouping.group_ids, targets.sample_counts < _MIN_CLASS_SAMPLES
    held_out = held_out[~np.isin(group_ids[held_out], group_ids[is_small[targets.y]])]
    if len(np.unique(targets.y[held_out])) < 2:
        return np.arange(len(targets)), held_out[:0]
    kept = targets.select_rows(held_out).subsample_classes(_MAX_CALIBRATION_ROWS, 1, rng)
    return np.flatnonzero(~np.isin(group_ids, group_ids[held_out])), held_out[kept]


@torch.no_grad()
def average_with_lda(
    trained: Head, features: torch.Tensor, targets: Targets, class_counts: np.ndarray
) -> Head:
    """Return a head whose logits are a weighted mean of `trained` and of LDA on `features`.

    The rows are a subsample, and are weighted back to `class_counts`. A large, heterogeneous
    class then lies at the features' centre, and attracts no rare images.
    """
    factors = class_counts[targets.y] / targets.sample_counts[targets.y]
    lda = Head(features.shape[1], len(class_counts), trained.gain)
    lda.feature_scales.copy_(trained.feature_scales)
    initialize_lda_head(
        lda, features, replace(targets, weights=factors * targets.relative_weights), calibrate=False
    )
    # Fine-tuning moves the centre, so the trained weights need a new scale and bias.
    logits, recentred = trained(features), lda.gain * lda.prepared(features) @ trained.weight.T
    deviations = recentred - recentred.mean(0)
    scale = (logits * deviations).sum() / deviations.square().sum().clamp_min(1e-12)
    lda.anchor.lerp_(scale * trained.weight, _TRAINED_WEIGHT)
    lda.bias.lerp_((logits - scale * recentred).mean(0), _TRAINED_WEIGHT)
    return lda
