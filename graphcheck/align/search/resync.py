"""Finds the faults: pairs that disagree, but after which the two sides agree again.

A result without a partner is no fault, since folded and fused ops leave many. It becomes one when adopting
some candidate in its place makes later results match, which merely widening the gate would never show.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphcheck.align.match.catalog import Partner
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.shadow import ABOUT_EQUAL, Row, Shadow
from graphcheck.align.search import random_ops, trial, weights
from graphcheck.align.search.suspects import CLOSE, Suspect, count_products, explain, suspects_for
from graphcheck.precision import FP32
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Step, Value
from graphcheck.results import Gap
from graphcheck.tensors.metrics import difference
from graphcheck.tensors.trace import Op

MAX_FAULTS = 32  # nobody reads more, and each costs a search
STOPPED = Gap("the later layers", f"the search stopped after {MAX_FAULTS} faults")
_WIDESPREAD = 6  # so many faults, and more than there are sound products, point to one cause for all
_STALL = 24  # results in a row without a partner: more than a fused block holds
_SETTLED = 12  # a result so many steps back has had its chance to be a folded one
_EFFORT, _EFFORT_RUNS = 1000, 6  # steps to spend on trials between two faults, and runs of the whole tape
_CALIBRATION_RUNS = 3  # of its span, which a measured limit costs
_CHEAP_SIZE = 4096  # a result this small is calibrated in less time than its step takes to dispatch
_UNCHANGED = 1e-4  # a step that moves a tensor by less than rounding in a long sum did nothing to it

Meant = Callable[[Shadow, Row], bool]


def align(shadow: Shadow, *, patient: bool = True, meant: Meant | None = None) -> bool:
    """Align the whole run. Returns False if it gave up, as it soon does unless `patient`."""
    search, start = _Search(shadow), 0
    position_of = {step: position for position, step in enumerate(shadow.steps)}
    is_meant = functools.cache(lambda fault: meant is not None and meant(shadow, fault))
    while row := search.next_break(start):
        assert row.value.step is not None
        start = position_of[row.value.step]
        count = sum(not is_meant(fault) for fault in shadow.faults)
        if count >= MAX_FAULTS or (not patient and count >= _WIDESPREAD and count > sound_products(shadow)):
            return False
    shadow.searched = True
    return True


def sound_products(shadow: Shadow) -> int:
    """Count the convolutions and matrix products that lie in an agreeing row."""
    passed = [value for value, row in shadow.rows.items() if row.verdict.passed]
    return sum(step.outputs[0].dynamic and kinds.is_product(step) for step in shadow.span(*passed))


class _Search:
    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow
        self._tried: set[tuple[Value, frozenset[int]]] = set()
        self._close: dict[Value, Suspect] = {}  # near pairs that nothing confirmed
        self._repairs: set[Value] = set()
        # Once the effort is spent, as much again goes to near suspects only.
        self._effort = self._budget = _EFFORT + _EFFORT_RUNS * len(shadow.steps)

    def next_break(self, start: int) -> Row | None:
        """Sweep on from `start`, and adopt the first pair that mends a break; None when none is left."""
        shadow, stall = self._shadow, _STALL
        self._effort = self._budget
        for position, missed in shadow.sweep(start):
            if missed >= stall:
                stall *= 2
                if row := self._mend(position):
                    return row
        return self._mend(len(shadow.steps)) or self._loop_end() or self._last_resort()

    def _mend(self, cursor: int) -> Row | None:
        shadow = self._shadow
        alone = [v for step in shadow.steps[: cursor + 1] for v in step.outputs if shadow.seeks_partner(v)]
        unsettled = self._unsettled()
        replay = Replay(shadow.given)
        for value in alone if cursor == len(shadow.steps) else alone[:-_SETTLED]:
            if self._effort <= -self._budget:
                break
            key = (value, shadow.roots(value))
            if key in self._tried:
                continue
            self._tried.add(key)
            self._close.pop(value, None)
            suspects, tensor = suspects_for(shadow, value, replay, value in unsettled)
            suspects = [suspect for suspect in suspects if suspect.near or self._effort > 0]
            if suspects and (row := self._try(value, tensor, suspects, value in unsettled)):
                return row
        return None

    def _loop_end(self) -> Row | None:
        """An unrolled loop may stop early. Its last result is then an earlier one of the same line."""
        shadow, unsettled = self._shadow, self._unsettled()
        ordered = [value for step in shadow.steps for value in step.outputs[:1] if value.dynamic]
        last = {(v.step.site, v.step.op): v for v in ordered if v.step and not v.step.moves}
        paired = {(v.step.site, v.step.op): shadow.rows[v] for v in ordered if v.step and v in shadow.rows}
        for line, value in last.items():
            stopped = line in paired and value in unsettled and value.shape == paired[line].value.shape
            tensor = Replay(shadow.given).get(value) if stopped and shadow.seeks_partner(value) else None
            if tensor is not None and (
                row := self._try(value, tensor, [Suspect(paired[line].partner, math.inf, False)], True)
            ):
                return row
        return None

    def _unsettled(self) -> set[Value]:
        """Return the values that lead to an output with no pair on the way."""
        shadow = self._shadow
        open_outputs = [v for v in (shadow.outputs or shadow.tape.outputs) if v not in shadow.rows]
        return {value for step in shadow.span(*open_outputs) for value in step.outputs}

    def _try(self, value: Value, tensor: Any, suspects: list[Suspect], unsettled: bool) -> Row | None:
        shadow, array = self._shadow, sampling.plain(tensor)
        steps = shadow.span(value)
        drawn = any(step.draws for step in steps)
        confirmed: list[tuple[int, Row]] = []
        for rank, suspect in enumerate(suspects):
            taken = shadow.catalog.claimed(suspect.partner.index)
            if suspect.near and shadow.belongs_to_next(value, tensor, suspect.partner, suspect.gap):
                return None
            worth = not (taken or drawn) and (suspect.near or array.size <= _CHEAP_SIZE or rank == 0)
            self._effort -= len(steps) * _CALIBRATION_RUNS * worth
            verdict = shadow.judge(value, array, suspect.partner, calibrate_below=math.inf if worth else 0.0)
            row = Row(value, suspect.partner, verdict)
            if verdict.passed and taken:
                continue
            # A limit wide enough to pass a stranger is no evidence that this is the partner.
            obvious = verdict.passed and (verdict.error < CLOSE or suspect.near)
            after = 0 if obvious else self._confirmed_after(row, unsettled, suspect.near and not taken)
            if after is not None and drawn:  # a decomposed draw holds several tensors that one step bears out
                confirmed.append((-trial.agreeing_after(shadow, row, _STALL), row))
            elif after is not None:
                confirmed.append((after, row))
                # Wide limits confirm a near miss too, a few layers on; the true partner is confirmed at once.
                if after <= 1 or not shadow.tolerance.policy.lossy:
                    break
        if len(confirmed) > 1 and not (drawn or shadow.catalog.has_graph):
            # With no graph to rule it out, a later block's sum is borne out at once, by that block's ReLU.
            confirmed.sort(key=lambda pair: pair[0])
            confirmed = [(-trial.agreeing_after(shadow, row, _STALL), row) for _, row in confirmed]
        if confirmed:
            row = min(confirmed, key=lambda pair: pair[0])[1]
            return self._settle(random_ops.judged(shadow, row, array) if drawn else row, tensor)
        if drawn and (source := random_ops.same_draw(shadow, value)):
            row = Row(value, source, shadow.judge(value, array, source))
            return self._settle(random_ops.judged(shadow, row, array), tensor)
        return self._unconfirmed(value, tensor, suspects, steps) if unsettled and not drawn else None

    def _confirmed_after(self, row: Row, unsettled: bool, near: bool) -> int | None:
        outcome = trial.attempt(self._shadow, row, unsettled)
        self._effort -= outcome.steps
        # A near pair that later layers wash out is a fault too, though no output shows it.
        washed_out = near and not unsettled and not outcome.broke
        return trial.MOST_STEPS if outcome.agreed_after is None and washed_out else outcome.agreed_after

    def _unconfirmed(
        self, value: Value, tensor: Any, suspects: list[Suspect], steps: list[Step]
    ) -> Row | None:
        """Keep the best suspect as a last resort, or take it now if it plainly is the same layer."""
        shadow, shape = self._shadow, sampling.plain(tensor).shape
        short = shadow.catalog.has_graph and sum(s.outputs[0].dynamic and not s.moves for s in steps) <= 2
        for suspect in suspects:
            plausible = suspect.near or (short and suspect.partner.shape != shape)
            if plausible and not shadow.catalog.claimed(suspect.partner.index):
                self._close[value] = suspect
                if suspect.gap < CLOSE and _same_products(shadow, steps, suspect.partner):
                    return self._settle(self._row(value, tensor, suspect.partner), tensor)
                break
        return None

    def _row(self, value: Value, tensor: Any, partner: Partner, *, sure: bool = True) -> Row:
        if tensor is None or (array := sampling.plain(tensor)).shape != partner.shape:
            return Row(value, partner, Judgement(math.inf, 0.0, False), sure, "shape")
        verdict = self._shadow.judge(value, array, partner, calibrate_below=math.inf)
        return Row(value, partner, verdict, sure)

    def _settle(self, row: Row, tensor: Any) -> Row:
        """Adopt a fault, after making sure which step it belongs to."""
        shadow = self._shadow
        if not row.verdict.passed and (earlier := weights.first_wrong_product(shadow, row)):
            row = self._row(earlier[0], Replay(shadow.given).get(earlier[0]), earlier[1])
        elif not row.verdict.passed and row.kind != "distribution":
            resized = sampling.plain(tensor).shape != row.partner.shape
            row = dataclasses.replace(row, kind="shape" if resized else "value")
            if not resized and self._is_flip(row):
                same = np.isclose(sampling.plain(tensor), shadow.catalog.read(row.partner), rtol=shadow.gate)
                verdict = Judgement(0.0, row.verdict.limit, True, "flip", flipped=float(np.mean(~same)))
                row = dataclasses.replace(row, verdict=verdict)
            elif operand := explain(shadow, row):
                row = self._repaired(*operand) or dataclasses.replace(row, operand=operand)
            elif not resized:
                row = self._slid(row)
        shadow.adopt(row)
        return row

    def _is_flip(self, row: Row) -> bool:
        """Say whether the graph chose from a rounded copy of an operand, such as its quantized one."""
        shadow = self._shadow
        discrete = any(map(kinds.is_discrete, shadow.span(row.value)))
        if not (discrete and (found := explain(shadow, row, agreeing=True))):
            return False
        operand, copy = found
        if operand in shadow.rows and shadow.rows[operand].verdict.fill is not None:
            return False  # two ways of writing "masked out" are no near tie
        if shadow.gate > FP32.gate:
            return True
        # Rounding in float32 is relative: it never makes a zero into a tiny number.
        ours = own_value(shadow.given, operand, adopted=True)
        rounding = kinds.ELEMENTWISE_EPSILONS * FP32.epsilon
        return ours is not None and np.allclose(shadow.catalog.read(copy), ours, rtol=rounding, atol=0)

    def _repaired(self, operand: Value, partner: Partner) -> Row | None:
        """Give an operand its true partner, if it took a look-alike such as itself before a small bias."""
        shadow = self._shadow
        old = shadow.rows.get(operand)
        own = (
            own_value(shadow.given, operand)
            if old and operand.step and operand not in self._repairs
            else None
        )
        if old is None or own is None or shadow.catalog.claimed(partner.index):
            return None
        shadow.drop(old)
        verdict = shadow.judge(operand, own, partner, calibrate_below=shadow.gate)
        if verdict.passed and verdict.error <= ABOUT_EQUAL * old.verdict.error:
            self._repairs.add(operand)
            return Row(operand, partner, verdict)
        shadow.adopt(old)
        return None

    def _slid(self, row: Row) -> Row:
        """Move a fault past steps that change nothing in its partner, which then includes them."""
        shadow = self._shadow
        while len(row.value.users) == 1 and (step := row.value.users[0]).outputs:
            after = step.outputs[0]
            if not shadow.seeks_partner(after) or after.shape != row.value.shape or kinds.is_product(step):
                break
            shadow.adopt(row)
            tensor = Replay(shadow.given).get(after)
            own = None if tensor is None else shadow.find(after, tensor)
            elsewhere = own is not None and not shadow.catalog.claimed(own.partner.index)
            shadow.drop(row)
            if tensor is None or (
                elsewhere and own and own.verdict.error < kinds.ELEMENTWISE_EPSILONS * FP32.epsilon
            ):
                break
            if difference(shadow.catalog.read(row.partner), sampling.plain(tensor)).error > _UNCHANGED:
                break
            row = self._row(after, Replay(shadow.given).get(after), row.partner)
        return row

    def _last_resort(self) -> Row | None:
        """With nothing confirmed, take the first near pair, or else an output as it is."""
        shadow, unsettled = self._shadow, self._unsettled()
        free = (v for v, suspect in self._close.items() if not shadow.catalog.claimed(suspect.partner.index))
        close = {
            value: self._close[value] for value in free if value in unsettled and value not in shadow.rows
        }
        if close:
            partner = close[min(close, key=lambda value: value.index)].partner
            value = min((v for v in close if close[v].partner == partner), key=lambda v: close[v].gap)
            tensor = Replay(shadow.given).get(value)
            if tensor is not None:
                return self._settle(self._row(value, tensor, partner), tensor)
        for value, index in shadow.outputs.items():
            if value not in shadow.rows and (tensor := Replay(shadow.given).get(value)) is not None:
                array = sampling.plain(tensor)
                shape = (
                    array.shape
                    if shadow.catalog.fits(index, array.shape)
                    else shadow.catalog.items[index].shape
                )
                row = self._row(value, tensor, Partner(index, shape), sure=False)
                if any(step.draws for step in shadow.span(value)) and row.kind == "value":
                    row = random_ops.judged(shadow, row, array)
                return self._settle(row, tensor)
        return None


def _same_products(shadow: Shadow, steps: list[Step], partner: Partner) -> bool:
    """Say whether both sides visibly did the same amount of work, so that a near pair is no accident."""
    theirs = shadow.catalog.kinds(partner.index)
    visible = shadow.catalog.has_graph and not any(Op.BRANCHES in kind for kind in theirs)
    return visible and count_products(steps) == sum(Op.PRODUCT in kind for kind in theirs)
