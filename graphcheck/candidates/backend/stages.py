"""Tells a wrong file from a wrong kernel, by running the same call on the runtime's second set of kernels.

    converter   the fault is there on the plain kernels too
    kernel      it is not

Where the kernels are chosen by the converter, a given file cannot be run on others. The model's own
conversion then stands in for it, if that has the same fault; and if not, the file is what differs.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.align.quantized import rightly
from graphcheck.candidates.backend import examples
from graphcheck.candidates.backend.candidate import BackendCandidate
from graphcheck.candidates.backend.opening import FileOpener
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import same_fault
from graphcheck.check.call.observing import observe
from graphcheck.errors import GraphcheckError
from graphcheck.explain import shared_scale
from graphcheck.explain.explainer import Explainer, Staged, TorchExample, Workaround
from graphcheck.explain.workarounds import is_cured
from graphcheck.interface import binding
from graphcheck.interface.ports import Origin
from graphcheck.loading.subject import Subject
from graphcheck.reference.model import Case
from graphcheck.results import Finding

Seen = Examination[BackendCandidate]

_FROZEN = "a value, size or branch may have been frozen at conversion, and hold for that sample only"
_OWN_CONVERSION = "the model's own conversion"
_NO_STAND_IN = (
    "Whether the file or the runtime is at fault is not known: the file cannot run on other kernels, "
    "and no conversion made here is like it."
)
_PLAIN_KERNELS = "a run on the plain kernels"


class BackendExplainer(Explainer):
    """Makes each further conversion, and examines each call on it, once at most."""

    def __init__(self, opener: FileOpener, subject: Subject, *, searches: bool) -> None:
        super().__init__()
        self._opener = opener
        self._subject = subject
        self._searches = searches
        self._candidates: dict[str, BackendCandidate | None] = {}
        self._runs: dict[tuple[str, Case], Seen | None] = {}

    def staged(self, cause: Cause, seen: Seen) -> Staged:
        staged = _evident(cause, seen)
        if staged is None:
            staged = (
                self._by_further_runs(cause, seen) if self._searches and not cause.meant else Staged(None)
            )
        is_on_another_input = bool(seen.case.index or seen.case.probe)
        if staged.stage == "converter" and is_on_another_input and not seen.case.degenerate:
            return dataclasses.replace(staged, hint=_FROZEN)
        return staged

    def is_one_kernel(self, one: Finding, other: Finding) -> bool:
        both_blame_a_kernel = one.stage == other.stage == "kernel"
        return both_blame_a_kernel and one.op == other.op and one.kind == other.kind == "value"

    def example(self, cause: Cause, seen: Seen) -> TorchExample | None:
        try:
            runnable = examples.first_that_shows(cause, seen)
        except GraphcheckError as error:
            why = error.cause.splitlines()[0]
            self.notices.append(f"The reproducer holds recorded values, and does not run the file: {why}")
            runnable = None
        return runnable or super().example(cause, seen)

    def _by_further_runs(self, cause: Cause, seen: Seen) -> Staged:
        backend, opener = self._opener.backend, self._opener
        if backend.plain_kernels is None:
            return Staged(None)
        progress.step(f"finding the stage of {cause.finding.modules[0] or 'the fault'}")

        if not backend.plain_by_conversion:
            plain = self._again(seen, _PLAIN_KERNELS, lambda: opener.on_plain_kernels(seen.candidate))
        elif seen.candidate.interface.origin is Origin.CONVERTED:
            plain = self._again(seen, _PLAIN_KERNELS, lambda: opener.converted(plain=True))
        elif self._subject.module is None or seen.tolerance.policy.lossy:
            if _NO_STAND_IN not in self.notices:
                self.notices.append(_NO_STAND_IN)
            return Staged(None)
        else:
            own = self._again(seen, _OWN_CONVERSION, lambda: opener.converted(plain=False))
            if own is None:
                return Staged(None)
            if not _has(own, cause):
                advice = Workaround("the converter's defaults give a file that is right here")
                return Staged("converter", advice if is_cured(cause, seen, own) else None)
            plain = self._again(seen, _PLAIN_KERNELS, lambda: opener.converted(plain=True))

        if plain is None:
            return Staged(None)
        if _has(plain, cause):
            return Staged("converter")
        advice = Workaround(f"it is right {backend.plain_kernels}")
        return Staged("kernel", advice if is_cured(cause, seen, plain) else None)

    def _again(self, seen: Seen, what: str, open_it: Callable[[], BackendCandidate]) -> Seen | None:
        """Return the same call examined on another candidate; None if that fails, or shows no layers."""
        if (what, seen.case) not in self._runs:
            self._runs[what, seen.case] = None
            try:
                if what not in self._candidates:
                    self._candidates[what] = None
                    self._candidates[what] = self._bound(open_it(), seen)
                candidate = self._candidates[what]
                if candidate is not None:
                    with contextlib.closing(candidate):
                        again = examine(observe(seen.case, candidate, seen.options))
                    self._runs[what, seen.case] = (
                        None if candidate.file.untappable and not again.causes else again
                    )
            except GraphcheckError as error:
                self.note_failure(what, error)
        return self._runs[what, seen.case]

    def _bound(self, candidate: BackendCandidate, seen: Seen) -> BackendCandidate:
        if candidate.file.path == seen.candidate.file.path:
            return candidate
        bound = binding.bind(candidate, seen.case, self._subject, seen.options).candidate
        return candidate.fed(bound.feeding)


def _has(seen: Seen, cause: Cause) -> bool:
    return any(same_fault(cause, other, loosely=True) for other in seen.causes)


def _evident(cause: Cause, seen: Seen) -> Staged | None:
    """Return the stage where the examination itself shows it."""
    kind = cause.finding.kind
    if cause.supplied:
        return Staged("inputs")
    if cause.maybe_supplied:
        return Staged(None)
    if cause.only_deployed and not seen.refusal:
        return Staged("kernel")
    if kind == "state" or (kind == "interface" and not seen.refusal):
        return Staged("converter")
    if cause.value is None and kind in ("precision", "budget"):
        is_quantized = cause.over_budget is not None and seen.tolerance.policy.bits
        return Staged("quantization" if is_quantized else None)
    if hint := shared_scale.of_masked_scores(cause):
        return Staged("quantization", hint=hint)
    if rightly.is_only_rounded(cause):
        return Staged("calibration")
    if seen.candidate.file.plain or seen.candidate.file.traits.is_plain:
        return Staged("converter")
    return None
