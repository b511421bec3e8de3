import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from hypothesis import given
from hypothesis import strategies as st

from sklt.preprocessing import ImageFlattener

from ..helpers.drawings import make_patterns
from ..helpers.estimators import (
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
)


def make_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


FORMS = {
    "uint16": lambda X: X.astype(np.uint16) * 257,
    "12-bit": lambda X: np.rint(X * (4095 / 255)).astype(np.uint16),
    "big-endian": lambda X: (X.astype(np.uint16) * 257).astype(">u2"),
    "int64": lambda X: X.astype(np.int64),
    "0-1": lambda X: X / 255,
    "float16": lambda X: (X / 255).astype(np.float16),
    "0-255": lambda X: X.astype(np.float32),
    "standardised": lambda X: (X - 120.0) / 60,
    "channels first": lambda X: X.transpose(0, 3, 1, 2),
    "read-only": make_read_only,
    "strided": lambda X: np.repeat(X, 2, axis=2)[:, :, ::2],
    "reversed strides": lambda X: X[:, ::-1].copy()[:, ::-1],
    "Fortran": np.asfortranarray,
    "tensor": lambda X: torch.tensor(X).permute(0, 3, 1, 2) / 255,
    "list": list,
    "Series": lambda X: pd.Series(list(X)),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_dtype_and_layout_do_not_change_the_model(train, test, form):
    X, X_test = FORMS[form](train[0]), FORMS[form](test[0])
    before = np.array(list(X))
    proba = make_linear_classifier(augment="basic").fit(X, train[1]).predict_proba(X_test)
    np.testing.assert_allclose(
        proba, make_linear_classifier(augment="basic").fit(*train).predict_proba(test[0]), atol=5e-3
    )
    np.testing.assert_array_equal(np.array(list(X)), before)


def test_in_place_augmentation_does_not_modify_input(train):
    X = (train[0] / 255).astype(np.float32)
    before = X.copy()
    make_linear_classifier(augment=lambda images: images.mul_(0.5)).fit(X, train[1])
    np.testing.assert_array_equal(X, before)


@pytest.mark.parametrize("shape", [(8, 8, 3), (3, 8, 8)])
def test_flat_rows_with_image_shape(train, shape):
    X, y = train
    flat = (X if shape[0] == 8 else X.transpose(0, 3, 1, 2)).reshape(88, -1)
    clf = make_tiny_classifier(image_shape=shape).fit(pd.DataFrame(flat), y)
    np.testing.assert_array_equal(
        clf.predict_proba(flat), make_tiny_classifier().fit(X, y).predict_proba(X)
    )
    np.testing.assert_array_equal(clf.predict_proba(flat), clf.predict_proba(X))
    with pytest.raises(ValueError, match="191.*192"):
        clf.predict(flat[:, 1:])


def test_pixel_range_is_fixed_at_fit(train):
    X, y = train
    on_floats, on_integers = (
        make_linear_classifier().fit(X / 255, y),
        make_linear_classifier().fit(X, y),
    )
    np.testing.assert_allclose(
        on_floats.predict_proba(X), on_floats.predict_proba(X / 255), atol=1e-5
    )
    np.testing.assert_array_equal(on_integers.predict_proba(X * 1.0), on_integers.predict_proba(X))
    for clf in (on_integers, make_linear_classifier().fit(X * 1.0, y)):
        with pytest.raises(ValueError, match="fractional"):
            clf.predict(X / 255)
        with pytest.raises(ValueError, match="fractional"):
            clf.predict(pd.Series(list(X / 255)))
    for clf, wrong in [
        (on_floats, X * 1.0),
        (on_floats, X / 60 - 2),
        (on_integers, X.astype(np.uint16) * 257),
    ]:
        with pytest.raises(ValueError, match="far outside"):
            clf.predict(wrong)
    with pytest.raises(ValueError, match="NaN"):
        on_floats.predict(X * np.nan)


def test_dark_image_prediction_is_independent_of_batch(train):
    X, y = train
    clf, dark = make_linear_classifier().fit(X, y), X[:2] // 200
    among_others = clf.predict_proba(np.concatenate([dark, X]))[:2]
    np.testing.assert_allclose(clf.predict_proba(dark), among_others)
    np.testing.assert_allclose(clf.predict_proba(dark * 1.0), among_others)
    assert np.isfinite(
        make_linear_classifier().fit(X / 255, y).predict_proba(np.zeros((1, 8, 8, 3)))
    ).all()


@pytest.mark.parametrize(
    "shape",
    [(8, 8), (8, 8, 1), (8, 8, 4), (8, 8, 13), (13, 8, 8), (6, 20, 3), (3, 20, 6), (40, 30, 2)],
)
def test_fit_accepts_any_channel_count_and_size(shape, device):
    clf = make_tiny_classifier(device=device, max_epochs=15, augment=None).fit(
        *make_patterns(shape=shape, noise=20)
    )
    assert clf.score(*make_patterns([10] * 3, shape, seed=1, noise=20)) > 0.8


def test_ambiguous_layout_requires_image_shape():
    X, y = make_patterns(shape=(8, 8, 8))
    with pytest.raises(ValueError, match="image_shape"):
        make_linear_classifier().fit(X, y)
    assert make_linear_classifier(image_shape=(8, 8, 8)).fit(X, y).score(X, y) == 1
    with pytest.raises(ValueError, match="does not match"):
        make_linear_classifier(image_shape=(9, 9, 3)).fit(*make_patterns())


@pytest.mark.parametrize("shape", [(8, 8, 1), (8, 8, 4), (9, 12, 3)])
def test_shape_mismatch_raises_with_both_shapes(train, shape):
    with pytest.raises(ValueError, match=rf"\({shape[0]}, {shape[1]}, {shape[2]}\).*\(8, 8, 3\)"):
        make_linear_classifier().fit(*train).predict(make_patterns(shape=shape)[0])


def test_resizing_keeps_the_edges():
    y = np.arange(40) % 2
    X = np.random.default_rng(0).integers(0, 30, (40, 20, 90, 3), dtype=np.uint8)
    X[y == 1, :, -2:] = 255
    clf = make_linear_classifier(image_size=12).fit(X, y)
    assert clf.recipe_.image_size == (12, 12)
    assert clf.score(X, y) == clf.score(X.repeat(2, axis=1).repeat(2, axis=2), y) == 1


@pytest.mark.parametrize("image_size", ["auto", 6])
def test_streamed_memory_map_gives_the_same_model(tmp_path, image_size, device):
    X, y = make_patterns((300, 60, 20))
    np.save(tmp_path / "X.npy", X)
    params = {"image_size": image_size, "augment": "cmo", "sampler": "sqrt", "device": device}
    params["max_epochs"] = 2
    with sklearn.config_context(working_memory=X.nbytes / 10 / 2**20):
        streamed = make_linear_classifier(**params).fit(
            np.load(tmp_path / "X.npy", mmap_mode="r"), y
        )
        assert have_same_probabilities(
            streamed, make_linear_classifier(**params).fit(X, y), X, 1e-5
        )
        with pytest.raises(ValueError, match="working_memory"):
            make_linear_classifier(sampler="smote").fit(X, y)
    assert have_same_probabilities(streamed, make_linear_classifier(**params).fit(X, y), X, 1e-4)


@given(
    counts=st.lists(st.integers(1, 9), min_size=2, max_size=6),
    sides=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    channels=st.sampled_from([1, 2, 3, 5]),
    dtype=st.sampled_from(["bool", "u1", "i1", "u2", "i2", "i4", "u8", "f2", "f4", "f8"]),
    label=st.sampled_from([int, str, lambda code: 7 - 3 * code, float]),
    backbone=st.sampled_from(["linear", "smallcnn", "lenet5", make_tiny_classifier().backbone]),
)
def test_predict_proba_is_normalised_on_any_small_dataset(
    counts, sides, channels, dtype, label, backbone
):
    shape = (*sides, channels)
    X, codes = make_patterns(counts, shape)
    X, y = (
        (X > 127 if dtype == "bool" else X.astype(dtype)),
        [label(code) for code in codes.tolist()],
    )
    clf = make_tiny_classifier(backbone=backbone, max_epochs=2, image_shape=sides).fit(X, y)
    proba = clf.predict_proba(X)
    assert clf.classes_.tolist() == sorted(set(y))
    assert proba.shape == (len(y), len(counts))
    np.testing.assert_allclose(proba.sum(1), 1)


@pytest.mark.parametrize("odd_rows", [[1], range(1, 88)], ids=["one", "nearly all"])
@pytest.mark.parametrize("convert", [lambda x: x / 255, FORMS["uint16"]])
def test_mixed_dtypes_raise(train, odd_rows, convert):
    X, y = train
    mixed = [convert(image) if row in odd_rows else image for row, image in enumerate(X)]
    with pytest.raises(ValueError, match="one type"):
        make_linear_classifier().fit(mixed, y)
    with pytest.raises(ValueError, match="one type"):
        make_linear_classifier().fit(convert(X), y).predict(mixed)


def test_weights_and_groups_may_be_tensors(train, device):
    X, y = train
    weights, groups = np.linspace(1, 2, len(y)), np.arange(len(y)) // 2
    tensors = {
        "sample_weight": torch.tensor(weights, requires_grad=True).float().to(device),
        "groups": torch.tensor(groups).to(device),
    }
    plain = make_linear_classifier(validation_fraction=0.2).fit(X, y, weights, groups=groups)
    assert have_same_probabilities(
        make_linear_classifier(validation_fraction=0.2).fit(X, y, **tensors), plain, X, 1e-4
    )


def test_resized_rows_are_within_unit_range():
    stripes = np.tile(np.repeat(np.uint8([0, 255]), 4), (2, 16, 2))
    rows = ImageFlattener(12).fit_transform(stripes)
    assert (rows.min(), rows.max()) == (0, 1)


def add_alpha(X, value=255):
    return np.pad(X, [(0, 0)] * 3 + [(0, 1)], constant_values=value)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    "convert", [np.asarray, pd.Series, lambda X: np.transpose(X, (0, 3, 1, 2)) / 255]
)
def test_constant_alpha_channel_is_dropped(train, channel_count, convert):
    X, y = train[0][..., :channel_count], train[1]
    plain, opaque = convert(list(X)), convert(list(add_alpha(X)))
    clf = make_linear_classifier(max_epochs=1).fit(opaque, y)
    expected = make_linear_classifier(max_epochs=1).fit(plain, y).predict_proba(plain)
    module = clf.as_torch_module()
    for images in (plain, opaque):
        np.testing.assert_allclose(clf.predict_proba(images), expected, atol=1e-5)
        tensor = torch.from_numpy(np.stack(list(images)))
        np.testing.assert_allclose(module(tensor), expected, atol=1e-4)


@pytest.mark.parametrize("uses_loader", [False, True])
def test_varying_fourth_channel_is_kept(train, uses_loader):
    X = add_alpha(train[0])
    flattener = ImageFlattener(loader=(lambda name: X[int(name)]) if uses_loader else None)
    inputs = list(map(str, range(len(X)))) if uses_loader else X
    assert flattener.fit(inputs).image_shape_ == (8, 8, 3)
    X[3, 2, 2, 3] = 0
    assert flattener.fit(inputs).image_shape_ == (8, 8, 4)


def test_custom_module_keeps_alpha_channel(train):
    X = add_alpha(train[0])
    clf = make_linear_classifier(backbone=torch.nn.Conv2d(4, 4, 3), max_epochs=1).fit(X, train[1])
    assert clf.predict_proba(X).shape == (88, 3)
