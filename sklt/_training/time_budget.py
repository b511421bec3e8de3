"""Sizing a plan to `time_limit`, from throughput that is measured on this device."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from .._images import ImageLoader, Size
from .._model import Network
from .._utils.distributed import broadcast_from_rank_zero
from .._utils.seeds import fork_random_state
from ..augment import Augmentation
from ..backbones import Backbone
from ..samplers import as_sampler
from .calibration.logit_adjustment import N_MOSAICS
from .config import TrainingConfig
from .context import FitContext
from .dataset import TrainingData
from .encoding import FeatureExtractor
from .heads.initialization import create_head
from .heads.refit import MIN_REFIT_ROWS
from .loop.stage import Stage
from .plan import TrainingPlan

# The fraction of the remaining time to plan for, since throughput varies.
_UTILIZATION = 0.93
# Each measurement takes about this fraction of the limit, or one batch.
_MEASUREMENT_FRACTION = 0.01
# Longer runs than this multiple of the default only overfit.
_MAX_EPOCH_FACTOR = 3
_MIN_SIDE = 42
# Deciding on fine-tuning costs about as much as a linear probe on this fraction of the subsample,
# for its cross-validations, and on this many rows, for patch statistics and further measurements.
_SELECTION_FRACTION, _SELECTION_ROWS = 0.5, 100


@dataclass(frozen=True)
class TimeBudget:
    """Plans that end by the context's deadline.

    Attributes
    ----------
    n_fits : float
        The cost of training in whole fits, which is above 1 for a tagger with folds.
    cached_size : (int, int) or None
        The image size at which the features that initialise the head are already cached.
    """

    config: TrainingConfig
    context: FitContext
    data: TrainingData
    n_fits: float
    cached_size: Size | None = None

    def fit_plan(self, plan: TrainingPlan, backbone: Backbone) -> tuple[TrainingPlan, float]:
        """Return the plan at the largest image size that fits, and its expected seconds.

        `backbone` is the plan's before its "auto" settings were resolved, which follow the size.
        If no size fits, the error gives the time needed.
        """
        while True:
            plan, seconds = self._fit_epochs(plan)
            available = self._get_available_seconds()
            if seconds <= available:
                return plan, seconds
            size = self._shrink_size(plan, max(available, 0) / seconds)
            if size is None:
                limit = self.config.time_limit or 0
                needed = limit + (seconds - available) / _UTILIZATION
                raise ValueError(
                    f"time_limit={limit} is too short: this fit needs about {math.ceil(needed)} "
                    f"seconds on {self.context.device}, with image_size={plan.size} and "
                    f"max_epochs={plan.recipe.max_epochs}. Raise time_limit."
                )
            plan = TrainingPlan.from_backbone(self.config, self.data, backbone, size, plan.evidence)

    def has_time_for_selection(self, size: Size, probe_seconds: float) -> bool:
        """Return whether a linear probe still ends in time after the decision on fine-tuning."""
        n_scored = len(self.data.subsample_rows(self.context, size))
        overhead = (_SELECTION_FRACTION * n_scored + _SELECTION_ROWS) / len(self.data.source)
        return (1 + overhead) * probe_seconds <= self._get_available_seconds()

    def fit_finetuning(self, plan: TrainingPlan, backbone: Backbone) -> TrainingPlan | None:
        """Return `plan` with as many epochs as fit, or None if not even one does."""
        if "max_epochs" in self.config.overrides:
            return self.fit_plan(plan, backbone)[0]
        plan, seconds = self._fit_epochs(plan)
        return plan if seconds <= self._get_available_seconds() else None

    def _fit_epochs(self, plan: TrainingPlan) -> tuple[TrainingPlan, float]:
        """Return the plan with as many epochs as fit, at least one, and its expected seconds."""
        n_images = self.data.targets.n_images
        context = replace(self.context, cache=None, checkpoint=None, verbose=False)
        read_seconds, embed_seconds, n_features = self._measure_inference(context, plan)
        n_embedded = self._count_embedded_rows(plan)
        fixed = read_seconds * len(self.data.source) + n_embedded * embed_seconds
        if plan.backbone.pretrained:
            fixed += self.n_fits * _estimate_head_seconds(n_embedded, n_features)
        if plan.is_linear_probe:
            return plan, fixed
        fixed *= self.n_fits
        # Even with patch dropout no epoch is this cheap, so measuring one would waste time.
        if fixed + n_images * embed_seconds / 2 > self._get_available_seconds():
            n_epochs = self.config.overrides.get("max_epochs", 1)
            return self._set_epochs(plan, n_epochs), fixed + 3 * n_epochs * n_images * embed_seconds
        epoch_seconds = (
            self.n_fits * n_images * self._measure_training(context, plan, embed_seconds)
        )
        if "max_epochs" not in self.config.overrides:
            affordable = int((self._get_available_seconds() - fixed) / epoch_seconds)
            limit = _MAX_EPOCH_FACTOR * plan.recipe.max_epochs
            plan = self._set_epochs(plan, max(1, min(affordable, limit)))
        return plan, fixed + plan.recipe.max_epochs * epoch_seconds

    def _set_epochs(self, plan: TrainingPlan, n_epochs: int) -> TrainingPlan:
        config = replace(self.config, overrides=self.config.overrides | {"max_epochs": n_epochs})
        return TrainingPlan.from_backbone(
            config, self.data, plan.backbone, plan.size, plan.evidence
        )

    def _get_available_seconds(self) -> float:
        deadline = self.context.start_time + (self.config.time_limit or 0)
        return broadcast_from_rank_zero(_UTILIZATION * (deadline - time.perf_counter()))

    def _shrink_size(self, plan: TrainingPlan, area_factor: float) -> Size | None:
        """Return a smaller size for a pretrained backbone, unless the user set the size."""
        if self.config.image_size or not plan.backbone.pretrained:
            return None
        scale = max(math.sqrt(area_factor), _MIN_SIDE / math.sqrt(math.prod(plan.size)))
        # The backbone rounds sizes up, so the request is lowered until the result is small enough.
        for request in np.linspace(scale, scale / 2, 11):
            height, width = (math.ceil(request * side) for side in plan.size)
            size = plan.backbone.resolve_size((height, width))
            if math.prod(size) <= min(scale**2, 0.95) * math.prod(plan.size):
                return size if math.prod(size) >= _MIN_SIDE**2 / 2 and scale < 1 else None
        return None

    def _count_embedded_rows(self, plan: TrainingPlan) -> int:
        """Return the forward passes of a fit, outside its training steps."""
        n_rows = len(self.data.source)
        if plan.is_linear_probe:
            return n_rows
        second_stage = 0 if self.config.rebalancer is None else n_rows
        if not plan.backbone.pretrained:
            return second_stage + min(n_rows, 64 * len(self.data.targets.classes)) + 2 * N_MOSAICS
        is_cached = plan.size == self.cached_size
        initial = 0 if is_cached else len(self.data.subsample_rows(self.context, plan.size))
        return (
            second_stage
            + initial
            + len(self.data.subsample_rows(self.context, plan.size, MIN_REFIT_ROWS))
        )

    def _select_rows(self, n_rows: int) -> TrainingData:
        rows = np.linspace(0, len(self.data.source) - 1, min(n_rows, len(self.data.source)))
        return self.data.select_rows(rows.astype(int))

    def _measure_inference(
        self, context: FitContext, plan: TrainingPlan
    ) -> tuple[float, float, int]:
        """Return the seconds to read and to embed one image, and the number of features."""
        source, n_rows = self.data.source, 4
        target = _MEASUREMENT_FRACTION * (self.config.time_limit or 0)
        extractor = FeatureExtractor(context, plan, self._select_rows(n_rows))
        extractor.compute_features()
        while True:
            # The fit's own range needs a pass over every image, and does not affect the speed.
            subset = self._select_rows(n_rows).source
            loader = ImageLoader.from_training_source(
                subset, plan.size, resize=plan.resize, pixel_range=plan.pixel_range
            )
            read_seconds = _measure_seconds(loader.preload_images)
            embed_seconds = _measure_seconds(partial(extractor.embedder, loader))
            if embed_seconds + read_seconds >= min(target, 1) / 2 or n_rows >= len(source):
                n_features = extractor.encoder.n_features
                return read_seconds / len(subset), embed_seconds / len(subset), n_features
            n_rows *= 4

    def _measure_training(
        self, context: FitContext, plan: TrainingPlan, embed_seconds: float
    ) -> float:
        """Return the seconds to train on one image, from a short run of a throwaway network."""
        batch_size, target = (
            plan.recipe.batch_size,
            _MEASUREMENT_FRACTION * (self.config.time_limit or 0),
        )
        data = self._select_rows(
            batch_size * math.ceil(min(target, 2) / (3 * embed_seconds * batch_size))
        )
        config = replace(self.config, sampler=as_sampler(None), early_stopping=0, callbacks=[])
        extractor = FeatureExtractor(context, plan, data)
        head = create_head(config, context, plan.backbone, extractor.encoder, data.targets)
        with fork_random_state(context.seed):
            plan.backbone.unfreeze(extractor.encoder)
        # The rate is negligible, since a few rows could make the loss diverge.
        recipe, augmentation = (
            replace(plan.recipe, max_epochs=4, lr=1e-9),
            Augmentation(plan.augment),
        )
        stage = Stage(
            config, context, recipe, extractor.loader.preload_images(), data.targets, augmentation
        )
        history = stage.train(Network(extractor.encoder, head), extractor.precision).history
        # The first epochs allocate memory and capture CUDA graphs.
        return broadcast_from_rank_zero(
            np.mean([row["dur"] for row in history[2:]]) / data.targets.n_images
        )


def _measure_seconds(function: Callable[[], Any]) -> float:
    start = time.perf_counter()
    function()
    return broadcast_from_rank_zero(time.perf_counter() - start)


def _estimate_head_seconds(n_rows: int, n_features: int) -> float:
    """Return the time of a head's closed-form fits, from their arithmetic and the host's speed."""
    # A smaller product would mostly measure the threads' wait for a busy core.
    matrix = torch.ones(768, 768, dtype=torch.float64)
    seconds = min(_measure_seconds(lambda: matrix @ matrix) for _ in range(3))
    seconds_per_flop = seconds / (2 * len(matrix) ** 3)
    rank = min(n_rows, n_features)
    return seconds_per_flop * n_features * (30 * min(rank, 800) ** 2 + 10 * n_rows * rank)
