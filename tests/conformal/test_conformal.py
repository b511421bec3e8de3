import pickle
import tempfile
from functools import partial

import numpy as np
import onnxruntime
import pytest
import sklearn
from joblib import parallel_config
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, GroupKFold, RepeatedStratifiedKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import sklt
from sklt.conformal import ConformalClassifier
from sklt.inspection import audit
from sklt.preprocessing import ImageFlattener

from ..helpers.drawings import make_labels, make_patterns
from ..helpers.estimators import FailOnTrainBegin, make_linear_classifier
from ..helpers.stub_classifiers import (
    GroupLeakDetector,
    make_binary_probabilities,
    make_frozen_identity,
    make_gaussian_classes,
)

NAMES = np.array(["free", "crack", "$x^$ <b>"])


@pytest.fixture(scope="module")
def conformal():
    X, y = make_patterns((60, 24, 8), noise=150)
    model = ConformalClassifier(
        make_linear_classifier(max_epochs=4), {"crack": 0.9}, novelty=0.05, cv=3
    )
    return model.fit(X, NAMES[y])


@pytest.mark.parametrize(
    ("count", "recall", "confidence", "rank"),
    [(9, 0.9, None, 1), (19, 0.95, None, 1), (39, 0.9, None, 4), (59, 0.95, 0.95, 1)],
)
def test_threshold_is_an_inclusive_order_statistic(count, recall, confidence, rank):
    scores = np.arange(1, count + 1) / 100
    conformal = ConformalClassifier(make_frozen_identity(), {1: recall}, confidence=confidence)
    conformal.fit(make_binary_probabilities(np.append(scores, [0, 0.995])), [1] * count + [0, 0])
    assert conformal.thresholds_.tolist() == [np.inf, scores[rank - 1]]
    assert (
        conformal.recall_[1] == (count - rank + 1) / count and conformal.false_alarm_rate_[1] == 0.5
    )
    assert conformal.predict(
        make_binary_probabilities(scores[rank - 1] - np.array([0, 1e-9]))
    ).tolist() == [1, 0]


@pytest.mark.parametrize("confidence", [None, 0.9])
def test_coverage_guarantee_holds_over_calibration_sets(confidence):
    rng, y, recalls = np.random.default_rng(0), make_labels([5, 50]), []
    for _ in range(200):
        conformal = ConformalClassifier(make_frozen_identity(), {1: 0.9}, confidence=confidence)
        recalls.append(
            1 - conformal.fit(make_binary_probabilities(rng.random(55)), y).thresholds_[1]
        )
    if confidence is None:
        assert 0.893 < np.mean(recalls) < 0.915
    else:
        assert 0.9 <= np.mean(np.array(recalls) >= 0.9) < 0.995


def test_rows_of_one_group_count_as_one_sample():
    rng, y, recalls = np.random.default_rng(0), make_labels([2, 54]), []
    groups = np.append([9, 10], np.repeat(range(9), 6))
    for seed in range(100):
        scores = norm.cdf(rng.normal(size=11)[groups] + rng.normal(0, 0.01, 56))
        conformal = ConformalClassifier(make_frozen_identity(), {1: 0.9}, random_state=seed)
        recalls.append(
            1 - conformal.fit(make_binary_probabilities(scores), y, groups=groups).thresholds_[1]
        )
    assert 0.87 < np.mean(recalls) < 0.93


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_sets_cover_rare_classes_under_either_prior(class_weight):
    X, y = make_gaussian_classes([900, 600, 300, 40, 30, 30, 20, 20])
    X_test, y_test = make_gaussian_classes([300] * 8, seed=1)
    model = ConformalClassifier(LogisticRegression(class_weight=class_weight), random_state=0)
    sets = model.fit(X, y).predict_set(X_test)
    covered = sets[np.arange(len(y_test)), y_test]
    assert 0.86 < covered.mean() < 0.95 and covered[y_test > 2].mean() > 0.82
    assert sets.sum(1).mean() < 2.5 and model.recall_.mean() >= 0.9
    assert (sets == (model.predict_proba(X_test) >= model.thresholds_)).all()


