"""timm's families, on random weights from local files: nothing is downloaded."""

import sys

import huggingface_hub as hub
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from sklearn.base import clone

import sklt
from sklt.backbones import Pretrained, from_name
from sklt.preprocessing import ImageEmbedder

from ..helpers.drawings import make_patterns
from ..helpers.estimators import (
    have_same_probabilities,
    make_linear_classifier,
    save_random_weights,
)
from ..helpers.saved_files import FORMATS, write_modified_copy

DINOV3 = "vit_small_patch16_dinov3"
SWIN = "swin_tiny_patch4_window7_224"
# A small model of each family, with its last block and the block before it.
FAMILIES = [
    ("test_resnet", "layer4.0.", "layer3.0."),
    ("test_convnext", "stages.3.blocks.1.", "stages.3.blocks.0."),
    ("test_efficientnet", "blocks.4.0.", "blocks.3.0."),
    ("test_nfnet", "stages.3.0.", "stages.2.0."),
    ("mobilenetv3_small_050", "blocks.4.2.", "blocks.4.1."),
    ("regnety_002", "s4.b7.", "s4.b6."),
    ("dla46_c", "level5.tree2.", "level5.tree1."),
    ("hrnet_w18_small", "incre_modules.3.0.", "stage4."),
    ("pvt_v2_b0", "stages.3.blocks.1.", "stages.3.blocks.0."),
    ("xcit_nano_12_p16_224", "cls_attn_blocks.1.", "cls_attn_blocks.0."),
    ("test_vit", "blocks.5.", "blocks.4."),
    ("test_vit3", "blocks.8.", "blocks.7."),
    (SWIN, "layers.3.blocks.1.", "layers.3.blocks.0."),
    (DINOV3, "blocks.1.", "blocks.0."),
]


@pytest.fixture(autouse=True)
def shallow_models(monkeypatch):
    """DINOv3 and Swin have no size that is small enough for a quick test."""
    create = timm.create_model
    sizes = {DINOV3: {"depth": 2}, SWIN: {"embed_dim": 24, "depths": (2, 2, 2, 2)}}
    monkeypatch.setattr(
        timm, "create_model", lambda name, **options: create(name, **options, **sizes.get(name, {}))
    )


@pytest.mark.parametrize(("name", "last", "before"), FAMILIES, ids=[row[0] for row in FAMILIES])
def test_n_features_and_last_block_are_found_for_each_family(tmp_path, name, last, before):
    backbone = Pretrained(name, "last", save_random_weights(tmp_path, name)[1])
    shape = (3, 224, 224) if name == SWIN else (3, 64, 64)
    encoder = backbone.build(shape, lambda: torch.empty(0)).eval()
    assert encoder(torch.rand(2, *shape)).shape == (2, encoder.n_features)
    backbone.unfreeze(encoder)
    for block, trains in [(last, True), (before, False)]:
        weights = [weight for key, weight in encoder.named_parameters() if f".{block}" in key]
        assert {weight.requires_grad for weight in weights} == {trains}


@pytest.mark.parametrize("finetune", ["last", "full"])
def test_a_transformer_is_fine_tuned_and_saved(tmp_path, train, test, finetune, device):
    start, file = save_random_weights(tmp_path, "test_vit")
    clf = make_linear_classifier(
        backbone=Pretrained("test_vit", finetune, file), image_size=32, max_epochs=2
    )
    clf.set_params(device=device).fit(*train)
    tuned = clf.net_.module_.encoder.body.transformer
    for block, trains in [(-1, True), (0, finetune == "full")]:
        before, after = (model.blocks[block].attn.qkv.weight.cpu() for model in (start, tuned))
        assert torch.equal(before, after) != trains
    assert clf.score(*test) > 0.8
    clf.save(tmp_path / "model.sklt")
    assert have_same_probabilities(sklt.load(tmp_path / "model.sklt"), clf, test[0])


