"""Int8 exports. Exporting is slow, so each test covers several properties."""

import json
import logging
import sys
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quant_pre_process
from timm.layers import Conv2dSame
from torch import nn

import sklt
from sklt._serialization._quantization import check_accuracy
from sklt._serialization._rounding import round_weights
from sklt.conformal import ConformalClassifier

from ..helpers.drawings import make_patterns, write_class_directories
from ..helpers.estimators import make_linear_classifier, make_tiny_classifier
from ..helpers.multilabel import make_tagged_images, make_tagger
from ..helpers.saved_files import FORMATS


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"


def run_file(file, pixels):
    return onnxruntime.InferenceSession(file).run(None, {"pixels": pixels})


def count_operators(file):
    return Counter(node.op_type for node in onnx.load(file).graph.node)


def count_weight_bytes(estimator):
    return sum(weight.nbytes for weight in estimator.as_torch_module().parameters())


def make_mlp(input_count):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(input_count, 16), nn.ReLU())


def test_int8_transformer_is_small_and_matches_predict_proba(file, capfd, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    clf = sklt.load(FORMATS / "v4_tuned_transformer.sklt", device="cpu")
    X = np.load(FORMATS / "v4_tuned_transformer.npz")["X"]
    expected = clf.predict_proba(X)
    clf.export(file, precision="int8", X=np.concatenate([X, X[:, ::-1], X[:, :, ::-1]]))
    np.testing.assert_allclose(run_file(file, X)[0], expected, atol=0.03)
    np.testing.assert_array_equal(clf.predict_proba(X), expected)
    assert file.stat().st_size < 0.35 * count_weight_bytes(clf)
    # Four linear layers in each of six blocks; neither the resizing nor the head.
    assert count_operators(file)["MatMulInteger"] == 24
    assert capfd.readouterr() == ("", "") and not logging.getLogger().handlers


def test_int8_fastnet_is_one_file_with_classes_and_resizing(file, tmp_path, train):
    X, names = train[0], np.array(["a", "b", "猫"])[train[1]]
    paths = write_class_directories(tmp_path / "train", X, train[1])
    clf = make_tiny_classifier(precision="float32").fit(paths, names)
    clf.export(file, "int8", paths)
    enlarged = X[::4].repeat(2, 1).repeat(3, 2)
    np.testing.assert_allclose(run_file(file, enlarged)[0], clf.predict_proba(enlarged), atol=0.05)
    model = onnx.load(file)
    assert json.loads({p.key: p.value for p in model.metadata_props}["classes"]) == ["a", "b", "猫"]
    producers = {node.output[0]: node.op_type for node in model.graph.node}
    for node in model.graph.node:
        if node.op_type in ("Conv", "MatMul", "Gemm"):
            is_quantized = producers.get(node.input[1]) == "DequantizeLinear"
            assert is_quantized == (node.op_type == "Conv")
    assert {path.name for path in tmp_path.iterdir()} == {"train", "model.onnx"}
    assert b"site-packages" not in file.read_bytes()


def test_int8_tagger_accepts_16_bit_images(file):
    X, Y = make_tagged_images()
    X = X.astype(np.uint16) * 16
    model = make_tagger(backbone=make_mlp(192)).fit(X, Y)
    model.export(file, precision="int8", X=X)
    probabilities, selected = run_file(file, X)
    np.testing.assert_allclose(probabilities, model.predict_proba(X), atol=0.05)
    assert (selected == model.predict(X)).mean() > 0.98
    assert count_operators(file)["MatMulInteger"] == 1


def test_int8_conformal_classifier_on_features_warns_and_stays_float32(file):
    X, y = make_patterns([40, 30, 20])
    X = (X.reshape(len(X), -1) / 255).astype(np.float32)
    model = ConformalClassifier(make_linear_classifier(), 0.8, cv=2, novelty=0.05).fit(X, y)
    with pytest.warns(UserWarning, match="precision='int8' has no effect"):
        model.export(file, precision="int8", X=X)
    quant_pre_process(file, file)
    assert (run_file(file, X)[1] == model.predict_set(X)).mean() > 0.98


class AppendOutlier(nn.Module):
    """Adds a feature so large that the others round to one int8 level."""

    def forward(self, images):
        return nn.functional.pad(images.flatten(1), (0, 1), value=1e4)


def test_int8_raises_and_preserves_file_if_accuracy_is_lost(file, train):
    layer = nn.Linear(193, 192, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.eye(192, 193))
    clf = make_linear_classifier(backbone=nn.Sequential(AppendOutlier(), layer)).fit(*train)
    file.write_text("earlier")
    with pytest.raises(ValueError, match="would lose accuracy.*precision='float32'"):
        clf.export(file, precision="int8", X=train[0])
    assert [path.read_text() for path in file.parent.iterdir()] == ["earlier"]


def test_int8_validates_arguments_before_tracing(file, train, monkeypatch):
    clf, X = make_linear_classifier(max_epochs=1).fit(*train), train[0]
    for arguments, message in [
        (("int4", X), "Unknown precision 'int4'"),
        (("int8",), "at least 8 images in X, got X=None"),
        (("int8", X[:3]), "at least 8 images in X, got 3"),
        (("int8", X[:, :5]), "fitted on"),
    ]:
        with pytest.raises(ValueError, match=message):
            clf.export(file, *arguments)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match="requires onnxruntime"):
        clf.export(file, "int8", X)
    assert not file.exists()


