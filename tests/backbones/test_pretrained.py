"""These download small models from the Hugging Face hub."""

import os

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import hf_hub_download
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression

import sklt
from sklt.backbones import Encoder, Pretrained
from sklt.datasets import load_image_folder
from sklt.preprocessing import ImageEmbedder, ImageFlattener

from ..helpers.drawings import make_glyphs, make_labels, make_patterns, write_class_directories
from ..helpers.estimators import (
    SMALL_PRETRAINED,
    have_same_probabilities,
    make_linear_classifier,
    run_python,
)
from ..helpers.saved_files import write_modified_copy


def make_classifier(finetune="none", **params):
    defaults = {"image_size": 32, "max_epochs": "auto" if finetune == "none" else 2}
    return make_linear_classifier(
        backbone=Pretrained(SMALL_PRETRAINED, finetune), **{**defaults, **params}
    )


@pytest.fixture(scope="module")
def reference():
    # This fills the hub's cache. Offline, conftest.py skips on its error.
    ImageEmbedder(Pretrained(SMALL_PRETRAINED)).fit(make_patterns()[0])
    file = hf_hub_download(f"timm/{SMALL_PRETRAINED}", "model.safetensors", local_files_only=True)
    options = {"num_classes": 0, "pretrained_cfg_overlay": {"file": file}}
    return timm.create_model(SMALL_PRETRAINED, pretrained=True, **options).eval()


@pytest.fixture
def batch_sizes():
    """Count the images that go through any pretrained encoder."""
    sizes = []

    def record_batch_size(module, inputs):
        if isinstance(module, Encoder) and module.fixed_statistics:
            sizes.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_batch_size):
        yield sizes


@pytest.mark.parametrize("shape", [(32, 32, 3), (32, 32)])
def test_features_use_model_normalisation(reference, shape):
    X = make_patterns((3, 2), shape)[0]
    config, images = reference.pretrained_cfg, torch.tensor(X).reshape(5, 32, 32, -1) / 255
    expected = reference(
        ((images - torch.tensor(config["mean"])) / torch.tensor(config["std"])).permute(0, 3, 1, 2)
    )
    embedder = ImageEmbedder(
        f"timm/{SMALL_PRETRAINED}", image_size=32, precision="float32", device="cpu"
    )
    np.testing.assert_allclose(embedder.fit_transform(X)[:, :512], expected.detach(), atol=1e-3)
    assert len(embedder.get_feature_names_out()) == 512 + 256 + 128 + 64


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"sampler": "smote"},
        {"rebalance": "crt"},
        {"loss": "ldam_drw"},
        {"early_stopping": True},
    ],
    ids=str,
)
def test_frozen_features_are_computed_once(train, test, batch_sizes, params, device):
    clf = make_classifier(device=device, **params).fit(*train)
    assert sum(batch_sizes) == 88
    assert clf.score(*test) > 0.7


def test_explicit_augmentation_runs_a_frozen_backbone_on_every_batch(train, batch_sizes, reference):
    clf = make_classifier(augment="basic", max_epochs=2).fit(*train)
    assert sum(batch_sizes) == 3 * 88
    assert not find_changed_weights(clf, reference)


def find_changed_weights(clf, reference):
    state = clf.net_.module_.encoder.body.model.state_dict()
    return {
        name
        for name, value in reference.state_dict().items()
        if not torch.equal(value, state[name].cpu())
    }


@pytest.mark.parametrize("finetune", ["last", "full"])
def test_fine_tuning_starts_from_the_fitted_head(train, reference, finetune, device):
    clf = make_classifier(finetune, augment=None, device=device).fit(*train)
    changed = find_changed_weights(clf, reference)
    assert "layer4.1.conv2.weight" in changed
    assert ("layer3.0.conv1.weight" in changed) == (finetune == "full")
    assert not any("running" in name for name in changed)
    assert clf.history_[0, "batches", 0, "train_loss"] < 0.5
    assert not find_changed_weights(make_classifier().fit(*train), reference)


def test_fine_tuning_keeps_a_low_rate_under_another_optimizer(train):
    assert make_classifier("last", optimizer="adam", max_epochs=1).fit(*train).recipe_.lr < 1e-3


