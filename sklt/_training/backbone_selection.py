"""What `backbone="auto"` and `finetune="auto"` become, from the images, labels and seed alone."""

import math
from dataclasses import replace
from typing import Any

import torch
from sklearn.base import clone

from .._images import Shape
from .._model import Encoder
from .._targets import Targets
from .._utils.distributed import broadcast_from_rank_zero
from .._utils.progress import label_progress_bars
from ..backbones import Backbone, FastNet, Pretrained
from .config import TrainingConfig
from .context import FitContext
from .dataset import TrainingData
from .encoding import FeatureExtractor
from .heads.part_weights import score_all_parts, standardize_parts
from .heads.scoring import ProbeScores, score_linear_probe
from .plan import TrainingPlan
from .time_budget import TimeBudget

type Evidence = dict[str, Any]

# Below this side, images have too few pixels for a pretrained network.
_MIN_PRETRAINED_SIDE = 24
# Fine-tuning learns from the images that the linear probe gets wrong, and needs this many.
_MIN_ERRORS = 200
# Where a model knows the kind of image, its output has a clearly lower loss than its earlier
# layers. Below this ratio, the last layers discard what separates the classes.
_MIN_LAYER_LOSS_RATIO = 1.15
# Anomaly pooling keeps the early blocks frozen, a cost that frozen features cannot show.
_MAX_ANOMALY_LOSS_RATIO = 0.95
_MIN_FULL_EPOCHS = 3
_TIME_REASON = "time_limit leaves no time for fine-tuning"


def resolve_plan(
    config: TrainingConfig,
    context: FitContext,
    data: TrainingData,
    backbone: Backbone | None,
    n_finetuning_runs: float = 1,
) -> TrainingPlan:
    """Return the plan for `backbone`, where None is "auto".

    `n_finetuning_runs` is the training that must fit in `time_limit`, folds included.
    """
    evidence = None
    if backbone is None:
        backbone, evidence = select_initial_backbone(config, data.source.shape)
    budget = TimeBudget(config, context, data, n_finetuning_runs) if config.time_limit else None
    selects_finetuning = isinstance(backbone, Pretrained) and backbone.finetune == "auto"
    initial = clone(backbone).set_params(finetune="none") if selects_finetuning else backbone
    plan = TrainingPlan.from_backbone(config, data, initial, evidence=evidence)
    if not selects_finetuning:
        return plan if budget is None else budget.fit_plan(plan, initial)[0]
    if budget is not None:
        affordable, seconds = budget.fit_plan(plan, initial)
        if affordable.size != plan.size or not budget.has_time_for_selection(plan.size, seconds):
            return replace(affordable, evidence={"reason": _TIME_REASON})

    anomaly_plan = None
    if config.task.adapt_backbone(backbone).has_pooling_choice():
        pooled = clone(initial).set_params(pooling="anomaly")
        anomaly_plan = TrainingPlan.from_backbone(config, data, pooled)
    with label_progress_bars("Scoring frozen features"):
        evidence = broadcast_from_rank_zero(
            _score_frozen_features(context, data, plan, anomaly_plan)
        )
    finetunes, reason = _decide_finetuning(evidence)
    evidence = {"reason": reason, **evidence}
    if not finetunes:
        return replace(plan, evidence=evidence)
    if anomaly_plan is not None and _favours_anomaly_pooling(evidence):
        plan, backbone = anomaly_plan, clone(backbone).set_params(pooling="anomaly")
    # Adapters make a step cheaper, which counts where the budget holds few epochs.
    adapted = clone(backbone).set_params(finetune="lora")
    n_epochs = adapted.recipe_at(plan.size, data.targets.n_images, {}).max_epochs
    uses_adapters = n_epochs < _MIN_FULL_EPOCHS and adapted.takes_adapters()
    backbone = adapted if uses_adapters else adapted.set_params(finetune="full")
    tuning = TrainingPlan.from_backbone(config, data, backbone, evidence=evidence)
    if budget is None:
        return tuning
    return replace(budget, cached_size=plan.size).fit_finetuning(tuning, backbone) or replace(
        plan, evidence=evidence | {"reason": _TIME_REASON}
    )


