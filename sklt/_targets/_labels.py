"""Validation and encoding of class labels."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from .._utils.params import format_items, to_host


class DataWarning(UserWarning):
    """The data can be used, but probably contains an error."""


def check_labels(y: Any, n_rows: int | None = None, name: str = "y") -> np.ndarray:
    """Return `y` as a 1-D array with one class label for each row."""
    if y is None:
        raise ValueError(f"This requires {name} to be passed, but the target y is None.")
    try:
        labels = np.asarray(to_host(y))
    except ValueError:
        raise _make_multilabel_error(f"{name} has lists of labels") from None
    if sparse.issparse(y) or (labels.ndim == 2 and labels.shape[1] > 1):
        raise _make_multilabel_error(f"{name} has shape {getattr(y, 'shape', labels.shape)}")
    if labels.dtype == object and any(map(is_collection, labels.flat)):
        raise _make_multilabel_error(f"{name} has lists of labels")
    labels = column_or_1d(labels, warn=True)
    if n_rows is not None and len(labels) != n_rows:
        raise ValueError(
            f"Inconsistent numbers of samples: {n_rows} rows of images, "
            f"but {len(labels)} labels in {name}."
        )
    if labels.dtype.kind in "OUf":
        # From `y` itself: among strings, numpy turns NaN into the label "nan".
        values = y if isinstance(y, list | tuple) else labels.tolist()
        blank = [row for row, label in enumerate(values) if is_blank(label)]
        if blank:
            raise ValueError(
                f"{name} has blank, missing or NaN labels at positions "
                f"{format_items(blank)}. Label those rows or remove them."
            )
    if labels.dtype == object:
        labels = unify_label_type(labels, name)
    with warnings.catch_warnings():
        # Many classes of few rows are normal in a long tail, not a sign of regression.
        warnings.filterwarnings("ignore", "The number of unique classes")
        check_classification_targets(labels)
    return labels


def find_classes(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of training labels, and each label's class index."""
    classes, codes = np.unique(labels, return_inverse=True)
    names = classes.tolist()
    if len(names) < 2:
        found = f"only one class, {format_items(names)}" if names else "no rows"
        raise ValueError(f"y has {found}; a classifier needs at least two classes.")
    check_spelling(names, "y")
    negative = [name for name in names if str(name).startswith("-")]
    # Two classes are often -1 and 1.
    if negative in ([-1], ["-1"]) and len(names) > 2:
        warnings.warn(
            "y has the label -1, which is trained as a class. If it marks unlabelled "
            "images, remove those rows.",
            DataWarning,
            stacklevel=2,
        )
    return classes, codes


def check_spelling(names: list[Any], name: str) -> None:
    """Raise if distinct labels differ only by whitespace, and warn if only by case."""
    _check_whitespace(names, name)
    _warn_case_variants(_find_spelling_variants(names, str.casefold), name)


def check_labels_match(labels: Iterable[Any], classes: Iterable[Any], name: str = "y") -> None:
    """Raise if labels differ from `classes` in type or spelling. New classes are allowed."""
    observed, known = (list(dict.fromkeys(np.asarray(v).tolist())) for v in (labels, classes))
    unseen = set(observed).difference(known)
    all_labels = list(dict.fromkeys(known + observed))
    _check_whitespace(all_labels, name)
    if len(unseen) == len(observed):
        raise ValueError(
            f"No label in {name} ({format_items(observed, 5)}) is one of the classes "
            f"({format_items(known, 5)}). Pass labels of the same type and spelling as in training."
        )
    case_variants = _find_spelling_variants(all_labels, str.casefold)
    _warn_case_variants([variants for variants in case_variants if unseen & {*variants}], name)


def encode_labels(y: np.ndarray, classes: np.ndarray, name: str) -> np.ndarray:
    """Return the index in `classes` of each label."""
    label_to_code = {label: code for code, label in enumerate(classes.tolist())}
    unknown = [label for label in np.unique(y).tolist() if label not in label_to_code]
    if unknown:
        _check_whitespace([*label_to_code, *unknown], name)
        raise ValueError(
            f"{name} has classes that are not in the training data: {format_items(unknown)}."
        )
    return np.array([label_to_code[label] for label in y.tolist()], dtype=np.int64)


def align_columns(
    columns: np.ndarray, model_classes: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """Return a column for each of `classes`, with zeros for those that a model never saw."""
    aligned = np.zeros((len(columns), len(classes)))
    aligned[:, np.searchsorted(classes, model_classes)] = columns
    return aligned


def _make_multilabel_error(problem: str) -> ValueError:
    return ValueError(
        f"{problem}, but one label per image is required. For multi-label targets, use "
        "LongTailImageTagger. For one-hot rows, pass y.argmax(1)."
    )


def is_collection(value: Any) -> bool:
    """Return whether a value holds several labels, as opposed to being one."""
    if isinstance(value, str | bytes | Mapping):
        return False
    return isinstance(value, Collection) and getattr(value, "ndim", 1) > 0


def is_blank(label: Any) -> bool:
    if isinstance(label, str):
        return not label.strip()
    # NaN differs from itself, and pandas' NA gives NA.
    is_equal = label == label
    return label is None or not (isinstance(is_equal, bool | np.bool_) and is_equal)


def unify_label_type(labels: np.ndarray, name: str) -> np.ndarray:
    """Return an object column of strings as it is, and one of numbers as numbers."""
    examples = {isinstance(label, str): label for label in labels}
    if len(examples) > 1:
        raise ValueError(
            f"{name} mixes strings and other labels, such as {examples[True]!r} and "
            f"{examples[False]!r}. Convert them to one type, for example with {name}.astype(str)."
        )
    return labels if True in examples else np.array(labels.tolist())


def _find_spelling_variants(
    names: list[Any], normalize: Callable[[str], str]
) -> list[tuple[str, ...]]:
    """Return the sets of distinct names that `normalize` makes equal."""
    by_key: dict[str, list[str]] = {}
    for name in names:
        if isinstance(name, str):
            by_key.setdefault(normalize(name), []).append(name)
    return [tuple(variants) for variants in by_key.values() if len(variants) > 1]


def _check_whitespace(names: list[Any], name: str) -> None:
    if variants := _find_spelling_variants(names, lambda label: " ".join(label.split())):
        raise ValueError(
            f"Labels differ only by spaces: {format_items(variants, 5)}. Normalise the "
            f"whitespace, for example with [' '.join(label.split()) for label in {name}]."
        )


def _warn_case_variants(variants: list[tuple[str, ...]], name: str) -> None:
    if variants:
        warnings.warn(
            f"Labels differ only by case, and are separate classes: {format_items(variants, 5)}. "
            f"If they are one class, normalise their case in {name}.",
            DataWarning,
            stacklevel=2,
        )
