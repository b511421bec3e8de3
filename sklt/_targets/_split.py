"""The group-stratified splitter, behind every cross-validation and validation set."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.model_selection import check_cv

from .._utils.params import check_number
from .._utils.rows import split_rows_by_class
from ._grouping import Grouping
from ._targets import Targets, encode_rows, get_nonzero_indices, make_indicator_matrix

type Split = tuple[np.ndarray, np.ndarray]
type Folds = list[Split]

# Some gaps cannot be filled, so the search needs a limit.
_MAX_MOVES = 500


def make_folds(
    cv: Any, X: Any, groups: Any, targets: Targets, grouping: Grouping, rng: np.random.Generator
) -> Folds:
    """Return the folds for a user's `cv`: a number for `split_folds`, or a splitter.

    A splitter gets `X` and `groups` as the user passed them.
    """
    if isinstance(cv, int | np.integer):
        folds = split_folds(targets, grouping, check_number("cv", cv, 2, integer=True), rng)
        n_scored_classes = np.count_nonzero(targets.select_rows(get_scored_rows(folds)).counts)
        if n_scored_classes < min(2, len(targets.classes)):
            raise ValueError(
                f"cv={cv} requires two classes that each have two distinct images or groups; "
                f"got {n_scored_classes}. Near-duplicates count as one image."
            )
        return folds
    rows, y = np.arange(len(grouping)), targets.original_labels
    folds = [
        _drop_leaked_rows(rows[train], rows[test], grouping)
        for train, test in check_cv(cv, y, classifier=True).split(X, y, groups)
    ]
    if not any(len(test) for _, test in folds):
        raise ValueError(
            "Every test image of cv is a near-duplicate of a training image. Pass an integer "
            "as cv, which keeps near-duplicates in one fold."
        )
    return [(train, test) for train, test in folds if len(test)]


def split_folds(
    targets: Targets, grouping: Grouping, n_folds: int, rng: np.random.Generator
) -> Folds:
    """Return up to `n_folds` non-empty folds of whole groups, stratified by class.

    A class that occurs in one group cannot be both trained and scored. A group with nothing
    else to score always trains. Otherwise the group is tested without that class's rows; a
    multi-label row stays, since its other labels can be scored.
    """
    group_ids = grouping.group_ids
    counts = _sum_by_group(targets.matrix, group_ids)
    is_singleton = np.bincount(counts.indices, minlength=counts.shape[1]) == 1
    n_classes, n_singletons = np.diff(counts.indptr), (counts > 0) @ is_singleton.astype(int)
    is_uniform = counts.sum(1) == n_classes * np.bincount(group_ids)
    is_pinned = (n_singletons > 0) & (is_uniform | (n_singletons == n_classes))
    fold_ids = _assign_groups(counts, is_pinned, np.ones(n_folds), rng)[group_ids]

    is_scorable = targets.is_multilabel | (targets.matrix @ is_singleton == 0)
    folds = [
        _drop_leaked_rows(np.flatnonzero(~held), np.flatnonzero(held & is_scorable), grouping)
        for held in (fold_ids == fold for fold in range(n_folds))
    ]
    return [(train, test) for train, test in folds if len(train) and len(test)]


def split_validation(
    targets: Targets, grouping: Grouping, fraction: float, rng: np.random.Generator
) -> Split:
    """Return training and validation rows: about `fraction` of each class, in whole groups.

    Every class keeps a training row. The validation rows may be empty.
    """
    group_ids, n_strata = grouping.group_ids, len(targets.classes) + 1
    members = _sum_by_group(make_indicator_matrix(targets.strata, n_strata), group_ids)
    # Groups of several classes form one stratum: a validation row for each of their rare
    # classes would take far more than `fraction` of the groups.
    strata = np.where(np.diff(members.indptr) > 1, n_strata, members.indices[members.indptr[:-1]])
    has_class = (_sum_by_group(targets.matrix, group_ids) > 0).astype(int)
    is_pinned = has_class @ (has_class.sum(0) == 1) > 0
    fractions = np.array([1 - fraction, fraction])
    is_held = _assign_groups(make_indicator_matrix(strata), is_pinned, fractions, rng) == 1
    for column in np.flatnonzero((has_class.T @ ~is_held == 0) & (targets.counts > 0)):
        owners = has_class[:, [column]].nonzero()[0]
        is_held[owners[0]] &= not is_held[owners].all()
    held = is_held[group_ids]
    return _drop_leaked_rows(np.flatnonzero(~held), np.flatnonzero(held), grouping)


def _sum_by_group(matrix: sparse.csr_array, group_ids: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array(make_indicator_matrix(group_ids).T @ matrix)


def _assign_groups(
    counts: sparse.csr_array, is_pinned: np.ndarray, fractions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each group's fold, or -1 if it is pinned to training.

    This is iterative stratification: groups are assigned from the rarest class to the
    commonest, to the folds that have the least of it. Each group counts once for a class.
    """
    has_class = sparse.csr_array(counts > 0).astype(float)
    n_groups, n_classes = has_class.shape
    totals = has_class.sum(0)
    # Groups with the same classes are assigned together, which keeps the loop short.
    batches = []
    for members in split_rows_by_class(encode_rows(has_class)):
        classes = get_nonzero_indices(has_class, members[0])
        classes = classes[np.argsort(totals[classes], kind="stable")]
        rarest = (totals[classes[0]], classes[0]) if len(classes) else (np.inf, 0)
        priority = (*rarest, -np.sum(1 / totals[classes]))
        batches.append((priority, classes, members[~is_pinned[members]]))

    assigned, sizes = np.zeros((n_classes, len(fractions))), np.zeros(len(fractions))
    fold_ids = np.full(n_groups, -1)
    for _, classes, members in sorted(batches, key=lambda batch: batch[0]):
        ranks = np.arange(len(members))[:, None] + (assigned[classes[0]] if len(classes) else sizes)
        # Proportional rounding, after every fold has one group of the class.
        costs = np.where(ranks > 0, ranks + 0.5, 0) / fractions
        overlap = totals[classes] ** -2.0 @ assigned[classes]
        keys = [np.broadcast_to(key, costs.shape).ravel() for key in (sizes, overlap, costs)]
        folds = np.lexsort(keys)[: len(members)] % len(fractions)
        fold_ids[rng.permutation(members)] = folds
        added = np.bincount(folds, minlength=len(fractions))
        assigned[classes] += added
        sizes += added
    _fill_gaps(has_class, fold_ids, assigned, rng)
    return fold_ids


