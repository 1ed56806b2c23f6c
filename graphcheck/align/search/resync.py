"""Finds the faults: pairs that disagree, but after which the two sides agree again.

A result without a partner is no fault, since folded and fused ops leave many. It becomes one when adopting
some candidate in its place makes later results match, which merely widening the gate would never show.

So the search sweeps until the matching stalls or ends. It then puts the suspects of each lone result on
trial, in execution order, adopts the first pair that is borne out, and sweeps on from there. Only when
nothing is borne out does it fall back on a pair that is merely near, and last on an output as it is.

The invariant: a faulty partner is adopted just as a sound one is, and a failed trial is taken back. So each
row after a fault still shows that layer's own error, and none is blamed for what it inherited.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.search import confirming, random_partners, trial
from graphcheck.align.search.placing import FaultPlacer, final_row
from graphcheck.align.search.resemblance import CLOSE, Suspect
from graphcheck.align.search.suspects import LoneResult, lineup_for
from graphcheck.align.search.tape_queries import count_graph_products
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Site, Step, Value
from graphcheck.results import Gap
from graphcheck.tensors.trace import Op

MAX_FAULTS = 32  # nobody reads more, and each costs a search
STOPPED = Gap("the later layers", f"the search stopped after {MAX_FAULTS} faults")
_WIDESPREAD = 6  # so many faults, and more than there are sound products, point to one cause for all
_MAY_BE_FOLDED = 12  # a lone result further back than so many has had its chance to be a folded one
_SHORT_SPAN = 2  # busy steps; after so few, a tensor of another shape is plausibly the same layer's

# Says whether a faulty row is one that the user accepts.
Meant = Callable[[Shadow, Row], bool]


def align(
    shadow: Shadow, *, patient: bool = True, meant: Meant | None = None, outputs_agree: bool = False
) -> bool:
    """Align the whole run, and say whether that reached the end.

    It gives up after `MAX_FAULTS` faults or, unless `patient`, as soon as faults are widespread. Those that
    are `meant` do not count. Where the `outputs_agree`, a stall is only a stretch that the candidate computes
    in its own way. The sweep then runs on, so that no tensor of a later layer is mistaken for a faulty one.
    """

    @functools.cache
    def counts(fault: Row) -> bool:
        return meant is None or not meant(shadow, fault)

    search = _FaultSearch(shadow, stall=math.inf if outputs_agree else trial.STALL)
    position_of = {step: position for position, step in enumerate(shadow.steps)}
    row = search.mend_next_break(start=0)
    while row is not None:
        faults = sum(counts(fault) for fault in shadow.faults)
        if faults >= MAX_FAULTS:
            return False
        if not patient and faults >= _WIDESPREAD and faults > sound_products(shadow):
            return False
        assert row.value.step is not None
        row = search.mend_next_break(start=position_of[row.value.step])
    shadow.searched = True
    return True


def sound_products(shadow: Shadow) -> int:
    """Count the convolutions and matrix products that lie in an agreeing row."""
    agreeing = [value for value, row in shadow.rows.items() if row.verdict.passed]
    return sum(step.outputs[0].dynamic and kinds.is_product(step) for step in shadow.span(*agreeing))


class _FaultSearch:
    """One search of one alignment. A method that returns a row has adopted it."""

    def __init__(self, shadow: Shadow, *, stall: float) -> None:
        self._shadow = shadow
        self._stall = stall  # lone results in a row, after which the sweep stops to look for a fault
        self._placer = FaultPlacer(shadow)
        self._effort = confirming.Effort(len(shadow.steps))
        # A value is tried again only once its roots have changed.
        self._tried: set[tuple[Value, frozenset[int]]] = set()
        self._unconfirmed: dict[Value, Suspect] = {}  # plausible pairs that nothing bore out

    def mend_next_break(self, start: int) -> Row | None:
        """Sweep on from `start`, and adopt the first pair that mends a break; None when none is left."""
        shadow = self._shadow
        self._effort.renew()
        stall = self._stall
        for position, missed in shadow.sweep(start):
            if missed >= stall:
                stall *= 2
                lone_values = _lone_values(shadow, shadow.steps[: position + 1])
                row = self._mend_any(lone_values[:-_MAY_BE_FOLDED])
                if row is not None:
                    return row
        return (
            self._mend_any(_lone_values(shadow, shadow.steps))
            or self._mend_loop_end()
            or self._take_unconfirmed_pair()
            or self._take_lone_output()
        )

    def _mend_any(self, lone_values: list[Value]) -> Row | None:
        """Return the row of the first of these values for which a suspect is accepted."""
        shadow = self._shadow
        unsettled = _unsettled_values(shadow)
        replay = Replay(shadow.given)
        for value in lone_values:
            if self._effort.is_exhausted:
                break
            situation = (value, shadow.roots(value))
            if situation in self._tried:
                continue
            self._tried.add(situation)
            self._unconfirmed.pop(value, None)

            lineup = lineup_for(shadow, value, replay, unsettled=value in unsettled)
            if lineup is None:
                continue
            suspects = lineup.suspects
            if not self._effort.allows_any_suspect:
                suspects = [suspect for suspect in suspects if suspect.near]
            if not suspects:
                continue
            row = self._mend(lineup.lone, suspects)
            if row is not None:
                return row
        return None

    def _mend(self, lone: LoneResult, suspects: list[Suspect]) -> Row | None:
        """Return the row of one lone result, if a suspect is borne out or needs no bearing out."""
        confirmation = confirming.confirm(self._shadow, lone, suspects, self._effort)
        if confirmation.is_folded:
            return None
        if lone.is_drawn:
            return self._mend_draw(lone, confirmation.row)
        if confirmation.row is not None:
            return self._placer.adopt(confirmation.row, lone.array)
        if lone.unsettled:
            return self._keep_or_take_unconfirmed(lone, suspects)
        return None

    def _mend_draw(self, lone: LoneResult, confirmed: Row | None) -> Row | None:
        """Return the row of a random result, judged by its distribution."""
        shadow = self._shadow
        row = confirmed
        if row is None:
            partner = random_partners.same_draw(shadow, lone.value)
            if partner is None:
                return None
            row = Row(lone.value, partner, shadow.judge(lone.value, lone.array, partner))
        return self._placer.adopt(random_partners.judged(shadow, row, lone.array), lone.array)

    def _keep_or_take_unconfirmed(self, lone: LoneResult, suspects: list[Suspect]) -> Row | None:
        """Keep the best suspect as a last resort, and take it now if it plainly is the same layer."""
        shadow = self._shadow
        suspect = _first_plausible(shadow, lone, suspects)
        if suspect is None:
            return None
        self._unconfirmed[lone.value] = suspect
        if suspect.gap < CLOSE and _did_the_same_work(shadow, lone.steps, suspect.partner):
            row = final_row(shadow, lone.value, lone.tensor, suspect.partner)
            return self._placer.adopt(row, lone.array)
        return None

    def _mend_loop_end(self) -> Row | None:
        """Try each line's last result as an earlier one of that line, as an unrolled loop may stop early."""
        shadow = self._shadow
        unsettled = _unsettled_values(shadow)
        for value, earlier in _last_results_with_paired_ones(shadow).items():
            may_be_cut_off = value in unsettled and value.shape == earlier.value.shape
            if not may_be_cut_off or not shadow.seeks_partner(value):
                continue
            tensor = Replay(shadow.given).get(value)
            if tensor is None:
                continue
            lone = LoneResult(value, tensor, sampling.plain(tensor), shadow.span(value), unsettled=True)
            row = self._mend(lone, [Suspect(earlier.partner, math.inf, near=False)])
            if row is not None:
                return row
        return None

    def _take_unconfirmed_pair(self) -> Row | None:
        """Take the partner of the first unconfirmed pair, for the value that is nearest to it."""
        shadow = self._shadow
        unsettled = _unsettled_values(shadow)
        still_open = {}
        for value, suspect in self._unconfirmed.items():
            is_lone = value in unsettled and value not in shadow.rows
            if is_lone and not shadow.catalog.claimed(suspect.partner.index):
                still_open[value] = suspect
        if not still_open:
            return None

        first = min(still_open, key=lambda value: value.index)
        partner = still_open[first].partner
        rivals = [value for value, suspect in still_open.items() if suspect.partner == partner]
        nearest = min(rivals, key=lambda value: still_open[value].gap)
        tensor = Replay(shadow.given).get(nearest)
        if tensor is None:
            return None
        return self._placer.adopt(final_row(shadow, nearest, tensor, partner), sampling.plain(tensor))

    def _take_lone_output(self) -> Row | None:
        """Take the first lone output as it is, with a row that is not sure where in its span the fault is."""
        shadow = self._shadow
        catalog = shadow.catalog
        for value, index in shadow.outputs.items():
            if value in shadow.rows:
                continue
            tensor = Replay(shadow.given).get(value)
            if tensor is None:
                continue
            array = sampling.plain(tensor)
            shape = array.shape if catalog.fits(index, array.shape) else catalog.items[index].shape
            row = final_row(shadow, value, tensor, Partner(index, shape), sure=False)
            if row.kind == "value" and any(step.draws for step in shadow.span(value)):
                row = random_partners.judged(shadow, row, array)
            return self._placer.adopt(row, array)
        return None


