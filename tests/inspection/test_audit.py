import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import ShuffleSplit, cross_val_predict

from sklt import ConformalClassifier, plot
from sklt.inspection import audit, near_duplicates

from ..helpers.drawings import make_glyphs, make_patterns, write_class_directories
from ..helpers.estimators import make_linear_classifier
from ..helpers.multilabel import TAGS, make_tagged_images, make_tagger
from ..helpers.stub_classifiers import GroupLeakDetector, IdentityClassifier, make_gaussian_classes

NAMES = np.array(["_free", "$x^$ <b>", "crack", "lone"])
MISLABELLED = [0, 1, 65]


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    X, y = make_patterns((60, 20, 8, 1))
    X[10], y[MISLABELLED] = X[11], [1, 2, 0]
    paths = write_class_directories(tmp_path_factory.mktemp("photos"), X, y)
    labels = pd.Series(NAMES[y], index=np.arange(len(y))[::-1])
    return paths, labels, audit(make_linear_classifier(max_epochs=6), paths, labels, cv=3)


def test_label_errors_rank_first_with_true_class_suggested(audited):
    _, labels, report = audited
    assert list(report) == ["label", "suggested", "suspicion", "familiarity", "duplicate_group"]
    assert report["label"].tolist() == labels.tolist() and report.index.equals(labels.index)
    assert sorted(report.nlargest(3, "suspicion").index) == sorted(labels.index[MISLABELLED])
    assert report["suggested"].iloc[MISLABELLED].tolist() == NAMES[[0, 0, 1]].tolist()


def test_report_marks_duplicates_and_singleton_class(audited):
    paths, _, report = audited
    assert np.flatnonzero(report["duplicate_group"] >= 0).tolist() == [10, 11]
    assert (report["duplicate_group"].iloc[[10, 11]] == near_duplicates(paths)[10]).all()
    assert report.attrs["unscored_rows"] == [88] and not report.isna().any().any()


def test_unknown_class_has_lowest_in_distribution_score():
    X, y = make_patterns((40, 20, 1))
    assert audit(make_linear_classifier(max_epochs=4), X, y % 2, cv=2)["familiarity"].idxmin() == 60


def test_label_error_score_is_not_biased_to_rare_classes():
    X, y = make_gaussian_classes([2000, 1000, 20, 20])
    report = audit(LogisticRegression(), X, y)
    own = cross_val_predict(LogisticRegression(), X, y, method="predict_proba")[range(len(y)), y]
    by_probability = (y[np.argsort(own)[:30]] > 1).sum()
    assert (report.nlargest(30, "suspicion")["label"] > 1).sum() <= by_probability / 2


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_label_errors_are_found_when_they_outnumber_a_rare_class(class_weight):
    y = np.repeat([0, 1, 2], [600, 300, 10])
    X = 5 * np.eye(3, 6)[y] + np.random.default_rng(0).normal(size=(len(y), 6))
    y[:30] = 2
    report = audit(LogisticRegression(class_weight=class_weight), X, y)
    assert (report.nlargest(30, "suspicion").index < 30).sum() >= 27


def test_audit_handles_zero_probabilities_and_overlapping_folds():
    X, y = make_gaussian_classes([40, 20])
    X[0], y[0] = X[1:40].mean(0), 1
    forest = RandomForestClassifier(10, random_state=0)
    report = audit(forest, X, y, cv=ShuffleSplit(4, test_size=0.5, random_state=0))
    assert len(report) == 60 and np.isfinite(report["suspicion"]).all()
    assert report["suspicion"].idxmax() == 0 and report.attrs["unscored_rows"]


def test_groups_do_not_leak_across_folds():
    X, y = make_gaussian_classes([40, 40])
    X[:, 0] = groups = np.arange(80) % 20
    assert len(audit(GroupLeakDetector(), X, y, groups)) == 80


def test_frozen_estimator_audits_held_out_images(train, test):
    X, y = test[0][:40], test[1][:40]
    y[3] = 1
    report = audit(FrozenEstimator(make_linear_classifier().fit(*train)), X, y)
    assert report["suspicion"].idxmax() == 3


def test_tagger_audit_finds_wrong_and_missing_tags_and_skips_unknown_ones():
    X, Y = make_tagged_images(160)
    y = pd.DataFrame(Y.astype(float), columns=TAGS)
    missing, unknown = np.flatnonzero(Y[:, 1])[:2]
    wrong, unlabelled = np.flatnonzero(Y.sum(1) == 0)[:2]
    y.loc[missing, "road"], y.loc[wrong, "cloud"] = 0, 1
    y.loc[unknown, "road"] = y.loc[unlabelled] = np.nan
    report = audit(make_tagger(), X, y, cv=2)
    assert report.nlargest(2, "suspicion")["tag"].to_dict() == {missing: "road", wrong: "cloud"}
    assert "road" in report["suggested"][missing] and report["suggested"][wrong] == []
    assert "road" not in report["suggested"][unknown] and np.isnan(report["suspicion"][unlabelled])
    assert len(plot.suspects(report, X, n_images=2).child_axes) == 2
    plt.close("all")


class BrighterHalfClassifier(IdentityClassifier):
    """Class 0 is brighter on the left, and class 1 on the right."""

    def predict_proba(self, X):
        return softmax(np.stack([half.mean((1, 2, 3)) for half in np.split(X, 2, 2)], 1), axis=1)


