"""Parsing of every multi-label format into one sparse indicator matrix."""

import re
from collections import Counter
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse

from .._utils.params import format_items, to_host
from ._labels import check_spelling, is_blank, is_collection, unify_label_type

_BINARY_STRINGS = {
    **dict.fromkeys(["0", "0.0", "false", "no"], 0),
    **dict.fromkeys(["1", "1.0", "true", "yes"], 1),
}
# In order of precedence: a tag's own name may contain the later ones.
_DELIMITERS = "|;\t,+/"
NAN_HINT = "NaN marks an unknown label. If it means an absent tag, replace it with 0."


def is_multilabel_target(y: Any) -> bool:
    """Return whether `y` is multi-label, as opposed to one label per row, which may be one-hot."""
    if sparse.issparse(y):
        return True
    y = to_host(y)
    if not hasattr(y, "shape") or len(y.shape) < 2:
        # Only objects can be collections, and looking at each row is slow.
        kind = getattr(getattr(y, "dtype", None), "kind", "O")
        rows = list(y) if isinstance(y, Collection) and kind == "O" else []
        if not any(map(is_collection, rows)):
            return False
        if not all(isinstance(row, Collection) and len(row) == len(rows[0]) for row in rows):
            return True
        y = [list(row) for row in rows]
    values = np.asarray(y)
    is_one_hot = values.dtype.kind in "biuf" and (values.sum(1) == 1).all()
    return values.shape[1] > 1 and not is_one_hot


def read_tags(y: Any, n_rows: int | None, name: str) -> tuple[np.ndarray | None, sparse.csr_array]:
    """Return the tags' names, or None for a bare matrix, and the N×K matrix, with NaN."""
    if y is None:
        raise ValueError(f"This requires {name} to be passed, but the target y is None.")
    y, names = to_host(y), None
    if hasattr(y, "columns"):
        names = list(y.columns)
        y = y.sparse.to_coo() if hasattr(y, "sparse") else np.asarray(y)
    if not sparse.issparse(y):
        y = _unpack_rows(y, name)
    if isinstance(y, list):
        names, matrix = _parse_lists(y, name)
    else:
        matrix = _parse_matrix(y, name)
    if n_rows is not None and matrix.shape[0] != n_rows:
        raise ValueError(
            f"Inconsistent numbers of samples: {n_rows} rows of images, "
            f"but {matrix.shape[0]} rows of tags in {name}."
        )
    return None if names is None else _check_tag_names(names, name), matrix


def _unpack_rows(y: Any, name: str) -> np.ndarray | list[Any]:
    """Return a matrix as an array, and anything else as a list with one entry for each row."""
    if hasattr(y, "shape"):
        y = np.asarray(y)
        if y.ndim == 2 and y.dtype.kind not in "biuf" and y.shape[1] == 1:
            y = y if isinstance(_parse_binary(y[0, 0]), Real) else y[:, 0]
        if y.ndim > 1 and y.dtype.kind not in "SUT":
            return y
    if not is_collection(y):
        raise TypeError(f"{name} must hold the tags of each image, got a {type(y).__name__}.")
    rows = [np.asarray(to_host(row)).tolist() if hasattr(row, "shape") else row for row in y]
    return np.array(rows, dtype=object) if _is_nested_matrix(rows) else rows


def _parse_binary(value: Any) -> Any:
    """Return 0 or 1 for a string that spells one, NaN for None or NA, or else `value`."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if isinstance(text, str):
        return _BINARY_STRINGS.get(text.strip().lower(), value)
    return np.nan if not is_collection(value) and is_blank(value) else value


def _is_nested_matrix(rows: list[Any]) -> bool:
    """Return whether equally long lists are a matrix's rows, and not lists of tag ids."""
    if not all(isinstance(row, list | tuple) and len(row) == len(rows[0]) > 0 for row in rows):
        return False
    values = {value for row in rows for value in row if not is_collection(value)}
    if not all(isinstance(value, Real | np.bool_) for value in values):
        if blanks := set(filter(is_blank, values)):
            return len(rows[0]) > 1 and values - blanks <= {0, 1}
        parsed = [_parse_binary(value) for value in values]
        # A list of tag names has no repeats, and a row of a matrix usually does.
        has_repeats = any(
            row.count(value) > 1
            for value in values
            if _parse_binary(value) in (0, 1)
            for row in rows
        )
        return set(parsed) <= {0, 1} or has_repeats or len(values) <= 2 < len(rows[0])
    are_tag_ids = all(isinstance(v, int | np.integer) and v >= 0 for v in values) and all(
        len(set(row)) == len(row) for row in rows
    )
    return values <= {0, 1} or not are_tag_ids


