"""Puts a matrix into a graph in one form, once for all its uses there."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnx_ir as ir

from graphcheck.repair import surgery
from graphcheck.repair.lowering.in_place.grids import MIDDLE_OF_A_BYTE, Form, Rounded
from graphcheck.repair.surgery import Editor

_OPSET_FOR_AXES = 13  # from which DequantizeLinear takes a scale for each channel
_NIBBLE = 4


@dataclass(frozen=True)
class Arrangement:
    """How an op wants a matrix whose rows are the channels of its result."""

    is_transposed: bool = False
    kernel_shape: tuple[int, ...] = ()  # that a convolution unfolds each row to

    def arrange(self, rows: np.ndarray) -> np.ndarray:
        if self.kernel_shape:
            return np.ascontiguousarray(rows).reshape(len(rows), *self.kernel_shape)
        return np.ascontiguousarray(rows.T if self.is_transposed else rows)

    def shape_of(self, rows: int, columns: int) -> tuple[int, ...]:
        if self.kernel_shape:
            return rows, *self.kernel_shape
        return (columns, rows) if self.is_transposed else (rows, columns)

    def rows_of(self, array: np.ndarray) -> np.ndarray:
        return array.T if self.is_transposed else array.reshape(len(array), -1)

    @property
    def row_axis(self) -> int:
        return 1 if self.is_transposed else 0

    def along_rows(self, vector: np.ndarray) -> np.ndarray:
        """Return a number for each row in a shape that broadcasts against the matrix."""
        return vector if self.is_transposed else vector.reshape(-1, *[1] * max(len(self.kernel_shape), 1))


ROWS = Arrangement()
COLUMNS = Arrangement(is_transposed=True)


@dataclass
class Store:
    """The initializers of one matrix in one graph. Each is made when a use first asks for it."""

    edit: Editor
    name: str
    form: Form
    rounded: Rounded | None  # None in float
    exact: Callable[[], np.ndarray]
    float_type: np.dtype
    is_signed: bool  # its bytes are int8
    is_a_table: bool  # so it is kept in rows, and a product that shares it transposes those
    is_shared: bool  # by a table and a product
    factors: np.ndarray | None = None  # that the operand's channels are divided by
    companions: Sequence[np.ndarray] = ()
    _made: dict[Hashable, ir.Value] = field(default_factory=dict)

    def constant(self, role: str, make: Callable[[], np.ndarray], *variant: Hashable) -> ir.Value:
        """Return an initializer, which is made only once."""
        key = role, *variant
        if key not in self._made:
            self._made[key] = self.edit.constant(make(), f"{self.name}_{role}")
        return self._made[key]

    def _laid_out(self, role: str, make_rows: Callable[[], np.ndarray], layout: Arrangement) -> ir.Value:
        if self.is_a_table and layout.is_transposed:
            rows = self._laid_out(role, make_rows, ROWS)
            return self.edit.add("Transpose", [rows], rows.name, perm=[1, 0])
        return self.constant(role, lambda: layout.arrange(make_rows()), layout)

    @property
    def grid(self) -> Rounded:
        assert self.rounded
        return self.rounded

    def floats(self, layout: Arrangement) -> ir.Value:
        return self._laid_out("float", lambda: self.exact().astype(self.float_type, copy=False), layout)

    def float_companions(self) -> list[ir.Value]:
        return [
            self.constant("companion", array.copy, number) for number, array in enumerate(self.companions)
        ]

    # With a scale for each row.

    def _as_bytes(self, integers: np.ndarray) -> np.ndarray:
        return (integers ^ np.uint8(MIDDLE_OF_A_BYTE)).view(np.int8) if self.is_signed else integers

    def bytes(self, layout: Arrangement) -> ir.Value:
        return self._laid_out("integers", lambda: self._as_bytes(self.grid.rows), layout)

    def row_scales(self, shape: tuple[int, ...] = (-1,)) -> ir.Value:
        return self.constant("scales", lambda: self.grid.scales.astype(self.float_type).reshape(shape), shape)

    def row_zero_points(self) -> ir.Value:
        return self.constant("zero_points", lambda: self._as_bytes(self.grid.zero_points.ravel()))

    def zero_point(self) -> ir.Value:
        """Return the zero point that all rows have."""
        return self.constant("zero_point", lambda: np.asarray(self._as_bytes(self.grid.zero_points[0])[0]))

    def as_steps(self, integers: ir.Value) -> ir.Value:
        """Add the node that makes floats of some of its bytes, which still lack their rows' scales."""
        one = self.constant("unit", lambda: np.ones((), self.float_type))
        return self.edit.add("DequantizeLinear", [integers, one, self.zero_point()], self.name)

    @property
    def has_axes(self) -> bool:
        """Whether the graph's DequantizeLinear takes a scale for each row."""
        return surgery.opset_of(self.edit.model) >= _OPSET_FOR_AXES

    def dequantized(self, layout: Arrangement) -> ir.Value:
        """Add the nodes that make floats of its bytes."""
        if self.has_axes:
            operands = [self.bytes(layout), self.row_scales(), self.row_zero_points()]
            return self.edit.add("DequantizeLinear", operands, self.name, axis=layout.row_axis)
        scales = self.row_scales(layout.along_rows(self.grid.scales.ravel()).shape)
        return self.edit.add("Mul", [self.as_steps(self.bytes(layout)), scales], self.name)

    def product(self, operand: ir.Value, node: ir.Node, like: str) -> ir.Value:
        """Add its product with a float operand in place of a node, as onnxruntime can fuse it."""
        weight = self.dequantized(COLUMNS) if self.has_axes else self.as_steps(self.bytes(COLUMNS))
        if node.graph is not self.edit.graph:
            self._fold_into_the_branch(weight.producer())
        product = self.edit.add("MatMul", [operand, weight], like)
        return product if self.has_axes else self.edit.add("Mul", [product, self.row_scales()], like)

    def _fold_into_the_branch(self, grid: ir.Node) -> None:
        """Let a grid read each constant through a Reshape, which onnxruntime folds into the grid's branch.

        Its fusion of that grid looks in no outer graph, and would refuse the file.
        """
        for position, value in enumerate(grid.inputs):
            if value.is_initializer():
                shape = self.constant(
                    "shape", np.array(value.const_value.shape.numpy(), np.int64).copy, value
                )
                grid.replace_input_with(position, self.edit.add("Reshape", [value, shape], value.name))

    def rows_at(self, indices: ir.Value, like: str) -> ir.Value:
        """Add the nodes that look some rows up, and make floats of only those."""
        steps = self.as_steps(self.edit.add("Gather", [self.bytes(ROWS), indices], like))
        scales = self.edit.add("Gather", [self.row_scales((-1, 1)), indices], f"{like}_scales")
        return self.edit.add("Mul", [steps, scales], like)

    # With a scale for each block.

    def block_scales(self, layout: Arrangement = ROWS) -> ir.Value:
        return self._laid_out("scales", lambda: self.grid.scales, layout)

    def packed(self) -> ir.Value:
        """Return its integers by row and block, with several to a byte."""
        return self.constant("packed", lambda: _packed(self.grid.integers, self.form.bits))

    def packed_rows(self) -> ir.Value:
        """Return the same by row alone, as a table takes it."""
        if self.is_shared:
            shape = self.constant("shape", lambda: np.array([len(self.grid.scales), -1], np.int64))
            return self.edit.add("Reshape", [self.packed(), shape], self.name)
        return self.constant("packed_rows", lambda: _packed(self.grid.rows, self.form.bits))

    def packed_zero_points(self) -> ir.Value | None:
        if not self.form.has_zero_points:
            return None
        return self.constant("packed_zero_points", lambda: _packed(self.grid.zero_points, self.form.bits))

    def typed(self, layout: Arrangement) -> tuple[ir.Value, ir.Value | None]:
        """Return its integers and zero points in a type of their own: a signed one, if those are all zero."""
        is_nibble = self.form.bits == _NIBBLE
        if self.form.has_zero_points:
            unsigned = ml_dtypes.uint4 if is_nibble else np.uint8
            integers = self._laid_out("integers", lambda: self.grid.rows.astype(unsigned), layout)
            return integers, self._laid_out(
                "zero_points", lambda: self.grid.zero_points.astype(unsigned), layout
            )

        def signed() -> np.ndarray:
            steps = (self.grid.rows.astype(np.int16) - 2 ** (self.form.bits - 1)).astype(np.int8)
            return steps.astype(ml_dtypes.int4 if is_nibble else np.int8)

        return self._laid_out("integers", signed, layout), None


def _packed(integers: np.ndarray, bits: int) -> np.ndarray:
    """Return the last axis with several numbers to a byte, low bits first."""
    per_byte = 8 // bits
    filling = [(0, 0)] * (integers.ndim - 1) + [(0, -integers.shape[-1] % per_byte)]
    filled = np.pad(integers, filling)
    packed = filled[..., ::per_byte].copy()
    for place in range(1, per_byte):
        packed |= filled[..., place::per_byte] << np.uint8(place * bits)
    return packed
