from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from skorch.callbacks import Callback

import sklt
from sklt.backbones import FastNet, FastNetLarge

from ..helpers.drawings import (
    create_flat_colour_generator,
    make_arrows,
    make_patterns,
    make_slanted_arrows,
)
from ..helpers.estimators import FixedRecipeFastNet, have_same_probabilities, make_tiny_classifier


@pytest.mark.parametrize(
    "draw",
    [
        make_arrows,
        make_slanted_arrows,
        create_flat_colour_generator([[100] * 3, [115] * 3, [130] * 3, [145] * 3]),
        create_flat_colour_generator(
            [[140, 120, 120], [120, 140, 120], [120, 120, 140], [127] * 3]
        ),
    ],
    ids=["mirror", "angle", "brightness", "colour"],
)
def test_random_operations_do_not_change_a_label(draw):
    clf = make_tiny_classifier(backbone=FixedRecipeFastNet(0.5), max_epochs=30).fit(
        *draw([120, 60, 30, 14], seed=0)
    )
    assert clf.score(*draw([50] * 4, seed=1)) >= 0.99


def test_random_operations_require_enough_steps():
    def get_probability(n_rows, **overrides):
        return FastNet().recipe(n_rows, overrides).augment.operations

    assert get_probability(300) == get_probability(12_000, max_epochs=10) == 0
    assert 0.5 < get_probability(12_000) < get_probability(12_000, max_epochs=80) < 1


@pytest.mark.parametrize("params", [{"augment": "basic"}, {"augment": None}, {"loss": "ohem"}])
def test_random_operations_are_disabled_without_automatic_mixing(train, params):
    assert (
        make_tiny_classifier(backbone=FixedRecipeFastNet(0.25), max_epochs=1, **params)
        .fit(*train)
        .recipe_.operations
        == 0
    )


@pytest.mark.parametrize(
    "backbone", [FastNet(0.25, depth=2, expansion=1), FastNetLarge(0.1)], ids=str
)
def test_deeper_networks_and_their_gates_are_saved(train, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(FastNet, "recipe", FixedRecipeFastNet.recipe)
    clf = make_tiny_classifier(backbone=backbone, max_epochs=1).fit(*train)
    clf.save(tmp_path / "model.sklt")
    loaded = sklt.load(tmp_path / "model.sklt")
    assert loaded.recipe_.operations > 0 and have_same_probabilities(clf, loaded, train[0])
    assert sum(isinstance(layer, torch.nn.Conv2d) for layer in loaded.net_.module_.modules()) == 10


def test_expansion_multiplies_the_features(train):
    def count_features(expansion):
        clf = make_tiny_classifier(
            backbone=FastNet(0.5, experts=2, expansion=expansion), max_epochs=1
        )
        return clf.fit(*train).embed(train[0]).shape[1]

    assert count_features(4) == 2 * count_features(2) == 4 * count_features(1)


@pytest.mark.parametrize("name", ["depth", "expansion"])
@pytest.mark.parametrize("value", [0, 1.5, 9])
def test_invalid_depth_or_expansion_raises(train, name, value):
    with pytest.raises(ValueError, match=f"{name} must be an integer"):
        make_tiny_classifier(backbone=FastNet(**{name: value})).fit(*train)


class SharpnessAware(FastNet):
    def recipe(self, n_rows, given):
        return replace(super().recipe(n_rows, given), sam_radius=0.05)


class CheckGradient(Callback):
    """Compares the gradient of the first step with one computed from the definition."""

    def on_train_begin(self, net, **kwargs):
        self.start_ = {name: w.detach().clone() for name, w in net.module_.named_parameters()}

    def on_grad_computed(self, net, batch=None, **kwargs):
        def compute_gradients(weights):
            def compute_loss(weights):
                logits = torch.func.functional_call(net.module_, weights, batch[0])
                return F.cross_entropy(logits, batch[1])

            weights = {name: w.clone().requires_grad_() for name, w in weights.items()}
            return dict(
                zip(weights, torch.autograd.grad(compute_loss(weights), list(weights.values())))
            )

        trained = {n: w for n, w in net.module_.named_parameters() if w.grad is not None}
        initial = {name: self.start_[name] for name in trained}
        perturbed = {
            name: initial[name] + (g.ndim == 4) * 0.05 * initial[name].norm() * g / g.norm()
            for name, g in compute_gradients(initial).items()
        }
        for name, expected in compute_gradients(perturbed).items():
            torch.testing.assert_close(trained[name].grad, expected, atol=1e-4, rtol=1e-3)
            torch.testing.assert_close(trained[name].detach(), initial[name])
        CheckGradient.n_checked = len(trained)


def test_sam_uses_gradient_at_perturbed_weights_and_restores_them():
    def compute_cross_entropy(logits, y):
        return F.cross_entropy(logits, y, reduction="none")

    params = {
        "loss": compute_cross_entropy,
        "augment": None,
        "precision": "float32",
        "max_epochs": 1,
    }
    clf = make_tiny_classifier(backbone=SharpnessAware(0.25), callbacks=[CheckGradient()], **params)
    clf.fit(*make_patterns((10, 6)))
    assert CheckGradient.n_checked == 16


def test_sam_second_pass_does_not_update_batch_norm():
    def fit_running_statistics(backbone):
        clf = make_tiny_classifier(backbone=backbone, max_epochs=1).fit(*make_patterns((10, 6)))
        return {k: v for k, v in clf.net_.module_.named_buffers() if "running" in k}

    expected = fit_running_statistics(FastNet(0.25))
    assert expected
    torch.testing.assert_close(fit_running_statistics(SharpnessAware(0.25)), expected)
