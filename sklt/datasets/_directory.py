"""The image files below a directory, and their labels if its subdirectories are classes."""

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.utils import Bunch

from .._images import PLUGIN_EXTENSIONS
from .._utils.params import format_items
from ._masks import check_no_mask_directory

# Pillow registers these extensions, but they denote data, video or documents.
_NON_IMAGE_EXTENSIONS = {".bufr", ".eps", ".grib", ".h5", ".hdf", ".mpeg", ".mpg", ".pdf", ".ps"}
# Sidecar files. Any other skipped file may be an image, and causes a warning.
_SIDECAR_FILE = re.compile(
    r"(\.(aae|csv|db|docx?|html?|ini|ipynb|json|jsonl|log|md|pdf|py|tsv|txt|xlsx?|xml|xmp|ya?ml)"
    r"|^readme|^licen[cs]e)$"
)
_SPLIT_NAME = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id|idation)?|(dev|eval|holdout))"
    r"[-_ ]?(?:set|data|dataset|split|images|imgs|dir|\d+)?$"
)
_OTHER_FILES = "files of other types (to read them, pass extensions=, and loader= if necessary)"
_SYSTEM_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


def load_image_folder(
    folder: str | os.PathLike[str],
    *,
    extensions: Collection[str] | None = None,
    return_X_y: bool = False,
) -> Any:
    """List the images in a directory that has one subdirectory for each class.

    Nothing is decoded. Hidden files and documents are ignored. A warning counts other skipped
    files, and names symlinks into another class. A directory of splits, such as `train` and
    `test`, is an error, and so is a subdirectory of masks with the file names of the classes.

    Parameters
    ----------
    folder : path
        The parent of the class directories.
    extensions : collection of str or None, default=None
        The file extensions to include, such as `[".dcm"]` for use with `loader=`.
        None includes every image format that Pillow supports.
    return_X_y : bool, default=False
        Return `(X, y)` instead of a `Bunch`.

    Returns
    -------
    Bunch
        `X` (absolute paths), `y` (directory names) and `class_names`.
    """
    walker = _DirectoryWalker(folder, extensions)
    root, paths_by_class = walker.root, walker.list_images_by_class()
    _check_no_split_directories(root, paths_by_class)
    check_no_mask_directory(root, paths_by_class)
    X = np.array([path for paths in paths_by_class.values() for path in paths], dtype=object)
    if not len(X):
        raise ValueError(
            f"No images in the subdirectories of {root}. Expected one subdirectory for each "
            "class, as in photos/cat/1.jpg; for other file types, pass extensions=. "
            f"Skipped files: {walker.describe_skipped_files() or 'none'}."
        )
    empty = [name for name, paths in paths_by_class.items() if not paths]
    unlabelled = [e.name for e in _list_entries(root) if e.is_file() and walker.is_image(e.name)]
    _warn_skipped_paths(_OTHER_FILES, walker.describe_skipped_files())
    _warn_skipped_paths("symlinks to a parent or another class", format_items(walker.skipped_links))
    _warn_skipped_paths("class directories without images", format_items(empty))
    _warn_skipped_paths("images outside the class directories", format_items(unlabelled))

    # macOS stores names with decomposed accents (NFD), but typed labels are NFC.
    names = [unicodedata.normalize("NFC", name) for name in paths_by_class]
    y = np.repeat(names, [len(paths) for paths in paths_by_class.values()])
    return (X, y) if return_X_y else Bunch(X=X, y=y, class_names=np.unique(y))


def list_images(
    directory: str | os.PathLike[str], *, extensions: Collection[str] | None = None
) -> np.ndarray:
    """List the images below a directory, at any depth, by the rules of `load_image_folder`.

    Parameters
    ----------
    directory : path
    extensions : collection of str or None, default=None
        As in `load_image_folder`.

    Returns
    -------
    ndarray of str
        The sorted absolute paths; empty if there is no image.
    """
    walker = _DirectoryWalker(directory, extensions)
    paths = sorted(walker.iter_images(walker.root, walker.root, set()))
    _warn_skipped_paths(_OTHER_FILES, walker.describe_skipped_files())
    _warn_skipped_paths("symlinks to a parent directory", format_items(walker.skipped_links))
    return np.array(paths, dtype=object)


