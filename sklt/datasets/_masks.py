"""Detecting a directory of per-image annotations beside the class directories."""

import os
import re
from collections import defaultdict
from pathlib import Path

_MASK_WORDS = r"mask|label|annotation|segmentation|seg|gt|ground[-_ ]?truth"
_MASK_DIRECTORY = re.compile(rf"(?:^|[-_ ])({_MASK_WORDS})s?$")
_MASK_SUFFIX = re.compile(rf"[-_ .](?:{_MASK_WORDS})$")
# The fraction of a directory's files that must correspond to images of the other classes.
_MIN_REPEATED_FRACTION = 0.9


def check_no_mask_directory(root: Path, paths_by_class: dict[str, list[str]]) -> None:
    """Raise if a subdirectory of `root` repeats the file names of the others."""
    classes_by_stem = defaultdict(set)
    for name, paths in paths_by_class.items():
        for path in paths:
            classes_by_stem[_get_stem(path)].add(name)
    for name, paths in paths_by_class.items():
        owners = _find_annotated_classes(root / name, paths, classes_by_stem)
        is_nested = any((root / name / owner).is_dir() for owner in owners)
        if is_nested or len(owners) > 1 or (owners and _has_mask_name(name, list(paths_by_class))):
            raise ValueError(
                f"{root / name} repeats the file names of {min(owners)!r}, as a directory of "
                f"masks does, so it is not a class. Move it out of {root}; if it is a class, "
                "rename its files."
            )


def _find_annotated_classes(
    directory: Path, paths: list[str], classes_by_stem: dict[str, set[str]]
) -> set[str]:
    """Return the other classes in which the files of `directory` each identify one image."""
    owners, prefix_length = [], len(str(directory)) + 1
    for path in paths:
        classes = classes_by_stem[_get_stem(path)]
        subdirectory = path[prefix_length:].partition(os.sep)[0]
        if subdirectory != directory.name and subdirectory in classes:
            owners.append(subdirectory)
        elif len(classes) > 2:
            # Classes that number their files independently all share names such as 0.png.
            return set()
        else:
            owners += classes - {directory.name}
    return set(owners) if len(owners) >= _MIN_REPEATED_FRACTION * len(paths) else set()


def _has_mask_name(name: str, class_names: list[str]) -> bool:
    """Return whether `name` means annotations. Beside "no_mask", "mask" is a class."""
    match = _MASK_DIRECTORY.search(name.lower())
    return match is not None and sum(match[1] in other.lower() for other in class_names) == 1


def _get_stem(path: str) -> str:
    return _MASK_SUFFIX.sub("", os.path.splitext(os.path.basename(path))[0].lower())
