"""Reads and removes the grids of a graph that onnxruntime's QDQ quantizer made.

There, an activation is rounded by a QuantizeLinear and a DequantizeLinear, and a constant is stored as
integers before a DequantizeLinear. Either way, that last node stands for the grid here.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from graphcheck.repair import surgery
from graphcheck.repair.lowering.recipes import OUTPUTS, OperandRoundings
from graphcheck.repair.surgery import Editor


def grid_of(value: ir.Value | None) -> ir.Node | None:
    """Return the DequantizeLinear that made a value; None if it is on no grid."""
    node = None if value is None else value.producer()
    if node is not None and node.op_type == "DequantizeLinear":
        return node
    return None


def activation_before(grid: ir.Node) -> ir.Value | None:
    """Return the activation that a grid rounds; None for a constant's grid."""
    node = grid.inputs[0].producer()
    if node is not None and node.op_type == "QuantizeLinear":
        return node.inputs[0]
    return None


def dequantized(grid: ir.Node) -> np.ndarray:
    """Return the floats that a constant's grid gives."""
    integers, scale, zero_point = (value.const_value.numpy() for value in grid.inputs)
    shape = []  # of the scale, such that it broadcasts
    if scale.size > 1:
        shape = [1] * integers.ndim
        shape[grid.attributes.get_int("axis", 1) % integers.ndim] = -1
    zero_point = zero_point.reshape(shape if zero_point.size > 1 else [])
    steps = integers.astype(np.float32) - zero_point.astype(np.float32)
    return np.asarray(steps * scale.reshape(shape), np.float32)


def roundings_of(quantized: ir.Model) -> dict[str, OperandRoundings]:
    """Return how the operands are rounded, for each node that reads a grid."""
    operands_by_reader = {node.name: node.inputs for node in quantized.graph}
    operands_by_reader[OUTPUTS] = quantized.graph.outputs
    roundings = {}
    for reader, operands in operands_by_reader.items():
        operand_roundings = _operand_roundings(operands)
        if operand_roundings:
            roundings[reader] = operand_roundings
    return roundings


def _operand_roundings(operands: Iterable[ir.Value | None]) -> OperandRoundings:
    roundings: OperandRoundings = {}
    for position, operand in enumerate(operands):
        grid = grid_of(operand)
        if grid is None:
            continue
        if activation_before(grid) is None:
            roundings[position] = dequantized(grid)
        else:
            scale, zero_point = (value.const_value.numpy() for value in grid.inputs[1:])
            roundings[position] = functools.partial(_add_grid, scale=scale, zero_point=zero_point)
    return roundings


def _add_grid(edit: Editor, value: ir.Value, *, scale: np.ndarray, zero_point: np.ndarray) -> ir.Value:
    parameters = [edit.constant(scale, "scale"), edit.constant(zero_point, "zero")]
    integers = edit.add("QuantizeLinear", [value, *parameters], value.name)
    return edit.add("DequantizeLinear", [integers, *parameters], value.name)


def return_to_float(quantized: ir.Model, float_model: ir.Model, names: Collection[str]) -> None:
    """Let these nodes of a quantized graph read what they read in the float one."""
    names = set(names)
    edit = Editor(quantized)
    originals = {node.name: node for node in float_model.graph}

    @functools.cache
    def copy_of(constant: ir.Value) -> ir.Value:
        return edit.constant(constant.const_value.numpy(), constant.name)

    for node in quantized.graph:
        if node.name not in names:
            continue
        for position, operand in enumerate(node.inputs):
            grid = grid_of(operand)
            if grid is None:
                continue
            unrounded = activation_before(grid)
            if unrounded is None:
                unrounded = copy_of(originals[node.name].inputs[position])
            node.replace_input_with(position, unrounded)

    if OUTPUTS in names:
        _return_outputs_to_float(edit)
    surgery.prune(quantized)


def _return_outputs_to_float(edit: Editor) -> None:
    """Take the graph's outputs from before their grids. Nodes that read them still read the grids."""
    for output in list(edit.graph.outputs):
        grid = grid_of(output)
        activation = None if grid is None else activation_before(grid)
        if activation is not None:
            edit.replace(output, edit.add("Identity", [activation], output.name), readers=())
