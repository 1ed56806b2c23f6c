"""Converts a float graph to fp16 with onnxruntime's converter, and makes a CPU round it as a GPU does."""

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
from graphcheck.repair.lowering import observing
from graphcheck.repair.lowering.observing import ObservedRanges
from graphcheck.repair.lowering.recipes import Recipe, RecipeStep, Rounding, listed
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.report.wording import counted

_SAFE = FP16.largest / 2  # leaves room for inputs that the search never saw
_SCALED_TO = _SAFE / 8  # more room costs a product nothing, as long as its weights stay normal numbers


def _copied(edit: Editor, value: ir.Value) -> ir.Value:
    return edit.add("Identity", [edit.add("Identity", [value], value.name)], value.name)


def _rounded(edit: Editor, value: ir.Value) -> ir.Value:
    return edit.cast(_copied(edit, edit.cast(value, ir.DataType.FLOAT16)), ir.DataType.FLOAT)


class Half:
    """Every node in fp16, but for those whose values it cannot hold."""

    improvements: Sequence[str] = ()

    def __init__(self, model: ir.Model, given: Graph, seen: ObservedRanges) -> None:
        self._model, self._seen = model, seen
        ports = (*given.model.graph.input, *given.model.graph.output)
        self._wide_ports = [
            port.name for port in ports if port.type.tensor_type.elem_type == ir.DataType.FLOAT
        ]

    def code(self, floats: Sequence[str]) -> str:
        return (
            f"convert_float_to_float16(model, node_block_list={listed(floats)})\n"
            "# then remove each pair of casts between two of these nodes, where an overflow would survive"
        )

    def recipe(self, improvements: Collection[str]) -> Recipe | None:
        if improvements:
            return None
        model, peaks = self._model.clone(), self._seen.probed
        steps = [RecipeStep("converted the float graph anew", "the file's own constants are rounded already")]
        if scaled := _scale_down(model, peaks):
            what = (
                f"scaled the weights of {counted(len(scaled), 'product')} down, and the results up in float32"
            )
            steps.append(
                RecipeStep(what, f"the results come near fp16's largest number, {FP16.largest:g}", scaled)
            )
        touched = {
            node.name: [v for v in (*node.inputs, *node.outputs) if v is not None] for node in model.graph
        }
        wide = [name for name, values in touched.items() if any(peaks.get(v.name, 0) > _SAFE for v in values)]
        if wide:
            why = f"they read or write values over {_SAFE:.0f}, and fp16 ends at {FP16.largest:g}"
            own = [name for name in wide if name in self._seen.work]
            steps.append(
                RecipeStep(
                    f"left {counted(len(wide), 'node')} in float32", why, wide, self.code([*scaled, *own])
                )
            )
        roundings = {
            node.name: each
            for node in model.graph
            if node.name not in wide
            and node.op_type not in float16.DEFAULT_OP_BLOCK_LIST
            and (each := _roundings(node))
        }
        return Recipe(model, roundings, lambda floats: self._converted(model, {*wide, *floats}), steps)

    def _converted(self, plain: ir.Model, floats: set[str]) -> ir.Model:
        try:
            proto = float16.convert_float_to_float16(
                surgery.as_proto(plain.clone()), keep_io_types=self._wide_ports, node_block_list=[*floats]
            )
        except Exception as error:
            raise Unfit(f"onnxruntime's converter raised {first_line(error)}") from error
        model, originals = ir.from_proto(proto), {node.name: node for node in plain.graph}
        edit = Editor(model)

        def added(value: ir.Value | None, to: ir.DataType) -> ir.Value | None:
            """Return the operand of the cast that made a value, if the converter put that there."""
            node = value.producer() if value is not None else None
            if node is None or node.name in originals or node.attributes.get_int("to") != to:
                return None
            return node.inputs[0]

        put_back = functools.cache(lambda value: edit.constant(value.const_value.numpy(), value.name))
        for node in [node for node in model.graph if node.name in floats]:
            for position, own in enumerate(originals[node.name].inputs):
                if (
                    own is not None
                    and own.is_initializer()
                    and added(node.inputs[position], ir.DataType.FLOAT)
                ):
                    node.replace_input_with(position, put_back(own))  # it shares this with a node in fp16
        for value in [value for node in model.graph for value in node.outputs]:
            if source := added(added(value, ir.DataType.FLOAT), ir.DataType.FLOAT16):
                edit.replace(value, source)
        return model


def _roundings(node: ir.Node) -> dict[int, Rounding]:
    floats = {p: v for p, v in enumerate(node.inputs) if v is not None and v.dtype == ir.DataType.FLOAT}
    always = float16.ALWAYS_FLOAT_INPUTS.get(node.op_type, ())
    return {
        position: _in_half(v.const_value.numpy()) if v.is_initializer() else _rounded
        for position, v in floats.items()
        if position not in always and node.op_type not in ("Shape", "Size")
    }


def _in_half(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.clip(-FP16.largest, FP16.largest), np.float16).astype(np.float32)


def _scale_down(model: ir.Model, peaks: dict[str, float]) -> list[str]:
    """Keep in fp16 the products whose operands fit and whose results do not, by a power of two."""
    edit, scaled = Editor(model), []
    for node in [node for node in model.graph if observing.summed_axis(node) is not None]:
        result, operands = node.outputs[0], [value for value in node.inputs if value is not None]
        fits = all(peaks.get(value.name, 0) <= _SAFE for value in operands)
        if not (fits and peaks.get(result.name, 0) > _SAFE and all(v.is_initializer() for v in operands[1:])):
            continue
        factor = np.float32(2.0 ** math.ceil(math.log2(peaks[result.name] / _SCALED_TO)))
        for position, value in enumerate(operands[1:], 1):
            node.replace_input_with(
                position, edit.constant(value.const_value.numpy() / factor, f"{value.name}_scaled")
            )
        readers, constant = tuple(result.uses()), edit.constant(np.asarray(factor), f"{node.name}/factor")
        restored = edit.add("Mul", [result, constant], node.name)
        restored.type, restored.shape = result.type, result.shape
        edit.replace(result, restored, readers)
        scaled.append(node.name)
    surgery.prune(model)
    return scaled
