"""Models from a repository or a directory, users' frozen modules, and saved encoders."""

import json
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from torch import nn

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
from ..helpers.saved_files import FORMATS

OPTIONS = {"precision": "float32", "device": "cpu"}
X, Y = make_patterns((8, 6), (16, 48, 3))


def embed(backbone, images=X, **params):
    return ImageEmbedder(backbone, **OPTIONS, **params).fit_transform(images)


def normalise(images, mean, std):
    return torch.tensor((images / 255 - mean) / std).permute(0, 3, 1, 2).float()


@pytest.fixture
def model_directory(tmp_path):
    """A model whose depth and normalisation differ from those in timm's registry."""
    directory = tmp_path / "private_project"
    directory.mkdir()
    save_random_weights(directory, "test_vit", depth=2)[1].rename(directory / "model.safetensors")
    config = timm.get_pretrained_cfg("test_vit").to_dict() | {"mean": [0.1, 0.2, 0.3]}
    content = {"architecture": "test_vit", "model_args": {"depth": 2}, "pretrained_cfg": config}
    (directory / "config.json").write_text(json.dumps(content))
    return directory


@pytest.mark.parametrize("create_backbone", [Pretrained, "timm/{}".format], ids=["object", "name"])
def test_local_directory_model_is_saved_without_its_path(
    tmp_path, model_directory, create_backbone
):
    clf = make_linear_classifier(
        backbone=create_backbone(f"local-dir:{model_directory}"), max_epochs=1
    ).fit(X, Y)
    encoder, file = clf.net_.module_.encoder, tmp_path / "model.sklt"
    stored = load_file(model_directory / "model.safetensors")["blocks.1.attn.qkv.weight"]
    assert torch.equal(encoder.body.transformer.blocks[-1].attn.qkv.weight.cpu(), stored)
    assert encoder.mean.flatten().tolist() == pytest.approx([0.1, 0.2, 0.3])
    clf.save(file)
    shutil.rmtree(model_directory)
    assert model_directory.name.encode() not in file.read_bytes()
    assert have_same_probabilities(sklt.load(file), clf, X)
    np.testing.assert_allclose(embed(Pretrained(weights=file)), clf.embed(X), atol=0.1)


def test_local_directory_is_read_again_and_must_hold_every_layer(model_directory):
    backbone, file = (
        Pretrained(f"local-dir:{model_directory}"),
        model_directory / "model.safetensors",
    )
    embed(backbone)
    save_file({k: v.clone() for k, v in load_file(file).items() if k != "norm.bias"}, file)
    with pytest.raises(OSError, match="missing keys.*norm.bias"):
        embed(backbone)
    with pytest.raises(OSError, match="config.json.*local-dir:.*absent"):
        embed(Pretrained(f"local-dir:{model_directory / 'absent'}"))


def test_config_cannot_name_a_file(model_directory):
    backbone = Pretrained(f"local-dir:{model_directory}").settled((3, 32, 32))
    backbone.config["model_args"] |= {"checkpoint_path": "absent.pt", "pretrained": True}
    backbone.config["pretrained_cfg"]["file"] = "absent.pt"
    assert "file" not in backbone.build((3, 32, 32), None).body.transformer.pretrained_cfg
    backbone.config["model_name"] = f"local-dir:{model_directory}"
    with pytest.raises(ValueError, match="Unknown timm model"):
        backbone.build((3, 32, 32), None)


