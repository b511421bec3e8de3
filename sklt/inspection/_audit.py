"""Ranking labels by their label-error score."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from scipy.special import logit

from .._cross_validation import (
    CrossValidation,
    check_has_probabilities,
    compute_outputs,
    concatenate_outputs,
    estimate_prior,
    find_param,
    resolve_seed,
    store_outputs,
)
from .._targets import Tags, make_folds
from .._utils.optional import import_optional
from ._duplicates import near_duplicates

if TYPE_CHECKING:
    import pandas as pd

# Keeps the logarithm of a forest's or a neighbour's zero finite.
_TINY = np.finfo(np.float64).tiny
# A row is left out of training if its label has less than this fraction of the top odds.
_MIN_ODDS_RATIO = 0.2
# Above one half, which a pair of mirror-image classes can reach.
_MIN_AGREEMENT = 0.6
_METHODS = ("predict_proba", "score_samples")


def audit(
    estimator: Any,
    X: Any,
    y: Any,
    groups: Any = None,
    cv: Any = 5,
    *,
    other: Any = None,
    y_other: Any = None,
    random_state: Any = 0,
) -> "pd.DataFrame":
    """Find label errors, out-of-distribution images and near-duplicates.

    Each image is scored by a model that trained neither on it, its near-duplicates or its
    group, nor on the labels that a first, two-fold pass found improbable. A label does not
    score high merely because its class is rare.

    Parameters
    ----------
    estimator : classifier or tagger
        Any with `predict_proba`; frozen features are the quickest. One in a
        `FrozenEstimator` is not refitted, and scores held-out images.
    X, y
        As in the estimator's `fit`.
    groups : array-like of shape (n_samples,), default=None
        Rows of one group share a fold, and count as one sample of their class.
    cv : int or splitter, default=5
    other : images, default=None
        A second set, such as the test set, in which to find near-duplicates of the images
        in `X`, mirrored and quarter-turned ones included.
    y_other : array-like, default=None
        The labels of `other`. A mirrored or turned image of another class is no duplicate.
        With None, a classifier predicts them, and for tags every such image matches.
    random_state : int, RandomState or None, default=0
        Seeds the folds, and sklt estimators that have no seed.

    Returns
    -------
    DataFrame
        One row for each image, in order, with the index of the first of `X`, `y` and `groups`
        that is a pandas object, or else by position. It holds the `label`; `suggested`,
        the most probable class; `suspicion`, the label-error score; `familiarity`, the
        in-distribution score, which is `score_samples` or else the maximum probability;
        and `duplicate_group`, an id that near-duplicates share, or -1. With `other`,
        `duplicate_in_other` is the index of the image's first near-duplicate there, or -1.

        For tags, `label` and `suggested` are lists, `tag` is the tag that is most probably
        wrong or missing, and `suspicion` is its score. Unknown (NaN) tags are not scored.

        A class of one image or group cannot be held out. `attrs["unscored_rows"]` lists
        the positions of such rows, which are scored by a model that trained on them.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> y[np.flatnonzero(y == 0)[0]] = 1
    >>> report = audit(LongTailImageClassifier("linear", max_epochs=5), X, y, cv=3)
    >>> report.nlargest(1, "suspicion")[["label", "suggested"]].to_numpy().tolist()
    [[1, 0]]
    """
    pandas = import_optional("pandas")
    if other is None and y_other is not None:
        raise ValueError("y_other holds the labels of other, but other is None.")
    check_has_probabilities(estimator)
    data = CrossValidation(estimator, X, y, groups, cv, resolve_seed(estimator, random_state))
    options = {k: find_param(data.estimator, k) for k in ("image_shape", "loader", "memory")}
    match_other = partial(near_duplicates, data.X, other, **options)
    # Before training, so that an invalid `other` raises at once.
    if y_other is not None and data.targets.is_multilabel:
        other_tags = Tags.from_extended_classes(data.targets.classes, y_other, None, "y_other")
        matches = match_other(y=data.targets.label_names, y_other=other_tags.label_names)
    elif other is not None:
        matches = match_other() if y_other is None else match_other(y=y, y_other=y_other)
    with data.fit_all_rows() as fitted:
        rows, columns = (_score_tags if data.targets.is_multilabel else _score_labels)(data, fitted)
        infers_labels = other is not None and y_other is None and not data.targets.is_multilabel
        if infers_labels and matches.max() >= 0:
            other_codes = _infer_codes(data, fitted, other, matches)
            matches = match_other(y=data.targets.y, y_other=other_codes)
    # For a row that a splitter tests twice, the first result is kept.
    order, duplicate_ids = np.unique(rows, return_index=True)[1], data.grouping.duplicate_ids
    has_duplicate = np.bincount(duplicate_ids)[duplicate_ids] > 1
    pandas_types = (pandas.Series, pandas.DataFrame)
    index = next((item.index for item in (X, y, groups) if isinstance(item, pandas_types)), None)
    report = pandas.DataFrame({name: values[order] for name, values in columns.items()}, index)
    report["duplicate_group"] = np.where(has_duplicate, duplicate_ids, -1)
    if other is not None:
        report["duplicate_in_other"] = matches
    report.attrs["unscored_rows"] = data.unscored_rows.tolist()
    if not report.index.equals(pandas.RangeIndex(len(report))):
        # `plot.suspects` maps the rows of a filtered report back to positions in `X` with this.
        # Strings keep `attrs` serialisable as JSON, which `to_parquet` requires.
        report.attrs["index"] = [str(label) for label in report.index]
    return report


def _iterate_all_rows(data: CrossValidation, fitted: Any, folds: Any = None) -> Iterator[Any]:
    """Yield the outputs for the held-out rows, then for the rows that no fold can hold out."""
    yield from data.iterate_held_out(fitted, _METHODS, folds)
    yield from data.iterate_outputs(fitted, _METHODS, data.unscored_rows)


def _score_labels(data: CrossValidation, fitted: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the scored rows, and the report's columns for them."""
    codes, classes = data.targets.y, data.targets.classes
    row_counts, sample_counts = data.count_training_data(fitted)
    is_noisy, folds = np.zeros(len(codes), dtype=bool), None
    if not data.is_frozen:
        is_noisy = _screen_labels(data, fitted)
        folds = [(_drop_noisy_rows(train, is_noisy, codes), test) for train, test in data.folds]
    weights = data.compute_weights(data.rows) * ~is_noisy[data.rows]
    with store_outputs(_iterate_all_rows(data, fitted, folds), codes, len(classes)) as scored:
        clean_counts = row_counts - np.bincount(codes, is_noisy, len(classes))
        weights = np.pad(weights, (0, len(data.unscored_rows)))
        prior = np.maximum(estimate_prior(fitted, scored, weights, clean_counts), _TINY)
        results = [
            _compute_error_scores(probabilities / prior, scored.codes[indices], sample_counts)
            for indices, probabilities in scored.iterate_probabilities()
        ]
    error_scores, suggested_codes = map(np.concatenate, zip(*results))
    return scored.rows, {
        "label": classes[scored.codes],
        "suggested": classes[suggested_codes],
        "suspicion": error_scores,
        "familiarity": scored.in_distribution_scores,
    }


