"""The model's inputs that the graph has no input for, so that it holds one value of each for good.

A tensor that the model reads is a finding, unless the model gives the same result without it. A Python number
is a gap while it has one value, and a finding where a sample has another.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.probes import varying
from graphcheck.errors import InputError
from graphcheck.interface import matching
from graphcheck.loading import trees
from graphcheck.options import is_skipped
from graphcheck.precision import FP32
from graphcheck.reference import kinds
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.tape import Step, Tape, Value, span
from graphcheck.results import Gap
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.metrics import difference

_SAME = 100 * FP32.epsilon  # two runs that take other ways to one result, as with a mask of ones and none


@dataclass(frozen=True)
class Frozen:
    """What follows from the inputs that a graph lacks."""

    causes: list[Cause] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    numbers: dict[str, np.ndarray] = field(default_factory=dict)  # that matter, with their values


def inputs_of(reference: Reference, seen: Examination) -> Frozen:
    """Judge each input of an observed sample that does not reach the graph."""
    case, fed, found = seen.case, seen.onnx.read_inputs, Frozen()
    leaves = dict(trees.named_inputs(reference.subject, case.sample))
    trials = _Trials(reference, case, list(seen.pairs))
    for path, array in case.inputs.items():
        if path in fed or not array.size or is_skipped(path, seen.options.skip_input):
            continue
        if isinstance(leaves[path], bool | int | float):
            if trials.is_moved_by(path):
                found.numbers[path] = array
                found.gaps.append(
                    Gap(
                        Gap.about_input(path), f"it is a Python number, which the graph has frozen at {array}"
                    )
                )
        elif trials.readers(path) or trials.is_moved_by(path):
            if trials.is_same_without(path):
                why = "the graph has no input for it, and the model gives the same result without it"
                found.gaps.append(Gap(Gap.about_input(path), why))
            else:
                found.causes.append(_frozen_tensor(path, trials.readers(path), case))
    return found


def _frozen_tensor(path: str, readers: list[Step], case: Case) -> Cause:
    detail = (
        f"the model reads {path}, and the graph has no input for it, so it holds for one value of it only; "
        f"if that is meant, add --skip-input {path}"
    )
    finding = blame.finding_at(readers[:1], "interface", math.inf, 0.0, detail)
    return Cause(finding, frozen=(path,)).but(sample=case.index)


def with_other_numbers(seen: Examination) -> Examination:
    """Say so where a sample has another value of a frozen number, whatever that does to its outputs."""
    if not seen.other_numbers:
        return seen
    frozen, inputs = seen.onnx.frozen, seen.case.inputs
    values = [
        f"{path} is {inputs[path]} here and {frozen[path]} in the first sample" for path in seen.other_numbers
    ]
    detail = f"{', and '.join(values)}, and the graph has no input for a Python number: pass it as a tensor"

    faults = [cause for cause in seen.causes if not cause.meant]
    if not faults:
        cause = Cause(blame.finding_at([], "interface", math.inf, 0.0, detail))
        return seen.but(causes=(dataclasses.replace(cause, frozen=tuple(seen.other_numbers)), *seen.causes))
    first = dataclasses.replace(faults[0].adding(detail), frozen=tuple(seen.other_numbers))
    return seen.but(causes=tuple(first if cause is faults[0] else cause for cause in seen.causes))


class _Trials:
    """Runs of the reference with one input changed, held to the outputs that the graph has."""

    def __init__(self, reference: Reference, case: Case, positions: list[int]) -> None:
        self._reference = reference
        self._case = case
        self._positions = positions

    def readers(self, path: str) -> list[Step]:
        """Return the steps that carry an input's values to those outputs, or else hand them to Python."""
        tape = self._case.tape
        value = next((value for value in tape.inputs if value.name == path), None)
        if value is None:
            return []
        steps, roots = span([tape.outputs[position] for position in self._positions], ())
        if value in roots:
            return [step for step in steps if value in step.inputs]
        return _read_by_python(tape, value) if self.is_moved_by(path) else []

    def is_moved_by(self, path: str) -> bool:
        """Say whether other values of an input change those outputs, by whatever way."""
        tensor, generator = (
            to_torch(self._case.inputs[path]),
            torch.Generator().manual_seed(self._reference.seed),
        )
        for other in varying.other_values(tensor, generator):
            if self._gives_the_same({path: to_numpy(other)}) is False:
                return True
        return False

    def is_same_without(self, path: str) -> bool:
        """Say whether the model computes the same where an input is left to its default."""
        if self._reference.graph:  # a file has no defaults but those of convention
            return matching.has_usual_default(path, self._case.inputs[path])
        return any(self._gives_the_same({path: default}) for default in self._defaults(path))

    def _defaults(self, path: str) -> Iterator[Any]:
        for parameter in trees.parameters(self._reference.subject.module):
            if parameter.name == path and parameter.default not in (None, inspect.Parameter.empty):
                yield parameter.default
        yield None

    def _gives_the_same(self, changed: dict[str, Any]) -> bool | None:
        """Return None where the model refuses the change, or gives other outputs for it, as for a flag."""
        own = self._case.tape.results
        try:
            results = self._reference.plain_on(self._case.sample, changed)
        except InputError:  # which is the answer
            return None
        if len(results) != len(own):
            return None
        for position in self._positions:
            before, after = own[position], results[position]
            if before.size != after.size or difference(before, after).error > _SAME:
                return False
        return True


def _read_by_python(tape: Tape, given: Value) -> list[Step]:
    """Return the steps that make a Python number of an input, as `item()` does, or take its copy in."""
    found = []
    for step in tape.steps:
        is_a_read = step.inputs and not step.outputs and given in (*step.inputs, *span(step.inputs, ())[1])
        made = step.inputs[0].data if kinds.made_outside(step) else None
        is_a_copy = made is not None and np.array_equal(to_numpy(made).ravel(), to_numpy(given.data).ravel())
        if is_a_read or is_a_copy:
            found.append(step)
    return found
