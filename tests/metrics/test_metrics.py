import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom
from sklearn import config_context
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold, TunedThresholdClassifierCV, cross_validate
from sklearn.pipeline import make_pipeline

from sklt import metrics
from sklt.metrics import long_tail_report

from ..helpers.estimators import make_linear_classifier
from ..helpers.grouped_predictions import (
    SETTINGS,
    Setting,
    convert_to_tags,
    measure_coverage,
    simulate_predictions,
)

COUNTS = {"<b>cat</b>": 500, "dog": 100, "fox": 20, "lynx": 19}
TRUTH = np.repeat(list(COUNTS), 10)
PREDICTED = np.where(np.tile(np.arange(10), 4) < np.repeat([10, 8, 6, 2], 10), TRUTH, "<b>cat</b>")


@pytest.mark.parametrize(
    "form",
    [
        dict,
        lambda c: np.repeat(list(c), list(c.values())),
        lambda c: pd.Series(np.repeat(list(c), list(c.values()))),
        lambda c: pd.Series(np.repeat(list(c), list(c.values()))).value_counts(),
    ],
)
def test_summary_matches_expected_recalls(form):
    report = long_tail_report(TRUTH, PREDICTED, form(COUNTS))
    expected = {
        "balanced": 0.65,
        "head": 1,
        "tail": 0.2,
        "many": 1,
        "medium": 0.7,
        "few": 0.2,
        "worst": 0.2,
    }
    assert report.summary == pytest.approx(
        {f"{name}_accuracy": value for name, value in expected.items()}
    )
    assert report.summary["balanced_accuracy"] == pytest.approx(
        balanced_accuracy_score(TRUTH, PREDICTED)
    )
    assert pd.DataFrame(report.per_class)["train_count"].tolist() == [500, 100, 20, 19]


def test_accuracy_functions_match_expected_recalls():
    assert metrics.head_accuracy(TRUTH, PREDICTED, COUNTS) == 1
    assert metrics.tail_accuracy(TRUTH, PREDICTED, COUNTS) == 0.2
    assert metrics.worst_class_accuracy(TRUTH, PREDICTED) == 0.2
    assert metrics.tail_accuracy(TRUTH[:30], PREDICTED[:30], COUNTS) == 0.6
    with pytest.raises(ValueError, match="does not match the classes"):
        metrics.tail_accuracy(TRUTH, PREDICTED, [500, 100, 20, 19])


def test_empty_class_subset_is_nan():
    report = long_tail_report(TRUTH, PREDICTED, dict.fromkeys(COUNTS, 50))
    assert np.isnan(report.summary["few_accuracy"]) and "nan" not in str(report)


def test_interval_covers_true_recall():
    rng, recalls, y = (
        np.random.default_rng(0),
        np.array([0.95, 0.8, 0.4]),
        np.repeat([0, 1, 2], [60, 12, 4]),
    )
    covered = []
    for _ in range(80):
        predicted = np.where(rng.random(len(y)) < recalls[y], y, (y + 1) % 3)
        low, high = long_tail_report(y, predicted, y).intervals["balanced_accuracy"]
        covered.append(low <= recalls.mean() <= high)
    assert 0.9 <= np.mean(covered) < 1


@pytest.mark.parametrize("name", [name for name in SETTINGS if name.startswith(("1 ", "4 "))])
def test_intervals_cover_recall_with_groups(name):
    coverage = measure_coverage(SETTINGS[name], 50, np.random.default_rng(0))
    assert min(coverage.summary, coverage.by_class) >= 0.9 and coverage.width < 0.9


@pytest.mark.parametrize("group_count", range(1, 8))
def test_class_interval_has_exact_coverage_with_few_groups(group_count):
    # Class k has k correctly predicted groups, so one report holds every possible outcome.
    outcomes = np.arange(group_count + 1)
    y, groups = outcomes.repeat(3 * group_count), np.arange(len(outcomes) * group_count).repeat(3)
    predicted = np.where(groups % group_count < y, y, (y + 1) % len(outcomes))
    columns = long_tail_report(y, predicted, y, groups=groups).per_class
    recalls = np.linspace(0, 1, 201)[:, None]
    is_covered = (columns["low"] <= recalls) & (recalls <= columns["high"])
    assert (binom.pmf(outcomes, group_count, recalls) * is_covered).sum(1).min() >= 0.93


