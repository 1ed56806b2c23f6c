"""The ops that multiply and add, in float and in integers: their operands, their work, and their weights."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

# The products that fixed grids serve. The others are recurrent layers and fused attention.
PLAIN_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


class _Form(enum.Enum):
    """How a product's work follows from its shapes."""

    CONV = enum.auto()
    CONV_TRANSPOSE = enum.auto()
    GEMM = enum.auto()
    MATMUL = enum.auto()
    RECURRENT = enum.auto()
    ATTENTION = enum.auto()


class _Signature(NamedTuple):
    form: _Form
    operands: tuple[int, ...] = (0, 1)  # the positions of the inputs that are multiplied


_SIGNATURES = {
    "Conv": _Signature(_Form.CONV),
    "ConvInteger": _Signature(_Form.CONV),
    "QLinearConv": _Signature(_Form.CONV, operands=(0, 3)),
    "ConvTranspose": _Signature(_Form.CONV_TRANSPOSE),
    "Gemm": _Signature(_Form.GEMM),
    "QGemm": _Signature(_Form.GEMM, operands=(0, 3)),
    "MatMul": _Signature(_Form.MATMUL),
    "MatMulInteger": _Signature(_Form.MATMUL),
    "MatMulIntegerToFloat": _Signature(_Form.MATMUL),
    "DynamicQuantizeMatMul": _Signature(_Form.MATMUL),
    "MatMulNBits": _Signature(_Form.MATMUL),
    "QLinearMatMul": _Signature(_Form.MATMUL, operands=(0, 3)),
    "LSTM": _Signature(_Form.RECURRENT, operands=(0, 1, 2)),
    "GRU": _Signature(_Form.RECURRENT, operands=(0, 1, 2)),
    "RNN": _Signature(_Form.RECURRENT, operands=(0, 1, 2)),
    "DynamicQuantizeLSTM": _Signature(_Form.RECURRENT, operands=(0, 1, 2)),
    "Attention": _Signature(_Form.ATTENTION),
    "QAttention": _Signature(_Form.ATTENTION),
}


def is_product(op: str | None) -> bool:
    return op in _SIGNATURES


def operands(op: str, inputs: Sequence[str]) -> list[str]:
    """Return those of a product's inputs that it multiplies, without biases, scales and zero points."""
    return [inputs[position] for position in _SIGNATURES[op].operands]


def multiply_adds(op: str, shapes: Sequence[Sequence[int]], result: Sequence[int]) -> int:
    """Count a product's multiply-adds, from the shapes of its `operands` and of its first result."""
    form = _SIGNATURES[op].form
    first, second = shapes[:2]
    if form is _Form.CONV:
        return math.prod(result) * math.prod(second[1:])
    if form is _Form.CONV_TRANSPOSE:
        return math.prod(first) * math.prod(second[1:])
    if form is _Form.GEMM:
        return math.prod(first) * result[-1]
    if form is _Form.MATMUL:
        return math.prod(result) * first[-1]
    if form is _Form.ATTENTION and len(second) > 2:
        # The standard op takes keys where onnxruntime's has a matrix of weights.
        # Each query meets each key, and then each value.
        return 2 * math.prod(first) * second[-2]
    # Each position of the sequence meets every weight.
    weights = sum(math.prod(shape) for shape in shapes[1:])
    return math.prod(first[:-1]) * weights


def summed_axis(node: ir.Node) -> int | None:
    """Return the axis of a product's first operand that meets its weight; None where it has no weight."""
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.domain:
        return None
    operand, weight = node.inputs[:2]
    if operand.is_initializer() or not weight.is_initializer():
        return None
    if node.op_type == "Conv":
        return 1
    if node.op_type == "MatMul" and len(weight.const_value.shape) != 2:
        return None
    return 0 if node.attributes.get_int("transA", 0) else -1


def weight_by_channel(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    """View a product's weight as [group, result channel, operand channel, kernel position]."""
    if node.op_type == "Conv":
        groups = node.attributes.get_int("group", 1)
        return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    matrix = weight if node.attributes.get_int("transB", 0) else weight.T
    return matrix[None, :, :, None]
