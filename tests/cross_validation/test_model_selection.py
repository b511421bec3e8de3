import numpy as np
import pytest
import sklearn
from imblearn.ensemble import BalancedRandomForestClassifier
from imblearn.pipeline import make_pipeline
from sklearn.dummy import DummyClassifier
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, StratifiedKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from sklt import BalancedEnsembleClassifier, plot
from sklt.metrics import balanced_log_loss_scorer
from sklt.model_selection import DEFAULT_STRATEGIES, compare_strategies
from sklt.preprocessing import ImageFlattener

from ..helpers.drawings import make_labels, make_patterns, write_class_directories
from ..helpers.estimators import make_linear_classifier, make_tiny_classifier
from ..helpers.stub_classifiers import ColumnClassifier, stack_predictions


def test_default_strategies_are_ranked(train):
    estimator = make_tiny_classifier(backbone="auto", max_epochs=1)
    table = compare_strategies(estimator, *train, cv=2)
    assert set(table.index) == set(DEFAULT_STRATEGIES)
    assert table["balanced_accuracy"].is_monotonic_decreasing and table.notna().all().all()
    assert {"head_accuracy", "tail_accuracy", "spread", "fit_time"} < set(table)
    assert (estimator.backbone, estimator.memory) == ("auto", None)


def test_scores_are_pooled_over_splitter_folds():
    X, y = make_patterns(noise=250)
    folds = StratifiedKFold(4)
    scoring = {"f1": "f1_macro", "loss": balanced_log_loss_scorer}
    table = compare_strategies(
        make_linear_classifier(), X, y, [{"loss": "focal"}], cv=folds, scoring=scoring
    )
    expected = balanced_accuracy_score(
        y, cross_val_predict(make_linear_classifier(loss="focal"), X, y, cv=folds)
    )
    assert table.loc["loss=focal", "balanced_accuracy"] == pytest.approx(expected)
    assert 0 < table["f1"].item() < 1 and table["loss"].item() < 0


def test_estimators_as_strategies_get_paired_intervals(tmp_path, train):
    forest = make_pipeline(ImageFlattener(), BalancedRandomForestClassifier(5, random_state=0))
    strategies = {"ours": {}, "same": {}, "forest": forest, "dummy": DummyClassifier()}
    table = compare_strategies(
        make_linear_classifier(), write_class_directories(tmp_path, *train), train[1], strategies
    )
    assert table.index[0] == "ours" and table.index[-1] == "dummy"
    assert table.loc["same", ["difference_low", "difference", "difference_high"]].tolist() == [
        0,
        0,
        0,
    ]
    assert table.loc["dummy", "difference_high"] < -0.5
    assert (
        table.loc["forest", "difference_low"]
        < table.loc["forest", "difference"]
        < table.loc["forest", "difference_high"]
    )


@pytest.mark.filterwarnings("error")
def test_class_smaller_than_fold_count_is_scored():
    table = compare_strategies(
        make_linear_classifier(), *make_patterns((30, 2, 1), noise=10), [{}], cv=5
    )
    assert table.loc["default", "balanced_accuracy"] == 1
    assert table.attrs["unscored_classes"] == [2]


@pytest.mark.parametrize("use_groups", [True, False])
def test_groups_and_duplicates_do_not_leak_across_folds(use_groups):
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(60), 4)
    X, y = rng.normal(size=(60, 5))[groups], (groups % 3 == 0)
    X += use_groups * rng.normal(0, 1e-3, X.shape)
    table = compare_strategies(
        None, X, y, [KNeighborsClassifier(1)], groups=groups if use_groups else None
    )
    assert table["balanced_accuracy"].item() < 0.7


def test_groups_reach_a_classifier_at_the_end_of_a_pipeline(train):
    pipeline = make_pipeline(ImageFlattener(), make_linear_classifier(early_stopping=True))
    # With two groups a class, a training fold has none to spare for validation.
    with pytest.raises(ValueError, match="No validation set"):
        compare_strategies(None, *train, [pipeline], cv=2, groups=np.arange(88) % 2)


