import contextlib
import io
import pickle

import numpy as np
import pytest
import sklearn
import torch
from imblearn.over_sampling import RandomOverSampler
from imblearn.pipeline import make_pipeline
from sklearn.model_selection import GroupKFold, cross_validate
from skorch.callbacks import (
    Callback,
    EarlyStopping,
    EpochScoring,
    GradientNormClipping,
    LRScheduler,
)
from torch import nn

from sklt.augment import AUGMENTATIONS, Blur, GaussianNoise, Rotate90, TailMix
from sklt.backbones import BACKBONES, FastNet, FastNetLarge, LeNet5, Pretrained, ResNet, SmallCNN
from sklt.losses import LOSSES
from sklt.samplers import SAMPLERS

from ...helpers.drawings import make_patterns
from ...helpers.estimators import (
    BatchRecorder,
    FixedRecipeFastNet,
    have_same_probabilities,
    make_linear_classifier,
    make_tiny_classifier,
    save_random_weights,
)

FROM_SCRATCH = [name for name in BACKBONES if name not in ("pretrained", "fastnet_large")]
FROM_SCRATCH += [FastNetLarge(0.25)]


class StepsDone(Exception):
    pass


class StopAfterTwoSteps(Callback):
    def on_batch_end(self, net, batch=None, loss=None, **kwargs):
        assert batch[0].is_meta and loss.is_meta
        if len(net.history[-1]["batches"]) == 2:
            raise StepsDone


@pytest.mark.parametrize(
    "params",
    [{"backbone": name} for name in [*FROM_SCRATCH, FastNet(experts=2), FixedRecipeFastNet(0.25)]]
    + [{"loss": name} for name in LOSSES]
    + [{"sampler": name} for name in SAMPLERS]
    + [{"augment": name} for name in AUGMENTATIONS]
    + [{"augment": [Blur(), GaussianNoise(), Rotate90(), TailMix()]}, {"optimizer": "sgd"}],
    ids=str,
)
def test_step_does_not_synchronize(train, params):
    """On the meta device, a tensor left on the host or a hidden `.item()` fails."""
    with pytest.raises(StepsDone):
        make_tiny_classifier(device="meta", callbacks=[StopAfterTwoSteps()], **params).fit(
            *train, np.ones(88)
        )


@pytest.mark.parametrize("backbone", [*FROM_SCRATCH, LeNet5("tanh"), SmallCNN("sigmoid")], ids=str)
def test_each_backbone_learns(train, test, backbone, device):
    max_epochs = 10 if backbone == "resnet18" else 20
    clf = make_tiny_classifier(backbone=backbone, max_epochs=max_epochs, device=device)
    assert clf.fit(*train).score(*test) > 0.8


@pytest.mark.parametrize(
    ("backbone", "shape", "parameter_count"),
    [
        (ResNet(18), (3, 32, 32), 11_168_832),
        (ResNet(32), (3, 32, 32), 463_504),
        (LeNet5(), (1, 28, 28), 60_856),
        (SmallCNN(), (1, 28, 28), 288_620),
    ],
)
def test_classic_backbones_have_the_published_parameter_count(backbone, shape, parameter_count):
    assert (
        sum(weight.numel() for weight in backbone.build(shape, None).parameters())
        == parameter_count
    )


@pytest.mark.parametrize("backbone", ["linear", "lenet5", make_tiny_classifier().backbone], ids=str)
@pytest.mark.parametrize(
    "optimizer", ["muon", "sgd", "adam", "adamw", "adadelta", torch.optim.NAdam]
)
def test_each_optimizer_learns(train, test, backbone, optimizer, device):
    clf = make_tiny_classifier(backbone=backbone, optimizer=optimizer, max_epochs=20, device=device)
    assert clf.fit(*train).score(*test) > 0.8


@pytest.mark.parametrize("backbone", [FastNet(0.25, experts=2), "lenet5"], ids=str)
def test_muon_gives_the_same_model_with_padded_batches(train, backbone):
    class PadAsOnGpu(Callback):
        def on_train_begin(self, net, **kwargs):
            net.optimizer_.pads_matrices = True

    params = {"backbone": backbone, "optimizer": "muon", "max_epochs": 2, "precision": "float32"}
    padded = make_tiny_classifier(callbacks=[PadAsOnGpu()], **params).fit(*train)
    assert have_same_probabilities(
        padded, make_tiny_classifier(**params).fit(*train), train[0], 1e-4
    )


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("linear", [1, 0.5, 0.1]),
        ("warmup_linear", [0.1, 0.5 / 0.9, 0.1 / 0.9]),
        ("cosine", [1, 0.5, 0.02447]),
        ("step", [1, 1, 0.01]),
        ("constant", [1, 1, 1]),
        (lambda progress: progress**2, [0, 0.25, 0.81]),
    ],
)
def test_schedule_scales_the_learning_rate(train, schedule, factors):
    recorder = BatchRecorder()
    make_linear_classifier(
        schedule=schedule, lr=0.02, max_epochs=5, batch_size=44, callbacks=[recorder]
    ).fit(*train)
    np.testing.assert_allclose(
        np.take(recorder.rates_, [0, 5, 9]), 0.02 * np.array(factors), rtol=1e-3
    )


