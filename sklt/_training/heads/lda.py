"""A linear probe's initial weights: linear discriminant analysis, and a cross-validated bias."""

import numpy as np
import torch
from scipy.optimize import minimize

from ..._model import Head
from ..._targets import Targets
from ..calibration.logit_adjustment import estimate_from_held_out
from .out_of_fold import CrossFittedHead, Moments, split_cluster_folds, split_group_folds
from .solvers import solve_lda

# The L2 penalty on the bias offsets, relative to the log loss of one sample.
_OFFSET_PENALTY = 0.03
# The offset shared by all classes is estimated from every sample, so it is penalised less.
_SHARED_OFFSET_UNIT = 5.0
# The logit scale relative to a linear head's: a margin loss widens the gaps between cosines.
_COSINE_SCALE = 0.75
_N_FOLDS = 5


@torch.no_grad()
def initialize_lda_head(
    head: Head, features: torch.Tensor, targets: Targets, calibrate: bool = True
) -> None:
    """Set a new head's centre, anchor and bias, for a uniform class prior.

    `calibrate` suits only features from an encoder that has not trained on these rows.
    """
    head.fit_centre(features, torch.from_numpy(targets.fit_weights).float())
    features = head.prepared(features)
    folds = split_cluster_folds(features, targets, _N_FOLDS)
    fit = CrossFittedHead(features, targets, solve_lda, folds)
    rows, scores, is_held_out = fit.sample_scores()
    head.anchor.copy_(fit.weight)
    if not head.cosine:
        subsample = targets.select_rows(rows)
        head.bias.copy_(_fit_offsets(head, head.gain * scores, subsample, fit.moments))
        # Predict with a softmax: sigmoids saturate, and leave similar classes tied.
        head.sigmoid = False
    if calibrate:
        # Without `groups`, the folds above hold out clusters, which suits the bias. That is a
        # harder task than new images, so it would leave the temperature too high.
        if targets.grouping.groups is None:
            folds = split_group_folds(targets, _N_FOLDS)
            rows, scores, is_held_out = fit.fit_folds(folds).sample_scores()
        logits = (head.gain * scores + head.bias)[torch.from_numpy(is_held_out)]
        adjustment = estimate_from_held_out(logits, targets.select_rows(rows[is_held_out]))
        adjustment.apply_to(head, targets.sample_counts)
    if head.cosine:
        # The loss's own scale suits its margins, but would make predictions overconfident.
        head.scale = _COSINE_SCALE * head.gain * float(head.anchor.norm(dim=1).mean())


@torch.enable_grad()
def _fit_offsets(
    head: Head, logits: torch.Tensor, targets: Targets, moments: Moments
) -> torch.Tensor:
    """Return the bias with the least balanced log loss on held-out `logits`.

    A class that makes up much of the data lies near the centre, where every output
    is near 0, so it needs an offset in proportion to its frequency. Sigmoids also need one
    that all classes share. An offset for each class would fit the noise of the rare ones.
    """
    frequencies = moments.class_weights / moments.row_weights.sum()
    basis = torch.stack([frequencies, torch.full_like(frequencies, _SHARED_OFFSET_UNIT)], 1)
    y, weights = torch.from_numpy(targets.y), torch.from_numpy(targets.compute_balanced_weights())

    def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        sizes = torch.tensor(values, requires_grad=True)
        losses = torch.nn.functional.cross_entropy(
            head.scores(logits + basis @ sizes), y, reduction="none"
        )
        total = weights @ losses + _OFFSET_PENALTY * sizes.square().sum()
        return total.item(), torch.autograd.grad(total, sizes)[0].numpy()

    return basis @ torch.from_numpy(minimize(compute_loss, np.zeros(2), jac=True, tol=1e-3).x)
