"""The products of dynamic int8, whose operand gets its grid as it comes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from graphcheck.repair.lowering.in_place.grids import Form
from graphcheck.repair.lowering.in_place.store import COLUMNS, Arrangement, Store
from graphcheck.repair.lowering.in_place.uses import StoredBytes, WeightUse, input_of, made_by, only_reader
from graphcheck.repair.lowering.originals import Copy
from graphcheck.repair.surgery import Editor


class _Positions(NamedTuple):
    """Where an op has these among its inputs. The operand is the first, and the weight the second."""

    operand_scale: int | None
    operand_zero_point: int | None
    scale: int | None  # None where the op gives integers, which later nodes scale
    zero_point: int
    bias: int | None = None


_UNSCALED = _Positions(operand_scale=None, operand_zero_point=2, scale=None, zero_point=3)
_POSITIONS = {
    "MatMulInteger": _UNSCALED,
    "ConvInteger": _UNSCALED,
    "MatMulIntegerToFloat": _Positions(operand_scale=2, operand_zero_point=4, scale=3, zero_point=5, bias=6),
    "DynamicQuantizeMatMul": _Positions(
        operand_scale=None, operand_zero_point=None, scale=2, zero_point=3, bias=4
    ),
    "QAttention": _Positions(operand_scale=3, operand_zero_point=6, scale=4, zero_point=7),
}
_BIAS, _MASK, _PAST = 2, 5, 8  # among the inputs of QAttention


def use_at(node: ir.Node) -> WeightUse | None:
    """Return the use whose work a node does, if it is an integer product as the quantizer writes one."""
    positions = _POSITIONS.get(node.op_type)
    if positions is None:
        return None
    grid = made_by(node.inputs[0], "DynamicQuantizeLinear")
    if grid is None and positions.operand_zero_point is not None:
        return None

    if positions.scale is None:
        scaling = _scaling_after(node, grid)
        if scaling is None:
            return None
        scale, results = scaling
    else:
        scale, results = node.inputs[positions.scale], list(node.outputs)

    kind: type[_IntegerProduct] = {"ConvInteger": _Convolution, "QAttention": _Attention}.get(
        node.op_type, _IntegerProduct
    )
    layout = COLUMNS
    if kind is _Convolution and node.inputs[1].const_value is not None:
        layout = Arrangement(kernel_shape=tuple(node.inputs[1].const_value.shape[1:]))
    stored = StoredBytes.of(node.inputs[1], scale, input_of(node, positions.zero_point), layout)
    return kind(node, stored, results, layout) if stored else None


def _scaling_after(node: ir.Node, grid: ir.Node) -> tuple[ir.Value, list[ir.Value]] | None:
    """Return the weight's scale and the float result, where a cast and two products make it of integers."""
    cast = only_reader(node.outputs[0], "Cast")
    scaling = cast and only_reader(cast.outputs[0], "Mul")
    if not scaling:
        return None
    for factor in scaling.inputs:
        both_scales = made_by(factor, "Mul")
        if both_scales is not None and grid.outputs[1] in both_scales.inputs:
            position = 1 - both_scales.inputs.index(grid.outputs[1])
            return both_scales.inputs[position], list(scaling.outputs)
    return None


