"""Detects and avoids a CPU's saturating int8 products.

On x86 without VNNI, onnxruntime's uint8 by int8 products saturate in 16 bits. That is the CPU's loss and no
fault of any one layer, so layers are tapped with unsigned weights, whose products are exact.

The invariant: a weight and its zero point are shifted alike, so the graph means just what it did.
"""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from graphcheck.graph.file import Graph
from graphcheck.runtime.client import TensorFile, Worker


class _Positions(NamedTuple):
    """Where an integer product has these among its operands."""

    activation_zero_point: int
    weight: int
    weight_zero_point: int


_TO_INT32 = _Positions(activation_zero_point=2, weight=1, weight_zero_point=3)
_REQUANTIZING = _Positions(activation_zero_point=2, weight=3, weight_zero_point=5)
_PRODUCTS = {
    "MatMulInteger": _TO_INT32,
    "ConvInteger": _TO_INT32,
    "QLinearConv": _REQUANTIZING,
    "QLinearMatMul": _REQUANTIZING,
    "QGemm": _REQUANTIZING,
}
_SIGN_BIT = np.uint8(128)  # to flip it in an int8, and read that as a uint8, is to add 128


def has_signed_weights(graph: Graph) -> bool:
    """Say whether a graph has a matrix or a kernel in int8."""
    weights = graph.weights.values()
    return any(weight.data_type == TensorProto.INT8 and len(weight.dims) > 1 for weight in weights)


def saturates(worker: Worker, scratch: Path) -> bool:
    """Say whether a worker gets one product of the largest numbers wrong."""
    operand = np.full((4, 32), 255, np.uint8)
    weight = np.full((32, 32), 127, np.int8)
    path = write_one_node("MatMulInteger", operand, weight, scratch)
    with worker.open(path) as session:
        result = session.run({"x": operand}, path.parent)["y"]
    exact = operand.astype(int) @ weight
    return isinstance(result, TensorFile) and bool((result.read() != exact).any())


def write_one_node(op: str, operand: np.ndarray, weight: np.ndarray, scratch: Path) -> Path:
    """Write the graph `y = op(x, weight)`, which asks this CPU how it treats an op, and return its path."""
    element_type = helper.np_dtype_to_tensor_dtype(operand.dtype)
    graph = helper.make_graph(
        [helper.make_node(op, ["x", "w"], ["y"])],
        name=op,
        inputs=[helper.make_tensor_value_info("x", element_type, operand.shape)],
        outputs=[onnx.ValueInfoProto(name="y")],
        initializer=[numpy_helper.from_array(weight, "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path = Path(tempfile.mkdtemp(dir=scratch), f"{op}.onnx")
    onnx.save_model(model, path)
    return path


def with_unsigned_weights(graph: Graph) -> Graph:
    """Return the same arithmetic, with 128 added to each weight that may saturate and to its zero point."""
    unsigned = copy.copy(graph)
    unsigned.weights = dict(graph.weights)
    nodes = []
    for node in graph.nodes:
        positions = _PRODUCTS.get(node.op_type)
        if positions is not None and _is_unsigned_by_signed(graph, node, positions):
            node = copy.deepcopy(node)
            for position in (positions.weight, positions.weight_zero_point):
                shifted = _shifted_to_unsigned(graph, node.input[position])
                unsigned.weights[shifted.name] = shifted
                node.input[position] = shifted.name
        nodes.append(node)
    unsigned.index(nodes)
    return unsigned


def _is_unsigned_by_signed(graph: Graph, node: onnx.NodeProto, positions: _Positions) -> bool:
    """Say whether a product has an int8 weight with its zero point, and an activation that is no int8."""

    def is_int8_weight(position: int) -> bool:
        name = node.input[position] if position < len(node.input) else ""
        return name in graph.weights and graph.weights[name].data_type == TensorProto.INT8

    if is_int8_weight(positions.activation_zero_point):
        return False
    return is_int8_weight(positions.weight) and is_int8_weight(positions.weight_zero_point)


def _shifted_to_unsigned(graph: Graph, name: str) -> TensorProto:
    shifted = graph.weight(name).view(np.uint8) ^ _SIGN_BIT
    return numpy_helper.from_array(shifted, f"{name}/unsigned")
