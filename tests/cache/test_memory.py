"""`memory=` and `checkpoint=`: stored work is reused when it is valid, and only then."""

import os
import sqlite3
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from unittest import mock

import joblib
import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.model_selection import GridSearchCV
from skorch import NeuralNet
from skorch.callbacks import Callback, GradientNormClipping, LRScheduler

from sklt.backbones import Encoder, Pretrained
from sklt.losses import DeferredReweighting
from sklt.preprocessing import ImageEmbedder, ImageFlattener

from ..helpers.drawings import make_patterns, write_class_directories
from ..helpers.estimators import (
    SMALL_PRETRAINED,
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
    save_random_weights,
)


class InterruptOnce(Callback):
    stop_at = None

    def on_epoch_begin(self, net, **kwargs):
        if len(net.history) == InterruptOnce.stop_at:
            InterruptOnce.stop_at = None
            raise KeyboardInterrupt


def count_epochs(clf, *data, **options):
    # Not counted by a callback, since a custom callback makes a cached stage train again.
    with mock.patch.object(NeuralNet, "on_epoch_end") as hook:
        clf.fit(*data, **options)
    # A second stage has its own number of epochs.
    return sum(call.args[0].max_epochs == clf.max_epochs for call in hook.call_args_list)


@pytest.fixture
def embedded_batch_sizes(monkeypatch):
    sizes, forward = [], Encoder.forward

    def count_and_forward(self, images, *rest):
        # A head that trains alone has an encoder with no layers.
        if next(self.parameters(), None) is not None:
            sizes.append(len(images))
        return forward(self, images, *rest)

    monkeypatch.setattr(Encoder, "forward", count_and_forward)
    return sizes


def make_frozen(**params):
    return make_linear_classifier(
        backbone=Pretrained(SMALL_PRETRAINED), image_size=32, max_epochs=3, **params
    )


def test_grid_search_embeds_each_image_once(tmp_path, train, embedded_batch_sizes):
    paths, grid = (
        write_class_directories(tmp_path / "photos", *train),
        {"loss": ["focal", "vs"], "sampler": [None, "smote"]},
    )

    def compute_scores(memory, **options):
        search = GridSearchCV(
            make_frozen(memory=memory), grid, cv=2, scoring="neg_log_loss", **options
        )
        return search.fit(paths, train[1]).cv_results_["mean_test_score"]

    cached = compute_scores(joblib.Memory(tmp_path / "cache"))
    assert sum(embedded_batch_sizes) == 88
    np.testing.assert_allclose(cached, compute_scores(None), rtol=0.02)
    np.testing.assert_allclose(cached, compute_scores(tmp_path / "parallel", n_jobs=2), rtol=0.02)


def test_each_file_is_decoded_once(tmp_path, train, monkeypatch):
    paths, decoded, resize = (
        write_class_directories(tmp_path / "photos", *train),
        [],
        Image.Image.resize,
    )
    monkeypatch.setattr(Image.Image, "resize", lambda *a, **k: decoded.append(1) or resize(*a, **k))
    GridSearchCV(
        make_tiny_classifier(memory=tmp_path, max_epochs=1), {"loss": ["focal", "vs"]}, cv=2
    ).fit(paths, train[1])
    assert len(decoded) == 88


