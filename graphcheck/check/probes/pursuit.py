"""Looks for an ordinary input on which an output shows a layer that is known to be wrong.

A label hides a wrong score until two classes come close. So besides fresh values, it tries inputs ever
nearer to the place between two of them where the model's own label changes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch

from graphcheck.check.probes import varying
from graphcheck.check.probes.probe import MOST_WORK, Allowance, Probe, replacing, work_of
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.reference.model import Case
from graphcheck.tensors.metrics import as_real

_HALVINGS = 12  # which shows a score that is wrong by 1 in 4,000, and stays far from ties of float32
_SCALES = (1, 2, 4)  # of the draws: larger values reach classes that a bias keeps from smaller ones
_MOST_PROBES = 96  # a third of them are draws, and the rest approaches
_FEWEST_PROBES = 18  # however large the model: one approach

Inputs = dict[str, torch.Tensor]


class Pursuit:
    """That of the wrong layers of one case."""

    def __init__(self, runner: ProbeRunner, start: Case) -> None:
        self._runner = runner
        self._start = start
        self._inputs = {value.name: value.data for value in start.tape.inputs if not value.opaque}
        self._free = [path for path in self._inputs if path not in runner.fixed]
        self._loose = [path for path in runner.loose if path in self._inputs]
        self._generator = torch.Generator().manual_seed(runner.reference.seed + 1)
        affordable = int(MOST_WORK / Allowance.price(work_of(start.tape.steps)))
        self._probes = min(max(affordable, _FEWEST_PROBES), _MOST_PROBES)

    def __iter__(self) -> Iterator[Case]:
        draws, across = self._probes // 3, []
        for number in range(draws):
            drawn = self._drawn(scale=_SCALES[number % len(_SCALES)])
            if case := self._run("values drawn anew", drawn):
                yield case
                if self._loose and (changed := _changed_labels(case, self._start)):
                    across.append((changed, drawn))

        # Where many labels change at once, the model has rather taken another branch, and no two scores meet.
        across.sort(key=lambda entry: entry[0])
        for _, drawn in across[: (self._probes - draws) // _HALVINGS]:
            yield from self._towards_a_change(drawn)

    def _drawn(self, scale: int) -> Inputs:
        """Draw the measurements anew or, in a model that takes none, vary its other inputs."""
        drawn = {}
        for path in self._loose or self._free:
            tensor = self._inputs[path]
            if self._loose:
                drawn[path] = scale * varying.redrawn(tensor, self._generator, in_range=False)
            elif others := varying.other_values(tensor, self._generator, boxes=path in self._runner.boxes):
                drawn[path] = others[0]
        return drawn

    def _towards_a_change(self, far: Inputs) -> Iterator[Case]:
        low, high = 0.0, 1.0
        for _ in range(_HALVINGS):
            share = (low + high) / 2
            between = {path: torch.lerp(self._inputs[path], far[path], share) for path in far}
            case = self._run("values near a change of the model's result", between)
            if case is None:
                return
            yield case
            if _changed_labels(case, self._start):
                high = share
            else:
                low = share

    def _run(self, name: str, changed: Inputs) -> Case | None:
        case = self._runner.run_once(Probe(name, replacing(self._inputs | changed), resizes=True))
        return None if case is None or case.degenerate else dataclasses.replace(case, quick=True)


def _changed_labels(case: Case, start: Case) -> int:
    """Count the changed elements of the outputs that hold whole numbers, whatever their type."""
    count = 0
    for ours, theirs in zip(start.tape.results, case.tape.results, strict=False):
        numbers = as_real(ours)
        if np.array_equal(numbers, np.round(numbers)):
            count += (
                int((ours != theirs).sum()) if ours.shape == theirs.shape else abs(ours.size - theirs.size)
            )
    return count
