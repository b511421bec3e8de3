from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score

import sklt
from sklt.datasets import load_digits_lt
from sklt.losses import LOSSES
from sklt.rebalance import REBALANCERS

from ..helpers.drawings import make_patterns
from ..helpers.estimators import make_linear_classifier, make_tiny_classifier

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize(
    "params",
    [{"loss": name} for name in LOSSES] + [{"rebalance": name} for name in REBALANCERS],
    ids=str,
)
def test_unknown_classes_score_lower_under_every_strategy(train, params):
    clf, (X, y) = (
        make_linear_classifier(max_epochs=2, **params).fit(*train),
        make_patterns([20] * 5, seed=1),
    )
    assert roc_auc_score(y < 3, clf.score_samples(X)) > 0.97


@pytest.mark.parametrize(("unknown", "least"), [([3, 6], 0.9), ([1, 2, 3, 4, 5, 7, 8, 9], 0.75)])
def test_unknown_digits_score_lower_in_a_trained_network(unknown, least, device):
    digits = load_digits_lt()
    rows, known = ~np.isin(digits.y, unknown), ~np.isin(digits.y_test, unknown)
    clf = make_tiny_classifier(device=device).fit(digits.X[rows], digits.y[rows])
    assert roc_auc_score(known, clf.score_samples(digits.X_test)) > least


def test_score_samples_is_independent_of_class_size():
    clf = make_linear_classifier().fit(*make_patterns([200] * 3 + [3] * 3))
    X, y = make_patterns([200] * 6, seed=1)
    scores = clf.score_samples(X)
    turned_away = scores < np.quantile(scores, 0.1)
    assert turned_away[y >= 3].sum() <= 2 * turned_away[y < 3].sum()


def test_a_score_depends_on_its_image_alone(train, test):
    with pytest.raises(NotFittedError):
        make_linear_classifier().score_samples(test[0])
    clf = make_linear_classifier().fit(*train)
    scores = clf.score_samples(test[0])
    clf.calibrate(*test).set_params(target_prior={0: 0, 1: 1, 2: 5})
    np.testing.assert_allclose(clf.score_samples(test[0][7:8]), scores[7:8])


def test_one_image_of_each_class_is_enough():
    X, y = make_patterns([1, 1, 1])
    scores = make_linear_classifier().fit(X[:2], y[:2]).score_samples(X)
    assert scores[:2].min() > scores[2]


@pytest.mark.parametrize("name", ["v1_lenet5", "v2_experts"])
def test_a_model_from_an_old_file_scores_by_its_head(name):
    X, y = make_patterns([20] * 6, seed=1)
    assert roc_auc_score(y < 3, sklt.load(FORMATS / f"{name}.sklt").score_samples(X)) > 0.85
