"""An ensemble whose members each train on a part of the large classes."""

import math
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.utils import get_tags
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from ._base import BalancedClassifier
from ._classifier import LongTailImageClassifier
from ._cross_validation import check_single_label, fit_rows, make_group_params, resolve_seed
from ._images import find_input_duplicates, warn_conflicting_labels
from ._targets import (
    Grouping,
    Labels,
    align_columns,
    check_groups,
    check_labels,
    compute_balanced_accuracy,
    make_empty_validation_error,
    split_validation,
)
from ._utils.estimators import atomic_fit, snapshot_params
from ._utils.params import check_choice, check_number, check_weights
from ._utils.rows import as_indexable, count_rows, split_rows_by_class, take_rows
from ._utils.seeds import seed_params

__all__ = ["BalancedEnsembleClassifier"]

_VALIDATION_FRACTION = 0.2


class BalancedEnsembleClassifier(MetaEstimatorMixin, BalancedClassifier):
    """An ensemble whose members each train on part of the large classes and all of the small.

    Unlike bagging, the parts of the largest class are disjoint and use every row.
    A group, or a set of near-duplicates, is one sample of its class: a member gets all its
    rows or none.

    Parameters
    ----------
    estimator : classifier or None, default=None
        The member; None is `LongTailImageClassifier()`.
    n_estimators : int or None, default=None
        The number of members. None is the largest class's number of samples
        over the smallest's, and at most 10.
    voting : {"soft", "hard", "weighted"}, default="soft"
        The mean of the probabilities; the majority of the labels; or the mean of
        the probabilities weighted by each member's balanced accuracy on a fifth of
        the rows, which no member trains on. Ties go to the first class.
    weights : array-like of shape (n_estimators,) or None, default=None
        A factor on each member's vote.
    n_jobs : int or None, default=None
        Members to fit at a time, through joblib.
    random_state : int, RandomState or None, default=None
        Seeds the parts and the members. None follows the member's own.

    Attributes
    ----------
    classes_, class_counts_ : ndarray
        The sorted labels, and the training images of each.
    estimators_ : list
        The fitted members.
    estimators_samples_ : list of ndarray
        The rows that each member trained on. They are not saved.
    weights_ : ndarray
        Each member's normalised voting weight.

    References
    ----------
    P. K. Chan and S. J. Stolfo, "Toward Scalable Learning with Non-Uniform Class and Cost
    Distributions: A Case Study in Credit Card Fraud Detection", KDD 1998.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.ensemble import BalancedEnsembleClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> member = LongTailImageClassifier("linear", max_epochs=2)
    >>> len(BalancedEnsembleClassifier(member, n_estimators=3).fit(X, y).estimators_)
    3
    """

    _saved_attributes = (*BalancedClassifier._saved_attributes, "weights_")

    def __init__(
        self,
        estimator: Any = None,
        n_estimators: int | None = None,
        voting: str = "soft",
        weights: Any = None,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.voting = voting
        self.weights = weights
        self.n_jobs = n_jobs
        self.random_state = random_state

    def _get_member(self) -> Any:
        return LongTailImageClassifier() if self.estimator is None else self.estimator

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit the members. `sample_weight` and `groups` are passed on to them.

        A member that takes weights but no `groups` gets equal total weight for each sample.
        """
        check_single_label(self.estimator, y)
        voting = check_choice("voting", self.voting, ("soft", "hard", "weighted"))
        base = self._get_member()
        if voting != "hard" and not hasattr(base, "predict_proba"):
            raise ValueError(f"estimator={base!r} has no predict_proba. Use voting='hard'.")
        with atomic_fit(self) as staged:
            X = staged._check_X(X, reset=True)
            y = check_labels(y, count_rows(X))
            groups = check_groups(groups, len(y))
            targets, rows = Labels.from_input(y, len(y), sample_weight)
            grouping = Grouping(find_input_duplicates(X, [base], y), groups).select_rows(rows)
            targets = targets.with_grouping(grouping)
            warn_conflicting_labels(grouping.duplicate_ids, y[rows], rows)

            rng = np.random.default_rng(resolve_seed(base, self.random_state))
            if voting == "weighted":
                train, valid = split_validation(targets, grouping, _VALIDATION_FRACTION, rng)
                if not len(valid):
                    raise make_empty_validation_error()
                X_valid, y_valid = take_rows(X, rows[valid]), y[rows[valid]]
                valid_weights = targets.select_rows(valid).group_weights
                rows, targets = rows[train], targets.select_rows(train)
            staged.classes_, staged.class_counts_ = targets.classes, targets.counts
            row_params = make_group_params(base, groups)
            if (member_weights := _compute_member_weights(base, targets)) is not None:
                row_params["sample_weight"] = np.bincount(rows, member_weights, len(y))
            parts = [rows[part] for part in _partition_rows(targets, self.n_estimators, rng)]
            weights = np.ones(len(parts)) if self.weights is None else self.weights
            weights = check_weights("weights", weights, len(parts), "member")

            members = [seed_params(clone(base), rng, overwrite=True) for _ in parts]
            staged.estimators_ = Parallel(n_jobs=self.n_jobs)(
                delayed(fit_rows)(member, X, y, row_params, part)
                for member, part in zip(members, parts)
            )
            if voting == "weighted":
                scores = [
                    compute_balanced_accuracy(y_valid, member.predict(X_valid), valid_weights)
                    for member in staged.estimators_
                ]
                weights = weights * np.maximum(scores, 1e-6)
            staged.estimators_samples_, staged.weights_ = parts, weights / weights.sum()
            staged._params_ = snapshot_params(self)
        return self

    def _check_X(self, X: Any, reset: bool) -> Any:
        X = as_indexable(X)
        if getattr(X, "ndim", None) == 2:
            validate_data(self, X, reset=reset, skip_check_array=True)
        return X.tocsr() if sparse.issparse(X) else X

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the weighted mean of the members' probabilities, or their votes."""
        check_is_fitted(self)
        X, total = self._check_X(X, reset=False), np.zeros(())
        for member, weight in zip(self.estimators_, self.weights_):
            if self._params_["voting"] == "hard":
                labels, votes = self.classes_, member.predict(X)[:, None] == self.classes_
            else:
                labels, votes = member.classes_, member.predict_proba(X)
            total = total + weight * align_columns(votes, labels, self.classes_)
        return total

    def predict(self, X: Any) -> np.ndarray:
        """Return the label with the largest weighted vote."""
        codes = self.predict_proba(X).argmax(1)
        return self.classes_[codes]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self._get_member()).input_tags
        return tags


