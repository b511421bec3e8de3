"""Early stopping, and skorch's schedulers and freezers."""

import numpy as np
import pytest
import torch
from skorch.callbacks import Callback, Freezer, LRScheduler, ParamMapper, PrintLog, Unfreezer
from skorch.utils import freeze_parameter
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, OneCycleLR, ReduceLROnPlateau

from ...helpers.drawings import make_patterns
from ...helpers.estimators import (
    BatchRecorder,
    FailOnTrainBegin,
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
)


class HeadLRRecorder(Callback):
    def initialize(self):
        self.rates_ = []
        return self

    def on_batch_end(self, net, **kwargs):
        self.rates_.append(net.head_optimizer_.param_groups[0]["lr"])


class InterruptOnce(Callback):
    armed = False

    def on_epoch_begin(self, net, **kwargs):
        if InterruptOnce.armed and len(net.history) == 4:
            InterruptOnce.armed = False
            raise KeyboardInterrupt


def create_convolution():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())


@pytest.mark.parametrize("early_stopping", [True, 2])
def test_early_stopping_holds_out_no_rows_of_a_three_image_class(early_stopping):
    train, test = make_patterns((600, 3), noise=150), make_patterns((100, 100), noise=150, seed=1)
    stopped = make_linear_classifier(early_stopping=early_stopping).fit(*train)
    assert stopped.class_counts_.tolist() == [600, 3]
    assert have_same_probabilities(stopped, make_linear_classifier().fit(*train), test[0])


def test_early_stopping_ignores_a_validation_class_of_one_image(train):
    X_val, y_val = make_patterns((50, 50, 1), seed=1)
    stopped = make_linear_classifier(early_stopping=True).fit(*train, X_val=X_val, y_val=y_val)
    assert len(stopped.history_[:, "valid_balanced_accuracy"]) == 12
    assert have_same_probabilities(stopped, make_linear_classifier().fit(*train), X_val)


def test_early_stopping_stops_on_a_split_that_is_large_enough():
    clf = make_linear_classifier(early_stopping=True).fit(*make_patterns((600, 400)))
    assert len(clf.history_) < 12
    assert clf.class_counts_.tolist() == [540, 360]


def test_one_cycle_peaks_at_the_head_learning_rate(train):
    def record_head_lrs(*callbacks):
        recorder = HeadLRRecorder()
        params = {"schedule": "constant", "lr": 0.02, "batch_size": 44, "max_epochs": 5}
        make_tiny_classifier(callbacks=[*callbacks, recorder], **params).fit(*train)
        return recorder.rates_

    base_lr = record_head_lrs()[0]
    rates = record_head_lrs(
        LRScheduler(OneCycleLR, step_every="batch", max_lr=0.02, total_steps=10)
    )
    np.testing.assert_allclose([rates[0], max(rates)], [base_lr / 25, base_lr])


@pytest.mark.parametrize(
    "create_callbacks",
    [
        lambda: [LRScheduler(OneCycleLR, step_every="batch", max_lr=0.01, total_steps=16)],
        lambda: [LRScheduler(CosineAnnealingWarmRestarts, T_0=2, T_mult=2)],
        lambda: [LRScheduler(ReduceLROnPlateau, monitor="valid_loss", patience=3, threshold=0.999)],
        lambda: [Freezer("encoder.*"), Unfreezer("encoder.*", at=6)],
    ],
    ids=["one cycle", "warm restarts", "plateau", "freezers"],
)
def test_a_callback_keeps_its_state_when_a_fit_resumes(tmp_path, train, create_callbacks):
    X_val, y_val = make_patterns(seed=1)

    def fit_classifier(**params):
        params |= {"schedule": "constant", "max_epochs": 8, "batch_size": 44}
        clf = make_linear_classifier(
            backbone=create_convolution(),
            callbacks=[InterruptOnce(), *create_callbacks()],
            **params,
        )
        return clf.fit(*train, X_val=X_val, y_val=y_val)

    uninterrupted, InterruptOnce.armed = fit_classifier(), True
    with pytest.raises(KeyboardInterrupt):
        fit_classifier(checkpoint=tmp_path)
    resumed = fit_classifier(checkpoint=tmp_path)
    assert resumed.history_[:, "lr"] == uninterrupted.history_[:, "lr"]
    assert have_same_probabilities(resumed, uninterrupted, train[0])


def test_refitting_one_estimator_resumes_with_a_freezer_and_a_logger(tmp_path, train):
    recorder, lines = BatchRecorder(), []
    freezer = ParamMapper("encoder.*", fn=freeze_parameter, at=2)
    callbacks = [InterruptOnce(), freezer, PrintLog(sink=lambda line: lines.append(line)), recorder]
    clf = make_linear_classifier(
        backbone=create_convolution(), callbacks=callbacks, max_epochs=5, batch_size=88
    )
    expected, InterruptOnce.armed = clf.fit(*train).predict_proba(train[0]), True
    with pytest.raises(KeyboardInterrupt):
        clf.set_params(checkpoint=tmp_path).fit(*train)
    lines.clear()
    np.testing.assert_array_equal(clf.fit(*train).predict_proba(train[0]), expected)
    assert len(recorder.train_) == 2
    assert [line.split()[0] for line in lines[2:]] == ["1", "2", "3", "4", "5"]


@pytest.mark.parametrize("params", [{}, {"optimizer": "sgd", "lr": 0.01}, {"optimizer": "adamw"}])
def test_unfreezer_reverts_freezer(train, params):
    def fit_encoder_weights(*callbacks):
        clf = make_linear_classifier(
            backbone=create_convolution(), callbacks=[Freezer("encoder.*"), *callbacks], **params
        )
        return next(clf.fit(*train).net_.module_.encoder.parameters())

    assert torch.equal(fit_encoder_weights(), create_convolution()[0].weight)
    assert not torch.equal(
        fit_encoder_weights(Unfreezer("encoder.*", at=3)), create_convolution()[0].weight
    )


@pytest.mark.parametrize("pattern", ["encoder.*", "body.*"])
def test_unfreezer_of_frozen_backbone_raises(train, pattern):
    backbone = create_convolution().requires_grad_(False)
    clf = make_linear_classifier(
        backbone=backbone, callbacks=[Unfreezer(pattern, at=2), FailOnTrainBegin()]
    )
    with pytest.raises(ValueError, match="Unfreezer matches"):
        clf.fit(*train)
