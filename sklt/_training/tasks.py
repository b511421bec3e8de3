"""The steps of training that differ between single-label and multi-label targets."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone

from .._model import Decision, Head, TagDecision, TagHead
from .._targets import Labels, Tags, Targets
from ..backbones import Backbone, LogitSettings, Pretrained, Recipe
from ..losses import Criterion, HeadSpec, Loss, TagState, TrainingState
from ..losses._criterion import TagCriterion
from ..samplers import Plan, Sampler, TrainingSet


class Task:
    """Single-label classification."""

    targets_class: type[Targets] = Labels
    head_class: type[Head] = Head
    default_loss = "balanced_softmax"
    #: Whether a closed-form head on a subsample may be averaged with a fine-tuned one.
    supports_head_refit = True

    def plan_sampling(self, sampler: Sampler, data: TrainingSet) -> Plan:
        return sampler.plan(data)

    def adapt_backbone(self, backbone: Backbone) -> Backbone:
        """Return the backbone, with any "auto" that depends on the task resolved."""
        return backbone

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Return a backbone's recipe without the parts that do not apply to the task."""
        return recipe

    def create_criterion(self, loss: Loss, targets: Targets, **state: Any) -> Criterion:
        """Return `loss` bound to the targets, and to further fields of its `TrainingState`."""
        return Criterion(loss, TrainingState(targets.classes, targets.sample_counts, **state))

    def get_head_spec(self, loss: Loss, n_classes: int) -> HeadSpec:
        return loss.head(n_classes)

    def create_decision(self, targets: Targets, prior: np.ndarray | None) -> Decision:
        """Return the decision rule of a model that has learned `prior` from `targets`."""
        return Decision(targets.classes, prior)


class MultilabelTask(Task):
    """Multi-label classification, in which a prior is each tag's odds."""

    targets_class = Tags
    head_class = TagHead
    default_loss = "bce"
    # A subsample has few of the combinations in which tags occur.
    supports_head_refit = False

    def plan_sampling(self, sampler: Sampler, data: TrainingSet) -> Plan:
        # Samplers get the known positives, without the NaN of unknown labels.
        return sampler.plan_tags(replace(data, y=(data.y == 1).astype(np.float32)))

    def adapt_backbone(self, backbone: Backbone) -> Backbone:
        # A class token describes the main subject, but a tag may name a small part of the scene.
        if isinstance(backbone, Pretrained) and backbone.pooling == "auto":
            return clone(backbone).set_params(pooling="max")
        return backbone

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        # Label smoothing, mixing and their corrections are specific to a softmax.
        return replace(recipe, logits=LogitSettings(), augment=replace(recipe.augment, mix=0))

    def create_criterion(self, loss: Loss, targets: Targets, **state: Any) -> Criterion:
        state["n_rows"] = float(targets.group_weights.sum())
        return TagCriterion(loss, TagState(targets.classes, targets.sample_counts, **state))

    def get_head_spec(self, loss: Loss, n_classes: int) -> HeadSpec:
        # Even odds, which the first epoch moves to those of the expected label counts.
        return HeadSpec(bias=0.0)

    def create_decision(self, targets: Any, prior: Any) -> TagDecision:
        ones, offsets = np.ones(len(prior)), np.log(targets.odds / prior)
        return TagDecision(targets.classes, slopes=ones, offsets=offsets, thresholds=ones / 2)
