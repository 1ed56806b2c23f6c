"""Finds the wrong scales of a quantized candidate's activations.

The idea: a wrong scale spoils no op's arithmetic, and a reader that adds the activation to something larger
would pass within int8 limits. So the quantized copy of each aligned activation is measured by itself. It is
wrong if it is clipped, shifted, or far too coarse. Integers that are read with another scale than they were
written with are wrong too.

The invariant: a result's copies give at most one cause, and none if a failing row blames it already.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Iterator

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match import drift
from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.grid_limits import FLOOR, TOO_COARSE, coarseness_of, limit_for
from graphcheck.align.match.grids import Grid, dequantized_copies, step_shown_by
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.quantized import aftermath, copies, grid_rows
from graphcheck.align.quantized.copies import MeasuredCopy
from graphcheck.tensors.trace import Op

_OVER_OTHER_LAYERS = 4  # a quiet sample needs less range in every layer, so only an outlier is a fault
_STEPS_FROM_ONE = 2  # a grid that is meant to end at 1 may miss that by its own rounding


def with_scales(shadow: Shadow, causes: list[Cause]) -> list[Cause]:
    """Return the causes with the wrong scales added, and without those that only follow from another."""
    all_grids = list(shadow.grids.values())
    blamed = {cause.value for cause in causes}
    wrong_scales = [cause for cause in _wrong_scales(shadow, all_grids) if cause.value not in blamed]
    independent = [cause for cause in causes if not aftermath.follows_from_scale(cause, wrong_scales)]

    causes = wrong_scales + independent
    if not causes:
        return []
    for grid in all_grids:
        causes = _joined_if_misread(shadow, grid, causes)
    return aftermath.without_off_range(shadow, causes, all_grids)


def _wrong_scales(shadow: Shadow, all_grids: list[Grid]) -> Iterator[Cause]:
    """Yield a cause for each quantized activation that is clipped, shifted, or far too coarse."""
    of_results = list(_measure_results(shadow))
    known_coarseness = [copy.coarseness for copy in of_results if copy.coarseness]
    usual_coarseness = statistics.median(known_coarseness or [1.0])
    most_coarseness = max(TOO_COARSE, _OVER_OTHER_LAYERS * usual_coarseness)

    measured = [*of_results, *_measure_within_rows(shadow, all_grids), *_measure_forgiven(shadow, all_grids)]
    blamed = set()
    for copy in measured:
        if copy.row.value in blamed:
            continue
        limit = _broken_limit(copy, most_coarseness)
        if limit is None:
            continue
        has_only_drifted = _broken_limit(copies.on_plain_run(shadow, copy), most_coarseness) is None
        if not has_only_drifted:
            blamed.add(copy.row.value)
            yield _cause_of_copy(shadow, copy, limit)


def _broken_limit(copy: MeasuredCopy, most_coarseness: float) -> float | None:
    """Return the limit that a copy's error is over; None for a sound copy."""
    if copy.coarseness > most_coarseness and copy.error > FLOOR:
        error_of_finer_grid = copy.error * TOO_COARSE / copy.coarseness
        return min(copy.limit, error_of_finer_grid)
    return copy.limit if copy.error > copy.limit else None


def _measure_results(shadow: Shadow) -> Iterator[MeasuredCopy]:
    """Measure each agreeing activation in quantized form: its partner if that is one, or else its copies."""
    catalog = shadow.catalog
    for row in shadow.rows.values():
        is_activation = row.value.dynamic and row.value.dtype.is_floating_point
        if not (row.verdict.passed and is_activation):
            continue
        if Op.QUANTIZED in catalog.items[row.partner.index].kind:
            if not _inherits_its_grid(shadow, row):
                yield copies.measure(shadow, row, row.partner)
        elif not grid_rows.is_clipped_next(row):
            for index in _unclaimed_copies(catalog, row.partner.index):
                yield copies.measure(shadow, row, dataclasses.replace(row.partner, index=index))


def _inherits_its_grid(shadow: Shadow, row: Row) -> bool:
    """Say whether a row's partner has a grid that was chosen for its operand, and is measured there."""
    if not drift.is_an_average(row.value):
        return False
    return drift.is_on_its_operands_grid(shadow, row.value, step_shown_by(shadow.catalog.read(row.partner)))


def _unclaimed_copies(catalog: Catalog, source: int) -> Iterator[int]:
    """Yield one readable float copy for each time that a tensor is quantized, unless a row has one."""
    for quantized in catalog.children[source]:
        if Op.QUANTIZES not in catalog.items[quantized].kind:
            continue
        forms = [*dequantized_copies(catalog, quantized), quantized]
        if any(catalog.claimed(index) for index in forms):
            continue
        for index in forms:
            if catalog.readable(index) and catalog.items[index].dtype.kind == "f":
                yield index
                break


