"""Int8 quantisation of an exported encoder with ONNX Runtime, and the check of its accuracy."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from .._images import ImageLoader
from .._utils.optional import import_optional
from .._utils.params import format_items

type Outputs = dict[str, np.ndarray]

MIN_ROWS = 8
_MAX_CALIBRATION_ROWS = 64
_BATCH_SIZE = 8
# Convolutions with less of the weights, such as a patch embedding, stay in float32.
_MIN_CONVOLUTION_FRACTION = 0.1
# Operators that can stay in int8 between two convolutions.
_INT8_OPERATORS = ("Relu", "Clip", "MaxPool", "Add")
_MAX_ACCURACY_LOSS = 0.01
_MAX_PROBABILITY_CHANGE = 0.15


def split_calibration_rows(row_count: int) -> list[np.ndarray]:
    """Return disjoint row indices for the calibration and for the check."""
    calibration_count = min(row_count // 4, _MAX_CALIBRATION_ROWS)
    rows = np.random.default_rng(0).permutation(row_count)
    return [np.sort(part) for part in np.split(rows, [calibration_count])]


def iter_pixel_batches(loader: ImageLoader, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield images at the network's size, in the dtype and range of the ONNX file's input."""
    dtype = np.dtype(loader.format.dtype)
    low, high = loader.format.get_black_and_white(dtype)
    for images in loader.iter_batches(loader.split_batches(rows, _BATCH_SIZE)):
        if loader.format.kind == "features":
            yield images.flatten(1).numpy().astype(dtype)
            continue
        pixels = images.permute(0, 2, 3, 1).double().numpy() * (high - low) + low
        yield (pixels if dtype.kind == "f" else pixels.clip(low, high).round()).astype(dtype)


