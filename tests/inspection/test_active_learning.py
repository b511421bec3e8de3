import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression

from sklt.inspection import select_for_labeling

from ..helpers.drawings import make_glyphs, make_patterns, write_class_directories
from ..helpers.estimators import make_linear_classifier
from ..helpers.features import make_features, make_linear_probe
from ..helpers.multilabel import make_tagged_images, make_tagger


@pytest.fixture(scope="module")
def probe():
    return make_linear_probe().fit(*make_features([12, 12, 2, 0], seed=1))


def test_selection_favours_the_class_with_fewest_labels(probe):
    X, y = make_features([500, 480, 20, 0])
    rows = select_for_labeling(probe, X, 20)
    assert rows.shape == (20,) and len(set(rows)) == 20
    # A random selection would hold 0.4.
    assert (y[rows] == 2).sum() >= 4
    np.testing.assert_array_equal(select_for_labeling(probe, X, 5), rows[:5])


def test_selection_includes_an_unknown_class(probe):
    X, y = make_features([300, 300, 300, 5], noise=1)
    assert y[select_for_labeling(probe, X, 2)[1]] == 3


def test_one_labelled_image_per_class_is_enough():
    X, y = make_features([200, 50, 10])
    model = make_linear_probe().fit(*make_features([1, 1, 1], seed=1))
    assert set(y[select_for_labeling(model, X, 15)]) == {0, 1, 2}


def test_near_duplicates_are_selected_once(tmp_path):
    X, y = make_glyphs([4, 4], 32)
    model = make_linear_classifier(max_epochs=1).fit(*make_glyphs([2, 2], 32, seed=1))
    rows = np.arange(24) % 8
    frames = X[rows] + np.random.default_rng(0).normal(0, 1, X[rows].shape)
    paths = write_class_directories(tmp_path, frames.round().clip(0, 255).astype(np.uint8), y[rows])
    assert sorted(rows[select_for_labeling(model, paths, 12)]) == list(range(8))


def test_large_selection_has_no_duplicates(probe):
    X = make_features([300, 200, 50, 0])[0]
    rows = select_for_labeling(probe, np.repeat(X, 3, axis=0), 450)
    assert len(rows) == len(set(rows // 3)) == 450


def test_training_images_are_selected_last(train, test):
    model = make_linear_classifier(max_epochs=1).fit(*train)
    rows = select_for_labeling(model, np.concatenate([train[0], test[0][::6]]), 12)
    assert sorted(rows[:10]) == list(range(88, 98)) and len(rows) == 12


def test_tagger_selection_favours_the_rare_tag():
    X, Y = make_tagged_images(600, (0.6, 0.25, 0.05), noise=60, seed=1)
    rows = select_for_labeling(make_tagger().fit(*make_tagged_images(60, noise=60)), X, 30)
    assert Y[rows, 2].mean() >= 2 * Y[:, 2].mean()


def test_invalid_input_raises(probe):
    X, y = make_features([5, 5])
    for n_samples in (0, 11, 2.5):
        with pytest.raises((TypeError, ValueError), match="n_samples"):
            select_for_labeling(probe, X, n_samples)
    with pytest.raises(NotFittedError):
        select_for_labeling(make_linear_classifier(), make_patterns()[0], 1)
    with pytest.raises(TypeError, match="got a LogisticRegression"):
        select_for_labeling(LogisticRegression().fit(X, y), X, 1)
