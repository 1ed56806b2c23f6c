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
from graphcheck.repair.lowering.calibration import Calibration
from graphcheck.repair.lowering.int8 import outliers
from graphcheck.repair.lowering.int8.quantizer import quantizing
from graphcheck.repair.lowering.int8.weights import (
    QUANT_TYPES,
    WeightFormat,
    per_channel_call,
    per_channel_step,
)
from graphcheck.repair.lowering.recipes import Improvement, OperandRoundings, Recipe, as_python_list
from graphcheck.repair.surgery import Editor

# The ops of a dynamic file, each with the float op that it was made from.
_FLOAT_OP_OF = {
    "MatMulInteger": "MatMul",
    "MatMulIntegerToFloat": "MatMul",
    "DynamicQuantizeMatMul": "MatMul",
    "ConvInteger": "Conv",
    "DynamicQuantizeLSTM": "LSTM",
    "QAttention": "Attention",
}


def is_dynamic(given: Graph) -> bool:
    """Say whether a file has integer products, and no fixed grid for an activation."""
    ops = {node.op_type for node in given.every_node()}
    return "QuantizeLinear" not in ops and not ops.isdisjoint(_FLOAT_OP_OF)


class DynamicLowering:
    """Integer products, whose operands get their grids as they come."""

    improvements = (Improvement.MOVED_OUTLIERS,)
    weight_bytes = 1

    def __init__(
        self, model: ir.Model, given: Graph, weights: WeightFormat, calibration: Calibration, scratch: Path
    ) -> None:
        self._model = model
        self._weights = weights
        self._calibration = calibration
        self._ops = _float_ops_quantized_in(given)
        self._scratch = scratch

    def code_for_floats(self, in_float: Sequence[str]) -> str:
        return f"quantize_dynamic(..., nodes_to_exclude={as_python_list(self._names_to_exclude(in_float))})"

    def as_scripted(self, in_float: Sequence[str]) -> ir.Model:
        return self._quantize(self._model, in_float)

    def recipe(self, improvements: Collection[Improvement]) -> Recipe | None:
        if Improvement.WIDER_RANGES in improvements:  # it has no fixed range
            return None
        move_outliers = Improvement.MOVED_OUTLIERS in improvements
        source = outliers.copy_of(self._model, self._calibration, move_outliers=move_outliers)
        if improvements and not source.smoothings:
            return None

        roundings = {}
        for node in source.model.graph:
            op = "MatMul" if node.op_type == "Gemm" else node.op_type  # as the quantizer rewrites it
            operand_roundings = _roundings_of(node) if op in self._ops else {}
            if operand_roundings:
                roundings[node.name] = operand_roundings

        steps = [
            per_channel_step(source.model, per_channel_call("quantize_dynamic")),
            *self._weights.steps("quantize_dynamic", takes_activation_type=False),
            *source.steps,
        ]
        return Recipe(source.model, roundings, functools.partial(self._quantize, source.model), steps)

    def _names_to_exclude(self, in_float: Collection[str]) -> list[str]:
        """Return the quantizer's names for some nodes. It makes a MatMul of each Gemm, and renames that."""
        names = list(in_float)
        for node in self._model.graph:
            if node.op_type == "Gemm" and node.name in in_float:
                names.append(f"{node.name}_MatMul")
        return names

    def _quantize(self, model: ir.Model, in_float: Collection[str]) -> ir.Model:
        return quantized(model, self._ops, self._weights, self._names_to_exclude(in_float), self._scratch)


def quantized(
    model: ir.Model, ops: Collection[str], weights: WeightFormat, excluded: Collection[str], scratch: Path
) -> ir.Model:
    """Return what `quantize_dynamic` makes of these ops of a float graph, with a scale for each channel."""
    path = scratch / "dynamic.onnx"  # the quantizer gives its result only as a file
    # Shape inference does not see through onnxruntime's own ops, so the type of their results is given.
    extra_options = {
        "WeightSymmetric": True,
        "EnableSubgraph": True,
        "DefaultTensorType": onnx.TensorProto.FLOAT,
    }
    with quantizing():
        quantization.quantize_dynamic(
            surgery.as_proto(model.clone()),
            path,
            op_types_to_quantize=sorted(ops),
            per_channel=True,
            reduce_range=weights.has_seven_bits,
            weight_type=weights.quant_type,
            nodes_to_exclude=list(excluded),
            extra_options=extra_options,
        )
    return ir.from_proto(onnx.load(path))


def _float_ops_quantized_in(given: Graph) -> set[str]:
    """Return the float ops that a file's maker had quantized."""
    ops = {_FLOAT_OP_OF[node.op_type] for node in given.every_node() if node.op_type in _FLOAT_OP_OF}
    for node in given.nodes:
        if node.op_type == "Gather":
            table = given.weights.get(node.input[0])
            if table is not None and table.data_type in QUANT_TYPES:
                ops.add("Gather")
        elif node.op_type == "QEmbedLayerNormalization":  # an export has its tables apart
            ops.update(("EmbedLayerNormalization", "Gather"))
    return ops


def _roundings_of(node: ir.Node) -> OperandRoundings:
    """Return how the quantizer would round a node's operands. It rounds none of a node without a weight."""
    rounded_weights = {}
    for position, operand in enumerate(node.inputs):
        if operand is not None and operand.is_initializer():
            constant = operand.const_value.numpy()
            if constant.ndim > 1 and constant.dtype.kind == "f":
                rounded_weights[position] = _rounded_weight(node, constant)

    roundings: OperandRoundings = {}
    if rounded_weights and not node.inputs[0].is_initializer():
        roundings[0] = _add_own_grid
    return roundings | rounded_weights


def _rounded_weight(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    """Return about what the quantizer makes of a weight."""
    if node.op_type in ("MatMul", "Gemm"):  # only a matrix product gets a scale for each channel
        summed_axis = 1 if node.attributes.get_int("transB", 0) else 0
        peaks = np.abs(weight).max(summed_axis, keepdims=True)
    else:
        peaks = np.abs(weight).max(keepdims=True)
    step = np.maximum(2 * peaks / INT8.levels, np.finfo(np.float32).tiny)
    return (np.rint(weight / step) * step).astype(np.float32)


def _add_own_grid(edit: Editor, value: ir.Value) -> ir.Value:
    """Add nodes that round a value to a grid over its own range."""
    quantize = edit.add("DynamicQuantizeLinear", [value], value.name, results=3).producer()
    return edit.add("DequantizeLinear", quantize.outputs, value.name)