def _parse_matrix(y: Any, name: str) -> sparse.csr_array:
    hint = "A matrix of tags holds 1 where an image has the tag, 0 where not, and NaN if unknown."
    if y.ndim != 2:
        raise ValueError(f"{name} has shape {y.shape}. {hint}")
    if y.dtype == object:
        y = np.fromiter(map(_parse_binary, y.flat), object).reshape(y.shape)
        for value in y.flat:
            if not isinstance(value, Real | np.bool_):
                raise ValueError(f"{name} holds {value!r}. {hint}")
    if y.dtype in (object, np.float16):
        y = y.astype(np.float32)
    matrix = sparse.csr_array(y, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    is_unknown = np.isnan(matrix.data)
    if len(invalid := matrix.data[(matrix.data != 1) & ~is_unknown]):
        raise ValueError(f"{name} holds {format_items(np.unique(invalid).tolist(), 3)}. {hint}")
    if is_unknown.any() and matrix.nnz == np.prod(matrix.shape):
        raise ValueError(f"{name} has NaN but no 0, so it has no negative label. {NAN_HINT}")
    return matrix.astype(np.float32)


def _parse_lists(rows: list[Any], name: str) -> tuple[list[Any], sparse.csr_array]:
    if strings := [row for row in rows if isinstance(row, str | bytes)]:
        raise ValueError(_describe_unsplit_strings(list(map(str, strings)), name))
    if blank := [index for index, row in enumerate(rows) if not is_collection(row)]:
        if not any(is_blank(rows[index]) for index in blank):
            raise ValueError(
                f"{name} has single values such as {rows[blank[0]]!r}, but each image needs a "
                "list of tags or a row of 0s and 1s. For single-label y, use "
                "LongTailImageClassifier."
            )
        raise ValueError(
            f"{name} is missing at positions {format_items(blank)}. Pass an empty list for an "
            "image with no tag."
        )
    tags = [tag for row in rows for tag in row]
    if any(is_collection(tag) or is_blank(tag) for tag in tags):
        raise ValueError(
            f"{name} has blank, missing or nested tags. Each tag is a name or a number, and an "
            "image with no tag has an empty list."
        )
    names, columns = np.unique(
        unify_label_type(np.array(tags, dtype=object), name), return_inverse=True
    )
    if all(len(row) <= 1 for row in rows) and _has_joined_tags(names.tolist()):
        raise ValueError(_describe_unsplit_strings(names.tolist(), name, f"map(''.join, {name})"))
    row_indices = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
    counts = sparse.csr_array((np.ones(len(tags)), (row_indices, columns)), (len(rows), len(names)))
    return names.tolist(), (counts > 0).astype(np.float32)


def _find_delimiter(strings: list[str]) -> str | None:
    return next((char for char in _DELIMITERS if any(char in text for text in strings)), None)


def _has_joined_tags(names: list[Any]) -> bool:
    """Return whether a name, such as "fog|road", is a delimited list that has another name."""
    strings = [name for name in names if isinstance(name, str)]
    delimiter = _find_delimiter(strings)
    if delimiter is None:
        return False
    parts = (part for text in strings if delimiter in text for part in text.split(delimiter))
    return not set(strings).isdisjoint(part.strip() for part in parts)


def _describe_unsplit_strings(strings: list[str], name: str, cells: str | None = None) -> str:
    """Return the error message for rows that are strings, with the code that splits `cells`."""
    delimiter = _find_delimiter(strings)
    example = max(strings, key=lambda text: (text.count(delimiter or " "), len(text)))
    if example.startswith(("['", '["', "('", "{'")) or re.fullmatch(r"\[[\d, ]*\]", example):
        expression = "ast.literal_eval(text or '[]')"
    elif example.startswith("[") and example.endswith("]"):
        expression = f"[tag.strip() for tag in text[1:-1].split({delimiter!r}) if tag.strip()]"
    elif delimiter:
        expression = f"[tag.strip() for tag in text.split({delimiter!r}) if tag.strip()]"
    else:
        expression = "text.split()"
    return (
        f"{name} has strings such as {example!r}, but each image needs a list of tags. Pass "
        f"[{expression} for text in {cells or name}], after fillna('') on a pandas column. If "
        "each string is one label, use LongTailImageClassifier."
    )


def _check_tag_names(names: list[Any], name: str) -> np.ndarray:
    if repeated := [tag for tag, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"{name} has several columns named {format_items(repeated)}. Keep one of each."
        )
    check_spelling(names, name)
    return np.array(unify_label_type(np.fromiter(names, object, len(names)), name).tolist())
