"""Resizing gives the same pixels for files, PIL images and arrays."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from scipy.ndimage import gaussian_filter
from torch.overrides import TorchFunctionMode

import sklt
from sklt.augment import Blur
from sklt.datasets import load_image_folder
from sklt.preprocessing import ImageFlattener

from ..helpers.drawings import write_class_directories
from ..helpers.estimators import ROOT, have_same_probabilities, make_linear_classifier


def draw_blocks(height, width, seed=0):
    """Return black, white and coloured squares, at whose edges a filter overshoots."""
    cells = np.random.default_rng(seed).integers(0, 2, (6, 5, 3), dtype=np.uint8) * 255
    return np.asarray(Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST))


def draw_ellipses(n, seed=0):
    """Return tight crops of round, wide and tall blobs, which stretching makes identical."""
    rng, y, X = np.random.default_rng(seed), np.arange(n) % 3, []
    for label, side in zip(y, rng.integers(30, 50, n)):
        height, width = [(side, side), (side // 2, side), (side, side // 2)][label]
        rows, columns = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
        blob = 150 * (rows**2 + columns**2 < 1) + rng.integers(0, 80, (height, width))
        X.append(blob.astype(np.uint8))
    return X, y


@pytest.mark.parametrize("resize", ["stretch", "pad"])
@pytest.mark.parametrize("fitted_on", ["files", "arrays"])
@pytest.mark.parametrize("sides", [(9, 14), (301, 97), (40, 1500)])
def test_input_type_does_not_change_the_pixels(tmp_path, resize, fitted_on, sides):
    image = draw_blocks(*sides)
    paths = write_class_directories(tmp_path, [image], [0])
    flattener = ImageFlattener((24, 300), resize=resize)
    expected = flattener.fit(paths if fitted_on == "files" else image[None]).transform(paths)
    with Image.open(paths[0]) as opened:
        for X in ([opened], [Image.fromarray(image)], image[None], [image, image[1:]]):
            errors = 255 * np.abs(flattener.transform(X)[:1] - expected)
            assert errors.max() < 1.01 and errors.mean() < 0.02


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_draft_is_aligned_with_full_decode(tmp_path, orientation):
    exif, path = Image.Exif(), tmp_path / "photo.jpg"
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(draw_blocks(1301, 1009)[..., 0]).save(path, exif=exif, quality=95)
    flattener = ImageFlattener(16, resize="pad").fit([path])
    full = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    errors = 255 * np.abs(flattener.transform([path]) - flattener.transform([full]))
    assert errors.max() < 3.01


def test_photos_as_paths_and_as_arrays_agree(data_directory):
    X, y = load_image_folder(data_directory / "clothing_lt" / "test", return_X_y=True)
    clf = make_linear_classifier(image_size=32, max_epochs=30).fit(X[::4], y[::4])
    arrays = [np.asarray(Image.open(path)) for path in X[1::10]]
    np.testing.assert_allclose(clf.predict_proba(X[1::10]), clf.predict_proba(arrays), atol=0.02)


def test_padding_keeps_the_aspect_ratio(tmp_path):
    (X, y), new = draw_ellipses(30), draw_ellipses(30, seed=1)
    paths = write_class_directories(tmp_path, X, y)
    clf = make_linear_classifier(image_size=8, memory=tmp_path).fit(paths, y)
    assert clf.recipe_.resize == "pad" and clf.score(*new) == 1
    clf.save(tmp_path / "model.sklt")
    assert have_same_probabilities(sklt.load(tmp_path / "model.sklt"), clf, paths, 1e-6)
    assert have_same_probabilities(make_linear_classifier(image_size=8).fit(X, y), clf, paths, 1e-5)
    assert clf.set_params(resize="stretch").fit(paths, y).score(*new) < 0.9


@pytest.mark.parametrize("form", [np.asarray, Image.fromarray])
def test_padding_centres_the_image_and_fills_with_border_mean(form):
    image, expected = np.full((4, 8), 204, np.uint8), np.full((8, 8), 0.8)
    image[1:3, 1:7], expected[3:5, 1:7] = 0, 0
    rows = ImageFlattener(8, resize="pad").fit_transform([form(image)])
    np.testing.assert_allclose(rows.reshape(8, 8), expected, atol=1e-6)


def test_auto_stretches_portrait_and_landscape_photos():
    X = [draw_blocks(*sides, seed) for seed, sides in enumerate([(30, 20), (20, 30), (24, 24)] * 3)]
    assert (
        make_linear_classifier(max_epochs=1).fit(X, np.arange(9) // 3).recipe_.resize == "stretch"
    )
    with pytest.raises(ValueError, match="Unknown resize 'crop'"):
        make_linear_classifier(resize="crop").fit(X, np.arange(9) % 3)


def make_crops(aspects):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 256, (40, round(40 * aspect)), np.uint8) for aspect in aspects]


@pytest.mark.parametrize(
    "class_aspects, noise, expected",
    [
        ([1, 1.3, 1, 1.3], 0.03, "pad"),
        ([1, 1.5, 1, 1 / 1.5], 0.03, "pad"),
        ([1, 1.3, 1, 1.3], 0.6, "stretch"),
        ([1, 1, 1, 1], 0.6, "stretch"),
        ([2, 2, 2, 2], 0, "stretch"),
    ],
)
def test_auto_pads_if_the_aspect_ratio_predicts_the_class(class_aspects, noise, expected):
    aspects = np.tile(class_aspects, 15) * np.random.default_rng(0).lognormal(0, noise, 60)
    flattener = ImageFlattener(8).fit(make_crops(aspects), np.arange(60) % 2)
    assert flattener.format_.resize == expected


def test_auto_pads_for_a_rare_class_that_a_loader_reads():
    y = np.isin(np.arange(60), [1, 2, 3])
    crops = dict(zip(map(str, range(60)), make_crops(np.where(y, 1.5, 1))))
    assert ImageFlattener(8, loader=crops.get).fit(list(crops), y).format_.resize == "pad"


def test_version_2_model_stretches():
    clf = sklt.load(ROOT / "tests" / "formats" / "v2_second_stage.sklt")
    assert clf.resize == clf.recipe_.resize == "stretch"


class LargestTensor(TorchFunctionMode):
    n_values = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.n_values = max(self.n_values, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_resize_memory_is_linear_in_side_length():
    X = np.random.default_rng(0).integers(0, 256, (2, 16, 6000), dtype=np.uint8)
    flattener = ImageFlattener((8, 3000)).fit(X)
    tracemalloc.start()
    with LargestTensor() as largest:
        flattener.transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert largest.n_values < 2 * X.size and peak < 100 * X.size


def test_blur_memory_is_linear_in_side_length():
    images = torch.rand(2, 1, 24, 3000, generator=torch.Generator().manual_seed(0))
    with LargestTensor() as largest:
        blurred = Blur((1.5, 1.5), p=1).apply(images, np.random.default_rng(0))
    assert largest.n_values <= images.numel()
    expected = gaussian_filter(images.numpy(), (0, 0, 1.5, 1.5), truncate=6)
    np.testing.assert_allclose(blurred[..., 9:-9, 9:-9], expected[..., 9:-9, 9:-9], atol=1e-5)
