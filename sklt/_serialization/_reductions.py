"""Equivalents of the ONNX reductions that ONNX Runtime's symbolic shape inference lacks.

It cannot infer the shape of a ReduceL2 or ReduceMax whose axes are an input, as they are from
opset 18, so `quant_pre_process` would fail on a graph that has one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._utils.optional import import_optional


def decompose_reductions(proto: Any) -> Any:
    """Replace those nodes in an ONNX model, and return it."""
    onnx = import_optional("onnx", extra="onnx")
    make_node, constants = onnx.helper.make_node, {t.name: t for t in proto.graph.initializer}

    def iter_replacements(node: Any) -> Iterator[Any]:
        (values, axes), output = node.input, node.output[0]
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type == "ReduceL2":
            squares, total = f"{output}_squares", f"{output}_sum"
            yield make_node("Mul", [values, values], [squares])
            yield make_node("ReduceSum", [squares, axes], [total], **attributes)
            yield make_node("Sqrt", [total], [output])
            return
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([1]), f"{output}_k"))
        for axis in onnx.numpy_helper.to_array(constants[axes]).tolist():
            outputs = [f"{output}_max{axis}", f"{output}_argmax{axis}"]
            yield make_node("TopK", [values, f"{output}_k"], outputs, axis=axis)
            values = outputs[0]
        if attributes.get("keepdims", 1):
            yield make_node("Identity", [values], [output])
        else:
            yield make_node("Squeeze", [values, axes], [output])

    nodes: list[Any] = []
    for node in proto.graph.node:
        has_constant_axes = len(node.input) == 2 and node.input[1] in constants
        is_replaced = node.op_type in ("ReduceL2", "ReduceMax") and has_constant_axes
        nodes.extend(iter_replacements(node) if is_replaced else [node])
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    return proto
