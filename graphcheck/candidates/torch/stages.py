"""Finds what is to blame for a fault of a torch candidate: the first rung of this ladder that has it.

    port        the other module, eagerly, on the CPU, in its own dtypes
    precision   that, cast to a narrow dtype
    device      that, on the device
    compiler    that, compiled

A rung that changes nothing is passed over, and the last is the candidate itself. So with one difference from
the reference, the stage takes no further run.
"""

from __future__ import annotations

import dataclasses

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.candidates.torch.candidate import TorchCandidate
from graphcheck.candidates.torch.opening import Opener
from graphcheck.candidates.torch.setup import Setup
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import same_fault
from graphcheck.check.call.observing import observe
from graphcheck.errors import GraphcheckError
from graphcheck.explain.explainer import Explainer, Staged, Workaround
from graphcheck.explain.workarounds import is_cured
from graphcheck.reference.model import Case
from graphcheck.results import Finding

Seen = Examination[TorchCandidate]

_SEEN_TO_WORK = {
    "precision": "it is right without --precision",
    "device": "the CPU computes this layer correctly",
    "compiler": "it is right without torch.compile",
}


class TorchExplainer(Explainer):
    """Opens each rung, and examines each call on it, once at most."""

    def __init__(self, opener: Opener, *, searches: bool) -> None:
        super().__init__()
        self._opener = opener
        self._searches = searches
        self._candidates: dict[Setup, TorchCandidate] = {}
        self._runs: dict[tuple[Setup, Case], Seen | None] = {}

    def staged(self, cause: Cause, seen: Seen) -> Staged:
        rungs = self._rungs(seen.candidate.setup)
        if not rungs:
            return Staged(None)
        if cause.finding.kind == "budget":  # no layer is at fault
            return Staged("precision" if "precision" in rungs else None)
        if cause.finding.kind == "interface" and not seen.refusal:
            return Staged("port" if "port" in rungs else None)

        *lower, blamed = rungs  # the last rung is the candidate itself, which is known to have the fault
        if lower and (cause.meant or not self._searches):
            return Staged(None)
        below = None  # the last rung that lacks the fault
        for stage in lower:
            progress.step(f"finding the stage of {cause.finding.modules[0] or 'the fault'}")
            again = self._again(seen, rungs[stage])
            if again is None:
                return Staged(None)
            if any(same_fault(cause, other, loosely=True) for other in again.causes):
                blamed = stage
                break
            below = again
        # The rung below a cast is eager and on the CPU, so it does not show what a device or a compiler does.
        differs_in_more = blamed == "precision" and blamed in lower
        if differs_in_more or not is_cured(cause, seen, below):
            return Staged(blamed)
        return Staged(blamed, Workaround(_SEEN_TO_WORK[blamed]))

    def is_one_kernel(self, one: Finding, other: Finding) -> bool:
        blames_a_kernel = one.stage == other.stage and one.stage in ("device", "compiler")
        return blames_a_kernel and one.op == other.op and one.kind == other.kind == "value"

    def _rungs(self, setup: Setup) -> dict[str, Setup]:
        """Return the setup of each stage in which the candidate differs from the reference, lowest first."""
        rungs = {}
        if self._opener.is_port:
            rungs["port"] = Setup()
        if setup.dtype:
            rungs["precision"] = Setup(dtype=setup.dtype)
        if not setup.is_on_the_cpu:
            rungs["device"] = dataclasses.replace(setup, compiled=False)
        if setup.compiled:
            rungs["compiler"] = setup
        return rungs

    def _again(self, seen: Seen, setup: Setup) -> Seen | None:
        """Return the same call examined in another setup; None if that does not run."""
        if (setup, seen.case) not in self._runs:
            options = seen.options if setup.dtype else dataclasses.replace(seen.options, precision="auto")
            try:
                if setup not in self._candidates:
                    self._candidates[setup] = self._opener.opened(setup)
                own = seen.candidate
                other = dataclasses.replace(self._candidates[setup], feeding=own.feeding, cache=own.cache)
                self._runs[setup, seen.case] = examine(observe(seen.case, other, options))
            except GraphcheckError as error:
                self._runs[setup, seen.case] = None
                self.note_failure(f"a run on {setup.provider}", error)
        return self._runs[setup, seen.case]
