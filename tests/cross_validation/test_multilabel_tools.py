"""Tags in searches, comparisons, reports and plots."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, precision_recall_fscore_support
from sklearn.model_selection import GridSearchCV
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline

from sklt import plot
from sklt.metrics import long_tail_report
from sklt.model_selection import (
    DEFAULT_TAG_STRATEGIES,
    TagKFold,
    compare_strategies,
    cross_val_report,
)
from sklt.preprocessing import ImageFlattener

from ..helpers.multilabel import TAGS, make_tagged_images, make_tagger, to_tag_lists

X, Y = make_tagged_images()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_tag_folds_stratify_and_keep_groups_and_duplicates_together():
    images, y = make_tagged_images(200, shares=(0.7, 0.3, 0.025, 0.005))
    for _, test in TagKFold(5).split(images, sparse.csr_array(y)):
        assert y[test].sum(0)[2:].tolist() == [1, 0] and 34 <= len(test) <= 46
    images[150:] = images[:50]
    groups = np.arange(200) // 2
    for train, test in TagKFold(3).split(images, y, groups):
        assert not {*groups[train] % 75} & {*groups[test] % 75}


@pytest.mark.parametrize("seed", range(30))
def test_every_fold_has_each_rare_tag_when_tags_share_images(seed):
    rng = np.random.default_rng(seed)
    n_splits, y = rng.integers(2, 6), np.zeros((60, 6), int)
    y[:, 0] = rng.random(60) < 0.5
    # Each rare tag takes one of two rows from each fold of a valid split, so the tags overlap.
    pool = rng.permutation(60)[: 2 * n_splits].reshape(n_splits, 2)
    for tag in (1, 2, 4, 5):
        y[pool[np.arange(n_splits), rng.integers(2, size=n_splits)], tag] = 1
        y[rng.choice(pool.ravel()), tag] = 1
    y[:, 3] = rng.random(60) < 0.3
    for _, test in TagKFold(n_splits, random_state=seed).split(rng.random((60, 4)), y):
        assert y[test].any(0).all()


def test_validation_split_is_stratified_by_tag():
    assert make_tagger(validation_fraction=0.3).fit(X, Y).class_counts_[2] == 7


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("y", "cv", "scoring"),
    [
        (Y, 2, "average_precision"),
        (sparse.csr_array(Y), 2, None),
        (to_tag_lists(Y), TagKFold(2), None),
    ],
    ids=["matrix", "sparse", "lists"],
)
def test_grid_search_accepts_tagger_pipeline(y, cv, scoring):
    pipeline = make_pipeline(ImageFlattener(), make_tagger(loss="asymmetric", cv=None))
    grid = {"longtailimagetagger__loss__gamma_neg": [2, 4]}
    search = GridSearchCV(pipeline, grid, cv=cv, scoring=scoring).fit(X, y)
    assert search.cv_results_["mean_test_score"].min() > 0.95
    assert long_tail_report(y, search.predict(X), search).summary["recall"] > 0.9


def test_compare_strategies_accepts_tagger():
    y = [[*tags, "wreck"] if row == 7 else tags for row, tags in enumerate(to_tag_lists(Y))]
    table = compare_strategies(make_tagger(cv=None), X, y, cv=2)
    assert {*table.index} == {*DEFAULT_TAG_STRATEGIES} and table["average_precision"].min() > 0.9
    assert table.attrs["unscored_classes"] == ["wreck"] and table.attrs["unscored_rows"] == [7]
    assert "average precision" in plot.strategy_comparison(table).get_xlabel()


def test_compare_strategies_accepts_one_vs_rest():
    peer = make_pipeline(ImageFlattener(), OneVsRestClassifier(LogisticRegression(C=1e-3)))
    table = compare_strategies(
        make_tagger(), X, Y, {"peer": peer, "ours": {}}, cv=2, scoring="f1_macro"
    )
    np.testing.assert_allclose(table["f1_macro"], table["f1"])
    assert table.index[0] == "ours" and table["difference_high"]["peer"] < 0


def test_tag_report_matches_scikit_learn():
    scores = (Y + np.random.default_rng(0).normal(0, 0.6, Y.shape)).round(1)
    predicted = (scores > 0.5).astype(int)
    counts = dict(zip(TAGS, [5, 900, 40]))
    report = long_tail_report(to_tag_lists(Y), predicted, counts, y_proba=scores)
    table = pd.DataFrame(report.per_class).set_index("class")
    assert table.index.tolist() == ["road", "ship", "cloud"]
    expected = [
        *precision_recall_fscore_support(Y, predicted)[:3],
        average_precision_score(Y, scores, average=None),
    ]
    for name, values in zip(["precision", "recall", "f1", "average_precision"], expected):
        np.testing.assert_allclose(table[name][TAGS], values)
        assert report.summary[name] == pytest.approx(values.mean())
        assert report.summary[f"tail_{name}"] == pytest.approx(values[0])
    assert (table["low"] < table["recall"]).all() and (table["recall"] < table["high"]).all()
    assert "average precision" in str(report)


def test_tag_precision_keeps_prevalence_within_groups():
    predicted, groups = Y | (np.arange(120) % 4 == 0)[:, None], np.arange(120) // 40
    plain, grouped = (long_tail_report(Y, predicted, Y, groups=ids) for ids in (None, groups))
    np.testing.assert_allclose(grouped.per_class["precision"], plain.per_class["precision"])
    assert grouped.per_class["test_count"].tolist() == [3, 3, 3]
    assert (grouped.per_class["low"] < plain.per_class["low"]).all()


def test_tag_report_handles_untested_and_unseen_tags():
    report = long_tail_report([["a", "<new>"], ["a"]], [["a"], ["a", "b"]], [["a", "b"], ["a"]])
    np.testing.assert_array_equal(report.per_class["recall"], [1, np.nan, 0])
    assert report.summary["f1"] == 0.5 and "&lt;new&gt;" in report._repr_html_()


def test_plots_accept_tagger():
    model = make_tagger(validation_fraction=0.2).fit(X, pd.DataFrame(Y, columns=TAGS)[TAGS[::-1]])
    y, predicted = to_tag_lists(Y), model.predict(X)
    ax = plot.tag_scores(y, predicted, model, y_proba=model.predict_proba(X))
    assert [label.get_text().split()[0] for label in ax.get_xticklabels()] == TAGS
    assert len(ax.collections) == 3
    assert len(plot.class_accuracy(y, predicted, model).collections) == 2
    assert [bar.get_height() for bar in plot.class_counts(y).patches] == [72, 30, 10]
    assert plot.training_curves(model).figure.axes[1].get_ylabel() == "average precision"
    assert len(plot.augmented_samples(model, X, n_images=1).child_axes) == 8
    assert (
        "+ship"
        in plot.confident_mistakes(model, X, Y[:, ::-1] * [0, 1, 1]).child_axes[0].get_title()
    )
    with pytest.raises(ValueError, match="tag_scores"):
        plot.confusion_matrix(y, predicted, model)


def test_cross_validation_accepts_one_tag_for_each_image():
    images, y = X[:30], [["abc"[row % 3]] for row in range(30)]
    tagger = make_tagger(max_epochs=1, cv=None)
    assert cross_val_report(tagger, images, y, cv=2).per_class["test_count"].tolist() == [10] * 3
    assert "tail_f1" in compare_strategies(tagger, images, y, [{}], cv=2)
