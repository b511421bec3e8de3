import hashlib
import pickle
import struct

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision import datasets

from sklt.datasets import (
    fetch_cifar10_lt,
    fetch_cifar100_lt,
    fetch_mnist_lt,
    load_digits_lt,
    make_long_tail,
)

Y = np.tile(np.arange(5), 100)


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ({"imbalance_factor": 16}, [100, 50, 25, 12, 6]),
        ({"imbalance_factor": 10, "profile": "step"}, [100, 100, 10, 10, 10]),
        ({"imbalance_factor": 5, "profile": "linear"}, [100, 80, 60, 40, 20]),
        ({"imbalance_factor": 10_000, "n_max": 20}, [20, 2, 1, 1, 1]),
        ({"counts": {4: 9, 3: 1, 2: 100, 1: 0, 0: 3}}, [3, 0, 100, 1, 9]),
    ],
)
def test_profiles_give_expected_class_counts(options, counts):
    X, y, rows = make_long_tail(pd.Series(np.arange(500)), Y, return_indices=True, **options)
    assert np.bincount(y).tolist() == counts
    assert X.tolist() == rows.tolist() and (Y[rows] == y).all()


def test_n_max_above_class_count_raises():
    with pytest.raises(ValueError, match="101 rows of class 0, which has 100"):
        make_long_tail(Y, Y, n_max=101)


@given(counts=st.lists(st.integers(1, 60), min_size=2, max_size=8), factor=st.floats(1, 500))
def test_any_split_keeps_every_class_and_repeats_no_row(counts, factor):
    y = np.repeat(np.arange(len(counts)), counts)
    rows, y_subset = make_long_tail(list(range(len(y))), y, factor)
    assert len(set(rows)) == len(rows) and set(y_subset) == set(y)
    assert (np.diff(np.bincount(y_subset)) <= 0).all()


def test_digits_split_is_long_tailed_and_disjoint():
    digits = load_digits_lt()
    assert np.bincount(digits.y)[[0, -1]].tolist() == [128, 6]
    assert np.bincount(digits.y_test).tolist() == [50] * 10
    assert (digits.X.shape[1:], digits.X.dtype, digits.X.max()) == ((8, 8), np.uint8, 255)
    assert not {image.tobytes() for image in digits.X} & {
        image.tobytes() for image in digits.X_test
    }


@pytest.mark.parametrize(
    ("fetch", "dataset", "key", "n_classes"),
    [
        (fetch_cifar10_lt, datasets.CIFAR10, "labels", 10),
        (fetch_cifar100_lt, datasets.CIFAR100, "fine_labels", 100),
    ],
)
def test_fetch_cifar_parses_pickled_batches(tmp_path, monkeypatch, fetch, dataset, key, n_classes):
    def write_pickle(name, content):
        (tmp_path / dataset.base_folder).mkdir(exist_ok=True)
        (tmp_path / dataset.base_folder / name).write_bytes(pickle.dumps(content))
        return [name, hashlib.md5(pickle.dumps(content)).hexdigest()]

    y = np.tile(np.arange(n_classes), 8)
    planes = np.repeat(y[:, None] + [0, 1, 2], 1024, axis=1).astype(np.uint8)
    batch = {"data": planes, key: y.tolist()}
    meta = write_pickle(
        dataset.meta["filename"], {dataset.meta["key"]: list(map(str, range(n_classes)))}
    )
    # Only the checksums differ from those of the real files.
    monkeypatch.setattr(dataset, "train_list", [write_pickle(dataset.train_list[0][0], batch)])
    monkeypatch.setattr(dataset, "test_list", [write_pickle(dataset.test_list[0][0], batch)])
    monkeypatch.setitem(dataset.meta, "md5", meta[1])
    data = fetch(4, data_home=tmp_path)
    assert np.bincount(data.y)[[0, -1]].tolist() == [8, 2]
    assert data.X.shape[1:] == (32, 32, 3) and (data.X[:, 5, 5, 2] == data.y + 2).all()
    assert len(data.y_test) == len(y) and len(data.class_names) == n_classes


def test_fetch_mnist_parses_idx_files(tmp_path):
    raw, y = tmp_path / "MNIST" / "raw", np.tile(np.arange(10, dtype=np.uint8), 8)
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        (raw / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 80, 28, 28) + y.repeat(784).tobytes()
        )
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 80) + y.tobytes())
    X, y_subset = fetch_mnist_lt(4, data_home=tmp_path, profile="step", return_X_y=True)
    assert np.bincount(y_subset).tolist() == [8] * 5 + [2] * 5
    assert X.shape[1:] == (28, 28) and (X[:, 3, 3] == y_subset).all()


def test_download_error_explains_offline_use(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.CIFAR10, "url", (tmp_path / "absent.tar.gz").as_uri())
    with pytest.raises(OSError, match="offline"):
        fetch_cifar10_lt(data_home=tmp_path)
