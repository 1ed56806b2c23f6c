"""Derives inputs that tend to expose a conversion bug which the export sample hides."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from graphcheck.candidates.onnx import converting
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.probes import general, sizes, values
from graphcheck.check.probes.probe import STEP_WORK, Allowance, Probe, work_of
from graphcheck.errors import GraphcheckError
from graphcheck.loading import trees
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.record import Endless
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.metrics import as_real

# For the derived sizes, and as much again for the derived values.
_MOST_WORK = 1 << 35  # a few seconds of one core
_FEWEST_PROBES, _MOST_PROBES = 8, 128  # however large, and however small, the model is
_LAYERED = 4  # at low precision the layers of every probe are compared, which costs so many times more
# A loop may never end on a probe, as one that halves an infinity does. No size that is tried takes more steps
# than the allowance pays for, or than 17 times the sample's.
_MOST_STEPS, _MOST_TIMES_THE_STEPS = _MOST_WORK // Allowance.price(STEP_WORK), 32


def cases(
    reference: Reference,
    candidate: OnnxCandidate,
    first: Case,
    *,
    low_precision: bool,
    notices: list[str] | None = None,
) -> Iterator[Case]:
    """Yield a case for each probe that changes the first sample, and that the reference itself accepts.

    `notices` gets a line if some probes were left out for their cost.
    """
    generator, tape = torch.Generator().manual_seed(reference.seed), first.tape
    runner, share = _Runner(reference, candidate, first), _LAYERED if low_precision else 1
    work = max(_MOST_WORK, _FEWEST_PROBES * Allowance.price(work_of(tape.steps))) // share
    for_sizes, for_values = (Allowance(work, _MOST_PROBES // share) for _ in range(2))
    module, graph = reference.subject.module, candidate.source.graph
    groups = sizes.groups(candidate, first)
    for probe in itertools.chain(
        sizes.general(groups, first, generator),
        general.probes(tape, generator),
        sizes.derived(groups, first, module, graph, runner.run, for_sizes, generator),
        values.derived(tape, module, graph, for_values, generator, in_range=low_precision),
    ):
        if case := runner.run(probe, once=True):
            broken = not all(np.isfinite(as_real(result)).all() for result in case.tape.results)
            degenerate = probe.degenerate or broken or (low_precision and not probe.in_range)
            yield dataclasses.replace(case, probe=probe.name, degenerate=degenerate)
    if notices is not None and (cut := for_sizes.cut + for_values.cut + runner.endless):
        notices.append(f"{cut} more probes were left out, to bound the time.")


class _Runner:
    def __init__(self, reference: Reference, candidate: OnnxCandidate, first: Case) -> None:
        self._reference, self._candidate, self._first = reference, candidate, first
        self._rounded = converting.rounded(candidate.way, first)
        self._seen: set[int] = set()
        self._most_steps = max(_MOST_STEPS, _MOST_TIMES_THE_STEPS * len(first.tape.steps))
        self.endless = 0  # how many were broken off
        self._changed(Probe("", lambda _, tensor: tensor))

    def run(self, probe: Probe, once: bool = False) -> Case | None:
        """Return what the reference does on a probe; with `once`, only if no earlier one had its inputs."""
        sample, fresh = self._changed(probe, remember=once)
        if once and not fresh:
            return None
        try:
            case = self._reference.run(sample, self._first.index, most_steps=self._most_steps)
            self._candidate.feeds(case)
        except Endless:
            self.endless += 1
            return None
        except GraphcheckError:  # it is no input of this model, or none that the graph declares
            return None
        return case

    def _changed(self, probe: Probe, remember: bool = True) -> tuple[Any, bool]:
        marks = []

        def change(path: str, leaf: Any) -> Any:
            tensor = to_torch(leaf) if isinstance(leaf, np.ndarray) else leaf
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or not tensor.numel():
                return leaf
            new = probe.change(path, tensor.detach().clone())
            new = _snapped(new, self._first.inputs[path]) if path in self._rounded else new
            new = new.to(tensor.device, tensor.dtype)
            marks.append(hash((new.shape, to_numpy(new).tobytes())))
            return new

        sample = trees.map_inputs(change, self._reference.subject, self._first.sample)
        fresh = (mark := hash(tuple(marks))) not in self._seen
        self._seen.update([mark] * remember)
        return sample, fresh


def _snapped(tensor: torch.Tensor, sample: np.ndarray) -> torch.Tensor:
    """Keep to the sample's own values, which are known to reach a uint8 file without loss."""
    array = to_numpy(tensor).copy()
    own, new = converting.channels(sample), converting.channels(array)
    for known, channel in zip(map(np.unique, own), new, strict=False):
        channel[...] = known[np.searchsorted(known, channel).clip(max=len(known) - 1)]
    return to_torch(array)
