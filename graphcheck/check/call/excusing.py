"""Gathers the proof for an excuse, where an output is over its limit and no layer is at fault.

The proof is mostly a replay: the reference goes on from some of the candidate's values, those of a deviation
that is meant or of a choice that flipped, and the output must then agree. Whether the proof is enough is
decided in `verdict/excuses.py`.
"""

from __future__ import annotations

from graphcheck.align.blame import Cause
from graphcheck.check.call.acceptance import APPROXIMATION
from graphcheck.check.call.choices import Choices
from graphcheck.check.call.examination import Examination
from graphcheck.outputs.gauge import Gauge
from graphcheck.reference.replay import Given
from graphcheck.results import Excuse
from graphcheck.verdict import excuses
from graphcheck.verdict.excuses import Flips

_EXCUSABLE_KINDS = ("value", "shape", "distribution")


def excuse_for(seen: Examination, position: int, meant: list[Cause]) -> Excuse | None:
    """Return the excuse of a failing output, given the deviations before it that are `meant`."""
    output = seen.outputs[position]
    if position not in seen.pairs or output.kind not in _EXCUSABLE_KINDS:
        return None
    if meant:
        return _excuse_by_deviation(seen, position, meant)

    is_random = seen.case.tape.outputs[position].random
    if seen.tolerance.fixed or is_random or _exceeds_max_error(seen, position):
        return None
    excuse = _excuse_by_rounding(seen, position, given={})
    if excuse:
        return excuse
    if seen.case.quick and seen.tolerance.budgeted and output.kind == "value":
        return excuses.derived_input(output.error, seen.tolerance.ruin)
    return None


def budget_for(seen: Examination, position: int, meant: list[Cause]) -> float | None:
    """Return the budget that binds deviations which are meant: `--accept` lifts only the default one."""
    if any(cause.meant == APPROXIMATION for cause in meant):
        return seen.gauge.budget(position)
    return seen.tolerance.max_error


def loss_of(seen: Examination, position: int) -> float:
    """Return what a budget bounds in an output; infinite for one of another shape."""
    output = seen.outputs[position]
    if output.kind == "value":
        return seen.gauge.loss(position, seen.actual(position))
    return output.error


def _exceeds_max_error(seen: Examination, position: int) -> bool:
    max_error = seen.tolerance.max_error
    # Written this way round so that a NaN exceeds it.
    return max_error is not None and not seen.outputs[position].error <= max_error


def _excuse_by_deviation(seen: Examination, position: int, meant: list[Cause]) -> Excuse | None:
    """Return the excuse of an output that differs only by the deviations that are meant, and by rounding."""
    given = _candidate_values_at(meant)
    is_explained = _agrees_from(seen, position, given) or _excuse_by_rounding(seen, position, given)
    if not is_explained:
        return None
    layer = meant[0].finding.modules[0] or "the model"
    return excuses.accepted(loss_of(seen, position), budget_for(seen, position, meant), layer)


def _candidate_values_at(causes: list[Cause]) -> Given:
    """Return what the candidate has at each layer that these causes stand for."""
    given = {}
    for cause in causes:
        for occurrence in cause.occurrences:
            assert occurrence.shadow and occurrence.row
            value = occurrence.row.value
            given[value] = occurrence.shadow.given[value]
    return given


def _excuse_by_rounding(seen: Examination, position: int, given: Given) -> Excuse | None:
    """Return the excuse of an output that differs by flips, or by noise that the model magnifies."""
    alignment = seen.fused or seen.alignment
    assert alignment
    choices = Choices.before(seen.case.tape.outputs[position], alignment.shadow, given)
    if choices:
        flips = choices.flips()
        if flips and choices.are_near() and _agrees_from(seen, position, choices.given):
            return _excuse_by_flips(seen, choices, flips)
    return _excuse_by_noise(seen, position, given)


def _excuse_by_flips(seen: Examination, choices: Choices, flips: Flips) -> Excuse | None:
    """Return the excuse of an output that is shown to differ by these flips alone."""
    is_thorough_probe = seen.case.probe and not seen.case.quick
    if is_thorough_probe:  # it puts its elements on the edge on purpose, so all of them may flip
        flips = flips._replace(budget=1.0)
    excuse = excuses.near_tie(flips, choices.place)
    if excuse:
        return excuse
    if seen.tolerance.policy.lossy:
        return None
    return excuses.rounding_alone(flips.share, choices.own_share())


def _excuse_by_noise(seen: Examination, position: int, given: Given) -> Excuse | None:
    """Return the excuse of a float32 output that the model's own rounding moves as far."""
    if seen.tolerance.policy.lossy or seen.outputs[position].kind != "value":
        return None
    gauge = Gauge.of(seen.case, seen.tolerance, given) if given else seen.gauge
    if not gauge.expectation.can_replay(position):
        return None
    return gauge.excuse_by_noise(position, seen.actual(position))


def _agrees_from(seen: Examination, position: int, given: Given) -> bool:
    """Say whether an output is within its limit once the reference goes on from the given values."""
    gauge = Gauge.of(seen.case, seen.tolerance, given)
    if not gauge.expectation.can_replay(position):
        return False
    return gauge.measure(position, seen.actual(position)).passed
