"""Tuning, and the choice of how much, on a tiny transformer with random weights."""

import numpy as np
import pytest
import torch
from skorch.callbacks import Callback

import sklt
from sklt.backbones import FastNet, Pretrained
from sklt.model_selection import compare_strategies
from sklt.samplers import WeightedSampler

from ..helpers.drawings import make_arrows, make_labels, make_patterns, write_class_directories
from ..helpers.estimators import (
    BatchRecorder,
    have_same_probabilities,
    make_linear_classifier,
    save_random_weights,
)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_random_weights(tmp_path_factory.mktemp("weights"), "test_vit", num_classes=0)[1]


@pytest.fixture
def tuner(weights):
    def make(finetune="lora", **params):
        defaults = {"image_size": 32, "max_epochs": 2}
        return make_linear_classifier(
            backbone=Pretrained("test_vit", finetune, weights), **{**defaults, **params}
        )

    return make


def test_adapters_change_only_linear_weights_and_leave_a_plain_network(tuner, train, device):
    start, tuned = (
        tuner(finetune, device=device).fit(*train).net_.module_.encoder.state_dict()
        for finetune in ("none", "lora")
    )
    assert list(start) == list(tuned)
    changed = [name for name in start if not torch.equal(start[name], tuned[name])]
    layers = {name.split(".", 4)[-1] for name in changed}
    assert layers == {f"{n}.weight" for n in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")}
    updates = [(tuned[name] - start[name]).cpu() for name in changed]
    assert max(torch.linalg.matrix_rank(update, rtol=1e-3) for update in updates) == 8


def test_merging_adapters_preserves_features(tuner, train):
    class LastFeatures(Callback):
        @torch.no_grad()
        def on_train_end(self, net, **_):
            seen.append(net.module_.encoder(torch.tensor(X).permute(0, 3, 1, 2) / 255))

    seen, (X, y) = [], make_patterns(shape=(32, 32, 3))
    # Under this loss's prior, the weights are not interpolated.
    clf = tuner(callbacks=[LastFeatures()], lr=5e-3, precision="float32", loss="cross_entropy")
    clf.fit(X, y)
    np.testing.assert_allclose(clf.embed(X), seen[-1], atol=1e-3)
    assert np.abs(clf.embed(X) - tuner("none").fit(X, y).embed(X)).max() > 0.1


def test_final_weights_keep_three_quarters_of_the_update(tuner, train, device):
    class LastWeights(Callback):
        def on_train_end(self, net, **_):
            trained.append(flatten_weights(net))

    def flatten_weights(net):
        return torch.cat([p.detach().flatten().cpu() for p in net.module_.encoder.parameters()])

    trained, initial = [], flatten_weights(tuner("none").fit(*train).net_)
    clf = tuner("full", callbacks=[LastWeights()], lr=1e-3, device=device).fit(*train)
    update = trained[-1] - initial
    assert update.abs().max() > 1e-3
    torch.testing.assert_close(flatten_weights(clf.net_), initial + 0.75 * update)


@pytest.mark.parametrize(
    "params",
    [
        {"sampler": "smote"},
        {"sampler": "emsgd", "loss": "cross_entropy"},
        {"sampler": "under", "loss": "bce"},
        {"loss": "ldam_drw"},
        {"loss": "prototype", "augment": "cutmix"},
        {"rebalance": "crt"},
        {"rebalance": "ncm", "optimizer": "muon"},
        {"validation_fraction": 0.3, "early_stopping": 1},
    ],
    ids=str,
)
def test_tuning_works_with_each_kind_of_strategy(tuner, train, test, params, tmp_path):
    clf = tuner(**params).fit(*train)
    assert clf.score(*test) > 0.8
    clf.save(tmp_path / "model.sklt")
    assert have_same_probabilities(sklt.load(tmp_path / "model.sklt"), clf, test[0])


def test_tuning_resumes_from_a_checkpoint(tuner, train, tmp_path):
    class Interrupt(Callback):
        def on_epoch_begin(self, net, **_):
            begun.append(len(net.history))
            if begun == [1, 2]:
                raise KeyboardInterrupt

    begun, clf = [], tuner(callbacks=[Interrupt()], checkpoint=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        clf.fit(*train)
    assert have_same_probabilities(clf.fit(*train), tuner().fit(*train), train[0])
    assert begun == [1, 2, 2]


def test_head_is_not_refitted_under_non_uniform_prior(tuner):
    X, y = make_patterns((90, 10), noise=0)
    X[:] = X[0] + np.random.default_rng(0).integers(9, size=X.shape, dtype=np.uint8)
    plain, balanced = (tuner(loss=loss, lr=1e-7).fit(X, y) for loss in ("cross_entropy", "auto"))
    np.testing.assert_allclose([plain.prior_[1], balanced.prior_[1]], [0.1, 0.5])
    assert plain.predict_proba(X)[:, 1].mean() < balanced.predict_proba(X)[:, 1].mean() - 0.05


def test_full_tuning_moves_late_layers_more_than_early_ones(tuner, train):
    start, tuned = (tuner(finetune, lr=1e-4).fit(*train) for finetune in ("none", "full"))
    before, after = (clf.net_.module_.encoder.body.transformer for clf in (start, tuned))
    first, last = (
        (after.get_parameter(name) - before.get_parameter(name)).abs().max()
        for name in ("blocks.0.attn.qkv.weight", "blocks.5.attn.qkv.weight")
    )
    assert last > 3 * first > 0
    constant = tuner("full", lr=1e-4, schedule="constant").fit(*train)
    assert constant.history_[-1, "lr"] == pytest.approx(1e-4)


def test_calibration_groups_are_not_finetuned_on_but_small_classes_are(tuner):
    X, y = make_patterns((60, 30, 6), (32, 32, 3))
    groups, recorder = np.arange(len(y)) // 3, BatchRecorder()
    clf = tuner(callbacks=[recorder], max_epochs=12).fit(X, y, groups=groups)
    images = np.concatenate([images for images, _ in recorder.train_]).transpose(0, 2, 3, 1)
    seen = {(255 * image).round().astype(np.uint8).tobytes() for image in images}
    is_seen = np.array([image.tobytes() in seen for image in X])
    assert np.bincount(y[~is_seen], minlength=3).tolist() == [6, 3, 0]
    assert not np.intersect1d(groups[is_seen], groups[~is_seen]).size
    assert clf.class_counts_.tolist() == [60, 30, 6]


def test_memorised_noise_gives_low_confidence_on_new_images(tuner):
    """A mean over seeds, since a temperature from 30 held-out rows varies widely."""
    scores, confidences = [], []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, y = rng.integers(256, size=(400, 32, 32, 3), dtype=np.uint8), np.arange(400) % 2
        clf = tuner("full", max_epochs=4, lr=1e-4).fit(X[:300], y[:300])
        scores.append(clf.score(X[:300], y[:300]))
        confidences.append(clf.predict_proba(X[300:]).max(1).mean())
    assert np.mean(scores) > 0.7
    assert np.mean(confidences) < 0.66


@pytest.mark.filterwarnings("ignore:The same image has two labels")
def test_finetuning_on_constant_images_predicts_prior(tuner):
    X, y = make_patterns((90, 20, 5))
    clf = tuner(max_epochs=4).fit(X[:1].repeat(len(y), 0), y)
    assert clf.recipe_.tilt == pytest.approx(0, abs=0.01)
    np.testing.assert_allclose(clf.predict_proba(X[:1])[0], clf.prior_, atol=0.08)


def test_adapters_need_linear_layers(train, tmp_path):
    _, file = save_random_weights(tmp_path, "test_resnet")
    with pytest.raises(ValueError, match="mostly convolutions"):
        make_linear_classifier(backbone=Pretrained("test_resnet", "lora", file)).fit(*train)


def test_separable_features_stay_frozen_and_give_the_frozen_model(tuner, train):
    X, y = make_patterns(noise=5)
    clf = tuner("auto").fit(X, y)
    assert clf.backbone_.finetune == "none" and clf.backbone.finetune == "auto"
    assert clf.recipe_.evidence["frozen_accuracy"] == 1
    assert have_same_probabilities(clf, tuner("none").fit(X, y), X, atol=1e-3)


def test_poor_features_are_tuned_and_the_evidence_is_saved(tuner, tmp_path):
    clf = tuner("auto").fit(*make_arrows([30, 20, 10, 10]))
    assert clf.backbone_.finetune == "full"
    assert clf.recipe_.evidence["frozen_accuracy"] < 0.7
    clf.save(tmp_path / "model.sklt")
    assert sklt.load(tmp_path / "model.sklt").recipe_.evidence == clf.recipe_.evidence


def test_more_pixels_get_fewer_epochs_and_adapters():
    backbone = Pretrained(finetune="lora")
    epochs = [backbone.recipe_at((224, 224), n, {}).max_epochs for n in (20, 500, 2000, 10**6)]
    assert epochs == [15, 6, 2, 1]


@pytest.mark.parametrize("noise", [0, 10])
def test_repeated_frames_do_not_inflate_held_out_score(tuner, noise):
    # Each class is six unrelated patterns, shot eight times each.
    X, objects = make_patterns([8] * 12, noise=noise)
    evidence = tuner("auto", max_epochs=1).fit(X, objects % 2).recipe_.evidence
    assert evidence["frozen_accuracy"] < 0.8


def test_a_group_is_never_scored_against_itself(tuner):
    X, y = make_patterns(noise=5)
    clf = tuner("auto", max_epochs=1).fit(X, y, groups=np.where(y == 0, np.arange(len(y)), -y))
    assert clf.recipe_.evidence["n_images"] == (y == 0).sum()


def test_every_phase_has_a_progress_bar(tuner, capsys):
    sampler = WeightedSampler(num_samples=16)
    tuner("auto", image_size=64, sampler=sampler, verbose=True).fit(*make_arrows([30, 20, 10, 10]))
    shown = capsys.readouterr().err
    for label in ("Scoring frozen features", "Training", "Refitting the head"):
        assert f"{label}: 100%" in shown


@pytest.mark.parametrize(
    ("shape", "params", "reason"),
    [
        ((23, 40, 3), {}, "too few pixels"),
        ((80, 80, 3), {"image_size": 16}, "too few pixels"),
        ((24, 24, 5), {}, "channels"),
    ],
)
def test_when_auto_trains_from_scratch(shape, params, reason):
    X, y = make_patterns((20, 20), shape)
    clf = sklt.LongTailImageClassifier(schedule="constant", early_stopping=1, random_state=0)
    clf.set_params(**params).fit(X, y, X_val=255 - X[:1], y_val=y[:1])
    assert isinstance(clf.backbone_, FastNet)
    assert reason in clf.recipe_.evidence["reason"]


def test_a_comparison_names_its_backbones(train):
    strategies = {"auto": {}, "linear": {"backbone": "linear"}}
    table = compare_strategies(
        make_linear_classifier(backbone="auto", max_epochs=1), *train, strategies, cv=2
    )
    assert table["backbone"].to_dict() == {"auto": "FastNet(experts=1)", "linear": "linear"}


@pytest.mark.parametrize(("by_class", "resize"), [(True, "pad"), (False, "stretch")])
def test_resize_auto_pads_if_aspect_ratio_predicts_class(tmp_path, by_class, resize):
    y = make_labels([12, 12])
    is_wide = y if by_class else np.arange(len(y)) % 2
    noise = np.random.default_rng(0).integers(256, size=(len(y), 24, 24), dtype=np.uint8)
    images = [image[:8] if wide else image[:, :8] for image, wide in zip(noise, is_wide)]
    clf = make_linear_classifier(max_epochs=1).fit(write_class_directories(tmp_path, images, y), y)
    assert clf.recipe_.resize == resize