class _DirectoryWalker:
    """Lists image files. Symlinks are followed, but never to a parent or into another class."""

    def __init__(self, root: str | os.PathLike[str], extensions: Collection[str] | None) -> None:
        self.root = Path(root).expanduser().absolute()
        if extensions is None:
            # Formats that need a plug-in are listed, so that fit reports them.
            supported = Image.registered_extensions().keys() - _NON_IMAGE_EXTENSIONS
            extensions = [*supported, *PLUGIN_EXTENSIONS]
        names = [extensions] if isinstance(extensions, str) else extensions
        self._suffixes = tuple("." + name.lower().lstrip(".") for name in names)
        self.skipped_links: list[str] = []
        self._skipped_extensions: Counter[str] = Counter()
        self._owners = {self.root.resolve(): self.root}

    def is_image(self, name: str) -> bool:
        return name.lower().endswith(self._suffixes)

    def list_images_by_class(self) -> dict[str, list[str]]:
        directories = [Path(entry.path) for entry in _list_entries(self.root) if entry.is_dir()]
        self._owners = {path.resolve(): path for path in directories if not path.is_symlink()}
        for link in filter(Path.is_symlink, directories):
            if self._should_follow_link(link, link):
                self._owners[link.resolve()] = link
        classes = sorted(self._owners.values(), key=lambda path: path.name)
        return {path.name: list(self.iter_images(path, path, set())) for path in classes}

    def iter_images(self, directory: Path, owner: Path, visited: set[Path]) -> Iterator[str]:
        # A second path to one directory would repeat its files, or recurse forever.
        if directory.resolve() in visited:
            return
        visited.add(directory.resolve())
        for entry in _list_entries(directory):
            if entry.is_symlink() and not self._should_follow_link(Path(entry.path), owner):
                continue
            if entry.is_dir():
                yield from self.iter_images(Path(entry.path), owner, visited)
            elif self.is_image(entry.name):
                yield entry.path
            elif not _SIDECAR_FILE.search(entry.name.lower()):
                self._skipped_extensions[Path(entry).suffix.lower() or "without extension"] += 1

    def _should_follow_link(self, link: Path, owner: Path) -> bool:
        target = link.resolve()
        owners = {self._owners.get(path, owner) for path in (target, *target.parents)}
        roots = (self.root.resolve(), *self._owners) if target.is_dir() else ()
        if owners != {owner} or any(root.is_relative_to(target) for root in roots):
            self.skipped_links.append(str(link))
            return False
        return True

    def describe_skipped_files(self) -> str:
        return ", ".join(f"{n} {name}" for name, n in self._skipped_extensions.most_common(10))


def _list_entries(directory: Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible = [e for e in entries if not e.name.startswith(".") and e.name not in _SYSTEM_NAMES]
    return sorted(visible, key=lambda entry: entry.name)


def _check_no_split_directories(root: Path, paths_by_class: dict[str, list[str]]) -> None:
    """Raise if the subdirectories are splits. A class may be named "train", or be nested."""
    classes = {name: paths for name, paths in paths_by_class.items() if paths}
    splits = {name: m.lastindex or 0 for name in classes if (m := _SPLIT_NAME.search(name.lower()))}
    nested = [name for name in splits if any(Path(p).parent != root / name for p in classes[name])]
    evidence = [bool(nested), len(set(splits.values())) > 1, len(splits) == len(classes)]
    if sum(evidence) >= 2:
        example = root / min(nested or splits, key=lambda name: splits[name])
        raise ValueError(
            f"The subdirectories of {root} are splits ({format_items(splits)}), not classes. "
            f"Pass the directory that has one subdirectory for each class, such as {example}."
        )


def _warn_skipped_paths(description: str, items: str) -> None:
    if items:
        warnings.warn(f"Skipped {description}: {items}.", stacklevel=3)
