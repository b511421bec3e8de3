"""An estimator that trains a network on images, for any kind of target."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.utils import Bunch
from sklearn.utils.validation import check_is_fitted

from ._base import SerializableEstimator
from ._cache import Cache
from ._images import ImageSource, InputFormat, as_source, select_unseen_images
from ._model import Decision, FittedModel, as_skorch_net
from ._prediction_frame import build_prediction_frame
from ._serialization import Predictor, export
from ._targets import Labels, Targets, make_empty_validation_error
from ._utils.device import explain_out_of_memory
from ._utils.estimators import atomic_fit, snapshot_params
from ._utils.params import check_number, is_auto
from ._utils.sketch import compute_sketch
from .backbones import Backbone, as_backbone

if TYPE_CHECKING:
    from ._training import FitContext, Task, TrainingConfig, TrainingData, TrainingPlan


class ImageEstimator(SerializableEstimator):
    """The order of the steps in a fit, and what can be asked of the fitted network.

    A subclass declares the parameters and names its task. Training code is
    imported on first use, so that a program that only predicts never loads it.
    """

    _model_: FittedModel
    _plan_: "TrainingPlan"
    #: The plan of a fit on all rows, which the clones for its folds reuse.
    _shared_plan: "TrainingPlan | None" = None

    def __sklearn_clone__(self) -> Any:
        cloned = super().__sklearn_clone__()
        if self._shared_plan is not None:
            cloned._shared_plan = self._shared_plan
        return cloned

    def _get_task(self) -> "Task":
        """Return what training needs to know about this kind of target."""
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, sample_weight: Any, groups: Any, X_val: Any, y_val: Any) -> Any:
        with atomic_fit(self) as staged, explain_out_of_memory(), torch.enable_grad():
            config, context, data = staged._validate_inputs(X, y, sample_weight, groups)
            train, valid = staged._split_validation(config, context, data, X_val, y_val)
            staged._check_before_training(config, train.targets)
            plan = self._shared_plan or self._resolve_plan(config, context, train)
            staged._plan_, staged._params_ = plan, snapshot_params(self)
            staged._model_ = staged._fit_model(config, context, plan, train, valid)
            staged.classes_, staged.class_counts_ = train.targets.classes, train.targets.counts
            staged._training_sketch_ = compute_sketch(train.source.get_content_digests())
        return self

    def _resolve_plan(
        self, config: "TrainingConfig", context: "FitContext", data: "TrainingData"
    ) -> "TrainingPlan":
        from ._training import resolve_plan

        return resolve_plan(
            config, context, data, self._get_backbone(), self._count_training_runs()
        )

    def _count_training_runs(self) -> float:
        """Return the cost of training a network, in runs over all the rows."""
        return 1

    def _fit_model(
        self,
        config: "TrainingConfig",
        context: "FitContext",
        plan: "TrainingPlan",
        train: "TrainingData",
        valid: "TrainingData | None",
    ) -> FittedModel:
        from ._training import fit_model

        return fit_model(config, context, plan, train, valid)

    def _validate_inputs(
        self, X: Any, y: Any, sample_weight: Any, groups: Any
    ) -> tuple["TrainingConfig", "FitContext", "TrainingData"]:
        start_time = time.perf_counter()
        from ._training import FitContext, TrainingConfig, TrainingData

        backbone, config = self._get_backbone(), TrainingConfig.from_params(self, self._get_task())
        # The selection of a backbone, the fit and a tagger's folds embed the same images.
        reuses_features = backbone is None or backbone.pretrained
        context = FitContext.from_params(self, reuses_features, start_time)
        source = self._read_source(X, vars(self), None)
        source.retain_decoded_images()
        targets, rows = config.task.targets_class.from_input(y, len(source), sample_weight)
        return (
            config,
            context,
            TrainingData.from_input(source, targets, rows, groups, context.cache),
        )

    def _get_backbone(self) -> Backbone | None:
        return None if is_auto(self.backbone) else as_backbone(self.backbone)

    def _split_validation(
        self,
        config: "TrainingConfig",
        context: "FitContext",
        data: "TrainingData",
        X_val: Any,
        y_val: Any,
    ) -> tuple["TrainingData", "TrainingData | None"]:
        fraction = check_number("validation_fraction", self.validation_fraction, 0, 1, below=True)
        if (X_val is None) != (y_val is None):
            raise ValueError("Pass both X_val and y_val, or neither.")
        if X_val is not None:
            source = self._read_source(X_val, vars(self), InputFormat.from_source(data.source))
            source.retain_decoded_images()
            classes = data.targets.classes
            targets = data.targets.from_known_classes(classes, y_val, len(source), "y_val")
            rows = select_unseen_images(
                source, data.source, context.cache, targets.label_names, data.targets.label_names
            )
            return data, type(data)(source, targets).select_rows(rows)
        if not (fraction or config.early_stopping):
            return data, None
        train, valid = data.split_validation(fraction or 0.1, context.create_rng())
        if not len(valid.targets):
            raise make_empty_validation_error()
        # A split too small to stop on would only take training images from the rare classes.
        return (train, valid) if fraction or valid.targets.can_rank_models() else (data, None)

    def _check_before_training(self, config: "TrainingConfig", targets: Targets) -> None:
        """Raise now what would otherwise be raised at the first prediction."""

    def _read_source(
        self, X: Any, params: Mapping[str, Any], fitted: InputFormat | None, errors: Any = None
    ) -> ImageSource:
        options = {name: params[name] for name in ("image_shape", "loader")}
        return as_source(
            X,
            self,
            cache=Cache.from_memory(params["memory"]),
            fitted=fitted,
            errors=errors,
            **options,
        )

    def _read_fitted_source(self, X: Any, errors: dict[int, str] | None = None) -> ImageSource:
        """Return the images in `X`, read as the fit read its own."""
        check_is_fitted(self)
        params = {**self._params_, "memory": self.memory}
        return self._read_source(X, params, self._model_.format, errors)

    def _run_model(self, method: Any, X: Any, **options: Any) -> Any:
        with explain_out_of_memory():
            source = self._read_fitted_source(X)
            return method(
                self._model_, source, Cache.from_memory(self.memory), self.verbose, **options
            )

    def _map_scores(self, X: Any, transform: Callable[[torch.Tensor], Any]) -> np.ndarray:
        return self._run_model(FittedModel.compute_scores, X, transform=transform)

    def _compute_scores(self, X: Any) -> torch.Tensor:
        return torch.from_numpy(self._run_model(FittedModel.compute_scores, X))

    def _get_decision(self) -> Decision:
        """Return the rule that turns scores into probabilities and labels."""
        check_is_fitted(self)
        return self._model_.decision

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities, with one column for each of `classes_`."""
        return self._map_scores(X, self._get_decision().compute_probabilities)

    def predict(self, X: Any) -> np.ndarray:
        """Return the prediction for each image."""
        decision = self._get_decision()
        return self._map_scores(
            X, lambda s: decision.predict_labels(decision.compute_probabilities(s).numpy())
        )

    def predict_frame(
        self, X: Any, *, top_k: int = 1, groups: Any = None, on_error: str = "raise"
    ) -> Any:
        """Return the predictions as a pandas data frame, computed in chunks of bounded memory.

        Parameters
        ----------
        X : images
            As in `fit`. A pandas input keeps its index.
        top_k : int, default=1
            The number of classes to list for each image, from the most probable.
        groups : array-like of shape (n_samples,), default=None
            Return one row for each group, in order of appearance, from the mean of its
            log-probabilities (of its log-odds, for tags).
        on_error : {"raise", "report"}, default="raise"
            "report" gives an unreadable file missing values, and its reason in `error`.
            A group is predicted from its readable files.

        Returns
        -------
        DataFrame
            `file` (or `group` and `image_count`), `label`, `probability`, `familiarity`
            (the in-distribution score of `score_samples`), then `label_2`, `probability_2`
            and so on. A tagger adds `tags`, the result of `predict_tags`.
        """
        options = {"top_k": top_k, "groups": groups, "on_error": on_error}
        return predict_frame_with_decision(self, self._get_decision(), X, **options)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return each image's in-distribution score: lower for one of no known class.

        It compares the image's features with each class's, allowing for the class's size,
        so that rare classes do not score lower. It is not a probability.
        """
        return self._run_model(FittedModel.compute_in_distribution_scores, X)

    def embed(self, X: Any) -> np.ndarray:
        """Return the features that the head sees, one row for each image."""
        return self._run_model(FittedModel.compute_features, X)

    def as_torch_module(self) -> torch.nn.Module:
        """Return a float32 copy that maps pixels to `predict_proba`.

        It takes a tensor laid out and scaled as the `X` of `fit`; after a fit on
        files, N×H×W×C in uint8.
        """
        decision = self._get_decision()
        return Predictor(self._model_, decision)

    def export(
        self, path: str | os.PathLike[str], precision: str = "float32", X: Any = None
    ) -> None:
        """Write one ONNX file, atomically. It needs the `onnx` extra.

        Its input, `pixels`, is N×H×W×C of any height and width, in the type and scale of
        `fit`: uint8 for 8-bit files. Its first output, `probabilities`, follows `classes_`,
        which the metadata holds as JSON under "classes".

        Parameters
        ----------
        path : path
        precision : {"float32", "int8"}, default="float32"
            "int8" quantises the backbone, for a smaller file that runs faster on a CPU. If that
            would lose accuracy on `X`, it raises a ValueError and writes no file.
        X : images, default=None
            Required for "int8", which is calibrated and checked on them: a few hundred
            images that cover all classes, in any form that `predict` takes.
        """
        decision = self._get_decision()
        source = None if X is None else self._read_fitted_source(X)
        export(self._model_, decision, path, precision, source)

    @property
    def backbone_(self) -> Backbone:
        return self._model_.backbone

    @property
    def recipe_(self) -> Bunch:
        model = self._model_
        return Bunch(**model.recipe, device=str(model.device), precision=model.precision)

    @property
    def history_(self) -> Any:
        from skorch.history import History

        return History(self._model_.history)

    @property
    def net_(self) -> Any:
        return as_skorch_net(self._model_, self._get_decision(), self._read_fitted_source)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        return tags


def get_fitted_model(estimator: ImageEstimator) -> FittedModel:
    """Return a fitted estimator's model, with its current `target_prior` in the decision."""
    decision = estimator._get_decision()
    return replace(estimator._model_, decision=decision)


