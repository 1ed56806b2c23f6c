"""Picks the fault that is repaired next, and finds out what the order of the moves needs to know of it.

Frozen inputs come first, since they may explain all other faults. The rest come in the order in which they
run.
"""

from __future__ import annotations

import dataclasses
import math

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx import stages
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import same_fault
from graphcheck.check.call.observing import observe
from graphcheck.pipeline import Diagnosis
from graphcheck.repair.bugs import frozen_inputs
from graphcheck.repair.bugs.fault import Fault, has_other_sizes, needs_repair
from graphcheck.repair.proof import Proof
from graphcheck.repair.workshop import Workshop, quietly


class FaultQueue:
    """Hands out the faults of the first file, and of each file that a move makes of it."""

    def __init__(self, shop: Workshop, proof: Proof) -> None:
        self._shop = shop
        self._proof = proof

    def first_in(self, diagnosis: Diagnosis) -> Fault | None:
        """Return the first fault that a comparison on all samples shows, if a move can be aimed at one."""
        if diagnosis.comparison.verdict != "mismatch":
            return None
        frozen = _all_frozen_inputs(diagnosis)
        if frozen:
            return frozen

        options = self._shop.job.options
        causes = [cause for cause in diagnosis.causes if needs_repair(cause, options)]
        for cause in sorted(causes, key=lambda cause: cause.position):
            for seen in diagnosis.examined:
                if _has_evidence_for(seen, cause):
                    return self._as_fault(cause, seen)

        on_first_sample = diagnosis.examined[0]
        if options.strict and on_first_sample.candidate.frozen:
            return _frozen_numbers_as_fault(on_first_sample)
        return None

    def next_in(self, seen: Examination[OnnxCandidate]) -> Fault | None:
        """Return the first fault that is left on one sample."""
        causes = [cause for cause in seen.causes if needs_repair(cause, self._shop.job.options)]
        if not causes:
            return None
        return self._as_fault(min(causes, key=lambda cause: cause.position), seen)

    def _as_fault(self, cause: Cause, seen: Examination[OnnxCandidate]) -> Fault:
        """Return a cause with its stage, the sample on which it does not show, and the inputs behind it."""
        stage = cause.finding.stage or stages.evident(cause, seen) or self._stage_in_first_file(cause)
        fault = Fault(cause.but(stage=stage), seen, sound=self._sound_at_first_sizes(seen))
        paths = cause.frozen or frozen_inputs.numbers_behind(fault, self._shop, self._proof)
        if not paths:
            return fault
        return dataclasses.replace(fault, cause=dataclasses.replace(fault.cause, frozen=paths))

    def _stage_in_first_file(self, cause: Cause) -> str | None:
        """Return the stage that the first comparison found for the same fault.

        Only that comparison looks for stages, since doing so takes further exports.
        """
        for first_cause in self._shop.first.causes:
            if same_fault(first_cause, cause):
                return first_cause.finding.stage
        return None

    def _sound_at_first_sizes(self, seen: Examination[OnnxCandidate]) -> Examination[OnnxCandidate] | None:
        """Return the same file on the first sample, if it is right there and `seen` has other sizes."""
        first = self._shop.first_sample
        runs_in_steps = first.case.step is not None
        if not has_other_sizes(seen.case, first.case) or runs_in_steps:
            return None
        is_the_same_file = first.candidate.source is seen.candidate.source
        if not (is_the_same_file and first.written):
            with quietly():
                first = examine(observe(first.case, seen.candidate, self._shop.job.options))
        if first.is_faulty:
            return None
        return first


def _has_evidence_for(seen: Examination[OnnxCandidate], cause: Cause) -> bool:
    """Say whether a cause comes from this examination, which still has the layers that a move needs."""
    is_of_a_layer = cause.value is not None
    if is_of_a_layer and not seen.written:
        return False
    return any(own.shadow is cause.shadow and own.finding.kind == cause.finding.kind for own in seen.causes)


def _all_frozen_inputs(diagnosis: Diagnosis) -> Fault | None:
    """Return one fault for all the inputs that the findings show the file to lack."""
    paths = frozen_inputs.named_by(diagnosis)
    for seen in diagnosis.examined:
        for cause in seen.causes:
            if cause.frozen:
                return Fault(dataclasses.replace(cause, frozen=paths), seen, sound=diagnosis.examined[0])
    return None


def _frozen_numbers_as_fault(seen: Examination[OnnxCandidate]) -> Fault:
    """Return one fault for the file's frozen Python numbers. Each is only a gap, but --strict fails on it."""
    paths = tuple(seen.candidate.frozen)
    detail = f"the graph has no input for {', '.join(paths)}, and --strict accepts no frozen number"
    finding = blame.finding_at([], "interface", math.inf, 0.0, detail)
    return Fault(Cause(finding, frozen=paths), seen)
