"""Attribution maps: the image regions that raise the score of a label."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .._estimator import ImageEstimator, get_fitted_model, read_source
from .._images import ImageLoader, ImageSource, InputFormat, Size
from .._model import Decision
from .._targets import check_labels, encode_labels
from .._utils.device import explain_out_of_memory
from .._utils.params import to_host
from .._utils.progress import create_progress_bar
from ._conductance import Conductance
from ._estimators import unwrap_estimator

# A map has little detail, so those of large photos need not take their memory.
_MAX_SIDE_FOR_FILES = 1024
# Gradients take several times the memory of a prediction.
_BATCH_DIVISOR = 4


def heat_maps(estimator: Any, X: Any, labels: Any = None) -> np.ndarray:
    """Return an attribution map for each image: the regions that raise a label's logit.

    The method is layer conductance from a baseline of the image's median colour, summed over
    the network's main layers. That takes five forward and backward passes. It shows what is
    present: a class that is defined by an absence, such as "no defect", has no informative map.

    Parameters
    ----------
    estimator : fitted LongTailImageClassifier or LongTailImageTagger
        Of a `ConformalClassifier`, its `estimator_` is explained.
    X : images
    labels : label, array-like of shape (n_samples,) or None, default=None
        The class or tag to explain, for all images or for each. None is the most probable.

    Returns
    -------
    ndarray of shape (n_samples, height, width)
        Each map spans its whole image, without any padding, and has its peak at 1; with no
        positive attribution, it is 0. It has the size of the images. For files, that is their
        median size, with no side above 1024.

    References
    ----------
    Dhamdhere, Sundararajan and Yan, "How Important Is a Neuron?", ICLR 2019.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> X, y = load_digits_lt(return_X_y=True)
    >>> clf = LongTailImageClassifier("linear", max_epochs=2).fit(X, y)
    >>> heat_maps(clf, X[:5], y[:5]).shape
    (5, 8, 8)
    """
    estimator = get_image_estimator(estimator)
    source = read_source(estimator, X)
    columns = resolve_label_columns(estimator, X, labels, len(source))
    return compute_heat_maps(estimator, source, columns)


def get_image_estimator(estimator: Any) -> ImageEstimator:
    """Return the estimator that holds the network, which must have been fitted on images."""
    inner = unwrap_estimator(estimator)
    if get_fitted_model(inner).format.kind == "features":
        raise ValueError(
            "heat_maps requires images, but estimator was fitted on a 2-D X. If its rows are "
            "pixels, fit with image_shape, such as (32, 32, 3)."
        )
    return inner


def resolve_label_columns(
    estimator: ImageEstimator, X: Any, labels: Any, n_images: int
) -> np.ndarray:
    """Return the index in `classes_` of the label to explain in each image."""
    if labels is None:
        return estimator.predict_proba(X).argmax(1)
    labels = to_host(labels)
    row_labels = np.full(n_images, labels) if np.ndim(labels) == 0 else labels
    return encode_labels(check_labels(row_labels, n_images, "labels"), estimator.classes_, "labels")


def compute_heat_maps(
    estimator: ImageEstimator, source: ImageSource, columns: np.ndarray
) -> np.ndarray:
    model, size = get_fitted_model(estimator), _get_map_size(source)
    loader = ImageLoader(source, model.format).to(model.device)
    batch_size = len(loader.split_prediction_batches(np.arange(len(source)))[0])
    chunks = loader.split_batches(np.arange(len(source)), max(1, batch_size // _BATCH_DIVISOR))
    maps = np.empty((len(source), *size), np.float32)
    verbose = estimator.verbose if len(chunks) > 1 else False
    with (
        explain_out_of_memory(),
        # This turns gradients on, whatever the caller's mode.
        torch.inference_mode(False),
        create_progress_bar(verbose, "Heat maps", len(source), "image") as bar,
    ):
        conductance = Conductance(model.network)
        for rows, images in zip(chunks, loader.iter_batches(chunks)):
            boxes = [_get_content_box(model.format, source, row) for row in rows]
            # Unlike the mean, the median is unaffected by a small object.
            baselines = images.clone()
            for baseline, box in zip(baselines, boxes):
                baseline[box] = baseline[box].flatten(1).median(1).values[:, None, None]
            compute_score = partial(_score_labels, model.decision, columns[rows])
            batch_maps = conductance(images, baselines, compute_score).cpu()
            for row, heat_map, box in zip(rows, batch_maps, boxes):
                heat_map = F.interpolate(heat_map[box][None, None], size, mode="bilinear")[0, 0]
                maps[row] = (heat_map / heat_map.max().clamp_min(1e-30)).numpy()
            bar.update(len(rows))
    return maps


def _score_labels(decision: Decision, columns: np.ndarray, outputs: torch.Tensor) -> torch.Tensor:
    return decision.compute_attribution_scores(outputs)[range(len(columns)), columns.tolist()]


def _get_map_size(source: ImageSource) -> Size:
    _, height, width = source.shape
    scale = min(1, _MAX_SIDE_FOR_FILES / max(height, width)) if source.kind == "files" else 1
    return max(1, round(height * scale)), max(1, round(width * scale))


def _get_content_box(format: InputFormat, source: ImageSource, row: int) -> tuple[Any, ...]:
    """Return the index of the part of the network's input that is image, not padding."""
    inner = format.size
    if format.resizer.pad:
        inner = format.resizer.compute_inner_size(*source.get_image_size(row))
    return (..., *(slice((n - k) // 2, (n - k) // 2 + k) for n, k in zip(format.size, inner)))
