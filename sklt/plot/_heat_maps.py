"""Heat maps over their images."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._estimator import get_fitted_model, read_source
from .._images._previews import get_file_name, load_previews
from .._utils.params import check_number
from .._utils.rows import as_indexable, take_rows
from ..inspection._heat_maps import compute_heat_maps, get_image_estimator, resolve_label_columns
from ._image_grids import draw_titled_images

_OPACITY = 0.75


def heat_maps(
    estimator: Any, X: Any, labels: Any = None, *, n_images: int = 12, ax: Any = None
) -> Any:
    """Draw the first images of `X`, each under its map from `sklt.inspection.heat_maps`.

    Each title has the file's name or the row, the label that is explained, and its probability.

    Parameters
    ----------
    estimator : fitted LongTailImageClassifier or LongTailImageTagger
    X : images
    labels : label, array-like of shape (n_samples,) or None, default=None
        The class or tag to explain, for all images or for each. None is the likeliest.
    n_images : int, default=12
    ax : matplotlib Axes, default=None

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> digits = load_digits_lt()
    >>> clf = LongTailImageClassifier("linear", max_epochs=2).fit(digits.X, digits.y)
    >>> len(heat_maps(clf, digits.X_test, n_images=4).child_axes)
    4
    """
    estimator, X = get_image_estimator(estimator), as_indexable(X)
    source = read_source(estimator, X)
    rows = np.arange(len(source))[: check_number("n_images", n_images, 1, integer=True)]
    probabilities = estimator.predict_proba(take_rows(X, rows))
    if labels is None:
        columns = probabilities.argmax(1)
    else:
        columns = resolve_label_columns(estimator, X, labels, len(source))[rows]
    source = source.select_rows(rows)
    images = load_previews(source, replace(get_fitted_model(estimator).format, resize="stretch"))
    titles = []
    for row, column in zip(rows, columns):
        label = f"{estimator.classes_[column]} ({probabilities[row, column]:.0%})"
        titles.append([get_file_name(X, row) or f"row {row}", label])
    maps = compute_heat_maps(estimator, source, columns)
    ax = draw_titled_images(images, titles, ax)
    for row, cell, heat_map in zip(rows, ax.child_axes[-len(rows) :], maps):
        extent, alpha = cell.images[0].get_extent(), _OPACITY * np.sqrt(heat_map)
        cell.imshow(heat_map, "inferno", vmin=0, vmax=1, alpha=alpha, extent=extent)
        # Each image is drawn at its own aspect ratio.
        height, width = source.get_image_size(row)
        cell.set_aspect(height / width * images.shape[3] / images.shape[2])
    return ax
