"""Scorers that stay finite when a fold lacks a class."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.metrics import log_loss, make_scorer, top_k_accuracy_score

from .._targets import align_columns, check_labels
from .._utils.params import check_number
from ._accuracies import tail_accuracy, worst_class_accuracy
from ._recalls import check_sample_weight, unwrap_classifier


class _Scorer:
    """A scorer whose metric also gets the estimator, for its classes and their counts.

    In all else it is the `make_scorer` of that metric, so scikit-learn can route
    `sample_weight` to it, and tune a threshold by it on predicted labels alone.
    """

    def __init__(self, metric: Callable[..., float], method: str, **options: Any) -> None:
        self._metric, self._method, self._options = metric, method, options
        self._label_scorer = make_scorer(metric, **options)

    def __call__(self, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        response = getattr(estimator, self._method)(X)
        return self._metric(y, response, sample_weight, estimator=estimator, **self._options)

    def set_score_request(self, **requests: Any) -> Self:
        """Request metadata such as `sample_weight`, as on scikit-learn's scorers."""
        self._label_scorer.set_score_request(**requests)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_label_scorer":
            raise AttributeError(name)
        return getattr(self._label_scorer, name)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value}" for name, value in self._options.items())
        name = f"{self._metric.__name__.removeprefix('_score_')}_scorer"
        return f"{name}({options})" if options else name


def _score_tail_accuracy(
    y_true: Any, y_pred: Any, sample_weight: Any = None, *, estimator: Any = None
) -> float:
    classifier = unwrap_classifier(estimator)
    counts = classifier if hasattr(classifier, "class_counts_") else y_true
    return tail_accuracy(y_true, y_pred, counts, sample_weight=sample_weight)


def _make_metric_arguments(
    y: Any, response: np.ndarray, sample_weight: Any, estimator: Any
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Return `y`, probabilities with a column for every class of either side, and options."""
    y = check_labels(y)
    # Predicted labels, from a threshold, count as certainties.
    classes = np.unique(response) if estimator is None else estimator.classes_
    known = (response[:, None] == classes).astype(float) if estimator is None else response
    labels = np.union1d(classes, y)
    # `log_loss` clips probabilities, and checks their sums, at the precision of their type.
    probabilities = align_columns(known, classes, labels).astype(known.dtype)
    weights, codes = check_sample_weight(sample_weight, len(y)), np.searchsorted(labels, y)
    totals = np.bincount(codes, weights)[codes]
    balanced = np.divide(weights, totals, out=np.zeros(len(y)), where=totals > 0)
    return y, probabilities, {"labels": labels, "sample_weight": balanced}


def _score_balanced_log_loss(
    y_true: Any, y_pred: Any, sample_weight: Any = None, *, estimator: Any = None
) -> float:
    y, probabilities, options = _make_metric_arguments(y_true, y_pred, sample_weight, estimator)
    return -float(log_loss(y, probabilities, **options)) if probabilities.shape[1] > 1 else 0.0


def _score_balanced_top_k(
    y_true: Any, y_pred: Any, sample_weight: Any = None, *, k: int, estimator: Any = None
) -> float:
    y, probabilities, options = _make_metric_arguments(y_true, y_pred, sample_weight, estimator)
    if estimator is not None:
        # A class that the model does not know is missed, however large k is.
        k = min(k, len(estimator.classes_))
        probabilities[:, ~np.isin(options["labels"], estimator.classes_)] = -1
    if k >= probabilities.shape[1]:
        return 1.0
    scores = probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
    return float(top_k_accuracy_score(y, scores, k=k, **options))


#: A scorer of the lowest recall among the classes, for `scoring=`.
worst_class_accuracy_scorer = make_scorer(worst_class_accuracy)

#: A scorer of tail accuracy. Rarity comes from the classifier's `class_counts_`. Where there
#: are none, or a pipeline may have resampled them, it comes from `y`, as in stratified folds.
tail_accuracy_scorer = _Scorer(_score_tail_accuracy, "predict")

#: A scorer of minus the log loss, with each class in `y` weighted equally.
balanced_log_loss_scorer = _Scorer(_score_balanced_log_loss, "predict_proba")


def balanced_top_k_scorer(k: int = 5) -> Any:
    """Return a scorer of top-k accuracy, with each class in `y` weighted equally.

    Parameters
    ----------
    k : int, default=5
        A prediction is correct if the true class is among the `k` most probable.

    Examples
    --------
    >>> from sklearn.dummy import DummyClassifier
    >>> X, y = [[0]] * 8, list("aaabbbcd")
    >>> balanced_top_k_scorer(2)(DummyClassifier().fit(X, y), X, y)
    0.5
    """
    return _Scorer(_score_balanced_top_k, "predict_proba", k=check_number("k", k, 1, integer=True))
