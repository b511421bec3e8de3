"""Arithmetic on class counts that samplers, losses and metrics share."""

from typing import Any

import numpy as np

from .._utils.params import check_number, check_weights


def check_counts(class_counts: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return labels and float counts, from a sequence or a mapping by label."""
    if hasattr(class_counts, "keys"):
        labels, values = zip(*sorted(dict(class_counts).items()))
    else:
        labels, values = tuple(range(len(class_counts))), class_counts
    return np.array(labels), check_weights("class_counts", values, len(labels), "class")


def effective_number(counts: np.ndarray, beta: float) -> np.ndarray:
    """Return (1 − βⁿ) / (1 − β), after Cui et al. 2019."""
    check_number("beta", beta, 0, 1, below=True)
    return (1 - np.float64(beta) ** counts) / (1 - beta)


def compute_training_progress(epoch: int, n_epochs: int) -> float:
    """Return 0 for the first epoch and 1 for the last, or the only one."""
    return min(1.0, epoch / (n_epochs - 1)) if n_epochs > 1 else 1.0


def split_head_and_tail(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the commonest and of the rarest third of the classes."""
    order = np.argsort(-np.asarray(counts), kind="stable")
    third = max(1, len(order) // 3)
    return order[:third], order[-third:]
