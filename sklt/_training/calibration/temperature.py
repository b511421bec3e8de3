"""Temperature scaling on a user's validation set."""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from ..._model import Decision
from ..._targets import Labels


def fit_temperature(decision: Decision, scores: torch.Tensor, labels: Labels) -> Decision:
    """Return `decision` with the temperature of least log loss, at the prior of `labels`."""
    decision.require_prior("calibrate")
    at_prior, y = replace(decision, target_prior=labels.counts), torch.from_numpy(labels.y)

    def compute_loss(log_temperature: float) -> float:
        logits = replace(at_prior, temperature=np.exp(log_temperature)).compute_logits(scores)
        log_loss = torch.nn.functional.cross_entropy(logits, y, reduction="sum")
        # Regularise towards 1, or a set with no errors would drive the temperature to 0.
        return float(log_loss) + log_temperature**2

    best = minimize_scalar(compute_loss, bounds=(-4, 4), method="bounded").x
    return replace(decision, temperature=float(np.exp(best)))
