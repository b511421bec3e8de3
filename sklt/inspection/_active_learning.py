"""Active learning: choosing the unlabelled images whose labels help most."""

from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit, softmax
from sklearn.preprocessing import normalize

from .._cache import Cache
from .._estimator import get_fitted_model, get_training_sketch, read_source
from .._images import ImageSource, find_duplicates
from .._model import FittedModel, Head, TagDecision
from .._utils.device import explain_out_of_memory
from .._utils.params import check_number
from .._utils.sketch import query_sketch, truncate_digests
from ._estimators import unwrap_estimator

# A head fitted on a few images is not calibrated, so its logits are scaled to this deviation.
_LOGIT_DEVIATION = 3.0
# The reduction of a class mean's squared error by one more label falls with this power of the
# class's count.
_COUNT_EXPONENT = 2
_UNCERTAINTY_EXPONENT = 0.6
# The uncertainty of a confident prediction, so that a rare class also gains typical images.
_MIN_UNCERTAINTY = 0.2
# One selection in this many goes to the lowest in-distribution score.
_EXPLORATION_PERIOD = 10
# Similarities are computed on a random projection of the features, which bounds the memory.
_PROJECTION_SIZE = 128
# Larger selections take several images in each step, which keeps the time linear in the pool.
_MAX_STEPS = 200
# In log units. It ranks the training images after all others.
_LABELLED_PENALTY = 1e4


def select_for_labeling(estimator: Any, X_pool: Any, n_samples: int) -> np.ndarray:
    """Return the indices of the unlabelled images to label next (active learning).

    It prefers images that probably belong to a class with few labels, that lie near a decision
    boundary, and that are unlike those already selected. One in ten, starting with the second,
    is instead the image that is least like any known class. The pool is embedded once.

    Label a batch, refit, and repeat. The selected images are no random sample, so estimate
    recall and conformal thresholds on other images.

    Parameters
    ----------
    estimator : fitted LongTailImageClassifier or LongTailImageTagger
        One labelled image for each class is enough. Of a `ConformalClassifier`, its
        `estimator_` is used.
    X_pool : images
        As in `predict`. Images that the estimator recognises as its training images come last.
    n_samples : int
        The number of images to select, at most that of `X_pool`.

    Returns
    -------
    ndarray of int, of shape (n_samples,)
        Indices into `X_pool`, in order of selection. No two are near-duplicates, so there are
        fewer than `n_samples` if the pool has fewer distinct images.

    Examples
    --------
    >>> from sklt import LongTailImageClassifier
    >>> from sklt.datasets import load_digits_lt
    >>> digits = load_digits_lt()
    >>> clf = LongTailImageClassifier("linear", max_epochs=5).fit(digits.X, digits.y)
    >>> select_for_labeling(clf, digits.X_test, 20).shape
    (20,)
    """
    estimator = unwrap_estimator(estimator)
    model, source = get_fitted_model(estimator), read_source(estimator, X_pool)
    n_samples = check_number("n_samples", n_samples, 1, len(source), integer=True)
    cache = Cache.from_memory(estimator.memory)
    duplicate_ids = find_duplicates(source, cache)
    ids, candidates = np.unique(duplicate_ids, return_index=True)
    is_labelled = np.isin(ids, duplicate_ids[_find_training_images(estimator, source)])
    source = source.select_rows(candidates)
    logits, scores, directions = _embed_pool(model, source, cache, estimator.verbose)
    counts = np.maximum(estimator.class_counts_, 1).astype(np.float32)
    memberships, log_uncertainties = _estimate_memberships(model, logits, counts)
    novelties = (scores.mean() - scores) / (scores.std() or 1)

    penalties, similarities = _LABELLED_PENALTY * is_labelled, np.zeros(len(source))
    selected = np.empty(min(n_samples, len(source)), dtype=np.int64)
    for step, rows in enumerate(np.array_split(selected, min(len(selected), _MAX_STEPS))):
        if step % _EXPLORATION_PERIOD == 1:
            utilities = novelties
        else:
            utilities = log_uncertainties + np.log(memberships @ counts**-_COUNT_EXPONENT + 1e-30)
        costs = penalties + similarities**2 - utilities
        # `rows` is a view, so this fills `selected`.
        rows[:] = np.argpartition(costs, len(rows) - 1)[: len(rows)]
        counts += memberships[rows].sum(0)
        penalties[rows] = np.inf
        similarities = np.maximum(similarities, (directions[rows] @ directions.T).max(0))
    return candidates[selected]


def _embed_pool(
    model: FittedModel, source: ImageSource, cache: Cache | None, verbose: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the logits, the in-distribution scores, and centred, unit-length projections."""
    shape = (model.network.head.weight.shape[1], _PROJECTION_SIZE)
    projection = torch.from_numpy(np.random.default_rng(0).standard_normal(shape))

    def compute_outputs(features: torch.Tensor, head: Head) -> list[torch.Tensor]:
        scores = model.in_distribution_scorer(features, head)
        return [head.scores(head(features)).float(), scores, (features @ projection).float()]

    with explain_out_of_memory():
        logits, scores, projected = model.map_features(compute_outputs, source, cache, verbose)
    return logits, scores, normalize(projected - projected.mean(0), copy=False)


def _estimate_memberships(
    model: FittedModel, logits: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return what each image would add to each class's count, and the log of its uncertainty."""
    if isinstance(model.decision, TagDecision):
        thresholds = logit(model.decision.thresholds.clip(1e-6, 1 - 1e-6))
        margins = model.decision.compute_logits(torch.from_numpy(logits)).numpy() - thresholds
        # A tag's membership is already its uncertainty: one half at its threshold.
        return expit(-np.abs(margins)).astype(np.float32), np.zeros(len(logits))
    logits -= logits.mean(1, keepdims=True)
    probabilities = softmax(logits * (_LOGIT_DEVIATION / (logits.std() or 1)), axis=1)
    margins = np.ptp(np.sort(probabilities)[:, -2:], axis=1)
    # The pool is imbalanced too, so an ambiguous image is more probably of the commoner class.
    memberships = normalize(probabilities * counts, "l1")
    return memberships, _UNCERTAINTY_EXPONENT * np.log(_MIN_UNCERTAINTY + 1 - margins)


def _find_training_images(estimator: Any, source: ImageSource) -> np.ndarray:
    """Return a mask of the images in the estimator's training sketch, which older files lack."""
    sketch = get_training_sketch(estimator)
    if sketch is None:
        return np.zeros(len(source), dtype=bool)
    return query_sketch(sketch, truncate_digests(source.get_content_digests()))[0]