def test_local_weights_file_matches_download(tmp_path, train, reference):
    file = tmp_path / "model.safetensors"
    save_file(reference.state_dict(), file)
    local = make_classifier().set_params(backbone__weights=file)
    assert have_same_probabilities(local.fit(*train), make_classifier().fit(*train), train[0])
    file.write_text("not weights")
    with pytest.raises(OSError, match="does not hold weights"):
        local.fit(*train)


def test_hub_repository_matches_registry_and_is_saved_with_its_config(tmp_path, train, reference):
    clf = make_classifier().set_params(backbone__name=f"hf-hub:timm/{SMALL_PRETRAINED}")
    assert have_same_probabilities(clf.fit(*train), make_classifier().fit(*train), train[0])
    clf.save(tmp_path / "model.sklt")
    # Opening the file needs no repository.
    file = write_modified_copy(tmp_path / "model.sklt", tmp_path / "moved.sklt", rename_repository)
    assert have_same_probabilities(sklt.load(file), clf, train[0])


def rename_repository(description, tensors):
    description["model"]["backbone"]["params"]["dict"].append(["name", "hf-hub:"])


def test_invalid_channels_name_or_backbone_raises(train):
    with pytest.raises(ValueError, match="1 or 3 channels"):
        make_classifier().fit(*make_patterns(shape=(8, 8, 4)))
    with pytest.raises(ValueError, match="Unknown timm model 'resnet17'"):
        make_linear_classifier(backbone="timm/resnet17").fit(*train)
    with pytest.raises(ValueError, match="frozen"):
        ImageEmbedder("fastnet").fit(train[0])


def test_offline_load_succeeds_and_refit_raises(tmp_path, train):
    clf = make_classifier().fit(*train)
    clf.save(tmp_path / "model.sklt")
    assert have_same_probabilities(sklt.load(tmp_path / "model.sklt"), clf, train[0])
    code = f"""
import pytest, sklt
from tests.helpers.drawings import make_patterns
clf = sklt.load({str(tmp_path / "model.sklt")!r})
assert clf.score(*make_patterns()) > 0.9
with pytest.raises(OSError, match="To work offline.*weights=path"):
    clf.fit(*make_patterns())
"""
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    run_python("-c", code, env={**os.environ, **offline})


def test_classical_estimators_run_on_the_same_paths(tmp_path, train):
    paths = write_class_directories(tmp_path, *train)
    for step in (ImageFlattener(), ImageEmbedder(make_classifier().backbone, image_size=32)):
        pipeline = make_pipeline(step, SMOTE(random_state=0), LogisticRegression(max_iter=500))
        assert pipeline.fit(paths, train[1]).score(paths, train[1]) > 0.95


def test_auto_learns_brightness_as_the_label():
    y = make_labels([20, 12, 12] * 2) % 3
    noise = np.random.default_rng(0).normal(0, 12, (len(y), 24, 24))
    X = (100 + 10 * y[:, None, None] + noise).astype(np.uint8)
    clf = sklt.LongTailImageClassifier(image_size=56, random_state=0)
    assert clf.fit(X[:44], y[:44]).score(X[44:], y[44:]) > 0.95


def test_auto_selects_anomaly_pooling_for_small_marks():
    clf = sklt.LongTailImageClassifier(image_size=126, max_epochs=1, random_state=0)
    clf.fit(*make_glyphs([25, 25, 15, 15], 80))
    assert (clf.backbone_.finetune, clf.backbone_.pooling) == ("full", "anomaly")


def test_auto_keeps_frozen_features_on_photos(data_directory, tmp_path):
    X, y = load_image_folder(data_directory / "clothing_lt" / "test", return_X_y=True)
    is_selected = np.isin(y, ["hat", "pants", "shoes"])
    X, y = X[is_selected], y[is_selected]
    clf = sklt.LongTailImageClassifier(image_size=112, random_state=0).fit(X[::2], y[::2])
    assert (type(clf.backbone_), clf.backbone_.finetune) == (Pretrained, "none")
    assert clf.recipe_.evidence["expected_errors"] < 5
    assert clf.score(X[1::2], y[1::2]) > 0.9
    clf.save(tmp_path / "model.sklt")
    assert have_same_probabilities(sklt.load(tmp_path / "model.sklt"), clf, X[:3])
