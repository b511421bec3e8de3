"""The meta-estimator: its parameters, and the order of the steps."""

import copy
import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from .._base import BalancedClassifier
from .._classifier import LongTailImageClassifier
from .._cross_validation import (
    CrossValidation,
    ScoredRows,
    check_has_probabilities,
    check_single_label,
    compute_outputs,
    estimate_prior,
    get_decision,
    iterate_chunks,
    resolve_seed,
    store_outputs,
)
from .._estimator import get_fitted_model, predict_frame_with_decision, read_source
from .._serialization import export
from .._utils.estimators import atomic_fit, snapshot_params
from ._calibration_set import CalibrationSet
from ._decision import ThresholdDecision
from ._rates import compute_false_alarm_curves, compute_rates
from ._thresholds import RecallTargets


class ConformalClassifier(MetaEstimatorMixin, BalancedClassifier):
    """A conformal predictor: thresholds with a coverage (recall) guarantee, for rare classes too.

    The thresholds come from out-of-fold probabilities, so no image is set aside, and the
    estimator is then used as fitted on all of them. Its scores are only nearly exchangeable
    with those of the fold models; with a `FrozenEstimator` the guarantee is exact.

    Parameters
    ----------
    estimator : classifier
        Any with `predict_proba`. One in a `FrozenEstimator` is not refitted, and the rows
        passed to `fit` must be held out: sklt's classifiers recognise their training images.
    recall : float or dict, default=0.9
        How often `predict_set` should hold the true class. A number is the mean over all
        classes. A dict, such as `{"crack": 0.95}`, gives each named class its own guarantee.
    confidence : float or None, default=None
        The fraction of training sets for which each named recall holds. With None it holds
        on average.
    novelty : float or None, default=None
        The fraction of known-class images that may be rejected as out of distribution, in
        addition to those that `recall` misses. A rejected image gets an empty set, and no other
        set is then empty. The score is the estimator's `score_samples`, or else its maximum
        probability.
    cv : int or splitter, default=5
        A number gives stratified folds that keep groups and near-duplicates together.
    n_jobs : int or None, default=None
        Folds to run at a time.
    random_state : int, RandomState or None, default=None
        Seeds the folds, and sklt estimators that have no seed. None follows the estimator's own.

    Attributes
    ----------
    estimator_ : classifier
        Fitted on all the rows.
    classes_, class_counts_ : ndarray
        The sorted labels, and the training images of each. Arrays by class follow this order.
    thresholds_ : ndarray
        The probability from which each class is selected; infinite if it has no target.
    recall_, false_alarm_rate_ : ndarray
        The fraction of a class's held-out images whose set holds it, and that of all other
        held-out images, with equal weight on each group. NaN where there are none.
    false_alarm_curves_ : ndarray of shape (n_classes, 101)
        The false-alarm rate that a threshold would cost for recalls of 0, 1, ... 100%.
    novelty_threshold_ : float or None
        The minimum `score_samples` of an in-distribution image.
    unscored_classes_ : ndarray
        Classes with no held-out image, such as those of one image or group. They can be
        selected, but have no guarantee.

    References
    ----------
    T. Ding, J.-B. Fermanian and J. Salmon, "Conformal Prediction for Long-Tailed
    Classification", arXiv:2507.06867, 2025.

    Examples
    --------
    >>> from sklt.datasets import load_digits_lt
    >>> digits = load_digits_lt()
    >>> clf = LongTailImageClassifier("linear", max_epochs=5, random_state=0)
    >>> alarm = ConformalClassifier(clf, recall={3: 0.95}, cv=3).fit(digits.X, digits.y)
    >>> bool(alarm.recall_[3] >= 0.95)
    True
    >>> alarm.predict_set(digits.X_test[:4]).shape
    (4, 10)
    """

    _saved_attributes = (
        "classes_",
        "class_counts_",
        "thresholds_",
        "recall_",
        "false_alarm_rate_",
        "false_alarm_curves_",
        "novelty_threshold_",
        "unscored_classes_",
    )

    def __init__(
        self,
        estimator: Any,
        recall: Any = 0.9,
        *,
        confidence: float | None = None,
        novelty: float | None = None,
        cv: Any = 5,
        n_jobs: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.estimator = estimator
        self.recall = recall
        self.confidence = confidence
        self.novelty = novelty
        self.cv = cv
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Fit the estimator and the thresholds. If that fails, the previous ones are kept.

        Parameters
        ----------
        X, y
            As in the estimator's `fit`.
        groups : array-like of shape (n_samples,), default=None
            Rows of one group share a fold. All of them are scored, and together count as one
            sample of their class. Without `groups`, so do near-duplicates.
        """
        check_single_label(self.estimator, y)
        check_has_probabilities(self.estimator)
        seed = resolve_seed(self.estimator, self.random_state)
        data = CrossValidation(self.estimator, X, y, groups, self.cv, seed)
        classes, rows = data.targets.classes, data.rows
        group_ids, weights = data.compute_group_ids()[rows], data.compute_weights(rows)
        calibration = CalibrationSet(data.targets.y[rows], group_ids, weights)
        targets = RecallTargets(self.recall, self.confidence, self.novelty, classes)
        targets.check_sample_size(calibration, "distinct images" if groups is None else "groups")
        data.warn_conflicting_labels()
        with atomic_fit(self) as staged, data.fit_all_rows() as fitted:
            # A copy, so that refitting a frozen estimator cannot invalidate its thresholds.
            staged.estimator_ = copy.deepcopy(fitted) if data.is_frozen else fitted
            staged.classes_ = classes
            staged.class_counts_, sample_counts = data.count_training_data(fitted)
            if data.is_frozen and not hasattr(fitted, "class_counts_"):
                sample_counts = np.ones(len(classes))
            methods = _list_methods(targets.novelty is not None)
            chunks = data.iterate_held_out(fitted, methods, n_jobs=self.n_jobs)
            with store_outputs(chunks, data.targets.y, len(classes)) as scored:
                staged._set_thresholds(targets, scored, calibration, sample_counts)
            staged._params_ = staged._get_serializable_params()
        return self

    def _set_thresholds(
        self,
        targets: RecallTargets,
        scored: ScoredRows,
        calibration: CalibrationSet,
        sample_counts: np.ndarray,
    ) -> None:
        """Choose the thresholds, and measure their effect on the held-out rows."""
        weights = calibration.weights
        prior = estimate_prior(self.estimator_, scored, weights, self.class_counts_)
        self.thresholds_ = targets.compute_thresholds(
            scored.label_probabilities, calibration, prior, sample_counts
        )
        self.novelty_threshold_ = targets.novelty and calibration.find_threshold(
            scored.in_distribution_scores, targets.novelty
        )
        self.recall_, self.false_alarm_rate_ = compute_rates(self._get_decision(), scored, weights)
        self.false_alarm_curves_ = compute_false_alarm_curves(scored, weights)
        self.unscored_classes_ = np.delete(self.classes_, scored.codes)

    def _get_serializable_params(self) -> dict[str, Any]:
        """Return the parameters without those that are code, which prediction does not need."""
        params = snapshot_params(self)
        if isinstance(self.estimator, FrozenEstimator):
            params["estimator"] = clone(self.estimator_)
        return {**params, "cv": self.cv if isinstance(self.cv, int | np.integer) else 5}

    def _get_decision(self) -> ThresholdDecision:
        check_is_fitted(self)
        return ThresholdDecision(
            **{**vars(get_decision(self.estimator_)), "classes": self.classes_},
            thresholds=self.thresholds_,
            novelty_threshold=self.novelty_threshold_,
        )

    def _iterate_outputs(self, X: Any, with_scores: bool) -> Iterator[dict[str, np.ndarray]]:
        """Yield the outputs for chunks of `X`, whose probabilities fit in `working_memory`."""
        for chunk in iterate_chunks(X, len(self.classes_)):
            yield compute_outputs(self.estimator_, chunk, _list_methods(with_scores))

    def predict_set(self, X: Any) -> np.ndarray:
        """Return booleans, a column for each of `classes_`: those that reach their thresholds.

        With named classes, a set also holds the most probable of the others if no named class
        is selected, or if that one is the most probable of all.
        """
        decision = self._get_decision()
        chunks = self._iterate_outputs(X, self.novelty_threshold_ is not None)
        return np.concatenate([decision.compute_sets(*outputs.values()) for outputs in chunks])

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class that reaches its threshold, or else of the others.

        Where two classes reach theirs, only `predict_set` shows both. It is also the only
        method that rejects out-of-distribution images.
        """
        decision, chunks = self._get_decision(), self._iterate_outputs(X, False)
        return np.concatenate([decision.predict_labels(c["predict_proba"]) for c in chunks])

    def predict_frame(self, X: Any, *, top_k: int = 1, on_error: str = "raise") -> Any:
        """Return the classifier's `predict_frame`, with this `predict` and a `prediction_set`.

        It takes no `groups`, since the thresholds apply to single images.
        """
        decision, classifier = self._get_decision(), self._get_image_classifier("predict_frame")
        options = {"top_k": top_k, "groups": None, "on_error": on_error}
        return predict_frame_with_decision(classifier, decision, X, **options)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the estimator's probabilities, to which `thresholds_` apply."""
        check_is_fitted(self)
        return compute_outputs(self.estimator_, X, ["predict_proba"])["predict_proba"]

    def score_samples(self, X: Any) -> np.ndarray:
        """Return each image's in-distribution score, on the scale of `novelty_threshold_`."""
        check_is_fitted(self)
        return np.concatenate([chunk["score_samples"] for chunk in self._iterate_outputs(X, True)])

    def export(
        self, path: str | os.PathLike[str], precision: str = "float32", X: Any = None
    ) -> None:
        """Write one ONNX file as the classifier does, with `predict_set` as output `selected`.

        With `precision="int8"`, the sets are checked on `X`. The thresholds remain those of the
        float32 model, so the coverage guarantee holds only approximately.
        """
        decision, classifier = self._get_decision(), self._get_image_classifier("export")
        source = None if X is None else read_source(classifier, X)
        export(get_fitted_model(classifier), decision, path, precision, source)

    def _get_image_classifier(self, method: str) -> LongTailImageClassifier:
        if not isinstance(self.estimator_, LongTailImageClassifier):
            raise TypeError(
                f"{method} requires estimator to be a LongTailImageClassifier, got a "
                f"{type(self.estimator_).__name__}. Use predict_set, and pickle to deploy it."
            )
        return self.estimator_

    @property
    def n_features_in_(self) -> int:
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.estimator_.feature_names_in_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags


def _list_methods(with_scores: bool) -> list[str]:
    return ["predict_proba", "score_samples"] if with_scores else ["predict_proba"]
