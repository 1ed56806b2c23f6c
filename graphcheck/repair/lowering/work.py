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
from graphcheck.runtime.client import Worker
from graphcheck.tensors.trace import Op

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# The float op that each one stands for, and the position of its second operand.
_FORMS = {op: (op, 1) for op in PRODUCTS}
_FORMS |= {"ConvInteger": ("Conv", 1), "MatMulInteger": ("MatMul", 1), "MatMulIntegerToFloat": ("MatMul", 1)}
_FORMS |= {"QLinearConv": ("Conv", 3), "QLinearMatMul": ("MatMul", 3), "QGemm": ("Gemm", 3)}


class Product(NamedTuple):
    """One node that multiplies and adds."""

    node: str
    multiply_adds: int
    low: bool


def multiply_adds(op: str, left: Sequence[int], right: Sequence[int], result: Sequence[int]) -> int:
    if op in ("Conv", "ConvTranspose"):
        return math.prod(result if op == "Conv" else left) * math.prod(right[1:])
    return math.prod(left) * result[-1] if op == "Gemm" else math.prod(result) * left[-1]


def products_of(candidate: OnnxCandidate, case: Case, cpu: Worker) -> list[Product]:
    """List those of the main graph, with the sizes that they have on one sample."""
    graph = candidate.source.graph
    ports = {
        node.name: (node.input[0], node.input[_FORMS[node.op_type][1]], node.output[0])
        for node in graph.nodes
        if node.op_type in _FORMS
    }
    # A dequantized weight has the shape of its integers, which need no run.
    stored = {name: _stored(graph, name) for names in ports.values() for name in names}
    tapping = taps.Tapping(graph, candidate.feeds(case), cpu, candidate.target.scratch)
    wanted = [name for name in stored if stored[name] not in graph.weights and name in graph.producer]
    values: dict[str, Any] = {
        **tapping.feeds,
        **taps.flatten(tapped := tapping.run(wanted) if wanted else {}),
    }
    taps.discard(tapped)
    forms = {name: (value.shape, value.dtype) for name, value in values.items()}
    for name in stored.keys() - forms.keys():
        weight = graph.weights[stored[name]]
        forms[name] = tuple(weight.dims), onnx.helper.tensor_dtype_to_np_dtype(weight.data_type)
    return [
        Product(
            node.name,
            multiply_adds(_FORMS[node.op_type][0], *(forms[name][0] for name in ports[node.name])),
            all(_is_low(graph, name, forms[name][1]) for name in ports[node.name][:2]),
        )
        for node in graph.nodes
        if node.name in ports
    ]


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
