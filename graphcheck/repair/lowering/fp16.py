"""Converts a float graph to fp16 with onnxruntime's converter, so that nothing overflows.

A product whose result alone is too large stays in fp16, with smaller weights and a factor after it. Any other
node that touches a large value stays in float32.

The invariant: no tensor that a sample or a probe took past half of fp16's largest number passes through fp16.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
from onnxruntime.transformers import float16

from graphcheck.errors import first_line
from graphcheck.graph.file import Graph
from graphcheck.precision import FP16
from graphcheck.repair import surgery
from graphcheck.repair.lowering import products
from graphcheck.repair.lowering.calibration import Calibration
from graphcheck.repair.lowering.recipes import (
    Improvement,
    OperandRoundings,
    Recipe,
    RecipeStep,
    as_python_list,
)
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.report.wording import counted

_SAFE_PEAK = FP16.largest / 2  # leaves room for inputs that the search never saw
_SCALED_PEAK = _SAFE_PEAK / 8  # more room costs a product nothing, as long as its weights stay normal numbers


class Fp16Lowering:
    """Every node in fp16, but for those whose values it cannot hold."""

    improvements: Sequence[Improvement] = ()
    weight_bytes = 2

    def __init__(self, model: ir.Model, given: Graph, calibration: Calibration) -> None:
        self._model = model
        self._calibration = calibration
        self._float32_ports = []
        for port in (*given.model.graph.input, *given.model.graph.output):
            if port.type.tensor_type.elem_type == ir.DataType.FLOAT:
                self._float32_ports.append(port.name)

    def code_for_floats(self, in_float: Sequence[str]) -> str:
        return (
            f"convert_float_to_float16(model, node_block_list={as_python_list(in_float)})\n"
            "# It leaves a pair of casts between two of these nodes, where an overflow may survive."
        )

    def as_scripted(self, in_float: Sequence[str]) -> ir.Model:
        return self._by_the_converter(self._model, in_float)

    def recipe(self, improvements: Collection[Improvement]) -> Recipe | None:
        if improvements:
            return None
        model = self._model.clone()
        steps = [RecipeStep("converted the float graph anew", "the file's own constants are rounded already")]
        scaled = _scale_down_products(model, self._calibration)
        if scaled:
            steps.append(_step_of_scaling(scaled))
        overflowing = [node.name for node in model.graph if self._touches_large_values(node)]
        if overflowing:
            steps.append(self._step_of_overflows(overflowing, scaled))

        roundings = {}
        for node in model.graph:
            if node.name in overflowing or node.op_type in float16.DEFAULT_OP_BLOCK_LIST:
                continue
            operand_roundings = _roundings_of(node)
            if operand_roundings:
                roundings[node.name] = operand_roundings

        def build(in_float: Collection[str]) -> ir.Model:
            return self._converted(model, {*overflowing, *in_float})

        return Recipe(model, roundings, build, steps)

    def _touches_large_values(self, node: ir.Node) -> bool:
        values = [value for value in (*node.inputs, *node.outputs) if value is not None]
        return any(_may_overflow(value, self._calibration) for value in values)

    def _step_of_overflows(self, overflowing: list[str], scaled: list[str]) -> RecipeStep:
        what = f"left {counted(len(overflowing), 'node')} in float32"
        why = f"they read or write values over {_SAFE_PEAK:.0f}, and fp16 ends at {FP16.largest:g}"
        # The user's own graph has none of the nodes that scaling added, so there the products stay in float.
        original_names = {node.name for node in self._model.graph}
        in_code = [*scaled, *(name for name in overflowing if name in original_names)]
        code = self.code_for_floats(in_code)
        return RecipeStep(what, why, overflowing, code, nodes_in_code=in_code)

    def _by_the_converter(self, float_model: ir.Model, in_float: Collection[str]) -> ir.Model:
        try:
            proto = float16.convert_float_to_float16(
                surgery.as_proto(float_model.clone()),
                keep_io_types=self._float32_ports,
                node_block_list=list(in_float),
            )
        except Exception as error:
            raise Unfit(f"onnxruntime's converter raised {first_line(error)}") from error
        return ir.from_proto(proto)

    def _converted(self, float_model: ir.Model, in_float: set[str]) -> ir.Model:
        converted = _ConvertedGraph(self._by_the_converter(float_model, in_float), float_model)
        converted.restore_constants(in_float)
        converted.bypass_cast_pairs()
        return converted.model


def _may_overflow(value: ir.Value, calibration: Calibration) -> bool:
    return calibration.probed_peak(value.name) > _SAFE_PEAK


class _ConvertedGraph:
    """The converter's result, in which even the nodes in float32 read what has been through fp16."""

    def __init__(self, model: ir.Model, float_model: ir.Model) -> None:
        self.model = model
        self._edit = Editor(model)
        self._originals = {node.name: node for node in float_model.graph}

    def restore_constants(self, in_float: Collection[str]) -> None:
        """Give these nodes their float32 constants back, where they shared one with a node in fp16."""

        @functools.cache
        def copy_of(constant: ir.Value) -> ir.Value:
            return self._edit.constant(constant.const_value.numpy(), constant.name)

        for node in self.model.graph:
            if node.name not in in_float:
                continue
            for position, original in enumerate(self._originals[node.name].inputs):
                is_constant = original is not None and original.is_initializer()
                if is_constant and self._before_added_cast(node.inputs[position], to=ir.DataType.FLOAT):
                    node.replace_input_with(position, copy_of(original))

    def bypass_cast_pairs(self) -> None:
        """Skip each cast to fp16 and back that lies between two nodes in float32."""
        for node in list(self.model.graph):
            for value in node.outputs:
                narrowed = self._before_added_cast(value, to=ir.DataType.FLOAT)
                source = self._before_added_cast(narrowed, to=ir.DataType.FLOAT16)
                if source is not None:
                    self._edit.replace(value, source)

    def _before_added_cast(self, value: ir.Value | None, *, to: ir.DataType) -> ir.Value | None:
        """Return the operand of the cast that made a value, if the converter put that there."""
        node = None if value is None else value.producer()
        if node is None or node.name in self._originals or node.attributes.get_int("to") != to:
            return None
        return node.inputs[0]


