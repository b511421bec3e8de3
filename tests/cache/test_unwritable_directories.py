"""A directory that fails gives one warning; a `checkpoint` that never worked is an error."""

import errno
import sqlite3
import warnings

import numpy as np
import pytest
from skorch.callbacks import Callback

from sklt.preprocessing import ImageFlattener

from ..helpers.drawings import write_class_directories
from ..helpers.estimators import FailOnTrainBegin, have_same_probabilities, make_tiny_classifier


@pytest.fixture(params=["full", "read-only", "not a directory"])
def break_directory(request, monkeypatch):
    """Return a function that makes a directory fail. Permissions would not stop root."""
    connect = sqlite3.connect

    def connect_full(path, **options):
        connection = connect(path, **options)
        connection.execute("PRAGMA max_page_count = 1")
        return connection

    def connect_read_only(path, **options):
        return connect(f"{path.as_uri()}?mode=ro", uri=True, **options)

    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def break_directory(directory):
        if request.param == "not a directory":
            directory.rename(directory.with_name("moved"))
            directory.touch()
        else:
            full = request.param == "full"
            monkeypatch.setattr("sqlite3.connect", connect_full if full else connect_read_only)
            monkeypatch.setattr("os.fsync", raise_no_space)

    return break_directory


def test_unwritable_checkpoint_directory_raises_before_training(tmp_path, train, break_directory):
    directory = tmp_path / "store"
    directory.mkdir()
    break_directory(directory)
    with pytest.raises(ValueError, match="Cannot write to checkpoint=.*store"):
        make_tiny_classifier(checkpoint=directory, callbacks=[FailOnTrainBegin()]).fit(*train)


def test_checkpoint_directory_that_fails_later_warns_once(tmp_path, train, break_directory):
    class BreakDirectory(Callback):
        def on_train_begin(self, net, **kwargs):
            break_directory(tmp_path / "store")

    clf = make_tiny_classifier(
        max_epochs=2, checkpoint=tmp_path / "store", callbacks=[BreakDirectory()]
    )
    with pytest.warns(UserWarning, match="Cannot use the directory .*store") as caught:
        assert have_same_probabilities(
            clf.fit(*train), make_tiny_classifier(max_epochs=2).fit(*train), train[0]
        )
    assert sum("Cannot use" in str(warning.message) for warning in caught) == 1


def test_fit_and_predict_warn_once_and_succeed(tmp_path, train, break_directory):
    paths, directory = write_class_directories(tmp_path / "images", *train), tmp_path / "store"
    directory.mkdir()
    break_directory(directory)
    with pytest.warns(UserWarning, match="Cannot use the directory .*store") as caught:
        clf = make_tiny_classifier(max_epochs=2, memory=directory).fit(paths, train[1])
        assert have_same_probabilities(
            clf, make_tiny_classifier(max_epochs=2).fit(paths, train[1]), paths, atol=1e-6
        )
    assert sum("Cannot use" in str(warning.message) for warning in caught) == 1


def test_cache_that_fails_after_fit_warns(tmp_path, train, break_directory):
    paths, directory = write_class_directories(tmp_path / "images", *train), tmp_path / "store"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        flattener = ImageFlattener(memory=directory).fit(paths[:9])
        flattener.transform(paths[:9])
    break_directory(directory)
    with pytest.warns(UserWarning, match="Cannot use the directory"):
        rows = flattener.transform(paths)
    np.testing.assert_array_equal(rows, ImageFlattener().fit_transform(paths))