def test_predict_prefers_most_probable_class_above_threshold():
    own = np.full(9, 0.2) + np.arange(9) / 100
    X = np.concatenate(
        [np.column_stack([1 - own, own, 0 * own])[:, c] for c in ([0, 1, 2], [0, 2, 1])]
    )
    conformal = ConformalClassifier(make_frozen_identity(3), {1: 0.9, 2: 0.9}).fit(
        X, [1] * 9 + [2] * 9
    )
    new = [[0.8, 0.1, 0.1], [0.7, 0.25, 0.05], [0.1, 0.4, 0.5], [0.1, 0.8, 0.1]]
    assert conformal.predict(new).tolist() == [0, 1, 2, 1]
    assert conformal.predict_set(new).tolist() == [[1, 0, 0], [1, 1, 0], [0, 1, 1], [0, 1, 0]]
    assert conformal.unscored_classes_.tolist() == [0]


def test_novelty_gives_empty_sets_for_unknown_classes():
    X, y = make_patterns((90, 40, 20))
    model = ConformalClassifier(make_linear_classifier(max_epochs=4), 0.8, novelty=0.05, cv=3).fit(
        X, y
    )
    known = make_patterns((100,) * 3, seed=1)[0]
    unknown_images = make_patterns((0, 0, 0, 50), seed=1)[0]
    empty = ~model.predict_set(known).any(1)
    assert empty.mean() < 0.1 and not model.predict_set(unknown_images).any()
    assert (empty == (model.score_samples(known) < model.novelty_threshold_)).all()


