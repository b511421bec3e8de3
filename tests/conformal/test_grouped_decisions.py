"""Thresholds, audits, comparisons and ensembles count a group or its duplicates as one sample."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

from sklt import BalancedEnsembleClassifier, ConformalClassifier
from sklt.inspection import audit
from sklt.model_selection import compare_strategies

from ..helpers.drawings import make_labels
from ..helpers.estimators import make_linear_classifier
from ..helpers.stub_classifiers import (
    ColumnClassifier,
    IdentityClassifier,
    make_binary_probabilities,
    make_frozen_identity,
    make_gaussian_classes,
    stack_predictions,
)

COUNTS = [80, 40, 25]


class MeanColourClassifier(IdentityClassifier):
    """Scores class `k` by the mean of channel `k`, which pixel noise hardly changes."""

    def predict_proba(self, X):
        return softmax(X.mean((1, 2)) / 10, axis=1)


def make_probabilities(rng):
    y = make_labels(COUNTS)
    return softmax(2 * np.eye(3)[y] + rng.normal(size=(len(y), 3)), axis=1), y


def draw_repeated_rows(row_count, rng):
    """Return row indices in which about a third of the rows occur many times."""
    return np.repeat(np.arange(row_count), rng.choice([1, 1, 1, 1, 5, 30], row_count))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("use_groups", [True, False])
@pytest.mark.parametrize(
    "params",
    [{"recall": {2: 0.9}}, {"recall": {1: 0.8}, "confidence": 0.9}, {"novelty": 0.1}],
    ids=["named", "confidence", "mean"],
)
def test_repeated_frames_move_no_threshold_or_rate(seed, use_groups, params):
    rng = np.random.default_rng(seed)
    X, y = make_probabilities(rng)
    rows = draw_repeated_rows(len(y), rng)
    frames = X[rows] + use_groups * rng.normal(0, 1e-5, (len(rows), 3))
    expected = ConformalClassifier(IdentityClassifier(), **params, random_state=0).fit(X, y)
    actual = ConformalClassifier(IdentityClassifier(), **params, random_state=1)
    actual.fit(frames, y[rows], groups=rows if use_groups else None)
    np.testing.assert_allclose(actual.thresholds_, expected.thresholds_, atol=1e-3)
    assert actual.novelty_threshold_ == pytest.approx(expected.novelty_threshold_, abs=1e-3)
    for name in ("recall_", "false_alarm_rate_", "false_alarm_curves_"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=0.041)


@pytest.mark.parametrize("recall", [{2: 0.9}, 0.9], ids=["named", "mean"])
def test_noisy_frames_without_groups_move_no_threshold(recall):
    rng, y = np.random.default_rng(0), make_labels([25, 20, 20])
    blocks = rng.uniform(30, 200, (len(y), 4, 4, 3)) + 25 * np.eye(3)[y][:, None, None]
    X, rows = blocks.repeat(8, 1).repeat(8, 2), draw_repeated_rows(len(y), rng)
    frames = X[rows] + rng.normal(0, 1, X[rows].shape)
    model = ConformalClassifier(MeanColourClassifier(), recall, novelty=0.1, random_state=0)
    expected, actual = (
        clone(model).fit(images.round().astype(np.uint8), labels)
        for images, labels in [(X, y), (frames, y[rows])]
    )
    np.testing.assert_allclose(actual.thresholds_, expected.thresholds_, rtol=0.02)
    assert actual.novelty_threshold_ == pytest.approx(expected.novelty_threshold_, rel=0.02)


def test_seeds_agree_when_frames_of_a_group_differ():
    X, y = make_probabilities(np.random.default_rng(0))
    first, second = (
        ConformalClassifier(IdentityClassifier(), random_state=seed).fit(
            X, y, groups=np.arange(len(y)) // 3
        )
        for seed in range(2)
    )
    np.testing.assert_allclose(first.thresholds_, second.thresholds_)


@pytest.mark.parametrize("recall", [{1: 0.9}, 0.9])
def test_recall_holds_on_new_groups_of_unequal_size(recall):
    rng, miss_rates = np.random.default_rng(0), []
    for _ in range(100):
        groups = np.repeat(np.arange(40), rng.choice([1, 16], 40))
        # Each class's own probability is uniform, so a threshold is its miss rate.
        own, y = (rng.random(40)[groups] + rng.normal(0, 0.01, len(groups))) % 1, groups % 2
        X = make_binary_probabilities(np.where(y, own, 1 - own))
        model = ConformalClassifier(make_frozen_identity(), recall).fit(X, y, groups=groups)
        miss_rates.append(model.thresholds_[np.isfinite(model.thresholds_)].mean())
    assert 0.06 < np.mean(miss_rates) < 0.11


def test_mean_recall_counts_groups_that_hold_several_classes_once():
    X, y = make_gaussian_classes([20] * 10)
    with pytest.raises(ValueError, match="requires 9 groups, but 2 can"):
        ConformalClassifier(GaussianNB()).fit(X, y, groups=np.arange(200) % 2)


def test_mean_recall_refuses_a_class_that_dominates_with_two_groups():
    X, y = make_gaussian_classes([100, 40])
    groups = np.where(y, np.arange(140) % 2, 2 + np.arange(140))
    with pytest.raises(ValueError, match="requires 9 groups.* size is 7.8: 1 has only 2"):
        ConformalClassifier(GaussianNB()).fit(X, y, groups=groups)


@pytest.mark.parametrize("target_prior", [{0: 3, 1: 2, 2: 1}, [3, 2, 1]])
def test_only_a_singleton_class_is_unscored_and_folds_may_lack_it(target_prior):
    X, y = make_gaussian_classes([40, 40, 1])
    X, groups = X.astype("float32"), np.arange(81) % 10
    estimator = make_linear_classifier(max_epochs=1, target_prior=target_prior)
    assert audit(estimator, X, y, groups, cv=2).attrs["unscored_rows"] == [80]
    model = ConformalClassifier(estimator, 0.8, cv=2).fit(X, y, groups=groups)
    assert model.unscored_classes_.tolist() == [2]


@pytest.mark.parametrize("use_groups", [True, False])
def test_repeated_frames_move_no_audit_score(use_groups):
    rng = np.random.default_rng(0)
    X, y = make_probabilities(rng)
    rows = draw_repeated_rows(len(y), rng)
    repeated = audit(IdentityClassifier(), X[rows], y[rows], rows if use_groups else None)
    np.testing.assert_allclose(
        repeated["suspicion"], audit(IdentityClassifier(), X, y)["suspicion"][rows]
    )


@pytest.mark.parametrize("use_groups", [True, False])
def test_repeated_frames_move_no_comparison_score_or_interval(use_groups):
    rng, y = np.random.default_rng(0), make_labels([60, 30])
    X = stack_predictions(*(y ^ (rng.random(90) < error_rate) for error_rate in (0.1, 0.35)))
    rows = draw_repeated_rows(90, rng)
    frames = np.column_stack([X[rows], use_groups * np.arange(len(rows))])
    strategies = [{}, {"column": 1}]
    scoring = {"balanced_accuracy": lambda model, X, y: np.mean(model.predict(X) == y)}
    for options in ({}, {"scoring": scoring}):
        expected = compare_strategies(ColumnClassifier(), X, y, strategies, **options)
        groups = rows if use_groups else None
        actual = compare_strategies(
            ColumnClassifier(), frames, y[rows], strategies, groups=groups, **options
        )
        columns = ["balanced_accuracy", "tail_accuracy", "difference_low", "difference_high"]
        np.testing.assert_allclose(actual[columns], expected[columns], atol=0.01)


def test_ensemble_parts_hold_whole_groups_with_equal_weight():
    X, y = make_gaussian_classes([40, 10])
    rows = draw_repeated_rows(50, np.random.default_rng(0))
    ensemble = BalancedEnsembleClassifier(LogisticRegression(), random_state=0)
    expected = ensemble.fit(X, y).predict_proba(X)
    ensemble.fit(X[rows], y[rows], groups=rows)
    assert len(ensemble.estimators_) == 4
    for part in ensemble.estimators_samples_:
        assert np.bincount(y[np.unique(rows[part])]).tolist() == [10, 10]
        assert np.isin(rows, rows[part]).sum() == len(part)
    np.testing.assert_allclose(ensemble.predict_proba(X), expected, atol=1e-3)
