"""Makes sure which step a fault belongs to, before its row is adopted.

A trial shows only that the two sides are back in step after some result. The fault may lie earlier in that
result's span, in an operand, or in a step that follows; or there may be none, and only a choice has flipped.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from graphcheck.align.match import choosing
from graphcheck.align.match.limits import ELEMENTWISE_ROUNDING, Judgement
from graphcheck.align.match.lookalikes import ABOUT_EQUAL
from graphcheck.align.match.partner import Partner, ProposedPair
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.search import factors, operands, weights
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import difference

_UNCHANGED = 1e-4  # a step that moves a tensor by less than rounding in a long sum did nothing to it


def final_row(shadow: Shadow, value: Value, tensor: Any, partner: Partner, *, sure: bool = True) -> Row:
    """Return the row of a value that computes to `tensor`, judged with every limit and excuse."""
    array = None if tensor is None else sampling.plain(tensor)
    if array is None or array.shape != partner.shape:
        return Row(value, partner, Judgement(math.inf, 0.0, passed=False), sure, kind="shape")
    verdict = shadow.judge(value, array, partner, calibrate_below=math.inf)
    return Row(value, partner, verdict, sure)


class FaultPlacer:
    """Adopts the pairs that one search finds, each at its right step."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._paired_anew: set[Value] = (
            set()
        )  # each changes its partner only once, or the search might not end

    def adopt(self, row: Row, array: np.ndarray) -> Row:
        """Adopt and return a row whose value computes to `array`, or the row that its fault belongs to."""
        if not row.verdict.passed:
            row = self._placed(row, array)
        self._shadow.adopt(row)
        return row

    def _placed(self, row: Row, array: np.ndarray) -> Row:
        """Return the row to adopt for a failing one."""
        shadow = self._shadow
        earlier = weights.first_wrong_product(shadow, row)
        if earlier is not None:
            return _replayed_row(shadow, earlier.value, earlier.partner)
        if row.kind == "distribution":
            return row

        same_shape = array.shape == row.partner.shape
        row = dataclasses.replace(row, kind="value" if same_shape else "shape")
        if same_shape and _is_flip(shadow, row):
            return _excused_as_flip(shadow, row, array)
        operand = operands.wrong_operand(shadow, row)
        if operand is not None and _was_passed_over(shadow, operand):
            return self._placed_at(operand)
        operand = operand or factors.first_of_two_wrong(shadow, row)
        if operand is not None:
            return self._operand_paired_anew(operand) or dataclasses.replace(row, operand=operand)
        if same_shape:
            return _past_idle_steps(shadow, row)
        return row

    def _placed_at(self, operand: ProposedPair) -> Row:
        """Return the row to adopt for a result that a later row showed to be wrong."""
        tensor = Replay(self._shadow.given).get(operand.value)
        row = final_row(self._shadow, operand.value, tensor, operand.partner)
        return row if row.verdict.passed else self._placed(row, sampling.plain(tensor))

    def _operand_paired_anew(self, pair: ProposedPair) -> Row | None:
        """Return an operand's true row, if it took a look-alike such as itself before a small bias.

        The row that it had is then dropped.
        """
        shadow = self._shadow
        operand, partner = pair
        old_row = shadow.rows.get(operand)
        if old_row is None or operand.step is None or operand in self._paired_anew:
            return None
        if shadow.catalog.claimed(partner.index):
            return None
        array = own_value(shadow.given, operand)
        if array is None:
            return None
        shadow.drop(old_row)
        verdict = shadow.judge(operand, array, partner, calibrate_below=shadow.gate)
        if verdict.passed and verdict.error <= ABOUT_EQUAL * old_row.verdict.error:
            self._paired_anew.add(operand)
            return Row(operand, partner, verdict)
        shadow.adopt(old_row)
        return None


def _replayed_row(shadow: Shadow, value: Value, partner: Partner) -> Row:
    """Return the final row of a value that has yet to be computed."""
    return final_row(shadow, value, Replay(shadow.given).get(value), partner)


def _was_passed_over(shadow: Shadow, operand: ProposedPair) -> bool:
    """Say whether a wrong operand is a result that the search missed, and so should have the row."""
    return shadow.seeks_partner(operand.value) and not shadow.catalog.claimed(operand.partner.index)


def _is_flip(shadow: Shadow, row: Row) -> bool:
    """Say whether the graph chose from a rounded copy of an operand, such as its quantized one."""
    if not any(map(kinds.is_discrete, shadow.span(row.value))):
        return False
    rounded = operands.rounded_operand(shadow, row)
    if rounded is None:
        return False
    operand, copy = rounded
    if operand in shadow.rows and shadow.rows[operand].verdict.fill is not None:
        return False  # two ways of writing "masked out" are no near tie
    if shadow.has_wide_gate:
        return True
    # Rounding in float32 is relative: it never makes a zero into a tiny number.
    adopted = own_value(shadow.given, operand, adopted=True)
    if adopted is None:
        return False
    return np.allclose(shadow.catalog.read(copy), adopted, rtol=ELEMENTWISE_ROUNDING, atol=0)


def _excused_as_flip(shadow: Shadow, row: Row, array: np.ndarray) -> Row:
    """Return a row that passes, with the share of its elements that flipped."""
    agreeing = np.isclose(array, shadow.catalog.read(row.partner), rtol=shadow.gate)
    flipped = float(np.mean(~agreeing))
    verdict = Judgement(0.0, row.verdict.limit, passed=True, excuse="flip", flipped=flipped)
    return dataclasses.replace(row, verdict=verdict)


def _past_idle_steps(shadow: Shadow, row: Row) -> Row:
    """Move a fault past the steps that change nothing in its partner, which then includes them."""
    while len(row.value.users) == 1:
        reader = row.value.users[0]
        if not reader.outputs or kinds.is_product(reader):
            break
        later = reader.outputs[0]
        if not shadow.seeks_partner(later) or later.shape != row.value.shape:
            break
        if not _partner_includes(shadow, row, later):
            break
        row = _replayed_row(shadow, later, row.partner)
    return row


def _partner_includes(shadow: Shadow, row: Row, later: Value) -> bool:
    """Say whether the step to a `later` value leaves a row's partner as it is, and has no node of its own."""
    shadow.adopt(row)
    try:
        tensor = Replay(shadow.given).get(later)
        if tensor is None or _has_own_partner(shadow, later, tensor):
            return False
    finally:
        shadow.drop(row)
    return difference(shadow.catalog.read(row.partner), sampling.plain(tensor)).error <= _UNCHANGED


def _has_own_partner(shadow: Shadow, value: Value, tensor: Any) -> bool:
    """Say whether an unclaimed tensor agrees with a value to within one step's rounding."""
    row = choosing.agreeing_row(shadow, value, tensor)
    if row is None or shadow.catalog.claimed(row.partner.index):
        return False
    return row.verdict.error < ELEMENTWISE_ROUNDING