@pytest.mark.parametrize(
    ("params", "groups", "message"),
    [
        (
            {"recall": {2: 0.95}},
            None,
            "requires 19 distinct images.* but 8 .* Add more, or .* at most 0.888",
        ),
        ({"recall": {1: 0.95}, "confidence": 0.95}, None, "requires 59 distinct images"),
        ({"recall": {1: 0.9}}, np.arange(88) // 4, "requires 9 groups of that class, but 5"),
        ({"recall": 0.99}, None, "requires 99 distinct images, but 88"),
        ({"novelty": 0.01}, None, "novelty=0.01 requires 99"),
        ({"confidence": 0.9}, None, "confidence=0.9 requires recall to name"),
        ({"recall": {"crack": 0.9}}, None, "not in the training data: 'crack'"),
        ({"recall": {}}, None, "at least one class"),
        ({"recall": 90}, None, "below 1, got 90"),
        ({"recall": {1: 1.0}}, None, r"recall\[1\] must be"),
        ({}, [1, 2], "one value for each row"),
    ],
)
def test_invalid_targets_raise_before_training(train, params, groups, message):
    with pytest.raises(ValueError, match=message):
        ConformalClassifier(make_linear_classifier(callbacks=[FailOnTrainBegin()]), **params).fit(
            *train, groups=groups
        )


def test_duplicates_count_as_one_sample(train):
    X, y = (np.concatenate([part, part[-8:]]) for part in train)
    with pytest.raises(ValueError, match="but 8 can be held out"):
        ConformalClassifier(make_linear_classifier(), {2: 0.9}).fit(X, y)


def test_missing_predict_proba_or_fit_raises(train):
    with pytest.raises(TypeError, match="predict_proba"):
        ConformalClassifier(LinearSVC()).fit(*make_gaussian_classes([20, 20]))
    with pytest.raises(NotFittedError):
        ConformalClassifier(make_linear_classifier()).predict_set(train[0])


def test_singleton_class_is_unscored_and_has_a_threshold():
    X, y = make_patterns((30, 10, 1))
    model = ConformalClassifier(make_linear_classifier(), cv=2).fit(X, y)
    assert model.unscored_classes_.tolist() == [2] and np.isnan(model.recall_[2])
    assert model.thresholds_[2] < model.thresholds_[1] < model.thresholds_[0] < 1


def test_class_with_zero_prior_is_never_selected(train):
    clf = make_linear_classifier(max_epochs=2, target_prior={0: 3, 1: 1, 2: 0})
    model = ConformalClassifier(clf, cv=2).fit(*train)
    assert not model.predict_set(train[0])[:, 2].any() and 2 not in model.predict(train[0])


@pytest.mark.parametrize("routing", [False, True])
def test_groups_split_folds_and_are_passed_to_fit(routing):
    X, y = make_gaussian_classes([40, 40])
    X[:, 0] = groups = np.arange(80) % 20
    with sklearn.config_context(enable_metadata_routing=routing):
        for cv in (4, GroupKFold(3)):
            pipeline = make_pipeline("passthrough", ConformalClassifier(GroupLeakDetector(), cv=cv))
            name = "groups" if routing else "conformalclassifier__groups"
            assert pipeline.fit(X, y, **{name: groups})[-1].recall_.tolist() == [1, 1]


def test_works_with_grid_search_splitters_and_n_jobs():
    X, y = make_gaussian_classes([60, 30])
    model = ConformalClassifier(make_pipeline(StandardScaler(), GaussianNB()), {1: 0.8})
    search = GridSearchCV(model, {"recall": [{1: 0.6}, {1: 0.9}]}, scoring="recall", cv=2)
    assert search.fit(X, y).best_params_ == {"recall": {1: 0.9}}
    with pytest.raises(ValueError, match="but 30 can"):
        clone(model).set_params(recall={1: 0.98}, cv=RepeatedStratifiedKFold(n_repeats=2)).fit(X, y)
    with parallel_config(backend="threading"):
        alone, shared = (
            clone(model).set_params(n_jobs=n, random_state=0).fit(X, y) for n in (1, 2)
        )
    assert alone.thresholds_[1] == shared.thresholds_[1] and alone.n_features_in_ == 6


def test_estimator_equals_direct_fit_and_cache_is_removed(train, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pipeline = make_pipeline(ImageFlattener(), make_linear_classifier(max_epochs=2))
    model = ConformalClassifier(pipeline, cv=2).fit(*train)
    assert b"sklt-" not in pickle.dumps(model)
    expected = clone(pipeline).fit(*train).predict_proba(train[0])
    np.testing.assert_array_equal(model.predict_proba(train[0]), expected)
    assert not list(tmp_path.glob("sklt-*"))


def test_frozen_estimator_is_copied_and_not_modified(train, test, tmp_path):
    clf = make_linear_classifier(max_epochs=2).fit(*train)
    before = clf.get_params()
    model = ConformalClassifier(FrozenEstimator(clf)).fit(*test)
    sets = model.predict_set(test[0])
    assert clf.get_params() == before
    clf.set_params(target_prior={0: 1, 1: 0, 2: 0})
    model.save(tmp_path / "model.sklt")
    for each in (model, sklt.load(tmp_path / "model.sklt")):
        assert (each.predict_set(test[0]) == sets).all()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda clf: clf,
        lambda clf: make_pipeline(ImageFlattener(), clf),
        lambda clf: sklt.BalancedEnsembleClassifier(clf, 2),
    ],
    ids=["classifier", "pipeline", "ensemble"],
)
def test_frozen_estimator_rejects_its_training_images(train, test, wrap):
    frozen = FrozenEstimator(wrap(make_linear_classifier(max_epochs=1)).fit(*train))
    # Only the rarest class is reused.
    X, y = (np.concatenate([new[:40], old[-8:]]) for new, old in zip(test, train))
    for fit in (ConformalClassifier(frozen).fit, partial(audit, frozen)):
        with pytest.raises(ValueError, match="trained on images in X, at indices 40, 41"):
            fit(X, y)


def test_loaded_model_recognises_a_shuffled_subset_of_training_images(train, tmp_path, monkeypatch):
    monkeypatch.setattr("sklt._utils.sketch._MAX_SKETCH_SIZE", 16)
    make_linear_classifier(max_epochs=1).fit(*train).save(tmp_path / "model.sklt")
    frozen = FrozenEstimator(sklt.load(tmp_path / "model.sklt"))
    rows = np.random.default_rng(0).permutation(88)[:40]
    with pytest.raises(ValueError, match="trained on images in X"):
        ConformalClassifier(frozen).fit(train[0][rows], train[1][rows])


def test_frozen_estimator_skips_a_single_training_image(train, test):
    frozen = FrozenEstimator(make_linear_classifier(max_epochs=1).fit(*train))
    X, y = (np.concatenate([new, old[:1]]) for new, old in zip(test, train))
    expected = ConformalClassifier(frozen).fit(*test).thresholds_
    np.testing.assert_allclose(ConformalClassifier(frozen).fit(X, y).thresholds_, expected)
    assert audit(frozen, X, y).attrs["unscored_rows"] == [60]


