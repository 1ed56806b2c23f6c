"""On x86 without VNNI, onnxruntime's uint8 by int8 products saturate in 16 bits.

That is the CPU's loss and no fault of any one layer, so layers are tapped with equal, unsigned weights.
"""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from graphcheck.graph.file import Graph
from graphcheck.runtime.client import TensorFile, Worker

# The positions of the activation's zero point, the weight, and the weight's zero point.
_PRODUCTS = {"MatMulInteger": (2, 1, 3), "ConvInteger": (2, 1, 3)}
_PRODUCTS |= dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, 3, 5))


def has_signed_weights(graph: Graph) -> bool:
    return any(
        tensor.data_type == TensorProto.INT8 and len(tensor.dims) > 1 for tensor in graph.weights.values()
    )


def one_node(op: str, operand: np.ndarray, weight: np.ndarray, scratch: Path) -> Path:
    """Write a graph that asks this CPU how it treats an op."""
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(operand.dtype), operand.shape)
    nodes, weights = [helper.make_node(op, ["x", "w"], ["y"])], [numpy_helper.from_array(weight, "w")]
    graph = helper.make_graph(nodes, op, [x], [onnx.ValueInfoProto(name="y")], weights)
    path = Path(tempfile.mkdtemp(dir=scratch), f"{op}.onnx")
    onnx.save_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def saturates(worker: Worker, scratch: Path) -> bool:
    """Try one product of the largest numbers."""
    x, weight = np.full((4, 32), 255, np.uint8), np.full((32, 32), 127, np.int8)
    path = one_node("MatMulInteger", x, weight, scratch)
    with worker.open(path) as session:
        result = session.run({"x": x}, path.parent)["y"]
    return isinstance(result, TensorFile) and bool((result.read() != x.astype(int) @ weight).any())


def with_unsigned_weights(graph: Graph) -> Graph:
    """Return the same arithmetic with 128 added to each such weight and to its zero point."""
    other = copy.copy(graph)
    other.weights, nodes = dict(graph.weights), []
    for node in graph.nodes:
        positions, operands = _PRODUCTS.get(node.op_type, ()), dict(enumerate(node.input))
        names = [operands.get(position, "") for position in positions]
        signed = [n in graph.weights and graph.weights[n].data_type == TensorProto.INT8 for n in names]
        if signed == [False, True, True]:
            node = copy.deepcopy(node)
            for position, name in zip(positions[1:], names[1:], strict=True):
                node.input[position] = unsigned = f"{name}/unsigned"
                shifted = graph.weight(name).view(np.uint8) ^ np.uint8(128)
                other.weights[unsigned] = numpy_helper.from_array(shifted, unsigned)
        nodes.append(node)
    other.index(nodes)
    return other
