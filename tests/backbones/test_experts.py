import numpy as np
import pytest
import torch
from skorch.callbacks import Callback

import sklt
from sklt.augment import TailMix
from sklt.backbones import FastNet
from sklt.losses import LOSSES, BalancedSoftmax
from sklt.rebalance import REBALANCERS

from ..helpers.drawings import make_patterns
from ..helpers.estimators import have_same_probabilities, make_tiny_classifier


def make_three_experts(**params):
    return make_tiny_classifier(backbone=FastNet(0.5, experts=3), **params)


class RecordingLoss(BalancedSoftmax):
    calls = []

    def per_sample(self, logits, y):
        self.calls.append((logits.detach().chunk(3), y.chunk(3)))
        return super().per_sample(logits, y)


class CheckMeanLogits(Callback):
    def on_batch_end(self, net, batch=None, y_pred=None, **kwargs):
        logits, labels = RecordingLoss.calls[-1]
        assert all(y.equal(batch[1]) for y in labels)
        torch.testing.assert_close(y_pred, torch.stack(logits).mean(0))


def test_each_expert_is_trained_on_separate_loss_rows(train):
    make_three_experts(loss=RecordingLoss(), callbacks=[CheckMeanLogits()]).fit(*train)
    logits, labels = RecordingLoss.calls[-1]
    for expert_logits, y in zip(logits, labels):
        assert (expert_logits.argmax(1) == y).float().mean() > 0.9
    assert not torch.allclose(logits[0], logits[1], atol=0.01)


def compute_expert_logits(network, images):
    return network.head(network.encoder(images), network.encoder.split)


@pytest.mark.parametrize(("loss", "atol"), [("balanced_softmax", 1e-5), ("ldam", 0.01)])
def test_logits_equal_mean_of_expert_logits(train, loss, atol):
    network = make_three_experts(loss=loss, precision="float32").fit(*train).net_.module_
    images = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    expected = network.head(network.encoder(images))
    torch.testing.assert_close(
        compute_expert_logits(network, images).mean(0), expected, rtol=0, atol=atol
    )


def test_fit_accepts_batch_size_one():
    X, y = make_patterns((3, 2))
    assert make_three_experts(batch_size=1, max_epochs=1).fit(X, y).predict(X).shape == (5,)


@pytest.mark.parametrize(
    "params",
    [{"loss": name} for name in LOSSES]
    + [{"rebalance": name} for name in REBALANCERS]
    + [{"augment": "mixup"}, {"augment": TailMix()}, {"optimizer": "adamw"}],
    ids=str,
)
def test_experts_work_with_every_strategy(train, test, params, device):
    weights = np.linspace(0.5, 1.5, len(train[1]))
    clf = make_three_experts(device=device, **params).fit(*train, sample_weight=weights)
    assert clf.score(*test) > 0.6


@pytest.mark.parametrize(
    ("backbone", "side", "n_experts", "channels"),
    [
        (FastNet(), 20, 4, 128),
        (FastNet(2), 20, 16, 128),
        (FastNet(2, experts=4), 20, 4, 256),
        (FastNet(0.5), 20, 1, 128),
        (FastNet(experts=1), 20, 1, 256),
        (FastNet(), 8, 1, 128),
        (FastNet(2), 8, 4, 128),
    ],
    ids=str,
)
def test_auto_experts_follow_width_and_image_size(backbone, side, n_experts, channels):
    X, y = make_patterns((4, 2), (side, side, 3))
    clf = make_tiny_classifier(backbone=backbone, max_epochs=1, augment=None).fit(X, y)
    assert clf.backbone_.experts == n_experts
    assert clf.embed(X).shape == (6, n_experts * channels * backbone.expansion)


def test_each_group_of_four_experts_has_separate_trunk(train):
    clf = make_tiny_classifier(backbone=FastNet(experts=8), precision="float32").fit(*train)
    network, images = clf.net_.module_, torch.rand(5, 3, 8, 8)
    before = compute_expert_logits(network, images)
    first_trained = next(w for w in network.encoder.parameters() if w.requires_grad)
    first_trained.data[0] *= -1
    after = compute_expert_logits(network, images)
    assert [a.equal(b) for a, b in zip(before, after)] == [False] * 4 + [True] * 4


@pytest.mark.parametrize("experts", [0, 2.5, "many", 17])
def test_invalid_experts_raises(train, experts):
    with pytest.raises(ValueError, match="experts must be an integer"):
        make_tiny_classifier(backbone=FastNet(experts=experts)).fit(*train)


def test_experts_are_saved_and_exported(train, test, tmp_path):
    clf, X = make_three_experts(precision="float32").fit(*train), test[0]
    clf.save(tmp_path / "model.sklt")
    assert have_same_probabilities(clf, sklt.load(tmp_path / "model.sklt"), X)
    example, batch = (torch.tensor(X[:4]),), [{0: torch.export.Dim.AUTO}]
    program = torch.export.export(clf.as_torch_module(), example, dynamic_shapes=batch)
    np.testing.assert_allclose(program.module()(torch.tensor(X)), clf.predict_proba(X), atol=1e-5)
