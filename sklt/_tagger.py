"""The tagger: its parameters, and what is particular to several tags an image."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin

from ._estimator import ImageEstimator
from ._model import FittedModel
from ._targets import Tags, Targets
from ._utils.params import check_known_labels, check_number, check_weights, is_auto

if TYPE_CHECKING:
    from ._training import FitContext, Task, TrainingConfig, TrainingData, TrainingPlan

_AUTO_FOLDS, _AUTO_FROZEN_FOLDS = 3, 5


class LongTailImageTagger(ClassifierMixin, ImageEstimator):
    """A multi-label classifier, for images that each have any number of tags, some of them rare.

    Parameters
    ----------
    backbone : str, Backbone or nn.Module, default="auto"
        As in `LongTailImageClassifier`.
    sampler : str, Sampler or None, default=None
        "balanced", "repeat_factor", "sqrt", "progressive" or another that weighs images.
    loss : str, Loss or callable, default="auto"
        A name in `sklt.losses.TAG_LOSSES`, or a function of `(logits, y)`, both N×K.
        "auto" is "bce".
    augment : str, list, callable or None, default="auto"
        As in `LongTailImageClassifier`. "dihedral" suits images from above.
    threshold : "auto", float or dict, default="auto"
        The probability from which a tag is predicted. "auto" aims at each tag's best F1, and
        favours recall for rare tags. A dict sets some tags, and leaves the others "auto".
    cv : int, "auto" or None, default="auto"
        The folds whose held-out scores calibrate the probabilities and choose the
        thresholds. Each costs a fit, so "auto" is 5 on frozen features and otherwise 3;
        on large sets, only the first are fitted. None fits no fold, and "auto" thresholds
        are then 0.5. The ranking of a tag's images, and so `score`, stays the same.
    image_shape, loader : default=None
        For flat rows, and for files that Pillow cannot read. These and all that follow
        are as in `LongTailImageClassifier`.
    image_size, resize, pixel_range : default="auto"
        The size that the network sees, how images reach it, and the values of black and white.
    time_limit : float or None, default=None
        Seconds for the whole `fit`, with its folds.
    max_epochs, batch_size, optimizer, lr, momentum, weight_decay, schedule : default="auto"
        "auto" leaves the choice to the backbone's recipe.
    validation_fraction : float, default=0.0
        The fraction of the images to hold out and score after each epoch.
    early_stopping : bool or int, default=False
        Stop when the mean average precision on the validation set has stalled.
    callbacks : list of skorch callbacks or None, default=None
        The folds of `cv` get only the schedulers, freezers and gradient clipping.
    checkpoint, memory : path or None, default=None
        Directories for resuming a fit, and for sharing work between fits.
    device, precision, verbose : default="auto"
        Where and how it runs, and whether it shows progress.
    random_state : int, RandomState or None, default=None
        With `memory` or `checkpoint`, None stands for 0.

    Attributes
    ----------
    classes_ : ndarray
        The tags, in column order: a frame's columns, the sorted names in lists, or the
        column numbers of a matrix.
    class_counts_ : ndarray
        The images with each tag that were trained on.
    thresholds_ : ndarray
        `predict` is `predict_proba(X) >= thresholds_`.
    backbone_, recipe_, net_, history_
        As in `LongTailImageClassifier`.

    References
    ----------
    Z. C. Lipton et al., "Optimal Thresholding of Classifiers to Maximize F1 Measure",
    ECML PKDD 2014.

    Examples
    --------
    >>> from sklt import LongTailImageTagger
    >>> from sklt.datasets import load_digits_lt
    >>> X, digits = load_digits_lt(return_X_y=True)
    >>> y = [["even"] * int(d % 2 == 0) + ["small"] * int(d < 2) for d in digits]
    >>> tagger = LongTailImageTagger("linear", max_epochs=5, random_state=0).fit(X, y)
    >>> tagger.predict_tags(X[digits == 0][:1])
    [['even', 'small']]
    """

    def __init__(
        self,
        backbone: Any = "auto",
        *,
        sampler: Any = None,
        loss: Any = "auto",
        augment: Any = "auto",
        threshold: Any = "auto",
        cv: int | str | None = "auto",
        image_shape: tuple[int, ...] | None = None,
        image_size: Any = "auto",
        resize: str = "auto",
        pixel_range: Any = "auto",
        loader: Any = None,
        time_limit: float | None = None,
        max_epochs: int | str = "auto",
        batch_size: int | str = "auto",
        optimizer: Any = "auto",
        lr: float | str = "auto",
        momentum: float | str = "auto",
        weight_decay: float | str = "auto",
        schedule: Any = "auto",
        validation_fraction: float = 0.0,
        early_stopping: bool | int = False,
        callbacks: list[Any] | None = None,
        checkpoint: Any = None,
        memory: Any = None,
        device: Any = "auto",
        precision: str = "auto",
        random_state: Any = None,
        verbose: bool | str = "auto",
    ) -> None:
        self.backbone = backbone
        self.sampler = sampler
        self.loss = loss
        self.augment = augment
        self.threshold = threshold
        self.cv = cv
        self.image_shape = image_shape
        self.image_size = image_size
        self.resize = resize
        self.pixel_range = pixel_range
        self.loader = loader
        self.time_limit = time_limit
        self.max_epochs = max_epochs
        self.batch_size = batch_size
        self.optimizer = optimizer
        self.lr = lr
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.schedule = schedule
        self.validation_fraction = validation_fraction
        self.early_stopping = early_stopping
        self.callbacks = callbacks
        self.checkpoint = checkpoint
        self.memory = memory
        self.device = device
        self.precision = precision
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train a new model. If that fails, the previous one is kept.

        Parameters
        ----------
        X : array, tensor, or sequence of paths or PIL images
        y : matrix, frame, or list of lists
            N×K of 0 and 1, dense or sparse; a frame of those, whose columns name the
            tags; or each image's tags. An image may have none. NaN in a matrix or a frame
            marks an unknown label, which is left out of training and scores.
        sample_weight : array-like of shape (n_samples,), default=None
            Scales each row's loss; 0 removes the row.
        groups : array-like of shape (n_samples,), default=None
            The object that each image shows. Its repeated frames count as one sample, and
            no split divides a group.
        X_val, y_val : default=None
            A validation set, in place of `validation_fraction`.
        """
        return self._fit(X, y, sample_weight, groups, X_val, y_val)

    def _get_task(self) -> "Task":
        from ._training import MultilabelTask

        return MultilabelTask()

    def _check_before_training(self, config: "TrainingConfig", targets: Targets) -> None:
        if not (self.cv is None or is_auto(self.cv)):
            check_number("cv", self.cv, 2, integer=True)
        is_estimated = np.isnan(_resolve_thresholds(self.threshold, targets.classes)).any()
        groups = targets.grouping.groups
        if is_estimated and self.cv is not None and groups is not None and not np.ptp(groups):
            raise ValueError(
                f"cv={self.cv!r} requires at least 2 groups to estimate the thresholds; got 1. "
                "Pass finer groups, or set threshold."
            )

    def _count_training_runs(self) -> float:
        # Together, the k folds train on k − 1 times the rows.
        return 1 if self.cv is None else _AUTO_FOLDS if is_auto(self.cv) else float(self.cv)

    def _fit_model(
        self,
        config: "TrainingConfig",
        context: "FitContext",
        plan: "TrainingPlan",
        train: "TrainingData",
        valid: "TrainingData | None",
    ) -> FittedModel:
        from ._training import calibrate_tagger

        model = super()._fit_model(config, context, plan, train, valid)
        if self.cv is not None:
            n_folds = _AUTO_FROZEN_FOLDS if plan.backbone.frozen else _AUTO_FOLDS
            n_folds = n_folds if is_auto(self.cv) else int(self.cv)
            model = calibrate_tagger(config, context, plan, model, train, valid, n_folds)
        decision: Any = model.decision
        overrides = _resolve_thresholds(self.threshold, decision.classes)
        thresholds = np.where(np.isnan(overrides), decision.thresholds, overrides)
        return replace(model, decision=replace(decision, thresholds=thresholds))

    @property
    def thresholds_(self) -> np.ndarray:
        return self._model_.decision.thresholds  # type: ignore[attr-defined]

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the log-odds of each tag, N×K."""
        return self._map_scores(X, self._get_decision().compute_logits)

    def predict_tags(self, X: Any) -> list[list[Any]]:
        """Return the names of each image's tags, in the order of `classes_`."""
        decision = self._get_decision()

        def list_tags(scores: Any) -> np.ndarray:
            selected = sparse.csr_array(
                decision.predict_labels(decision.compute_probabilities(scores).numpy())
            )
            return np.fromiter(Tags(self.classes_, selected).to_lists(), object, len(scores))

        return self._map_scores(X, list_tags).tolist()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the mean of the average precisions of the tags that occur in `y`.

        A tag that the model has never seen scores as guessing does.
        """
        logits = self.decision_function(X)
        tags = Tags.from_extended_classes(self.classes_, y, len(logits), "y")
        if sample_weight is not None:
            weights = check_weights("sample_weight", sample_weight, len(tags), "row")
            tags = replace(tags, weights=weights)
        return tags.compute_score(
            np.pad(logits, [(0, 0), (0, len(tags.classes) - len(self.classes_))])
        )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output, tags.target_tags.single_output = True, False
        return tags


def _resolve_thresholds(threshold: Any, classes: np.ndarray) -> np.ndarray:
    """Return the user's threshold for each tag, or NaN where it is left to "auto"."""
    if not hasattr(threshold, "keys"):
        common = np.nan if is_auto(threshold) else check_number("threshold", threshold, 0, 1)
        return np.full(len(classes), float(common))
    by_tag = dict(threshold)
    check_known_labels("threshold", by_tag, classes, "tags")
    for tag, value in by_tag.items():
        check_number(f"The threshold of {tag!r}", value, 0, 1)
    return np.array([by_tag.get(tag, np.nan) for tag in classes.tolist()], dtype=float)
