"""A user's backbone can combine the parts of a recipe freely."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from sklt.backbones import AutoAugment, Backbone, FastNet, LogitSettings, Recipe

from ..helpers.drawings import make_labels
from ..helpers.estimators import make_linear_classifier


class CustomBackbone(Backbone):
    def __init__(self, changes):
        self.changes = changes

    def body(self, shape):
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 64), nn.ReLU())

    def recipe(self, n_rows, given):
        return replace(super().recipe(n_rows, given), **self.changes)


def test_reported_logit_adjustment_is_applied():
    y = make_labels([100, 10, 3])
    noise = np.random.default_rng(0).integers(0, 256, (len(y), 8, 8, 3), np.uint8)
    unadjusted, adjusted = (
        make_linear_classifier(
            backbone=CustomBackbone({"logits": LogitSettings(tilt=tau)}), max_epochs=60
        ).fit(noise, y)
        for tau in (0.0, 1.0)
    )
    assert adjusted.recipe_.tilt > 0.05
    odds = unadjusted.predict_proba(noise) * np.bincount(y) ** -adjusted.recipe_.tilt
    expected = odds / odds.sum(1, keepdims=True)
    np.testing.assert_allclose(adjusted.predict_proba(noise), expected, atol=1e-5)


def test_n_views_above_encoder_limit_raises(train):
    with pytest.raises(ValueError, match="n_views=2.*at most 1"):
        make_linear_classifier(backbone=CustomBackbone({"augment": AutoAugment(n_views=2)})).fit(
            *train
        )


@pytest.mark.parametrize("lr", [0.01, None])
def test_optimizer_override_replaces_optimizer_class(lr):
    changed = Recipe(5, 32, torch.optim.RMSprop, lr).overridden({"optimizer": "sgd"})
    assert (changed.optimizer, changed.lr) == ("sgd", 0.05)


def test_subclass_supports_cuda_graphs_unless_it_overrides_the_network():
    def create_subclass(**members):
        return type("Subclass", (FastNet,), members)()

    assert create_subclass(recipe=CustomBackbone.recipe).supports_cuda_graphs
    assert not create_subclass(body=CustomBackbone.body).supports_cuda_graphs
    assert create_subclass(body=CustomBackbone.body, supports_cuda_graphs=True).supports_cuda_graphs
    assert not CustomBackbone({}).supports_cuda_graphs
