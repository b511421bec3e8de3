"""Class priors: resolving a user's, and estimating one from unlabelled images."""

from typing import Any

import numpy as np

from .._utils.params import check_choice, check_known_labels, resolve_per_class


def resolve_target_prior(
    target_prior: Any, classes: np.ndarray, counts: np.ndarray, name: str = "target_prior"
) -> np.ndarray:
    """Return the class prior that `target_prior` specifies."""
    if isinstance(target_prior, str):
        is_uniform = check_choice(name, target_prior, ("uniform", "train")) == "uniform"
        weights = np.ones(len(classes)) if is_uniform else counts
    else:
        if hasattr(target_prior, "keys"):
            check_known_labels(name, target_prior.keys(), classes)
        weights = resolve_per_class(name, target_prior, classes)
    return weights / weights.sum()


def estimate_prior(
    probabilities: np.ndarray, learned_prior: np.ndarray, max_iter: int, tol: float
) -> np.ndarray:
    """Estimate the class prior from `probabilities`, by EM (Saerens et al. 2002)."""
    prior = learned_prior
    for _ in range(max_iter):
        ratios = prior / learned_prior
        previous, prior = prior, ratios * (probabilities.T @ (1 / (probabilities @ ratios)))
        prior /= prior.sum()
        if np.abs(prior - previous).mean() < tol:
            break
    return prior
