"""Takes back the pairs whose channels the candidate scales on purpose, and scales back in a later layer.

The idea: equalization and smoothing move a factor from one layer's weights into the next one's. A factor near
1 leaves the tensor between them so like the model's that the two are paired. Both layers then look wrong,
each in the opposite way. That tensor is another quantity, and so should have no partner.

The invariant: a pair is taken back only if, on every way on from it, a layer with weights agrees clearly
better without it. After a real fault, such a layer agrees worse.
"""

from __future__ import annotations

import dataclasses
import math

from graphcheck.align.match.few_bits.adopting import Weight
from graphcheck.align.match.lookalikes import ABOUT_EQUAL
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.quantized import gains
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Step, Value

_MOST_LAYERS = 3  # with weights, that look right: equalization joins two, or three round a depthwise one
_GAIN_LEFT = 0.5  # of a layer's gain: nearer to undone than to left alone


def unpair_scaled(shadow: Shadow) -> None:
    """Take back each run of pairs that makes a layer look wrong, and whose scale a later layer undoes."""
    for value in sorted(shadow.rows, key=lambda value: value.index):
        row = shadow.rows.get(value)
        if row is None or not _looks_wrong(shadow, row):
            continue
        for start in [row, *_weighted_rows_before(shadow, value)]:
            if _Unpairing(shadow).attempt(start, must_mend=value):
                break


def is_undone(shadow: Shadow, weight: Weight, row: Row | None) -> bool:
    """Say whether the row that holds a scaled weight agrees clearly better without that weight's factors."""
    if weight.factors is None or row is None or not row.verdict.passed:
        return False
    with_factors = {**shadow.given, weight.operand: dataclasses.replace(weight, factors=None).tensor}
    array = own_value(with_factors, row.value)
    if array is None or array.shape != row.partner.shape:
        return False
    return shadow.judge(row.value, array, row.partner).error > ABOUT_EQUAL * row.verdict.error


def _looks_wrong(shadow: Shadow, row: Row) -> bool:
    if not row.verdict.passed:
        return row.kind == "value" and row.verdict.error < shadow.gate
    gain = gains.gain_of(shadow, row)
    return gain is not None and gain.is_significant


def _has_weights(shadow: Shadow, value: Value) -> bool:
    return any(map(gains.applies_a_weight, shadow.span(value)))


def _weighted_rows_before(shadow: Shadow, value: Value) -> list[Row]:
    """Return the nearby rows with weights whose scale is handed on to a value, the nearest first."""
    rows: list[Row] = []
    pending = [value]
    while pending and len(rows) < _MOST_LAYERS:
        later = pending.pop(0)
        if not all(map(_hands_on_scale, shadow.span(later))):
            continue
        for operand in shadow.operands(later):
            if operand.dynamic and operand.step and operand in shadow.rows:
                pending.append(operand)
                if _has_weights(shadow, operand):
                    rows.append(shadow.rows[operand])
    return rows


def _hands_on_scale(step: Step) -> bool:
    """Say whether a later weight can undo a factor on a step's operand. After a norm or a sum it cannot."""
    normalizes = ("norm" in step.name and "batch" not in step.name) or "softmax" in step.name
    adds_two = step.name in ("add", "sub") and sum(operand.dynamic for operand in step.inputs) > 1
    return not (normalizes or adds_two or step.op == "output")


class _Unpairing:
    """One attempt to do without a pair, which leaves the alignment as it was if it fails."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._before: dict[Value, Row] = {}  # the rows that it took back or judged anew

    def attempt(self, start: Row, *, must_mend: Value) -> bool:
        """Take back a row and those that inherit its scale, and say whether that holds."""
        if self._is_undone_after(start, layers_left=_MOST_LAYERS) and must_mend in self._before:
            return True
        for value, row in self._before.items():
            if value in self._shadow.rows:
                self._shadow.drop(self._shadow.rows[value])
            self._shadow.adopt(row)
        return False

    def _is_undone_after(self, row: Row, *, layers_left: int) -> bool:
        """Take a row back, and say whether each way on from it leads to a layer that then agrees better."""
        shadow = self._shadow
        readers = self._next_rows(row.value)
        if not readers or row.value in shadow.pinned:
            return False
        was_weighted = {reader: _has_weights(shadow, reader.value) for reader in readers}
        looked_wrong = {reader: _looks_wrong(shadow, reader) for reader in readers}
        old_gains = {reader: gains.gain_of(shadow, reader) for reader in readers}
        self._take_back(row)

        for reader in readers:
            if shadow.rows.get(reader.value) is not reader:
                continue  # another way has led to it
            if was_weighted[reader] and self._agrees_better(reader, old_gains[reader]):
                continue
            left = layers_left - (was_weighted[reader] and not looked_wrong[reader])
            if not left or not self._is_undone_after(reader, layers_left=left):
                return False
        return True

    def _next_rows(self, value: Value) -> list[Row] | None:
        """Return the rows that are computed from a value; None if a step on the way ends its scale."""
        shadow = self._shadow
        rows = {}
        seen = {value}
        pending = [value]
        while pending:
            for step in pending.pop().users:
                results = [result for result in step.outputs if result in shadow.live and result.dynamic]
                if results and not _hands_on_scale(step):
                    return None
                for result in results:
                    if result in shadow.rows:
                        rows[result] = shadow.rows[result]
                    elif result not in seen:
                        seen.add(result)
                        pending.append(result)
        return [rows[result] for result in sorted(rows, key=lambda result: result.index)]

    def _take_back(self, row: Row) -> None:
        self._before.setdefault(row.value, row)
        self._shadow.drop(row)

    def _agrees_better(self, row: Row, old_gain: gains.Gain | None) -> bool:
        """Judge a row anew on its longer span, and keep that if it has clearly less error or less gain."""
        shadow = self._shadow
        array = own_value(shadow.given, row.value)
        if array is None or array.shape != row.partner.shape:
            return False
        self._take_back(row)
        verdict = shadow.judge(row.value, array, row.partner, calibrate_below=math.inf)
        new_row = Row(row.value, row.partner, verdict)
        shadow.adopt(new_row)

        if verdict.passed:
            if verdict.error * ABOUT_EQUAL < row.verdict.error:
                return True
            # Noise may hide from the error what a gain shows.
            new_gain = gains.gain_of(shadow, new_row)
            if old_gain and new_gain and abs(old_gain.excess) > gains.LEAST_GAIN * _GAIN_LEFT:
                is_no_worse = verdict.error < row.verdict.error * ABOUT_EQUAL
                if is_no_worse and abs(new_gain.excess) < _GAIN_LEFT * abs(old_gain.excess):
                    return True
        shadow.drop(new_row)
        shadow.adopt(row)
        return False
