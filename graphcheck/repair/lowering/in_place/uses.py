"""What the search knows of a place where a graph uses a rounded weight."""

from __future__ import annotations

import abc
import re
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from graphcheck.repair.lowering.in_place.grids import Form
from graphcheck.repair.lowering.in_place.store import COLUMNS, Arrangement, Store
from graphcheck.repair.lowering.originals import Copy
from graphcheck.repair.surgery import Editor

_QUANTIZERS_SUFFIX = re.compile(r"_(quant|Q\d|matmul_Q\d)$")  # that onnxruntime's tools add to a node's name


class WeightUse(abc.ABC):
    """Some nodes that multiply by a rounded weight, or look rows up in it. By default, in a plain product.

    Attributes:
        node: The one that does that work.
        weight: The initializer with its integers.
        results: What the nodes make, in float.
    """

    float_op = "MatMul"  # that does the same in float
    layout: Arrangement = COLUMNS  # in which that op takes the weight
    float_type = np.dtype(np.float32)
    is_a_table = False
    rounds_operand = False
    is_fused = False  # in any other form than the first, it becomes another operator
    channel_axis = -1  # of its operand
    groups = 1
    row_axis = 0  # of the initializer

    def __init__(self, node: ir.Node, weight: ir.Value, results: Sequence[ir.Value]) -> None:
        self.node = node
        self.weight = weight
        self.results = results

    @property
    def name(self) -> str:
        """What its node was called in float."""
        return _QUANTIZERS_SUFFIX.sub("", self.node.name or self.node.op_type)

    @property
    def operand(self) -> ir.Value:
        """The float that it multiplies, or the indices that it looks up. Another use may yet replace that."""
        return self.node.inputs[0]

    @property
    def channel_shape(self) -> tuple[int, ...]:
        """The shape in which a number for each channel broadcasts against its operand, or its result."""
        return (-1, *[1] * len(self.layout.kernel_shape[1:]))

    @property
    @abc.abstractmethod
    def form(self) -> Form:
        """The nearest to the one that it was given in."""

    @abc.abstractmethod
    def read(self) -> Copy:
        """Return the weight as it was given."""

    def companions(self) -> list[Copy]:
        """Return the small weights that its node keeps rounded too, whose form follows this one's."""
        return []

    def in_float(
        self, edit: Editor, operand: ir.Value, weight: ir.Value, companions: Sequence[ir.Value]
    ) -> Sequence[ir.Value]:
        """Add the nodes that do its work in float, and return their results."""
        return [self._add_float_op(edit, [operand, weight])]

    @abc.abstractmethod
    def in_form(self, store: Store) -> Sequence[ir.Value]:
        """Add the nodes that do its work with a rounded weight, and return their results."""

    def _add_float_op(
        self,
        edit: Editor,
        inputs: Sequence[ir.Value | None],
        domain: str = "",
        *,
        keeps_attributes: bool = False,
    ) -> ir.Value:
        """Add its `float_op` under its name in float, and return the first result."""
        result = edit.add(self.float_op, inputs, self.name, len(self.results), domain)
        node = result.producer()
        if self.name != self.node.name:
            node.name = edit.fresh_name(self.name)
        node.metadata_props.update(self.node.metadata_props)
        if keeps_attributes:
            node.attributes.update(self.node.attributes)
        return result

    def _add_own_op(self, edit: Editor, inputs: Sequence[ir.Value | None], **changed: int) -> ir.Value:
        """Add a node like its own, which takes its name, and return the first result."""
        old = self.node
        result = edit.add(old.op_type, inputs, self.name, len(old.outputs), old.domain, **changed)
        node = result.producer()
        node.name = old.name
        node.metadata_props.update(old.metadata_props)
        node.attributes.update({name: old.attributes[name] for name in old.attributes if name not in changed})
        return result

    def replace_by(self, results: Sequence[ir.Value]) -> None:
        """Let all that read its results read these, which take their names."""
        for old, new in zip(self.results, results, strict=True):
            new.name = old.name
            new.type = old.type
            new.shape = old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)


def input_of(node: ir.Node, position: int) -> ir.Value | None:
    """Return an input that a node may leave out."""
    return node.inputs[position] if position < len(node.inputs) else None


def is_stored(value: ir.Value | None) -> bool:
    return value is not None and value.is_initializer()


def made_by(value: ir.Value | None, op: str) -> ir.Node | None:
    """Return the node that made a value, if it is of this type."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op else None


def only_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    """Return the one node that reads a value, if it is of one of these types."""
    readers = value.consumers()
    if len(readers) == 1 and readers[0].op_type in ops and not value.is_graph_output():
        return readers[0]
    return None


class StoredBytes:
    """A weight in int8 or uint8, with one scale, or with one for each row."""

    def __init__(
        self, integers: ir.Value, scale: ir.Value, zero_point: ir.Value | None, layout: Arrangement
    ) -> None:
        self.integers = integers
        self._scale = scale
        self._zero_point = zero_point
        self._layout = layout
        self.row_axis = layout.row_axis

    @classmethod
    def of(
        cls,
        integers: ir.Value | None,
        scale: ir.Value | None,
        zero_point: ir.Value | None,
        layout: Arrangement,
    ) -> StoredBytes | None:
        """Return the weight that these inputs of a node make, if they are such a one."""
        transpose = made_by(integers, "Transpose")  # as where a product shares a table
        if (
            transpose is not None
            and layout.is_transposed
            and transpose.attributes.get_ints("perm", (1, 0))[0]
        ):
            return cls.of(transpose.inputs[0], scale, zero_point, Arrangement())
        if not (is_stored(integers) and is_stored(scale) and (zero_point is None or is_stored(zero_point))):
            return None
        assert integers is not None and scale is not None
        tensor = integers.const_value
        if tensor.dtype not in (ir.DataType.INT8, ir.DataType.UINT8) or not tensor.size:
            return None
        if len(tensor.shape) != 1 + max(len(layout.kernel_shape), 1):
            return None
        has_a_scale_for_rows = scale.const_value.size in (1, tensor.shape[layout.row_axis])
        return cls(integers, scale, zero_point, layout) if has_a_scale_for_rows else None

    @property
    def float_type(self) -> np.dtype:
        return self._scale.const_value.dtype.numpy()

    @property
    def bits(self) -> int:
        """Seven where its maker spared the eighth, for CPUs whose products would saturate."""
        integers = self.integers.const_value.numpy()
        spares_a_bit = integers.dtype == np.int8 and integers.min() >= -64 and integers.max() <= 64
        return 7 if spares_a_bit else 8

    def read(self) -> Copy:
        values = self._layout.rows_of(self.integers.const_value.numpy()).astype(np.float32, order="C")
        if self._zero_point is not None:
            values -= self._zero_point.const_value.numpy().reshape(-1, 1)
        scales = self._scale.const_value.numpy().astype(np.float32).reshape(-1, 1)
        values *= scales
        return Copy(values, self.bits, block=values.shape[1] if scales.size > 1 else 0)