# Products with large results.


def _scale_down_products(model: ir.Model, calibration: Calibration) -> list[str]:
    """Keep in fp16 the products whose operands fit and whose results do not, and return their names."""
    edit = Editor(model)
    scalable = [node for node in model.graph if _is_scalable(node, calibration)]
    for node in scalable:
        peak = calibration.probed_peak(node.outputs[0].name)
        power_of_two = 2.0 ** math.ceil(math.log2(peak / _SCALED_PEAK))  # which adds no rounding
        _scale_down(edit, node, np.float32(power_of_two))
    surgery.prune(model)
    return [node.name for node in scalable]


def _is_scalable(node: ir.Node, calibration: Calibration) -> bool:
    """Say whether a node is a product with constant weights, of which only the result may overflow."""
    if products.summed_axis(node) is None or not _may_overflow(node.outputs[0], calibration):
        return False
    operands = [value for value in node.inputs if value is not None]
    if any(_may_overflow(value, calibration) for value in operands):
        return False
    return all(value.is_initializer() for value in operands[1:])


def _scale_down(edit: Editor, product: ir.Node, factor: np.float32) -> None:
    """Divide a product's weight and bias by a factor, and multiply its result by it."""
    for position, constant in enumerate(product.inputs[1:], start=1):
        if constant is not None:
            smaller = edit.constant(constant.const_value.numpy() / factor, f"{constant.name}_scaled")
            product.replace_input_with(position, smaller)

    result = product.outputs[0]
    readers = tuple(result.uses())
    multiplier = edit.constant(np.asarray(factor), f"{product.name}/factor")
    restored = edit.add("Mul", [result, multiplier], product.name)
    restored.type = result.type
    restored.shape = result.shape
    edit.replace(result, restored, readers)


def _step_of_scaling(scaled: list[str]) -> RecipeStep:
    what = f"scaled the weights of {counted(len(scaled), 'layer')} down, and the results up in float32"
    return RecipeStep(what, f"the results come near fp16's largest number, {FP16.largest:g}", scaled)


# fp16's rounding, inside a float graph.


def _roundings_of(node: ir.Node) -> OperandRoundings:
    """Return how a node in fp16 would round each of its float operands."""
    if node.op_type in ("Shape", "Size"):  # which read no element
        return {}
    always_float = float16.ALWAYS_FLOAT_INPUTS.get(node.op_type, ())
    roundings: OperandRoundings = {}
    for position, operand in enumerate(node.inputs):
        if operand is None or operand.dtype != ir.DataType.FLOAT or position in always_float:
            continue
        if operand.is_initializer():
            roundings[position] = _rounded_constant(operand.const_value.numpy())
        else:
            roundings[position] = _add_rounding
    return roundings


def _rounded_constant(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.clip(-FP16.largest, FP16.largest), np.float16).astype(np.float32)


def _add_rounding(edit: Editor, value: ir.Value) -> ir.Value:
    """Add nodes that make a CPU round a value to fp16, as a GPU does.

    The CPU may drop casts that meet, or that have only one copy between them. So there are two copies.
    """
    narrowed = edit.cast(value, ir.DataType.FLOAT16)
    first_copy = edit.add("Identity", [narrowed], narrowed.name)
    second_copy = edit.add("Identity", [first_copy], narrowed.name)
    return edit.cast(second_copy, ir.DataType.FLOAT)
