"""Finding the network inside the estimator that a tool is given."""

from typing import Any

from sklearn.utils.validation import check_is_fitted

from .._estimator import ImageEstimator


def unwrap_estimator(estimator: Any) -> ImageEstimator:
    """Return the fitted estimator that holds the network."""
    check_is_fitted(estimator)
    inner = getattr(estimator, "estimator_", estimator)
    if not isinstance(inner, ImageEstimator):
        raise TypeError(
            "estimator must be a LongTailImageClassifier or a LongTailImageTagger, got a "
            f"{type(inner).__name__}. Of a search, pass best_estimator_; of an ensemble, a member."
        )
    return inner