def test_classic_backbone_uses_only_the_overrides(train):
    recorder, overrides = BatchRecorder(), {"lr": 0.03, "momentum": 0.5, "weight_decay": 1e-3}
    clf = make_tiny_classifier(
        backbone="resnet32", optimizer="sgd", schedule="constant", augment=None, max_epochs=1
    )
    clf.set_params(callbacks=[recorder], **overrides).fit(*train)
    (group,) = recorder.optimizer_.param_groups
    assert type(recorder.optimizer_) is torch.optim.SGD
    assert overrides.items() <= group.items() and not group["nesterov"]
    trained = [weight for weight in clf.net_.module_.parameters() if weight.requires_grad]
    assert len(group["params"]) == len(trained)
    assert (clf.recipe_.smoothing, clf.recipe_.mirror) == (0, False)
    assert len(recorder.seen(recorder.train_)) == 88


def test_full_tuning_has_one_learning_rate_for_each_block_rising_with_depth(train, tmp_path):
    recorder = BatchRecorder()
    backbone = Pretrained("test_vit", "full", save_random_weights(tmp_path, "test_vit")[1])
    clf = make_linear_classifier(
        backbone=backbone, image_size=32, max_epochs=1, callbacks=[recorder]
    ).fit(*train)
    groups = recorder.optimizer_.param_groups
    lr_by_weight = {weight: group["lr"] for group in groups for weight in group["params"]}
    blocks = [layer for layer in clf.net_.module_.modules() if type(layer).__name__ == "Block"]
    lrs = [lr for block in blocks for lr in {lr_by_weight[w] for w in block.parameters()}]
    assert len(lrs) == len(blocks) and lrs == sorted(lrs) and lrs[-1] > 2 * lrs[0]


def test_fitted_net_can_be_pickled(train):
    clf = make_tiny_classifier(max_epochs=1).fit(*train)
    net = pickle.loads(pickle.dumps(clf.net_))
    np.testing.assert_allclose(net.predict_proba(train[0]), clf.predict_proba(train[0]), atol=1e-5)
    np.testing.assert_array_equal(net.predict(train[0]), clf.predict(train[0]))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_precision_learns(train, test, precision, device):
    clf = make_tiny_classifier(precision=precision, device=device).fit(*train)
    assert clf.recipe_.precision == precision
    assert clf.score(*test) > 0.8


@pytest.mark.parametrize("sampler", [None, "over", "emsgd", RandomOverSampler()], ids=str)
def test_validation_rows_are_not_sampled_or_counted(sampler):
    X, y = make_patterns((60, 20, 1))
    recorder = BatchRecorder()
    clf = make_linear_classifier(
        sampler=sampler, validation_fraction=0.25, callbacks=[recorder]
    ).fit(X, y)
    assert clf.class_counts_.tolist() == [45, 15, 1]
    assert len(recorder.seen(recorder.valid_)) == 20
    assert not recorder.seen(recorder.valid_) & recorder.seen(recorder.train_)
    assert clf.history_[-1, "valid_balanced_accuracy"] > 0.9


def test_duplicates_from_a_pipeline_do_not_cross_the_validation_split(train):
    recorder = BatchRecorder()
    clf = make_linear_classifier(
        validation_fraction=0.3, image_shape=(8, 8, 3), callbacks=[recorder]
    )
    make_pipeline(RandomOverSampler(random_state=0), clf).fit(train[0].reshape(88, -1), train[1])
    assert recorder.valid_ and not recorder.seen(recorder.valid_) & recorder.seen(recorder.train_)


def encode_groups_in_pixels(X, y):
    groups = np.where(y == 2, 99, np.arange(len(y)) % 8)
    X[:, 0, 0, 0] = groups
    return groups


def decode_groups(batches):
    return {round(value * 255) for images, _ in batches for value in images[:, 0, 0, 0].tolist()}