def predict_frame_with_decision(
    estimator: ImageEstimator, decision: Decision, X: Any, **options: Any
) -> Any:
    """Return `estimator.predict_frame(X, **options)`, with `decision` instead of its own."""
    model = replace(estimator._model_, decision=decision)
    cache, read = Cache.from_memory(estimator.memory), estimator._read_fitted_source
    with explain_out_of_memory():
        return build_prediction_frame(model, read, X, cache, estimator.verbose, **options)


def read_source(estimator: ImageEstimator, X: Any) -> ImageSource:
    """Return the images in `X`, as a fitted estimator reads them."""
    return estimator._read_fitted_source(X)


def share_plan(estimator: ImageEstimator, X: Any, y: Any, groups: Any) -> "TrainingPlan":
    """Resolve the plan on all rows, and make every later fit of `estimator` or a clone use it."""
    config, context, data = clone(estimator)._validate_inputs(X, y, None, groups)
    estimator._shared_plan = estimator._resolve_plan(config, context, data)
    return estimator._shared_plan


def copy_plan(fitted: ImageEstimator, estimator: ImageEstimator) -> None:
    """Make every later fit of `estimator` or a clone use the plan of `fitted`, if it has one."""
    if hasattr(fitted, "_plan_"):
        estimator._shared_plan = fitted._plan_.with_fitted_format(fitted._model_)


