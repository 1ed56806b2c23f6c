"""Judges the model's inputs that a candidate has no port for, so that it holds one value of each for good.

A tensor that the model reads is a finding, unless the model gives the same result without it. A Python number
is a gap while it has one value, and a finding where a sample has another.
"""

from __future__ import annotations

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
from graphcheck.interface import assignments
from graphcheck.interface.candidate import Runnable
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
    """What follows from the inputs that a candidate lacks."""

    causes: list[Cause] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    numbers: dict[str, np.ndarray] = field(default_factory=dict)  # that matter, with their values


def judged(reference: Reference, seen: Examination[Runnable]) -> Frozen:
    """Return what follows from each input of an observed sample that does not reach the candidate."""
    case = seen.case
    noun = seen.candidate.interface.noun
    read = seen.candidate.feeding.read_paths
    leaves = dict(trees.named_inputs(reference.subject, case.sample))
    trials = _Trials(reference, case, list(seen.pairs))

    frozen = Frozen()
    for path, array in case.inputs.items():
        if path in read or not array.size or is_skipped(path, seen.options.skip_input):
            continue
        if isinstance(leaves[path], bool | int | float):
            if trials.is_moved_by(path):
                frozen.numbers[path] = array
                why = f"it is a Python number, which the {noun} has frozen at {array}"
                frozen.gaps.append(Gap(Gap.about_input(path), why))
            continue

        readers = trials.readers(path)
        if not readers and not trials.is_moved_by(path):
            continue
        if trials.is_same_without(path):
            why = f"the {noun} has no input for it, and the model gives the same result without it"
            frozen.gaps.append(Gap(Gap.about_input(path), why))
        else:
            detail = (
                f"the model reads {path}, and the {noun} has no input for it, so it holds for one value "
                f"of it only; if that is meant, add --skip-input {path}"
            )
            finding = blame.finding_at(readers[:1], "interface", math.inf, 0.0, detail)
            frozen.causes.append(Cause(finding, frozen=(path,)).but(sample=case.index))
    return frozen


class _Trials:
    """Runs of the reference with one input changed, held to the outputs that the candidate has."""

    def __init__(self, reference: Reference, case: Case, positions: list[int]) -> None:
        self._reference = reference
        self._case = case
        self._positions = positions

    def readers(self, path: str) -> list[Step]:
        """Return the steps that carry an input's values to those outputs, or else hand them to Python."""
        tape = self._case.tape
        value = {value.name: value for value in tape.inputs}.get(path)
        if value is None:
            return []
        steps, roots = span([tape.outputs[position] for position in self._positions], ())
        if value in roots:
            return [step for step in steps if value in step.inputs]
        return _read_by_python(tape, value) if self.is_moved_by(path) else []

    def is_moved_by(self, path: str) -> bool:
        """Say whether other values of an input change those outputs, by whatever way."""
        generator = torch.Generator().manual_seed(self._reference.seed)
        for other in varying.other_values(to_torch(self._case.inputs[path]), generator):
            if self._gives_the_same({path: to_numpy(other)}) is False:
                return True
        return False

    def is_same_without(self, path: str) -> bool:
        """Say whether the model computes the same where an input is left to its default."""
        if self._reference.subject.module is None:  # a file has no defaults but those of convention
            return assignments.has_usual_default(path, self._case.inputs[path])
        return any(self._gives_the_same({path: default}) for default in self._defaults(path))

    def _defaults(self, path: str) -> Iterator[Any]:
        for parameter in trees.parameters(self._reference.subject.module):
            if parameter.name == path and parameter.default not in (None, inspect.Parameter.empty):
                yield parameter.default
        yield None

    def _gives_the_same(self, changed: dict[str, Any]) -> bool | None:
        """Say whether a change leaves those outputs alone.

        Returns None where the model refuses the change, or gives other outputs for it, as for a flag.
        """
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
    return [step for step in tape.steps if _makes_a_number(step, given) or _takes_a_copy(step, given)]


def _makes_a_number(step: Step, given: Value) -> bool:
    if step.outputs or not step.inputs:
        return False
    _, roots = span(step.inputs, ())
    return given in step.inputs or given in roots


def _takes_a_copy(step: Step, given: Value) -> bool:
    made = step.inputs[0].data if kinds.made_outside(step) else None
    return made is not None and np.array_equal(to_numpy(made).ravel(), to_numpy(given.data).ravel())
