"""A group, or a set of near-duplicates, within a class is one independent sample."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from skorch.callbacks import Callback

from sklt import ConformalClassifier, LongTailImageClassifier
from sklt.backbones import Pretrained

from ..helpers.drawings import make_patterns
from ..helpers.estimators import BatchRecorder, make_linear_classifier
from ..helpers.features import PrecomputedFeatures, make_features, make_linear_probe
from ..helpers.multilabel import make_tagger


def repeat_frames(X, seed, noise, is_repeated):
    """Return frames of the rows, with 1 to 30 of each that `is_repeated`, and each one's row."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(len(X)), np.where(is_repeated, rng.integers(1, 31, len(X)), 1))
    return X[rows] + rng.normal(0, noise, X[rows].shape), rows


def make_tags(n_rows, seed):
    rng = np.random.default_rng(seed)
    Y = (rng.random((n_rows, 4)) < [0.4, 0.2, 0.08, 0.04]).astype(int)
    directions = np.random.default_rng(99).normal(size=(4, 32))
    return Y @ directions / 2 + rng.normal(size=(n_rows, 32)), Y


@settings(max_examples=12)
@given(
    seed=st.integers(0, 1000),
    has_groups=st.booleans(),
    params=st.sampled_from(
        [{}, {"loss": "cross_entropy"}, {"sampler": "sqrt", "loss": "focal"}, {"rebalance": "ncm"}]
    ),
)
def test_head_is_invariant_to_repeated_frames(seed, has_groups, params):
    (X, y), (X_test, _) = (
        make_features((120, 30, 8), seed, 3),
        make_features((100,) * 3, seed + 1, 3),
    )
    is_repeated = (y == 2) | (np.random.default_rng(seed).random(len(y)) < 0.2)
    frames, rows = repeat_frames(X, seed, 0.05 * has_groups, is_repeated)
    single = make_linear_probe(**params).fit(X, y, groups=np.arange(len(y)) if has_groups else None)
    repeated = make_linear_probe(**params).fit(frames, y[rows], groups=rows if has_groups else None)
    np.testing.assert_allclose(repeated.prior_, single.prior_, atol=1e-6)
    assert np.abs(repeated.predict_proba(X_test) - single.predict_proba(X_test)).mean() < 0.01
    assert np.abs(repeated.score_samples(X_test) - single.score_samples(X_test)).mean() < 0.03
    assert repeated.class_counts_.tolist() == np.bincount(y[rows]).tolist()


@pytest.mark.parametrize("has_groups", [True, False])
def test_tag_thresholds_are_invariant_to_repeated_frames(has_groups):
    (X, Y), (X_test, _) = make_tags(300, 0), make_tags(300, 1)
    frames, rows = repeat_frames(X, 0, 0.02 * has_groups, Y[:, 2:].any(1))
    single = make_tagger(backbone=PrecomputedFeatures(), max_epochs="auto", cv=3).fit(X, Y)
    repeated = make_tagger(backbone=PrecomputedFeatures(), max_epochs="auto", cv=3)
    repeated.fit(frames, Y[rows], groups=rows if has_groups else None)
    np.testing.assert_allclose(repeated.thresholds_, single.thresholds_, atol=0.06)
    assert (repeated.predict(X_test) != single.predict(X_test)).mean() < 0.01


def test_noisy_frames_count_once_without_groups():
    X, y = make_patterns((30, 6), (16, 16, 3))
    frames, rows = repeat_frames(X, 0, 1.5, y == 1)
    clf = make_linear_classifier(loss="cross_entropy", max_epochs=1)
    clf.fit(frames.round().clip(0, 255).astype(np.uint8), y[rows])
    np.testing.assert_allclose(clf.prior_, [30 / 36, 6 / 36], atol=0.02)