class TokenModel(nn.Module):
    """Returns tokens in the form of a `transformers` model."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 8, 16, 16)

    def forward(self, images):
        return SimpleNamespace(last_hidden_state=self.patches(images).flatten(2).mT)


def test_frozen_module_equals_timm_model_by_name(tmp_path):
    module, file = save_random_weights(tmp_path, "test_resnet", num_classes=0)
    by_name, wrapped, frozen = (
        make_linear_classifier(backbone=backbone, image_size=32, max_epochs="auto", **OPTIONS).fit(
            X, Y
        )
        for backbone in (
            Pretrained("test_resnet", weights=file, pooling="timm"),
            Pretrained(module),
            module.requires_grad_(False),
        )
    )
    assert have_same_probabilities(by_name, wrapped, X, 1e-4) and have_same_probabilities(
        by_name, frozen, X, 1e-4
    )
    assert have_same_probabilities(pickle.loads(pickle.dumps(frozen)), frozen, X)
    assert heat_maps(frozen, X).max() == 1
    with pytest.raises(ValueError, match="ResNet.*Use pickle"):
        wrapped.save(tmp_path / "model.sklt")


def test_module_tokens_and_maps_are_pooled_under_given_normalisation():
    module, statistics = TokenModel(), {"mean": [0.5, 0.4, 0.3], "std": [0.2] * 3}
    tokens = module(normalise(X, **statistics)).last_hidden_state.detach()
    features = embed(Pretrained(module, **statistics), image_size=(16, 48))
    np.testing.assert_allclose(features, np.c_[tokens[:, 0], tokens[:, 1:].mean(1) / 2], atol=1e-5)
    features = embed(Pretrained(module.patches, **statistics), image_size=(16, 48))
    np.testing.assert_allclose(features, tokens.mean(1), atol=1e-5)


@pytest.mark.parametrize(
    ("n_channels", "last_layer", "size", "is_imagenet"),
    [(3, nn.Identity, (224, 224), True), (1, nn.Flatten, (8, 8), False)],
)
def test_frozen_module_gets_imagenet_inputs_if_it_takes_them(
    n_channels, last_layer, size, is_imagenet
):
    module = nn.Sequential(nn.Conv2d(n_channels, 4, 3), last_layer()).requires_grad_(False)
    clf = make_linear_classifier(backbone=module, max_epochs=1).fit(*make_patterns((4, 3), (8, 8)))
    assert clf.recipe_.image_size == size
    assert clf.net_.module_.encoder.mean.numel() == (3 if is_imagenet else 1)


def test_module_features_are_cached_by_weights(tmp_path):
    module, options = TokenModel(), {"image_size": 32, "memory": tmp_path}
    features = embed(Pretrained(module), **options)
    with nn.modules.module.register_module_forward_pre_hook(
        lambda layer, inputs: batch_sizes.add(len(inputs[0]))
    ):
        batch_sizes = set()
        np.testing.assert_array_equal(embed(Pretrained(module), **options), features)
    # Only the check of the input shape runs the network.
    assert batch_sizes == {2}
    module.patches.weight.data *= 2
    assert not np.allclose(embed(Pretrained(module), **options), features)


def test_tagger_takes_frozen_module():
    tags = np.column_stack([Y, 1 - Y])
    tagger = sklt.LongTailImageTagger(Pretrained(TokenModel()), image_size=(16, 48), cv=2)
    assert (tagger.fit(X, tags).predict(X) == tags).mean() > 0.9


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"finetune": "full"}, "needs finetune='none'"),
        ({"mean": [0.5] * 3}, "need 3 values each"),
        ({"mean": [0.5] * 3, "std": [0] * 3}, "std must be"),
    ],
)
def test_invalid_module_parameters_raise(params, message):
    with pytest.raises(ValueError, match=message):
        make_linear_classifier(backbone=Pretrained(TokenModel(), **params)).fit(X, Y)


@pytest.mark.parametrize(("name", "pooling"), [("test_vit", "last"), ("test_resnet", "auto")])
def test_saved_encoder_is_reused_for_new_classes(tmp_path, name, pooling):
    backbone = Pretrained(name, "full", save_random_weights(tmp_path, name)[1], pooling)
    params = {"image_size": (32, 64), "resize": "pad", "max_epochs": 1}
    tuned, file = (
        make_linear_classifier(backbone=backbone, **params, **OPTIONS).fit(X, Y),
        tmp_path / "tuned.sklt",
    )
    tuned.save(file)

    images, labels = make_patterns((8, 6, 4), (16, 48, 3))
    clf = make_linear_classifier(backbone=Pretrained(weights=file), **OPTIONS).fit(images, labels)
    assert (clf.backbone_.name, clf.backbone_.finetune) == (name, "none")
    assert (clf.recipe_.image_size, clf.recipe_.resize) == ((32, 64), "pad")
    np.testing.assert_allclose(clf.embed(X), tuned.embed(X), atol=1e-5)
    np.testing.assert_allclose(embed(Pretrained(weights=file)), tuned.embed(X), atol=1e-5)
    assert embed(Pretrained(weights=file), image_size=48).shape == tuned.embed(X).shape
    clf.save(tmp_path / "new.sklt")
    file.unlink()
    assert have_same_probabilities(sklt.load(tmp_path / "new.sklt"), clf, X)


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        (Pretrained(weights=FORMATS / "v4_expanded.sklt"), "holds a FastNet"),
        (Pretrained("resnet18", weights=FORMATS / "v2_transformer.sklt"), "name='resnet18'"),
    ],
)
def test_unusable_saved_model_raises(backbone, message):
    with pytest.raises(ValueError, match=message):
        make_linear_classifier(backbone=backbone).fit(X, Y)
