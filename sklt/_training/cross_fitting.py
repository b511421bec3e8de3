"""A tagger's calibration and thresholds, from models that each left a fold out."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from skorch.callbacks import GradientNormClipping, LRScheduler, ParamMapper, PassthroughScoring
from skorch.callbacks.scoring import ScoringBase

from .._model import FittedModel
from .._targets import split_folds
from .._utils.distributed import broadcast_from_rank_zero
from .._utils.progress import label_progress_bars
from .calibration.multilabel import CHUNK_ROWS, TagScoreHistogram
from .config import TrainingConfig
from .context import FitContext, RandomStream
from .dataset import TrainingData
from .loop.user_callbacks import filter_callbacks
from .pipeline import fit_model
from .plan import TrainingPlan

_FOLD_CALLBACKS = (
    LRScheduler | ParamMapper | GradientNormClipping | ScoringBase | PassthroughScoring
)
# No further fold is fitted once this many rows are scored, or this many of every tag.
_MAX_SCORED_SAMPLES, _MAX_SCORED_PER_TAG = 20_000, 50


def calibrate_tagger(
    config: TrainingConfig,
    context: FitContext,
    plan: TrainingPlan,
    model: FittedModel,
    data: TrainingData,
    valid: TrainingData | None,
    n_folds: int,
) -> FittedModel:
    """Return `model`, which learned from all of `data`, with a decision from out-of-fold scores."""
    tags: Any = data.targets
    # A callback that logs or saves is meant for the one model that is kept.
    callbacks = filter_callbacks(config.callbacks, _FOLD_CALLBACKS)
    config = replace(config, callbacks=[copy.copy(c) for c in callbacks])
    scores, plan = TagScoreHistogram(tags), plan.with_fitted_format(model)
    folds = split_folds(tags, tags.grouping, n_folds, context.create_rng(RandomStream.TAG_FOLDS))
    scored = np.zeros(len(tags))
    for number, (train, test) in enumerate(folds, 1):
        if len(train) < 2:
            continue
        with label_progress_bars(f"Thresholds, fold {number}"):
            fold_model = fit_model(
                config, context, plan, data.select_rows(train), valid, is_fold=True
            )
        for rows in np.array_split(test, -(-len(test) // CHUNK_ROWS)):
            source = data.source.select_rows(rows)
            scores.add_scores(
                rows,
                fold_model.compute_scores(
                    source, context.cache, transform=fold_model.decision.compute_logits
                ),
            )
        scored[test] = tags.group_weights[test]
        if (
            scored.sum() >= _MAX_SCORED_SAMPLES
            or tags.sum_by_class(scored).min() >= _MAX_SCORED_PER_TAG
        ):
            break
    slopes, offsets = scores.fit_platt_scaling()
    decision: Any = model.decision
    decision = replace(
        decision,
        slopes=slopes,
        offsets=slopes * decision.offsets + offsets,
        thresholds=scores.estimate_thresholds(slopes, offsets),
    )
    return replace(model, decision=broadcast_from_rank_zero(decision))
