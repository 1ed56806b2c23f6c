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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphcheck import progress
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.kind import workers_for
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.observing import calibrated, observe
from graphcheck.check.probes import thorough
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.check.schedules.generating import Generation
from graphcheck.check.totals import sweep
from graphcheck.errors import ProviderError
from graphcheck.options import Options
from graphcheck.reference.model import Case, Reference
from graphcheck.repair.workshop import Checked, Files, Workshop, quietly
from graphcheck.report import wording
from graphcheck.results import Comparison, Finding
from graphcheck.runtime.client import Worker
from graphcheck.verdict.excuses import TIGHT


class Flaw(NamedTuple):
    """Why a file is not proved."""

    why: str  # for the report
    findings: Sequence[Finding] = ()  # the errors behind it, where its layers were compared


class _ProbedPart(NamedTuple):
    """What the probes of one of the first files start from."""

    reference: Reference  # of the module that it holds
    candidate: OnnxCandidate
    case: Case
    options: Options


class Proof:
    """Holds files to the first one: whatever that got right, they must too."""

    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self._is_low_precision = any(seen.tolerance.policy.lossy for seen in shop.first.examined)
        has_meant_cause = any(cause.meant for cause in shop.first.causes)
        self._has_meant_deviation = has_meant_cause and not self._is_low_precision

    # Single samples and probes.

    @functools.cached_property
    def _probed_parts(self) -> dict[int, _ProbedPart]:
        """The files that take a first call, by their parts. One that needs a past has no probes."""
        shop = self._shop
        job = shop.job
        if len(shop.first.files.parts) == 1:
            only = shop.first_sample
            return {0: _ProbedPart(job.reference, only.candidate, only.case, job.options)}

        assert isinstance(shop.script, Generation)
        probed = {}
        for stepped in filter(None, (shop.script.encoder, shop.script.prompt)):
            assert isinstance(stepped.candidate, OnnxCandidate)
            part = shop.part_of(stepped.candidate)
            first = self._first_calls(shop.first).get(part)
            if first is None or first.case.step:
                continue
            # A probe is one call, and nothing reads its cache.
            candidate = dataclasses.replace(stepped.candidate, cache=dict.fromkeys(stepped.candidate.cache))
            options = dataclasses.replace(
                first.options, skip_input=(*first.options.skip_input, *stepped.made_inputs)
            )
            probed[part] = _ProbedPart(stepped.reference, candidate, first.case, options)
        return probed

    def _first_calls(self, result: Checked) -> dict[int, Examination[OnnxCandidate]]:
        """Return the first examination of each file that has run, by its part."""
        first_calls: dict[int, Examination[OnnxCandidate]] = {}
        for seen in result.examined:
            first_calls.setdefault(self._shop.part_of(seen.candidate), seen)
        return first_calls

    def probes_of(self, seen: Examination[OnnxCandidate]) -> Iterator[Case]:
        """Yield the inputs that `--probe` derives from a sample."""
        probed = self._probed_parts.get(self._shop.part_of(seen.candidate))
        if probed is None:
            return iter(())
        return self._probes_from(probed._replace(candidate=self._for_probes(seen.candidate), case=seen.case))

    def _probes_from(self, probed: _ProbedPart) -> Iterator[Case]:
        runner = ProbeRunner(probed.reference, probed.candidate, probed.case, probed.options.skip_input)
        return thorough.cases(runner, low_precision=self._is_low_precision)

    def _for_probes(self, candidate: OnnxCandidate) -> OnnxCandidate:
        """Return a file fed by the model alone. A decoder was examined on its own encoder's output."""
        if len(self._shop.first.files.parts) == 1:
            return candidate
        like = self._probed_parts[self._shop.part_of(candidate)].candidate
        return dataclasses.replace(like, source=candidate.source, loaded=candidate.loaded)

    @functools.cached_property
    def probes(self) -> dict[Case, bool]:
        """The probes of the first sample, and whether the first file passes each."""
        progress.step("running the original file on extra inputs")
        passes = {}
        for probed in self._probed_parts.values():
            with contextlib.closing(probed.candidate), quietly():
                for probe in self._probes_from(probed):
                    passes[probe] = not self.failure(probe, probed.candidate, closely=False)
        return passes

    def probes_for(self, candidate: OnnxCandidate) -> dict[Case, bool]:
        """Return those of the `probes` that are inputs of this file."""
        shop = self._shop
        part = shop.part_of(candidate)
        return {probe: passes for probe, passes in self.probes.items() if shop.part_named(probe.file) == part}

    def failure(
        self, case: Case, candidate: OnnxCandidate, *, closely: bool = True
    ) -> Examination[OnnxCandidate] | None:
        """Return the examination of a sample or a probe if its outputs are wrong, and else None.

        Only a close look measures the limit of an output that is far off, which takes several runs.
        """
        options = self._shop.job.options
        if case.probe:
            options = self._probed_parts[self._shop.part_of(candidate)].options
            candidate = self._for_probes(candidate)
        seen = observe(case, candidate, options)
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

    def finish(self, result: Checked) -> Comparison | Flaw:
        """Finish the proof of files that were compared on one provider, and return their report or flaw."""
        if result.comparison.verdict != "pass":
            return _flaw_of_a_mismatch(result.comparison)
        first_calls = self._first_calls(result)
        lost_output = self._first_lost_output(first_calls)
        if lost_output is not None:
            return Flaw(f"it lacks {lost_output}")

        progress.step(f"checking the result on {len(self.probes)} extra inputs")
        still_wrong = []
        for seen in first_calls.values():
            candidate = seen.candidate
            probes = self.probes_for(candidate)
            with contextlib.closing(candidate), quietly():
                flaw = self.first_flaw(candidate, [probe for probe, passes in probes.items() if passes])
                if flaw:
                    return Flaw(f"it fails on {flaw.why}, which the original file passes", flaw.findings)
                for probe, passed_before in probes.items():
                    if not passed_before and self.failure(probe, candidate, closely=False):
                        still_wrong.append(probe)

        outcome = self.on_every_provider(result)
        if isinstance(outcome, Flaw):
            return outcome
        notice = _notice_of_probes(len(self.probes), sum(self.probes.values()), still_wrong)
        return dataclasses.replace(outcome, notices=[*outcome.notices, notice])

    def _first_lost_output(self, first_calls: Mapping[int, Examination[OnnxCandidate]]) -> str | None:
        """Return the name of an output that one of the first files has, and its successor lacks."""
        for part, before in self._first_calls(self._shop.first).items():
            after = first_calls.get(part, before)  # a file that has not run has lost nothing
            for position in before.outputs:
                if position not in after.pairs and position not in after.skip:
                    return before.case.tape.outputs[position].name
        return None

    def on_every_provider(self, result: Checked) -> Comparison | Flaw:
        """Return the files' report on all providers that the user named, or else where they fail.

        They must also pass in a session with no options, which is how most of their users will run them.
        """
        job = self._shop.job
        loaded = result.files.step.loaded
        workers = workers_for(job.options, job.workers)
        has_asked_level = loaded.opt_level == job.options.opt_level
        reports = {}
        for worker in workers:
            if worker is loaded.worker and has_asked_level:
                reports[worker.provider.name] = result.comparison
            else:
                reports[worker.provider.name] = self._diagnose_on(
                    result.files, worker, job.options
                ).comparison

        comparison = sweep.joined(reports) if len(reports) > 1 else result.comparison
        if comparison.verdict != "pass":
            failing = [provider for provider, report in reports.items() if report.verdict != "pass"]
            return Flaw(f"it fails on {failing[0]}")

        has_run_at_defaults = (
            job.options.opt_level == Options.opt_level and self._shop.cpu_worker() in workers
        )
        if not has_run_at_defaults:
            at_defaults = self.at_defaults(result.files)
            if at_defaults is None or at_defaults.comparison.verdict != "pass":
                return Flaw("it fails in plain onnxruntime, at its defaults")
        return comparison

    def at_defaults(self, files: Files) -> Checked | None:
        """Compare some files on the CPU, in sessions with no options; None if they cannot run so."""
        options = dataclasses.replace(self._shop.job.options, opt_level=Options.opt_level)
        try:
            return self._diagnose_on(files, self._shop.cpu_worker(), options)
        except ProviderError as error:
            self._shop.note("plain onnxruntime", error.cause)
            return None

    def _diagnose_on(self, files: Files, worker: Worker, options: Options) -> Checked:
        progress.step(f"checking the result on {worker.name}")
        return self._shop.diagnose_on(files, worker, options)


def _errors_among(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def _flaw_of_a_mismatch(comparison: Comparison) -> Flaw:
    errors = _errors_among(comparison.findings)
    if not errors:
        return Flaw("it does not pass compare")
    return Flaw(f"compare finds {wording.what_is_wrong(errors[0])}", errors)


def _notice_of_probes(total: int, passed_before: int, still_wrong: Sequence[Case]) -> str:
    """Say how the result did on the probes, beside the first file."""
    passed = total - len(still_wrong)
    notice = f"The result passes {passed} of {total} probes (extra inputs)"
    if passed > passed_before:
        notice += f", and the original file {passed_before}."
    else:
        notice += ": all that the original file passes."
    if still_wrong:
        notice += f" Both fail on {still_wrong[0].label}; compare --probe says where."
    return notice
