"""The long-tail report on out-of-fold predictions."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from .._images import as_source
from .._utils.progress import create_progress_bar
from ..metrics import LongTailReport, TagReport, long_tail_report
from ..metrics._mistakes import attach_thumbnails
from ._chunks import Outputs
from ._out_of_fold import CrossValidation, concatenate_outputs, resolve_seed
from ._sharing import find_param, get_verbosity, share_work


def cross_val_report(
    estimator: Any,
    X: Any,
    y: Any,
    groups: Any = None,
    cv: Any = 5,
    *,
    n_jobs: int | None = None,
    random_state: Any = 0,
) -> LongTailReport | TagReport:
    """Return `long_tail_report` on out-of-fold predictions: each class's recall, with no test set.

    Each image is predicted by a model that trained neither on it, its near-duplicates nor its
    group. A frozen backbone embeds each image once; a trained one is fitted in every fold.

    Parameters
    ----------
    estimator : classifier or tagger
        It is cloned. `backbone="auto"` is resolved once, on all of `X`. One in a
        `FrozenEstimator` is not refitted, and `X` must then be held-out images.
    X, y
        As in the estimator's `fit`.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group share a fold, and count as one sample of their class in the figures
        and intervals. Without `groups`, near-duplicates do.
    cv : int or splitter, default=5
        A number gives shuffled, stratified folds. If a splitter tests a row twice, the first
        prediction is used.
    n_jobs : int or None, default=None
        Folds to run at a time.
    random_state : int, RandomState or None, default=0
        Seeds the folds, and sklt estimators that have no seed.

    Returns
    -------
    LongTailReport, or TagReport for tags
        `y_pred` and `y_proba` have one row for each row of `X`. The columns follow the
        estimator's `classes_`; `y_proba` is None without `predict_proba`.

        `unscored_rows` lists the rows that no fold can hold out, such as those of a class with
        one image or group. They are in no figure. Their `y_proba` is NaN, and their `y_pred`
        is None, or NaN for tags.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> from sklt.model_selection import cross_val_report
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> report = cross_val_report(LongTailImageClassifier("linear", max_epochs=5), X, y, cv=3)
    >>> report.y_proba.shape == (len(y), 10)
    True
    """
    if not (hasattr(estimator, "fit") and hasattr(estimator, "predict")):
        raise TypeError(f"estimator must be a classifier or a tagger, got {estimator!r:.80}.")
    data = CrossValidation(estimator, X, y, groups, cv, resolve_seed(estimator, random_state))
    data.warn_conflicting_labels()
    rows, first_indices = np.unique(data.rows, return_index=True)
    outputs = {name: v[first_indices] for name, v in _predict_held_out(data, n_jobs).items()}

    targets, group_ids = data.targets, data.compute_group_ids()
    has_groups = groups is not None or len(np.unique(group_ids)) < len(group_ids)
    train_counts = data.count_training_data(data.estimator if data.is_frozen else None)[0]
    target_prior = find_param(data.estimator, "target_prior")
    report = long_tail_report(
        targets.original_labels[rows],
        outputs["predict"],
        dict(zip(targets.classes.tolist(), train_counts.tolist())),
        groups=group_ids[rows] if has_groups else None,
        y_proba=outputs.get("predict_proba"),
        prevalence="auto" if target_prior is None else target_prior,
    )
    options = {name: find_param(data.estimator, name) for name in ("image_shape", "loader")}
    # An input that only the estimator can read, such as a table with text, has no thumbnails.
    source = None
    with suppress(TypeError, ValueError):
        source = as_source(data.X, BaseEstimator(), **options)
    aligned = {name: _align_rows(values, rows, len(targets)) for name, values in outputs.items()}
    return replace(
        attach_thumbnails(report, data.X, source, rows),
        y_pred=aligned["predict"],
        y_proba=aligned.get("predict_proba"),
        unscored_rows=data.unscored_rows.tolist(),
    )


def _predict_held_out(data: CrossValidation, n_jobs: int | None) -> Outputs:
    methods = [name for name in ("predict", "predict_proba") if hasattr(data.estimator, name)]
    if data.is_frozen:
        return concatenate_outputs(data.iterate_outputs(data.estimator, methods, data.rows))
    estimator, verbose = clone(data.estimator), get_verbosity(data.estimator)
    with (
        create_progress_bar(verbose, "Cross-validating", len(data.folds), "fit") as bar,
        share_work([estimator], data.X, data.y, data.groups, data.seed),
    ):
        return concatenate_outputs(data.iterate_folds(estimator, methods, data.folds, n_jobs, bar))


def _align_rows(values: np.ndarray, rows: np.ndarray, row_count: int) -> np.ndarray:
    """Return `values` at the sorted indices `rows`. Other rows are None, or NaN in a matrix."""
    if len(rows) == row_count:
        return values
    aligned = np.full((row_count, *values.shape[1:]), None if values.ndim == 1 else np.nan)
    aligned[rows] = values
    return aligned
