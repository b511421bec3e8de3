import shutil

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from PIL import Image
from sklearn.model_selection import GridSearchCV

from sklt import plot
from sklt.model_selection import compare_strategies

from ..helpers.drawings import make_patterns, write_class_directories
from ..helpers.estimators import make_linear_classifier, make_tiny_classifier


@pytest.fixture(autouse=True)
def forbid_show(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: pytest.fail("a plot was shown unasked"))
    yield
    plt.close("all")


def get_texts(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.figure.findobj(Text)]


@pytest.mark.parametrize("n_classes", [2, 45])
def test_plots_escape_class_names(n_classes):
    X, codes = make_patterns(np.geomspace(2, 6, n_classes).astype(int), noise=150)
    y = np.array(
        [f"$\\bad{{{code}$ and a name that goes on and on and on {code}" for code in codes]
    )
    clf, X_test = make_linear_classifier(max_epochs=1).fit(X, y), X[::-1]
    for draw, arguments in [
        (plot.class_counts, [y]),
        (plot.class_accuracy, [y, clf.predict(X_test), clf]),
        (plot.confusion_matrix, [y, clf.predict(X_test), y]),
        (plot.confident_mistakes, [clf, X_test, y]),
    ]:
        ax = plt.subplots()[1]
        assert draw(*arguments, ax=ax) is ax
        assert any(r"\$\bad" in text for text in get_texts(ax))


def test_classes_are_in_frequency_order():
    y = np.repeat(["a", "b", "c"], [1, 5, 3])
    assert [bar.get_height() for bar in plot.class_counts(y).patches] == [5, 3, 1]
    ax = plot.confusion_matrix(y, np.where(y == "a", "b", y), y)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["b", "c", "a"]
    assert ax.images[0].get_array().tolist() == [[100, 0, 0], [0, 100, 0], [100, 0, 0]]


def test_report_plots_count_each_group_once():
    y, predicted, groups = list("aaaab"), list("bbbab"), [0, 0, 0, 1, 2]
    ax = plot.confusion_matrix(y, predicted, y, groups=groups)
    assert ax.images[0].get_array().tolist() == [[50, 50], [0, 100]]
    assert "balanced accuracy 75.0%" in get_texts(
        plot.class_accuracy(y, predicted, y, groups=groups)
    )
    y, predicted = ([[label, "c"] for label in labels] for labels in (y, predicted))
    assert "recall 83%" in get_texts(plot.tag_scores(y, predicted, y, groups=groups))


def test_training_curves_draw_history(train):
    clf = make_linear_classifier(validation_fraction=0.2).fit(*train)
    ax = plot.training_curves(clf)
    assert list(ax.lines[0].get_ydata()) == clf.history_[:, "train_loss"]
    assert "validation accuracy" in get_texts(ax)


def test_strategy_comparison_accepts_table_and_search(train):
    search = GridSearchCV(make_linear_classifier(max_epochs=1), {"lr": [1e-5, 0.03]}, cv=2).fit(
        *train
    )
    table = compare_strategies(search.estimator, *train, [{"lr": 1e-5}, {"lr": 0.03}], cv=2)
    for results in (search, search.cv_results_, table):
        labels = plot.strategy_comparison(results).get_yticklabels()
        assert [label.get_text() for label in labels] == ["lr=0.03", "lr=1e-05"]


@pytest.mark.parametrize("augment", ["auto", "strong", "cmo"])
def test_augmented_samples_draw_originals_and_variants(train, augment):
    ax = plot.augmented_samples(
        make_tiny_classifier(augment=augment), train[0], n_images=3, n_versions=4
    )
    cells = [
        np.rint(255 * cell.images[0].get_array()).astype(np.uint8).tobytes()
        for cell in ax.child_axes
    ]
    assert len(cells) == 15 and len(set(cells)) > 6
    assert set(cells[::5]) <= {image.tobytes() for image in train[0]}


def test_confident_mistakes_are_sorted_by_confidence(train):
    X, y = train
    clf = make_linear_classifier().fit(X, y)
    assert "No mistakes" in get_texts(plot.confident_mistakes(clf, X, y))
    wrong = np.where(np.arange(88) < 5, 1, y)
    ax = plot.confident_mistakes(clf, X, wrong, n_images=3)
    assert len(ax.child_axes) == 3
    assert (
        ax.child_axes[0].get_title().startswith(f"row {clf.predict_proba(X[:5])[:, 0].argmax()}: 1")
    )


@pytest.mark.parametrize(("loss", "mixes"), [("auto", True), ("ohem", False)])
def test_augmented_samples_mix_only_where_training_would(loss, mixes):
    black_and_white = np.array([0, 255], np.uint8).repeat(4 * 8 * 8 * 3).reshape(8, 8, 8, 3)
    clf = make_tiny_classifier(backbone="fastnet", loss=loss, max_epochs=30)
    ax = plot.augmented_samples(clf, black_and_white, n_images=8)
    values = np.unique([cell.images[0].get_array() for cell in ax.child_axes])
    assert (len(values) > 2) == mixes


LONG_NAMES = [
    f"Animalia Arthropoda Copepoda Calanoida {genus} adult female, seen from the side"
    for genus in ("Acartia", "Calanus", "Temora")
]


@pytest.mark.filterwarnings("error")
def test_long_names_are_not_clipped(train):
    X, y = train[0], np.array(LONG_NAMES)[train[1]]
    clf, wrong = make_linear_classifier().fit(X, y), np.roll(y, 30)
    results = {"params": [{"name": name} for name in LONG_NAMES]}
    results |= {"mean_test_score": [0.5, 0.6, 0.7], "std_test_score": [0.1] * 3}
    for ax in (
        plot.class_counts(y),
        plot.class_accuracy(y, wrong, y),
        plot.confusion_matrix(y, wrong, y),
        plot.strategy_comparison(results),
        plot.confident_mistakes(clf, X[[0, 60, 87]], y[[60, 87, 0]]),
    ):
        drawn = " ".join(" ".join(get_texts(ax)).split())
        assert all(name in drawn for name in LONG_NAMES)
        used, (width, height) = ax.figure.get_tightbbox(), ax.figure.get_size_inches()
        assert used.x0 >= 0 and used.y0 >= 0 and used.x1 <= width and used.y1 <= height
        assert ax.get_window_extent().width / ax.figure.dpi > 3


@pytest.mark.parametrize(
    "form", [list, np.array, pd.Series, pd.DataFrame, lambda paths: list(map(Image.open, paths))]
)
def test_confident_mistakes_show_file_names(tmp_path, train, form):
    paths, y = write_class_directories(tmp_path, *train), train[1].copy()
    clf = make_linear_classifier().fit(paths, y)
    paths[3], y[3] = shutil.copy(paths[3], f"{tmp_path}/$\\bad{{$.png"), 2
    (cell,) = plot.confident_mistakes(clf, form(paths[:9]), y[:9]).child_axes
    assert "\\$\\bad{\\$.png\n2\n→ 0" in "".join(get_texts(cell))
