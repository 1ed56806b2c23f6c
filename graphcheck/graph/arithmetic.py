"""Reads from a graph which arithmetic its maker meant, and what its integers stand for."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable

import numpy as np
from onnx import NodeProto, TensorProto

from graphcheck.graph.file import Graph
from graphcheck.precision import BF16, FP8, FP16, FP32, INT4, INT8, PrecisionPolicy, coarsest
from graphcheck.tensors.trace import Op

_FLOATS = {TensorProto.FLOAT: FP32, TensorProto.FLOAT16: FP16, TensorProto.BFLOAT16: BF16}
_GRIDS = {
    number: FP8 if name.startswith("FLOAT8") else INT4
    for name, number in TensorProto.DataType.items()
    if name.startswith(("FLOAT8E4", "FLOAT8E5", "FLOAT4", "INT4", "UINT4", "INT2", "UINT2"))
}
# These keep weights in a few bits, and compute with floats. Each has its first weight at this operand.
_PACKING = {"GatherBlockQuantized": 0, "MatMulNBits": 1, "MatMulBnb4": 1, "QMoE": 2}
_PACKING |= {"MatMulBlockQuantizedFp4Weight": 1, "MatMulBlockQuantizedFp8Weight": 1}
_MATRIX_VOTES = 4  # converters leave norms and biases in float32, and a layer has up to three of those
# These hand integers on with their scale.
_KEEP_SCALE = frozenset(
    {"MaxPool", "NhwcMaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"}
    | {"Resize", "Gather", "Slice", "Split", "Pad", "Relu"}
)
# Where an op takes its result's scale; the zero point follows.
_SCALE_AT = {"QuantizeLinear": 1, "QLinearConcat": 0, "QGemm": 7}
_SCALE_AT |= dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6)


def quantized_policy(graph: Graph) -> PrecisionPolicy | None:
    """Return the coarsest grid of a quantized graph."""
    if not is_quantized(graph):
        return None
    shown = [_GRIDS.get(tensor.data_type, FP32) for tensor in graph.weights.values()]
    for node in graph.every_node():
        if node.op_type in _PACKING:
            shown.append(_policy_of_packing(node, graph))
    return coarsest(INT8, *shown)


def _policy_of_packing(node: NodeProto, graph: Graph) -> PrecisionPolicy:
    """Return the grid of a node's weights. A type of their own says it, and for bytes the node does."""
    weight = graph.weights.get(node.input[_PACKING[node.op_type]])
    if weight is not None and weight.data_type in _GRIDS:
        return _GRIDS[weight.data_type]
    widths = [each.i for each in node.attribute if each.name.endswith("bits")]
    return INT8 if min(widths, default=INT4.bits) == INT8.bits else INT4


def rounds_to_integers(graph: Graph) -> bool:
    """Say whether activations are integers too, so that their noise is what a layer's limit allows for."""
    nodes = (node for node in graph.every_node() if Op.QUANTIZED in graph.kind(node))
    other = any(node.op_type not in (*_PACKING, "DequantizeLinear") for node in nodes)
    return other and quantized_policy(graph) is INT8


def is_quantized(graph: Graph) -> bool:
    """Say whether weights are integers, or most products read rounded data; a stray pair is neither."""
    kinds = [(graph.kind(node), node) for node in graph.every_node()]
    for kind, node in kinds:
        fixed = node.input and (node.input[0] in graph.weights or node.input[0] in graph.producer)
        data = not fixed or node.input[0] in graph.varying  # what a branch computes counts as data
        if Op.QUANTIZED in kind and not (kind & (Op.QUANTIZES | Op.DEQUANTIZES) and data):
            return True
    pairs, products = (sum(op in kind for kind, _ in kinds) for op in (Op.QUANTIZES, Op.PRODUCT))
    return pairs > max(1, products / 2)


def float_policy(graph: Graph) -> PrecisionPolicy:
    """Return the float type of most weights; one stray down-cast does not make a graph fp16."""
    votes: collections.Counter[PrecisionPolicy] = collections.Counter()
    for tensor in graph.weights.values():
        if tensor.data_type in _FLOATS and math.prod(tensor.dims) > 1:
            votes[_FLOATS[tensor.data_type]] += _MATRIX_VOTES if len(tensor.dims) > 1 else 1
    ports = {str(port.dtype) for port in graph.inputs}
    shown = (
        p for p in (FP16, BF16) if votes[p] > votes[FP32] or (p.dtype in ports and "float32" not in ports)
    )
    return next(shown, FP32)


def dequantizers(graph: Graph) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """For each quantized activation, return what turns it into the numbers that it stands for."""
    found: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
    for node in graph.nodes:
        if node.op_type in _KEEP_SCALE and node.input[0] in found:
            results = node.output if node.op_type == "Split" else node.output[:1]
            found |= dict.fromkeys(results, found[node.input[0]])
        elif node.op_type in _SCALE_AT or node.op_type.startswith("QLinear"):
            names = [*node.input[_SCALE_AT.get(node.op_type, -2) :], "", ""]
            scale, zero = graph.constant(names[0]), graph.constant(names[1]) if names[1] else np.zeros(())
            if scale is not None and zero is not None and scale.size == 1:
                found[node.output[0]] = _dequantizer(float(scale.item()), float(zero.item()))
    return found


def _dequantizer(scale: float, zero: float) -> Callable[[np.ndarray], np.ndarray]:
    return lambda array: (array.astype(np.float32) - np.float32(zero)) * np.float32(scale)