def test_dinov3_features_start_with_class_token(tmp_path):
    model, file = save_random_weights(tmp_path, DINOV3)
    X, config = make_patterns((2, 1), (32, 32, 3))[0], model.pretrained_cfg
    images = (torch.tensor(X) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    token = model.forward_features(images.permute(0, 3, 1, 2))[:, 0].detach()
    backbone = Pretrained(DINOV3, weights=file)
    embedder = ImageEmbedder(backbone, image_size=32, precision="float32", device="cpu")
    np.testing.assert_allclose(embedder.fit_transform(X)[:, : token.shape[1]], token, atol=1e-4)


def test_a_transformer_saved_without_its_mean_patch_keeps_its_pooling(tmp_path):
    """Version 2 saved DINOv3 that way, and had no `pooling` to say so."""

    def remove_mean_patch(description, tensors):
        for name in list(tensors):
            tensors[name.replace("transformer.", "")] = tensors.pop(name)
        for name in ("head.anchor", "head.delta", "head.centre"):
            tensors[name] = tensors[name].chunk(2, -1)[0].contiguous()

    saved = FORMATS / "v2_transformer.sklt"
    X, original = np.load(saved.with_suffix(".npz"))["X"], sklt.load(saved)
    loaded = sklt.load(write_modified_copy(saved, tmp_path / "old.sklt", remove_mean_patch))
    assert (original.backbone_.pooling, loaded.backbone_.pooling) == ("last", "timm")
    np.testing.assert_allclose(loaded.embed(X), np.hsplit(original.embed(X), 2)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "other", "options"),
    [
        ("test_resnet", "test_vit", {}),
        ("test_vit", "test_resnet", {}),
        ("test_vit", "test_vit", {"depth": 3}),
        ("test_vit", "test_vit", {"depth": 9}),
        ("test_vit", "test_vit", {"embed_dim": 32}),
    ],
    ids=["convolutions", "transformer", "shallower", "deeper", "narrower"],
)
def test_another_models_weights_raise(tmp_path, train, name, other, options):
    file = save_random_weights(tmp_path, other, **options)[1]
    with pytest.raises(OSError, match=f"{file.name} does not hold weights for '{name}'") as caught:
        make_linear_classifier(backbone=Pretrained(name, weights=file), image_size=32).fit(*train)
    assert len(str(caught.value)) < 600


@pytest.mark.parametrize("n_classes", [0, 7])
def test_weights_may_have_any_classifier(tmp_path, train, n_classes):
    model, file = save_random_weights(tmp_path, "test_convnext", num_classes=n_classes)
    clf = make_linear_classifier(
        backbone=Pretrained("test_convnext", weights=file), image_size=32
    ).fit(*train)
    assert torch.equal(clf.net_.module_.encoder.body.model.stem[0].weight, model.stem[0].weight)


def test_tagger_adds_max_pooling(tmp_path):
    _, file = save_random_weights(tmp_path, "test_vit")
    X, y = make_patterns((8, 6), (32, 32, 3))
    options = {"image_size": 32, "precision": "float32", "device": "cpu"}
    backbone, tags = Pretrained("test_vit", weights=file), np.column_stack([y, y[::-1]])
    tagger = sklt.LongTailImageTagger(backbone, cv=None, max_epochs=1, **options).fit(X, tags)
    assert (backbone.pooling, tagger.backbone_.pooling) == ("auto", "max")

    token, mean, maximum = np.hsplit(tagger.embed(X), 3)
    default_features = ImageEmbedder(
        clone(backbone).set_params(pooling="last"), **options
    ).fit_transform(X)
    np.testing.assert_allclose(np.hstack([token, mean / 2]), default_features, atol=1e-5)
    assert (maximum > mean).all()
    tagger.save(tmp_path / "tagger.sklt")
    assert have_same_probabilities(sklt.load(tmp_path / "tagger.sklt"), tagger, X)


def assert_reads_every_pixel(backbone, size):
    images = torch.rand(2, 3, *size, requires_grad=True)
    encoder = backbone.build((3, *size), lambda: torch.rand(8, 3, *size)).eval()
    features = encoder(images)
    features.backward(torch.randn_like(features))
    gradient = images.grad.abs().sum((0, 1))
    assert gradient.sum(0).all() and gradient.sum(1).all()


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("test_vit", (40, 60), (48, 64)),
        ("test_convnext", (64, 70), (64, 96)),
        ("test_resnet", (33, 45), (33, 45)),
        (SWIN, (62, 98), (64, 100)),
        (DINOV3, (20, 33), (32, 48)),
    ],
)
def test_timm_model_reads_every_pixel_at_resolved_size(tmp_path, name, size, expected):
    backbone = Pretrained(name, weights=save_random_weights(tmp_path, name)[1])
    assert backbone.resolve_size(size) == backbone.resolve_size(expected) == expected
    assert_reads_every_pixel(backbone, expected)


@pytest.mark.parametrize(
    ("name", "size", "expected"),
    [
        ("vit_small_patch14_dinov2", 96, 98),
        ("vgg11", 50, 64),
        ("pvt_v2_b0", 60, 64),
        ("halonet26t", 112, 256),
        ("mixer_s32_224", 256, 224),
    ],
    ids=["patch size", "pooling", "overlapping patches", "min_input_size", "weights of one size"],
)
def test_resolve_size_follows_the_model(name, size, expected):
    assert Pretrained(name).resolve_size((size, size)) == (expected, expected)


