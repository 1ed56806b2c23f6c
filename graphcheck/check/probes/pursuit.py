"""Looks for an ordinary input on which an output shows a layer that is known to be wrong.

A label hides a wrong score until two classes come close. So besides fresh values, it tries inputs ever
nearer to the place between two of them where the model's own label changes.

The invariant: only the reference steers the search, and each input on the way is a probe of its own. So the
caller can stop at the first one that the candidate fails.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from graphcheck.check.probes import varying
from graphcheck.check.probes.allowance import MOST_WORK, price_of_probe, work_of
from graphcheck.check.probes.bisection import Bisection
from graphcheck.check.probes.probe import Probe, replacing
from graphcheck.check.probes.runner import ProbeRunner, input_tensors
from graphcheck.reference.model import Case
from graphcheck.tensors.metrics import as_real

_HALVINGS = 12  # which shows a score that is wrong by 1 in 4,000, and stays far from ties of float32
_SCALES = (1, 2, 4)  # of the draws: larger values reach classes that a bias keeps from smaller ones
_MOST_PROBES = 96  # a third of them are draws, and the rest approaches
_FEWEST_PROBES = 18  # however large the model: one approach

_Tensors = dict[str, torch.Tensor]  # by the path of each input


class _Relabelling(NamedTuple):
    """A draw on which some of the model's labels are others than at the start."""

    changed_labels: int
    inputs: _Tensors


class Pursuit:
    """The cases that may show the wrong layers of the case `start`."""

    def __init__(self, runner: ProbeRunner, start: Case) -> None:
        self._runner = runner
        self._start = start
        self._inputs = input_tensors(start.tape)
        self._measurements = [path for path in runner.measurements if path in self._inputs]
        self._generator = torch.Generator().manual_seed(runner.reference.seed + 1)

    def __iter__(self) -> Iterator[Case]:
        affordable = int(MOST_WORK / price_of_probe(work_of(self._start.tape.steps)))
        probes = min(max(affordable, _FEWEST_PROBES), _MOST_PROBES)
        draws = probes // 3
        approaches = (probes - draws) // _HALVINGS

        relabellings = []
        for number in range(draws):
            if self._measurements:
                drawn = self._redrawn_measurements(scale=_SCALES[number % len(_SCALES)])
            else:
                drawn = self._varied_inputs()
            case = self._run("values drawn anew", drawn)
            if case is None:
                continue
            yield case
            if self._measurements:  # only between those do further inputs lie
                changed_labels = _count_changed_labels(case, self._start)
                if changed_labels:
                    relabellings.append(_Relabelling(changed_labels, drawn))

        # Where many labels change at once, the model has rather taken another branch, and no two scores meet.
        relabellings.sort(key=lambda relabelling: relabelling.changed_labels)
        for relabelling in relabellings[:approaches]:
            yield from self._approach(relabelling.inputs)

    def _redrawn_measurements(self, *, scale: int) -> _Tensors:
        drawn = {}
        for path in self._measurements:
            drawn[path] = scale * varying.redrawn(self._inputs[path], self._generator, in_range=False)
        return drawn

    def _varied_inputs(self) -> _Tensors:
        """Return other values for the inputs of a model that takes no measurements."""
        varied = {}
        for path, tensor in self._inputs.items():
            if path in self._runner.fixed:
                continue
            others = varying.other_values(tensor, self._generator, boxes=path in self._runner.boxes)
            if others:
                varied[path] = others[0]
        return varied

    def _approach(self, relabelled: _Tensors) -> Iterator[Case]:
        """Yield cases ever nearer to where a label changes, between the start and these inputs."""
        bisection = Bisection(start=self._inputs, end=relabelled)
        for _ in range(_HALVINGS):
            case = self._run("values near a change of the model's result", bisection.middle())
            if case is None:
                return
            yield case
            bisection.halve(changed_at_middle=_count_changed_labels(case, self._start) > 0)

    def _run(self, name: str, changed: _Tensors) -> Case | None:
        # The start may be a probe of other sizes than the first sample, so every input is replaced.
        return self._runner.run_quick(Probe(name, replacing(self._inputs | changed), resizes=True))


def _count_changed_labels(case: Case, start: Case) -> int:
    """Count the changed elements of the outputs that hold whole numbers, whatever their type."""
    count = 0
    for before, after in zip(start.tape.results, case.tape.results, strict=False):
        numbers = as_real(before)
        if not np.array_equal(numbers, np.round(numbers)):
            continue
        if before.shape == after.shape:
            count += int((before != after).sum())
        else:
            count += abs(before.size - after.size)
    return count
