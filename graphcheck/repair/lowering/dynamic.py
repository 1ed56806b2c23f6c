"""Quantizes weights, for products whose other operand gets its grid as it comes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import quantization

from graphcheck.graph.file import Graph
from graphcheck.precision import INT8
from graphcheck.repair import surgery
from graphcheck.repair.lowering.int8 import (
    OUTLIERS,
    TYPES,
    Weights,
    per_channel,
    quantizing,
    with_outliers_moved,
)
from graphcheck.repair.lowering.observing import ObservedRanges
from graphcheck.repair.lowering.recipes import WIDER, Recipe, Rounding, listed
from graphcheck.repair.surgery import Editor

_DYNAMIC_OPS = {
    "MatMulInteger": "MatMul",
    "MatMulIntegerToFloat": "MatMul",
    "DynamicQuantizeMatMul": "MatMul",
}
_DYNAMIC_OPS |= {"ConvInteger": "Conv", "DynamicQuantizeLSTM": "LSTM", "QAttention": "Attention"}


def is_dynamic(given: Graph) -> bool:
    ops = {node.op_type for node in given.every_node()}
    return "QuantizeLinear" not in ops and bool(ops & _DYNAMIC_OPS.keys())


class Dynamic:
    """Integer products, whose operands get their grids as they come."""

    improvements = (OUTLIERS,)

    def __init__(
        self, model: ir.Model, given: Graph, weights: Weights, seen: ObservedRanges, scratch: Path
    ) -> None:
        self._model, self._weights, self._seen, self._path = model, weights, seen, scratch / "dynamic.onnx"
        self._ops = {
            _DYNAMIC_OPS[node.op_type] for node in given.every_node() if node.op_type in _DYNAMIC_OPS
        }
        tables = (given.weights.get(node.input[0]) for node in given.nodes if node.op_type == "Gather")
        self._ops |= {"Gather" for table in tables if table is not None and table.data_type in TYPES}

    def code(self, floats: Sequence[str]) -> str:
        return f"quantize_dynamic(..., nodes_to_exclude={listed(self._spelled(floats))})"

    def _spelled(self, names: Collection[str]) -> list[str]:
        """The quantizer makes a MatMul of each Gemm, and renames it."""
        renamed = (f"{n.name}_MatMul" for n in self._model.graph if n.op_type == "Gemm" and n.name in names)
        return [*names, *renamed]

    def recipe(self, improvements: Collection[str]) -> Recipe | None:
        model, smoothed, steps = with_outliers_moved(self._model, self._seen, OUTLIERS in improvements)
        if WIDER in improvements or (improvements and not smoothed):
            return None
        roundings: dict[str, dict[int, Rounding]] = {}
        for node in (node for node in model.graph if node.op_type.replace("Gemm", "MatMul") in self._ops):
            stored = {
                p: v.const_value.numpy()
                for p, v in enumerate(node.inputs)
                if v is not None and v.is_initializer()
            }
            weights = {
                p: _rounded(node, array)
                for p, array in stored.items()
                if array.ndim > 1 and array.dtype.kind == "f"
            }
            if weights:
                roundings[node.name] = {**({} if 0 in stored else {0: _on_own_grid}), **weights}
        steps = [*per_channel("quantize_dynamic", model, self._weights, ""), *steps]
        return Recipe(model, roundings, functools.partial(self._quantized, model), steps)

    def _quantized(self, model: ir.Model, floats: Collection[str]) -> ir.Model:
        weights = self._weights
        with quantizing():
            quantization.quantize_dynamic(
                surgery.as_proto(model.clone()),
                self._path,
                sorted(self._ops),
                per_channel=True,
                reduce_range=weights.reduce_range,
                weight_type=weights.kind,
                nodes_to_exclude=self._spelled(floats),
                extra_options={"WeightSymmetric": True, "EnableSubgraph": True},
            )
        return ir.from_proto(onnx.load(self._path))


def _rounded(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    """About what the quantizer makes of it; only a matrix product gets a scale for each channel."""
    axis = 1 if node.attributes.get_int("transB", 0) else 0 if node.op_type in ("MatMul", "Gemm") else None
    step = np.maximum(2 * np.abs(weight).max(axis, keepdims=True) / INT8.levels, np.finfo(np.float32).tiny)
    return (np.rint(weight / step) * step).astype(np.float32)


def _on_own_grid(edit: Editor, value: ir.Value) -> ir.Value:
    grid = edit.add("DynamicQuantizeLinear", [value], value.name, results=3).producer()
    return edit.add("DequantizeLinear", grid.outputs, value.name)
