"""Makes the probes that bring the operands of the tape's ops to their special values."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from graphcheck.check.probes import constants
from graphcheck.check.probes.aiming import aims, integer_search, newton
from graphcheck.check.probes.aiming.aim import Aim, scattered
from graphcheck.check.probes.aiming.chain import Chain
from graphcheck.check.probes.aiming.hazards import hazards_of, peak
from graphcheck.check.probes.allowance import Allowance, work_of
from graphcheck.check.probes.contents import is_binary_mask
from graphcheck.check.probes.probe import Probe, TapeInputs, replacing_on_tape
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.capabilities import Use
from graphcheck.reference.tape import Step, Tape, Value, descendants

_FAR = 1 << 12  # times the sample's values: between the scales at which healthy models agree, and differ
_WHOLE_IN_FLOAT32 = 2**24  # up to here, it holds every whole number
_WHOLE_IN_FLOAT64 = 2**53
_ATTENDS = re.compile("softmax|attention")


class _Priority(NamedTuple):
    """Orders the aims; the least comes first."""

    sweeps_a_table: bool  # which takes many probes
    turn: int  # among the calls of its line
    is_unnamed: bool  # the model does not hold its number


class _PlannedAim(NamedTuple):
    priority: _Priority
    step: Step
    aim: Aim


def probes(
    runner: ProbeRunner, allowance: Allowance, generator: torch.Generator, *, in_range: bool
) -> Iterator[Probe]:
    """Yield the probes at the candidate's own bounds, and then those for the aims of the tape's steps.

    If they must stay `in_range`, as at low precision, only the aims of small integers are left.
    """
    tape = runner.first.tape
    work = work_of(tape.steps)
    plan = _plan(tape, runner.reference.subject.module)
    if in_range:
        plan = [planned for planned in plan if _is_of_small_integers(planned.aim)]
    else:
        yield from _at_candidate_bounds(tape, runner.candidate, allowance, generator)

    for _, step, aim in plan:
        if not allowance.admits(work):
            continue
        name = f"{aim.what} for {step.name} in {step.site.place}"
        for inputs in _inputs_for(aim, allowance, generator):
            hazards = hazards_of(tape, inputs)
            if hazards.has_huge_count or not allowance.buy_probe(work):
                continue
            degenerate = hazards.overflows or _is_far_fetched(aim, inputs) or _may_mask_all(step, aim)
            yield Probe(name, replacing_on_tape(inputs), degenerate=degenerate, in_range=in_range)


def _plan(tape: Tape, model: Any) -> list[_PlannedAim]:
    """Return each distinct aim once, those of each line's first call before those of its repeats."""
    plan = []
    known = set()
    turns: collections.Counter[object] = collections.Counter()
    for step in tape.steps:
        for aim in aims.of(step, model):
            if (aim.operands, aim.what) in known:
                continue
            known.add((aim.operands, aim.what))
            aim_of_line = (step.site.running_line, step.op, aim.what)
            turns[aim_of_line] += 1
            priority = _Priority(
                sweeps_a_table=isinstance(aim.marks, range), turn=turns[aim_of_line], is_unnamed=not aim.named
            )
            plan.append(_PlannedAim(priority, step, aim))
    return sorted(plan, key=lambda planned: planned.priority)


def _is_of_small_integers(aim: Aim) -> bool:
    return not aim.operands[0].dtype.is_floating_point and not aim.spread


def _inputs_for(aim: Aim, allowance: Allowance, generator: torch.Generator) -> Iterator[TapeInputs]:
    """Yield the inputs that come near an aim: other floats first, and then other integers."""
    chain = Chain(aim, allowance)
    with torch.no_grad():
        on_sample = chain.read({})
    if on_sample is None or not on_sample.numel():
        return
    yield from newton.inputs_for(chain, on_sample, generator)
    yield from integer_search.inputs_for(chain, on_sample, generator)


def _is_far_fetched(aim: Aim, inputs: TapeInputs) -> bool:
    """Say whether inputs are of quite another size than the sample's, which strains a healthy model too."""
    if aim.named:
        return False
    return any(_is_far_from_sample(value, tensor) for value, tensor in inputs.items())


def _is_far_from_sample(value: Value, tensor: torch.Tensor) -> bool:
    sample_peak = peak(value.data)
    if value.dtype.is_floating_point:
        return peak(tensor) > _FAR * max(sample_peak, 1)
    return peak(tensor) > _WHOLE_IN_FLOAT64 and sample_peak < _WHOLE_IN_FLOAT32


def _may_mask_all(step: Step, aim: Aim) -> bool:
    """Say whether an aim may make a mask that hides everything from an attention.

    Healthy runtimes differ on attention to nothing, and a comparison may be what makes its mask.
    """
    is_a_comparison = bool(step.outputs) and step.outputs[0].dtype == torch.bool
    if aim.all_on is None or not is_a_comparison:
        return False
    return any(value.step and _ATTENDS.search(value.step.name) for value in descendants(step.outputs[0]))


# The bounds that only the candidate has.


def _at_candidate_bounds(
    tape: Tape, candidate: Runnable, allowance: Allowance, generator: torch.Generator
) -> Iterator[Probe]:
    """Yield inputs that lie at and past each such bound themselves, as it belongs to no known operand."""
    floats = [value for value in tape.inputs if _holds_free_floats(value)]
    if not floats:
        return
    work = work_of(tape.steps)
    for bound in _bounds_only_in_candidate(tape, candidate):
        marks = [bound * times for times in (1, 2, 1 / 2, 1 + aims.NEAR, 1 - aims.NEAR)]
        inputs_by_place = {
            "at": {value: scattered(value.data, marks, generator) for value in floats},
            "past": {value: value.data * (2 * bound) for value in floats},
            "far past": {value: value.data * (16 * bound) for value in floats},
        }
        for place, inputs in inputs_by_place.items():
            hazards = hazards_of(tape, inputs)
            if hazards.has_huge_count or not allowance.buy_probe(work):
                continue
            name = f"values {place} the {candidate.interface.noun}'s bound {bound:g}"
            yield Probe(name, replacing_on_tape(inputs), degenerate=hazards.overflows, in_range=False)


def _holds_free_floats(value: Value) -> bool:
    if not value.dtype.is_floating_point or value.opaque or not value.size:
        return False
    return not is_binary_mask(value.data)


def _bounds_only_in_candidate(tape: Tape, candidate: Runnable) -> list[float]:
    """Return the candidate's float bounds that are no argument of any step of the model's."""
    in_model: set[float] = set()
    for step in tape.steps:
        in_model.update(_as_float32(number) for number in constants.of_call(step))
    bounds: list[float] = []
    for bound in constants.of_candidate(candidate, Use.BOUND):
        if isinstance(bound, float) and bound not in in_model and 0 < abs(bound) < _WHOLE_IN_FLOAT32:
            bounds.append(bound)
    return bounds


def _as_float32(number: float) -> float:
    return float(torch.tensor(float(number)))
