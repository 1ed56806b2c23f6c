"""Reads from a graph which arithmetic its maker meant, and what its integers stand for."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from graphcheck.graph.file import Graph
from graphcheck.precision import BF16, FP16, FP32, PrecisionPolicy
from graphcheck.tensors.trace import Op

_FLOATS = {TensorProto.FLOAT: FP32, TensorProto.FLOAT16: FP16, TensorProto.BFLOAT16: BF16}
_MATRIX_VOTES = 4  # converters leave norms and biases in float32, and a layer has up to three of those
# These hand integers on with their scale.
_KEEP_SCALE = frozenset(
    {"MaxPool", "NhwcMaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Identity"}
    | {"Resize", "Gather", "Slice", "Split", "Pad", "Relu"}
)
# Where an op takes its result's scale; the zero point follows.
_SCALE_AT = {"QuantizeLinear": 1, "QLinearConcat": 0, "QGemm": 7}
_SCALE_AT |= dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6)


def is_quantized(graph: Graph) -> bool:
    """Say whether weights are integers, or most products read rounded data; a stray pair is neither."""
    kinds = [(graph.kind(node), node) for node in graph.nodes]
    for kind, node in kinds:
        rounds_data = kind & (Op.QUANTIZES | Op.DEQUANTIZES) and node.input[0] in graph.varying
        if Op.QUANTIZED in kind and not rounds_data:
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
