"""Adopts a pair on trial, and sees whether the layers after it bear it out.

If a tensor really is the faulty twin of a result, the steps that read it compute what the candidate's next
nodes did, and so their results find partners. After a stranger, they find none. Each trial leaves the rows,
the claims and the refusals as it found them.
"""

from __future__ import annotations

import enum
import heapq
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.align.match import choosing
from graphcheck.align.match.limits import ELEMENTWISE_ROUNDING
from graphcheck.align.match.lookalikes import ABOUT_EQUAL
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value, span
from graphcheck.tensors.metrics import is_exact

# A right pair is borne out within one block of a network, which holds fewer steps and products than these.
MOST_STEPS = 64
MOST_PRODUCTS = 4
STALL = 24  # results in a row without a partner: more than a fused block holds
_FURTHER_DETOUR_PRODUCTS = 2  # other operands that cost still more are a far reader's, as over a skip
_MUCH_BETTER = 3  # noise alone does not shrink an error by so much
_FEWEST_EXACT = 8  # a smaller mask agrees with another by chance once in a few hundred


@dataclass
class TrialResult:
    """What a trial showed."""

    agreed_after: int | None = None  # steps until a later value agreed anew
    broke: bool = False  # a row that agreed no longer does
    worsened: bool = False  # one still agrees, but less well, which no true partner brings about
    is_cut_short: bool = False  # a reader was too costly to run, so no row after it was checked
    cost: int = 0  # the steps that it ran


class _RowEffect(enum.Enum):
    """What a pair on trial does to a later row."""

    BROKEN = enum.auto()
    WORSE = enum.auto()
    AS_IT_WAS = enum.auto()
    MUCH_BETTER = enum.auto()


def attempt(shadow: Shadow, row: Row, *, unsettled: bool) -> TrialResult:
    """Run on from a row. Unless its value is `unsettled`, every agreeing row that reads it is checked too."""
    shadow.adopt(row)
    try:
        return _TrialRun(shadow, row, unsettled=unsettled).run()
    finally:
        shadow.drop(row)


def count_agreeing_after(shadow: Shadow, row: Row) -> int:
    """Count the rows that adopting this one adds, itself included, until the sweep stalls."""
    assert row.value.step is not None
    paired_before = set(shadow.rows)
    unreplayed_before = shadow.unreplayed  # a sweep that waits for this trial still adds to it
    shadow.adopt(row)
    for progress in shadow.sweep(shadow.steps.index(row.value.step)):
        if progress.missed > STALL:
            break
    added = [shadow.rows[value] for value in shadow.rows.keys() - paired_before]
    for added_row in added:
        shadow.drop(added_row)
    shadow.unreplayed = unreplayed_before
    return len(added)


class _TrialRun:
    """A walk, in execution order, through the steps that an adopted row's value flows into."""

    def __init__(self, shadow: Shadow, row: Row, *, unsettled: bool) -> None:
        self._shadow = shadow
        self._row = row
        self._unsettled = unsettled
        self._replay = Replay(shadow.given)
        self._result = TrialResult()
        self._busy_steps = 0  # run so far; views and the insides of a recurrent layer do not count
        self._most_products = MOST_PRODUCTS if shadow.catalog.has_graph else MOST_STEPS
        self._depths = {row.value: 0}  # the products in a row that lead from the row to each value
        self._pending = [(step.index, step) for step in row.value.users]  # a heap
        self._seen = set(row.value.users)

    def run(self) -> TrialResult:
        """Walk on until the trial is decided, or has gone further than one block."""
        while self._pending and self._busy_steps < MOST_STEPS:
            _, step = heapq.heappop(self._pending)
            depth = max(self._depths.get(operand, 0) for operand in step.inputs)
            depth += kinds.count_products([step])
            is_live = any(value in self._shadow.live for value in step.outputs)
            if depth > self._most_products or not is_live:
                continue
            tensors = self._compute(step)
            if tensors is None:
                continue
            for value, tensor in zip(step.outputs, tensors, strict=True):
                decision = self._inspect(value, tensor, depth)
                if decision is not None:
                    return decision
        return self._result

    def _compute(self, step: Step) -> list[Any] | None:
        """Return a step's results, or None if its other operands would take too long to compute."""
        missing = [operand for operand in step.inputs if operand not in self._replay.known]
        detour, _ = span(missing, self._replay.known)
        if kinds.count_products(detour) > self._most_products + _FURTHER_DETOUR_PRODUCTS:
            self._result.is_cut_short = True
            return None
        if not (step.moves or step.inner):
            self._busy_steps += 1
        self._result.cost += 1 + len(detour)
        self._replay.held.update(zip(missing, self._replay.get_all(missing), strict=True))
        return self._replay.compute(step)

    def _inspect(self, value: Value, tensor: Any, depth: int) -> TrialResult | None:
        """Note what one later value shows. Returns the trial's result if that decides it."""
        shadow = self._shadow
        if value in shadow.rows:
            effect = _effect_on(shadow, shadow.rows[value], tensor)
            if effect is _RowEffect.BROKEN:
                return TrialResult(broke=True, cost=self._result.cost)
            if effect is _RowEffect.WORSE:
                self._result.worsened = True
            if effect is _RowEffect.MUCH_BETTER:
                self._note_agreement()
        elif tensor is not None and value in shadow.live:
            # The best few of some scores stay the same under a large change, as a later router's do.
            is_a_distant_choice = depth > 0 and value not in shadow.outputs and _is_a_choice(value)
            if not is_a_distant_choice and _agrees_anew(shadow, value, tensor, on_trial=self._row):
                if self._unsettled:
                    return TrialResult(agreed_after=self._busy_steps, cost=self._result.cost)
                self._note_agreement()
            self._go_on_from(value, tensor, depth)
        return None

    def _note_agreement(self) -> None:
        """Keep the first agreement; the walk goes on, since a later row may still break."""
        if self._result.agreed_after is None:
            self._result.agreed_after = self._busy_steps

    def _go_on_from(self, value: Value, tensor: Any, depth: int) -> None:
        """Keep a result, and queue the steps that read it."""
        self._replay.held[value] = tensor
        self._depths[value] = depth
        for reader in value.users:
            if reader not in self._seen:
                self._seen.add(reader)
                heapq.heappush(self._pending, (reader.index, reader))


