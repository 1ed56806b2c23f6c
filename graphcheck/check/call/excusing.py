"""Gathers the proof for an excuse, where an output is over its limit and no layer is at fault."""

from __future__ import annotations

from graphcheck.align.blame import Cause
from graphcheck.check.call.acceptance import APPROXIMATION
from graphcheck.check.call.choices import Choices
from graphcheck.check.call.examination import Examination
from graphcheck.outputs.gauge import Gauge
from graphcheck.reference.replay import Given
from graphcheck.results import Excuse
from graphcheck.verdict import excuses


def excuse_for(seen: Examination, position: int, meant: list[Cause]) -> Excuse | None:
    """Return the excuse of a failing output, given the deviations before it that are `meant`."""
    output, tolerance = seen.outputs[position], seen.tolerance
    if position not in seen.pairs or output.kind not in ("value", "shape", "distribution"):
        return None
    if meant:
        return _by_deviation(seen, position, meant)
    if tolerance.fixed or seen.case.tape.outputs[position].random or _passes_max_error(seen, position):
        return None
    if excuse := _by_rounding(seen, position, {}):
        return excuse
    if seen.case.quick and tolerance.budgeted and output.kind == "value":
        return excuses.derived_input(output.error, tolerance.ruin)
    return None


def budget_for(seen: Examination, position: int, meant: list[Cause]) -> float | None:
    """Return the budget that binds deviations which are meant: `--accept` lifts only the default one."""
    if any(cause.meant == APPROXIMATION for cause in meant):
        return seen.gauge.budget(position)
    return seen.tolerance.max_error


def loss_of(seen: Examination, position: int) -> float:
    """Return what a budget bounds in an output; infinite for one of another shape."""
    output = seen.outputs[position]
    return seen.gauge.loss(position, seen.actual(position)) if output.kind == "value" else output.error


def _passes_max_error(seen: Examination, position: int) -> bool:
    most = seen.tolerance.max_error
    return most is not None and not seen.outputs[position].error <= most


def _by_deviation(seen: Examination, position: int, meant: list[Cause]) -> Excuse | None:
    given = {}
    for cause in meant:
        for place in (cause, *cause.twins):
            assert place.shadow and place.row
            given[place.row.value] = place.shadow.given[place.row.value]
    if not (_agrees(seen, position, given) or _by_rounding(seen, position, given)):
        return None
    layer = meant[0].finding.modules[0] or "the model"
    return excuses.accepted(loss_of(seen, position), budget_for(seen, position, meant), layer)


def _by_rounding(seen: Examination, position: int, given: Given) -> Excuse | None:
    """Return the excuse of an output that differs by flips, or by noise that the model magnifies."""
    alignment = seen.fused or seen.alignment
    assert alignment
    in_float32 = not seen.tolerance.policy.lossy
    choices = Choices.before(seen.case.tape.outputs[position], alignment.shadow, given)
    flips = choices.flips() if choices else None
    if choices and flips and choices.are_near() and _agrees(seen, position, choices.given):
        if seen.case.probe and not seen.case.quick:  # such a probe puts its elements on the edge on purpose
            flips = flips._replace(budget=1.0)
        if excuse := excuses.near_tie(flips, choices.place):
            return excuse
        return excuses.rounding_alone(flips.share, choices.own_share()) if in_float32 else None

    gauge = Gauge.of(seen.case, seen.tolerance, given) if given else seen.gauge
    if not in_float32 or seen.outputs[position].kind != "value" or not gauge.expectation.can_replay(position):
        return None
    return gauge.excuse_by_noise(position, seen.actual(position))


def _agrees(seen: Examination, position: int, given: Given) -> bool:
    """Say whether an output is within its limit once the reference goes on from the given values."""
    following = Gauge.of(seen.case, seen.tolerance, given)
    if not following.expectation.can_replay(position):
        return False
    return following.measure(position, seen.actual(position)).passed
