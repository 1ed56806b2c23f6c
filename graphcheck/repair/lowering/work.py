"""Counts a graph's multiply-adds, and those whose two operands are in low precision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from graphcheck.candidates.onnx import taps
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.graph.file import Graph
from graphcheck.reference.model import Case
from graphcheck.runtime import tensor_files
from graphcheck.runtime.client import Worker
from graphcheck.tensors.trace import Op

# The products that fixed grids serve; the others are recurrent layers and fused attention.
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# The float op that each one stands for, and the positions of its further operands.
_FORMS: dict[str, tuple[str, tuple[int, ...]]] = {op: (op, (1,)) for op in PRODUCTS}
_FORMS |= dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"), ("MatMul", (1,)))
_FORMS |= {"QLinearConv": ("Conv", (3,)), "QLinearMatMul": ("MatMul", (3,)), "QGemm": ("Gemm", (3,))}
_FORMS |= dict.fromkeys(("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM"), ("weights", (1, 2)))
_FORMS |= {"ConvInteger": ("Conv", (1,)), "Attention": ("Attention", (1,)), "QAttention": ("Attention", (1,))}
_ROUND_INSIDE = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM")  # their first operand


class Product(NamedTuple):
    """One node that multiplies and adds."""

    node: str
    multiply_adds: int
    low: bool


def is_product(op: str | None) -> bool:
    return op in _FORMS


def operands(op: str, inputs: Sequence[str]) -> list[str]:
    return [inputs[position] for position in (0, *_FORMS[op][1])]


def multiply_adds(op: str, shapes: Sequence[Sequence[int]], result: Sequence[int]) -> int:
    """Count them from the shapes of the `operands`, and of the first result."""
    form, (left, *right) = _FORMS[op][0], shapes
    if form in ("Conv", "ConvTranspose"):
        return math.prod(result if form == "Conv" else left) * math.prod(right[0][1:])
    if form == "Attention" and len(right[0]) > 2:  # the standard op takes keys, and no weight
        return 2 * math.prod(left) * right[0][-2]
    if form in ("weights", "Attention"):
        return math.prod(left[:-1]) * sum(map(math.prod, right))
    return math.prod(left) * result[-1] if form == "Gemm" else math.prod(result) * left[-1]


def products_of(candidate: OnnxCandidate, case: Case, cpu: Worker) -> list[Product]:
    """List those of the main graph, with the sizes that they have on one sample."""
    graph = candidate.source.graph
    nodes = [node for node in graph.nodes if is_product(node.op_type)]
    ports = {n.name: [*operands(n.op_type, n.input), next(filter(None, n.output))] for n in nodes}
    # A dequantized weight has the shape of its integers, which need no run.
    stored = {name: _stored(graph, name) for names in ports.values() for name in names}
    tapping = taps.Tapping(graph, candidate.feeds(case).arrays, cpu, candidate.loaded.scratch)
    wanted = [name for name in stored if stored[name] not in graph.weights and name in graph.producer]
    values: dict[str, Any] = {**tapping.feeds, **(tapping.run(wanted) if wanted else {})}
    tensor_files.discard({name: values[name] for name in wanted})
    forms = {name: (value.shape, value.dtype) for name, value in values.items()}
    for name in stored.keys() - forms.keys():
        weight = graph.weights[stored[name]]
        forms[name] = tuple(weight.dims), onnx.helper.tensor_dtype_to_np_dtype(weight.data_type)

    def product(node: onnx.NodeProto) -> Product:
        *read, result = ports[node.name]
        count = multiply_adds(node.op_type, [forms[name][0] for name in read], forms[result][0])
        low = all(_is_low(graph, name, forms[name][1]) for name in read[node.op_type in _ROUND_INSIDE :])
        return Product(node.name, count, low)

    return [*map(product, nodes)]


def low_share(products: Sequence[Product]) -> float:
    total = sum(product.multiply_adds for product in products)
    return sum(product.multiply_adds for product in products if product.low) / total if total else 0.0


def _stored(graph: Graph, name: str) -> str:
    node = graph.producer.get(name)
    return node.input[0] if node is not None and node.op_type == "DequantizeLinear" else name


def _is_low(graph: Graph, name: str, dtype: np.dtype) -> bool:
    while (node := graph.producer.get(name)) is not None and Op.REARRANGES in graph.kind(node):
        name = node.input[0]
    return dtype.itemsize < np.dtype(np.float32).itemsize or _stored(graph, name) != name