def test_results_are_independent_of_working_memory(monkeypatch):
    (X, y), chunk_sizes, predict_proba = (
        make_gaussian_classes([60, 30, 20]),
        [],
        GaussianNB.predict_proba,
    )

    def compute_results():
        model = ConformalClassifier(GaussianNB(), novelty=0.1, random_state=0).fit(X, y)
        rates = model.recall_, model.false_alarm_rate_, model.false_alarm_curves_
        return *rates, model.predict_set(X), model.predict(X), audit(GaussianNB(), X, y)

    def record_chunk_size(self, X):
        chunk_sizes.append(len(X))
        return predict_proba(self, X)

    expected = compute_results()
    monkeypatch.setattr(GaussianNB, "predict_proba", record_chunk_size)
    with sklearn.config_context(working_memory=0.003):
        for actual, reference in zip(compute_results(), expected):
            np.testing.assert_allclose(actual, reference)
    assert max(chunk_sizes) < 10


@pytest.mark.parametrize(
    "estimator", [sklt.LongTailImageTagger("linear"), make_linear_classifier()]
)
def test_multilabel_error_does_not_advise_a_tagger(train, estimator):
    y = [["fog", "road"], ["road"]] * 44
    with pytest.raises(ValueError, match="multi-label targets are not supported") as error:
        ConformalClassifier(estimator).fit(train[0], y)
    assert "Tagger" not in str(error.value)


def test_refitting_a_frozen_pipeline_does_not_change_sets():
    X, y = make_gaussian_classes([60, 30])
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)
    model = ConformalClassifier(FrozenEstimator(pipeline)).fit(
        *make_gaussian_classes([60, 30], seed=1)
    )
    sets = model.predict_set(X)
    pipeline.fit(X, 1 - y)
    assert (model.predict_set(X) == sets).all()


def test_progress_bar_follows_estimator_verbose(train, capsys):
    ConformalClassifier(make_linear_classifier(max_epochs=1, verbose=True), cv=2).fit(*train)
    assert "Cross-fitting: 100%" in capsys.readouterr().err


def test_save_and_load_preserve_predictions(conformal, test, tmp_path):
    conformal.save(tmp_path / "alarm.sklt")
    loaded = sklt.load(tmp_path / "alarm.sklt")
    assert isinstance(loaded, ConformalClassifier) and loaded.recall == conformal.recall
    for method in ("predict", "predict_set", "predict_proba", "score_samples"):
        np.testing.assert_array_equal(*(getattr(m, method)(test[0]) for m in (conformal, loaded)))
    np.testing.assert_array_equal(loaded.false_alarm_curves_, conformal.false_alarm_curves_)


def test_predict_frame_matches_predict_and_predict_set(conformal, test):
    frame, sets = conformal.predict_frame(test[0]), conformal.predict_set(test[0])
    assert frame["label"].tolist() == conformal.predict(test[0]).tolist()
    assert frame["prediction_set"].tolist() == [conformal.classes_[row].tolist() for row in sets]


def test_export_matches_predict_set(conformal, tmp_path):
    X = np.concatenate(
        [make_patterns((30,) * 4, seed=1, noise=150)[0], np.zeros((1, 8, 8, 3), "u1")]
    )
    conformal.export(tmp_path / "alarm.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "alarm.onnx")
    probabilities, selected = session.run(["probabilities", "selected"], {"pixels": X})
    np.testing.assert_allclose(probabilities, conformal.predict_proba(X), atol=1e-4)
    assert (selected == conformal.predict_set(X)).all() and {*selected.sum(1)} >= {0, 1}


def test_save_and_export_reject_third_party_estimator(tmp_path):
    model = ConformalClassifier(GaussianNB()).fit(*make_gaussian_classes([20, 20]))
    with pytest.raises(ValueError, match="pickle"):
        model.save(tmp_path / "model.sklt")
    with pytest.raises(TypeError, match="pickle"):
        model.export(tmp_path / "model.onnx")
