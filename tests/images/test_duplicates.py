"""Near-duplicates stay on one side of every split, and similar images do not match."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, PngImagePlugin
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_digits
from sklearn.model_selection import KFold, PredefinedSplit

from sklt import BalancedEnsembleClassifier
from sklt.inspection import near_duplicates
from sklt.model_selection import compare_strategies

from ..helpers.drawings import (
    make_arrows,
    make_coloured_shapes,
    make_glyphs,
    make_patterns,
    make_slanted_arrows,
)
from ..helpers.estimators import BatchRecorder, make_linear_classifier

pytestmark = pytest.mark.filterwarnings("error:The same image")


def make_scenes(n, side=48, seed=0):
    """Return unrelated, smooth colour images."""
    coarse = np.random.default_rng(seed).integers(40, 200, (n, 7, 7, 3), np.uint8)
    return np.array([Image.fromarray(c).resize((side, side), Image.BICUBIC) for c in coarse])


def encode_image(image, format="PNG", side=None, **options):
    file, image = io.BytesIO(), Image.fromarray(image)
    (image.resize((side, side)) if side else image).save(file, format, **options)
    return file.getvalue()


def reencode_as_jpeg(X):
    return np.array(
        [Image.open(io.BytesIO(encode_image(image, "JPEG", quality=80))) for image in X]
    )


def encode_with_comment(image):
    info = PngImagePlugin.PngInfo()
    info.add_text("Comment", "exported")
    return encode_image(image, pnginfo=info)


def add_defect(image):
    image = image.copy()
    image[20:22, 30:32] += 50
    return image


class ConstantClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, image_shape=None, loader=None):
        self.image_shape, self.loader = image_shape, loader

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict(self, X):
        return np.full(len(X), self.classes_[0])


def find_unscored_rows(X, n_trained, **options):
    """Return the later rows of `X` that are not scored when its first rows train."""
    rows = np.arange(len(X))
    table = compare_strategies(
        None,
        X,
        np.where(rows == len(X) - 1, "last", "other"),
        [ConstantClassifier(**options)],
        cv=[(rows[:n_trained], rows[n_trained:])],
    )
    return table.attrs["unscored_rows"][n_trained:]


VERSIONS = {
    "identical": encode_image,
    "metadata": encode_with_comment,
    "jpeg": lambda image: encode_image(image, "JPEG", quality=75),
    "webp": lambda image: encode_image(image, "WEBP", quality=90),
    "smaller": lambda image: encode_image(image, side=24),
    "larger": lambda image: encode_image(image, "JPEG", side=100),
}


@pytest.mark.parametrize("version", VERSIONS)
def test_custom_splitter_excludes_near_duplicates_from_scoring(tmp_path, version):
    X = make_scenes(16)
    files = [*map(encode_image, X[:12]), *map(VERSIONS[version], X[4:])]
    paths = [tmp_path / f"{row}.image" for row in range(24)]
    for path, file in zip(paths, files):
        path.write_bytes(file)
    assert find_unscored_rows(paths, 12) == list(range(12, 20))


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image[..., ::-1],
        lambda image: image + np.uint8([0, 0, 10]),
        lambda image: image + 8,
        lambda image: (image * 0.93).astype(np.uint8),
        add_defect,
    ],
    ids=["colour", "tint", "brighter", "darker", "defect"],
)
def test_label_relevant_changes_are_not_duplicates(change):
    X = make_scenes(13)
    versions = [*X[:12], *map(change, X[:12]), reencode_as_jpeg(X[:1])[0], X[12]]
    assert find_unscored_rows(np.array(versions), 12) == [24]


@pytest.mark.parametrize(
    "convert, options",
    [
        (lambda X: X / 255, {}),
        (lambda X: X.astype(np.uint16) * 16, {}),
        (lambda X: X.transpose(0, 3, 1, 2) / 127.5 - 1, {}),
        (lambda X: X.reshape(len(X), -1), {"image_shape": (48, 48, 3)}),
    ],
)
def test_duplicates_are_found_in_any_range_and_layout(convert, options):
    X = make_scenes(10)
    assert find_unscored_rows(
        convert(np.concatenate([X[:6], reencode_as_jpeg(X[3:])])), 6, **options
    ) == [6, 7, 8]


def test_duplicates_are_found_with_custom_loader(tmp_path):
    X, paths = make_scenes(4), [tmp_path / f"{row}.npy" for row in range(5)]
    for path, image in zip(paths, [*X[:2], *reencode_as_jpeg(X[1:])]):
        np.save(path, image)
    assert find_unscored_rows(paths, 2, loader=np.load) == [2]
    assert find_unscored_rows([*paths[:2], *paths[1:]], 2) == [2]


def test_similar_images_do_not_merge_transitively():
    digits = load_digits().images
    assert len(find_unscored_rows(digits, 900)) < 5
    # Consecutive frames are similar, but the first and the last are unrelated.
    start, end, other = make_scenes(3, 32)
    fade = np.linspace(0, 1, 400)[:, None, None, None]
    frames = np.concatenate([start * (1 - fade) + end * fade, other[None]])
    ids = near_duplicates(frames)
    assert np.bincount(ids).max() < 120 and not set(ids[:100]) & set(ids[200:])


@pytest.mark.parametrize("version_count", [17, 100, 400])
def test_any_number_of_versions_are_near_duplicates(version_count):
    X, rng = make_scenes(30, 32), np.random.default_rng(0)
    versions = []
    for first, second in rng.integers(60, 100, (version_count, 2)).tolist():
        saved_once = np.asarray(Image.open(io.BytesIO(encode_image(X[0], "JPEG", quality=first))))
        versions.append(Image.open(io.BytesIO(encode_image(saved_once, "JPEG", quality=second))))
    versions = np.array(versions)
    assert near_duplicates(np.r_[X, versions]).tolist() == [*range(30), *[0] * version_count]
    assert not near_duplicates(versions, other=X).any()


def make_frames(images, frame_count):
    frames = np.repeat(images, frame_count, 0)
    noise = np.random.default_rng(0).normal(0, 2, frames.shape)
    return (frames + noise).clip(0, 255).round().astype(np.uint8)


@pytest.mark.parametrize("frame_count", [2, 17, 40])
def test_noisy_frames_of_a_still_object_are_near_duplicates(frame_count):
    ids = near_duplicates(make_frames(make_scenes(20, 32), frame_count))
    assert ids.tolist() == np.repeat(np.arange(20), frame_count).tolist()


def test_small_defects_on_a_shared_background_are_distinct():
    X = make_frames(make_scenes(1, 32), 56)
    for image, (row, column) in zip(X[20:], np.ndindex(6, 6)):
        image[5 * row : 5 * row + 2, 5 * column : 5 * column + 2] += 30
    assert near_duplicates(X).tolist() == [0] * 20 + list(range(1, 37))


@pytest.mark.parametrize(
    "draw", [make_patterns, make_arrows, make_coloured_shapes, make_slanted_arrows, make_glyphs]
)
def test_drawings_of_one_class_are_distinct(draw):
    assert near_duplicates(draw((30, 30, 30))[0]).tolist() == list(range(90))


@pytest.mark.parametrize("convert", [np.asarray, lambda image: image])
@pytest.mark.parametrize("image_array", [make_scenes(1)[0], np.full((48, 48, 3), 90, np.uint8)])
def test_different_aspect_ratios_are_distinct(image_array, convert):
    sizes = [(60, 40), (40, 60), (48, 48), (54, 40), (91, 61)]
    X = [convert(Image.fromarray(image_array).resize(size)) for size in sizes]
    # With equal labels, a uniform 40×60 image is a quarter turn of a 60×40 one.
    assert near_duplicates(X, y=range(5)).tolist() == [0, 1, 2, 3, 0]


def test_plankton_images_are_distinct(data_directory):
    X = np.load(data_directory / "plankton_lt.npz")["X_train"]
    assert len(find_unscored_rows(X, 1500)) < 10


@pytest.fixture
def duplicated_data():
    X = make_scenes(30, 32)
    return np.concatenate([X, reencode_as_jpeg(X)]), np.tile(np.arange(30) % 3 == 0, 2)


def test_folds_do_not_split_duplicates(duplicated_data):
    table = compare_strategies(make_linear_classifier(augment=None), *duplicated_data, [{}])
    assert table["balanced_accuracy"].item() < 0.7 and not table.attrs["unscored_rows"]


def test_splitter_with_only_duplicate_test_rows_raises(duplicated_data):
    for cv in (KFold(2), PredefinedSplit(np.repeat([-1, 0], 30))):
        with pytest.raises(ValueError, match="near-duplicate of a training image"):
            compare_strategies(make_linear_classifier(), *duplicated_data, [{}], cv=cv)


def test_validation_split_does_not_split_duplicates(duplicated_data):
    recorder = BatchRecorder()
    make_linear_classifier(
        validation_fraction=0.4, max_epochs=1, augment=None, callbacks=[recorder]
    ).fit(*duplicated_data)
    train, valid = (
        np.concatenate([images for images, _ in part])
        for part in (recorder.train_, recorder.valid_)
    )
    assert np.abs(train[:, None] - valid).mean((2, 3, 4)).min() > 0.05


def test_weighted_voting_does_not_split_duplicates(duplicated_data):
    ensemble = BalancedEnsembleClassifier(make_linear_classifier(max_epochs=1), 2, "weighted").fit(
        *duplicated_data
    )
    trained = np.isin(np.arange(60), np.concatenate(ensemble.estimators_samples_))
    assert not trained.all() and (trained[:30] == trained[30:]).all()


def test_validation_duplicates_of_x_are_not_scored(duplicated_data):
    (X, y), clf = duplicated_data, make_linear_classifier(max_epochs=1)
    clf.fit(X[:20], y[:20], X_val=X[50:], y_val=y[50:])
    with pytest.warns(UserWarning, match="2 of the 12 images in X_val are near.*rows 0, 1 "):
        clf.fit(X[:20], y[:20], X_val=X[48:], y_val=y[48:])
    assert sum(batch.get("valid_batch_size", 0) for batch in clf.history_[-1]["batches"]) == 10
    with pytest.raises(ValueError, match="Every image in X_val"):
        clf.fit(X[:20], y[:20], X_val=X[:5], y_val=y[:5])


@pytest.mark.parametrize(
    "run",
    [
        lambda clf, X, y: clf.fit(X, y, sample_weight=np.arange(60) > 0),
        lambda clf, X, y: BalancedEnsembleClassifier(clf, 1).fit(X, y),
        lambda clf, X, y: compare_strategies(clf, X, y, [{}], cv=2),
    ],
    ids=["fit", "ensemble", "compare_strategies"],
)
def test_conflicting_labels_warn_once(duplicated_data, run):
    X, y = duplicated_data
    y[34] = True
    with pytest.warns(UserWarning, match=r"two labels.*\(4, 34\)\..*False, True") as caught:
        run(make_linear_classifier(max_epochs=1), X, y)
    assert len(caught) == 1


def test_conflicting_labels_warn_for_large_files():
    X = make_scenes(3, 600)
    files = [*(encode_image(image, "JPEG") for image in X), encode_image(X[0])]
    with pytest.warns(UserWarning, match=r"two labels.*\(0, 3\)"):
        make_linear_classifier(max_epochs=1).fit(files, list("aabb"))


def apply_all_transforms(X):
    """Return the 8 flips and quarter turns of all the images, the untransformed ones first."""
    return np.concatenate([np.rot90(half, k, (1, 2)) for half in (X, X[:, ::-1]) for k in range(4)])


def test_flips_and_quarter_turns_are_near_duplicates():
    X = make_scenes(12, 32)
    versions, expected = reencode_as_jpeg(apply_all_transforms(X)), [*range(12)] * 8
    assert near_duplicates(versions).tolist() == expected
    assert near_duplicates(versions, y=np.array(expected) % 3).tolist() == expected
    assert near_duplicates(versions, other=X[:10]).tolist() == [*range(10), -1, -1] * 8


@pytest.mark.parametrize("size", [(60, 40), (400, 300)])
def test_quarter_turn_of_oblong_file_is_a_near_duplicate(size):
    X = [np.asarray(Image.fromarray(image).resize(size)) for image in make_scenes(4)]
    files = [encode_image(image, "JPEG") for image in (*X, np.rot90(X[1]), X[2][::-1])]
    assert near_duplicates(files).tolist() == [0, 1, 2, 3, 1, 2]
    assert near_duplicates(np.array([*X, X[3][::-1, ::-1]])).tolist() == [0, 1, 2, 3, 3]


def test_classes_that_differ_by_a_transform_are_distinct():
    X, y = apply_all_transforms(make_scenes(5, 32)), np.arange(40) // 5
    for labels in (y, y.astype(str), np.eye(8)[y]):
        assert near_duplicates(X, y=labels).tolist() == list(range(40))
    assert (near_duplicates(X[5:], X[:5], y=y[5:], y_other=y[:5]) == -1).all()
    # The warning about conflicting labels is an error in this module.
    make_linear_classifier(max_epochs=1).fit(X, y)
    ids = near_duplicates(np.r_[X, reencode_as_jpeg(X)], y=np.r_[y, y])
    assert ids.tolist() == [*range(40)] * 2


def test_validation_split_does_not_split_flipped_images():
    X, recorder = make_scenes(20, 32), BatchRecorder()
    clf = make_linear_classifier(
        validation_fraction=0.4, max_epochs=1, augment=None, callbacks=[recorder]
    )
    clf.fit(np.r_[X, X[:, :, ::-1]], np.arange(40) % 2)
    train, valid = (
        {np.sort(image, axis=None).tobytes() for images, _ in part for image in images}
        for part in (recorder.train_, recorder.valid_)
    )
    assert valid and not train & valid


def test_invalid_labels_raise():
    X = make_scenes(3)
    with pytest.raises(ValueError, match="y must have 3 rows"):
        near_duplicates(X, y=[0, 1])
    with pytest.raises(ValueError, match="both y and y_other"):
        near_duplicates(X, X, y=[0, 1, 2])


@pytest.mark.parametrize("convert", [np.array, lambda X: list(map(encode_image, X))])
def test_faint_small_defects_in_large_images_are_distinct(convert):
    X = np.repeat(make_scenes(1, 512)[..., 0], 9, axis=0)
    for index, image in enumerate(X[2:8], 1):
        image[70 * index : 70 * index + 6, 101:107] += 5
    X[8] = X[7]
    assert near_duplicates(convert(X)).tolist() == [0, 0, 1, 2, 3, 4, 5, 6, 6]


def test_jpeg_ringing_in_large_image_is_not_a_defect():
    rng, drawing = np.random.default_rng(0), Image.new("RGB", (512, 512), "white")
    for _ in range(3):
        circle = (*rng.uniform(100, 400, 2), rng.uniform(30, 90))
        ImageDraw.Draw(drawing).regular_polygon(circle, 5, rng.uniform(0, 90), None, "black", 3)
    jpeg = encode_image(np.asarray(drawing), "JPEG", quality=75)
    assert near_duplicates([drawing, jpeg]).tolist() == [0, 0]
