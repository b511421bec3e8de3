"""Every strategy with every other, from the name tables."""

import itertools

import numpy as np
import pytest
from imblearn.ensemble import BalancedBaggingClassifier
from imblearn.pipeline import make_pipeline
from imblearn.under_sampling import RandomUnderSampler
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import VotingClassifier
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    HalvingGridSearchCV,
    KFold,
    TunedThresholdClassifierCV,
    cross_val_predict,
    cross_val_score,
)

from sklt.augment import AUGMENTATIONS
from sklt.losses import LOSSES, DeferredReweighting
from sklt.rebalance import REBALANCERS, RetrainHead
from sklt.samplers import SAMPLERS

from ..helpers.drawings import make_patterns
from ..helpers.estimators import (
    FailOnTrainBegin,
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
)

BALANCING = {"weighted", "bce", "class_balanced", "balanced_softmax", "vs", "ldam_drw"}
FLAT = {"image_shape": (8, 8, 3)}


@pytest.mark.parametrize("loss", LOSSES)
def test_every_sampler_with_every_loss(train, test, loss, device):
    for sampler in SAMPLERS:
        assert (
            make_linear_classifier(sampler=sampler, loss=loss, device=device)
            .fit(*train)
            .score(*test)
            > 0.7
        ), sampler


@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_with_every_mixing_step_and_second_stage(train, test, loss, device):
    for augment in ("mixup", "cutmix", "cmo"):
        assert (
            make_linear_classifier(loss=loss, augment=augment, device=device)
            .fit(*train)
            .score(*test)
            > 0.7
        ), augment
    for rebalance in REBALANCERS:
        clf = make_linear_classifier(loss=loss, rebalance=rebalance, device=device)
        if rebalance == "tau_norm" and loss in BALANCING:
            with pytest.raises(ValueError, match="second time.*cross_entropy"):
                clf.set_params(callbacks=[FailOnTrainBegin()]).fit(*train)
        elif (rebalance, loss) == ("tau_norm", "ldam"):
            with pytest.warns(UserWarning, match="no effect"):
                clf.fit(*train)
        else:
            assert clf.fit(*train).score(*test) > 0.7, rebalance
            np.testing.assert_allclose(clf.prior_, 1 / 3)
    assert (
        make_linear_classifier(rebalance=RetrainHead(False, loss), device=device)
        .fit(*train)
        .score(*test)
        > 0.7
    )


@pytest.mark.parametrize(
    ("parameter", "names"),
    [
        ("sampler", SAMPLERS),
        ("loss", LOSSES),
        ("augment", [None, *AUGMENTATIONS]),
        ("rebalance", [None, *REBALANCERS]),
    ],
)
def test_each_strategy_learns_and_gives_its_own_model(train, test, parameter, names, device):
    base = {"loss": "cross_entropy", "max_epochs": 12, "device": device}
    models = {name: make_tiny_classifier(**{**base, parameter: name}).fit(*train) for name in names}
    for name, model in models.items():
        assert model.score(*test) > 0.5, name
    for first, second in itertools.combinations(models, 2):
        assert not have_same_probabilities(models[first], models[second], test[0], 1e-6), (
            first,
            second,
        )


@pytest.mark.parametrize("sampler", ["balanced", "emsgd", "over", "under", "smote"])
@pytest.mark.parametrize("loss", ["balanced_softmax", "weighted", "class_balanced"])
def test_balanced_sampler_disables_loss_correction(train, sampler, loss):
    corrected, plain = (
        make_linear_classifier(sampler=sampler, loss=name).fit(*train)
        for name in (loss, "cross_entropy")
    )
    assert have_same_probabilities(corrected, plain, train[0], 1e-4)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"sampler": "sqrt"},
        {"sampler": "reversed"},
        {"augment": "cmo"},
        {"sampler": "balanced", "loss": "weighted"},
    ],
)
def test_the_imbalance_is_corrected_once(params):
    """On images that tell nothing, a model can only give its prior."""
    X, y = np.zeros((400, 4, 4), dtype=np.uint8), np.repeat([0, 1], [360, 40])
    clf = make_linear_classifier(max_epochs=30, **params).fit(X, y)
    np.testing.assert_allclose(clf.predict_proba(X[:1])[0], 0.5, atol=0.06)


