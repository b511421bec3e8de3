"""Anomaly pooling, on a tiny transformer with random weights."""

import numpy as np
import pytest
import torch

import sklt
from sklt.backbones import Pretrained
from sklt.inspection import heat_maps
from sklt.preprocessing import ImageEmbedder

from ..helpers.drawings import compute_pointing_accuracy, make_labels
from ..helpers.estimators import (
    have_same_probabilities,
    make_linear_classifier,
    save_random_weights,
)

SIDE, PATCH = 128, 16
N_PLAIN_FEATURES = 8 * 64


def make_defects(counts, seed=0):
    """Return patchworks of grey levels, with one striped patch in class 1, and its masks."""
    rng, y = np.random.default_rng(seed), make_labels(counts)
    levels = rng.integers(60, 200, (len(y), SIDE // PATCH, SIDE // PATCH), dtype=np.uint8)
    X = levels.repeat(PATCH, 1).repeat(PATCH, 2)
    masks = np.zeros(X.shape, dtype=bool)
    for row in np.flatnonzero(y):
        top, left = PATCH * rng.integers(SIDE // PATCH, size=2)
        patch = row, slice(top, top + PATCH), slice(left, left + PATCH)
        X[patch], masks[patch] = np.resize([110, 150], PATCH), True
    return X, y, masks


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_random_weights(tmp_path_factory.mktemp("weights"), "test_vit")[1]


@pytest.fixture(scope="module")
def make_classifier(weights):
    def make(finetune="none", pooling="anomaly", **params):
        backbone = Pretrained("test_vit", finetune, weights, pooling)
        defaults = {"image_size": SIDE, "max_epochs": 1, "precision": "float32"}
        return make_linear_classifier(backbone=backbone, **defaults | params)

    return make


@pytest.fixture(scope="module")
def defects():
    return make_defects((40, 12))[:2]


@pytest.fixture(scope="module")
def fitted(make_classifier, defects):
    return make_classifier().fit(*defects)


def test_finds_a_defect_that_the_mean_patch_dilutes(make_classifier, defects, fitted):
    X, y, _ = make_defects((30, 30), seed=1)
    assert fitted.score(X, y) > 0.95
    assert make_classifier(pooling="multilayer").fit(*defects).score(X, y) < 0.85


def test_features_start_with_the_multilayer_features(make_classifier, defects, fitted):
    expected = make_classifier(pooling="multilayer").fit(*defects).embed(defects[0])
    features = fitted.embed(defects[0])
    assert features.shape[1] == N_PLAIN_FEATURES + 4 * 64
    np.testing.assert_allclose(features[:, :N_PLAIN_FEATURES], expected, atol=1e-5)


def test_patch_dropout_keeps_the_defect_and_the_mean(weights):
    X, y, _ = make_defects((30, 2))
    images = torch.from_numpy(X[:, None] / 255).float()
    backbone = Pretrained("test_vit", "full", weights, "anomaly", patch_dropout=0.75)
    encoder, outputs = backbone.build((1, SIDE, SIDE), lambda: images[y == 0]), []
    for block in encoder.body.transformer.blocks:
        block.register_forward_hook(lambda module, inputs, tokens: outputs.append(tokens))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        dropped = encoder.training_features(images[-1:].expand(200, -1, -1, -1), None)[0]
    assert [tokens.shape[1] - 1 for tokens in outputs] == [64, 64, 16, 16, 16, 16]
    expected, dropped = encoder(images[-1:]).view(1, -1, 64), dropped.view(200, -1, 64)
    assert torch.cosine_similarity(dropped[:, 10], expected[:, 10]).min() > 0.9
    torch.testing.assert_close(dropped[:, 5].mean(0), expected[0, 5], atol=0.1, rtol=0)
    # Any read of a tensor's values fails on the meta device.
    assert encoder.to("meta").training_features(images.to("meta"), None)[0].is_meta


@pytest.mark.parametrize(("finetune", "first_block"), [("full", 2), ("lora", 2), ("last", 5)])
def test_finetuning_leaves_the_scoring_layers_frozen(
    make_classifier, defects, fitted, finetune, first_block, device
):
    tuned = make_classifier(finetune, device=device).fit(*defects)
    before, after = (clf.net_.module_.encoder.body.state_dict() for clf in (fitted, tuned))
    changed = {name for name in before if not torch.equal(before[name], after[name].cpu())}
    assert {".".join(name.split(".")[:3]) for name in changed} == {
        f"transformer.blocks.{index}" for index in range(first_block, 6)
    }


def test_auto_selects_it_only_where_held_out_loss_is_lower(make_classifier, defects):
    clf = make_classifier("auto", "auto").fit(*defects)
    assert clf.backbone_.pooling == "anomaly" and clf.recipe_.evidence["anomaly_loss_ratio"] < 1
    assert make_classifier("auto", "multilayer").fit(*defects).backbone_.pooling == "multilayer"
    # Faint stripes cover each image of class 1, so the mean over all patches shows them best.
    y, rng = np.arange(120) % 2, np.random.default_rng(1)
    noise, amplitudes = rng.normal(120, 30, (120, SIDE, SIDE)), 2 * rng.normal(y, 0.3)
    X = noise + amplitudes[:, None, None] * np.resize([-1, 1], SIDE)
    clf = make_classifier("auto", "auto").fit(X.clip(0, 255).astype(np.uint8), y)
    assert clf.backbone_.pooling == "multilayer" and clf.recipe_.evidence["anomaly_loss_ratio"] > 1


def test_memory_does_not_change_the_model(make_classifier, defects, tmp_path):
    plain, cached = (
        make_classifier("auto", "auto", memory=memory).fit(*defects) for memory in (None, tmp_path)
    )
    assert have_same_probabilities(plain, cached, defects[0], atol=1e-4)


def test_cached_features_depend_on_the_training_images(make_classifier, defects, tmp_path):
    X, y = defects
    make_classifier(memory=tmp_path).fit(255 - X, y).embed(X)
    expected = make_classifier().fit(X, y).embed(X)
    actual = make_classifier(memory=tmp_path).fit(X, y).embed(X)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The same image has two labels")
def test_constant_images_give_finite_probabilities(make_classifier, defects):
    X, y = defects
    clf = make_classifier("full").fit(np.full_like(X, 90), y)
    np.testing.assert_allclose(clf.predict_proba(X).sum(1), 1, atol=1e-5)


def test_saved_model_keeps_its_patch_statistics(defects, fitted, tmp_path):
    X, path = defects[0], tmp_path / "model.sklt"
    fitted.save(path)
    assert have_same_probabilities(fitted, sklt.load(path), X)
    embedder = ImageEmbedder(Pretrained(weights=path), precision="float32", device="cpu")
    np.testing.assert_allclose(embedder.fit(255 - X).transform(X), fitted.embed(X), atol=1e-4)


def test_heat_maps_peak_on_the_defect(fitted):
    X, y, masks = make_defects((0, 10), seed=1)
    assert compute_pointing_accuracy(masks, heat_maps(fitted, X, y)) >= 0.8


def test_onnx_export_matches_predict_proba(defects, fitted, tmp_path):
    onnxruntime, X = pytest.importorskip("onnxruntime"), defects[0]
    fitted.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    probabilities = session.run(None, {"pixels": X[..., None]})[0]
    np.testing.assert_allclose(probabilities, fitted.predict_proba(X), atol=1e-3)
    fitted.export(tmp_path / "int8.onnx", "int8", X)
    nodes = pytest.importorskip("onnx").load(tmp_path / "int8.onnx").graph.node
    # Four linear layers in each of six blocks, and no whitening.
    assert sum(node.op_type == "MatMulInteger" for node in nodes) == 24


def test_unsupported_uses_raise(weights, defects):
    with pytest.raises(ValueError, match=r"pooling='anomaly' needs a ViT.*test_resnet"):
        make_linear_classifier(backbone=Pretrained("test_resnet", pooling="anomaly")).fit(*defects)
    with pytest.raises(ValueError, match="pooling='anomaly' is fitted with a classifier"):
        ImageEmbedder(Pretrained("test_vit", weights=weights, pooling="anomaly")).fit(defects[0])
