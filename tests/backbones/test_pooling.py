"""Multi-layer pooling, patch dropout and oblong inputs, on tiny models with random weights."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

import sklt
from sklt.backbones import Pretrained
from sklt.inspection import heat_maps
from sklt.preprocessing import ImageEmbedder

from ..helpers.drawings import make_patterns
from ..helpers.estimators import (
    have_same_probabilities,
    make_linear_classifier,
    save_random_weights,
)

ROTARY = "vit_small_patch16_dinov3"
SHAPE = (3, 32, 64)


@pytest.fixture(autouse=True)
def shrink_rotary_model(monkeypatch):
    create = timm.create_model

    def create_shallow(name, **options):
        return create(name, **options, **({"depth": 2} if name == ROTARY else {}))

    monkeypatch.setattr(timm, "create_model", create_shallow)


def build_encoder(directory, name, finetune="none", **params):
    backbone = Pretrained(name, finetune, save_random_weights(directory, name)[1], **params)
    return backbone.build(SHAPE, lambda: torch.empty(0)).eval()


def record_outputs(modules):
    outputs = []
    for module in modules:
        module.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    return outputs


def test_multilayer_pools_class_token_and_mean_patch_of_four_blocks(tmp_path):
    encoder = build_encoder(tmp_path, "test_vit")
    model = encoder.body.transformer
    outputs = record_outputs(model.blocks)
    features = encoder(torch.rand(2, *SHAPE))
    layers = [model.norm(outputs[index]) for index in (5, 4, 2, 1)]
    expected = [part for tokens in layers for part in (tokens[:, 0], tokens[:, 1:].mean(1))]
    assert encoder.part_sizes == (64,) * 8
    torch.testing.assert_close(features, torch.cat(expected, 1))


def test_multilayer_pools_output_and_earlier_stages_of_cnn(tmp_path):
    encoder, images = build_encoder(tmp_path, "test_resnet"), torch.rand(2, *SHAPE)
    model = encoder.body.model
    outputs = record_outputs([model.layer1, model.layer2, model.layer3])
    pooled, *stages = encoder(images).split(encoder.part_sizes, 1)
    torch.testing.assert_close(stages, [maps.mean((2, 3)) for maps in reversed(outputs)])
    torch.testing.assert_close(
        pooled, build_encoder(tmp_path, "test_resnet", pooling="last")(images)
    )


def test_last_pooling_is_class_token_and_half_mean_patch(tmp_path):
    images = torch.rand(2, *SHAPE)
    token, mean, *_ = build_encoder(tmp_path, "test_vit")(images).split(64, 1)
    features = build_encoder(tmp_path, "test_vit", pooling="last")(images)
    torch.testing.assert_close(features, torch.cat([token, mean / 2], 1))


@pytest.mark.parametrize(
    ("name", "pooling", "expected"),
    [
        ("test_vit", "auto", ("multilayer", 0.65)),
        ("test_vit", "max", ("max", 0)),
        ("test_resnet", "auto", ("multilayer", 0)),
        ("cait_xxs24_224", "auto", ("last", 0)),
    ],
)
def test_auto_resolves_by_architecture(name, pooling, expected):
    resolved = Pretrained(name, "full", pooling=pooling).settled((3, 224, 224))
    assert (resolved.pooling, resolved.patch_dropout) == expected


def test_auto_patch_dropout_keeps_32_patches():
    backbone = Pretrained("test_vit", "full")
    assert [backbone.settled((3, 64, n)).patch_dropout for n in (64, 128, 256)] == [0, 0, 0.5]


def test_feature_cache_is_keyed_by_pooling(tmp_path):
    file, X = save_random_weights(tmp_path, "test_vit")[1], make_patterns((2, 1), (32, 32, 3))[0]
    for pooling, n_features in [("multilayer", 512), ("last", 128), ("timm", 64)]:
        backbone = Pretrained("test_vit", weights=file, pooling=pooling)
        embedder = ImageEmbedder(backbone, image_size=32, memory=tmp_path / "cache")
        features = embedder.fit_transform(X)
        assert features.shape == (3, n_features)
        np.testing.assert_array_equal(features, embedder.set_params(memory=None).fit_transform(X))


@pytest.mark.parametrize("name", ["test_vit", "test_vit2", ROTARY])
def test_patch_dropout_applies_to_training_only_and_follows_torch_seed(tmp_path, name):
    encoder = build_encoder(tmp_path, name, "full", patch_dropout=0.75).train()
    (model,), images = encoder.body.children(), torch.rand(1, *SHAPE).expand(8, -1, -1, -1)
    outputs, results = record_outputs(model.blocks[:1]), []
    for _ in range(2):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            results.append(encoder.training_features(images, None)[0])
    encoder(images)
    assert [tokens.shape[1] - model.num_prefix_tokens for tokens in outputs] == [2, 2, 8]
    assert torch.equal(*results) and not torch.allclose(results[0], results[0][:1], atol=1e-3)
    assert not any(module.training for module in encoder.modules())
    # Any read of a tensor's values fails on the meta device.
    assert encoder.to("meta").training_features(images.to("meta"), None)[0].is_meta


@pytest.mark.parametrize("name", ["test_vit", ROTARY])
def test_kept_patches_keep_their_positions(tmp_path, name):
    # This probability shuffles the patches, and drops none.
    encoder = build_encoder(tmp_path, name, "full", patch_dropout=1e-20)
    for key, weight in encoder.named_parameters():
        if "gamma" in key or "qkv" in key:
            weight.normal_(0, 0.1)
    images = torch.rand(2, *SHAPE)
    features = encoder.training_features(images, None)[0]
    torch.testing.assert_close(features, encoder(images), atol=1e-4, rtol=0)


def test_frozen_backbone_drops_no_patches(tmp_path):
    encoder, images = build_encoder(tmp_path, "test_vit", patch_dropout=0.5), torch.rand(2, *SHAPE)
    assert torch.equal(encoder.training_features(images, None)[0], encoder(images))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("test_resnet", 0.5, "patch_dropout=0.5 needs a transformer.*test_resnet"),
        ("test_vit", 1, "patch_dropout must be"),
        ("test_vit", "half", "patch_dropout must be"),
    ],
)
def test_invalid_patch_dropout_raises(train, name, value, message):
    with pytest.raises(ValueError, match=message):
        make_linear_classifier(
            backbone=Pretrained(name, "full", patch_dropout=value), image_size=32
        ).fit(*train)


@pytest.mark.parametrize(
    ("image_size", "expected"),
    [
        ((8, 8), (112, 112)),
        ((40, 40), (112, 112)),
        ((64, 64), (140, 140)),
        ((1000, 1000), (224, 224)),
        ((600, 800), (196, 252)),
        ((1600, 400), (448, 112)),
        ((128, 256), (126, 252)),
        ((64, 128), (112, 224)),
        ((2, 50_000), (84, 588)),
        ((485, 400), (238, 210)),
    ],
    ids=str,
)
def test_input_size_keeps_aspect_ratio(image_size, expected):
    assert Pretrained().input_size((3, *image_size)) == expected


@pytest.mark.parametrize("grid", [(3, 7), (5, 20)], ids=["fewer patches", "as many patches"])
def test_position_embedding_is_resampled_to_oblong_grid(tmp_path, grid):
    model, file = save_random_weights(tmp_path, "test_vit")
    resized = Pretrained("test_vit", weights=file).fetch((16 * grid[0], 16 * grid[1]))[0]
    native = model.pos_embed[:, 1:].mT.unflatten(2, (10, 10))
    expected = F.interpolate(native, grid, mode="bicubic", antialias=True)
    torch.testing.assert_close(resized.pos_embed[:, 1:].mT.unflatten(2, grid), expected)


@pytest.mark.parametrize(
    ("name", "finetune"),
    [("test_vit", "lora"), ("test_vit", "last"), ("test_vit", "full"), ("test_resnet", "none")],
)
def test_oblong_model_is_reproducible_saved_exported_and_explained(tmp_path, name, finetune):
    X, y = make_patterns((8, 6), (16, 48, 3))
    weights = save_random_weights(tmp_path, name)[1]
    backbone = Pretrained(name, finetune, weights, patch_dropout=0.5 if name == "test_vit" else 0)
    options = {"backbone": backbone, "max_epochs": 1, "precision": "float32", "device": "cpu"}
    clf = make_linear_classifier(**options).fit(X, y)
    height, width = clf.recipe_.image_size
    assert 2.5 < width / height < 3.5
    assert have_same_probabilities(clf, make_linear_classifier(**options).fit(X, y), X)
    clf.save(tmp_path / "model.sklt")
    assert have_same_probabilities(clf, sklt.load(tmp_path / "model.sklt"), X)
    maps = heat_maps(clf, X[:2])
    assert maps.shape == (2, 16, 48) and maps.max() == 1
    if finetune in ("lora", "none"):
        program = torch.export.export(clf.as_torch_module(), (torch.tensor(X),))
        np.testing.assert_allclose(
            program.module()(torch.tensor(X)), clf.predict_proba(X), atol=1e-4
        )