def _fill_gaps(
    has_class: sparse.csr_array,
    fold_ids: np.ndarray,
    assigned: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Move groups, in place, to folds that lack a class of which another fold has several.

    Greedy assignment leaves such gaps when rare classes share groups. A move may open as many
    gaps as it closes, since some gaps take several moves.
    """
    groups_by_class = has_class.tocsc()
    for _ in range(_MAX_MOVES):
        gaps = np.argwhere((assigned == 0) & (assigned.max(1, keepdims=True) > 1))
        if not len(gaps):
            return
        column, fold = rng.choice(gaps)
        members = get_nonzero_indices(groups_by_class, column)
        members = members[(fold_ids[members] >= 0) & (assigned[column, fold_ids[members]] > 1)]
        group = rng.choice(members)
        classes = get_nonzero_indices(has_class, group)
        if (assigned[classes, fold] == 0).sum() >= (assigned[classes, fold_ids[group]] == 1).sum():
            assigned[classes, fold_ids[group]] -= 1
            assigned[classes, fold] += 1
            fold_ids[group] = fold


def _drop_leaked_rows(train: np.ndarray, test: np.ndarray, grouping: Grouping) -> Split:
    """Return the split without the test rows that have a near-duplicate in `train`."""
    ids = grouping.duplicate_ids
    return train, test[~np.isin(ids[test], ids[train])]


def get_scored_rows(folds: Folds) -> np.ndarray:
    """Return the test rows, fold after fold."""
    return np.concatenate([np.zeros(0, dtype=int), *(test for _, test in folds)])


def make_empty_validation_error() -> ValueError:
    return ValueError(
        "No validation set can be split off: every image or group is the last of some "
        "class. Pass X_val and y_val, or train without validation."
    )