def _score_tags(data: CrossValidation, fitted: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """As `_score_labels`. Each known tag is scored by the log-odds against its label."""
    tags: Any = data.targets
    outputs = concatenate_outputs(_iterate_all_rows(data, fitted))
    rows = np.append(data.rows, data.unscored_rows)
    labels, log_odds = tags.get_batch(rows), logit(outputs["predict_proba"].clip(1e-12, 1 - 1e-12))
    # A positive is scored without its tag's prior, or every rare tag would score high.
    scores = np.where(labels == 1, np.log(np.minimum(tags.odds, 1)) - log_odds, log_odds)
    scores[np.isnan(labels)] = -np.inf
    label, suggested = (
        np.fromiter(Tags(tags.classes, sparse.csr_array(matrix)).to_lists(), object, len(rows))
        for matrix in (labels == 1, (labels == 1) ^ (scores > 0))
    )
    is_known = ~np.isnan(labels).all(1)
    return rows, {
        "label": label,
        "suggested": suggested,
        "tag": np.where(is_known, tags.classes.astype(object)[scores.argmax(1)], np.array(None)),
        "suspicion": np.where(is_known, scores.max(1), np.nan),
        "familiarity": outputs["score_samples"],
    }


def _infer_codes(data: CrossValidation, fitted: Any, other: Any, matches: np.ndarray) -> np.ndarray:
    """Return a class index for each image of `other`, given the `matches` without labels.

    If most matches of a class are predicted as that class, a mirror or turn does not change
    it. The remaining predictions are then errors, which must not hide a duplicate.
    """
    predicted = compute_outputs(fitted, other, ["predict_proba"])["predict_proba"].argmax(1)
    codes, matches = data.targets.y[matches >= 0], matches[matches >= 0]
    agreement = np.bincount(codes, predicted[matches] == codes)[codes] / np.bincount(codes)[codes]
    is_invariant = agreement >= _MIN_AGREEMENT
    predicted[matches[is_invariant]] = codes[is_invariant]
    return predicted


def _screen_labels(data: CrossValidation, fitted: Any) -> np.ndarray:
    """Return which labels are too improbable to train on, by two-fold cross-validation.

    Mislabelled images from common classes can outnumber a rare class's own. A model that
    trained on them would confirm their labels.
    """
    row_counts, sample_counts = data.count_training_data(fitted)
    is_noisy = np.zeros(len(data.y), dtype=bool)
    folds = make_folds(2, data.X, None, data.targets, data.grouping, data.rng)
    chunks = data.iterate_held_out(fitted, ["predict_proba"], folds)
    with store_outputs(chunks, data.targets.y, len(row_counts)) as scored:
        prior = estimate_prior(fitted, scored, data.compute_weights(scored.rows), row_counts)
        for indices, probabilities in scored.iterate_probabilities():
            odds = probabilities / np.maximum(prior, _TINY) * sample_counts
            label_odds = odds[np.arange(len(indices)), scored.codes[indices]]
            is_noisy[scored.rows[indices]] = label_odds < _MIN_ODDS_RATIO * odds.max(1)
    return is_noisy


def _drop_noisy_rows(rows: np.ndarray, is_noisy: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return `rows` without the noisy ones, unless a class has no others."""
    row_codes, is_clean = codes[rows], ~is_noisy[rows]
    has_no_clean_rows = np.bincount(row_codes, is_clean) == 0
    return rows[is_clean | has_no_clean_rows[row_codes]]


def _compute_error_scores(
    likelihoods: np.ndarray, codes: np.ndarray, sample_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log-odds against each label, and each row's most probable class."""
    rows, sizes = np.arange(len(codes)), np.sqrt(sample_counts)
    # The true class of a mislabelled image is more likely a common one. The label's own class
    # is not weighted by its size, or every hard image of a rare class would score high.
    of_label, of_others = likelihoods[rows, codes], likelihoods * (sizes / sizes.mean())
    of_others[rows, codes] = 0
    scores = np.log(of_others.sum(1) + _TINY) - np.log(of_label + _TINY)
    return scores, np.where(of_others.max(1) > of_label, of_others.argmax(1), codes)
