"""Runs the reference on a probe, unless that is no input of the model or none that the candidate declares."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from graphcheck.check.probes import cache_masks, contents
from graphcheck.check.probes.allowance import MOST_WORK, STEP_WORK, price_of_probe
from graphcheck.check.probes.cache_masks import Shapes
from graphcheck.check.probes.probe import Probe
from graphcheck.errors import GraphcheckError, TimedOut
from graphcheck.interface import converting
from graphcheck.interface.candidate import Runnable
from graphcheck.loading import dynamic_shapes, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.options import is_skipped
from graphcheck.reference import generation
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.record import Endless
from graphcheck.reference.tape import Tape
from graphcheck.tensors.convert import to_numpy, to_torch
from graphcheck.tensors.metrics import as_real

# A loop may never end on a probe, as one that halves an infinity does. No size that is tried takes more steps
# than the allowance pays for, or than 17 times the sample's.
_MOST_STEPS = MOST_WORK // price_of_probe(STEP_WORK)
_MOST_TIMES_THE_STEPS = 32
_BOX_OPS = re.compile(r"nms|nonmaxsuppression|roi_?(align|pool)")


class ProbeRunner:
    """Derives cases from one sample, and knows what each of its inputs holds.

    Attributes:
        first: The case of that sample.
        fixed: The inputs that keep their values: the candidate lacks them, or freezes them on purpose.
        boxes: The inputs that hold boxes.
        measurements: The other inputs that may be drawn anew, as their elements may stand in any order.
        cache_masks: The masks whose length follows from that of other inputs.
        most_steps: After so many, a run is broken off.
        endless_runs: How many runs were broken off.
    """

    def __init__(
        self, reference: Reference, candidate: Runnable, first: Case, skip_input: Sequence[str] = ()
    ) -> None:
        self.reference = reference
        self.candidate = candidate
        self.first = first

        read_paths = candidate.feeding.read_paths
        self.fixed = {path for path in first.inputs if path not in read_paths or is_skipped(path, skip_input)}
        self.boxes = _paths_of_boxes(first.tape)
        self.measurements = []
        for path, tensor in input_tensors(first.tape).items():
            if path not in self.fixed and path not in self.boxes and contents.holds_measurements(tensor):
                self.measurements.append(path)
        self.cache_masks = cache_masks.among(first.inputs)
        self.endless_runs = 0

        self._model_declares = _test_of_declared_shapes(reference.subject)
        self._rounded_inputs = converting.rounded(candidate.feeding, first)
        self.most_steps = max(_MOST_STEPS, _MOST_TIMES_THE_STEPS * len(first.tape.steps))
        self._hashes_tried = {self._hash_of(first.sample)}

    def run(self, probe: Probe) -> Case | None:
        """Return what the reference does on a probe; None if it is no input of both sides."""
        return self._recorded(probe, self._changed_sample(probe))

    def run_once(self, probe: Probe) -> Case | None:
        """Return the same as `run`, but None if the first sample or an earlier probe had these inputs."""
        sample = self._changed_sample(probe)
        sample_hash = self._hash_of(sample)
        if sample_hash in self._hashes_tried:
            return None
        self._hashes_tried.add(sample_hash)
        return self._recorded(probe, sample)

    def run_quick(self, probe: Probe) -> Case | None:
        """Return the case of a default probe; None if it was tried already, or is no ordinary input."""
        case = self.run_once(probe)
        if case is None or case.degenerate:
            return None
        return dataclasses.replace(case, quick=True)

    def tensor(self, path: str) -> torch.Tensor | None:
        """Return an input of the first sample as a probe gets it; None for one that no probe can change."""
        leaves = dict(trees.named_inputs(self.reference.subject, self.first.sample))
        return _as_tensor(leaves[path])

    def _changed_sample(self, probe: Probe) -> Sample:
        def change(path: str, leaf: Any) -> Any:
            return self._changed_input(probe, path, leaf)

        return trees.map_inputs(change, self.reference.subject, self.first.sample)

    def _changed_input(self, probe: Probe, path: str, leaf: Any) -> Any:
        """Return one input after a probe's change, as the kind of object that it was."""
        tensor = _as_tensor(leaf)
        is_number = isinstance(leaf, int | float)
        if is_number:
            may_change = probe.changes_numbers and path not in self.fixed
        else:
            may_change = probe.resizes or path not in self.fixed
        if tensor is None or not may_change:
            return leaf

        changed = probe.change(path, tensor.detach().clone())
        if is_number:
            return changed.item()
        if path in self._rounded_inputs:
            changed = _snapped(changed, self.first.inputs[path])
        changed = changed.to(tensor.device, tensor.dtype)
        return to_numpy(changed) if isinstance(leaf, np.ndarray) else changed

    def _hash_of(self, sample: Sample) -> int:
        arrays = self.reference.inputs(sample).values()
        return hash(tuple((array.shape, hash(array.tobytes())) for array in arrays))

    def _recorded(self, probe: Probe, sample: Sample) -> Case | None:
        """Return the reference's run on a probe's sample; None if either side does not take it."""
        first = self.first
        inputs = self.reference.inputs(sample)
        shapes = {path: array.shape for path, array in inputs.items()}
        if not self._model_declares(shapes) or self._is_too_long(inputs):
            return None
        try:
            self.candidate.feeds(dataclasses.replace(first, sample=sample, inputs=inputs))
            case = self.reference.run(sample, first.index, most_steps=self.most_steps)
        except (Endless, TimedOut):
            self.endless_runs += 1
            return None
        except GraphcheckError:  # the inputs do not fit the candidate, or the model refuses them
            return None
        degenerate = probe.degenerate or _has_nonfinite_outputs(case, first)
        return dataclasses.replace(
            case, probe=probe.name, degenerate=degenerate, step=first.step, file=first.file
        )

    def _is_too_long(self, inputs: Mapping[str, np.ndarray]) -> bool:
        """Say whether a text passes the model's context. torch may go on where a candidate's table ends."""
        longest = generation.context_length(self.reference.subject)
        if longest is None:
            return False
        lengths = [
            array.shape[-1] for path, array in inputs.items() if path.endswith("input_ids") and array.ndim
        ]
        if "inputs_embeds" in inputs:
            lengths += inputs["inputs_embeds"].shape[1:2]
        return max(lengths, default=0) > longest


