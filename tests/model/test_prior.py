import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from skorch.callbacks import EarlyStopping

from sklt.losses import BalancedSoftmax, DeferredReweighting

from ..helpers.drawings import make_labels
from ..helpers.estimators import FailOnTrainBegin, make_linear_classifier


def make_overlapping_classes(counts, seed):
    y = make_labels(counts)
    return 1.5 * np.eye(3)[y] + np.random.default_rng(seed).normal(size=(len(y), 3)), y


@pytest.fixture
def clf():
    return make_linear_classifier().fit(*make_overlapping_classes([900, 300, 100], 0))


def test_the_target_prior_needs_no_refit(clf):
    X = make_overlapping_classes([5] * 3, 1)[0]
    own = clf.predict_proba(X)
    np.testing.assert_allclose(clf.set_params(target_prior="uniform").predict_proba(X), own)
    expected = own * [9, 3, 1] / (own @ [9, 3, 1])[:, None]
    for prior in ("train", {2: 1, 1: 3, 0: 9}):
        np.testing.assert_allclose(clf.set_params(target_prior=prior).predict_proba(X), expected)
    assert not clf.set_params(target_prior={0: 1, 1: 0, 2: 1}).predict_proba(X)[:, 1].any()


def test_two_losses_agree_under_one_prior(clf):
    X = make_overlapping_classes([100] * 3, 1)[0]
    plain = make_linear_classifier(loss="cross_entropy", target_prior="uniform").fit(
        *make_overlapping_classes([900, 300, 100], 0)
    )
    np.testing.assert_allclose(plain.predict_proba(X), clf.predict_proba(X), atol=0.02)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({0: 1, 1: 1}, "no entry for 2"),
        ({0: 1, 1: 1, 2: 1, "x": 1}, "unknown classes 'x'"),
        ({0: 1, 1: -1, 2: 1}, "negative"),
        ({0: 0, 1: 0, 2: 0}, "all zero"),
        ("unifrom", "Did you mean 'uniform'"),
    ],
)
def test_a_bad_prior_is_an_error(clf, train, prior, message):
    with pytest.raises(ValueError, match=message):
        clf.set_params(target_prior=prior).predict(np.zeros((1, 3)))
    with pytest.raises(ValueError, match=message):
        make_linear_classifier(target_prior=prior, callbacks=[FailOnTrainBegin()]).fit(*train)


def test_a_plain_callable_has_no_prior(train):
    clf = make_linear_classifier(loss=torch.nn.functional.cross_entropy).fit(*train)
    assert clf.prior_ is None
    with pytest.raises(ValueError, match="callable"):
        clf.set_params(target_prior="uniform", callbacks=[FailOnTrainBegin()]).fit(*train)


def test_estimate_prior(clf):
    X = make_overlapping_classes([300, 600, 2100], 1)[0]
    prior = clf.set_params(target_prior="train").estimate_prior(X)
    assert prior == pytest.approx({0: 0.1, 1: 0.2, 2: 0.7}, abs=0.04)
    assert (clf.set_params(target_prior=prior).predict(X) == 2).mean() > 0.6


def test_calibrate_accounts_for_validation_prior():
    class TooSure(BalancedSoftmax):
        def per_sample(self, logits, y):
            return super().per_sample(logits / 3, y)

    clf = make_linear_classifier(loss=TooSure(), lr=0.1, weight_decay=0).fit(
        *make_overlapping_classes([900, 300, 100], 0)
    )
    X, y = make_overlapping_classes([500] * 3, 1)
    loss, predicted = log_loss(y, clf.predict_proba(X)), clf.predict(X)
    on_balanced = clf.calibrate(*make_overlapping_classes([1000] * 3, 2)).temperature_
    clf.calibrate(*make_overlapping_classes([4000, 400, 100], 3))
    assert clf.temperature_ == pytest.approx(on_balanced, rel=0.15)
    assert log_loss(y, clf.predict_proba(X)) < loss - 0.02
    assert (clf.predict(X) == predicted).all()
    assert clf.fit(X, y).temperature_ == 1


def test_the_prior_is_that_of_the_restored_epoch():
    # Nothing can beat the first epoch by this threshold, and that epoch is not yet reweighted.
    stop = EarlyStopping("train_loss", 99, 9, "abs", load_best=True)
    clf = make_linear_classifier(loss=DeferredReweighting("cross_entropy"), callbacks=[stop])
    clf.fit(*make_overlapping_classes([60, 30, 10], 0))
    assert clf.history_[-1, "restored_epoch"] == 1
    np.testing.assert_allclose(clf.prior_, [0.6, 0.3, 0.1])