def test_first_scorer_ranks_and_recommends():
    y = make_labels([180, 20])
    X = stack_predictions(y | (np.arange(200) < 50), 0 * y)
    strategies = {"alarms": {}, "silent": {"column": 1}}
    table = compare_strategies(ColumnClassifier(), X, y, strategies)
    assert table.index[0] == table.attrs["recommended"] == "alarms"

    table = compare_strategies(ColumnClassifier(), X, y, strategies, scoring=["accuracy", "recall"])
    assert table.index[0] == table.attrs["recommended"] == "silent"
    low, difference, high = table.loc["alarms", ["difference_low", "difference", "difference_high"]]
    assert difference == pytest.approx(0.75 - 0.9)
    assert (high - low) / 2 == pytest.approx(1.96 * np.sqrt(50 * 130 / 180) / 200, rel=0.2)
    ax = plot.strategy_comparison(table)
    assert ax.get_xlabel().startswith("accuracy")
    assert ax.get_yticklabels()[0].get_text().startswith("silent")


@pytest.mark.parametrize(
    "counts, missed, recommended",
    [([60, 40], 2, "default"), ([60, 40], 15, "other"), ([98, 2], 2, "default")],
)
def test_default_is_recommended_unless_significantly_worse(counts, missed, recommended):
    y = make_labels(counts)
    X = stack_predictions(y * (np.arange(100) < 100 - missed), y)
    table = compare_strategies(ColumnClassifier(), X, y, {"other": {"column": 1}, "default": {}})
    assert table.index[0] == "other" and table.attrs["recommended"] == recommended


def test_each_unnamed_scorer_gets_a_column():
    y, scoring = make_labels([9, 9]), [make_scorer(f1_score), make_scorer(accuracy_score)]
    table = compare_strategies(
        ColumnClassifier(), stack_predictions(0 * y + 1), y, [{}], scoring=scoring
    )
    assert table.iloc[0, -2:].tolist() == pytest.approx([2 / 3, 1 / 2])


def test_folds_are_stratified_by_class_in_whole_groups():
    y = make_labels([240, 60, 9, 4])
    groups = np.where(y == 3, -1, np.arange(313) // 3)
    ColumnClassifier.predicted_rows.clear()
    table = compare_strategies(ColumnClassifier(), stack_predictions(y), y, [{}], groups=groups)
    assert table.attrs["unscored_classes"] == [3]
    assert sorted(np.concatenate(ColumnClassifier.predicted_rows)) == list(range(309))
    for rows in ColumnClassifier.predicted_rows:
        assert np.abs(np.bincount(y[rows]) - [80, 20, 3]).max() <= 2
        assert set(np.bincount(groups[rows])) == {0, 3}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda clf: clf,
        lambda clf: make_pipeline(ImageFlattener(), clf),
        lambda clf: BalancedEnsembleClassifier(make_pipeline(ImageFlattener(), clf)),
    ],
    ids=["classifier", "pipeline", "ensemble"],
)
def test_routed_groups_reach_fit_inside_a_search(train, wrap):
    model, groups = wrap(make_linear_classifier(early_stopping=True)), np.arange(88) % 2
    search = GridSearchCV(model, {}, cv=GroupKFold(2), error_score="raise")
    with sklearn.config_context(enable_metadata_routing=True):
        # With one group to train on, there is none to spare for validation.
        with pytest.raises(ValueError, match="No validation set"):
            search.fit(*train, groups=groups)
        with pytest.raises(ValueError, match="No validation set"):
            compare_strategies(None, *train, [search], cv=2, groups=np.arange(88) % 4)


def test_groups_reach_the_splitter_of_a_search_that_is_compared(train):
    search = GridSearchCV(make_linear_classifier(max_epochs=3), {}, cv=GroupKFold(2))
    table = compare_strategies(None, *train, [search], cv=2, groups=np.arange(88) % 4)
    assert table["balanced_accuracy"].item() > 0.8
