"""A replayed fit equals an eager one: with real graphs on CUDA, and a fake on the CPU."""

import sys
from functools import partialmethod

import numpy as np
import pytest
import torch
from skorch.callbacks import Callback, Freezer, GradientNormClipping, LRScheduler, Unfreezer

from sklt.augment import TailMix
from sklt.backbones import FastNet, FastNetLarge, Pretrained
from sklt.losses import LOSSES, OHEM, TAG_LOSSES, CrossEntropy
from sklt.rebalance import REBALANCERS
from sklt.samplers import SAMPLERS

from ...helpers.estimators import (
    BatchRecorder,
    FixedRecipeFastNet,
    make_tiny_classifier,
    save_random_weights,
)
from ...helpers.multilabel import make_tagged_images, make_tagger
from ...helpers.recorded_graphs import RecordedGraphs

SCHEDULES = ["warmup_linear", "cosine", "step", "constant"]


@pytest.fixture
def compare_with_eager(device, train, monkeypatch):
    """Return a function that checks a replayed fit against an eager one, and counts replays."""
    if device == "mps":
        pytest.skip("MPS has no graphs")

    def fit_and_predict(params, make_estimator, data):
        defaults = {"max_epochs": 3, "batch_size": 22, "precision": "float32", "device": device}
        weights = np.linspace(0.5, 1.5, len(data[1]))
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            return make_estimator(**defaults | params).fit(*data, weights).predict_proba(data[0])

    def compare_with_eager(make_estimator=make_tiny_classifier, data=train, **params):
        monkeypatch.setenv("SKLT_CUDA_GRAPHS", "0")
        get_replay_count = count_replays(monkeypatch, device)
        eager = fit_and_predict(params, make_estimator, data)
        assert not get_replay_count()
        monkeypatch.delenv("SKLT_CUDA_GRAPHS")
        if device == "cpu":
            monkeypatch.setattr("sklt._training.loop.graphed_step.CudaGraphs", RecordedGraphs)
            make_adadelta_capturable(monkeypatch)
        # Optimizers round differently when the rate is a tensor, and training amplifies that.
        np.testing.assert_allclose(
            fit_and_predict(params, make_estimator, data),
            eager,
            atol=2e-3 if device == "cuda" else 1e-3,
        )
        return get_replay_count()

    return compare_with_eager


def count_replays(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(RecordedGraphs, "tapes", [])
        return lambda: sum(tape.n_replays for tape in RecordedGraphs.tapes)
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return lambda: len(calls)


def make_adadelta_capturable(monkeypatch):
    """Make Adadelta take its CUDA code path, which accepts a tensor as `lr`."""
    module, cls = sys.modules["torch.optim.adadelta"], torch.optim.Adadelta
    monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["cpu"])
    monkeypatch.setattr(cls, "__init__", partialmethod(cls.__init__, foreach=True))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "params",
    [{"loss": name} for name in LOSSES]
    + [{"sampler": name} for name in SAMPLERS]
    + [{"augment": mixer} for mixer in ["mixup", "cutmix", "cmo", TailMix()]]
    + [{"optimizer": name} for name in ["sgd", "adam", "adamw", "adadelta"]]
    + [{"schedule": name} for name in SCHEDULES]
    + [{"rebalance": name} for name in REBALANCERS]
    + [{"backbone": FastNet(0.25, experts=2)}, {"weight_decay": 0.1}, {"batch_size": 17}]
    + [{"backbone": "lenet5", "validation_fraction": 0.2}],
    ids=str,
)
def test_replayed_fit_equals_eager_fit(compare_with_eager, params):
    assert compare_with_eager(**params) >= 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "params",
    [{"loss": name} for name in TAG_LOSSES]
    + [{"sampler": "progressive", "augment": TailMix(), "backbone": FastNet(0.25, experts=2)}],
    ids=str,
)
def test_replayed_tagger_equals_eager_tagger(compare_with_eager, params):
    assert compare_with_eager(make_tagger, make_tagged_images(), cv=None, **params) >= 3