def _lone_values(shadow: Shadow, steps: list[Step]) -> list[Value]:
    """Return the results of these steps that still seek a partner, in execution order."""
    lone_values = []
    for step in steps:
        lone_values += [value for value in step.outputs if shadow.seeks_partner(value)]
    return lone_values


def _unsettled_values(shadow: Shadow) -> set[Value]:
    """Return the values that lead to an output with no pair on the way."""
    outputs = shadow.outputs or shadow.tape.outputs
    lone_outputs = [value for value in outputs if value not in shadow.rows]
    unsettled: set[Value] = set()
    for step in shadow.span(*lone_outputs):
        unsettled.update(step.outputs)
    return unsettled


def _last_results_with_paired_ones(shadow: Shadow) -> dict[Value, Row]:
    """Return the last result of each op on each source line, with the last row that this op and line have."""
    last_results: dict[tuple[Site, str], Value] = {}
    last_rows: dict[tuple[Site, str], Row] = {}
    for step in shadow.steps:
        if not step.outputs or not step.outputs[0].dynamic:
            continue
        line = (step.site, step.op)
        result = step.outputs[0]
        if not step.moves:
            last_results[line] = result
        if result in shadow.rows:
            last_rows[line] = shadow.rows[result]
    return {result: last_rows[line] for line, result in last_results.items() if line in last_rows}


def _first_plausible(shadow: Shadow, lone: LoneResult, suspects: list[Suspect]) -> Suspect | None:
    """Return the first unclaimed suspect that is near, or that has another shape after a short span."""
    busy_steps = sum(step.outputs[0].dynamic and not step.moves for step in lone.steps)
    is_short = shadow.catalog.has_graph and busy_steps <= _SHORT_SPAN
    for suspect in suspects:
        is_resized = suspect.partner.shape != lone.array.shape
        is_plausible = suspect.near or (is_short and is_resized)
        if is_plausible and not shadow.catalog.claimed(suspect.partner.index):
            return suspect
    return None


def _did_the_same_work(shadow: Shadow, steps: list[Step], partner: Partner) -> bool:
    """Say whether both sides visibly ran as many products, so that a near pair is no accident."""
    catalog = shadow.catalog
    if not catalog.has_graph or any(Op.BRANCHES in kind for kind in catalog.kinds(partner.index)):
        return False
    return count_graph_products(steps) == catalog.count_products(partner.index)
