"""Which rows are not independent: near-duplicates, and the rows of one group."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from .._utils.params import to_host
from .._utils.rows import factorize
from ._labels import is_blank


def check_groups(groups: Any, n_rows: int) -> np.ndarray | None:
    """Return an integer id for each row's group, or None if `groups` is None."""
    if groups is None:
        return None
    values = np.asarray(to_host(groups))
    if values.shape != (n_rows,):
        raise ValueError(
            f"groups needs one value for each row ({n_rows}), got shape {values.shape}. "
            "A Pipeline does not resample groups: pass sampler= instead of a sampler step."
        )
    # A row whose group is missing is a group of its own.
    return factorize(object() if is_blank(value) else value for value in values.tolist())


@dataclass(frozen=True)
class Grouping:
    """The dependence between rows.

    The rows of one group within one class are one independent sample. Without `groups`,
    each set of near-duplicates is a group.

    Attributes
    ----------
    duplicate_ids : ndarray
        An integer for each row, shared by near-duplicates.
    groups : ndarray or None
        The result of `check_groups`.
    """

    duplicate_ids: np.ndarray
    groups: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.duplicate_ids)

    def select_rows(self, rows: np.ndarray) -> Self:
        groups = None if self.groups is None else self.groups[rows]
        return type(self)(self.duplicate_ids[rows], groups)

    @cached_property
    def group_ids(self) -> np.ndarray:
        """Consecutive ids of the groups that splits keep whole. Duplicates never merge two."""
        ids = self.duplicate_ids if self.groups is None else self.groups
        return np.unique(ids, return_inverse=True)[1]

    def compute_sample_ids(self, codes: np.ndarray) -> np.ndarray:
        """Return consecutive ids of the independent samples, for class indices `codes`."""
        return _encode_pairs(self._resolve_conflicts(codes).group_ids, codes)

    def compute_image_weights(self, codes: np.ndarray) -> np.ndarray:
        """Return row weights that sum to 1 over each set of near-duplicates."""
        ids = self._resolve_conflicts(codes).duplicate_ids
        return 1 / np.bincount(ids)[ids]

    def compute_sample_weights(self, codes: np.ndarray) -> np.ndarray:
        """Return row weights that sum to 1 over each independent sample.

        Groups that consist of the same near-duplicates share that weight.
        """
        weights, ids = self.compute_image_weights(codes), self.compute_sample_ids(codes)
        return weights / np.maximum(np.bincount(ids, weights), 1)[ids]

    def compute_multilabel_weights(self, codes: np.ndarray) -> np.ndarray:
        """Return row weights that keep the frequencies of the label sets `codes` in each group.

        A group's rarest label set is one sample. Equal weights on its label sets would
        turn a rare tag into a common one wherever a group, such as a camera, has them all.
        """
        weights, ids = self.compute_image_weights(codes), self.compute_sample_ids(codes)
        group_ids = self._resolve_conflicts(codes).group_ids
        smallest = np.full(len(self), np.inf)
        np.minimum.at(smallest, group_ids, np.maximum(np.bincount(ids, weights), 1)[ids])
        return weights / smallest[group_ids]

    def _resolve_conflicts(self, codes: np.ndarray) -> Self:
        """Return the grouping with distinct ids for duplicates that have several labels.

        Such rows, like blank frames or discrete features, are not one object: their
        frequencies are the only information about their label.
        """
        ids = self.duplicate_ids
        _, first_rows, inverse = np.unique(ids, return_index=True, return_inverse=True)
        has_conflict = np.bincount(inverse, codes != codes[first_rows][inverse])[inverse] > 0
        return type(self)(
            np.where(has_conflict, np.arange(len(ids)), first_rows[inverse]), self.groups
        )


def _encode_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(first * (second.max(initial=0) + 1) + second, return_inverse=True)[1]