def test_random_operations_and_sharpness_aware_steps_are_replayed(compare_with_eager, monkeypatch):
    monkeypatch.setattr(FastNet, "recipe", FixedRecipeFastNet.recipe)
    assert compare_with_eager(backbone=FastNetLarge(0.1)) >= 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "finetune"), [("test_vit", "lora"), ("test_vit", "full"), ("test_convnext", "last")]
)
def test_pretrained_tuning_is_replayed(compare_with_eager, tmp_path, name, finetune):
    backbone = Pretrained(name, finetune, save_random_weights(tmp_path, name)[1])
    assert compare_with_eager(backbone=backbone, image_size=32) >= 3


class RaiseGamma(Callback):
    def on_epoch_end(self, net, **kwargs):
        net.criterion_.loss.gamma += 1


@pytest.mark.parametrize(
    "callbacks",
    [
        [LRScheduler("StepLR", step_size=2, gamma=0.5, step_every="batch")],
        [Freezer("head.delta"), Unfreezer("head.delta", at=2)],
        [RaiseGamma()],
    ],
    ids=["scheduler", "unfreezer", "custom"],
)
def test_replay_reflects_changes_by_callbacks(compare_with_eager, callbacks):
    assert compare_with_eager(callbacks=callbacks, schedule="constant", loss="focal") >= 3


def test_momentum_schedule_runs_eagerly(compare_with_eager):
    cycle = LRScheduler(
        torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=13, step_every="batch"
    )
    assert compare_with_eager(callbacks=[cycle], schedule="constant", optimizer="sgd") == 0


class CustomLoss(CrossEntropy):
    def per_sample(self, logits, y):
        return 2 * super().per_sample(logits, y)


@pytest.mark.parametrize(
    "params",
    [
        {"loss": torch.nn.CrossEntropyLoss(reduction="none")},
        {"loss": OHEM(CustomLoss())},
        {"backbone": torch.nn.Flatten()},
        {"optimizer": torch.optim.NAdam},
        {"callbacks": [GradientNormClipping(1.0)]},
        {"callbacks": [BatchRecorder()]},
    ],
    ids=["function", "inner loss", "module", "optimizer", "gradients", "batches"],
)
def test_custom_code_runs_eagerly(compare_with_eager, params):
    assert compare_with_eager(**params) == 0


def test_failed_capture_falls_back_to_eager_steps(compare_with_eager, monkeypatch, device):
    per_sample = CrossEntropy.per_sample

    def compute_loss_with_sync(self, logits, y):
        return per_sample(self, logits, y) + 0 * logits.sum().item()

    monkeypatch.setattr(CrossEntropy, "per_sample", compute_loss_with_sync)
    with pytest.warns(UserWarning, match="could not be captured") as caught:
        assert compare_with_eager(loss="cross_entropy") == 0
    assert len(caught) == 1
    assert torch.rand(2, device=device).isfinite().all()


class Interrupt(Callback):
    armed = False

    def on_epoch_begin(self, net, **kwargs):
        if Interrupt.armed and len(net.history) == 3:
            Interrupt.armed = False
            raise KeyboardInterrupt


@pytest.mark.parametrize("loss", ["balanced_softmax", "prototype"])
def test_replayed_fit_resumes_from_checkpoint(compare_with_eager, train, device, tmp_path, loss):
    assert compare_with_eager(loss=loss)
    clf = make_tiny_classifier(
        loss=loss, max_epochs=4, batch_size=22, device=device, callbacks=[Interrupt()]
    )
    expected = clf.set_params(precision="float32").fit(*train).predict_proba(train[0])
    Interrupt.armed = True
    with pytest.raises(KeyboardInterrupt):
        clf.set_params(checkpoint=tmp_path).fit(*train)
    np.testing.assert_allclose(clf.fit(*train).predict_proba(train[0]), expected, atol=5e-3)
