import numpy as np
import pandas as pd
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import RepeatedStratifiedKFold, StratifiedKFold, cross_val_predict
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from sklt.metrics import long_tail_report
from sklt.model_selection import cross_val_report

from ..helpers.drawings import make_patterns, write_class_directories
from ..helpers.estimators import make_linear_classifier
from ..helpers.multilabel import TAGS, make_tagged_images, make_tagger
from ..helpers.stub_classifiers import make_gaussian_classes


def test_predictions_align_with_cross_val_predict():
    X, y = make_gaussian_classes([60, 30, 10])
    y, cv = np.array(["c", "a", "b"])[y], StratifiedKFold(3, shuffle=True, random_state=0)
    report = cross_val_report(GaussianNB(), X, y, cv=cv)
    expected = cross_val_predict(GaussianNB(), X, y, cv=cv, method="predict_proba")
    np.testing.assert_allclose(report.y_proba, expected)
    np.testing.assert_array_equal(report.y_pred, cross_val_predict(GaussianNB(), X, y, cv=cv))
    assert str(report) == str(long_tail_report(y, report.y_pred, y, y_proba=expected))


@pytest.mark.parametrize("use_groups", [True, False])
def test_repeated_frames_neither_leak_nor_narrow_the_intervals(use_groups):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(60), 8)
    X, y = rng.normal(size=(60, 5))[groups], groups % 2
    X += use_groups * rng.normal(0, 1e-3, X.shape)
    report = cross_val_report(KNeighborsClassifier(1), X, y, groups if use_groups else None)
    low, high = report.intervals["balanced_accuracy"]
    assert report.summary["balanced_accuracy"] < 0.7 and high - low > 0.2
    assert report.per_class["test_count"].tolist() == [30, 30]


def test_singleton_class_is_unscored():
    X, y = make_gaussian_classes([30, 20, 1])
    report = cross_val_report(KNeighborsClassifier(), X, y)
    assert report.unscored_rows == [50] and report.y_pred[50] is None
    assert np.isnan(report.y_proba).any(1).tolist() == [False] * 50 + [True]
    expected = balanced_accuracy_score(y[:50], report.y_pred[:50].astype(int))
    assert report.summary["balanced_accuracy"] == pytest.approx(expected)


def test_repeated_splitter_and_classifier_without_probabilities():
    X, y = make_gaussian_classes([30, 20])
    report = cross_val_report(LinearSVC(), X, y, cv=RepeatedStratifiedKFold(n_repeats=2))
    assert report.y_proba is None and report.per_class["test_count"].tolist() == [30, 20]


def test_html_page_shows_mistakes_from_files(tmp_path):
    X, y = make_patterns((20, 10))
    y[3] = 1
    estimator = make_linear_classifier(max_epochs=4, target_prior="train")
    report = cross_val_report(estimator, write_class_directories(tmp_path, X, y), y, cv=2)
    report.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "00003.png" in page and "data:image/jpeg" in page
    assert report.prevalence == "train" and estimator.memory is None


def test_frozen_estimator_is_scored_without_folds(train, test):
    model = make_linear_classifier(max_epochs=1).fit(*train)
    report = cross_val_report(FrozenEstimator(model), *test)
    np.testing.assert_allclose(report.y_proba, model.predict_proba(test[0]))
    assert report.per_class["train_count"].tolist() == [60, 20, 8]


def test_tagger_with_unknown_tags():
    X, Y = make_tagged_images()
    y = pd.DataFrame(Y.astype(float), columns=TAGS)
    y.iloc[::4, 0] = np.nan
    report = cross_val_report(make_tagger(cv=None), X, y, cv=2)
    assert report.y_pred.shape == report.y_proba.shape == Y.shape
    assert report.summary["average_precision"] > 0.9
    assert report.per_class["test_count"][0] == y["cloud"].sum()


def test_invalid_input_raises(train):
    with pytest.raises(TypeError, match="estimator must be"):
        cross_val_report(*train, None)
    with pytest.raises(ValueError, match="one value for each row"):
        cross_val_report(make_linear_classifier(), *train, groups=[1, 2])
    with pytest.raises(ValueError, match="cv"):
        cross_val_report(make_linear_classifier(), *train, cv=1)