@pytest.mark.parametrize("has_labels", [True, False])
def test_other_matches_turned_images_unless_the_turn_changes_the_class(has_labels):
    y = np.repeat([0, 1], 10)
    blocks = np.random.default_rng(0).integers(0, 150, (20, 4, 4, 3))
    blocks[:10, :, :2] += 100
    blocks[10:, :, 2:] += 100
    X = blocks.repeat(8, 1).repeat(8, 2).astype(np.uint8)
    # A horizontal flip changes the class, and a vertical flip does not.
    other = np.stack([X[0, :, ::-1], X[1, :, ::-1], X[2, ::-1], X[15], X[16, ::-1]])
    y_other = [1, 1, 0, 1, 1] if has_labels else None
    report = audit(BrighterHalfClassifier(), X, y, other=other, y_other=y_other)
    matches = report["duplicate_in_other"]
    assert matches[matches >= 0].to_dict() == {2: 2, 15: 3, 16: 4}


def test_turned_duplicates_share_a_fold_and_an_id():
    X, y = make_glyphs([6, 6], 32)
    X, y = np.concatenate([X, np.rot90(X[:1], axes=(1, 2))]), np.append(y, 0)
    report = audit(make_linear_classifier(max_epochs=1), X, y, cv=2)
    assert np.flatnonzero(report["duplicate_group"] >= 0).tolist() == [0, 12]
    with pytest.raises(ValueError, match="other is None"):
        audit(make_linear_classifier(), X, y, y_other=y)


def test_near_duplicates_within_a_set_and_between_two():
    X = make_glyphs([3, 3], 64)[0]
    resaved = io.BytesIO()
    Image.fromarray(X[2]).resize((48, 48), Image.LANCZOS).save(resaved, "JPEG", quality=90)
    images = [*map(Image.fromarray, X), Image.open(resaved)]
    assert near_duplicates(images).tolist() == [0, 1, 2, 3, 4, 5, 2]
    assert near_duplicates(images[5:], other=X[:4]).tolist() == [-1, 2]


def test_suspects_plot_shows_highest_scores_with_file_names(audited):
    paths, _, report = audited
    ax = plot.suspects(report[report["label"] != "crack"], paths, n_images=2)
    ax.figure.canvas.draw()
    assert {cell.get_title() for cell in ax.child_axes} == {
        "00000.png\n\\$x^\\$ <b>\n→ _free",
        "00065.png\n_free\n→ \\$x^\\$ <b>",
    }
    with pytest.raises(ValueError, match="all the images that were audited"):
        plot.suspects(report, paths[:10])
    with pytest.raises(TypeError, match=r"suspects\(report, X\)"):
        plot.suspects(paths, report)
    plt.close("all")


@pytest.mark.parametrize("index", [np.arange(3, 63)[::-1], [f"id{row}" for row in range(60)]])
def test_report_and_plot_align_with_a_pandas_index(tmp_path, index):
    X, y = make_patterns((40, 20))
    y[7] = 1
    paths = pd.Series(write_class_directories(tmp_path, X, y), index=index)
    report = audit(make_linear_classifier(max_epochs=4), paths, y, cv=2).assign(file=paths)
    assert report.nlargest(1, "suspicion")["file"].item() == paths.iloc[7]
    for images in (paths, paths[::-1], paths.tolist()):
        ax = plot.suspects(report[report["label"] == 1], images, n_images=1)
        assert ax.child_axes[0].get_title().startswith("00007.png")
    plt.close("all")


def test_suspects_refuses_a_filtered_report_with_duplicate_index_labels():
    X, y = make_patterns((10, 10))
    report = audit(
        make_linear_classifier(max_epochs=1), X, pd.Series(y, index=np.arange(20) % 10), cv=2
    )
    assert len(plot.suspects(report, X, n_images=2).child_axes) == 2
    with pytest.raises(ValueError, match="duplicate labels"):
        plot.suspects(report[5:], X)
    plt.close("all")


def test_tradeoff_curve_passes_through_each_threshold():
    X, y = make_gaussian_classes([200, 50, 25])
    alarm = ConformalClassifier(LogisticRegression(), {NAMES[0]: 0.9, NAMES[1]: 0.8})
    ax = plot.recall_tradeoff(alarm.fit(X, NAMES[y]))
    ax.figure.canvas.draw()
    legend = [text.get_text().partition(":")[0] for text in ax.get_legend().get_texts()]
    assert legend == ["\\$x^\\$ <b>", "_free"]
    ((false_alarms, recall),) = ax.collections[0].get_offsets()
    assert np.interp(recall, *ax.lines[0].get_data()[::-1]) == pytest.approx(false_alarms)
    assert len(plot.recall_tradeoff(alarm, "crack").lines) == 1
    with pytest.raises(TypeError, match="ConformalClassifier"):
        plot.recall_tradeoff(alarm.estimator_)
    plt.close("all")


def test_tagger_audit_accepts_tag_lists_as_y_other():
    X = np.random.default_rng(0).random((30, 8, 8))
    y = [["sea"], ["sea", "ship"], ["fog"]] * 10
    tagger = make_tagger(max_epochs=1, cv=None)
    report = audit(tagger, X, y, cv=2, other=X[:3, :, ::-1], y_other=[y[0], y[1], ["new"]])
    assert report["duplicate_in_other"].tolist() == [0, 1] + [-1] * 28