def test_groups_do_not_cross_the_validation_split(train):
    groups, recorder = encode_groups_in_pixels(*train), BatchRecorder()
    make_linear_classifier(validation_fraction=0.3, callbacks=[recorder]).fit(
        *train, groups=groups.astype(str)
    )
    assert recorder.valid_ and not decode_groups(recorder.train_) & decode_groups(recorder.valid_)
    assert 99 in decode_groups(recorder.train_)


def test_groups_support_metadata_routing(train):
    groups = encode_groups_in_pixels(*train)
    with sklearn.config_context(enable_metadata_routing=True):
        clf = make_linear_classifier(
            validation_fraction=0.3, callbacks=[BatchRecorder()]
        ).set_fit_request(groups=True)
        result = cross_validate(
            clf, *train, cv=GroupKFold(2), params={"groups": groups}, return_estimator=True
        )
    for (recorder,) in (fitted.callbacks for fitted in result["estimator"]):
        assert recorder.valid_ and not decode_groups(recorder.train_) & decode_groups(
            recorder.valid_
        )


def test_infeasible_validation_split_raises(train):
    with pytest.raises(ValueError, match="X_val"):
        make_linear_classifier(early_stopping=True).fit(*train, groups=train[1])


def test_early_stopping_restores_the_best_epoch(device):
    train, valid = make_patterns(noise=400), make_patterns([30] * 3, noise=400, seed=1)
    clf = make_linear_classifier(early_stopping=3, max_epochs=200, device=device).fit(
        *train, X_val=valid[0], y_val=valid[1]
    )
    scores = clf.history_[:, "valid_balanced_accuracy"]
    assert len(scores) == np.argmax(scores) + 4 < 200
    assert clf.score(*valid) == pytest.approx(max(scores))
    assert clf.class_counts_.sum() == 88


def test_invalid_validation_set_raises(train):
    X, y = train
    for X_val, y_val, message in [
        (X, None, "both"),
        (X, y + 1, "not in the training data: 3"),
        (make_patterns(seed=1)[0] / 255, y, "fractional"),
    ]:
        with pytest.raises(ValueError, match=message):
            make_linear_classifier().fit(X, y, X_val=X_val, y_val=y_val)


def test_skorch_callbacks_score_clip_schedule_and_stop(train):
    callbacks = [
        EpochScoring("accuracy", lower_is_better=False),
        GradientNormClipping(1.0),
        LRScheduler("StepLR", step_size=1, gamma=0.5),
        ("stop", EarlyStopping(patience=2, threshold=0.99)),
    ]
    clf = make_linear_classifier(
        callbacks=callbacks, validation_fraction=0.2, schedule="constant", lr=0.04
    ).fit(*train)
    assert clf.history_[:, "lr"] == [0.04, 0.02, 0.01]
    assert clf.history_[-1, "accuracy"] > 0.8
    with pytest.raises(ValueError, match="schedule='constant'"):
        clf.set_params(schedule="cosine").fit(*train)


def test_loss_module_parameters_are_trained(train):
    class ScaledCrossEntropy(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(()))

        def forward(self, logits, y):
            return nn.functional.cross_entropy(logits * self.scale, y)

    loss = ScaledCrossEntropy()
    assert not have_same_probabilities(
        make_linear_classifier(loss=loss).fit(*train),
        make_linear_classifier(loss=nn.CrossEntropyLoss()).fit(*train),
        train[0],
        1e-4,
    )
    assert loss.scale.item() == 1


@pytest.mark.parametrize(("verbose", "shown"), [("auto", False), (False, False), (True, True)])
def test_progress_bar_follows_verbose(train, verbose, shown):
    output = io.StringIO()
    with contextlib.redirect_stderr(output), contextlib.redirect_stdout(output):
        make_linear_classifier(verbose=verbose).fit(*train).predict(train[0])
    assert ("epoch 12/12" in output.getvalue()) if shown else not output.getvalue()


def test_out_of_memory_error_names_the_parameters(train):
    def allocate_too_much(images):
        return images + torch.empty(2**50).sum()

    with pytest.raises(MemoryError, match="batch_size or image_size"):
        make_tiny_classifier(augment=allocate_too_much).fit(*train)


def test_mps_generator_is_seeded_and_restored(monkeypatch):
    """With a fake, since most machines have no MPS. No public call takes an absent device."""
    from sklt._utils.seeds import fork_random_state

    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, _: generator.set_state(state))
    with fork_random_state(7, torch.device("mps")):
        assert generator.initial_seed() == 7
    assert generator.initial_seed() == 1
