"""Reads from a graph which arithmetic its maker meant, and what its integers stand for."""

from __future__ import annotations

import collections
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from graphcheck.graph.file import Graph, size_in_bytes

_FLOATS = {TensorProto.FLOAT: "fp32", TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}
_QUANTIZED = (
    "QuantizeLinear",
    "DequantizeLinear",
    "DynamicQuantize",
    "QLinear",
    "QGemm",
    "QAttention",
    "QEmbed",
    "MatMulInteger",
    "ConvInteger",
    "MatMulNBits",
)
# These hand integers on with their scale.
_KEEP_SCALE = frozenset(
    {"MaxPool", "NhwcMaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"}
    | {"Resize", "Gather", "Slice", "Split", "Pad", "Relu"}
)
# Where an op takes its result's scale; the zero point follows.
_SCALE_AT = {"QuantizeLinear": 1, "QLinearConcat": 0, "QGemm": 7}
_SCALE_AT |= dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6)


def is_quantized(graph: Graph) -> bool:
    return any(node.op_type.startswith(_QUANTIZED) for node in graph.nodes)


def float_precision(graph: Graph) -> str:
    """Return the float type of most weights; one stray down-cast does not make a graph fp16."""
    counts: collections.Counter[str] = collections.Counter()
    for tensor in graph.weights.values():
        if tensor.data_type in _FLOATS and size_in_bytes(tensor) > 8:
            counts[_FLOATS[tensor.data_type]] += 4 if len(tensor.dims) > 1 else 1
    ports = {str(port.dtype) for port in graph.inputs}
    for dtype, name in (("float16", "fp16"), ("bfloat16", "bf16")):
        if counts[name] > counts["fp32"] or (dtype in ports and "float32" not in ports):
            return name
    return "fp32"


def dequantizers(graph: Graph) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """For each quantized activation, return what turns it into the numbers that it stands for."""
    found: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
    for node in graph.nodes:
        if node.op_type in _KEEP_SCALE and node.input[0] in found:
            found |= dict.fromkeys(
                node.output[: None if node.op_type == "Split" else 1], found[node.input[0]]
            )
        elif node.op_type in _SCALE_AT or node.op_type.startswith("QLinear"):
            names = [*node.input[_SCALE_AT.get(node.op_type, -2) :], "", ""]
            scale, zero = graph.constant(names[0]), graph.constant(names[1]) if names[1] else np.zeros(())
            if scale is not None and zero is not None and scale.size == 1:
                found[node.output[0]] = _dequantizer(float(scale.item()), float(zero.item()))
    return found


def _dequantizer(scale: float, zero: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda array: (array.astype(np.float32) - np.float32(zero)) * np.float32(scale)
