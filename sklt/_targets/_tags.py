"""Multi-label targets."""

import warnings
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse

from .._utils.params import check_weights, format_items
from ._labels import DataWarning, check_labels_match
from ._tag_parsing import NAN_HINT, read_tags
from ._targets import Targets, get_nonzero_indices


class Tags(Targets):
    """Any number of classes for each row. `y` is a sparse N×K matrix of the known positives."""

    score_name = "average_precision"
    is_multilabel = True

    @classmethod
    def from_input(cls, y: Any, n_rows: int | None, sample_weight: Any) -> tuple[Self, np.ndarray]:
        names, matrix = read_tags(y, n_rows, "y")
        n_rows, n_tags = matrix.shape
        weights, rows = None, np.arange(n_rows)
        if sample_weight is not None:
            weights = check_weights("sample_weight", sample_weight, n_rows, "row")
            rows = np.flatnonzero(weights)
        tags = cls._from_matrix(np.arange(n_tags) if names is None else names, matrix)
        tags = replace(tags, weights=weights).select_rows(rows)
        if not tags.y.nnz:
            raise ValueError("No image in y has a tag. At least one positive is required.")
        tags._check_known_negatives()
        return tags, rows

    @classmethod
    def _from_matrix(cls, classes: np.ndarray, matrix: sparse.csr_array) -> Self:
        """Return the tags in a matrix whose stored values are 1, or NaN if unknown."""
        if not np.isnan(matrix.data).any():
            return cls(classes, matrix)
        positives = (matrix == 1).astype(np.float32)
        return cls(classes, positives, unknown=(matrix != 0).astype(np.float32) - positives)

    def _check_known_negatives(self) -> None:
        """Warn of tags whose negatives are all NaN, which is how a pivot table marks absence."""
        if self.unknown is None:
            return
        counts, n_unknown = self.counts, self.unknown.count_nonzero(0)
        if names := self.classes[
            (counts * n_unknown > 0) & (counts + n_unknown == len(self))
        ].tolist():
            message = f"y has only 1 and NaN for the tags {format_items(names)}. {NAN_HINT}"
            warnings.warn(message, DataWarning, stacklevel=2)

    @classmethod
    def from_known_classes(cls, classes: np.ndarray, y: Any, n_rows: int | None, name: str) -> Self:
        tags = cls.from_extended_classes(classes, y, n_rows, name)
        if unknown := tags.classes[len(classes) :].tolist():
            raise ValueError(
                f"{name} has tags that are not in the training data: {format_items(unknown)}."
            )
        return tags

    @classmethod
    def from_extended_classes(
        cls, classes: np.ndarray, y: Any, n_rows: int | None, name: str
    ) -> Self:
        """Return tags with a column for each of `classes`, then one for each new name."""
        names, matrix = read_tags(y, n_rows, name)
        known = classes.tolist()
        if hasattr(y, "columns") and names is not None and known == list(range(len(known))):
            names = _read_tag_ids(names, len(known), name)
        if names is None:
            if matrix.shape[1] != len(known):
                raise ValueError(
                    f"{name} has {matrix.shape[1]} columns, but there are {len(known)} tags."
                )
            return cls._from_matrix(classes, matrix)
        if len(names):
            check_labels_match(names, classes, name)
        tag_to_column = {tag: column for column, tag in enumerate(known)}
        columns = np.array(
            [tag_to_column.setdefault(t, len(tag_to_column)) for t in names.tolist()], int
        )
        parts = (matrix.data, columns[matrix.indices], matrix.indptr)
        matrix = sparse.csr_array(parts, (matrix.shape[0], len(tag_to_column))).sorted_indices()
        return cls._from_matrix(np.array(list(tag_to_column)), matrix)

    @property
    def matrix(self) -> sparse.csr_array:
        return self.y

    @cached_property
    def original_labels(self) -> sparse.csr_array:  # type: ignore[override]
        return self.y if self.unknown is None else self.y + self.unknown * np.nan

    @cached_property
    def strata(self) -> np.ndarray:
        by_rarity = np.append(np.argsort(self.counts, kind="stable"), len(self.classes))
        ranks = np.full(len(self), len(self.classes))
        np.minimum.at(ranks, self.y.tocoo().row, np.argsort(by_rarity)[self.y.indices])
        return by_rarity[ranks]

    def to_lists(self) -> list[list[Any]]:
        """Return the names of each row's tags."""
        names, ends = self.classes[self.y.indices].tolist(), self.y.indptr.tolist()
        return [names[start:end] for start, end in pairwise(ends)]

    @property
    def label_names(self) -> np.ndarray:
        return np.fromiter(map(tuple, self.to_lists()), object, len(self))

    @property
    def chance_score(self) -> float:
        counts = self.counts
        frequencies = counts / self.compute_known_fractions(np.ones(len(self))) / len(self)
        return float(frequencies[counts > 0].mean())

    @property
    def odds(self) -> np.ndarray:
        """Each tag's weighted positives over its known negatives."""
        weights = self.fit_weights
        positives = self.sum_by_class(weights) / self.compute_known_fractions(weights)
        return compute_tag_odds(positives, weights.sum())

    def get_batch(self, rows: np.ndarray) -> np.ndarray:
        return self.original_labels[rows].toarray()

    def compute_average_precisions(self, scores: np.ndarray) -> np.ndarray:
        """Return each tag's average precision on its known labels, or NaN if no row has the tag.

        It equals scikit-learn's, without dense targets, and is fast enough to bootstrap.
        """
        members, weights = self.y.tocsc(), self.relative_weights
        unknown = sparse.csc_array(self.y.shape if self.unknown is None else self.unknown)
        results = np.full(len(self.classes), np.nan)
        for tag in np.flatnonzero(self.sum_by_class(weights)).tolist():
            rows = get_nonzero_indices(members, tag)
            rows, column = rows[weights[rows] > 0], scores[:, tag]
            thresholds = np.unique(column[rows])
            # Tied scores have the same threshold, and so the same precision.
            bins = np.searchsorted(thresholds, column, "right")
            # Bin 0 is below every threshold, so its rows are not counted.
            bins[get_nonzero_indices(unknown, tag)] = 0
            totals = np.bincount(bins, weights, len(thresholds) + 1)[:0:-1]
            positives = np.bincount(bins[rows], weights[rows], len(thresholds) + 1)[:0:-1]
            results[tag] = positives @ (positives.cumsum() / totals.cumsum()) / positives.sum()
        return results

    def compute_score(self, logits: np.ndarray) -> float:
        return compute_nanmean(self.compute_average_precisions(logits))

    def compute_log_loss(self, logits: np.ndarray) -> float:
        losses = np.logaddexp(0, logits)
        if self.unknown is not None:
            losses[self.unknown.nonzero()] = 0
        return float((losses.sum() - logits[self.y.nonzero()].sum()) / len(self))


def _read_tag_ids(columns: np.ndarray, n_tags: int, name: str) -> np.ndarray | None:
    """Return a frame's column names as tag ids, or None if they can only match by position.

    The known tags are 0 to `n_tags` - 1: either ids, or the column indices of a bare matrix.
    """
    if columns.dtype.kind == "U":
        if not np.strings.isdecimal(columns).all():
            return None
        columns = columns.astype(int)
    if len(columns) == n_tags and set(columns.tolist()) != set(range(n_tags)):
        raise ValueError(
            f"{name} has the columns {format_items(columns.tolist())}, but the tags are 0 to "
            f"{n_tags - 1}. Add the missing columns to match by name, or pass {name}.to_numpy() "
            "to match by position."
        )
    return columns


def compute_tag_odds(positives: np.ndarray, n_rows: float) -> np.ndarray:
    """Return positives over negatives, where each counts as at least one image."""
    return np.maximum(positives, 1) / np.maximum(n_rows - positives, 1)


def compute_nanmean(values: np.ndarray) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    return float(np.nanmean(values)) if not np.isnan(values).all() else np.nan