@pytest.mark.parametrize("is_multilabel", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_report_is_invariant_to_repeated_frames(seed, is_multilabel):
    rng, n_classes = np.random.default_rng(seed), 2 + seed % 3
    setting = Setting(rng.integers(1, 8, n_classes), 0.7, 0.5, groups_span_classes=seed % 2)
    y, predicted, groups = simulate_predictions(setting, rng)
    if is_multilabel:
        y, predicted = (convert_to_tags(part, n_classes) for part in (y, predicted))
    counts = dict(enumerate(rng.integers(1, 200, n_classes + is_multilabel)))
    proba = rng.dirichlet(np.ones(len(counts)), len(y))

    def compute_figures(rows, groups):
        options = {"groups": groups, "y_proba": proba[rows], "prevalence": "test"}
        report = long_tail_report(y[rows], predicted[rows], counts, **options)
        parts = [report.summary, report.per_class, getattr(report, "intervals", {})]
        return np.hstack([values for part in parts for values in part.values()])

    rows = np.arange(len(y))
    repeated = rng.permutation(rows.repeat(rng.integers(1, 9, groups.max() + 1)[groups]))
    np.testing.assert_allclose(
        compute_figures(repeated, groups[repeated].astype(str)), compute_figures(rows, groups)
    )
    np.testing.assert_allclose(compute_figures(repeated, repeated), compute_figures(rows, None))


def test_report_rejects_groups_of_another_length():
    with pytest.raises(ValueError, match="groups"):
        long_tail_report(TRUTH, PREDICTED, COUNTS, groups=[0, 1])


def test_report_matches_probability_columns_by_name():
    proba = pd.DataFrame(np.eye(4).repeat(10, 0), columns=list(COUNTS)).iloc[:, ::-1]
    assert long_tail_report(TRUTH, TRUTH, COUNTS, y_proba=proba).summary["calibration_error"] == 0


def test_precision_and_calibration_follow_prevalence():
    y, predicted = np.repeat([0, 1], 100), np.repeat([0, 1, 0, 1], [90, 10, 10, 90])
    proba = np.where(np.eye(2)[predicted], 0.9, 0.1)
    uniform = long_tail_report(y, predicted, {0: 99, 1: 1}, y_proba=proba)
    assert uniform.summary["calibration_error"] == pytest.approx(0, abs=1e-9)
    assert uniform.per_class["precision"][1] == pytest.approx(0.9)
    for prevalence in ("train", {0: 0.99, 1: 0.01}):
        rare = long_tail_report(y, predicted, {0: 99, 1: 1}, prevalence=prevalence)
        assert rare.per_class["precision"][1] == pytest.approx(0.009 / (0.009 + 0.099))
    overconfident = long_tail_report(y, predicted, y, y_proba=np.eye(2)[predicted])
    assert overconfident.summary["calibration_error"] == pytest.approx(0.1)


def test_report_escapes_names_and_truncates_repr():
    report = long_tail_report(TRUTH, PREDICTED, COUNTS)
    assert "<b>cat</b>" in str(report)
    assert "<b>" not in report._repr_html_() and "&lt;b&gt;cat" in report._repr_html_()
    y = np.arange(500)
    long = long_tail_report(y, y, y)
    assert len(repr(long).splitlines()) < 50 < 500 < len(str(long).splitlines())


def test_scorers_stay_finite_when_a_fold_lacks_a_class(train):
    scoring = {
        "tail": metrics.tail_accuracy_scorer,
        "worst": metrics.worst_class_accuracy_scorer,
        "loss": metrics.balanced_log_loss_scorer,
        "top1": metrics.balanced_top_k_scorer(1),
        "top5": metrics.balanced_top_k_scorer(5),
    }
    scores = cross_validate(
        make_linear_classifier(), *train, cv=KFold(4), scoring=scoring, error_score="raise"
    )
    assert all(np.isfinite(scores[f"test_{name}"]).all() for name in scoring)
    assert scores["test_top5"].tolist() == [1, 1, 1, 0.5]
    assert scores["test_worst"][-1] == 0


def test_balanced_scorers_weight_classes_equally(train):
    model = DummyClassifier().fit(*train)
    assert metrics.balanced_log_loss_scorer(model, *train) == pytest.approx(
        np.log(np.array([60, 20, 8]) / 88).mean()
    )
    assert metrics.balanced_top_k_scorer(2)(model, *train) == pytest.approx(2 / 3)
    assert metrics.tail_accuracy_scorer(model, *train) == 0


@pytest.mark.parametrize("form", [list, np.array, pd.Series])
def test_sequence_of_counts_is_rejected(form):
    y, counts = np.repeat(range(4), 5), [90, 30, 3, 2]
    with pytest.raises(ValueError, match="enumerate"):
        long_tail_report(y, y, form(counts))
    assert metrics.tail_accuracy(y, np.minimum(y, 2), dict(enumerate(counts))) == 0


@pytest.mark.parametrize("prior", ["train", {0: 8, 1: 1, 2: 1}, [8, 1, 1]], ids=str)
def test_report_uses_target_prior(train, test, prior):
    clf = make_linear_classifier(max_epochs=1, target_prior=prior).fit(*train)
    y, predicted, proba = test[1], np.roll(test[1], 5), clf.predict_proba(test[0])
    stated = long_tail_report(y, predicted, train[1], y_proba=proba, prevalence=prior)
    for model in (clf, make_pipeline(clf)):
        report = long_tail_report(y, predicted, model, y_proba=proba)
        np.testing.assert_allclose(report.per_class["precision"], stated.per_class["precision"])
        assert report.summary["calibration_error"] == stated.summary["calibration_error"]
        assert "uniform" not in str(report)
    uniform = long_tail_report(y, predicted, clf, prevalence="uniform")
    np.testing.assert_allclose(uniform.per_class["precision"], 0.75)


@pytest.mark.parametrize("rare", ["<crack>", "scratch"], ids=["sorts first", "sorts last"])
def test_binary_report_has_false_positive_rate_and_roc_auc(rare):
    is_rare = np.arange(50) < 10
    score = np.r_[np.linspace(0.6, 0.9, 10), np.linspace(0.1, 0.65, 40)]
    y, predicted = (np.where(flags, rare, "ok") for flags in (is_rare, score > 0.5))
    second = score if rare > "ok" else 1 - score
    for proba in (second, np.column_stack([1 - second, second])):
        report = long_tail_report(y, predicted, y, y_proba=proba)
        assert report.summary["false_alarm_rate"] == pytest.approx(11 / 40)
        assert report.summary["roc_auc"] == pytest.approx(roc_auc_score(is_rare, score))
    low, high = report.intervals["false_alarm_rate"]
    assert low < 11 / 40 < high and report.positive_class == rare
    skewed = long_tail_report(y, predicted, y, y_proba=proba, prevalence={"ok": 99, rare: 1})
    assert skewed.summary["average_precision"] < report.summary["average_precision"]
    assert "ROC AUC" in str(report) and "<crack>" not in report._repr_html_()
    only_ok = long_tail_report(y[10:], predicted[10:], y, y_proba=proba[10:])
    assert np.isnan(only_ok.summary["roc_auc"])


SCORERS = [
    metrics.tail_accuracy_scorer,
    metrics.worst_class_accuracy_scorer,
    metrics.balanced_log_loss_scorer,
    metrics.balanced_top_k_scorer(1),
]


@pytest.fixture
def overlapping_classes():
    y = np.repeat(["ok", "crack"], [160, 40])
    return np.random.default_rng(0).normal(1.5 * (y == "crack"))[:, None], y


@pytest.mark.parametrize("scorer", SCORERS, ids=repr)
def test_scorer_weights_equal_repeated_rows(overlapping_classes, scorer):
    X, y = overlapping_classes
    model, weights = LogisticRegression().fit(X, y), np.random.default_rng(1).integers(4, size=200)
    score = pickle.loads(pickle.dumps(scorer))(model, X, y, sample_weight=weights)
    assert score == pytest.approx(scorer(model, X.repeat(weights, 0), y.repeat(weights)))
    assert score != pytest.approx(scorer(model, X, y))
    assert np.isfinite(scorer(model, X, y, sample_weight=y == "ok"))


@pytest.mark.filterwarnings("error")
def test_search_routes_sample_weight_to_scorers(overlapping_classes):
    weights = np.random.default_rng(1).random(200)

    def compute_scores(model, scorers, **params):
        scoring = {str(index): scorer for index, scorer in enumerate(scorers)}
        search = GridSearchCV(model, {}, scoring=scoring, refit=False, cv=2, error_score="raise")
        results = search.fit(*overlapping_classes, **params).cv_results_
        return [results[f"mean_test_{name}"][0] for name in scoring]

    with config_context(enable_metadata_routing=True):
        model = LogisticRegression().set_fit_request(sample_weight=True)
        weighted, unweighted = (
            compute_scores(
                model,
                [copy.deepcopy(s).set_score_request(sample_weight=is_requested) for s in SCORERS],
                sample_weight=weights,
            )
            for is_requested in (True, False)
        )
    assert not np.isclose(weighted, unweighted).any()
    assert compute_scores(LogisticRegression(), SCORERS, sample_weight=weights) == weighted


@pytest.mark.parametrize("scorer", SCORERS, ids=repr)
def test_scorer_supports_threshold_tuning(overlapping_classes, scorer):
    X, y = overlapping_classes
    tuned = TunedThresholdClassifierCV(LogisticRegression(), scoring=scorer, thresholds=9, cv=2)
    recalls = [
        metrics.tail_accuracy(y, model.fit(X, y).predict(X), y)
        for model in (LogisticRegression(), tuned)
    ]
    assert recalls[1] > recalls[0] + 0.1


@pytest.mark.parametrize("max_classes", [1, 2, 10, 30])
def test_truncated_text_accounts_for_every_class(max_classes):
    y = [f"label_{index}" for index in range(40)]
    text = long_tail_report(y, y, y).to_text(max_classes)
    assert text.count("label_") == max_classes and f"({40 - max_classes} more)" in text