def test_accuracy_check_detects_loss_in_one_rare_class():
    labels = np.repeat(np.arange(200), [20] * 199 + [3])
    expected, actual = np.eye(200)[labels], np.eye(200)[labels % 199]
    with pytest.raises(ValueError, match="probabilities of 199 change"):
        check_accuracy({"probabilities": expected}, {"probabilities": actual}, np.arange(200))


@pytest.mark.parametrize(("confidence", "is_rejected"), [(0.51, False), (0.9, True)])
def test_accuracy_check_weights_changed_predictions_by_confidence(confidence, is_rejected):
    expected = np.tile([[0.9, 0.1], [0.1, 0.9]], (100, 1))
    expected[:20:2] = confidence, 1 - confidence
    actual = expected.copy()
    actual[:20:2] = 0.49, 0.51
    outputs = ({"probabilities": expected}, {"probabilities": actual})
    if is_rejected:
        with pytest.raises(ValueError, match="estimated loss of recall"):
            check_accuracy(*outputs, np.arange(2))
    else:
        check_accuracy(*outputs, np.arange(2))


@pytest.mark.parametrize(
    "make_layer", [lambda: nn.Linear(401, 6), lambda: nn.Conv2d(8, 6, 3, groups=2)]
)
@torch.no_grad()
def test_rounding_beats_nearest_and_stays_on_the_quantizer_levels(make_layer):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layer, inputs = make_layer(), torch.randn(8, 8, 12, 401).cumsum(3)
    original, expected = layer.weight.flatten(1).clone(), layer(inputs)
    scale = original.abs().amax(1, keepdim=True) / 64
    round_weights(layer, [layer], [inputs])
    levels, error = layer.weight.flatten(1) / scale, (layer(inputs) - expected).norm()
    torch.testing.assert_close(levels, levels.round(), atol=1e-4, rtol=0)
    assert (levels.abs().amax(1).round() == 64).all()
    layer.weight.copy_(((original / scale).round() * scale).view_as(layer.weight))
    assert error < 0.8 * (layer(inputs) - expected).norm()


@pytest.mark.parametrize(
    "make_layer", [lambda: Conv2dSame(4, 6, 5, 2), lambda: nn.Conv2d(4, 6, 5, padding="same")]
)
@torch.no_grad()
def test_rounding_accepts_same_padding_on_maps_smaller_than_the_kernel(make_layer):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layer, inputs = make_layer(), torch.randn(64, 4, 4, 3)
    expected = layer(inputs)
    round_weights(layer, [layer], [inputs])
    assert 0 < (layer(inputs) - expected).norm() < 0.05 * expected.norm()
