"""How `time_limit` sizes a plan. The benchmark `real` checks that fits end in time."""

import math

import numpy as np
import pytest

from sklt.backbones import Pretrained

from ..helpers.drawings import make_arrows
from ..helpers.estimators import (
    have_same_probabilities,
    make_linear_classifier,
    save_random_weights,
)
from ..helpers.multilabel import make_tagged_images, make_tagger


@pytest.fixture
def make_slow_classifier(tmp_path, monkeypatch):
    """Return a factory of classifiers that measure 1 s to embed 80×80 px, and 3 s to train."""
    budget = "sklt._training.time_budget.TimeBudget"
    monkeypatch.setattr(
        f"{budget}._measure_inference", lambda _, context, plan: (0, math.prod(plan.size) / 6400, 8)
    )
    monkeypatch.setattr(
        f"{budget}._measure_training", lambda _, context, plan, seconds: 3 * seconds
    )
    backbone = Pretrained("test_vit", "auto", save_random_weights(tmp_path, "test_vit")[1])
    return lambda **params: make_linear_classifier(
        backbone=backbone, **{"max_epochs": "auto", **params}
    )


def test_longer_limits_get_more_pixels_and_then_more_epochs(make_slow_classifier):
    X, y = make_arrows([30, 20, 10, 10])
    short, medium, long = (make_slow_classifier(time_limit=t).fit(X, y) for t in (50, 200, 700))
    assert [clf.backbone_.finetune for clf in (short, medium, long)] == ["none", "none", "full"]
    assert short.recipe_.image_size < medium.recipe_.image_size == long.recipe_.image_size
    assert "time_limit" in medium.recipe_.evidence["reason"]
    assert long.recipe_.max_epochs == 2
    values = {name: long.recipe_[name] for name in ("image_size", "max_epochs", "batch_size", "lr")}
    assert have_same_probabilities(
        make_linear_classifier(backbone=long.backbone_, **values).fit(X, y), long, X, atol=1e-4
    )


def test_a_limit_just_above_a_linear_probe_skips_the_selection(make_slow_classifier):
    X, y = make_arrows([30, 20, 10, 10])
    tight, ample = (make_slow_classifier(time_limit=t).fit(X, y) for t in (100, 270))
    assert tight.recipe_.image_size == ample.recipe_.image_size
    assert "frozen_accuracy" not in tight.recipe_.evidence
    assert "frozen_accuracy" in ample.recipe_.evidence


def test_patch_dropout_follows_the_reduced_image_size(make_slow_classifier):
    X, y = make_arrows([30, 20, 10, 10], side=160)
    clf = make_slow_classifier(time_limit=200).set_params(backbone__finetune="full").fit(X, y)
    assert math.prod(clf.recipe_.image_size) / 16**2 <= 32
    assert clf.backbone_.patch_dropout == 0


@pytest.mark.parametrize(("limit", "params"), [(90, {"image_size": 96}), (700, {"max_epochs": 50})])
def test_a_limit_that_excludes_the_users_settings_is_an_error(make_slow_classifier, limit, params):
    with pytest.raises(ValueError, match=rf"time_limit={limit} is too short.*about \d+ seconds"):
        make_slow_classifier(time_limit=limit, **params).fit(*make_arrows([30, 20, 10, 10]))


def test_epochs_are_capped_under_a_long_limit(train):
    default, long = (
        make_linear_classifier(max_epochs="auto", time_limit=t).fit(*train) for t in (None, 10**5)
    )
    assert long.recipe_.max_epochs == 3 * default.recipe_.max_epochs
    assert (
        make_linear_classifier(max_epochs=2, time_limit=10**5).fit(*train).recipe_.max_epochs == 2
    )


def test_a_tagger_takes_a_limit():
    X, Y = make_tagged_images()
    np.testing.assert_array_equal(
        make_tagger(time_limit=10**5).fit(X, Y).thresholds_, make_tagger().fit(X, Y).thresholds_
    )


@pytest.mark.parametrize("limit", [0, -1, "60", 1e-6])
def test_an_invalid_limit_names_the_parameter(train, limit):
    with pytest.raises(ValueError, match="time_limit"):
        make_linear_classifier(time_limit=limit).fit(*train)
