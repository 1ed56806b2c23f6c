"""What a repair must pass before it is written.

A search sees few inputs, so its result may be right on those alone. The proof holds that result to the first
file. It must pass `compare`, keep every output, pass each probe that the first file passes, and work on each
provider that the user named as well as in plain onnxruntime.

The invariant: whatever the first file was seen to get right, a proved file gets right too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from graphcheck import progress
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.kind import workers_for
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.observing import calibrated, observe
from graphcheck.check.probes import thorough
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.check.totals import sweep
from graphcheck.errors import ProviderError
from graphcheck.options import Options
from graphcheck.pipeline import Diagnosis
from graphcheck.reference.model import Case
from graphcheck.repair.workshop import Workshop, quietly
from graphcheck.results import Comparison, Finding
from graphcheck.runtime.client import Worker
from graphcheck.verdict.excuses import TIGHT


class Flaw(NamedTuple):
    """Why a file is not proved."""

    why: str  # for the report
    findings: Sequence[Finding] = ()  # the errors behind it, where its layers were compared


class Proof:
    """Holds files to the first one: whatever that got right, they must too."""

    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self._is_low_precision = shop.first_sample.tolerance.policy.lossy
        has_meant_cause = any(cause.meant for cause in shop.first.causes)
        self._has_meant_deviation = has_meant_cause and not self._is_low_precision

    # Single samples and probes.

    def probes_of(self, seen: Examination[OnnxCandidate]) -> Iterator[Case]:
        """Yield the inputs that `--probe` derives from a sample."""
        job = self._shop.job
        runner = ProbeRunner(job.reference, seen.candidate, seen.case, job.options.skip_input)
        return thorough.cases(runner, low_precision=self._is_low_precision)

    @functools.cached_property
    def probes(self) -> dict[Case, bool]:
        """The probes of the first sample, and whether the first file passes each."""
        first_sample = self._shop.first_sample
        progress.step("probing the first file")
        passes = {}
        with contextlib.closing(first_sample.candidate), quietly():
            for probe in self.probes_of(first_sample):
                self._shop.check_time()
                passes[probe] = not self.failure(probe, first_sample.candidate, closely=False)
        return passes

    def failure(
        self, case: Case, candidate: OnnxCandidate, *, closely: bool = True
    ) -> Examination[OnnxCandidate] | None:
        """Return the examination of a sample or a probe if its outputs are wrong, and else None.

        Only a close look measures the limit of an output that is far off, which takes several runs.
        """
        seen = observe(case, candidate, self._shop.job.options)
        is_nearly_right = all(seen.outputs[position].error <= TIGHT for position in seen.failing)
        if closely or is_nearly_right:
            seen = calibrated(seen)
        if seen.failing and self._has_meant_deviation:
            seen = examine(seen).released()  # only the layers can tell that the deviation explains an output
        if seen.failing or seen.refusal:
            return seen
        seen.observation.discard()
        return None

    def first_flaw(self, candidate: OnnxCandidate, cases: Iterable[Case]) -> Flaw | None:
        """Return a flaw that names the first of these cases that a file fails; None if it fails none.

        At low precision a probe counts only if it would fail `--probe`. That takes an error among its
        findings, or else `--strict`.
        """
        is_strict = self._shop.job.options.strict
        with quietly():
            for case in cases:
                seen = self.failure(case, candidate)
                if seen is None:
                    continue
                needs_an_error = self._is_low_precision and case.probe and not is_strict
                if not needs_an_error:
                    return Flaw(case.label)
                if case.degenerate:
                    continue  # healthy runtimes differ on such an input too
                errors = _errors_among(cause.finding for cause in examine(seen).causes)
                if errors:
                    return Flaw(case.label, errors)
        return None

    # A whole file.

    def finish(self, result: Diagnosis) -> Comparison | Flaw:
        """Finish the proof of a file that was compared on one provider, and return its report or its flaw."""
        if result.comparison.verdict != "pass":
            return _flaw_of_a_mismatch(result.comparison)
        seen = result.examined[0]
        lost_output = self._first_lost_output(seen)
        if lost_output is not None:
            return Flaw(f"it lacks {lost_output}")

        right_before = [probe for probe, passes in self.probes.items() if passes]
        wrong_before = [probe for probe, passes in self.probes.items() if not passes]
        progress.step(f"proving it on {len(self.probes)} probes")
        candidate = seen.candidate
        with contextlib.closing(candidate), quietly():
            flaw = self.first_flaw(candidate, right_before)
            if flaw:
                return Flaw(f"it fails {flaw.why}, which the first file passes", flaw.findings)
            still_wrong = [probe for probe in wrong_before if self.failure(probe, candidate, closely=False)]

        outcome = self.on_every_provider(result)
        if isinstance(outcome, Flaw):
            return outcome
        notice = _notice_of_probes(len(self.probes), len(right_before), still_wrong)
        return dataclasses.replace(outcome, notices=[*outcome.notices, notice])

    def _first_lost_output(self, seen: Examination[OnnxCandidate]) -> str | None:
        """Return the name of an output that the first file has and this one lacks."""
        first_sample = self._shop.first_sample
        for position in first_sample.outputs:
            if position not in seen.pairs and position not in seen.skip:
                return first_sample.case.tape.outputs[position].name
        return None

    def on_every_provider(self, result: Diagnosis) -> Comparison | Flaw:
        """Return a file's report on all providers that the user named, or else where it fails.

        It must also pass in a session with no options, which is how most of its users will run it.
        """
        job = self._shop.job
        candidate = result.examined[0].candidate
        workers = workers_for(job.options, job.workers)
        has_asked_level = candidate.loaded.opt_level == job.options.opt_level
        reports = {}
        for worker in workers:
            if worker is candidate.loaded.worker and has_asked_level:
                reports[worker.provider.name] = result.comparison
            else:
                reports[worker.provider.name] = self._diagnose_on(candidate, worker, job.options).comparison

        comparison = sweep.joined(reports) if len(reports) > 1 else result.comparison
        if comparison.verdict != "pass":
            failing = [provider for provider, report in reports.items() if report.verdict != "pass"]
            return Flaw(f"it fails on {failing[0]}")

        has_run_at_defaults = (
            job.options.opt_level == Options.opt_level and self._shop.cpu_worker() in workers
        )
        if not has_run_at_defaults:
            at_defaults = self.at_defaults(candidate)
            if at_defaults is None or at_defaults.comparison.verdict != "pass":
                return Flaw("it fails in plain onnxruntime, at its defaults")
        return comparison

    def at_defaults(self, candidate: OnnxCandidate) -> Diagnosis | None:
        """Compare a candidate's file on the CPU, in a session with no options; None if it cannot run so."""
        options = dataclasses.replace(self._shop.job.options, opt_level=Options.opt_level)
        try:
            return self._diagnose_on(candidate, self._shop.cpu_worker(), options)
        except ProviderError as error:
            self._shop.note("plain onnxruntime", error.cause)
            return None

    def _diagnose_on(self, candidate: OnnxCandidate, worker: Worker, options: Options) -> Diagnosis:
        progress.step(f"proving it on {worker.name}")
        return self._shop.diagnose_on(candidate.source.graph, worker, options)


def _errors_among(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _flaw_of_a_mismatch(comparison: Comparison) -> Flaw:
    errors = _errors_among(comparison.findings)
    if not errors:
        return Flaw("it does not pass compare")
    place = errors[0].modules[0] or "the model"
    return Flaw(f"it does not pass compare: {errors[0].kind} in {place}", errors)


def _notice_of_probes(total: int, passed_before: int, still_wrong: Sequence[Case]) -> str:
    """Say how the result did on the probes, beside the first file."""
    passed = total - len(still_wrong)
    notice = f"The result passes {passed} of {total} probes"
    if passed > passed_before:
        notice += f", and the first file {passed_before}."
    else:
        notice += ": all that the first file passes."
    if still_wrong:
        notice += f" Both fail {still_wrong[0].label}; compare --probe says where."
    return notice