class _IntegerProduct(WeightUse):
    rounds_operand = True

    def __init__(
        self, node: ir.Node, stored: StoredBytes, results: Sequence[ir.Value], layout: Arrangement
    ) -> None:
        super().__init__(node, stored.integers, results)
        self.layout = layout
        self.float_type = stored.float_type
        self.row_axis = stored.row_axis
        self._stored = stored
        self._positions = _POSITIONS[node.op_type]

    @property
    def operand(self) -> ir.Value:
        rounds_inside = self._positions.operand_zero_point is None
        return self.node.inputs[0] if rounds_inside else self.node.inputs[0].producer().inputs[0]

    @property
    def form(self) -> Form:
        return Form(self._stored.bits, rounds_operand=True)

    def read(self) -> Copy:
        return self._stored.read()

    def in_float(
        self, edit: Editor, operand: ir.Value, weight: ir.Value, companions: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        return [self._with_bias(edit, self._add_float_op(edit, [operand, weight]))]

    def _with_bias(self, edit: Editor, product: ir.Value) -> ir.Value:
        bias = None if self._positions.bias is None else input_of(self.node, self._positions.bias)
        return product if bias is None else edit.add("Add", [product, bias], self.name)

    def in_form(self, store: Store) -> Sequence[ir.Value]:
        if store.form.rounds_operand:
            return self._in_integers(store)
        return self._with_float_operand(store)

    def _with_float_operand(self, store: Store) -> Sequence[ir.Value]:
        return [self._with_bias(store.edit, store.product(self.operand, self.node, self.name))]

    def _in_integers(self, store: Store) -> Sequence[ir.Value]:
        """Add its own op again, with a scale for each row, and after the division of a smoothed operand."""
        edit, positions = store.edit, self._positions
        operand = self.operand
        if store.factors is not None:
            inverses = store.constant("inverse_factors", (1 / store.factors).reshape(self.channel_shape).copy)
            operand = edit.add("Mul", [operand, inverses], f"{self.name}_smoothing")

        inputs = dict(enumerate(self.node.inputs))
        inputs[0] = operand
        inputs[1] = store.bytes(self.layout)
        inputs[positions.zero_point] = self._zero_points(store)
        if positions.operand_zero_point is not None:
            if store.factors is None:
                grid = self.node.inputs[0].producer()
            else:
                grid = edit.add("DynamicQuantizeLinear", [operand], self.name, results=3).producer()
            inputs[0], operand_scale, inputs[positions.operand_zero_point] = grid.outputs
        if positions.operand_scale is not None:
            inputs[positions.operand_scale] = operand_scale
        if positions.scale is not None:
            inputs[positions.scale] = store.row_scales()

        product = self._add_own_op(edit, [inputs.get(position) for position in range(max(inputs) + 1)])
        if positions.scale is not None:
            return product.producer().outputs
        scales = store.row_scales(self.channel_shape)
        both_scales = edit.add("Mul", [operand_scale, scales], f"{self.node.name}_scales")
        floats = edit.cast(product, ir.DataType.from_numpy(self.float_type))
        return [edit.add("Mul", [floats, both_scales], f"{self.node.name}_output_scale")]

    def _zero_points(self, store: Store) -> ir.Value:
        return store.row_zero_points()


class _Convolution(_IntegerProduct):
    float_op = "Conv"
    channel_axis = 1

    def __init__(
        self, node: ir.Node, stored: StoredBytes, results: Sequence[ir.Value], layout: Arrangement
    ) -> None:
        super().__init__(node, stored, results, layout)
        self.groups = node.attributes.get_int("group", 1)

    def in_float(
        self, edit: Editor, operand: ir.Value, weight: ir.Value, companions: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        return [self._add_float_op(edit, [operand, weight], keeps_attributes=True)]

    def _with_float_operand(self, store: Store) -> Sequence[ir.Value]:
        return self.in_float(store.edit, self.operand, store.dequantized(self.layout), ())

    def _zero_points(self, store: Store) -> ir.Value:
        return store.zero_point()  # its kernel takes only one


class _Attention(_IntegerProduct):
    float_op = "Attention"
    is_fused = True

    def in_float(
        self, edit: Editor, operand: ir.Value, weight: ir.Value, companions: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        inputs = [operand, weight, *(input_of(self.node, position) for position in (_BIAS, _MASK, _PAST))]
        return self._add_float_op(edit, inputs, self.node.domain, keeps_attributes=True).producer().outputs

    def _with_float_operand(self, store: Store) -> Sequence[ir.Value]:
        return self.in_float(store.edit, self.operand, store.dequantized(self.layout), ())
