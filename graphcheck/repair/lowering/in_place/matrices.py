"""One rounded weight with its original: the forms that it may take, and what each of them costs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from graphcheck.precision import INT4, INT8
from graphcheck.repair.lowering.calibration import ChannelStatistics
from graphcheck.repair.lowering.in_place import blocks, grids
from graphcheck.repair.lowering.in_place.blocks import Operands
from graphcheck.repair.lowering.in_place.grids import AS_GIVEN, FLOAT, Form, Rounded
from graphcheck.repair.lowering.in_place.store import Store
from graphcheck.repair.lowering.in_place.uses import WeightUse
from graphcheck.repair.lowering.int8 import outliers
from graphcheck.repair.lowering.int8.weights import WeightFormat
from graphcheck.repair.lowering.originals import Original
from graphcheck.repair.surgery import Editor

# The scales of smaller blocks than these take more bytes, for the error that they save, than eight bits do.
_BLOCKS = (128, 64, 32)
_ESTIMATED_ROWS = 64  # tell how one form's error compares with another's


@dataclass(eq=False)
class Matrix:
    """It is known by its rows: one for each channel of a product's result, or for each entry of a table."""

    uses: list[WeightUse]  # in the given files
    parts: set[int]  # the files that each keep a copy
    shape: tuple[int, int]
    original: Original
    companions: Sequence[np.ndarray]  # the originals of its uses' companions
    format: WeightFormat
    # What the samples showed.
    work: int = 0  # its multiply-adds
    channels: ChannelStatistics | None = None  # of the operand that an integer product rounds
    operands: Operands | None = None  # of a product with blocks
    factors: np.ndarray | None = None  # that move its operand's outliers into it, while that is rounded
    _rounded: dict[tuple[Form, bool], Rounded] = field(default_factory=dict)

    @property
    def is_a_table(self) -> bool:
        return any(use.is_a_table for use in self.uses)

    @property
    def first_form(self) -> Form:
        """The one that takes no more bytes than the given one did, but for the scales of its rows."""
        form = max((use.form for use in self.uses), key=lambda form: form.rounds_operand)
        if form.rounds_operand and self.format.has_seven_bits:
            return form._replace(bits=INT8.bits - 1)
        return form

    @property
    def ladder(self) -> list[Form]:
        """Its forms, each more precise than the one before."""
        first = self.first_form
        if not first.block:
            return list(dict.fromkeys([first, Form(INT8.bits), FLOAT]))

        forms = [first]
        if first.bits < INT8.bits:
            forms.append(Form(max(first.bits, INT4.bits), first.block, has_zero_points=True))
            sizes = [block for block in _BLOCKS if self.shape[1] % block == 0]
            forms += [Form(INT4.bits, block, has_zero_points=True) for block in sizes if block < first.block]
            forms.append(Form(INT8.bits, max(sizes, default=first.block)))
        return list(dict.fromkeys([*forms, FLOAT]))

    def bytes_in(self, form: Form) -> int:
        """Return what it takes in all files together."""
        rows, columns = self.shape
        float_bytes = self.uses[0].float_type.itemsize
        if form == AS_GIVEN:
            size = rows * columns + sum(companion.size for companion in self.companions)
            return len(self.parts) * size
        if form == FLOAT:
            size = rows * columns * float_bytes
        elif form.block:
            count = math.ceil(columns / form.block)
            zero_points = math.ceil(count * form.bits / 8) if form.has_zero_points else 0
            size = rows * (count * (form.block * form.bits // 8 + float_bytes) + zero_points)
        else:
            size = rows * (columns + float_bytes + 1)
        return len(self.parts) * (size + sum(companion.nbytes for companion in self.companions))

    # Moving outliers.

    def best_factors(self) -> np.ndarray | None:
        """Return the factors that would move its operand's outliers into it; None if none are worth it."""
        if self.channels is None or not all(use.rounds_operand for use in self.uses):
            return None
        return outliers.best_factors(self._by_channel(self.original.read()), self.channels)

    def _by_channel(self, rows: np.ndarray) -> np.ndarray:
        """View some rows as [group, result channel, operand channel, kernel position]."""
        use = self.uses[0]
        channels = use.layout.kernel_shape[0] if use.layout.kernel_shape else rows.shape[1]
        return rows.reshape(use.groups, len(rows) // use.groups, channels, -1)

    def _times(self, rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
        by_channel = self._by_channel(rows)
        return (by_channel * factors.reshape(len(by_channel), 1, -1, 1)).reshape(rows.shape)

    def factors_in(self, form: Form) -> np.ndarray | None:
        return self.factors if form.rounds_operand else None

    # Its values.

    def rounded(self, form: Form) -> Rounded:
        """Return it in a form other than float."""
        factors = self.factors_in(form)
        key = form, factors is not None
        if key not in self._rounded:
            exact = self.original.read()
            if form.block:
                self._rounded[key] = blocks.in_blocks(exact, form, self.uses[0].float_type, self.operands)
            else:
                smoothed = exact if factors is None else self._times(exact, factors)
                self._rounded[key] = grids.by_rows(smoothed, form.bits)
        return self._rounded[key]

    def values_in(self, form: Form) -> np.ndarray:
        """Return what stands in for the original in a form other than float."""
        if form == AS_GIVEN:
            return self.uses[0].read().values
        values = self.rounded(form).values()
        factors = self.factors_in(form)
        return values if factors is None else self._times(values, 1 / factors)

    def estimated_loss(self, form: Form) -> float:
        """Return a form's squared error, up to a factor that is the same for all its forms."""
        if form == FLOAT:
            return 0.0
        rows = np.s_[:: math.ceil(self.shape[0] / _ESTIMATED_ROWS)]
        exact = self.original.read()[rows]
        if form.block:
            rounded = blocks.in_blocks(exact, form, self.uses[0].float_type, self.operands, is_final=False)
            powers = 1.0 if self.operands is None else self.operands.powers
            return float((np.square(rounded.values() - exact) * powers).sum())

        squares = np.square(self.values_in(form)[rows] - exact)
        if self.channels is not None and not self.uses[0].layout.kernel_shape:  # each column is a channel
            squares = squares * self.channels.squares
        return float(squares.sum())

    def store(self, edit: Editor, form: Form) -> Store:
        """Return its place in a graph that is being edited."""
        use = self.uses[0]
        is_signed = use.weight.const_value.dtype == ir.DataType.INT8 and not self.format.is_made_unsigned
        return Store(
            edit,
            name=use.weight.name,
            form=form,
            rounded=None if form == FLOAT else self.rounded(form),
            exact=self.original.read,
            float_type=use.float_type,
            is_signed=is_signed,
            is_a_table=self.is_a_table,
            is_shared=self.is_a_table and not all(use.is_a_table for use in self.uses),
            factors=self.factors_in(form),
            companions=self.companions,
        )