def _compute_member_weights(member: Any, targets: Labels) -> np.ndarray | None:
    """Return the user's row weights, and equalise the samples if `member` takes no `groups`."""
    weights = targets.group_weights
    is_weighted = has_fit_parameter(member, "sample_weight")
    if not is_weighted or has_fit_parameter(member, "groups") or (weights == 1).all():
        return targets.weights
    # The total is the number of distinct images, since it sets the strength of regularisation.
    weights = weights * targets.n_images / weights.sum()
    return weights if targets.weights is None else weights * targets.weights


def _partition_rows(
    targets: Labels, n_members: int | None, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return each member's rows, in whole samples."""
    codes, sample_ids = targets.y, targets.grouping.compute_sample_ids(targets.y)
    sample_codes = codes[np.unique(sample_ids, return_index=True)[1]]
    counts = np.bincount(sample_codes)
    if n_members is None:
        n_members = min(10, math.ceil(counts.max() / counts.min()))
    check_number("n_estimators", n_members, 1, int(np.bincount(codes).max()), integer=True)
    quota = math.ceil(counts.max() / n_members)
    by_class: list[Any] = []
    for samples in map(rng.permutation, split_rows_by_class(sample_codes)):
        if len(samples) == counts.max() >= n_members:
            by_class.append(np.array_split(samples, n_members))
        elif len(samples) > quota:
            by_class.append(np.resize(samples, (n_members, quota)))
        else:
            by_class.append([samples] * n_members)
    return [np.flatnonzero(np.isin(sample_ids, np.concatenate(parts))) for parts in zip(*by_class)]