def preview_plan(estimator: ImageEstimator, X: Any) -> tuple["TrainingPlan", ImageSource]:
    """Return the plan for unlabelled images, without training, and their source."""
    from ._training import TrainingConfig, TrainingData, TrainingPlan, select_initial_backbone

    unfitted = clone(estimator)
    config = TrainingConfig.from_params(unfitted, unfitted._get_task())
    source = unfitted._read_source(X, vars(unfitted), None)
    backbone = unfitted._get_backbone() or getattr(estimator, "backbone_", None)
    backbone = backbone or select_initial_backbone(config, source.shape)[0]
    data = TrainingData(source, Labels(np.zeros(1), np.zeros(len(source), dtype=int)))
    plan = TrainingPlan.from_backbone(config, data, backbone)
    if hasattr(estimator, "recipe_"):
        return replace(plan, resize=estimator.recipe_.resize), source
    return plan, source


def run_model(estimator: ImageEstimator, method: Any, X: Any, **options: Any) -> Any:
    """Call a method of `FittedModel` on `X`, with the estimator's cache and progress bar."""
    return estimator._run_model(method, X, **options)


def get_training_sketch(estimator: Any) -> np.ndarray | None:
    """Return the sketch of the training images' hashes, or None if `estimator` has none."""
    return getattr(estimator, "_training_sketch_", None)
