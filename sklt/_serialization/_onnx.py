"""A fitted model as one ONNX file, which onnxruntime alone can run."""

import copy
import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .._images import ImageLoader, ImageSource, InputFormat
from .._model import Decision, FittedModel
from .._utils.atomic import write_file_atomically
from .._utils.optional import import_optional
from .._utils.params import check_choice
from .._utils.version import __version__
from ._predictor import Predictor
from ._quantization import (
    MIN_ROWS,
    check_accuracy,
    compute_paired_outputs,
    iter_pixel_batches,
    quantize_graph,
    select_layers,
    split_calibration_rows,
)
from ._reductions import decompose_reductions
from ._rounding import round_weights

# The size limit of a protocol buffer, less a margin for the graph.
_MAX_WEIGHT_BYTES = 2**31 - 2**24
# Pinned, so that a newer torch does not raise the runtime version that the file needs.
_OPSET_VERSION = 20


class _OnnxPredictor(Predictor):
    """The file's named outputs, from pixels that have their channels last."""

    def __init__(self, model: FittedModel, decision: Decision) -> None:
        super().__init__(model, decision)
        self.in_distribution_scorer = model.in_distribution_scorer

    def forward(self, pixels: torch.Tensor) -> dict[str, torch.Tensor]:  # type: ignore[override]
        if self.format.kind == "features":
            pixels = pixels[:, None, None]
        features, head = self.network.encoder(self.preprocess_pixels(pixels)), self.network.head
        probabilities = self.decision.compute_probabilities(head.scores(head(features)))
        in_distribution_scores = self.in_distribution_scorer(features, head)
        selected = self.decision.select_classes(probabilities, in_distribution_scores)
        outputs = {"probabilities": probabilities}
        return outputs if selected is None else outputs | {"selected": selected}


def export(
    model: FittedModel,
    decision: Decision,
    path: str | os.PathLike[str],
    precision: str = "float32",
    source: ImageSource | None = None,
) -> None:
    """Write the model with `decision` as its rule, atomically. Int8 is calibrated on `source`."""
    check_choice("precision", precision, ("float32", "int8"))
    import_optional("onnxscript", extra="onnx")
    byte_count = sum(tensor.nbytes for tensor in model.network.state_dict().values())
    if byte_count > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"The weights' {byte_count:,} bytes exceed the 2 GB limit of an ONNX file. Pass "
            "as_torch_module() to torch.onnx.export, which puts the weights in a second file."
        )
    module = _OnnxPredictor(model, decision).eval()
    if precision == "int8":
        content = _serialize_int8(module, source)
    else:
        content = _serialize_proto(_trace_to_onnx(module), module)
    write_file_atomically(Path(path).expanduser().resolve(), content)


def _serialize_int8(module: _OnnxPredictor, source: ImageSource | None) -> bytes:
    import_optional("onnxruntime", extra="onnx")
    if source is None or len(source) < MIN_ROWS:
        raise ValueError(
            f"precision='int8' requires at least {MIN_ROWS} images in X, got "
            f"{'X=None' if source is None else len(source)}. Pass a few hundred images that "
            "cover all classes; they need no labels."
        )
    rounded = copy.deepcopy(module)
    layers = select_layers(rounded.network.encoder)
    if not layers:
        warnings.warn(
            "precision='int8' has no effect: the backbone has no linear or convolutional layer, "
            "and the head stays in float32.",
            stacklevel=4,
        )
    loader = ImageLoader(source, module.format)
    calibration_rows, check_rows = split_calibration_rows(len(source))
    batches = list(iter_pixel_batches(loader, calibration_rows))
    round_weights(rounded, layers, map(torch.from_numpy, batches))
    with _suppress_warnings():
        content = _serialize_proto(quantize_graph(_trace_to_onnx(rounded), layers, batches), module)
    outputs = compute_paired_outputs(module, content, iter_pixel_batches(loader, check_rows))
    check_accuracy(*outputs, module.decision.classes)
    return content


def _serialize_proto(proto: Any, module: _OnnxPredictor) -> bytes:
    # The exporter records stack traces, which contain local paths.
    graph = proto.graph
    for element in (graph, *graph.node, *graph.input, *graph.output):
        element.ClearField("metadata_props")
    # Runtimes infer these shapes again, and ONNX Runtime's quantiser fails on them.
    graph.ClearField("value_info")
    metadata = {
        "classes": json.dumps(module.decision.classes.tolist(), default=str),
        "channel_count": str(module.format.shape[0]),
        "sklt_version": __version__,
    }
    for key, value in metadata.items():
        proto.metadata_props.add(key=key, value=value)
    return proto.SerializeToString()


def _make_example_input(format: InputFormat) -> tuple[torch.Tensor, dict[int, str]]:
    """Return an input to trace with, and the names of its dynamic axes."""
    channels = format.shape[0] + format.has_alpha
    if format.kind == "features":
        return torch.from_numpy(np.zeros((2, channels), format.dtype)), {0: "batch"}
    # Dimensions that occur nowhere in the network, so that the tracer keeps them symbolic.
    height, width = (side + extra for side, extra in zip(format.size, (3, 5)))
    pixels = torch.from_numpy(np.zeros((2, height, width, channels), format.dtype))
    axes = {0: "batch", 1: "height", 2: "width"}
    return pixels, axes | ({3: "channels"} if format.has_alpha else {})


def _trace_to_onnx(module: _OnnxPredictor) -> Any:
    pixels, axes = _make_example_input(module.format)
    names = list(module(pixels))
    try:
        with _suppress_warnings():
            # Traced here, since the ONNX exporter would silently make a constrained axis static.
            dynamic_axes = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
            traced = torch.export.export(module, (pixels,), dynamic_shapes=[dynamic_axes])
            program: Any = torch.onnx.export(
                traced,
                output_names=names,
                opset_version=_OPSET_VERSION,
                dynamic_shapes=[axes],
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        raise RuntimeError(
            "torch.export failed on this network; see the cause above. The backbone must "
            "take any batch size (use x.shape[0], not len(x)), and not branch on pixel values."
        ) from error
    return decompose_reductions(program.model_proto)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppress the exporter's and the quantiser's warnings, on which a user cannot act."""
    root_logger, handler = logging.getLogger(), logging.NullHandler()
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        stack.callback(logging.disable, root_logger.manager.disable)
        logging.disable(logging.WARNING)
        # The quantiser logs to the root logger, which would configure one that has no handler.
        stack.callback(root_logger.removeHandler, handler)
        root_logger.addHandler(handler)
        yield
