"""Makes a float graph of an fp16 or a static int8 file, so that lowering it anew keeps its operators."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from graphcheck.graph.file import Graph
from graphcheck.precision import INT8
from graphcheck.repair import surgery
from graphcheck.repair.lowering.int8 import qdq
from graphcheck.repair.lowering.originals import Copy, Originals
from graphcheck.repair.surgery import Editor, Unfit

_FP16_DIGITS = 11  # so its rounding is finer than that of a grid with so many bits


def unrounded(given: Graph, originals: Originals, least_opset: int) -> ir.Model:
    """Return a graph without its grids and in float32, with each matrix that the reference has put back."""
    model = surgery.load_with_weights(given)
    if any(node.op_type.startswith(("QLinear", "QGemm", "QAttention")) for node in model.graph):
        raise Unfit("its integer operators cannot be turned back into float ones")
    passes.RemoveInitializersFromInputsPass()(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _widen(model, originals)

    edit = Editor(model)
    for node in list(model.graph):
        if node.op_type == "DequantizeLinear":
            edit.replace(node.outputs[0], _before_grid(edit, node, originals))
        elif (
            node.op_type == "Cast"
            and node.inputs[0].dtype == node.attributes.get_int("to") == ir.DataType.FLOAT
        ):
            edit.replace(node.outputs[0], node.inputs[0])
    surgery.prune(model)
    passes.IdentityEliminationPass()(model)
    return surgery.with_inferred_types(surgery.at_opset(model, max(surgery.opset_of(model), least_opset)))


def _widen(model: ir.Model, originals: Originals) -> None:
    """Turn all that is in fp16 into float32."""
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values()]
        for node in graph:
            values += node.outputs
            for attribute in list(node.attributes.values()):
                is_a_type = attribute.name in ("to", "dtype")
                if is_a_type and attribute.value == ir.DataType.FLOAT16:
                    node.attributes.add(ir.AttrInt64(attribute.name, ir.DataType.FLOAT))
                elif (
                    attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == ir.DataType.FLOAT16
                ):
                    widened = ir.tensor(attribute.value.numpy().astype(np.float32))
                    node.attributes.add(ir.AttrTensor(attribute.name, widened))

        for value in values:
            if value.dtype != ir.DataType.FLOAT16:
                continue
            value.dtype = ir.DataType.FLOAT
            if value.const_value is not None:
                array = _original_of(value.const_value.numpy().astype(np.float32), _FP16_DIGITS, originals)
                value.const_value = ir.tensor(array, name=value.name)


def _before_grid(edit: Editor, grid: ir.Node, originals: Originals) -> ir.Value:
    """Return the activation that a grid rounds, or the constant that it stands for."""
    activation = qdq.activation_before(grid)
    if activation is not None:
        return activation
    if len(grid.inputs) < 3 or not all(value.is_initializer() for value in grid.inputs):
        raise Unfit(f"{grid.name} reads no constant, and no rounded activation")
    return edit.constant(_original_of(qdq.dequantized(grid), INT8.bits, originals), grid.inputs[0].name)


def _original_of(array: np.ndarray, bits: int, originals: Originals) -> np.ndarray:
    """Return the reference's numbers for a rounded matrix or kernel, if it has them; and else the array."""
    if array.ndim < 2 or not (array.size and np.isfinite(array).all()):
        return array
    original = originals.find(Copy(array.reshape(len(array), -1), bits, block=0))
    if original:
        return np.ascontiguousarray(original.read()).reshape(array.shape)
    original = originals.find(Copy(array.T, bits, block=0)) if array.ndim == 2 else None
    return np.ascontiguousarray(original.read().T) if original else array
