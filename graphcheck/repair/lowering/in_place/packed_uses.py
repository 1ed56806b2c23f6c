"""The weights in a few bits, with a scale for each block of a row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from graphcheck.precision import INT4, INT8
from graphcheck.repair.lowering.in_place.grids import Form
from graphcheck.repair.lowering.in_place.store import COLUMNS, ROWS, Store
from graphcheck.repair.lowering.in_place.uses import WeightUse, input_of, is_stored, made_by
from graphcheck.repair.lowering.originals import Copy
from graphcheck.repair.surgery import Editor
from graphcheck.tensors.trace import Stored

_BIAS = 5  # among the inputs of MatMulNBits
_IN_INT8 = 4  # its accuracy_level at which it rounds each block of the operand to int8
_USUAL_BLOCK = 128  # for a weight that was given without blocks


def use_at(node: ir.Node, stored: Mapping[str, Stored]) -> WeightUse | None:
    """Return the use whose work a node does, if it is one of these. `stored` is by initializers' names."""
    kind: type[_InBlocks]
    grid = made_by(input_of(node, 1), "DequantizeLinear")
    if node.op_type == "MatMulNBits":
        kind, weight, scales, zero_points = _Product, node.inputs[1], node.inputs[2], input_of(node, 3)
    elif node.op_type == "GatherBlockQuantized":
        kind, weight, scales, zero_points = _Table, node.inputs[0], node.inputs[2], input_of(node, 3)
    elif node.op_type == "MatMul" and grid is not None and _has_blocks_along_the_sum(grid):
        kind, weight, scales, zero_points = _Dequantized, grid.inputs[0], grid.inputs[1], input_of(grid, 2)
    else:
        return None

    weight, scales = (_unshaped(value) for value in (weight, scales))
    matrix = stored.get(weight.name) if is_stored(weight) and is_stored(scales) else None
    if matrix is None or matrix.epsilon or matrix.bits not in (2, INT4.bits, INT8.bits):
        return None
    form = Form(matrix.bits, matrix.block or _USUAL_BLOCK, has_zero_points=zero_points is not None)
    return kind(node, weight, matrix, form, scales)


def _has_blocks_along_the_sum(grid: ir.Node) -> bool:
    return bool(grid.attributes.get_int("block_size", 0)) and grid.attributes.get_int("axis", 1) in (0, -2)


def _unshaped(value: ir.Value) -> ir.Value:
    """A table that shares a product's packed weight reads it through a Reshape."""
    reshape = made_by(value, "Reshape")
    return value if reshape is None else reshape.inputs[0]


class _InBlocks(WeightUse):
    def __init__(self, node: ir.Node, weight: ir.Value, stored: Stored, form: Form, scales: ir.Value) -> None:
        super().__init__(node, weight, list(node.outputs))
        self.float_type = scales.const_value.dtype.numpy()
        self._stored = stored
        self._form = form

    @property
    def form(self) -> Form:
        return self._form

    def read(self) -> Copy:
        return Copy(self._stored.read(slice(None)), self._stored.bits, self._stored.block)


class _Product(_InBlocks):
    def in_float(
        self, edit: Editor, operand: ir.Value, weight: ir.Value, companions: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        product = self._add_float_op(edit, [operand, weight])
        bias = input_of(self.node, _BIAS)
        return [product if bias is None else edit.add("Add", [product, bias], self.name)]

    def in_form(self, store: Store) -> Sequence[ir.Value]:
        form = store.form
        changed = {"bits": form.bits, "block_size": form.block}
        if form.bits == INT8.bits != self.form.bits:
            changed["accuracy_level"] = _IN_INT8  # at any other, the CPU unpacks all eight bits on each run
        weight = [store.packed(), store.block_scales(), store.packed_zero_points()]
        return [
            self._add_own_op(store.edit, [self.operand, *weight, None, input_of(self.node, _BIAS)], **changed)
        ]


class _Dequantized(_InBlocks):
    row_axis = 1

    def in_form(self, store: Store) -> Sequence[ir.Value]:
        integers, zero_points = store.typed(COLUMNS)
        operands = [integers, store.block_scales(COLUMNS), zero_points]
        weight = store.edit.add("DequantizeLinear", operands, store.name, axis=0, block_size=store.form.block)
        return [self._add_own_op(store.edit, [self.operand, weight])]


class _Table(_InBlocks):
    float_op = "Gather"
    layout = ROWS
    is_a_table = True

    @property
    def operand(self) -> ir.Value:
        return self.node.inputs[1]

    def in_float(
        self, edit: Editor, operand: ir.Value, weight: ir.Value, companions: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        return [self._add_float_op(edit, [weight, operand])]

    def in_form(self, store: Store) -> Sequence[ir.Value]:
        form = store.form
        changed = {"block_size": form.block}
        if form.bits == INT4.bits and self.weight.const_value.dtype != ir.DataType.UINT8:
            integers, zero_points = store.typed(ROWS)
        else:
            changed["bits"] = form.bits
            integers, zero_points = store.packed_rows(), store.packed_zero_points()
        inputs = [integers, self.operand, store.block_scales(), zero_points]
        return [self._add_own_op(store.edit, inputs, **changed)]
