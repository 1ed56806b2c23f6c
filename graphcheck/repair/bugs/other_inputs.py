"""Tries a move's result on other inputs than the one that showed its fault, as it may be right on that alone.

Those are the other samples, the first sample's probes, and the probes of each sample that shows a fault.
Where the first file was right, the result must be right. Where it was wrong, the result may be wrong too,
since later faults are still in it, but not at a place that counts as repaired.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch

from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.schedules import opening
from graphcheck.errors import InputError
from graphcheck.loading import trees
from graphcheck.reference.model import SHORT_LIST, Case
from graphcheck.repair.proof import Proof
from graphcheck.repair.workshop import Workshop, quietly
from graphcheck.results import Gap
from graphcheck.tensors.metrics import difference

# Only the layers can tell which fault spoils an output, and examining them costs too much on all inputs.
_MOST_EXAMINED = 24
_MOST_EXAMINED_BESIDE_A_FAULT = 4  # while another fault is left, which spoils the outputs on every input
_NUDGE = 1e-4  # far more than rounding moves an input, and far too little to move a smooth model's outputs
_JUMP = _NUDGE**0.5  # an output that moves so much more than its input has passed a threshold


class OtherInputs:
    """The samples and probes on which each move is tried. They grow as further samples show faults."""

    def __init__(self, shop: Workshop, proof: Proof) -> None:
        self._shop = shop
        self._proof = proof
        # For each input that has shown a fault, those near it. The proof has the first sample's probes.
        self._nearby: dict[Case, list[Case]] = {shop.first_sample.case: []}

    def around(self, seen: Examination[OnnxCandidate]) -> list[Case]:
        """Return the inputs that healthy runtimes agree on, from now on with those near this one too."""
        if seen.case not in self._nearby:
            self._nearby[seen.case] = self._cases_near(seen)
        part = self._shop.part_of(seen.candidate)
        cases = [*self._samples, *self._proof.probes_for(seen.candidate)]
        for origin, nearby in self._nearby.items():
            if self._shop.part_named(origin.file) == part:
                cases += nearby
        return [case for case in cases if not case.degenerate]

    def flaw_of(self, seen: Examination[OnnxCandidate], repaired: Sequence[Cause]) -> str | None:
        """Return why a move's result does not hold on other inputs, or None if it does.

        What was right must stay so, and no input may still show one of the `repaired` faults.
        """
        first_file_passes = self._samples | self._proof.probes_for(seen.candidate)
        right_before = [case for case, passes in first_file_passes.items() if passes]
        for case in sorted(right_before, key=_cost):
            self._shop.check_time()
            flaw = self._proof.first_flaw(seen.candidate, [case])
            if flaw:
                return f"it fails on {flaw.why}, which was right before"

        remaining = set(self.around(seen)) - {*right_before, seen.case}
        cheapest_first = sorted(remaining, key=lambda case: (_cost(case), case.label))
        most_examined = _MOST_EXAMINED_BESIDE_A_FAULT if seen.causes else _MOST_EXAMINED
        for failure in itertools.islice(self._failures(cheapest_first, seen.candidate), most_examined):
            self._shop.check_time()
            if _shows_one_of(failure, repaired) and not self._is_on_an_edge(failure.case, seen.candidate):
                return f"it is right on {seen.case.label}, but not on {failure.case.label}"
        return None

    @functools.cached_property
    def _samples(self) -> dict[Case, bool]:
        """The user's samples, as many as a short list has, and whether the first file passes each."""
        reference = self._shop.job.reference
        first_sample = self._shop.first_sample
        if first_sample.case.step is not None:
            return {}  # each step needs the cache of the one before; the proof runs them
        cases = list(reference.cases)
        for sample in itertools.islice(reference.others(), SHORT_LIST):
            if isinstance(sample, Gap):
                continue
            with contextlib.suppress(InputError):  # the comparison has named that sample as a gap
                cases.append(opening.recorded(reference, first_sample.candidate, *sample))
        return {case: not self._proof.failure(case, first_sample.candidate) for case in cases}

    def _cases_near(self, seen: Examination[OnnxCandidate]) -> list[Case]:
        """Return the inputs to add for one that shows a fault."""
        if seen.case.probe:  # the first sample's probes are near enough
            return [seen.case]
        if seen.refusal and not seen.refusal.is_traceable:  # nor would any probe of it reach the graph
            return []
        with quietly():
            return list(self._proof.probes_of(seen))

    def _failures(
        self, cases: Iterable[Case], candidate: OnnxCandidate
    ) -> Iterator[Examination[OnnxCandidate]]:
        """Yield the examination of each case on which a file's outputs are wrong."""
        for case in cases:
            failure = self._proof.failure(case, candidate, closely=False)
            if failure:
                yield failure

    def _is_on_an_edge(self, case: Case, candidate: OnnxCandidate) -> bool:
        """Say whether a probe lies on a threshold of the model, and the file is right on both sides of that.

        Probes aim at thresholds, where rounding decides the side.
        """
        if not case.probe:
            return False
        try:
            below = self._scaled(case, 1 - _NUDGE)
            above = self._scaled(case, 1 + _NUDGE)
        except InputError:  # so the model itself takes only one side
            return False
        if self._proof.failure(below, candidate) or self._proof.failure(above, candidate):
            return False
        for output_below, output_above in zip(below.tape.results, above.tape.results, strict=False):
            if output_below.shape != output_above.shape:
                return True
            if difference(output_below, output_above).error > _JUMP:
                return True
        return False

    def _scaled(self, case: Case, factor: float) -> Case:
        """Return the model's run on a probe whose floats are all multiplied by a factor."""

        def scale(tensor: torch.Tensor) -> torch.Tensor:
            return tensor * factor if tensor.is_floating_point() else tensor

        scaled = self._shop.reference_of(case).run(trees.map_tensors(scale, case.sample), case.index)
        return dataclasses.replace(scaled, probe=case.probe)


def _cost(case: Case) -> int:
    """Return the bytes of all of a case's results, as a measure of how long it takes to run."""
    return sum(case.sizes)


def _shows_one_of(failure: Examination[OnnxCandidate], repaired: Sequence[Cause]) -> bool:
    """Say whether the layers of a failing call have an error at a place that counts as repaired."""
    for cause in examine(failure).released().causes:
        if cause.finding.severity == "error" and any(_is_at(cause, known) for known in repaired):
            return True
    return False


def _is_at(cause: Cause, repaired: Cause) -> bool:
    """Say whether a cause is at the place of a repaired one."""
    if cause.finding.modules[0] != repaired.finding.modules[0]:
        return False
    # A branch or a number that capture froze shows on whichever line follows it.
    return cause.finding.source == repaired.finding.source or repaired.finding.stage == "capture"