def test_interrupted_embedding_resumes(tmp_path, train):
    embedder = ImageEmbedder(
        Pretrained(SMALL_PRETRAINED), image_size=64, memory=tmp_path, device="cpu"
    ).fit(train[0])
    sizes = []

    def interrupt_once(module, inputs):
        sizes.append(len(inputs[0]))
        if len(sizes) == 2:
            raise KeyboardInterrupt

    embedder.encoder_.register_forward_pre_hook(interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        embedder.transform(train[0])
    features = embedder.transform(train[0])
    assert sum(sizes[2:]) == 88 - sizes[0]
    np.testing.assert_allclose(
        features, embedder.set_params(memory=None).transform(train[0]), atol=0.05
    )


def test_candidates_reuse_the_first_stage(tmp_path, train):
    base = {"loss": "cross_entropy", "max_epochs": 3, "random_state": None}
    assert count_epochs(make_tiny_classifier(memory=tmp_path, **base), *train) == 3
    for params in [{"rebalance": "crt"}, {"rebalance": "tau_norm"}, {"target_prior": "uniform"}]:
        cached = make_tiny_classifier(memory=tmp_path, **base, **params)
        assert count_epochs(cached, *train) == 0
        assert have_same_probabilities(
            cached,
            make_tiny_classifier(**{**base, "random_state": 0}, **params).fit(*train),
            train[0],
        )
        assert len(cached.history_) == 3


@pytest.mark.parametrize("store", ["memory", "checkpoint"])
def test_other_data_or_parameters_are_never_reused(tmp_path, train, store):
    X, y = train

    def make_classifier(**params):
        return make_linear_classifier(**{store: tmp_path, "max_epochs": 2, **params})

    assert (
        count_epochs(make_classifier(), X, y),
        count_epochs(make_classifier(verbose=False), X, y),
    ) == (2, 0)
    changed = X.copy()
    changed[40, 0, 0, 0] ^= 1
    for data in [(changed, y), (X, y[::-1]), (X, y, 1 + np.arange(88) % 2)]:
        assert count_epochs(make_classifier(), *data) == 2
    X_val, y_val = make_patterns((3, 3, 3), seed=1)
    assert count_epochs(make_classifier(), X, y, X_val=X_val, y_val=y_val) == 2
    for params in [
        {"lr": 0.01},
        {"loss": "focal"},
        {"sampler": "sqrt"},
        {"augment": "basic"},
        {"random_state": 1},
        {"image_size": 6},
        {"validation_fraction": 0.2},
        {"schedule": lambda progress: 1.0},
        {"schedule": lambda progress: 0.5},
        {"callbacks": [GradientNormClipping(0.1)]},
        {"callbacks": [GradientNormClipping(0.2)]},
    ]:
        assert count_epochs(make_classifier(**params), X, y) == 2, params


CELL = """
import functools
import torch.nn.functional as F
from sklt.losses import Loss

@functools.cache
def factor():
    return {0}

def helper(logits):
    return logits * factor()

class Mine(Loss):
    def per_sample(self, logits, y):
        return F.cross_entropy(helper(logits) / TEMPERATURE, y, reduction="none") + {1}

TEMPERATURE = {2}
"""


@pytest.mark.parametrize("store", ["memory", "checkpoint"])
def test_loss_edited_in_a_notebook_invalidates_cache(tmp_path, train, store):
    def count_epochs_after_edit(*values):
        notebook = {"__name__": "__main__"}
        exec(CELL.format(*values), notebook)
        clf = make_linear_classifier(loss=notebook["Mine"](), max_epochs=2, **{store: tmp_path})
        return count_epochs(clf, *train)

    assert [
        count_epochs_after_edit(1, 0, 1),
        count_epochs_after_edit(1, 0, 1),
        count_epochs_after_edit(2, 0, 1),
        count_epochs_after_edit(1, 1, 1),
        count_epochs_after_edit(1, 0, 2),
    ] == [2, 0, 2, 2, 2]


def test_helper_edited_in_a_package_invalidates_cache(tmp_path, train):
    def count_epochs_after_edit(factor):
        project, helpers = ModuleType("project"), ModuleType("project.helpers")
        project.helpers, helpers.project = helpers, project
        exec(f"def factor(): return {factor}", vars(helpers))
        code = "lambda z, y: project.helpers.factor() * F.cross_entropy(z, y)"
        loss = eval(code, {"__name__": "__main__", "project": project, "F": torch.nn.functional})
        clf = make_linear_classifier(loss=loss, max_epochs=2, memory=tmp_path)
        return count_epochs(clf, *train)

    assert [count_epochs_after_edit(1), count_epochs_after_edit(1), count_epochs_after_edit(2)] == [
        2,
        0,
        2,
    ]


@pytest.mark.parametrize("make_classifier", [make_frozen, make_linear_classifier])
def test_modified_file_is_read_again(tmp_path, train, make_classifier):
    paths = write_class_directories(tmp_path / "photos", *train, extension=".bmp")
    clf = make_classifier(memory=tmp_path).fit(paths, train[1])
    before, stamp = clf.predict_proba(paths), os.stat(paths[0])
    Image.fromarray(train[0][-1]).save(paths[0])
    os.utime(paths[0], ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    np.testing.assert_allclose(clf.predict_proba(paths[:1]), before[-1:], atol=1e-6)
    assert have_same_probabilities(
        clf.fit(paths, train[1]), make_classifier().fit(paths, train[1]), paths, 0.02
    )


@pytest.mark.parametrize(
    "corrupt",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:200] + b[:199:-1], lambda b: b[::-1]],
)
def test_corrupt_cache_is_rebuilt(tmp_path, train, corrupt):
    def fit_and_predict():
        return (
            make_tiny_classifier(
                memory=tmp_path, checkpoint=tmp_path, max_epochs=2, rebalance="ncm"
            )
            .fit(*train)
            .predict_proba(train[0])
        )

    expected = fit_and_predict()
    for file in filter(os.path.isfile, tmp_path.rglob("*")):
        file.write_bytes(corrupt(file.read_bytes()))
    np.testing.assert_array_equal(fit_and_predict(), expected)


