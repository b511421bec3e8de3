"""The classes and training counts that reports, scorers and plots use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import get_tags

from .._targets import (
    Tags,
    check_labels,
    check_labels_match,
    is_multilabel_target,
    split_head_and_tail,
)
from .._utils.params import check_weights, to_host


def unwrap_classifier(model: Any) -> Any:
    """Return the classifier inside a fitted search or a pipeline, and anything else as it is.

    A pipeline that resamples is not unwrapped: its classifier has not seen the real counts.
    """
    if not isinstance(model, BaseEstimator):
        return model
    model = getattr(model, "best_estimator_", model)
    steps = [step for _, step in getattr(model, "steps", [(None, model)])]
    return model if any(hasattr(step, "fit_resample") for step in steps) else steps[-1]


def is_multilabel_task(y: Any, model: Any) -> bool:
    """Return whether `y` is multi-label. One-hot rows are, if `model` is a tagger."""
    model = unwrap_classifier(model)
    is_tagger = isinstance(model, BaseEstimator) and not get_tags(model).target_tags.single_output
    return is_tagger or is_multilabel_target(y)


def count_classes(train_counts: Any) -> dict[Any, int]:
    """Return counts by label, from a mapping, a fitted sklt classifier or the labels or tags."""
    train_counts = unwrap_classifier(train_counts)
    if hasattr(train_counts, "class_counts_"):
        return dict(zip(train_counts.classes_.tolist(), train_counts.class_counts_.tolist()))
    if not isinstance(train_counts, Mapping) and is_multilabel_target(train_counts):
        tags = Tags.from_input(train_counts, None, None)[0]
        return dict(zip(tags.classes.tolist(), tags.counts.tolist()))
    # A Series is read as labels, unless `value_counts` made it.
    is_labels = hasattr(train_counts, "iloc") and getattr(train_counts, "name", None) != "count"
    if hasattr(train_counts, "keys") and not is_labels:
        return {label: int(count) for label, count in dict(train_counts).items()}
    classes, counts = np.unique(check_labels(train_counts), return_counts=True)
    return dict(zip(classes.tolist(), counts.tolist()))


def check_sample_weight(sample_weight: Any, n_rows: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(n_rows)
    return check_weights("sample_weight", sample_weight, n_rows, "row")


def reorder_columns(y_proba: Any, classes: np.ndarray) -> np.ndarray:
    """Return `y_proba` as an array, with columns that are named after `classes` in their order."""
    values, expected = np.asarray(to_host(y_proba)), list(map(str, classes.tolist()))
    indices = {str(name): index for index, name in enumerate(getattr(y_proba, "columns", []))}
    is_named = indices.keys() == set(expected) and values.shape[1] == len(expected)
    return values[:, [indices[name] for name in expected]] if is_named else values


def collect_classes(y_true: np.ndarray, train_counts: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of the training and test sets, and their training counts."""
    trained, tested = count_classes(train_counts), set(y_true.tolist())
    # A list of counts read as labels has about one row for each class, and unknown classes.
    both_have_unknown = trained.keys() - tested and tested - trained.keys()
    is_list_of_counts = both_have_unknown and sum(trained.values()) < 2 * len(tested)
    if is_list_of_counts or tested.isdisjoint(trained):
        raise ValueError(
            "train_counts does not match the classes of y_true. Pass the training labels, "
            "the fitted classifier, or a dict of counts by label, such as "
            "dict(enumerate(counts)): a plain sequence is read as labels."
        )
    check_labels_match(y_true, [*trained], "y_true")
    labels = sorted(trained.keys() | tested)
    return np.array(labels), np.array([trained.get(label, 0) for label in labels])


def select_head_and_tail(train_counts: np.ndarray, recalls: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the head and tail classes. An untested class has a recall of NaN.

    If no class of a third was tested, that third is taken from the tested classes.
    """
    tested = np.flatnonzero(~np.isnan(recalls))
    pairs = zip(split_head_and_tail(train_counts), split_head_and_tail(train_counts[tested]))
    return [third if np.isin(third, tested).any() else tested[other] for third, other in pairs]
