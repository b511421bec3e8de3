import copy
import gc
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks
from skorch.callbacks import Callback
from torch import nn

from sklt import LongTailImageClassifier
from sklt.backbones import FastNet
from sklt.datasets import load_digits_lt
from sklt.losses import Focal

from .helpers.drawings import create_flat_colour_generator, make_arrows, make_labels, make_patterns
from .helpers.estimators import (
    FailOnTrainBegin,
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
)


@parametrize_with_checks(
    [LongTailImageClassifier(backbone="linear")],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": (
            "as with SGDClassifier, repeating rows changes the stochastic path"
        )
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_defaults_learn_tail_classes(device):
    digits = load_digits_lt()
    clf = LongTailImageClassifier(device=device, random_state=0).fit(digits.X, digits.y)
    assert clf.score(digits.X_test, digits.y_test) > 0.92
    assert isinstance(clf.backbone_, FastNet)
    assert clf.recipe_.loss == "balanced_softmax"
    assert len(clf.history_) == clf.recipe_.max_epochs
    assert clf.class_counts_.tolist() == np.bincount(digits.y).tolist()
    np.testing.assert_allclose(clf.prior_, 0.1)


@pytest.mark.parametrize(
    "labels",
    [
        lambda y: np.array(["zebra", "ant", "moth"])[y],
        lambda y: y > 0,
        lambda y: np.array([100, -1, 7])[y].tolist(),
        lambda y: pd.Series(pd.Categorical.from_codes(y, ["c", "b", "a", "unused"])),
        torch.as_tensor,
    ],
)
def test_predict_returns_original_labels(train, labels):
    X, y = train[0], labels(train[1])
    clf = make_linear_classifier().fit(X, y)
    assert clf.classes_.tolist() == sorted(set(np.asarray(y).tolist()))
    assert (clf.predict(X) == np.asarray(y)).mean() > 0.95


@pytest.mark.parametrize(
    "loss", ["auto", "ldam", "bce", nn.CrossEntropyLoss(), nn.MultiMarginLoss()]
)
@pytest.mark.parametrize("counts", [(40, 10), (40, 20, 10)])
def test_prediction_methods_are_consistent(loss, counts):
    X, y = make_patterns(counts)
    clf = make_linear_classifier(loss=loss).fit(X, y)
    proba, decision = clf.predict_proba(X), clf.decision_function(X)
    np.testing.assert_allclose(proba.sum(1), 1)
    np.testing.assert_allclose(np.exp(clf.predict_log_proba(X)), proba)
    assert (clf.classes_[proba.argmax(1)] == clf.predict(X)).all()
    assert ((decision > 0 if len(counts) == 2 else decision.argmax(1)) == clf.predict(X)).all()


class ViewModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.1))

    def forward(self, images):
        return self.layers(images).view(len(images), -1)


def test_a_users_module_is_copied(train, test, device):
    module = ViewModule()
    before = copy.deepcopy(module.state_dict())
    clf = make_linear_classifier(backbone=module, device=device)
    first = clf.fit(*train).predict_proba(test[0])
    np.testing.assert_allclose(clf.fit(*train).predict_proba(test[0]), first, atol=1e-4)
    assert cross_val_score(clf, *train, cv=2).min() > 0.8
    assert clf.embed(test[0]).shape == (60, 4 * 6 * 6)
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())
    assert module.training


def get_global_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.backends.cudnn.benchmark,
    )


@pytest.mark.parametrize("backbone", [FastNet(0.25), ViewModule()])
def test_seeded_fit_is_deterministic_and_preserves_global_state(train, backbone):
    def noisy(images):
        return images + 0.01 * (torch.rand_like(images) + np.random.rand() + random.random())

    def fit(seed):
        clf = make_tiny_classifier(
            backbone=backbone, sampler="sqrt", augment=["strong", noisy], max_epochs=2
        )
        return clf.set_params(random_state=seed).fit(*train)

    before = get_global_state()
    first = fit(3)
    first.predict(train[0])
    assert get_global_state() == before
    torch.rand(1), np.random.rand(), random.random()
    assert have_same_probabilities(first, fit(3), train[0])
    assert not have_same_probabilities(first, fit(4), train[0])


@pytest.mark.parametrize("counts", [(3, 2), (32, 1), (40, 24, 1)])
def test_fit_succeeds_on_degenerate_datasets(counts):
    X, y = make_patterns(counts, noise=10)
    clf = LongTailImageClassifier(FastNet(0.5), random_state=0).fit(X, y)
    assert clf.score(*make_patterns([5] * len(counts), noise=10, seed=1)) > 0.9


def test_a_row_does_not_depend_on_its_batch(train, test, device):
    clf, X = make_tiny_classifier(device=device).fit(*train), test[0]
    proba, atol = clf.predict_proba(X), 5e-3 if clf.recipe_.precision == "bfloat16" else 1e-5
    np.testing.assert_array_equal(clf.predict_proba(X), proba)
    np.testing.assert_allclose(clf.predict_proba(X[::-1])[::-1], proba, atol=atol)
    np.testing.assert_allclose(clf.predict_proba(X[7:8]), proba[7:8], atol=atol)


