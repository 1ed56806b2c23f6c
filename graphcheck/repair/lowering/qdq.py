"""Reads and removes the grids of a graph that onnxruntime's QDQ quantizer made."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from graphcheck.repair import surgery
from graphcheck.repair.lowering.recipes import OUTPUTS, Rounding
from graphcheck.repair.surgery import Editor


def grid_of(value: ir.Value | None) -> ir.Node | None:
    """Return the DequantizeLinear that made a value."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type == "DequantizeLinear" else None


def _unrounded(grid: ir.Node) -> ir.Value | None:
    """Return the activation that a pair rounds; None for a constant."""
    first = grid.inputs[0].producer()
    return first.inputs[0] if first is not None and first.op_type == "QuantizeLinear" else None


def dequantized(grid: ir.Node) -> np.ndarray:
    data, scale, zero = (value.const_value.numpy() for value in grid.inputs)
    axis = grid.attributes.get_int("axis", 1) % max(data.ndim, 1)
    shape = [-1 if each == axis else 1 for each in range(data.ndim)] if np.size(scale) > 1 else ()
    zero = np.reshape(zero, shape if np.size(zero) > 1 else ())
    return np.asarray((data.astype(np.float32) - zero.astype(np.float32)) * scale.reshape(shape), np.float32)


def roundings_of(low: ir.Model) -> dict[str, dict[int, Rounding]]:
    """Return how each node's operands are rounded."""

    def rounding(grid: ir.Node) -> Rounding:
        if _unrounded(grid) is None:
            return dequantized(grid)
        return functools.partial(_on_grid, *(value.const_value.numpy() for value in grid.inputs[1:]))

    readers = [*((node.name, node.inputs) for node in low.graph), (OUTPUTS, low.graph.outputs)]
    found = (
        (name, {p: rounding(grid) for p, v in enumerate(read) if (grid := grid_of(v))})
        for name, read in readers
    )
    return {name: each for name, each in found if each}


def _on_grid(scale: np.ndarray, zero: np.ndarray, edit: Editor, value: ir.Value) -> ir.Value:
    grid = [edit.constant(scale, "scale"), edit.constant(zero, "zero")]
    return edit.add(
        "DequantizeLinear", [edit.add("QuantizeLinear", [value, *grid], value.name), *grid], value.name
    )


def in_float(low: ir.Model, plain: ir.Model, names: Collection[str]) -> ir.Model:
    """Let these nodes of a quantized graph read what they read in the float one."""
    edit, originals, names = Editor(low), {node.name: node for node in plain.graph}, set(names)
    put_back = functools.cache(lambda value: edit.constant(value.const_value.numpy(), value.name))
    for node in [node for node in low.graph if node.name in names]:
        for position, grid in enumerate(map(grid_of, node.inputs)):
            if grid is not None:
                node.replace_input_with(
                    position, _unrounded(grid) or put_back(originals[node.name].inputs[position])
                )
    for value in list(low.graph.outputs) if OUTPUTS in names else ():
        if (grid := grid_of(value)) and (unrounded := _unrounded(grid)):
            edit.replace(value, edit.add("Identity", [unrounded], value.name), ())
    surgery.prune(low)
    return low