def _measure_within_rows(shadow: Shadow, all_grids: list[Grid]) -> Iterator[MeasuredCopy]:
    """Measure the grids of what the reference never holds, such as attention's scores.

    Each is put down to the first row whose span it lies in.
    """
    pending = _grids_without_row(shadow, all_grids)
    if not pending:
        return
    for row in sorted(shadow.rows.values(), key=lambda row: row.value.index):
        if not row.value.dynamic or row.value.step is None:
            continue
        inside, _ = shadow.catalog.span(row.partner.index)
        for index in inside:
            grid = pending.pop(index, None)
            if grid is None or not grid.loss.whole:
                continue
            error = grid.loss.lost / grid.loss.whole
            quietness = max(value.quietness for value in (row.value, *shadow.operands(row.value)))
            coarseness = coarseness_of(grid.step / quietness, grid.operand())
            yield MeasuredCopy(row, row.partner, error, limit=math.inf, coarseness=coarseness)


def _grids_without_row(shadow: Shadow, all_grids: list[Grid]) -> dict[int, Grid]:
    """Return, by their integers, the grids that are the first with their scale and round no row's result."""
    first_by_scale: dict[int, Grid] = {}
    for grid in all_grids:
        first_by_scale.setdefault(grid.scale, grid)

    without_row = {}
    for grid in first_by_scale.values():
        # A grid from 0 to 1 is a softmax's or a sigmoid's, whatever their values are.
        is_unit = grid.low == 0 and abs(grid.high - 1) <= _STEPS_FROM_ONE * grid.step
        if not is_unit and grid_rows.row_rounded_by(shadow, grid) is None:
            without_row[grid.quantized] = grid
    return without_row


def _measure_forgiven(shadow: Shadow, all_grids: list[Grid]) -> Iterator[MeasuredCopy]:
    """Measure the grids that clip too much in rows that passed, and would do so without any other fault.

    A row after a fault is forgiven what its grid clips, though the grid may be a fault of its own.
    """
    if not shadow.faults:
        return
    for grid in all_grids:
        row = grid_rows.row_rounded_by(shadow, grid)
        if row is None or not row.verdict.passed:
            continue
        lost, whole = grid.loss
        if lost > FLOOR * whole:
            limit = limit_for(row.value, shadow.given[row.value]())
            if lost > limit * whole and copies.spoils_plain_run(shadow, grid, row):
                yield MeasuredCopy(row, row.partner, error=lost / whole, limit=limit, coarseness=0.0)


def _joined_if_misread(shadow: Shadow, grid: Grid, causes: list[Cause]) -> list[Cause]:
    """Return the causes with one in place of all that come from reading a grid with another scale.

    Such integers spoil each of their readers, and are one fault.
    """
    misread = grid.misread
    if not misread:
        return causes
    spoiled = []
    for cause in causes:
        holds_a_misread_copy = not grid_rows.tensors_of_span(shadow, cause).isdisjoint(misread)
        if holds_a_misread_copy or grid_rows.feeds(shadow, grid, cause):
            spoiled.append(cause)
    if not spoiled:
        return causes

    row = grid_rows.row_rounded_by(shadow, grid)
    if row is not None and row.verdict.passed and shadow.catalog.readable(misread[0]):
        copy = copies.measure(shadow, row, dataclasses.replace(row.partner, index=misread[0]))
        origin = _cause_of_copy(shadow, copy, FLOOR)
    else:
        origin = min(spoiled, key=lambda cause: cause.position)
    detail = "an activation is dequantized with another scale or zero point than it was quantized with"
    others = [cause for cause in causes if cause not in spoiled]
    return [origin.but(detail=detail), *others]


def _cause_of_copy(shadow: Shadow, copy: MeasuredCopy, limit: float) -> Cause:
    """Return the cause for a wrong quantized copy, at the layer whose result it stands for."""
    value = copy.row.value
    steps = blame.busy_steps(shadow, value) or value.users[:1]  # an input is put down to its first reader
    steps += blame.folded_into(shadow, steps, copy.partner)

    detail = "its quantized copy is wrong: check the activation's scale"
    if copy.coarseness > TOO_COARSE:
        detail += f", which is {copy.coarseness:.0f} times as coarse as this sample needs"
    finding = blame.finding_at(blame.likeliest_first(steps), "value", copy.error, limit, detail)

    # A copy other than the row's partner is a wrong operand: the step is right, and its readers are misled.
    operand = None if copy.partner is copy.row.partner else (value, copy.partner)
    failing_row = Row(value, copy.partner, Judgement(copy.error, limit, passed=False), operand=operand)
    return blame.with_nodes_and_worst(Cause(finding, shadow, value, copy.partner, failing_row))
