"""Recall over the head, the tail and the worst of the classes."""

from typing import Any

import numpy as np
from sklearn.metrics import recall_score

from .._targets import check_labels, compute_nanmean
from ._recalls import check_sample_weight, collect_classes, select_head_and_tail


def tail_accuracy(
    y_true: Any, y_pred: Any, train_counts: Any, *, sample_weight: Any = None
) -> float:
    """Return the mean recall of the rarest third of the classes.

    Parameters
    ----------
    y_true, y_pred : array-like of shape (n_samples,)
        The true and the predicted labels.
    train_counts : array-like, dict or fitted classifier
        The training labels, their counts by label, or an sklt classifier.
    sample_weight : array-like of shape (n_samples,), default=None
        Weights the rows within each class.

    Examples
    --------
    >>> tail_accuracy(["cat", "lynx", "lynx"], ["cat", "cat", "lynx"], {"cat": 90, "lynx": 4})
    0.5
    """
    counts, recalls = _compute_recalls(y_true, y_pred, train_counts, sample_weight)
    return compute_nanmean(recalls[select_head_and_tail(counts, recalls)[1]])


def head_accuracy(
    y_true: Any, y_pred: Any, train_counts: Any, *, sample_weight: Any = None
) -> float:
    """Return the mean recall of the commonest third of the classes.

    Parameters
    ----------
    y_true, y_pred, train_counts, sample_weight
        As in `tail_accuracy`.

    Examples
    --------
    >>> head_accuracy(["cat", "lynx", "lynx"], ["cat", "cat", "lynx"], {"cat": 90, "lynx": 4})
    1.0
    """
    counts, recalls = _compute_recalls(y_true, y_pred, train_counts, sample_weight)
    return compute_nanmean(recalls[select_head_and_tail(counts, recalls)[0]])


def worst_class_accuracy(y_true: Any, y_pred: Any, *, sample_weight: Any = None) -> float:
    """Return the lowest recall among the classes in `y_true`.

    Parameters
    ----------
    y_true, y_pred, sample_weight
        As in `tail_accuracy`.

    Examples
    --------
    >>> worst_class_accuracy(["cat", "lynx", "lynx"], ["cat", "cat", "lynx"])
    0.5
    """
    return float(np.nanmin(_compute_recalls(y_true, y_pred, y_true, sample_weight)[1]))


def _compute_recalls(
    y_true: Any, y_pred: Any, train_counts: Any, sample_weight: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's training count, and its recall, or NaN if it has no test row."""
    y_true = check_labels(y_true, name="y_true")
    y_pred = check_labels(y_pred, len(y_true), "y_pred")
    classes, counts = collect_classes(y_true, train_counts)
    weights = check_sample_weight(sample_weight, len(y_true))
    return counts, recall_score(
        y_true, y_pred, labels=classes, average=None, sample_weight=weights, zero_division=np.nan
    )
