"""Probes that bring the operands of the tape's ops to their special values."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator
from typing import Any

import torch

from graphcheck.check.probes import aims, constants
from graphcheck.check.probes.aims import Aim
from graphcheck.check.probes.probe import (
    LARGEST_COUNT,
    Allowance,
    Probe,
    counts_of,
    is_mask,
    is_whole,
    peak,
    replacing,
    work_of,
)
from graphcheck.check.probes.reaching import Chain, Inputs, scattered
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.capabilities import Use
from graphcheck.reference.replay import Replay, ReplayMode
from graphcheck.reference.tape import Step, Tape, Value, descendants

_FAR = 1 << 12  # times the sample's values: between the scales at which healthy models agree, and differ
_WHOLE_IN_FLOAT32, _WHOLE_IN_FLOAT64 = 2**24, 2**53
_MAY_OVERFLOW = re.compile(r"^(r?sub|add|mul|pow|neg|abs|(cum)?(sum|prod)|b?mm|dot|to_copy)$")


def derived(
    tape: Tape,
    model: Any,
    candidate: Runnable,
    allowance: Allowance,
    generator: torch.Generator,
    *,
    in_range: bool,
) -> Iterator[Probe]:
    """Yield the probes of each line's first call before its repeats'; `in_range` ones change integers."""
    work, planned = work_of(tape.steps), _planned(tape, model)
    if in_range:
        planned = [(step, aim) for step, aim in planned if _is_index(aim)]
    else:
        yield from _of_candidate(tape, candidate, allowance, generator)
    for step, aim in planned:
        for inputs in Chain(aim, allowance, generator).inputs() if allowance.admits(work) else ():
            watch = _Watch.over(tape, inputs)
            if not watch.too_many and allowance.admits(work):
                allowance.tried(work)
                lenient = watch.overflows or _is_far_fetched(aim, inputs) or _may_mask_all(step, aim)
                name = f"{aim.what} for {step.name} in {step.site.module or 'the model'}"
                yield Probe(
                    name, replacing({v.name: tensor for v, tensor in inputs.items()}), lenient, in_range
                )


def _planned(tape: Tape, model: Any) -> list[tuple[Step, Aim]]:
    turns: collections.Counter[object] = collections.Counter()
    ranked: dict[object, tuple[tuple[bool, int, bool], Step, Aim]] = {}
    for step in tape.steps:
        for aim in aims.of(step, model):
            if (key := (aim.operands, aim.what)) not in ranked:
                turns[line := (step.site.source, step.op, aim.what)] += 1
                sweeps = isinstance(aim.marks, range)  # many probes, so they come last
                ranked[key] = (sweeps, turns[line], not aim.named), step, aim
    return [(step, aim) for _, step, aim in sorted(ranked.values(), key=lambda entry: entry[0])]


def _of_candidate(
    tape: Tape, candidate: Runnable, allowance: Allowance, generator: torch.Generator
) -> Iterator[Probe]:
    """A bound that only the graph has belongs to no known operand, so the inputs go to it and past it."""
    own = {float(torch.tensor(float(number))) for step in tape.steps for number in constants.of_call(step)}
    free = [
        v
        for v in tape.inputs
        if v.dtype.is_floating_point and not v.opaque and v.size and not is_mask(v.data)
    ]
    bounds = [
        b
        for b in constants.of_candidate(candidate, Use.BOUND)
        if b not in own and 0 < abs(b) < _WHOLE_IN_FLOAT32
    ]
    work = work_of(tape.steps)
    for bound in (bound for bound in bounds if free and isinstance(bound, float)):
        marks = [bound * times for times in (1, 2, 1 / 2, 1 + aims.NEAR, 1 - aims.NEAR)]
        at = {v: scattered(v.data, marks, generator) for v in free}
        scaled = ({v: v.data * (times * bound) for v in free} for times in (2, 16))
        for word, inputs in zip(("at", "past", "far past"), (at, *scaled), strict=True):
            watch = _Watch.over(tape, inputs)
            if not watch.too_many and allowance.admits(work):
                allowance.tried(work)
                change = replacing({value.name: tensor for value, tensor in inputs.items()})
                yield Probe(f"values {word} the graph's bound {bound:g}", change, watch.overflows, False)


def _is_index(aim: Aim) -> bool:
    return not aim.operands[0].dtype.is_floating_point and not aim.spread


def _is_far_fetched(aim: Aim, inputs: Inputs) -> bool:
    """Inputs of quite another size than the sample's strain the other layers of a healthy model too."""

    def is_far(value: Value, tensor: torch.Tensor) -> bool:
        before, now = peak(value.data), peak(tensor)
        if value.dtype.is_floating_point:
            return now > _FAR * max(before, 1)
        return now > _WHOLE_IN_FLOAT64 and before < _WHOLE_IN_FLOAT32

    return not aim.named and any(is_far(*pair) for pair in inputs.items())


def _may_mask_all(step: Step, aim: Aim) -> bool:
    """Healthy runtimes differ on attention to nothing, and a comparison may be what makes its mask."""
    if not step.outputs or step.outputs[0].dtype != torch.bool:
        return False
    after = descendants(step.outputs[0])
    return aim.every is not None and any(
        v.step and re.search("softmax|attention", v.step.name) for v in after
    )


class _Watch(ReplayMode):
    """Replays the integer steps of a probe, before the model itself may hang on it."""

    too_many = False  # a size or a count is far larger than on the sample
    overflows = False  # an integer does not fit its type, and then no result is the right one

    @classmethod
    def over(cls, tape: Tape, inputs: Inputs) -> _Watch:
        watch, given = cls(), {value: lambda t=tensor: t for value, tensor in inputs.items()}
        counts = [value for step in tape.steps for value in counts_of(step)]
        made = [
            v
            for s in tape.steps
            if _MAY_OVERFLOW.match(s.name)
            for v in s.outputs
            if v.dynamic and is_whole(v)
        ]
        for count in counts:  # one by one, as a later one may come from a step that an earlier one sizes
            new, old = Replay(given).get(count), Replay().get(count)
            if new is not None and old is not None and peak(new) > max(LARGEST_COUNT, 2 * peak(old)):
                watch.too_many = True
                return watch
        Replay(given, watch).get_all(made)
        return watch

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        if _MAY_OVERFLOW.match(step.name) and step.call and is_whole(result := step.outputs[0]):
            wide = [tensor.double() for tensor in tensors]
            true = (wide if step.name == "to_copy" else step.run(wide, True))[0]
            limits = torch.iinfo(result.dtype)
            # Narrow integers wrap round by definition, and a cast from a float does not.
            undefined = result.dtype == torch.int64 or tensors[0].is_floating_point()
            self.overflows |= undefined and not bool(
                ((true > limits.min - 1) & (true < limits.max + 1.0)).all()
            )
        return step.run(tensors, False)
