"""Dispatch on the type of `X`: arrays, flat rows or files."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from .._cache import Cache
from .._utils.columns import make_column_count_error, unwrap_column
from .._utils.params import to_host
from ._arrays import (
    ArraySource,
    FeatureSource,
    check_image_shape,
    has_channels_first_layout,
    unflatten_rows,
)
from ._files import FileSource, LoaderSource
from ._format import InputFormat
from ._items import as_items, is_cell, is_item
from ._loading import get_value_type
from ._source import ImageSource


def as_source(
    X: Any,
    estimator: BaseEstimator,
    *,
    image_shape: Any = None,
    loader: Any = None,
    cache: Cache | None = None,
    fitted: InputFormat | None = None,
    errors: dict[int, str] | None = None,
) -> ImageSource:
    """Return the images in `X`, in the format `fitted` unless that is None.

    For flat rows, scikit-learn's feature names and count are set on `estimator`,
    or checked against it. With `errors`, an unreadable file is read as a blank image, and its
    reason is added under its row.
    """
    X = unwrap_column(X)
    _check_not_torch_dataset(X)
    if _contains_items(X):
        source = _create_item_source(as_items(X), loader, cache, fitted, errors)
    elif loader is not None and fitted is None:
        raise ValueError("loader requires X to contain paths, but X is an array. Pass loader=None.")
    else:
        source = _create_array_source(X, estimator, image_shape, fitted)
    if _should_drop_alpha(source, estimator, fitted):
        source.drop_alpha()
    if fitted is not None:
        fitted.check_shape(source)
    return source


def _should_drop_alpha(
    source: ImageSource, estimator: BaseEstimator, fitted: InputFormat | None
) -> bool:
    if fitted is not None:
        return fitted.has_alpha and source.shape[0] == fitted.shape[0] + 1
    # A user's module is built for the channels of X.
    has_fixed_channels = isinstance(getattr(estimator, "backbone", None), torch.nn.Module)
    return not has_fixed_channels and source.has_constant_alpha()


def _check_not_torch_dataset(X: Any) -> None:
    first = X[0] if isinstance(X, list) and X else None
    is_pair = isinstance(first, tuple) and isinstance(first[0], Image.Image | torch.Tensor)
    if is_pair or isinstance(X, torch.utils.data.Dataset):
        pairs = "dataset.samples" if hasattr(X, "samples") else "dataset"
        raise TypeError(
            f"X is a torch Dataset. Convert it first: X, y = zip(*{pairs}). Omit its "
            "transforms: the estimator resizes, augments and normalises the images."
        )


def _contains_items(X: Any) -> bool:
    if is_item(X):
        return True
    if isinstance(X, list | tuple):
        items = as_items(X)
    elif getattr(X, "shape", (0, 0))[1:] in ((), (1,)) and not isinstance(X, torch.Tensor):
        column = np.asarray(X)
        items = as_items(X) if column.ndim and column.dtype.kind in "OSUT" else []
    else:
        if len(getattr(X, "shape", ())) == 2 and _has_image_column(X):
            raise make_column_count_error(getattr(X, "columns", range(X.shape[1])))
        return False
    if any(is_item(item) or isinstance(item, dict) for item in items):
        return True
    if items and isinstance(items[0], list | tuple) and any(map(_is_image, items[0])):
        raise make_column_count_error(range(len(items[0])))
    shapes = {getattr(item, "shape", ()) for item in items}
    if not items or any(len(shape) < 2 for shape in shapes):
        return False
    # Arrays that cannot be stacked are items: mixed sizes or types, or cells of a Series.
    types = set(map(get_value_type, {getattr(i, "dtype", None): i for i in items}.values()))
    return len(shapes) > 1 or len(types) > 1 or not isinstance(X, list | tuple)


def _has_image_column(table: Any) -> bool:
    if type(table).__module__.startswith("polars"):
        return any(_is_image(cell) for row in table.head(1).rows() for cell in row)
    is_table = hasattr(table, "columns") or isinstance(table, np.ndarray)
    return is_table and any(map(_is_image, np.asarray(table[:1]).ravel().tolist()))


def _is_image(value: Any) -> bool:
    """Return whether a cell of a table is a path or an image, and not a number as text."""
    if isinstance(value, str):
        return not value.strip().lstrip("+-").replace(".", "", 1).isdigit()
    return is_item(value) or is_cell(value)


def _create_item_source(
    items: list[Any], loader: Any, cache: Cache | None, fitted: InputFormat | None, errors: Any
) -> ImageSource:
    if loader is not None and not callable(loader):
        raise TypeError(f"loader must be a function from a path to an array, got {loader!r}.")
    if hasattr(items[0], "shape") and not is_item(items[0]):
        return LoaderSource(items, to_host, cache, errors)
    if loader is not None:
        source = LoaderSource(items, loader, cache, errors)
        if fitted and not source.shape[0]:
            # Every probed file is in `errors`.
            source.shape = fitted.shape
        return source
    channels = fitted.shape[0] if fitted and fitted.shape[0] in (1, 3) else None
    return FileSource(items, channels, errors)


def _create_array_source(
    X: Any, estimator: BaseEstimator, image_shape: Any, fitted: InputFormat | None
) -> ImageSource:
    if isinstance(X, torch.Tensor):
        X = to_host(X)
        X = (X.float() if X.dtype == torch.bfloat16 else X).numpy()
    # Finiteness is checked as the pixels are read, so a memory map is read only once.
    array = check_array(
        X, allow_nd=True, ensure_all_finite=False, estimator=estimator, input_name="X"
    )
    if array.dtype.kind not in "biuf":
        array = array.astype(np.float32)
    if not array.size or array.ndim > 4:
        raise ValueError(f"X must have shape N×H×W, N×H×W×C or N×C×H×W, got {array.shape}.")
    if image_shape is not None:
        image_shape = check_image_shape(image_shape)

    if array.ndim == 2:
        if image_shape is not None:
            array = unflatten_rows(array, image_shape)
        validate_data(estimator, X, reset=fitted is None, skip_check_array=True)
        if image_shape is None:
            return FeatureSource(array)
    if array.ndim == 3:
        array = array[..., None]
    shape = array.shape[1:]
    if fitted is not None:
        return ArraySource(array, fitted.has_channels_first(shape))
    source = ArraySource(array, has_channels_first_layout(shape, image_shape))
    channels, height, width = source.shape
    if image_shape not in (None, shape, (height, width), (height, width, channels), source.shape):
        raise ValueError(f"{image_shape=} does not match the shape {shape} of the images in X.")
    return source