@pytest.mark.parametrize(
    "params",
    [
        {"max_epochs": 30, "batch_size": 88},
        {
            "sampler": "emsgd",
            "loss": DeferredReweighting("prototype"),
            "augment": ["strong", "cmo"],
        },
        {
            "backbone": torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Dropout()),
            "optimizer": "sgd",
            "lr": 1e-3,
        },
        {"early_stopping": 4, "validation_fraction": 0.3, "max_epochs": 40, "backbone": "linear"},
        {"backbone": Pretrained(SMALL_PRETRAINED, "last"), "image_size": 32, "max_epochs": 4},
        {"schedule": "constant", "callbacks": [LRScheduler("StepLR", step_size=2)]},
    ],
    ids=["default", "stateful strategies", "dropout", "early stopping", "fine-tuning", "scheduler"],
)
def test_resumed_fit_equals_uninterrupted_fit(tmp_path, params):
    train = make_patterns(noise=100)
    uninterrupted = make_tiny_classifier(**params).fit(*train)
    resumed, InterruptOnce.stop_at = make_tiny_classifier(checkpoint=tmp_path, **params), 4
    resumed.set_params(callbacks=[InterruptOnce(), *params.get("callbacks", [])])
    with pytest.raises(KeyboardInterrupt):
        resumed.fit(*train)
    assert count_epochs(resumed, *train) == len(uninterrupted.history_) - 3
    assert have_same_probabilities(resumed, uninterrupted, train[0])
    assert resumed.history_[:, "train_loss"] == uninterrupted.history_[:, "train_loss"]


def test_parallel_candidates_do_not_collide(tmp_path, train):
    def compute_scores(**params):
        search = GridSearchCV(
            make_linear_classifier(**params),
            {"lr": [0.01, 0.02]},
            cv=2,
            scoring="neg_log_loss",
            n_jobs=2,
        )
        return search.fit(*train).cv_results_["mean_test_score"]

    for _ in range(2):
        np.testing.assert_allclose(compute_scores(checkpoint=tmp_path), compute_scores())
    assert len(list(tmp_path.iterdir())) == 5


@pytest.fixture
def small_backbone(tmp_path):
    return Pretrained(
        "test_resnet.r160_in1k", weights=save_random_weights(tmp_path, "test_resnet")[1]
    )


@contextmanager
def replace_file_after_hashing(path, replacement):
    """Overwrite `path` when the cache is opened, and restore it on exit."""
    original, connect = Path(path).read_bytes(), sqlite3.connect

    def replace_and_connect(*args, **kwargs):
        Path(path).write_bytes(Path(replacement).read_bytes())
        return connect(*args, **kwargs)

    with mock.patch("sqlite3.connect", replace_and_connect):
        yield
    Path(path).write_bytes(original)


@pytest.mark.parametrize("loader", [None, lambda path: np.asarray(Image.open(path))])
@pytest.mark.parametrize("cached", ["pixels", "features"])
def test_file_replaced_after_hashing_is_not_cached(tmp_path, train, small_backbone, cached, loader):
    paths = write_class_directories(tmp_path / "photos", train[0][[0, 1, 1, 2]], [0] * 4)
    model = ImageFlattener() if cached == "pixels" else ImageEmbedder(small_backbone, image_size=16)
    expected = model.set_params(loader=loader).fit(paths).transform(paths)
    model.set_params(memory=tmp_path / "cache")
    with replace_file_after_hashing(paths[1], paths[3]):
        np.testing.assert_allclose(model.transform(paths)[2], expected[2], rtol=0.02, atol=1e-6)
    np.testing.assert_allclose(model.transform(paths), expected, rtol=0.02, atol=1e-6)


