"""Confidence intervals of mean recalls, with whole groups as the independent samples."""

from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from .._targets import check_groups
from .._utils.rows import split_rows_by_class


def read_group_ids(groups: Any, n_rows: int) -> np.ndarray:
    """Return each row's group id. Without `groups`, each row is its own group."""
    group_ids = check_groups(groups, n_rows)
    return np.arange(n_rows) if group_ids is None else group_ids


def compute_group_weights(ids: np.ndarray) -> np.ndarray:
    """Return row weights that sum to 1 over the rows that share an id."""
    _, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
    return 1 / counts[inverse]


class GroupedRecalls:
    """The recall of each independent sample: the rows of one group within one class.

    `codes`, `group_ids` and `is_correct` have one entry for each true label of each row.

    Attributes
    ----------
    sample_ids : ndarray
        Each entry's independent sample.
    sample_counts, recalls : ndarray
        Each class's number of samples, and their mean recall or NaN.
    """

    def __init__(
        self, codes: np.ndarray, group_ids: np.ndarray, is_correct: np.ndarray, n_classes: int
    ) -> None:
        pairs, self.sample_ids = np.unique(group_ids * n_classes + codes, return_inverse=True)
        self._group_ids, sample_codes = np.divmod(pairs, n_classes)
        self._values = np.bincount(self.sample_ids, is_correct) / np.bincount(self.sample_ids)
        self._samples_by_class = split_rows_by_class(sample_codes)
        self.sample_counts = np.bincount(sample_codes, minlength=n_classes)
        with np.errstate(invalid="ignore"):
            self.recalls = np.bincount(sample_codes, self._values, n_classes) / self.sample_counts

    def compute_interval(self, classes: np.ndarray, confidence: float) -> tuple[float, float]:
        """Return the interval of the mean recall of the tested classes among `classes`.

        It is a Student's t interval with a cluster-robust variance, so errors may be correlated
        across the classes of one group. As in Agresti and Coull's interval, z² pseudo-groups
        are added, half correct and half wrong: a few groups often show no variance at all.
        """
        classes = classes[self.sample_counts[classes] > 0]
        if not len(classes):
            return np.nan, np.nan
        n_classes, counts = len(classes), self.sample_counts[classes]
        samples = np.concatenate([self._samples_by_class[index] for index in classes])
        codes, values = np.repeat(np.arange(n_classes), counts), self._values[samples]
        group_ids = np.unique(self._group_ids[samples], return_inverse=True)[1]

        # A pseudo-group spans as many classes as the observed groups do.
        n_pseudo_groups = ndtri(0.5 + confidence / 2) ** 2
        classes_per_group = np.bincount(codes, np.bincount(group_ids)[group_ids]) / counts
        pseudo_counts = n_pseudo_groups * classes_per_group / n_classes
        totals = counts + pseudo_counts
        means = (np.bincount(codes, values) + pseudo_counts / 2) / totals

        # One sample has no variance about its own class's mean, so it takes the overall mean.
        centers = np.where(counts > 1, means, means.mean())
        degrees_of_freedom = np.where(counts > 1, totals - 1, totals)
        scales = 1 / (n_classes * np.sqrt(totals * degrees_of_freedom))
        residuals = np.bincount(group_ids, (values - centers[codes]) * scales[codes])
        pseudo_squares = pseudo_counts * (centers**2 + (1 - centers) ** 2) / 2
        variance = residuals @ residuals + (classes_per_group * pseudo_squares) @ scales**2

        group_weights = np.bincount(group_ids, 1 / (n_classes * counts[codes]))
        n_effective_groups = 1 / (group_weights @ group_weights) + n_pseudo_groups
        quantile = stdtrit(max(n_effective_groups - 1, 1), 0.5 + confidence / 2)
        margin, estimate = quantile * np.sqrt(variance), self.recalls[classes].mean()
        low, high = means.mean() - margin, means.mean() + margin
        return float(np.clip(low, 0, estimate)), float(np.clip(high, estimate, 1))

    def compute_class_intervals(self, confidence: float) -> np.ndarray:
        """Return the lower and the upper bounds of each class's recall, as two rows."""
        classes = np.arange(len(self.recalls))[:, None]
        return np.transpose([self.compute_interval(index, confidence) for index in classes])