@pytest.mark.parametrize("name", ["fastnet", "lenet5", "smallcnn", "resnet32", "linear"])
@pytest.mark.parametrize("size", [(5, 9), (31, 23), (64, 64), (88, 88)], ids=str)
def test_built_in_network_reads_every_pixel_at_resolved_size(name, size):
    backbone = from_name(name)
    resolved = backbone.resolve_size(size)
    assert resolved == backbone.resolve_size(resolved) and (np.array(resolved) >= size).all()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        assert_reads_every_pixel(backbone, resolved)


def test_deprecated_names_resolve_to_the_current_model():
    deprecated, current = Pretrained("ssl_resnet18"), Pretrained("resnet18.fb_ssl_yfcc100m_ft_in1k")
    encoders = [backbone.build((3, 32, 32), None) for backbone in (deprecated, current)]
    assert encoders[0].body.model.pretrained_cfg == encoders[1].body.model.pretrained_cfg
    assert deprecated.input_size((3, 600, 800)) == (192, 256)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("naflexvit_base_patch16_gap", "test_vit"),
        ("mixer_s32_224", "test_vit"),
        ("test_convnext", "test_resnet"),
    ],
)
def test_learning_rate_follows_the_architecture(name, reference):
    rate, expected = (Pretrained(n, "full").recipe(100, {}).lr for n in (name, reference))
    assert rate == expected


def add_prefix(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


@pytest.mark.parametrize(
    "make_checkpoint",
    [
        lambda weights: {"epoch": 3, "model_state_dict": add_prefix("module.", weights)},
        lambda weights: {
            "pytorch-lightning_version": "2.5.0",
            "state_dict": add_prefix("net.backbone.", weights) | {"loss.weight": torch.ones(3)},
        },
    ],
    ids=["model_state_dict", "lightning"],
)
def test_training_checkpoints_load(tmp_path, make_checkpoint):
    model, file = save_random_weights(tmp_path, "test_resnet")[0], tmp_path / "last.ckpt"
    torch.save(make_checkpoint(model.state_dict()), file)
    body = Pretrained("test_resnet", weights=file).fetch((32, 32))[0]
    for key, tensor in body.state_dict().items():
        assert torch.equal(tensor, model.state_dict()[key])
    assert not body.pretrained_cfg.keys() & {"file", "state_dict"}


@pytest.mark.parametrize(
    ("make_checkpoint", "message"),
    [
        (lambda model: model, "without running code"),
        (lambda model: {"state_dict": {}}, "no tensors"),
        (
            lambda model: torch.nn.ModuleDict({"student": model, "teacher": model}).state_dict(),
            "several.*student.*teacher",
        ),
    ],
    ids=["pickled module", "empty", "two models"],
)
def test_unusable_checkpoints_raise(tmp_path, make_checkpoint, message):
    torch.save(
        make_checkpoint(save_random_weights(tmp_path, "test_resnet")[0]), tmp_path / "last.ckpt"
    )
    with pytest.raises(OSError, match=f"last.ckpt.*{message}"):
        Pretrained("test_resnet", weights=tmp_path / "last.ckpt").fetch((32, 32))


def test_overwritten_weights_reload_with_unchanged_timestamps(tmp_path, monkeypatch):
    model, file = save_random_weights(tmp_path, "test_resnet")
    status, backbone = file.stat(), Pretrained("test_resnet", weights=file)
    with monkeypatch.context() as patch:
        patch.setattr(type(file), "stat", lambda path, **options: status)
        backbone.fetch((32, 32))
        model.conv1[0].weight.data.zero_()
        save_file(model.state_dict(), file)
        assert not backbone.fetch((32, 32))[0].conv1[0].weight.any()


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Return a function that serves the hub client's requests from a handler, with no socket."""
    http = sys.modules[type(hub.get_session()).__module__.partition(".")[0]]
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)

    def install_handler(handle):
        transport = http.MockTransport(lambda request: http.Response(**handle(request)))
        monkeypatch.setattr(hub.utils._http, "_GLOBAL_CLIENT", http.Client(transport=transport))

    return install_handler


def test_download_retries_after_a_rate_limit(tmp_path, mock_hub):
    model, file = save_random_weights(tmp_path, "test_byobnet")
    responses = iter([{"status_code": 429}] * 2)
    headers = {"ETag": '"weights"', "X-Repo-Commit": "0" * 40}
    success = {"status_code": 200, "headers": headers, "content": file.read_bytes()}
    mock_hub(lambda request: next(responses, success))
    body = Pretrained("test_byobnet").fetch((32, 32))[0]
    assert torch.equal(body.stem.conv.weight, model.stem.conv.weight)


def test_download_failure_names_the_repository_and_fastnet(mock_hub):
    mock_hub(lambda request: {"status_code": 503})
    # Without a tag, the name is not that of the repository.
    repository = timm.get_pretrained_cfg("resnet50").hf_hub_id
    with pytest.raises(OSError, match=f'huggingface.co/{repository} .*backbone="fastnet"'):
        Pretrained("resnet50").fetch((32, 32))
