"""Finding the rows that a frozen estimator was trained on."""

from typing import Any

import numpy as np

from .._base import SerializableEstimator
from .._estimator import get_training_sketch, read_source
from .._utils.params import format_items
from .._utils.sketch import query_sketch, truncate_digests

# Up to this fraction of a class, matches are incidental duplicates, such as blank frames.
_MAX_OVERLAP = 0.1


def select_unseen_rows(fitted: Any, X: Any, codes: np.ndarray) -> np.ndarray:
    """Return the rows that are not known training images. Raise if a class has many that are."""
    is_seen, is_conclusive = np.zeros((2, len(codes)), dtype=bool)
    hashes = np.zeros(len(codes), dtype=np.int64)
    models, inputs = _find_sketched_models(fitted, X)
    if models:
        hashes = truncate_digests(read_source(models[0], inputs).get_content_digests())
    sketches: list[Any] = [get_training_sketch(model) for model in models]
    for sketch in sketches:
        is_in_sketch, is_covered = query_sketch(sketch, hashes)
        is_seen, is_conclusive = is_seen | is_in_sketch, is_conclusive | is_covered
    distinct = np.unique(hashes, return_index=True)[1]
    seen_counts, tested_counts = (
        np.bincount(codes[distinct], mask[distinct]) for mask in (is_seen, is_conclusive)
    )
    if (seen_counts > _MAX_OVERLAP * tested_counts).any():
        raise ValueError(
            "The estimator in FrozenEstimator was trained on images in X, at indices "
            f"{format_items(np.flatnonzero(is_seen).tolist(), 5)}, so those scores are biased. "
            "Pass held-out images, or remove FrozenEstimator to cross-validate."
        )
    return np.flatnonzero(~is_seen)


def _find_sketched_models(fitted: Any, X: Any) -> tuple[list[Any], Any]:
    """Return the models within `fitted` that have a training sketch, and the input they share."""
    if hasattr(fitted, "best_estimator_"):
        return _find_sketched_models(fitted.best_estimator_, X)
    if hasattr(fitted, "steps"):
        *transformers, final = (step for _, step in fitted.steps)
        models = _find_sketched_models(final, X)[0]
        for transformer in transformers if models else ():
            X = transformer.transform(X) if hasattr(transformer, "transform") else X
        return models, X
    # Only sklt's own ensemble is known to pass `X` to its members unchanged.
    is_ensemble = isinstance(fitted, SerializableEstimator) and hasattr(fitted, "estimators_")
    candidates = fitted.estimators_ if is_ensemble else [fitted]
    return [model for model in candidates if get_training_sketch(model) is not None], X
