"""Exporting is slow, so each test covers several things at once."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quant_pre_process
from PIL import Image
from sklearn.exceptions import NotFittedError

import sklt

from ..helpers.drawings import make_glyphs, write_class_directories
from ..helpers.estimators import make_linear_classifier, make_tiny_classifier
from ..helpers.saved_files import FORMATS


def export_to_session(clf, directory):
    clf.export(directory / "model.onnx")
    # Raises if ONNX Runtime's own tools cannot infer the graph's shapes.
    quant_pre_process(directory / "model.onnx", os.devnull, skip_optimization=True)
    return onnxruntime.InferenceSession(directory / "model.onnx")


def run_session(session, pixels):
    return session.run(["probabilities"], {"pixels": pixels})[0]


@pytest.mark.parametrize(
    ("resize", "make"), [("stretch", make_linear_classifier), ("pad", make_tiny_classifier)]
)
def test_export_accepts_any_image_size(tmp_path, capfd, resize, make):
    X, y = make_glyphs([6] * 3, 48)
    names = np.array(['<b>"', "a, b", "猫"])[y]
    clf = make(image_size=(16, 20), resize=resize, precision="float32", verbose=False)
    session = export_to_session(
        clf.fit(write_class_directories(tmp_path / "train", X, y), names), tmp_path
    )
    for size in [(16, 20), (7, 9), (333, 100), (1, 700)]:
        photo = np.asarray(Image.fromarray(X[0]).resize(size[::-1]))
        expected = clf.predict_proba(write_class_directories(tmp_path / "new", [photo], [0]))
        np.testing.assert_allclose(run_session(session, photo[None]), expected, atol=2e-3)

    assert session.get_inputs()[0].shape == ["batch", "height", "width", 3]
    assert [output.name for output in session.get_outputs()] == ["probabilities"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == sorted(set(names))
    assert {path.name for path in tmp_path.iterdir()} == {"train", "new", "model.onnx"}
    content = (tmp_path / "model.onnx").read_bytes()
    for local_path in (
        "_resize.py",
        "site-packages",
        tmp_path.name,
        Path(sklt.__file__).parent,
    ):
        assert str(local_path).encode() not in content
    assert [opset.version for opset in onnx.load_from_string(content).opset_import] == [20]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("params", "convert", "channels_last"),
    [
        (
            {"rebalance": "ncm", "target_prior": {0: 1, 1: 0, 2: 3}},
            lambda X: (X / 255).transpose(0, 3, 1, 2).copy(),
            lambda X: X.transpose(0, 2, 3, 1),
        ),
        ({"loss": "ldam"}, lambda X: X[..., 0].astype(np.uint16) * 16, lambda X: X[..., None]),
        ({"loss": "sigmoid_focal"}, lambda X: X.reshape(len(X), -1).astype("f4"), lambda X: X),
    ],
    ids=["float64, channels first", "grey, 12 bits", "features"],
)
def test_export_accepts_training_dtype_and_range(tmp_path, train, params, convert, channels_last):
    X = convert(train[0])
    clf = make_linear_classifier(max_epochs=2, **params).fit(X, train[1]).calibrate(X, train[1])
    expected = clf.predict_proba(X)
    np.testing.assert_allclose(clf.as_torch_module()(torch.tensor(X)), expected, atol=1e-4)
    clf.save(tmp_path / "model.sklt")
    session = export_to_session(sklt.load(tmp_path / "model.sklt"), tmp_path)
    np.testing.assert_allclose(run_session(session, channels_last(X)), expected, atol=1e-4)


def test_constant_alpha_stays_optional_after_save_and_export(tmp_path, train):
    X, y = train
    with_alpha = np.pad(X, [(0, 0)] * 3 + [(0, 1)], constant_values=255)
    clf = make_linear_classifier(max_epochs=1).fit(with_alpha, y)
    clf.save(tmp_path / "model.sklt")
    loaded, expected = sklt.load(tmp_path / "model.sklt"), clf.predict_proba(with_alpha)
    session, module = export_to_session(loaded, tmp_path), loaded.as_torch_module()
    for pixels in (with_alpha, X):
        np.testing.assert_allclose(loaded.predict_proba(pixels), expected, atol=1e-4)
        np.testing.assert_allclose(module(torch.tensor(pixels)), expected, atol=1e-4)
        np.testing.assert_allclose(run_session(session, pixels), expected, atol=1e-4)


def test_transformer_from_format_v2_exports(tmp_path):
    expected = np.load(FORMATS / "v2_transformer.npz")
    session = export_to_session(sklt.load(FORMATS / "v2_transformer.sklt", device="cpu"), tmp_path)
    np.testing.assert_allclose(run_session(session, expected["X"]), expected["proba"], atol=1e-3)


class DataDependentFlatten(torch.nn.Flatten):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)


def test_failed_export_raises_and_preserves_existing_file(tmp_path, train, monkeypatch):
    file = tmp_path / "model.onnx"
    file.write_text("earlier")
    with pytest.raises(NotFittedError):
        make_linear_classifier().export(file)
    clf = make_linear_classifier(backbone=DataDependentFlatten(), max_epochs=1).fit(*train)
    with pytest.raises(RuntimeError, match="not branch on pixel values"):
        clf.export(file)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match="onnx extra"):
        clf.export(file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