def select_layers(encoder: nn.Module) -> list[nn.Module]:
    """Return the layers whose weights become int8."""
    layers = [layer for layer in encoder.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    linear_layers = [layer for layer in layers if isinstance(layer, nn.Linear)]
    total, linear = (sum(layer.weight.numel() for layer in ls) for ls in (layers, linear_layers))
    return [*(layers if total - linear > _MIN_CONVOLUTION_FRACTION * total else linear_layers)]


def quantize_graph(proto: Any, layers: list[nn.Module], batches: list[np.ndarray]) -> Any:
    """Return the ONNX model with `layers` in int8.

    Linear layers get dynamic activation ranges, since a transformer's activations have outliers
    that no fixed range suits. Convolutions are fast only with static ranges, from `batches`.
    """
    onnx, quantization = (import_optional(m, "onnx") for m in ("onnx", "onnxruntime.quantization"))
    # Without `reduce_range`, 16-bit partial sums saturate on x86 processors that lack VNNI.
    options = {"per_channel": True, "reduce_range": True}
    linear_nodes, convolution_nodes = _find_linear_nodes(proto), _find_convolution_nodes(proto)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "model.onnx"
        onnx.save(proto, path)
        if convolution_nodes and any(isinstance(layer, nn.Conv2d) for layer in layers):
            inputs = iter([{"pixels": batch} for batch in batches])
            quantization.quantize_static(
                path,
                path,
                SimpleNamespace(get_next=lambda: next(inputs, None)),
                op_types_to_quantize=["Conv", *_INT8_OPERATORS],
                nodes_to_quantize=convolution_nodes,
                activation_type=quantization.QuantType.QUInt8,
                **options,
            )
        if linear_nodes:
            model = onnx.load(path)
            # The quantiser transposes the weights of Gemm nodes, but not their recorded shapes.
            model.graph.ClearField("value_info")
            quantization.quantize_dynamic(
                model, path, ["MatMul"], nodes_to_quantize=linear_nodes, **options
            )
        return onnx.load(path)


def _find_linear_nodes(proto: Any) -> list[str]:
    """Return the names of the encoder's matrix products, without the resizing and the head."""
    names = [
        node.name
        for node in proto.graph.node
        if node.op_type in ("MatMul", "Gemm")
        and "network.encoder" in (scopes := _get_module_scopes(node))
        # Whitening would amplify the rounding errors.
        and "network.encoder.body.whitening" not in scopes
    ]
    # The quantiser first replaces each Gemm node by a MatMul node with this suffix.
    return names + [f"{name}_MatMul" for name in names]


def _get_module_scopes(node: Any) -> str:
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    return metadata.get("pkg.torch.onnx.name_scopes", "")


def _find_convolution_nodes(proto: Any) -> list[str]:
    """Return the names of the convolutions, and of the nodes that can continue them in int8."""
    constants = {tensor.name for tensor in proto.graph.initializer} | {""}
    names, int8_tensors = [], set[str]()
    for node in proto.graph.node:
        inputs = set(node.input) - constants
        if node.op_type == "Conv" or (node.op_type in _INT8_OPERATORS and inputs <= int8_tensors):
            names.append(node.name)
            int8_tensors.update(node.output)
    return names


def compute_paired_outputs(
    module: nn.Module, content: bytes, batches: Iterable[np.ndarray]
) -> tuple[Outputs, Outputs]:
    """Return the outputs of the float32 torch module and of a serialised ONNX model."""
    onnxruntime = import_optional("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    expected, actual = [], []
    for batch in batches:
        expected.append([output.numpy() for output in module(torch.from_numpy(batch)).values()])
        actual.append(session.run(names, {"pixels": batch}))
    before, after = (dict(zip(names, map(np.concatenate, zip(*b)))) for b in (expected, actual))
    return before, after


def estimate_accuracy_loss(expected: Outputs, actual: Outputs) -> tuple[float, float]:
    """Return the mean loss of recall minus false-positive rate, and its standard error.

    The float32 probabilities serve as soft labels, so a changed prediction costs as much as the
    model was confident. Each class counts equally, unless it has less than one image's weight.
    """
    positives = expected["probabilities"].astype(float)
    negatives = 1 - positives
    gains = positives / positives.sum(0).clip(1) - negatives / negatives.sum(0).clip(1)
    losses = (gains * (_get_predictions(expected) - _get_predictions(actual))).mean(1)
    return float(losses.sum()), float(np.linalg.norm(losses))


def _get_predictions(outputs: Outputs) -> np.ndarray:
    probabilities = outputs["probabilities"]
    is_argmax = np.arange(probabilities.shape[1]) == probabilities.argmax(1, keepdims=True)
    return outputs.get("selected", is_argmax).astype(float)


def compute_probability_changes(expected: Outputs, actual: Outputs) -> np.ndarray:
    """Return each class's relative change of probabilities, in 0–1 (Bray–Curtis dissimilarity)."""
    before, after = expected["probabilities"], actual["probabilities"]
    # With one more unchanged image, so that a class that is absent from X cannot dominate.
    return np.abs(before - after).sum(0) / ((before + after).sum(0) + 2)


def check_accuracy(expected: Outputs, actual: Outputs, classes: np.ndarray) -> None:
    """Raise if quantisation lowers the mean recall, or distorts any one class's probabilities."""
    loss, standard_error = estimate_accuracy_loss(expected, actual)
    changes = compute_probability_changes(expected, actual)
    # Negated, so that NaN fails too.
    if (is_distorted := ~(changes <= _MAX_PROBABILITY_CHANGE)).any():
        reason = (
            f"the probabilities of {format_items(classes[is_distorted].tolist())} change by up "
            f"to {changes.max():.0%} (limit {_MAX_PROBABILITY_CHANGE:.0%})"
        )
    elif loss - standard_error > _MAX_ACCURACY_LOSS:
        reason = f"the estimated loss of recall is {loss:.1%} (limit {_MAX_ACCURACY_LOSS:.0%})"
    else:
        return
    raise ValueError(
        f"precision='int8' would lose accuracy: on X, {reason}. No file was written. "
        "Use precision='float32'."
    )