def input_tensors(tape: Tape) -> dict[str, torch.Tensor]:
    """Return a tape's dense inputs by their paths."""
    return {value.name: value.data for value in tape.inputs if not value.opaque}


def _paths_of_boxes(tape: Tape) -> set[str]:
    """Return the inputs that hold boxes, if the model has an op for them. Any few numbers may look so."""
    if not any(_BOX_OPS.search(step.name) for step in tape.steps):
        return set()
    return {path for path, tensor in input_tensors(tape).items() if contents.holds_boxes(tensor)}


def _as_tensor(leaf: Any) -> torch.Tensor | None:
    """Return an input as a dense tensor; None if it is anything else, or empty."""
    tensor = to_torch(np.asarray(leaf)) if isinstance(leaf, np.ndarray | int | float) else leaf
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested
    return tensor if is_dense and tensor.numel() else None


def _test_of_declared_shapes(subject: Subject) -> Callable[[Shapes], bool]:
    """Return a function that says whether the model's `dynamic_shapes` allow its inputs some shapes."""
    declared = subject.export_options.get("dynamic_shapes")
    if not declared or subject.module is None:
        return lambda _: True
    return dynamic_shapes.Ranges.of(declared, subject).allow


def _has_nonfinite_outputs(case: Case, first: Case) -> bool:
    """Say whether the model's own outputs are not finite. Infinities that the sample has too are a mask."""
    had_infinity = any(np.isinf(as_real(result)).any() for result in first.tape.results)
    for result in map(as_real, case.tape.results):
        if np.isnan(result).any():
            return True
        if not had_infinity and np.isinf(result).any():
            return True
    return False


def _snapped(tensor: torch.Tensor, sample: np.ndarray) -> torch.Tensor:
    """Return an image with only the sample's own values, which reach a uint8 file without loss."""
    image = to_numpy(tensor).copy()
    for sample_channel, channel in zip(converting.channels(sample), converting.channels(image), strict=False):
        levels = np.unique(sample_channel)
        next_level_up = np.searchsorted(levels, channel).clip(max=len(levels) - 1)
        channel[...] = levels[next_level_up]
    return to_torch(image)
