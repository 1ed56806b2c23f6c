"""Puts the suspects for one result on trial, and picks the one that later layers bear out best."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphcheck.align.match import folding
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.search import trial
from graphcheck.align.search.resemblance import CLOSE, Suspect
from graphcheck.align.search.suspects import LoneResult
from graphcheck.align.search.tape_queries import count_graph_products

# Between two faults, trials may run so many steps, and the whole tape so many times besides.
_EFFORT_STEPS = 1000
_EFFORT_RUNS = 6
_CALIBRATION_RUNS = 3  # of its span, which a measured limit costs
_CHEAP_SIZE = 4096  # a result this small is calibrated in less time than its step takes to dispatch
_AT_ONCE = 1  # steps after which the true partner is borne out


class Effort:
    """The steps that trials may still run before the next fault is found.

    Once they are spent, as many again go to near suspects only.
    """

    def __init__(self, tape_length: int) -> None:
        self._allowance = _EFFORT_STEPS + _EFFORT_RUNS * tape_length
        self._spent = 0

    def renew(self) -> None:
        """Start counting afresh."""
        self._spent = 0

    def spend(self, steps: int) -> None:
        """Count steps that were run."""
        self._spent += steps

    @property
    def allows_any_suspect(self) -> bool:
        """Whether suspects that are not near are still worth a trial."""
        return self._spent < self._allowance

    @property
    def is_exhausted(self) -> bool:
        """Whether not even near suspects are."""
        return self._spent >= 2 * self._allowance


class Confirmation(NamedTuple):
    """What the trials of one result's suspects came to."""

    row: Row | None = None  # the pair that was borne out
    is_folded: bool = False  # a suspect belongs to a later step, so the result has no partner to look for


class _BorneOut(NamedTuple):
    """A pair that a trial confirmed."""

    row: Row
    rank: int  # lower is better


def confirm(shadow: Shadow, lone: LoneResult, suspects: list[Suspect], effort: Effort) -> Confirmation:
    """Try the suspects in their order, and return the pair that is best borne out, without adopting it."""
    confirmed: list[_BorneOut] = []
    for position, suspect in enumerate(suspects):
        if confirmed and not lone.is_drawn and _lies_past(shadow, lone, suspect, confirmed[0].row):
            continue
        if suspect.near and folding.belongs_to_next(
            shadow, lone.value, lone.tensor, suspect.partner, suspect.gap
        ):
            return Confirmation(is_folded=True)
        if folding.gave_its_weights_away(shadow, lone.value, lone.array, suspect.partner):
            return Confirmation(is_folded=True)
        row = _judged_row(shadow, lone, suspect, effort, is_likeliest=position == 0)
        steps_taken = _steps_until_borne_out(shadow, lone, suspect, row, effort)
        if steps_taken is None:
            continue
        if lone.is_drawn:  # a decomposed draw holds several tensors that one step bears out
            confirmed.append(_ranked_by_sweep(shadow, row))
            continue
        confirmed.append(_BorneOut(row, rank=steps_taken))
        # Wide limits confirm a near miss too, a few layers on; the true partner is confirmed at once.
        if steps_taken <= _AT_ONCE or not shadow.tolerance.policy.lossy:
            break

    if not confirmed:
        return Confirmation()
    if len(confirmed) > 1 and not lone.is_drawn and not shadow.catalog.has_graph:
        # With no graph to rule it out, a later block's sum is borne out at once, by that block's ReLU.
        confirmed.sort(key=lambda pair: pair.rank)
        confirmed = [_ranked_by_sweep(shadow, pair.row) for pair in confirmed]
    return Confirmation(min(confirmed, key=lambda pair: pair.rank).row)


def _lies_past(shadow: Shadow, lone: LoneResult, suspect: Suspect, borne_out: Row) -> bool:
    """Say whether a suspect has more products than the result, where one with just as many is borne out.

    A later sum is borne out at once, by its own ReLU. The true partner takes longer if it has a ReLU fused.
    """
    catalog = shadow.catalog
    own_products = count_graph_products(lone.steps)
    is_in_place = catalog.has_graph and catalog.count_products(borne_out.partner.index) == own_products
    return is_in_place and catalog.count_products(suspect.partner.index) > own_products


def _judged_row(
    shadow: Shadow, lone: LoneResult, suspect: Suspect, effort: Effort, *, is_likeliest: bool
) -> Row:
    """Return a suspect's row, with a measured limit where that is worth its cost."""
    may_pass = not shadow.catalog.claimed(suspect.partner.index) and not lone.is_drawn
    is_likely_or_cheap = suspect.near or is_likeliest or lone.array.size <= _CHEAP_SIZE
    calibrate_below = 0.0
    if may_pass and is_likely_or_cheap:
        calibrate_below = math.inf
        effort.spend(len(lone.steps) * _CALIBRATION_RUNS)
    verdict = shadow.judge(lone.value, lone.array, suspect.partner, calibrate_below=calibrate_below)
    return Row(lone.value, suspect.partner, verdict)


def _steps_until_borne_out(
    shadow: Shadow, lone: LoneResult, suspect: Suspect, row: Row, effort: Effort
) -> int | None:
    """Return after how many steps a suspect's row is borne out; None if it never is."""
    is_taken = shadow.catalog.claimed(suspect.partner.index)
    if row.verdict.passed:
        if is_taken:
            return None
        # A limit wide enough to pass a stranger is no evidence that this is the partner.
        if row.verdict.error < CLOSE or suspect.near:
            return 0

    result = trial.attempt(shadow, row, unsettled=lone.unsettled)
    effort.spend(result.cost)
    if result.agreed_after is not None:
        return result.agreed_after
    # A near pair that later layers wash out is a fault too, though no output shows it.
    spares_later_rows = not (result.broke or result.worsened or result.is_cut_short)
    is_washed_out = suspect.near and not is_taken and not lone.unsettled and spares_later_rows
    return trial.MOST_STEPS if is_washed_out else None


def _ranked_by_sweep(shadow: Shadow, row: Row) -> _BorneOut:
    """Return a pair that ranks the better, the more later results agree after it."""
    return _BorneOut(row, rank=-trial.count_agreeing_after(shadow, row))
