"""The head on pretrained features, for any mix of classes and any loss."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

from ..helpers.features import make_features, make_linear_probe

COUNTS = (150, 100, 70, 50, 35, 25, 15, 10, 7, 5)


@pytest.mark.parametrize("rare", [[9], [6], [0], [7, 8, 9]], ids=str)
def test_rare_classes_beside_a_mixed_rest_match_a_logistic_regression(rare):
    (X, y), (X_test, y_test) = make_features(COUNTS), make_features([50] * 10, seed=1)
    y, y_test = (np.where(np.isin(labels, rare), labels, -5) for labels in (y, y_test))
    peer = LogisticRegression(class_weight="balanced").fit(X, y).predict(X_test)
    score = make_linear_probe().fit(X, y).score(X_test, y_test)
    assert score > max(0.95, balanced_accuracy_score(y_test, peer) - 0.02)


def test_repeated_frames_of_rare_object_keep_accuracy():
    (X, y), (X_test, y_test) = (
        make_features((300, 4), noise=3),
        make_features((300, 300), 1, noise=3),
    )
    shots = np.repeat(np.arange(len(y)), np.where(y, 6, 1))
    X_shots = X[shots] + np.random.default_rng(2).normal(0, 0.5, X[shots].shape)
    once = make_linear_probe().fit(X, y).score(X_test, y_test)
    assert make_linear_probe().fit(X_shots, y[shots]).score(X_test, y_test) > once - 0.05


@pytest.mark.parametrize("counts", [(1, 1), (40, 1), (2, 2, 1)], ids=str)
def test_classes_too_small_to_hold_out_are_learned(counts):
    X, y = make_features(counts, noise=0)
    assert make_linear_probe().fit(X, y).score(X, y) == 1


@pytest.mark.parametrize("loss", ["balanced_softmax", "bce", "sigmoid_focal"])
def test_confidence_is_near_accuracy(loss):
    (X, y), (X_test, y_test) = make_features(COUNTS, noise=3), make_features(COUNTS, 1, noise=3)
    clf = make_linear_probe(loss=loss).fit(X, y)
    proba, weights = clf.predict_proba(X_test), (clf.prior_ / COUNTS)[y_test]
    gap = np.average(proba.max(1) - (proba.argmax(1) == y_test), weights=weights)
    assert abs(gap) < 0.1


def test_cosine_head_confidence_matches_linear_head():
    (X, y), X_test = make_features(COUNTS, noise=3), make_features([30] * 10, 1, noise=3)[0]
    cosine, plain = (
        make_linear_probe(loss=loss).fit(X, y).predict_proba(X_test).max(1).mean()
        for loss in ("ldam", "cross_entropy")
    )
    assert plain - 0.2 < cosine < plain


@pytest.mark.parametrize("informative_part", [0, 3])
def test_inner_layers_are_ignored_only_if_they_are_noise(informative_part):
    def make_parts(counts, seed):
        X, y = make_features(counts, seed, noise=3)
        parts = np.random.default_rng(seed + 2).normal(0, 3, (len(y), 8, 128))
        parts[:, informative_part] = X
        return parts.reshape(len(y), -1), y

    (X, y), (X_test, y_test) = make_parts(COUNTS, 0), make_parts([50] * 10, 1)
    clf = make_linear_probe(part_count=8).fit(X, y)
    score = clf.score(X_test, y_test)
    if informative_part:
        assert score > 0.4
    else:
        output_only = make_linear_probe().fit(X[:, :128], y)
        assert score == pytest.approx(output_only.score(X_test[:, :128], y_test), abs=0.01)
