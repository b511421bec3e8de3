"""`predict_frame`: columns, groups, unreadable files and chunking."""

import io
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import softmax

from sklt import LongTailImageTagger
from sklt.backbones import FastNet

from .helpers.drawings import make_patterns, write_class_directories
from .helpers.estimators import make_linear_classifier


@pytest.fixture(scope="module")
def clf():
    X, y = make_patterns(noise=120)
    return make_linear_classifier(max_epochs=2).fit(X, np.array([-2, 7, 100])[y])


@pytest.fixture
def paths(tmp_path):
    return write_class_directories(
        tmp_path / "images", *make_patterns((4, 4, 4), seed=1, noise=120)
    )


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("sklt._prediction_frame._MAX_CHUNK_ROWS", 5)


def test_columns_equal_the_array_methods(clf, paths):
    frame, probabilities = clf.predict_frame(paths, top_k=2), clf.predict_proba(paths)
    ranks = ["label", "probability", "familiarity", "label_2", "probability_2"]
    assert frame.columns.tolist() == ["file", *ranks]
    assert frame["file"].tolist() == paths
    assert frame["label"].tolist() == clf.predict(paths).tolist()
    assert frame["label_2"].tolist() == clf.classes_[probabilities.argsort(1)[:, 1]].tolist()
    expected = np.sort(probabilities)[:, :0:-1]
    np.testing.assert_allclose(frame[["probability", "probability_2"]], expected, atol=1e-6)
    np.testing.assert_allclose(frame["familiarity"], clf.score_samples(paths), atol=1e-5)


def test_pandas_index_is_kept(clf, paths):
    X = pd.Series(paths, index=[*"abcdef"] * 2)
    for container in (X, X.to_frame()):
        frame = clf.predict_frame(container, on_error="report")
        assert frame["file"].equals(X) and frame["error"].isna().all()


def test_arrays_have_no_file_and_use_target_prior(train):
    clf = make_linear_classifier(max_epochs=1).fit(*train).set_params(target_prior=[0, 0, 1])
    frame = clf.predict_frame(train[0])
    assert frame["file"].isna().all() and (frame["label"] == 2).all()


@pytest.mark.parametrize("groups", ["babababbbbbc", "aaaaaaaaaaaa", "aaaaabbbbbcd"])
def test_groups_average_log_probabilities(clf, paths, groups):
    frame = clf.predict_frame(paths, groups=list(groups))
    by_group = pd.DataFrame(np.log(clf.predict_proba(paths))).groupby(
        np.array([*groups]), sort=False
    )
    expected = softmax(by_group.mean().to_numpy(), axis=1)
    assert frame["group"].tolist() == frame.index.tolist() == list(dict.fromkeys(groups))
    assert frame["image_count"].tolist() == by_group.size().tolist()
    assert frame["label"].tolist() == clf.classes_[expected.argmax(1)].tolist()
    np.testing.assert_allclose(frame["probability"], expected.max(1), atol=1e-6)


def corrupt_files(paths):
    Path(paths[1]).unlink()
    Path(paths[6]).write_bytes(b"")
    Path(paths[11]).write_bytes(Path(paths[11]).read_bytes()[:150])
    return [1, 6, 11]


def test_unreadable_file_costs_one_row(clf, paths):
    expected, bad_rows = clf.predict_frame(paths), corrupt_files(paths)
    frame = clf.predict_frame(paths, on_error="report")
    assert frame["file"].tolist() == paths and "truncated" in frame["error"][11]
    assert frame["error"].dropna().index.tolist() == bad_rows
    assert frame.loc[bad_rows, ["label", "probability", "familiarity"]].isna().all(axis=None)
    assert frame["label"].dtype == "Int64"
    pd.testing.assert_frame_equal(
        frame.drop(bad_rows).drop(columns="error"),
        expected.drop(bad_rows),
        check_dtype=False,
        atol=1e-5,
    )
    assert clf.predict_frame([paths[6]], on_error="report")["label"].isna().all()
    with pytest.raises(ValueError, match="3 of 12 images"):
        clf.predict_frame(paths)


def test_group_is_predicted_from_its_readable_files(clf, paths):
    corrupt_files(paths)
    frame = clf.predict_frame(paths[:3] + paths[6:7], groups=[5, 5, 5, 3], on_error="report")
    expected = clf.predict_frame(paths[0:3:2], groups=[5, 5])
    assert frame["image_count"].tolist() == [2, 0] and paths[1] in frame["error"][5]
    assert frame["probability"][5] == pytest.approx(expected["probability"][5], abs=1e-6)
    assert pd.isna(frame["label"][3])


def test_readable_files_are_loaded_once(paths):
    calls = Counter()

    def load_image(path):
        calls[path] += 1
        return np.asarray(Image.open(io.BytesIO(Path(path).read_bytes())))

    clf = make_linear_classifier(max_epochs=1, loader=load_image).fit(paths, np.arange(12) // 4)
    bad_rows = corrupt_files(paths)
    calls.clear()
    frame = clf.predict_frame(paths, on_error="report")
    assert frame["error"].dropna().index.tolist() == bad_rows
    assert {calls[path] for path in np.delete(paths, bad_rows)} == {1}
    assert clf.predict_frame([paths[1]], on_error="report")["error"].notna().all()


def test_unreadable_file_is_not_cached(paths, tmp_path):
    clf = make_linear_classifier(backbone=FastNet(0.25), max_epochs=1, memory=tmp_path / "cache")
    clf.fit(paths, np.arange(12) // 4)
    bad_rows = corrupt_files(paths)
    for _ in range(2):
        assert clf.predict_frame(paths, on_error="report")["error"].count() == len(bad_rows)


def test_tagger_lists_predicted_tags(train):
    X, y = train
    tags = [[["a"], ["a", "b"], []][label] for label in y]
    tagger = LongTailImageTagger("linear", max_epochs=3, cv=None, random_state=0).fit(X, tags)
    frame = tagger.predict_frame(X)
    assert frame["tags"].tolist() == tagger.predict_tags(X)
    np.testing.assert_allclose(frame["probability"], tagger.predict_proba(X).max(1), atol=1e-6)
    assert tagger.predict_frame(X, groups=y)["tags"].tolist() == [["a"], ["a", "b"], []]


@pytest.mark.parametrize(
    "options", [{"top_k": 0}, {"top_k": 4}, {"on_error": "skip"}, {"groups": [1]}]
)
def test_invalid_option_is_named(clf, train, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        clf.predict_frame(train[0], **options)
