"""The cross-validated quality of features, under the closed-form head."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..._targets import Folds, Tags, Targets
from ..calibration.logit_adjustment import compute_held_out_loss, estimate_from_held_out
from .out_of_fold import CrossFittedHead, split_cluster_folds
from .solvers import solve_lda, solve_ridge

N_PROBE_FOLDS = 3
# LDA's scores on unit features are cosines, and this is about the scale of calibrated logits.
_LOGIT_SCALE = 18.0


class ProbeScores(NamedTuple):
    """Out-of-fold figures, in which each class weighs the same."""

    #: Balanced accuracy, or mean average precision.
    score: float
    #: The log loss after temperature scaling; for tags, minus the log of `score`.
    log_loss: float
    #: The errors to expect for each image.
    error_rate: float
    n_scored_rows: int


def score_linear_probe(
    features: torch.Tensor, targets: Targets, folds: Folds | None = None
) -> ProbeScores:
    """Cross-validate the closed-form head that a linear probe on `features` starts from.

    `folds` defaults to those of `split_cluster_folds`.
    """
    weights = torch.from_numpy(targets.fit_weights / targets.fit_weights.sum()).float()
    features = F.normalize(features - weights @ features)
    if folds is None:
        folds = split_cluster_folds(features, targets, N_PROBE_FOLDS)
    solve = solve_ridge if targets.is_multilabel else solve_lda
    fit = CrossFittedHead(features, targets, solve, folds)
    rows, scores, is_held_out = fit.sample_scores()
    scored = targets.select_rows(rows[is_held_out])
    if not scored.counts.any():
        return ProbeScores(targets.chance_score, np.inf, 0.0, 0)
    logits = _LOGIT_SCALE * scores[torch.from_numpy(is_held_out)]
    score = scored.compute_score(logits.numpy())
    if isinstance(scored, Tags):
        errors = scored.counts * (1 - scored.compute_average_precisions(logits.numpy()))
        return ProbeScores(score, -np.log(score), np.nansum(errors) / len(scored), len(scored))
    temperature = estimate_from_held_out(logits, scored).temperature
    weights = torch.from_numpy(scored.compute_balanced_weights())
    log_loss = compute_held_out_loss(logits / temperature, scored.y, weights / weights.sum())
    return ProbeScores(score, float(log_loss), 1 - score, len(scored))
