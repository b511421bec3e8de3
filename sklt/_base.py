"""What the library's estimators have in common."""

import os
from typing import Any

from sklearn.base import ClassifierMixin

from ._serialization import save
from ._targets import check_labels, check_labels_match, compute_balanced_accuracy
from ._utils.params import NamedParamsEstimator, to_host


class SerializableEstimator(NamedParamsEstimator):
    """An estimator that `save` can write.

    A fit sets `_params_` to the parameters that it used. Later calls read those,
    whatever `set_params` does.
    """

    _params_: dict[str, Any]
    #: The fitted attributes that a file holds, beside any `_model_`.
    _saved_attributes: tuple[str, ...] = (
        "classes_",
        "class_counts_",
        "n_features_in_",
        "feature_names_in_",
        "_training_sketch_",
    )
    # With metadata routing on, groups reach `fit` without `set_fit_request`.
    __metadata_request__fit = {"groups": True}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted model to one file, atomically. `sklt.load` reads it."""
        save(self, path)


class BalancedClassifier(ClassifierMixin, SerializableEstimator):
    """A classifier that is scored by balanced accuracy."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the balanced accuracy: the mean of the classes' recalls."""
        predicted = self.predict(X)
        y = check_labels(y, len(predicted))
        check_labels_match(y, self.classes_)
        return compute_balanced_accuracy(y, predicted, to_host(sample_weight))
