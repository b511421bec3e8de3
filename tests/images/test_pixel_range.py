"""The pixel range, in fit and in prediction."""

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from PIL import Image

import sklt
from sklt.datasets import check_images
from sklt.preprocessing import ImageFlattener

from ..helpers.drawings import make_patterns, write_class_directories
from ..helpers.estimators import make_linear_classifier

EIGHT_BIT, Y = make_patterns((12, 6, 6), (12, 12))
FLOATS = (EIGHT_BIT + 0.3) / 256
TWELVE_BIT = np.rint(FLOATS * 4095).astype(np.uint16)
SIXTEEN_BIT = EIGHT_BIT.astype(np.uint16) * 257


def read_pixels(X, X_new=None, size="auto", **params):
    """Return the pixels that a model fitted on `X` receives."""
    return ImageFlattener(size, **params).fit(X).transform(X if X_new is None else X_new)


def write_files(directory, X, extension=".tif"):
    return write_class_directories(directory, X, [0] * len(X), extension)


OTHER_RANGES = {
    "0-255 then 0-1": (255 * FLOATS, FLOATS, "0 to 255"),
    "0-255 then one in 0-1": (255 * FLOATS, FLOATS[:1], "0 to 255"),
    "0-1 then signed": (0.3 + 0.4 * FLOATS, 0.8 * FLOATS - 0.4, "0 to 1"),
    "signed then 0-1": (2 * FLOATS - 1, FLOATS, r"-0\.99\d* to 0\.99"),
    "16 bits then 12": (SIXTEEN_BIT, TWELVE_BIT, "0 to 65535"),
    "12 bits then 8": (TWELVE_BIT, EIGHT_BIT * 1.0, "0 to 4095"),
    "10 bits then 12": (TWELVE_BIT // 4, TWELVE_BIT, "0 to 1023"),
    "Hounsfield then 0-1": (3000 * FLOATS - 1000, FLOATS, r"-99\d\S* to 199"),
}


@pytest.mark.parametrize("case", OTHER_RANGES)
def test_other_range_raises_with_both_ranges(case):
    X, X_new, fitted_range = OTHER_RANGES[case]
    with pytest.raises(ValueError, match=rf"from \S+ to \S+.*{fitted_range}.*pixel_range"):
        read_pixels(X, X_new)


@pytest.mark.parametrize("X", [255 * FLOATS, FLOATS, TWELVE_BIT, SIXTEEN_BIT, EIGHT_BIT])
def test_dark_and_constant_images_are_accepted(X):
    for factor in (0, 0.02, 0.1, 0.3):
        dark = (X * factor).astype(X.dtype)
        for rows in (slice(1), slice(None)):
            np.testing.assert_allclose(
                read_pixels(X, dark[rows]), factor * read_pixels(X)[rows], atol=0.005
            )


def test_range_check_covers_the_whole_input_not_one_batch():
    X_new = np.concatenate([SIXTEEN_BIT // 16, SIXTEEN_BIT[:1]])
    with sklearn.config_context(working_memory=0.04):
        np.testing.assert_allclose(
            read_pixels(SIXTEEN_BIT, X_new)[0], FLOATS[0].ravel() / 16, atol=1e-3
        )


def test_16_bit_files_are_converted_after_8_bit_fit(tmp_path):
    X = write_files(tmp_path / "8", EIGHT_BIT)
    np.testing.assert_allclose(
        read_pixels(X, write_files(tmp_path / "16", SIXTEEN_BIT)), read_pixels(X), atol=1e-6
    )
    assert not read_pixels(X, write_files(tmp_path / "blank", 0 * SIXTEEN_BIT)).any()
    twelve = write_files(tmp_path / "12", TWELVE_BIT)
    for X_new in (twelve, twelve[:1], twelve + X):
        with pytest.raises(ValueError, match=r"to [34]\d\d\d, .* 0 to 255"):
            read_pixels(X, X_new)


def test_8_bit_file_among_12_bit_files_is_converted(tmp_path):
    X = write_files(tmp_path, [EIGHT_BIT[0], *TWELVE_BIT[1:]])
    np.testing.assert_allclose(read_pixels(X), read_pixels(FLOATS), atol=0.005)
    assert make_linear_classifier().fit(X, Y).score(EIGHT_BIT, Y) == 1


@pytest.mark.parametrize("as_files", [False, True])
@pytest.mark.parametrize(
    ("X", "outlier", "rows"),
    [
        (FLOATS.astype("f4"), -9999, [3]),
        (FLOATS.astype("f4"), -3.4e38, slice(None)),
        (2 * FLOATS.astype("f4") - 1, 9999, [3, 7]),
        (FLOATS.astype("f4"), 255, [3]),
        (TWELVE_BIT, 65535, [3]),
    ],
)
def test_outlier_pixels_do_not_change_the_range(tmp_path, X, outlier, rows, as_files):
    corrupted = X.copy()
    corrupted[rows, :2, :2] = outlier
    inputs = write_files(tmp_path, corrupted) if as_files else corrupted
    for size in (12, 6):
        actual, clean = (
            read_pixels(part, size=size).reshape(-1, size, size) for part in (inputs, X)
        )
        np.testing.assert_allclose(actual[:, 3:], clean[:, 3:], atol=0.01)
        assert actual.min() >= -0.01 and actual.max() <= 1.26
    np.testing.assert_allclose(read_pixels(X, inputs)[:, 24:], read_pixels(X)[:, 24:], atol=1e-6)


def test_no_data_image_is_clipped_in_fit_and_torch_module():
    X = FLOATS.astype("f4")
    X[3], X[4, 0] = -9999, -9999
    clf = make_linear_classifier().fit(X, Y)
    assert clf.score(FLOATS[5:], Y[5:]) == 1
    np.testing.assert_allclose(
        clf.as_torch_module()(torch.tensor(X)), clf.predict_proba(X), atol=1e-4
    )


@pytest.mark.parametrize("factor", [255, -9999])
def test_outlier_image_does_not_change_the_range(factor):
    X = FLOATS.copy()
    X[0] *= factor
    np.testing.assert_allclose(read_pixels(X, X[1:]), read_pixels(FLOATS)[1:], atol=1e-6)


def test_low_contrast_z_scores_are_accepted():
    X = (FLOATS - FLOATS.mean()) / FLOATS.std() * 2
    assert read_pixels(X, X[:1] / 5).std() == pytest.approx(read_pixels(X)[0].std() / 5, rel=1e-3)


def test_peaks_that_vary_between_images_are_not_clipped():
    X = np.random.default_rng(0).normal(100, 5, (24, 32, 32)).round()
    X[:, 9, 9] = np.linspace(2000, 4000, 24).round()
    np.testing.assert_allclose(read_pixels(X).max(1), X[:, 9, 9] / 4095, atol=1e-6)


def test_fit_and_check_images_report_the_same_files(tmp_path):
    X = FLOATS.astype("f4")
    X[3, 0, 0], X[5, 1, 1] = np.nan, np.inf
    paths = write_files(tmp_path, X)
    Image.fromarray(TWELVE_BIT[0]).save(paths[8])
    with pytest.raises(ValueError, match="(?s)3 of 24.*00003.*00005.*NaN.*00008.*one type"):
        make_linear_classifier().fit(paths, Y)
    readable = check_images(paths)[0]
    assert np.flatnonzero(~readable).tolist() == [3, 5, 8]
    assert (
        make_linear_classifier().fit(np.array(paths)[readable], Y[readable]).score(FLOATS, Y) == 1
    )
    with pytest.raises(ValueError, match="NaN.*row 3"):
        make_linear_classifier().fit(X, Y)


@pytest.mark.parametrize("form", ["array", "files", "list"])
@pytest.mark.parametrize(
    ("X", "limits"),
    [
        (TWELVE_BIT, (0, 65535)),
        (TWELVE_BIT, (1000, 3000)),
        (EIGHT_BIT, (50.5, 200)),
        (EIGHT_BIT, (0, 255)),
        (EIGHT_BIT, (0, 1023)),
        (EIGHT_BIT // 128, (0, 1)),
        (FLOATS.astype("f4"), (0, 255)),
        ((3000 * FLOATS - 1000).astype("f4"), (-1000, 3000)),
    ],
)
def test_explicit_range_maps_linearly_and_clips(tmp_path, X, limits, form):
    inputs = {"array": X, "files": write_files(tmp_path, X), "list": pd.Series(list(X))}[form]
    expected = np.interp(X, limits, (0, 1)).reshape(len(X), -1)
    np.testing.assert_allclose(read_pixels(inputs, pixel_range=limits), expected, atol=1e-6)


def test_explicit_range_accepts_dark_sets_and_converts_8_bit_input():
    flattener = ImageFlattener(pixel_range=(0, 65535)).fit(SIXTEEN_BIT)
    np.testing.assert_allclose(flattener.transform(TWELVE_BIT).max(), 1 / 16, atol=1e-3)
    np.testing.assert_allclose(flattener.transform(EIGHT_BIT), read_pixels(EIGHT_BIT))


@pytest.mark.parametrize(
    ("X", "X_new", "limits", "message"),
    [
        (EIGHT_BIT, None, (0, 1), "far outside"),
        (EIGHT_BIT, FLOATS, (0, 255), "fractional"),
        (255 * FLOATS, FLOATS, (0, 255), "another scale"),
        (FLOATS, 255 * FLOATS, (0, 1), "far outside"),
    ],
)
def test_explicit_range_rejects_values_in_another_range(X, X_new, limits, message):
    with pytest.raises(ValueError, match=f"{message}.*pixel_range"):
        read_pixels(X, X_new, pixel_range=limits)


@pytest.mark.parametrize("value", [255, None, "minmax", (1, 1), (0, np.inf), (0, 1, 2), ("0", 1)])
def test_invalid_pixel_range_raises(value):
    with pytest.raises(ValueError, match="pixel_range"):
        ImageFlattener(pixel_range=value).fit(FLOATS)


@pytest.mark.parametrize("X", [EIGHT_BIT, TWELVE_BIT])
def test_explicit_range_is_saved_and_exported(tmp_path, X):
    low, high = X.max() // 4, X.max() // 2
    classifier = make_linear_classifier(pixel_range=(low, high), max_epochs=2).fit(X, Y)
    expected = classifier.predict_proba(X.clip(low, high))
    classifier.save(tmp_path / "model.sklt")
    loaded = sklt.load(tmp_path / "model.sklt")
    np.testing.assert_allclose(loaded.predict_proba(X), expected, atol=1e-6)
    np.testing.assert_allclose(loaded.as_torch_module()(torch.tensor(X)), expected, atol=1e-4)
