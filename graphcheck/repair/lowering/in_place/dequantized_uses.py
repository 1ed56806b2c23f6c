"""The weights in int8 that are made floats before their use: tables, and products with a float operand."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphcheck.precision import INT8
from graphcheck.repair.lowering.in_place.grids import AS_GIVEN, Form
from graphcheck.repair.lowering.in_place.store import COLUMNS, ROWS, Store
from graphcheck.repair.lowering.in_place.uses import (
    StoredBytes,
    WeightUse,
    input_of,
    is_stored,
    made_by,
    only_reader,
)
from graphcheck.repair.lowering.originals import Copy
from graphcheck.repair.surgery import Editor

# Among the inputs of QEmbedLayerNormalization. The companions are the tables of positions and of segments,
# and the norm's gain and shift. Each weight's scale and zero point lie a fixed number of places after it.
_WORDS = 2
_COMPANIONS = (3, 4, 5, 6)
_MASK = 7
_TO_SCALE = 6
_TO_ZERO_POINT = 11
_MOVES = ("Transpose", "Reshape", "Squeeze", "Unsqueeze")


def use_at(node: ir.Node) -> WeightUse | None:
    """Return the use whose work a node does, if it is one of these."""
    if node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0:
        return _table_at(node)

    grid = made_by(input_of(node, 1), "DequantizeLinear")
    if node.op_type == "MatMul" and grid is not None and not grid.attributes.get_int("block_size", 0):
        has_scales_by_columns = grid.attributes.get_int("axis", 1) in (1, -1)
        stored = StoredBytes.of(grid.inputs[0], grid.inputs[1], input_of(grid, 2), COLUMNS)
        return _Product(node, stored, node.outputs) if stored and has_scales_by_columns else None

    if node.op_type == "QEmbedLayerNormalization":
        stored = StoredBytes.of(node.inputs[_WORDS], *_grid_of(node, _WORDS), ROWS)
        are_stored = all(is_stored(node.inputs[position]) for position in _companions_in(node))
        return _Embedding(node, stored, node.outputs) if stored and are_stored else None
    return None


def _table_at(lookup: ir.Node) -> WeightUse | None:
    """The quantizer rearranges the integers that were looked up, and only then makes floats of them."""
    moves: list[ir.Node] = []
    value = lookup.outputs[0]
    while move := only_reader(value, *_MOVES):
        moves.append(move)
        value = move.outputs[0]
    grid = only_reader(value, "DequantizeLinear")
    stored = grid and StoredBytes.of(lookup.inputs[0], grid.inputs[1], input_of(grid, 2), ROWS)
    if not (grid and stored and grid.inputs[1].const_value.size == 1):
        return None
    return _Table(lookup, stored, grid.outputs, moves)


def _grid_of(embedding: ir.Node, position: int) -> tuple[ir.Value, ir.Value]:
    return embedding.inputs[position + _TO_SCALE], embedding.inputs[position + _TO_ZERO_POINT]


def _companions_in(embedding: ir.Node) -> list[int]:
    return [position for position in _COMPANIONS if embedding.inputs[position] is not None]


class _Product(WeightUse):
    def __init__(self, node: ir.Node, stored: StoredBytes, results: Sequence[ir.Value]) -> None:
        super().__init__(node, stored.integers, list(results))
        self.float_type = stored.float_type
        self.row_axis = stored.row_axis
        self._stored = stored

    @property
    def form(self) -> Form:
        return Form(INT8.bits)

    def read(self) -> Copy:
        return self._stored.read()

    def in_form(self, store: Store) -> Sequence[ir.Value]:
        return [store.product(self.operand, self.node, self.name)]


class _Table(_Product):
    float_op = "Gather"
    layout = ROWS
    is_a_table = True

    def __init__(
        self, node: ir.Node, stored: StoredBytes, results: Sequence[ir.Value], moves: Sequence[ir.Node]
    ) -> None:
        super().__init__(node, stored, results)
        self._moves = moves

    def _moved(self, edit: Editor, rows: ir.Value) -> ir.Value:
        for move in self._moves:
            rows = edit.add(move.op_type, [rows, *move.inputs[1:]], self.name)
            rows.producer().attributes.update(move.attributes)
        return rows

    @property
    def operand(self) -> ir.Value:
        return self.node.inputs[1]

    def in_float(
        self, edit: Editor, operand: ir.Value, weight: ir.Value, companions: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        return [self._moved(edit, self._add_float_op(edit, [weight, operand]))]

    def in_form(self, store: Store) -> Sequence[ir.Value]:
        return [self._moved(store.edit, store.rows_at(self.operand, self.name))]


class _Embedding(_Product):
    """A BERT's three tables and their norm, in one operator that has one scale for each."""

    float_op = "EmbedLayerNormalization"
    layout = ROWS
    is_a_table = True
    is_fused = True

    @property
    def form(self) -> Form:
        return AS_GIVEN

    def companions(self) -> list[Copy]:
        copies = []
        for position in _companions_in(self.node):
            integers, scale, zero_point = (
                value.const_value.numpy()
                for value in (self.node.inputs[position], *_grid_of(self.node, position))
            )
            values = (integers.astype(np.float32) - zero_point) * scale
            copies.append(Copy(values, self._stored.bits, block=0))
        return copies

    def in_float(
        self, edit: Editor, operand: ir.Value, weight: ir.Value, companions: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        inputs = [operand, *self.node.inputs[1 : _MASK + 1]]
        inputs[_WORDS] = weight
        for position, companion in zip(_companions_in(self.node), companions, strict=True):
            inputs[position] = companion
        return self._add_float_op(edit, inputs, self.node.domain, keeps_attributes=True).producer().outputs

    def in_form(self, store: Store) -> Sequence[ir.Value]:
        """The float operator gets a table of only the words that were looked up, and their places in it."""
        edit = store.edit
        ids = self.operand

        def constant(numbers: object, role: str) -> ir.Value:
            return edit.constant(np.array(numbers, np.int64), f"{self.name}_{role}")

        table_shape = constant([-1, store.grid.columns], "table_shape")
        words = edit.add("Reshape", [store.rows_at(ids, self.name), table_shape], self.name)
        bounds = [constant(0, "start"), edit.add("Size", [ids], self.name), constant(1, "step")]
        numbers = edit.cast(edit.add("Range", bounds, self.name), ir.DataType.INT32)
        numbers = edit.add("Reshape", [numbers, edit.add("Shape", [ids], self.name)], self.name)
        return self.in_float(edit, numbers, words, store.float_companions())
