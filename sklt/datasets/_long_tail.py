"""Subsampling a balanced data set to a long-tailed class distribution."""

from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from .._targets import check_labels
from .._utils.params import check_choice, check_number, resolve_per_class
from .._utils.rows import count_rows, split_rows_by_class, take_rows


def make_long_tail(
    X: Any,
    y: Any,
    imbalance_factor: float = 100,
    *,
    profile: str = "exponential",
    n_max: int | None = None,
    counts: Any = None,
    random_state: Any = 0,
    return_indices: bool = False,
) -> tuple[Any, ...]:
    """Subsample the classes to sizes that decrease in label order.

    With the defaults, the rows are those of the standard splits of CIFAR-LT.

    Parameters
    ----------
    X : array, DataFrame or list
        The images, or their paths.
    y : array-like of shape (n_samples,)
        The labels.
    imbalance_factor : float, default=100
        The largest class's size over the smallest's. No class falls below one row.
    profile : {"exponential", "step", "linear"}, default="exponential"
        "step" keeps the first half of the classes at `n_max` and shrinks the rest.
    n_max : int or None, default=None
        The size of the first class. None is the largest for which every class has enough rows.
    counts : dict, array-like or None, default=None
        The size of each class, by label or in label order, instead of a profile.
    random_state : int, RandomState or None, default=0
        Seeds the choice of rows.
    return_indices : bool, default=False
        Also return the indices of the rows that were kept.

    Returns
    -------
    X, y
        The kept rows, sorted by class.

    References
    ----------
    K. Cao et al., "Learning Imbalanced Datasets with Label-Distribution-Aware Margin Loss",
    NeurIPS 2019.

    Examples
    --------
    >>> import numpy as np
    >>> from sklt.datasets import make_long_tail
    >>> y = np.repeat(["a", "b", "c"], 100)
    >>> _, y_subset = make_long_tail(np.zeros((300, 8, 8)), y, imbalance_factor=25)
    >>> np.unique(y_subset, return_counts=True)[1]
    array([100,  20,   4])
    """
    labels = check_labels(y, count_rows(X))
    classes, codes, class_counts = np.unique(labels, return_inverse=True, return_counts=True)
    if counts is None:
        relative_sizes = _compute_relative_sizes(len(classes), imbalance_factor, profile)
        if n_max is None:
            n_max = int((class_counts / relative_sizes).min() + 1e-9)
        check_number("n_max", n_max, 1, integer=True)
        # The margin keeps 5000 * 0.01 from flooring to 49.
        sizes = np.floor(n_max * relative_sizes + 1e-9).clip(min=1)
    else:
        sizes = resolve_per_class("counts", counts, classes)
    for label, size, count in zip(classes.tolist(), sizes, class_counts):
        if size > count or size % 1:
            raise ValueError(
                f"Cannot sample {size:g} rows of class {label!r}, which has {count}. "
                "Set a smaller integer in n_max or counts."
            )

    rng = check_random_state(random_state)
    class_rows = [
        rng.permutation(rows)[: int(size)] for rows, size in zip(split_rows_by_class(codes), sizes)
    ]
    rows = np.concatenate(class_rows)
    result = take_rows(X, rows), take_rows(y if hasattr(y, "iloc") else labels, rows)
    return (*result, rows) if return_indices else result


def _compute_relative_sizes(n_classes: int, factor: float, profile: str) -> np.ndarray:
    check_number("imbalance_factor", factor, 1)
    rank = np.linspace(0, 1, n_classes)
    profiles = {
        "exponential": float(factor) ** -rank,
        "step": np.where(np.arange(n_classes) < n_classes // 2, 1, 1 / factor),
        "linear": 1 - rank * (1 - 1 / factor),
    }
    return profiles[check_choice("profile", profile, profiles)]
