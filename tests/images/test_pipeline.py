"""The input pipeline: each file is decoded once, wherever its pixels are stored."""

import errno
import gc
import os
import shutil
import sys
import tempfile
import threading
from collections import Counter
from types import SimpleNamespace

import joblib
import numpy as np
import pytest
import sklearn
import torch
from PIL import Image, JpegImagePlugin

from sklt._cache import InMemoryCache
from sklt._images import BatchLoader, ImageLoader
from sklt._images._arrays import ArraySource
from sklt._images._digests import compute_content_digest
from sklt._images._parallel import map_in_threads, map_with_prefetch
from sklt._model._inference import _copy_to_host
from sklt.backbones import Encoder, Pretrained

from ..helpers.drawings import make_patterns, write_class_directories
from ..helpers.estimators import (
    have_same_probabilities,
    make_linear_classifier,
    run_ranks,
    save_random_weights,
)

X, Y = make_patterns((12, 8, 4), (40, 40, 3))
NAMES = [str(row) for row in range(len(X))]


class CountingLoader:
    def __init__(self, images=X):
        self.images, self.calls = images, []

    def __call__(self, name):
        self.calls.append(name)
        return self.images[int(name)]


def fit_names(loader, **params):
    return make_linear_classifier(loader=loader, image_size=24, max_epochs=3, **params).fit(
        NAMES, Y
    )


@pytest.fixture
def small_memory():
    with sklearn.config_context(working_memory=0.05):
        yield


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)


@pytest.mark.parametrize("working_memory", [1024, 0.05])
@pytest.mark.parametrize("images", [X, X.astype(np.uint16) * 16], ids=["8 bits", "12 bits"])
def test_fit_calls_loader_once_for_each_row(working_memory, images):
    loader = CountingLoader(images)
    with sklearn.config_context(working_memory=working_memory):
        classifier = fit_names(loader, validation_fraction=0.25)
    assert sorted(loader.calls) == sorted(NAMES)
    assert have_same_probabilities(
        classifier, fit_names(CountingLoader(images), validation_fraction=0.25), NAMES, 1e-5
    )


@pytest.mark.parametrize("finetune", ["none", "auto", "full"])
def test_pretrained_fit_calls_loader_once_for_each_row(tmp_path, small_memory, finetune):
    loader, weights = CountingLoader(), save_random_weights(tmp_path, "test_resnet")[1]
    fit_names(loader, backbone=Pretrained("test_resnet", finetune, weights))
    assert sorted(loader.calls) == sorted(NAMES)


@pytest.mark.parametrize("size", [(40, 40), (560, 420)])
def test_fit_decodes_each_jpeg_once_at_full_scale(tmp_path, monkeypatch, small_memory, size):
    images = [np.asarray(Image.fromarray(image).resize(size)) for image in X]
    paths, decodes = write_class_directories(tmp_path, images, Y, ".jpg"), Counter()
    load = JpegImagePlugin.JpegImageFile.load

    def count_and_load(image):
        if image.tile and image.size == size:
            decodes[str(image.filename)] += 1
        return load(image)

    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", count_and_load)
    make_linear_classifier(image_size=24, max_epochs=3).fit(paths, Y)
    assert decodes == dict.fromkeys(map(str, paths), 1)


@pytest.mark.parametrize("failure", ["no space", "write error"])
def test_fit_streams_without_disk_space(monkeypatch, small_memory, failure):
    def raise_no_space(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected, loader = fit_names(CountingLoader()), CountingLoader()
    if failure == "no space":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    else:
        monkeypatch.setattr(tempfile, "TemporaryFile", raise_no_space)
    classifier = fit_names(loader)
    assert len(loader.calls) > 3 * len(NAMES)
    assert have_same_probabilities(classifier, expected, NAMES)


@pytest.mark.skipif(sys.platform != "linux", reason="lists the process's memory maps in /proc")
def test_temporary_files_are_released_after_an_error(tmp_path, monkeypatch, small_memory):
    def is_mapped():
        with open("/proc/self/maps") as maps:
            return str(tmp_path) in maps.read()

    def raise_if_mapped(images):
        raise ZeroDivisionError(f"{is_mapped()=}")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ZeroDivisionError, match="True"):
        fit_names(CountingLoader(), augment=raise_if_mapped)
    assert not [path for path in tmp_path.iterdir() if path.is_file()]
    gc.collect()
    assert not is_mapped()


def create_loader(images):
    return ImageLoader.from_training_source(ArraySource(images, False), images.shape[1:3])


def test_images_beyond_working_memory_stay_on_a_device_that_holds_them(monkeypatch, small_memory):
    monkeypatch.setattr(BatchLoader, "_fits_on_device", lambda self, byte_count: True)
    images, rows = X.copy(), np.array([5, 0, 23, 5])
    loader = create_loader(images).preload_images()
    expected = next(loader.iter_batches([rows]))
    images[:] = 0
    assert torch.equal(next(loader.to(torch.device("cpu")).iter_batches([rows])), expected)
    np.testing.assert_allclose(expected.permute(0, 2, 3, 1), X[rows] / 255, atol=1e-6)