@pytest.mark.parametrize("sampler", [None, "balanced", "emsgd", "over", "under"])
def test_training_draws_groups_equally_and_uses_every_frame(sampler):
    X, y = make_patterns((44, 2))
    groups, recorder = np.append(np.zeros(40), np.arange(1, 7)), BatchRecorder()
    make_linear_classifier(sampler=sampler, callbacks=[recorder], max_epochs=60, batch_size=8).fit(
        X, y, groups=groups
    )
    images, labels = map(np.concatenate, zip(*recorder.train_))
    row_of = {image.tobytes(): row for row, image in enumerate(X.transpose(0, 3, 1, 2).copy())}
    rows = np.array([row_of[(255 * image).round().astype(np.uint8).tobytes()] for image in images])
    np.testing.assert_array_equal(y[rows], labels)
    if sampler not in ("over", "under"):
        assert np.mean(rows[labels == 0] < 40) == pytest.approx(1 / 5, abs=0.04)
        assert len(np.unique(rows)) == len(y)
    assert labels.mean() == pytest.approx(0.5 if sampler else 2 / 7, abs=0.04)


def test_rows_with_a_missing_group_are_independent():
    X, y = make_patterns((30, 10))
    clf = make_linear_classifier(loss="cross_entropy", max_epochs=1).fit(
        X, y, groups=[None] * 30 + ["a"] * 10
    )
    np.testing.assert_allclose(clf.prior_, [30 / 31, 1 / 31])


@pytest.mark.parametrize("fault", ["blank frames", "a tag for each camera"])
def test_cameras_as_groups_keep_tuned_thresholds(fault):
    (X, Y), (X_test, Y_test), cameras = make_tags(900, 0), make_tags(3000, 1), np.arange(900) % 6
    expected = make_tagger(cv=3).fit(X, Y).predict(X_test)
    if fault == "blank frames":
        X[:6], Y[:6] = 0, 0
    else:
        Y = np.column_stack([Y, np.eye(6, dtype=int)[cameras]])
    predicted = make_tagger(cv=3).fit(X, Y, groups=cameras).predict(X_test)

    def compute_rare_f1(tags):
        return 2 * (tags[:, 3] & Y_test[:, 3]).sum() / (tags[:, 3].sum() + Y_test[:, 3].sum())

    assert compute_rare_f1(predicted) > compute_rare_f1(expected) - 0.06


def test_tag_thresholds_require_two_groups():
    X, Y = make_tags(50, 0)
    with pytest.raises(ValueError, match="at least 2 groups"):
        make_tagger().fit(X, Y, groups=np.zeros(50))
    assert (
        make_tagger(threshold=0.3).fit(X, Y, groups=np.zeros(50)).thresholds_.tolist() == [0.3] * 4
    )


class RecipeRecorder(Callback):
    recipes = []

    def on_train_begin(self, net, **_):
        self.recipes.append((net.max_epochs, net.batch_size, net.lr))


def test_fold_models_use_the_recipe_of_the_final_model():
    RecipeRecorder.recipes.clear()
    clf = make_linear_probe(callbacks=[RecipeRecorder()])
    ConformalClassifier(clf, 0.8, cv=2).fit(*make_features((150, 40)))
    assert len(RecipeRecorder.recipes) == 3 and len(set(RecipeRecorder.recipes)) == 1


@pytest.mark.parametrize("params", [{"max_epochs": 1}, {"lr": 1e-5}, {"optimizer": "sgd"}], ids=str)
def test_training_settings_never_choose_the_architecture(params):
    clf = LongTailImageClassifier(image_size=28, random_state=0, **params)
    clf.fit(*make_patterns((1, 1), (24, 24, 3)))
    assert isinstance(clf.backbone_, Pretrained)
    assert params.items() <= clf.recipe_.items()


def test_memory_can_be_set_after_fit(tmp_path):
    X, y = make_patterns(shape=(16, 16, 3))
    clf = make_linear_classifier(backbone="smallcnn", max_epochs=1).fit(X, y)
    clf.set_params(memory=tmp_path).predict(X)
    assert list(tmp_path.rglob("*.sqlite"))