@pytest.mark.parametrize(
    "params", [{"sampler": "progressive"}, {"loss": DeferredReweighting("cross_entropy")}]
)
def test_a_prior_that_changes_in_training_is_the_one_learned(params):
    X, y = np.zeros((400, 4, 4), dtype=np.uint8), np.repeat([0, 1], [360, 40])
    clf = make_linear_classifier(**{"loss": "cross_entropy", "lr": 1e-3, **params}).fit(X, y)
    np.testing.assert_allclose(clf.predict_proba(X[:1])[0], clf.prior_, atol=0.03)
    np.testing.assert_allclose(clf.prior_, 0.5, atol=0.01)


def test_cmo_with_class_weights_is_not_corrected_twice():
    """Each label's term is normalised on its own, which leaves a slight bias to the head."""
    X, y = np.zeros((400, 4, 4), dtype=np.uint8), np.repeat([0, 1], [360, 40])
    clf = make_linear_classifier(max_epochs=30, loss="weighted", augment="cmo").fit(X, y)
    assert 0.5 <= clf.predict_proba(X[:1])[0, 0] < 0.65


@pytest.mark.parametrize("rebalance", REBALANCERS)
def test_second_stage_preserves_encoder_weights(train, rebalance):
    first, second = (
        make_tiny_classifier(loss="cross_entropy", rebalance=name).fit(*train)
        for name in (None, rebalance)
    )
    np.testing.assert_array_equal(first.embed(train[0]), second.embed(train[0]))
    assert make_linear_classifier(rebalance=rebalance).fit(*train).recipe_.loss == "cross_entropy"


def test_nearest_class_mean_follows_its_formula(train):
    X, y = train
    clf = make_tiny_classifier(rebalance="ncm").set_params(rebalance__scale=1.0).fit(X, y)
    features = clf.embed(X) - clf.embed(X).mean(0)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    means = np.array([features[y == label].mean(0) for label in range(3)])
    np.testing.assert_allclose(
        clf.decision_function(X), -((features[:, None] - means) ** 2).sum(2), atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_a_class_missing_from_a_fold(train):
    proba = cross_val_predict(make_linear_classifier(), *train, cv=KFold(4), method="predict_proba")
    assert np.isfinite(proba).all() and not proba[-8:, 2].any()
    assert (proba[:60].argmax(1) == 0).mean() > 0.9


@pytest.mark.parametrize(
    "wrap",
    [
        lambda clf: make_pipeline(RandomUnderSampler(random_state=0), clf),
        lambda clf: BalancedBaggingClassifier(clf, n_estimators=3, random_state=0),
        lambda clf: CalibratedClassifierCV(clf, cv=2),
        lambda clf: VotingClassifier([("a", clf), ("b", LogisticRegression())], voting="soft"),
        lambda clf: TunedThresholdClassifierCV(clf, cv=2),
        lambda clf: HalvingGridSearchCV(clf, {"loss": ["focal", "vs"]}, cv=2, random_state=0),
    ],
)
def test_scikit_learns_wrappers(wrap):
    (X, y), (X_test, y_test) = make_patterns((60, 20)), make_patterns((20, 20), seed=1)
    model = wrap(make_linear_classifier(**FLAT)).fit(X.reshape(80, -1), y)
    assert (model.predict(X_test.reshape(40, -1)) == y_test).mean() > 0.9


def test_parallel_jobs_give_the_same_scores():
    X, y = make_patterns(noise=200)
    scores = [
        cross_val_score(make_linear_classifier(), X, y, cv=2, n_jobs=n, scoring="neg_log_loss")
        for n in (1, 2)
    ]
    np.testing.assert_allclose(*scores, rtol=1e-4)
