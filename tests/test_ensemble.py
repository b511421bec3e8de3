import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

from sklt import BalancedEnsembleClassifier

from .helpers.drawings import make_labels, make_patterns, write_class_directories
from .helpers.estimators import have_same_probabilities, make_linear_classifier


@parametrize_with_checks(
    [BalancedEnsembleClassifier(LogisticRegression())],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": "repeats change the parts"
        for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_largest_class_is_partitioned():
    y = make_labels([1000, 250, 10])
    X = np.random.default_rng(0).normal(y)[:, None]
    ensemble = BalancedEnsembleClassifier(LogisticRegression(), random_state=0).fit(X, y)
    parts = ensemble.estimators_samples_
    assert [np.bincount(y[part]).tolist() for part in parts] == [[100, 100, 10]] * 10
    uses = np.bincount(np.concatenate(parts))
    assert [set(uses[y == label]) for label in range(3)] == [{1}, {4}, {10}]
    with pytest.raises(ValueError, match="n_estimators.*1000"):
        ensemble.set_params(n_estimators=1001).fit(X, y)


@pytest.mark.parametrize("voting", ["soft", "hard", "weighted"])
def test_predict_proba_is_weighted_mean_of_members(tmp_path, train, test, voting):
    X, names = write_class_directories(tmp_path, *train), np.array(["c", "a", "b"])
    ensemble = BalancedEnsembleClassifier(
        make_linear_classifier(), 3, voting, weights=[1, 2, 5]
    ).fit(X, names[train[1]])
    votes = [
        m.predict(test[0])[:, None] == m.classes_ if voting == "hard" else m.predict_proba(test[0])
        for m in ensemble.estimators_
    ]
    np.testing.assert_allclose(
        ensemble.predict_proba(test[0]), np.average(votes, 0, ensemble.weights_)
    )
    np.testing.assert_allclose(ensemble.weights_, [1 / 8, 2 / 8, 5 / 8], atol=0.03)
    assert ensemble.score(test[0], names[test[1]]) > 0.9


def test_weighted_voting_holds_out_whole_groups():
    X, y = make_patterns(noise=300)
    groups = np.arange(88) % 11
    ensemble = BalancedEnsembleClassifier(make_linear_classifier(), 4, "weighted").fit(
        X, y, groups=groups
    )
    trained = np.isin(np.arange(88), np.concatenate(ensemble.estimators_samples_))
    assert not trained.all() and not set(groups[trained]) & set(groups[~trained])
    sample_ids = 3 * groups + y
    held = X[~trained], y[~trained], 1 / np.bincount(sample_ids)[sample_ids[~trained]]
    scores = np.array([member.score(*held) for member in ensemble.estimators_])
    np.testing.assert_allclose(ensemble.weights_, scores / scores.sum())


def test_class_missing_from_members_gets_zero_probability(train):
    class DropsFirstClass(LogisticRegression):
        def fit(self, X, y):
            return super().fit(X[y > 0], y[y > 0])

    X, y = train[0].reshape(88, -1) / 255, train[1]
    proba = BalancedEnsembleClassifier(DropsFirstClass(), 2).fit(X, y).predict_proba(X)
    assert not proba[:, 0].any() and (proba.argmax(1) == y)[y > 0].all()


def test_members_without_predict_proba_require_hard_voting(train):
    X, y = train[0].reshape(88, -1) / 255, train[1]
    assert BalancedEnsembleClassifier(LinearSVC(), voting="hard").fit(X, y).score(X, y) > 0.9
    with pytest.raises(ValueError, match="voting='hard'"):
        BalancedEnsembleClassifier(LinearSVC()).fit(X, y)


def test_result_is_independent_of_n_jobs(train):
    first, second = (
        BalancedEnsembleClassifier(make_linear_classifier(), 2, n_jobs=n, random_state=1).fit(
            *train
        )
        for n in (1, 2)
    )
    assert have_same_probabilities(first, second, train[0], 1e-5)