def _effect_on(shadow: Shadow, row: Row, tensor: Any) -> _RowEffect:
    """Return what becomes of a row whose value now computes to `tensor`; only plain agreement can change."""
    before = row.verdict
    if not before.passed or before.excuse:
        return _RowEffect.AS_IT_WAS
    if tensor is None:
        return _RowEffect.BROKEN
    array = sampling.plain(tensor)
    if array.shape != row.partner.shape:
        return _RowEffect.BROKEN
    error = shadow.judge(row.value, array, row.partner).error
    if error > max(before.limit, before.error):
        return _RowEffect.BROKEN
    # An error that is within one step's rounding may vanish by chance.
    if before.error > ELEMENTWISE_ROUNDING and error < before.error / _MUCH_BETTER:
        return _RowEffect.MUCH_BETTER
    if error > max(ABOUT_EQUAL * before.error, ELEMENTWISE_ROUNDING):
        return _RowEffect.WORSE
    return _RowEffect.AS_IT_WAS


def _is_a_choice(value: Value) -> bool:
    """Say whether a value holds the indices of the largest or smallest elements."""
    is_index = not value.dtype.is_floating_point
    return is_index and value.step is not None and kinds.selection_axis(value.step) is not None


def _agrees_anew(shadow: Shadow, value: Value, tensor: Any, *, on_trial: Row) -> bool:
    """Say whether a lone value now finds a partner that is evidence for the row on trial."""
    if value in shadow.outputs:
        agrees = choosing.agreeing_row(shadow, value, tensor) is not None
        return agrees and not (_says_dropped(shadow, on_trial) and _agrees_anyway(shadow, value, on_trial))
    if not shadow.seeks_partner(value):
        return False
    row = choosing.agreeing_row(shadow, value, tensor)
    if row is None or shadow.catalog.claimed(row.partner.index):
        return False
    if row.partner.index < on_trial.partner.index:
        return False  # the candidate cannot have computed it from the tensor on trial
    array = sampling.plain(tensor)
    return _is_telling(array) and not _only_copies_an_operand(shadow, array, on_trial)


def _only_copies_an_operand(shadow: Shadow, array: np.ndarray, on_trial: Row) -> bool:
    """Say whether the row on trial says that a step was dropped, and a later result is that operand still.

    Then a product with 1 has merely met some copy of the operand, which shows nothing about the step.
    """
    return _says_dropped(shadow, on_trial) and np.array_equal(array, shadow.catalog.read(on_trial.partner))


def _says_dropped(shadow: Shadow, on_trial: Row) -> bool:
    """Say whether the row on trial gives a result the partner of an earlier value."""
    return len(shadow.catalog.claims[shadow.catalog.family[on_trial.partner.index]]) > 1


def _agrees_anyway(shadow: Shadow, output: Value, on_trial: Row) -> bool:
    """Say whether an output agrees without the row on trial, as a state does that a repeated token keeps."""
    given = {value: read for value, read in shadow.given.items() if value is not on_trial.value}
    tensor = Replay(given).get(output)
    return tensor is not None and choosing.agreeing_row(shadow, output, tensor) is not None


def _is_telling(array: np.ndarray) -> bool:
    """Say whether an agreement proves anything. A small mask, or all zeros or NaN, agrees with too much."""
    with np.errstate(invalid="ignore"):
        if np.isnan(array).all():
            return False
        first = array.flat[0]
        is_varied = bool((array != first).any())
    if is_exact(array.dtype):
        return is_varied and array.size >= _FEWEST_EXACT
    return is_varied or bool(first)