@pytest.mark.filterwarnings("ignore:The same image has two labels")
def test_file_replaced_during_selection_is_not_cached(tmp_path, train):
    paths = write_class_directories(tmp_path / "photos", *train)
    weights = save_random_weights(tmp_path, "test_vit")[1]
    clf = make_linear_classifier(backbone=Pretrained("test_vit", weights=weights), max_epochs=1)
    expected = clf.fit(paths, train[1]).embed(paths)
    clf.set_params(memory=tmp_path / "cache", backbone__finetune="auto")
    with replace_file_after_hashing(paths[0], paths[-1]):
        clf.fit(paths, train[1])
    actual = clf.set_params(backbone__finetune="none").fit(paths, train[1]).embed(paths)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_corrupt_database_is_closed_before_deletion(tmp_path, train, monkeypatch):
    paths, connections = write_class_directories(tmp_path / "photos", train[0][:2], [0, 0]), []
    connect, unlink, database = sqlite3.connect, Path.unlink, tmp_path / "sklt" / "rows.sqlite"

    def record_connection(*args, **kwargs):
        connections.append(connect(*args, **kwargs))
        return connections[-1]

    def unlink_if_closed(path, **kwargs):
        with pytest.raises(sqlite3.ProgrammingError, match="closed"):
            connections[-1].cursor()
        unlink(path, **kwargs)

    database.parent.mkdir()
    database.write_bytes(b"damaged" * 100)
    monkeypatch.setattr("sqlite3.connect", record_connection)
    monkeypatch.setattr(Path, "unlink", unlink_if_closed)
    ImageFlattener(memory=tmp_path).fit_transform(paths)
    assert database.read_bytes().startswith(b"SQLite")


def test_edit_deep_in_loader_call_graph_invalidates_cache(tmp_path):
    (tmp_path / "scan").touch()

    def read_pixel(value):
        lines = [f"def read0(p): return np.full((4, 4), {value}, 'uint8')", "read1 = read0"]
        # The call paths double at each level, and are deeper than the recursion limit allows.
        lines += [
            f"def read{n}(p): return read0(p) if p else read{n - 1}(p) + read{n - 2}(p)"
            for n in range(2, 1200)
        ]
        module = {"__name__": "__main__", "np": np}
        exec("\n".join(lines), module)
        flattener = ImageFlattener(loader=module["read1199"], memory=tmp_path)
        return flattener.fit_transform([tmp_path / "scan"])[0, 0]

    assert [read_pixel(0), read_pixel(255)] == [0, 1]


def test_loader_may_close_over_strided_tensor_and_unassigned_variable(tmp_path):
    (tmp_path / "scan").touch()
    gains = torch.zeros(4, 2)[:, 0]

    def load_scan(path):
        return gains.expand(4, 4).byte() if path else fallback

    for value in (0, 255):
        gains[:] = value
        rows = ImageFlattener(loader=load_scan, memory=tmp_path).fit_transform([tmp_path / "scan"])
        assert rows[0, 0] == value / 255
    fallback = None


def test_loader_is_not_hashed_without_memory(train, monkeypatch):
    monkeypatch.setattr("sklt._images._files.compute_fingerprint", lambda _: pytest.fail("hashed"))
    names, params = list(map(str, range(88))), {"loader": lambda name: train[0][int(name)]}
    assert (
        len(make_linear_classifier(max_epochs=1, **params).fit(names, train[1]).predict(names))
        == 88
    )


def test_other_groups_do_not_reuse_a_stored_stage(train, tmp_path):
    clf, groups = (
        make_linear_classifier(max_epochs=1, memory=tmp_path),
        np.maximum(np.arange(88), 50),
    )
    clf.fit(*train)
    assert have_same_probabilities(
        clf.fit(*train, groups=groups),
        make_linear_classifier(max_epochs=1).fit(*train, groups=groups),
        train[0],
    )
