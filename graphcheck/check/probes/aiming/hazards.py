"""Replays the integer steps of a probe, before the model itself may hang on it or overflow.

A search for an aim knows nothing of what else its inputs do. They may also set a size or the length of a
loop, or make an integer that does not fit its type.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from graphcheck.check.probes.allowance import LARGEST_COUNT
from graphcheck.check.probes.contents import holds_integers
from graphcheck.check.probes.probe import TapeInputs
from graphcheck.reference.replay import Given, Replay, ReplayMode
from graphcheck.reference.tape import Step, Tape, Value

_COUNTING = ("local_scalar_dense", "repeat_interleave", "bincount", "pack_padded_sequence")
_MAY_OVERFLOW = re.compile(r"^(r?sub|add|mul|pow|neg|abs|(cum)?(sum|prod)|b?mm|dot|to_copy)$")
_MOST_TIMES_THE_COUNT = 2  # of the sample's, where that is large already


class Hazards(NamedTuple):
    """What some inputs would do to the model."""

    has_huge_count: bool = False  # a size or a count is far larger than on the sample
    overflows: bool = False  # an integer does not fit its type, and then no result is the right one


def hazards_of(tape: Tape, inputs: TapeInputs) -> Hazards:
    """Return what these inputs would do. With a huge count, overflows are not looked for."""
    given = {value: _returning(tensor) for value, tensor in inputs.items()}
    if _has_huge_count(tape, given):
        return Hazards(has_huge_count=True)
    return Hazards(overflows=_overflows(tape, given))


def counts_of(step: Step) -> list[Value]:
    """Return the operands of a step that may become a size, or the length of a loop."""
    if step.name not in _COUNTING:
        return []
    return [value for value in step.inputs if value.dynamic and holds_integers(value)]


def peak(tensor: torch.Tensor) -> float:
    """Return the largest finite magnitude in a tensor; 0 if it has none."""
    if not tensor.numel():
        return 0.0
    return float(tensor.detach().double().abs().nan_to_num(posinf=0).max())


def _returning(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: tensor


def _has_huge_count(tape: Tape, given: Given) -> bool:
    for step in tape.steps:
        for count in counts_of(step):  # one by one, as a later one may come from a step that an earlier sizes
            on_probe = Replay(given).get(count)
            on_sample = Replay().get(count)
            if on_probe is None or on_sample is None:
                continue
            if peak(on_probe) > max(LARGEST_COUNT, _MOST_TIMES_THE_COUNT * peak(on_sample)):
                return True
    return False


def _overflows(tape: Tape, given: Given) -> bool:
    integers = []
    for step in tape.steps:
        if _MAY_OVERFLOW.match(step.name):
            integers += [value for value in step.outputs if value.dynamic and holds_integers(value)]
    watch = _OverflowWatch()
    Replay(given, watch).get_all(integers)
    return watch.saw_overflow


class _OverflowWatch(ReplayMode):
    """Runs each step as recorded, and one that makes integers also in float64, to see whether they fit."""

    def __init__(self) -> None:
        self.saw_overflow = False

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        makes_integers = _MAY_OVERFLOW.match(step.name) and step.call and holds_integers(step.outputs[0])
        if makes_integers and _is_undefined(step, tensors):
            self.saw_overflow = True
        return super().run(step, tensors)


def _is_undefined(step: Step, tensors: list[Any]) -> bool:
    """Say whether a step's true result lies outside its type, with no rule for what it then is."""
    dtype = step.outputs[0].dtype
    wide_operands = [tensor.double() for tensor in tensors]
    if step.name == "to_copy":
        true_result = wide_operands[0]
    else:
        true_result = step.run(wide_operands, True)[0]

    # Narrow integers wrap round by definition, and a cast from a float does not.
    if dtype != torch.int64 and not tensors[0].is_floating_point():
        return False
    limits = torch.iinfo(dtype)
    fits = (true_result > limits.min - 1) & (true_result < limits.max + 1.0)
    return not fits.all()