def test_preloaded_rows_are_not_read_again():
    images = X.copy()
    loader = create_loader(images).preload_images(np.array([1, 3]))
    images[:] = 0
    for batch in (loader.read_flat_rows(), loader.preload_images().read_flat_rows()):
        assert np.flatnonzero(batch.any(1)).tolist() == [1, 3]


@pytest.mark.parametrize(("gigabytes", "expected"), [(4, 41), (24, 125), (80, 334)])
def test_prediction_batch_size_grows_with_gpu_memory(monkeypatch, gigabytes, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, gigabytes * 2**30))
    loader = create_loader(np.broadcast_to(np.uint8(0), (400, 224, 224, 3)))
    batches = loader.to(torch.device("cuda")).split_prediction_batches(np.arange(400))
    assert len(batches[0]) == expected


def test_features_are_copied_to_the_host_in_blocks():
    features = torch.arange(40.0).view(10, 4)
    batches = zip(np.split(np.arange(10), 5), features.split(2))
    rows, blocks = zip(*_copy_to_host(batches, block_bytes=60))
    assert [part.tolist() for part in rows] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert torch.equal(torch.cat(blocks), features)


def test_map_in_threads_uses_every_thread_and_can_be_nested(four_threads):
    barrier = threading.Barrier(4, timeout=60)

    def sum_range(count):
        barrier.wait()
        return sum(map_in_threads(int, range(count)))

    assert map_in_threads(sum_range, range(8)) == [0, 0, 1, 3, 6, 10, 15, 21]
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda value: 1 / value, range(-50, 50))


def test_prefetch_thread_decodes_on_as_many_threads_as_its_caller(monkeypatch):
    caller, barrier = threading.get_ident(), threading.Barrier(4, timeout=60)
    # New threads have one torch thread after a DataLoader has pinned memory.
    monkeypatch.setattr(
        torch, "get_num_threads", lambda: 4 if threading.get_ident() == caller else 1
    )
    batches = map_with_prefetch(
        lambda rows: map_in_threads(lambda _: barrier.wait(), rows), [range(4)] * 2
    )
    assert [sorted(batch) for batch in batches] == [[0, 1, 2, 3]] * 2


def test_map_with_prefetch_reads_a_bounded_number_of_items_ahead():
    started, third_started = [], threading.Event()

    def record_item(item):
        started.append(item)
        if item == 2:
            third_started.set()
        return item

    results = map_with_prefetch(record_item, list(range(100)))
    assert next(results) == 0 and third_started.wait(60)
    results.close()
    assert started == [0, 1, 2]


def test_in_memory_cache_recomputes_only_new_and_modified_rows():
    cache, computed = InMemoryCache(), []

    def get_rows(values):
        out = np.empty((len(values), 3), np.float32)

        def compute_rows(indices):
            computed.extend(values[index] for index in indices)
            out[indices] = np.array(values)[indices, None]
            yield indices

        cache.fill_rows(out, "features", [bytes([value]) for value in values], compute_rows)
        assert out[:, 0].tolist() == values
        return out

    get_rows([1, 2])[0] = 9
    get_rows([0, 1, 2, 3])
    get_rows([3, 1])
    assert computed == [1, 2, 0, 1, 3]


def test_array_digests_equal_those_of_single_images():
    source = ArraySource(X.transpose(0, 3, 1, 2).copy(), channels_first=True)
    assert source.get_content_digests() == list(map(compute_content_digest, X))


def fit_frozen(directory):
    """Return the probabilities of a frozen fit, and the number of images that it embedded."""
    batch_sizes = []

    def record_batch_size(module, inputs):
        if isinstance(module, Encoder) and next(module.parameters(), None) is not None:
            batch_sizes.append(len(inputs[0]))

    backbone = Pretrained("test_resnet", "none", f"{directory}/test_resnet.safetensors")
    with torch.nn.modules.module.register_module_forward_pre_hook(record_batch_size):
        classifier = make_linear_classifier(
            backbone=backbone, image_size=32, precision="float32"
        ).fit(X, Y)
    return classifier.predict_proba(X), sum(batch_sizes)


def test_ranks_divide_the_embedding_of_a_frozen_fit(tmp_path):
    save_random_weights(tmp_path, "test_resnet")
    run_ranks(__name__, tmp_path)
    expected, image_count = fit_frozen(tmp_path)
    for rank in range(2):
        probabilities, rank_image_count = joblib.load(tmp_path / f"{rank}.joblib")
        assert image_count - rank_image_count == len(X) // 2
        np.testing.assert_allclose(probabilities, expected, atol=1e-3)


if __name__ == "__main__":
    joblib.dump(fit_frozen(sys.argv[1]), f"{sys.argv[1]}/{os.environ['RANK']}.joblib")
