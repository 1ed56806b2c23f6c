"""Runs the reference on a probe, unless that is no input of the model or none that the graph declares."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from graphcheck.check.probes import totals, varying
from graphcheck.check.probes.probe import MOST_WORK, STEP_WORK, Allowance, Probe
from graphcheck.errors import GraphcheckError
from graphcheck.interface import converting
from graphcheck.interface.candidate import Runnable
from graphcheck.loading import dynamic_shapes, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.options import is_skipped
from graphcheck.reference import generation
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.record import Endless
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.metrics import as_real

# A loop may never end on a probe, as one that halves an infinity does. No size that is tried takes more steps
# than the allowance pays for, or than 17 times the sample's.
_MOST_STEPS = MOST_WORK // Allowance.price(STEP_WORK)
_MOST_TIMES_THE_STEPS = 32
_BOX_OPS = re.compile(r"nms|nonmaxsuppression|roi_?(align|pool)")

Shapes = Mapping[str, tuple[int, ...]]


class ProbeRunner:
    """Derives cases from one sample."""

    def __init__(
        self, reference: Reference, candidate: Runnable, first: Case, skip_input: Sequence[str] = ()
    ) -> None:
        self.reference = reference
        self.candidate = candidate
        self.first = first
        # The inputs that keep their values: the graph lacks them, or freezes them on purpose.
        self.fixed = {
            p for p in first.inputs if p not in candidate.feeding.read_paths or is_skipped(p, skip_input)
        }
        # Any few numbers may look like a box, so an input is one only where the model has an op for them.
        has_box_ops = any(_BOX_OPS.search(step.name) for step in first.tape.steps)
        tensors = {v.name: v.data for v in first.tape.inputs if not v.opaque}
        self.boxes = {path for path in tensors if has_box_ops and varying.holds_boxes(tensors[path])}
        free = (path for path in tensors if path not in self.fixed and path not in self.boxes)
        self.loose = [path for path in free if varying.is_loose(tensors[path])]
        self.totals = list(totals.in_sample(first.inputs))
        self.endless = 0  # how many runs were broken off

        self._declares = _declared_shapes(reference.subject)
        self._rounded = converting.rounded(candidate.feeding, first)
        self._most_steps = max(_MOST_STEPS, _MOST_TIMES_THE_STEPS * len(first.tape.steps))
        self._tried = {self._mark(first.sample)}

    def run(self, probe: Probe) -> Case | None:
        """Return what the reference does on a probe; None if it is no input of both sides."""
        return self._recorded(probe, self._sample(probe))

    def run_once(self, probe: Probe) -> Case | None:
        """The same, and also None if the first sample or an earlier probe had the same inputs."""
        sample = self._sample(probe)
        mark = self._mark(sample)
        if mark in self._tried:
            return None
        self._tried.add(mark)
        return self._recorded(probe, sample)

    def tensor(self, path: str) -> torch.Tensor | None:
        """Return an input of the first sample as a probe gets it; None for one that no probe can change."""
        return _as_tensor(dict(trees.named_inputs(self.reference.subject, self.first.sample))[path])

    def _recorded(self, probe: Probe, sample: Sample) -> Case | None:
        inputs = self.reference.inputs(sample)
        if not self._declares({path: array.shape for path, array in inputs.items()}) or self._is_too_long(
            inputs
        ):
            return None
        try:
            self.candidate.feeds(dataclasses.replace(self.first, sample=sample, inputs=inputs))
            case = self.reference.run(sample, self.first.index, most_steps=self._most_steps)
        except Endless:
            self.endless += 1
            return None
        except GraphcheckError:  # which is the answer
            return None
        degenerate = probe.degenerate or _is_broken(case, self.first)
        step, file = self.first.step, self.first.file
        return dataclasses.replace(case, probe=probe.name, degenerate=degenerate, step=step, file=file)

    def _is_too_long(self, inputs: Mapping[str, np.ndarray]) -> bool:
        """Say whether a text passes the model's context. torch may go on where a graph's table ends."""
        longest = generation.context_length(self.reference.subject)
        lengths = [
            array.shape[-1] for path, array in inputs.items() if path.endswith("input_ids") and array.ndim
        ]
        return longest is not None and max(lengths, default=0) > longest

    def _sample(self, probe: Probe) -> Sample:
        def change(path: str, leaf: Any) -> Any:
            tensor, is_number = _as_tensor(leaf), isinstance(leaf, int | float)
            stays = path in self.fixed and (is_number or not probe.resizes)
            if tensor is None or stays or (is_number and not probe.changes_numbers):
                return leaf
            new = probe.change(path, tensor.detach().clone())
            if is_number:
                return new.item()
            if path in self._rounded:
                new = _snapped(new, self.first.inputs[path])
            new = new.to(tensor.device, tensor.dtype)
            return to_numpy(new) if isinstance(leaf, np.ndarray) else new

        return trees.map_inputs(change, self.reference.subject, self.first.sample)

    def _mark(self, sample: Sample) -> int:
        return hash(
            tuple((array.shape, hash(array.tobytes())) for array in self.reference.inputs(sample).values())
        )


def _as_tensor(leaf: Any) -> torch.Tensor | None:
    tensor = to_torch(np.asarray(leaf)) if isinstance(leaf, np.ndarray | int | float) else leaf
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return tensor if is_dense and tensor.numel() else None


def _declared_shapes(subject: Subject) -> Callable[[Shapes], bool]:
    """Return what says whether the model's `dynamic_shapes` allow its inputs to have these shapes."""
    shapes = subject.export_options.get("dynamic_shapes")
    if not shapes or subject.module is None:
        return lambda _: True
    return dynamic_shapes.Ranges.of(shapes, subject).allow


def _is_broken(case: Case, first: Case) -> bool:
    """Say whether the model's own outputs are not finite. Infinities that the sample has too are a mask."""
    had_infinity = any(np.isinf(as_real(result)).any() for result in first.tape.results)
    for result in map(as_real, case.tape.results):
        if np.isnan(result).any() or (not had_infinity and np.isinf(result).any()):
            return True
    return False


def _snapped(tensor: torch.Tensor, sample: np.ndarray) -> torch.Tensor:
    """Keep to the sample's own values, which are known to reach a uint8 file without loss."""
    array = to_numpy(tensor).copy()
    own, new = converting.channels(sample), converting.channels(array)
    for known, channel in zip(map(np.unique, own), new, strict=False):
        channel[...] = known[np.searchsorted(known, channel).clip(max=len(known) - 1)]
    return to_torch(array)
