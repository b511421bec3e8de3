"""The targets of a training set, as one object that training passes around."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from scipy.special import log_softmax
from sklearn.metrics import recall_score

from .._utils.params import check_weights
from .._utils.rows import split_rows_by_class
from ._grouping import Grouping
from ._labels import check_labels, encode_labels, find_classes

# With a larger standard error, the ranking of models is mostly noise.
_MAX_STANDARD_ERROR = 0.06


@dataclass(frozen=True)
class Targets:
    """The target of each row. A subclass implements one target type.

    Attributes
    ----------
    classes : ndarray
        The user's labels, in column order.
    y : ndarray or sparse array
        Each row's target, by class index.
    weights : ndarray or None
        The sample weights, all above 0.
    known_grouping : Grouping or None
        The dependence between the rows. With None, they are independent.
    unknown : sparse array or None
        For multi-label targets, N×K with a 1 where a label is unknown. `y` is 0 there.
    """

    classes: np.ndarray
    y: Any
    weights: np.ndarray | None = None
    known_grouping: Grouping | None = None
    unknown: sparse.csr_array | None = None
    #: The name of the score in a history or a table.
    score_name: ClassVar[str]
    is_multilabel: ClassVar[bool] = False

    @classmethod
    def from_input(cls, y: Any, n_rows: int, sample_weight: Any) -> tuple[Self, np.ndarray]:
        """Return the user's targets without the rows of weight 0, and the rows kept."""
        raise NotImplementedError

    @classmethod
    def from_known_classes(cls, classes: np.ndarray, y: Any, n_rows: int, name: str) -> Self:
        """Return targets for classes that are already known. `name` is used in errors."""
        raise NotImplementedError

    @property
    def matrix(self) -> sparse.csr_array:
        """N×K, with a 1 where a row has a class."""
        raise NotImplementedError

    @property
    def strata(self) -> np.ndarray:
        """One number for each row: the column of its rarest class, or K if it has none."""
        raise NotImplementedError

    @property
    def original_labels(self) -> Any:
        """The targets as another estimator takes them, with NaN for an unknown label."""
        raise NotImplementedError

    @property
    def label_names(self) -> np.ndarray:
        """A printable value for each row, equal for rows with equal targets."""
        raise NotImplementedError

    @property
    def chance_score(self) -> float:
        """The score of random predictions."""
        raise NotImplementedError

    def get_batch(self, rows: np.ndarray) -> np.ndarray:
        """Return the targets of `rows` as a criterion takes them, with NaN if unknown."""
        raise NotImplementedError

    def compute_score(self, logits: np.ndarray) -> float:
        """Return the macro-averaged score of N×K logits, from 0 to 1."""
        raise NotImplementedError

    def compute_log_loss(self, logits: np.ndarray) -> float:
        """Return the log loss of N×K logits, with equal class weights."""
        raise NotImplementedError

    def subsample_classes(
        self, n_rows: int, min_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return about `n_rows` rows, by capping class sizes at no less than `min_count`."""
        strata = self.shuffle_strata(rng)
        sizes = np.array([len(rows) for rows in strata])
        caps = range(min_count, max(min_count, n_rows) + 1)
        index = bisect_right(caps, n_rows, key=lambda cap: int(np.minimum(sizes, cap).sum()))
        return np.sort(np.concatenate([rows[: caps[max(index - 1, 0)]] for rows in strata]))

    def shuffle_strata(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Return each stratum's rows in random order, with one row of every sample first."""
        ids = self.grouping.compute_sample_ids(self.strata)
        priorities = rng.random(ids.max() + 1)[ids]
        by_sample, ranks = np.lexsort((rng.random(len(ids)), ids)), np.empty(len(ids), dtype=int)
        ranks[by_sample] = np.arange(len(ids)) - np.searchsorted(ids[by_sample], ids[by_sample])
        order = np.lexsort((priorities, ranks))
        return [order[positions] for positions in split_rows_by_class(self.strata[order])]

    def __len__(self) -> int:
        return self.y.shape[0]

    def sum_by_class(self, values: np.ndarray | None) -> np.ndarray:
        """Return the sum of `values` over each class's rows; for None, their number."""
        if values is None:
            return np.bincount(self.matrix.indices, minlength=len(self.classes))
        return self.matrix.T @ values

    def compute_known_fractions(self, weights: np.ndarray) -> np.ndarray:
        """Return the weighted fraction of the rows in which each class's label is known.

        A count divided by it estimates the count that complete labels would give.
        """
        if self.unknown is None:
            return np.ones(len(self.classes))
        return np.maximum(1 - weights @ self.unknown / weights.sum(), 1e-12)

    def compute_expected_targets(self, class_weights: np.ndarray, usable: np.ndarray) -> np.ndarray:
        """Return the mean target when a class is drawn by weight, then one of its usable rows."""
        per_row = (
            class_weights / class_weights.sum() / np.maximum(self.sum_by_class(1.0 * usable), 1)
        )
        return self.sum_by_class(usable * (self.matrix @ per_row))

    @property
    def counts(self) -> np.ndarray:
        return self.sum_by_class(None)

    @property
    def relative_weights(self) -> np.ndarray:
        """The sample weights, with a mean of 1."""
        return np.ones(len(self)) if self.weights is None else self.weights / self.weights.mean()

    def with_grouping(self, grouping: Grouping) -> Self:
        return replace(self, known_grouping=grouping)

    @cached_property
    def grouping(self) -> Grouping:
        known = self.known_grouping
        return Grouping(np.arange(len(self))) if known is None else known

    @cached_property
    def label_set_ids(self) -> np.ndarray:
        """An integer for each row, shared by rows with equal targets."""
        return encode_rows(self.matrix) if self.is_multilabel else self.y

    @cached_property
    def group_weights(self) -> np.ndarray:
        """Row weights that sum to 1 over each independent sample."""
        if self.is_multilabel:
            return self.grouping.compute_multilabel_weights(self.label_set_ids)
        return self.grouping.compute_sample_weights(self.y)

    @cached_property
    def fit_weights(self) -> np.ndarray:
        """`group_weights` times the sample weights, which sum to the number of samples."""
        weights = self.group_weights * self.relative_weights
        return weights * (self.group_weights.sum() / weights.sum())

    @cached_property
    def sample_counts(self) -> np.ndarray:
        """The independent samples in each class, as floats."""
        counts = self.sum_by_class(self.group_weights).round(6)
        return np.where(counts > 0, np.maximum(counts, 1), 0)

    @cached_property
    def n_images(self) -> int:
        """The number of rows, with each set of near-duplicates counted once."""
        return round(self.grouping.compute_image_weights(self.label_set_ids).sum())

    def compute_balanced_weights(self) -> np.ndarray:
        """Return row weights with an equal sum in each stratum.

        They add up to the effective number of samples, so that a penalty beside a loss under
        these weights fades as the data grows.
        """
        weights = self.fit_weights / np.bincount(self.strata, self.fit_weights)[self.strata]
        by_sample = np.bincount(self.grouping.compute_sample_ids(self.strata), weights)
        return weights * (by_sample.sum() / np.square(by_sample).sum())

    def as_labels(self) -> "Labels":
        """Return the strata as single labels."""
        classes, codes = np.unique(self.strata, return_inverse=True)
        return Labels(classes, codes, self.weights, self.known_grouping)

    def can_rank_models(self) -> bool:
        """Return whether a mean over the classes of these rows has a small standard error."""
        counts = self.sample_counts[self.sample_counts > 0]
        return bool(np.sqrt((0.25 / counts).sum()) / len(counts) <= _MAX_STANDARD_ERROR)

    def select_rows(self, rows: np.ndarray) -> Self:
        weights = None if self.weights is None else self.weights[rows]
        grouping = None if self.known_grouping is None else self.known_grouping.select_rows(rows)
        unknown = None if self.unknown is None else self.unknown[rows]
        return type(self)(self.classes, self.y[rows], weights, grouping, unknown)


class Labels(Targets):
    """One class for each row. `y` holds class indices."""

    score_name = "balanced_accuracy"

    @classmethod
    def from_input(cls, y: Any, n_rows: int, sample_weight: Any) -> tuple[Self, np.ndarray]:
        labels, rows, weights = check_labels(y, n_rows), np.arange(n_rows), None
        if sample_weight is not None:
            weights = check_weights("sample_weight", sample_weight, n_rows, "row")
            rows = np.flatnonzero(weights)
            weights = weights[rows]
        classes, codes = find_classes(labels[rows])
        return cls(classes, codes, weights), rows

    @classmethod
    def from_known_classes(cls, classes: np.ndarray, y: Any, n_rows: int, name: str) -> Self:
        return cls(classes, encode_labels(check_labels(y, n_rows, name), classes, name))

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return make_indicator_matrix(self.y, len(self.classes))

    @property
    def strata(self) -> np.ndarray:
        return self.y

    @property
    def original_labels(self) -> np.ndarray:
        return self.classes[self.y]

    label_names = original_labels

    @property
    def chance_score(self) -> float:
        return 1 / len(self.classes)

    def get_batch(self, rows: np.ndarray) -> np.ndarray:
        return self.y[rows]

    def compute_score(self, logits: np.ndarray) -> float:
        return self._compute_balanced_mean(logits.argmax(1) == self.y)

    def compute_log_loss(self, logits: np.ndarray) -> float:
        return -self._compute_balanced_mean(log_softmax(logits, 1)[np.arange(len(self)), self.y])

    def _compute_balanced_mean(self, values: np.ndarray) -> float:
        weights = self.group_weights
        sums, totals = self.sum_by_class(weights * values), self.sum_by_class(weights)
        is_present: np.ndarray = totals > 0
        means = sums[is_present] / totals[is_present]
        return float(means.mean())


def make_indicator_matrix(codes: np.ndarray, n_columns: int | None = None) -> sparse.csr_array:
    """Return a matrix with a 1 in each row, at that row's code."""
    n_rows = len(codes)
    shape = (n_rows, n_columns or codes.max() + 1)
    return sparse.csr_array((np.ones(n_rows), codes, np.arange(n_rows + 1)), shape)


def get_nonzero_indices(matrix: sparse.csr_array | sparse.csc_array, index: int) -> np.ndarray:
    """Return the non-zero columns of a CSR row, or the non-zero rows of a CSC column."""
    return matrix.indices[matrix.indptr[index] : matrix.indptr[index + 1]]


def encode_rows(matrix: sparse.csr_array) -> np.ndarray:
    """Return consecutive ids, shared by the rows that are non-zero in the same columns."""
    # Sums of random 64-bit keys, which wrap around, collide with negligible probability.
    keys = np.random.default_rng(0).integers(2**64, size=matrix.shape[1], dtype=np.uint64)
    return np.unique((matrix != 0).astype(np.uint64) @ keys, return_inverse=True)[1]


def compute_balanced_accuracy(y_true: Any, y_pred: Any, sample_weight: Any = None) -> float:
    """Return the mean recall of the classes in `y_true`.

    scikit-learn's own warns when a fold lacks a class, which is usual in a long tail.
    """
    present = y_true if sample_weight is None else y_true[np.asarray(sample_weight) > 0]
    return float(
        recall_score(
            y_true, y_pred, labels=np.unique(present), average="macro", sample_weight=sample_weight
        )
    )