def corrupt_pixel(X, value):
    X = X / 255
    X[-1, 0, 0, 0] = value
    return X


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X, y: (corrupt_pixel(X, np.nan), y), "NaN"),
        (lambda X, y: (corrupt_pixel(X, np.inf), y), "infinite"),
        (lambda X, y: (X[:0], y[:0]), "0 sample"),
        (lambda X, y: (X, 0 * y), "one class"),
        (lambda X, y: (X, y[1:]), "88 rows.*87 labels"),
        (lambda X, y: (X, y + 0.5 * np.arange(len(y))), "continuous"),
        (lambda X, y: (X, np.eye(3)[y]), "multi-label"),
        (lambda X, y: (X, [*map(str, y[1:]), np.nan]), "positions 87"),
        (lambda X, y: (X, [" ", *map(str, y[1:])]), "blank"),
        (lambda X, y: (X, pd.Series([None, *y[1:]], dtype="string")), "blank"),
        (lambda X, y: (X.reshape(len(X), -1), y), "image_shape"),
    ],
)
def test_bad_data_is_refused_before_training(train, spoil, message):
    with pytest.raises(ValueError, match=message):
        make_tiny_classifier(callbacks=[FailOnTrainBegin()]).fit(*spoil(*train))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"loss": "focall"}, "Did you mean 'focal'.*'balanced_softmax'"),
        ({"sampler": "sqroot"}, "Did you mean 'sqrt'"),
        ({"backbone": "resnet-18"}, "Did you mean 'resnet18'"),
        ({"augment": ["mix_up"]}, "Did you mean 'mixup'"),
        ({"rebalance": "cRT"}, "Did you mean 'crt'"),
        ({"optimizer": "adamm"}, "Did you mean 'adam'"),
        ({"schedule": "cos"}, "'cosine'"),
        ({"precision": "half"}, "'bfloat16'"),
        ({"device": "tpu7"}, "device"),
        ({"device": "cuda:99"}, "not available"),
        ({"loss": Focal}, r"Focal\(\)"),
        ({"loss": Focal(gamma=-1.0)}, "gamma.*-1.0"),
        ({"lr": 0}, "lr must be"),
        ({"max_epochs": 2.5}, "max_epochs must be an integer"),
        ({"validation_fraction": 1}, "validation_fraction"),
        ({"image_size": "big"}, "image_size"),
        ({"backbone": FastNet(64)}, "multiplier"),
        ({"sampler": 3}, "fit_resample"),
    ],
)
def test_bad_parameters_are_refused_before_training(train, params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_tiny_classifier(callbacks=[FailOnTrainBegin()], **params).fit(*train)


@pytest.mark.parametrize(
    "params",
    [
        {"backbone": "lenet5", "optimizer": "sgd", "lr": 1e4},
        {"backbone": "smallcnn", "optimizer": "sgd", "lr": 5.0},
        {"optimizer": "sgd", "lr": 1e30},
        {"loss": lambda logits, y: logits.sum() * np.nan},
    ],
)
def test_divergence_names_lr(train, params):
    with pytest.raises(ValueError, match="diverged with lr="):
        make_tiny_classifier(**params).fit(*train)


class Interrupt(Callback):
    def on_epoch_end(self, net, **kwargs):
        raise KeyboardInterrupt


def test_ctrl_c_reaches_the_caller(train):
    clf = make_linear_classifier(callbacks=[Interrupt()], early_stopping=True)
    with pytest.raises(KeyboardInterrupt):
        clf.fit(*train)
    with pytest.raises(NotFittedError):
        clf.predict(train[0])
    with pytest.raises(KeyboardInterrupt):
        GridSearchCV(clf, {"loss": ["focal"]}, cv=2).fit(*train)


def test_weight_zero_removes_a_row(train):
    X, y = train
    kept = np.arange(len(y)) % 3 > 0
    weighted = make_tiny_classifier().fit(
        np.where(kept[:, None, None, None], X, 0), y, sample_weight=kept
    )
    assert have_same_probabilities(weighted, make_tiny_classifier().fit(X[kept], y[kept]), X)
    assert weighted.class_counts_.sum() == kept.sum()


def test_sample_weight_scales_loss_and_expected_counts(train):
    X, y = train
    weights = np.array([1.0, 3.0, 7.5])[y]
    np.testing.assert_allclose(
        make_linear_classifier(loss="cross_entropy").fit(X, y, weights).prior_, 1 / 3
    )
    np.testing.assert_allclose(make_linear_classifier().fit(X, y, weights).prior_, 1 / 3)
    twice, labels = np.concatenate([X[:20], X[:20]]), make_labels([20, 20])
    favoured = np.tile([9, 1], 20)
    favoured[20:] = 10 - favoured[20:]
    clf = make_linear_classifier(loss="cross_entropy", max_epochs=60).fit(twice, labels, favoured)
    assert clf.predict(X[:20]).tolist() == [0, 1] * 10


def test_a_scalar_loss_cannot_take_weights(train):
    with pytest.raises(ValueError, match="reduction='none'"):
        make_linear_classifier(loss=nn.CrossEntropyLoss()).fit(*train, sample_weight=np.ones(88))


def test_fit_is_atomic(train):
    X, y = train[0].reshape(88, -1), train[1]
    clf = make_linear_classifier(loss=Focal(), image_shape=(8, 8, 3)).fit(X, y)
    before = clf.predict_proba(X)
    clf.set_params(image_shape=(3, 8, 8), backbone="lenet5", loss__gamma=0.0, device="meta")
    np.testing.assert_array_equal(clf.predict_proba(X), before)
    assert clf.recipe_.loss.gamma == 2
    clf.set_params(callbacks=[Interrupt()], image_shape=(8, 8), device="cpu")
    with pytest.raises(KeyboardInterrupt):
        clf.fit(X[:, :64], y > 0)
    np.testing.assert_array_equal(clf.predict_proba(X), before)
    assert (clf.n_features_in_, len(clf.classes_)) == (192, 3)


def count_live_tensor_bytes():
    gc.collect()
    return sum(o.nbytes for o in gc.get_objects() if type(o) in (torch.Tensor, nn.Parameter))


def test_repeated_fits_leak_no_tensors():
    X, y = make_patterns((900, 300), shape=(12, 12, 3))
    clf = make_tiny_classifier(max_epochs=1, validation_fraction=0.1).fit(X, y)
    after_one = count_live_tensor_bytes()
    for _ in range(4):
        clf.fit(X, y)
    assert count_live_tensor_bytes() <= after_one
    assert len(pickle.dumps(clf)) < X.nbytes / 2


def test_a_pickle_predicts_where_its_device_is_missing(train, device, monkeypatch):
    clf = make_tiny_classifier(device=device).fit(*train)
    pickled = pickle.dumps(clf)
    monkeypatch.setattr("sklt._model._fitted.is_available", lambda device: False)
    copied = pickle.loads(pickled)
    assert {weight.device.type for weight in copied.net_.module_.parameters()} == {"cpu"}
    np.testing.assert_allclose(
        copied.predict_proba(train[0]), clf.predict_proba(train[0]), atol=0.05
    )


@pytest.mark.parametrize(
    ("there", "here", "expected"),
    [(True, False, "float32"), (True, True, "bfloat16"), (False, False, "bfloat16")],
)
def test_a_pickle_drops_bfloat16_only_if_the_hardware_lost_it(
    train, monkeypatch, there, here, expected
):
    clf = make_linear_classifier(precision="bfloat16", max_epochs=1).fit(*train)
    has_bfloat16 = "sklt._model._fitted.has_bfloat16"
    monkeypatch.setattr(has_bfloat16, lambda device: there)
    pickled = pickle.dumps(clf)
    monkeypatch.setattr(has_bfloat16, lambda device: here)
    assert pickle.loads(pickled).recipe_.precision == expected


def test_nested_parameters_work_on_names(train):
    clf = make_linear_classifier(loss="focal", sampler="sqrt", augment="mixup", rebalance="crt")
    clf.set_params(
        loss__gamma=1.0,
        sampler__q=0.2,
        augment__alpha=0.3,
        rebalance__loss__class_weight="balanced",
    )
    assert (clf.loss.gamma, clf.sampler.q, clf.augment.alpha) == (1.0, 0.2, 0.3)
    assert clone(clf).rebalance.loss.class_weight == "balanced"
    grid = {"loss": ["ldam_drw"], "loss__loss__scale": [10.0, 20.0]}
    search = GridSearchCV(
        make_linear_classifier(max_epochs=1), grid, cv=2, scoring="neg_log_loss"
    ).fit(*train)
    first, second = search.cv_results_["mean_test_score"]
    assert abs(first - second) > 0.01
    assert search.best_estimator_.loss.loss.scale == search.best_params_["loss__loss__scale"]
    with pytest.raises(ValueError, match="Set loss to a name"):
        make_linear_classifier().set_params(loss__gamma=1)


@pytest.mark.parametrize(
    "draw",
    [
        make_arrows,
        create_flat_colour_generator([[100] * 3, [115] * 3, [130] * 3, [145] * 3]),
        create_flat_colour_generator(
            [[140, 120, 120], [120, 140, 120], [120, 120, 140], [127] * 3]
        ),
    ],
    ids=["mirror", "brightness", "colour"],
)
def test_default_augmentation_never_changes_a_label(draw):
    clf = LongTailImageClassifier(random_state=0).fit(*draw([80, 30, 15, 10], seed=0))
    assert clf.score(*draw([25] * 4, seed=1)) > 0.94


def test_the_repr_stays_short(train):
    clf = make_linear_classifier(loss="focal").fit(*train)
    assert len(repr(clf)) < 150
    assert "LongTailImageClassifier" in clf._repr_html_()
    assert len(clf._repr_html_()) < 80_000
