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


def saturates(worker: Worker, scratch: Path) -> bool:
    """Try one product of large numbers."""
    x = helper.make_tensor_value_info("x", TensorProto.UINT8, [4, 32])
    y = helper.make_tensor_value_info("y", TensorProto.INT32, None)
    weight = numpy_helper.from_array(np.full((32, 32), 127, np.int8), "w")
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])], "u8s8", [x], [y], [weight]
    )
    path = Path(tempfile.mkdtemp(dir=scratch), "u8s8.onnx")
    onnx.save_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    with worker.open(path) as session:
        result = session.run({"x": np.full((4, 32), 255, np.uint8)}, path.parent)["y"]
    return isinstance(result, TensorFile) and bool((result.read() != 255 * 127 * 32).any())


def with_unsigned_weights(graph: Graph) -> Graph:
    """Return the same arithmetic with 128 added to each such weight and to its zero point."""
    other = copy.copy(graph)
    other.weights, nodes = dict(graph.weights), []
    for node in graph.nodes:
        activation, *positions = _PRODUCTS.get(node.op_type, (0,))
        names = (
            [node.input[p] if p < len(node.input) else "" for p in (activation, *positions)]
            if positions
            else []
        )
        signed = [
            name in graph.weights and graph.weights[name].data_type == TensorProto.INT8 for name in names
        ]
        if signed == [False, True, True]:
            node = copy.deepcopy(node)
            for position, name in zip(positions, names[1:], strict=True):
                node.input[position] = unsigned = f"{name}/unsigned"
                other.weights[unsigned] = numpy_helper.from_array(
                    graph.weight(name).view(np.uint8) ^ np.uint8(128), unsigned
                )
        nodes.append(node)
    other.index(nodes)
    return other
