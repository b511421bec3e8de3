"""Directory layouts: splits, masks, symlinks and other file types."""

import warnings
from pathlib import Path

import pytest

from sklt.datasets import list_images, load_image_folder


def make_tree(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train/a/1.png train/b/1.png test/a/1.png", "train"),
        ("Training/a/1.png val/a/1.png extra/1.png", "Training"),
        ("seg_train/a/1.png seg_test/1.png", "seg_train"),
        ("train/a/1.png train/b/1.png", "train"),
    ],
)
def test_split_directories_raise(tmp_path, names, expected):
    make_tree(tmp_path, names)
    with pytest.raises(ValueError, match="splits") as error:
        load_image_folder(tmp_path)
    assert str(tmp_path / expected) in str(error.value)


def test_class_named_train_is_accepted(tmp_path):
    make_tree(tmp_path, "train/steam/1.png car/old/1.png test_tube/1.png")
    assert load_image_folder(tmp_path).y.tolist() == ["car", "test_tube", "train"]


def test_skipped_files_are_counted_in_warning(tmp_path):
    make_tree(tmp_path, "a/1.png a/notes.txt a/Thumbs.db b/1.png")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load_image_folder(tmp_path)
    make_tree(tmp_path, "a/2.dcm b/2.DCM b/3.cr2")
    with pytest.warns(UserWarning, match=r"2 \.dcm, 1 \.cr2"):
        assert len(load_image_folder(tmp_path).X) == 2


def test_symlinks_into_other_classes_are_skipped(tmp_path):
    make_tree(tmp_path, "set/train/a/1.png set/train/b/2.png set/test/b/3.png far/4.png c/5.png")
    root = tmp_path / "set" / "train"
    links = {"a/up": "set", "a/b": "set/train/b", "all": "set", "a/more": "far", "c": "c"}
    for link, target in links.items():
        (root / link).symlink_to(tmp_path / target)
    with pytest.warns(UserWarning, match="links"):
        X, y = load_image_folder(root, return_X_y=True)
    assert [label + Path(path).stem for path, label in zip(X, y)] == ["a1", "a4", "b2", "c5"]


def create_files(directory, stems_by_directory):
    for name, stems in stems_by_directory.items():
        (directory / name).mkdir(parents=True)
        for stem in stems.split():
            (directory / name / f"{stem}.png").touch()


@pytest.mark.parametrize(
    "layout, name",
    [
        ({"good": "0 1", "dent": "0 1", "rust": "0 1", "mask/dent": "0 1"}, "mask"),
        ({"good": "0 1", "dent": "0 1", "truth/dent": "0_mask 1_mask"}, "truth"),
        ({"good": "a b c", "dent": "d e", "rust": "f", "outlines": "d e f"}, "outlines"),
        ({"good": "a b", "dent": "c d", "masks": "c d"}, "masks"),
    ],
)
def test_mask_directory_raises(tmp_path, layout, name):
    create_files(tmp_path, layout)
    with pytest.raises(ValueError, match=f"{name} repeats the file names of 'dent'"):
        load_image_folder(tmp_path)


@pytest.mark.parametrize(
    "layout",
    [
        {"cat": "0 1", "dog": "0 1"},
        {"mask": "0 1", "no_mask": "0 1"},
        {"hat": "0 1 2", "mask": "0 1 2", "scarf": "0"},
        {"hat": "a b", "mask": "c d"},
    ],
)
def test_repeated_file_names_across_classes_are_accepted(tmp_path, layout):
    create_files(tmp_path, layout)
    assert load_image_folder(tmp_path).class_names.tolist() == list(layout)


def test_list_images_is_sorted_and_recursive(tmp_path):
    make_tree(tmp_path, "z.JPG train/b/1.png test/2.png .cache/3.png __MACOSX/4.png a.txt 5.dcm")
    (tmp_path / "train" / "loop").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match=r"1 \.dcm"), pytest.warns(UserWarning, match="loop"):
        paths = list_images(tmp_path)
    assert paths.tolist() == [str(tmp_path / p) for p in ("test/2.png", "train/b/1.png", "z.JPG")]
    assert len(list_images(tmp_path / "train" / "b", extensions="png")) == 1
    (tmp_path / "empty").mkdir()
    assert len(list_images(tmp_path / "empty")) == 0