def select_initial_backbone(config: TrainingConfig, shape: Shape) -> tuple[Backbone, Evidence]:
    """Return what `backbone="auto"` is for images of `shape`, before any is read."""
    if shape[0] not in (1, 3):
        return FastNet(), {"reason": "pretrained models take 1 or 3 channels"}
    if min(*shape[1:], *(config.image_size or ())) < _MIN_PRETRAINED_SIDE:
        return FastNet(), {"reason": "too few pixels for a pretrained model"}
    return Pretrained(finetune="auto"), {}


def _decide_finetuning(evidence: Evidence) -> tuple[bool, str]:
    """Return whether to fine-tune, and the reason."""
    if not evidence["n_images"]:
        return False, "no image can be held out"
    if evidence["expected_errors"] >= _MIN_ERRORS:
        return True, "frozen features make many errors"
    if evidence["expected_errors"]:
        if evidence.get("layer_loss_ratio", math.inf) < _MIN_LAYER_LOSS_RATIO:
            return True, "earlier layers classify as well as the last"
        if _favours_anomaly_pooling(evidence):
            return True, "unusual patches add to the pooled features"
    return False, "frozen features make few errors"


def _favours_anomaly_pooling(evidence: Evidence) -> bool:
    return evidence.get("anomaly_loss_ratio", math.inf) < _MAX_ANOMALY_LOSS_RATIO


def _score_frozen_features(
    context: FitContext, data: TrainingData, plan: TrainingPlan, anomaly_plan: TrainingPlan | None
) -> Evidence:
    """Return the grouped held-out scores of a subsample's frozen features."""
    rows = data.subsample_rows(context, plan.size)
    targets, extractor = data.targets.select_rows(rows), FeatureExtractor(context, plan, data)
    encoder = extractor.encoder
    if context.cache is None or context.cache.directory is None:
        # Fine-tuning would decode these rows again. With `memory`, it may need none of them.
        extractor.loader.preload_images(rows)
    if anomaly_plan is None:
        features = torch.from_numpy(extractor.compute_features(rows))
        return _score_layers(features, targets, encoder, data.targets.n_images)
    anomaly_extractor = FeatureExtractor(context, anomaly_plan, data)
    extended = torch.from_numpy(anomaly_extractor.compute_features(rows))
    # The plain features are the first columns, so one forward pass serves either plan.
    features = extended[:, : encoder.n_features].clone()
    extractor.embedder.store_features(extractor.loader, rows, features.numpy())
    evidence = _score_layers(features, targets, encoder, data.targets.n_images)
    if evidence["expected_errors"]:
        evidence["anomaly_loss_ratio"] = _compute_loss_ratio(
            score_all_parts(extended, targets, anomaly_extractor.encoder),
            score_all_parts(features, targets, encoder),
        )
    return evidence


def _score_layers(
    features: torch.Tensor, targets: Targets, encoder: Encoder, n_images: int
) -> Evidence:
    """Score the output and the earlier layers, on a subsample of `n_images`."""
    features = features * standardize_parts(features, targets, encoder)
    output, earlier_layers = features.tensor_split([encoder.part_sizes[0]], 1)
    scores = [
        score_linear_probe(part, targets) for part in (output, earlier_layers) if part.numel()
    ]
    best = max(scores, key=lambda each: each.score)
    evidence: Evidence = {
        "frozen_accuracy": best.score,
        "n_images": best.n_scored_rows,
        "expected_errors": best.error_rate * n_images,
    }
    if len(scores) > 1 and best.n_scored_rows:
        evidence["layer_loss_ratio"] = _compute_loss_ratio(scores[1], scores[0])
    return evidence


def _compute_loss_ratio(scores: ProbeScores, baseline: ProbeScores) -> float:
    return scores.log_loss / max(baseline.log_loss, 1e-12)
