"""A multi-label head on pretrained features: ridge regression, scaled on out-of-fold scores."""

import numpy as np
import torch

from ..._model import Head
from ..._targets import Tags
from ..calibration.multilabel import TagScoreHistogram
from .out_of_fold import CrossFittedHead, split_group_folds
from .solvers import solve_ridge

# Before calibration, the logits of a tag's images lie this far above the others.
_MARGIN = 10.0
_N_FOLDS = 5


@torch.no_grad()
def initialize_ridge_head(head: Head, features: torch.Tensor, tags: Tags) -> None:
    """Set a new head's centre, anchor and bias, for even odds on every tag."""
    weights, odds = tags.fit_weights, tags.odds
    head.fit_centre(features, torch.from_numpy(weights).float())
    features = head.prepared(features)
    folds = split_group_folds(tags, _N_FOLDS)
    fit = CrossFittedHead(features, tags, solve_ridge, folds)

    # Ridge shrinks a rare tag most, so each is rescaled until its images' mean out-of-fold
    # score is `_MARGIN`. A tag of one image has none, so the mean also counts one
    # pseudo-sample at half the tag's training score.
    class_weights = fit.moments.class_weights.numpy()
    training_means = fit.compute_class_mean_scores().numpy()
    held_out_totals, held_out_weights = training_means / 2, np.ones(len(class_weights))
    for rows, scores in fit.iter_scores():
        positives = (tags.get_batch(rows) == 1) * weights[rows, None]
        held_out_totals += (scores.numpy() * positives).sum(0)
        held_out_weights += positives.sum(0)
    means = np.maximum(held_out_totals / held_out_weights, training_means / 4)
    scales = _MARGIN / np.where(class_weights > 0, means, 1)

    histograms = TagScoreHistogram(tags)
    for rows, scores in fit.iter_scores():
        histograms.add_scores(rows, scales * scores.numpy() - _MARGIN / 2)
    slopes, offsets = histograms.fit_platt_scaling()
    head.anchor.copy_(fit.weight * torch.from_numpy(slopes * scales / head.gain)[:, None])
    bias = slopes * (scales * fit.bias.numpy() - _MARGIN / 2) + offsets
    head.bias.copy_(torch.from_numpy(bias - np.log(odds)))
