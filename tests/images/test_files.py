import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from imblearn.pipeline import make_pipeline
from PIL import Image
from sklearn.model_selection import GridSearchCV
from torchvision.datasets import ImageFolder

from sklt.datasets import check_images, load_image_folder
from sklt.preprocessing import ImageFlattener
from sklt.samplers import OverSampler

from ..helpers.drawings import make_patterns, write_class_directories
from ..helpers.estimators import FailOnTrainBegin, have_same_probabilities, make_linear_classifier


@pytest.fixture
def paths(tmp_path, train):
    return write_class_directories(tmp_path, *train)


def decode_files(items, size=32):
    """Return the files decoded to RGB in 0–255."""
    items = [*items, Image.new("RGB", (4, 4))]
    return 255 * ImageFlattener(size).fit_transform(items)[:-1].reshape(
        len(items) - 1, size, size, 3
    )


CONTAINERS = {
    "list": list,
    "Paths": lambda paths: [Path(path) for path in paths],
    "array": np.array,
    "numpy strings": lambda paths: list(np.array(paths)),
    "column": lambda paths: np.array(paths, dtype=object)[:, None],
    "shuffled Series": lambda paths: pd.Series(paths, index=np.arange(len(paths))[::-1]),
    "DataFrame": lambda paths: pd.DataFrame({"file": paths}),
    "PIL": lambda paths: [Image.open(path) for path in paths],
    "PIL Series": lambda paths: pd.Series(np.fromiter(map(Image.open, paths), dtype=object)),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_fit_on_files_equals_fit_on_arrays(train, paths, container):
    X, y = CONTAINERS[container](paths), pd.Series(train[1])
    clf, expected = (
        make_linear_classifier(max_epochs=2).fit(X, y),
        make_linear_classifier(max_epochs=2).fit(*train),
    )
    np.testing.assert_allclose(clf.predict_proba(X), expected.predict_proba(train[0]), atol=1e-6)
    assert have_same_probabilities(clf, expected, train[0], 1e-6)
    pipeline = make_pipeline(OverSampler(random_state=0), make_linear_classifier(max_epochs=3))
    assert (
        GridSearchCV(pipeline, {"oversampler__random_state": [0]}, cv=2, refit=False)
        .fit(X, y)
        .best_score_
        > 0.9
    )


def test_streamed_fit_equals_in_memory_fit(train, paths):
    params = {"sampler": "sqrt", "max_epochs": 3, "validation_fraction": 0.2}
    with sklearn.config_context(working_memory=train[0].nbytes / 10 / 2**20):
        streamed = make_linear_classifier(**params).fit(paths, train[1]).predict_proba(paths)
    np.testing.assert_allclose(
        streamed,
        make_linear_classifier(**params).fit(paths, train[1]).predict_proba(paths),
        atol=1e-5,
    )


def test_load_image_folder_handles_unicode_nesting_and_system_files(tmp_path):
    names = [
        "a.JPG",
        "b.jpeg",
        "c.webp",
        "d.tif",
        "e.bmp",
        "f.ppm",
        "é t é.png",
        "猫.png",
        "deep/er/g.png",
    ]
    system_files = [
        ".DS_Store",
        "Thumbs.db",
        "._a.jpg",
        "notes.txt",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/a.png",
    ]
    for label in ("cafe\u0301", "狗 dog"):
        for name in names + system_files:
            for file in {
                tmp_path / label / name,
                tmp_path / name if name in system_files else tmp_path / label / name,
            }:
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (9, 7)).save(file) if name in names else file.write_text("junk")
    (tmp_path / "狗 dog" / "loop").symlink_to(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.warns(UserWarning, match="'empty'"):
        data = load_image_folder(tmp_path)
    assert data.y.tolist() == ["café"] * 9 + ["狗 dog"] * 9
    assert data.class_names.tolist() == ["café", "狗 dog"]
    assert check_images(data.X)[0].all()
    with pytest.raises(ValueError, match="one subdirectory for each class"):
        load_image_folder(tmp_path / "empty")


def test_test_directory_may_omit_a_class(tmp_path, paths):
    clf = make_linear_classifier().fit(*load_image_folder(tmp_path, return_X_y=True))
    shutil.rmtree(tmp_path / "0")
    assert clf.score(*load_image_folder(tmp_path, return_X_y=True)) == 1


def test_exif_orientations_are_applied(data_directory):
    files = sorted((data_directory / "formats" / "exif_orientation").glob("*.jpg"))
    for items in (files, [Image.open(file) for file in files]):
        images = decode_files(items)
        assert len(images) == 8 and np.abs(images - images[0]).mean(axis=(1, 2, 3)).max() < 3
    height, width, _ = ImageFlattener().fit(files[4:]).image_shape_
    assert height > width


def test_pngsuite_is_decoded(data_directory):
    files = {file.stem: file for file in (data_directory / "formats" / "pngsuite").glob("*.png")}
    images = dict(zip(files, decode_files(files.values())))
    for name in (name for name in files if name.startswith("basi")):
        np.testing.assert_array_equal(images[name], images[name.replace("basi", "basn")])
    ramp = np.asarray(Image.open(files["basn0g16"])) / 257
    np.testing.assert_allclose(images["basn0g16"][..., 0], ramp, atol=0.01)
    for name in (
        "tbbn0g04",
        "tbbn2c16",
        "tbbn3p08",
        "tbrn2c08",
        "tbwn0g16",
        "tp1n3p08",
        "basn6a08",
        "basn4a16",
    ):
        assert images[name][0, 0].tolist() == pytest.approx([255] * 3), name


@pytest.mark.parametrize(
    ("mode", "ending"),
    [
        ("L", ".png"),
        ("P", ".gif"),
        ("CMYK", ".jpg"),
        ("RGBA", ".png"),
        ("LA", ".png"),
        ("I;16", ".png"),
        ("I;16", ".tif"),
        ("I;16", ".pgm"),
    ],
)
def test_all_modes_decode_to_the_same_pixels(tmp_path, mode, ending):
    ramp = np.tile(np.linspace(0, 255, 90).astype(np.uint8), (50, 1))
    image = (
        Image.fromarray(ramp.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(ramp).convert(mode)
    )
    (image.convert("I") if ending == ".pgm" else image).save(tmp_path / f"a{ending}")
    expected, actual = decode_files(
        [Image.fromarray(ramp).resize((40, 70)), tmp_path / f"a{ending}"]
    )
    np.testing.assert_allclose(actual, expected, atol=4)


@pytest.mark.parametrize("factor", [1, 16])
def test_low_range_16_bit_files_equal_arrays(tmp_path, factor):
    X, y = make_patterns(shape=(8, 8))
    X = X.astype(np.uint16) * factor
    paths = write_class_directories(tmp_path, X, y)
    on_files, on_arrays = make_linear_classifier().fit(paths, y), make_linear_classifier().fit(X, y)
    X_val, y_val = make_patterns((8, 8, 8), shape=(8, 8), seed=1)
    X_val = write_class_directories(tmp_path / "valid", X_val.astype(np.uint16) * factor, y_val)
    validated = make_linear_classifier().fit(paths, y, X_val=X_val, y_val=y_val)
    assert validated.history_[-1, "valid_balanced_accuracy"] > 0.9
    assert have_same_probabilities(on_files, on_arrays, paths, 1e-5) and have_same_probabilities(
        on_files, on_arrays, X, 1e-5
    )


def write_16_bit_rgb_tiff(path):
    tags = [(256, 3, 1, 2), (257, 3, 1, 2), (258, 3, 3, 122), (259, 3, 1, 1), (262, 3, 1, 2)]
    tags += [(273, 4, 1, 128), (277, 3, 1, 3), (278, 3, 1, 2), (279, 4, 1, 24)]
    directory = b"".join(struct.pack("<HHII", *tag) for tag in tags)
    path.write_bytes(
        b"II*\0"
        + struct.pack("<IH", 8, 9)
        + directory
        + struct.pack("<I3H", 0, 16, 16, 16)
        + bytes(24)
    )


def write_png_header(path, side):
    def make_chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + make_chunk(header) + make_chunk(b"IDAT"))


@pytest.mark.parametrize("working_memory", [1024, 0.002])
def test_one_error_lists_all_unreadable_files(train, paths, working_memory):
    fitted = make_linear_classifier().fit(paths, train[1])
    Path(paths[80]).write_bytes(Path(paths[80]).read_bytes()[:150])
    with (
        sklearn.config_context(working_memory=working_memory),
        pytest.raises(ValueError, match="00080.png: .*truncated"),
    ):
        make_linear_classifier(callbacks=[FailOnTrainBegin()]).fit(paths, train[1])
    os.remove(paths[3])
    Path(paths[10]).write_bytes(b"")
    write_16_bit_rgb_tiff(Path(paths[20]))
    write_png_header(Path(paths[30]), 13_300)
    write_png_header(Path(paths[31]), 100_000)
    paths[40] = np.nan
    for call in (
        lambda: make_linear_classifier(callbacks=[FailOnTrainBegin()]).fit(paths, train[1]),
        lambda: fitted.predict(paths),
    ):
        with pytest.raises(
            ValueError, match="(?s)7 of 88.*00003.*00010.*00020.*00030.*row 40.*00080.*check_images"
        ):
            call()
    readable, reasons = check_images(paths)
    assert np.flatnonzero(~readable).tolist() == [3, 10, 20, 30, 31, 40, 80]
    assert (
        "loader=" in reasons[20] and "175,000,000" in reasons[30] and "175,000,000" in reasons[31]
    )


@pytest.mark.filterwarnings("error")
def test_100_megapixel_image_is_accepted(tmp_path):
    limit = Image.MAX_IMAGE_PIXELS
    Image.new("L", (10_000, 10_000), 200).save(tmp_path / "large.jpg")
    np.testing.assert_allclose(decode_files([tmp_path / "large.jpg"]), 200, atol=1)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_single_path_raises(train, paths):
    with pytest.raises(ValueError, match="Pass a list"):
        make_linear_classifier().fit(paths, train[1]).predict(paths[0])


def test_torch_dataset_error_shows_conversion(tmp_path, paths):
    dataset = ImageFolder(tmp_path)
    with pytest.raises(TypeError, match=r"X, y = zip\(\*dataset.samples\)"):
        make_linear_classifier().fit(dataset)
    for pairs in (dataset.samples, dataset):
        X, y = zip(*pairs)
        assert make_linear_classifier().fit(X, y).score(X, y) == 1


def test_custom_loader_reads_multiband_files(tmp_path):
    X, y = make_patterns(shape=(13, 8, 8))
    for row, (image, label) in enumerate(zip(X.astype(np.uint16) * 16, y)):
        (tmp_path / str(label)).mkdir(exist_ok=True)
        np.save(
            tmp_path / str(label) / f"{row}.npy",
            image.repeat(1 + (row % 7 == 0), axis=1).repeat(1 + (row % 7 == 0), axis=2),
        )
    paths, names = load_image_folder(tmp_path, extensions=["npy"], return_X_y=True)
    assert make_linear_classifier(loader=np.load).fit(paths, names).score(paths, names) == 1
    np.save(paths[1], np.zeros((5, 8, 8)))
    with pytest.raises(ValueError, match="5 channels"):
        make_linear_classifier(loader=np.load).fit(paths, names)
    os.remove(paths[1])
    assert np.flatnonzero(~check_images(paths, np.load)[0]).tolist() == [1]
