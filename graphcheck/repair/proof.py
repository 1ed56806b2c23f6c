"""What a repair must pass before it is written."""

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
from graphcheck.runtime import providers
from graphcheck.runtime.client import Worker
from graphcheck.verdict.excuses import TIGHT


class Flaw(NamedTuple):
    """Why a file is not proved."""

    said: str
    findings: Sequence[Finding] = ()


class Proof:
    """Holds files to the first one: whatever that got right, they must too."""

    def __init__(self, shop: Workshop) -> None:
        self._shop = shop
        self._lossy = shop.start.tolerance.policy.lossy
        self._has_meant_deviation = not self._lossy and any(cause.meant for cause in shop.first.causes)

    def probes_of(self, seen: Examination[OnnxCandidate]) -> Iterator[Case]:
        """Yield the inputs that `--probe` derives from a sample."""
        job = self._shop.job
        runner = ProbeRunner(job.reference, seen.candidate, seen.case, job.options.skip_input)
        return thorough.cases(runner, low_precision=self._lossy)

    @functools.cached_property
    def probes(self) -> dict[Case, bool]:
        """Those of the first sample, and whether the first file passes each."""
        start = self._shop.start
        progress.step("probing the first file")
        passes = {}
        with contextlib.closing(start.candidate), quietly():
            for case in self.probes_of(start):
                self._shop.go_on()
                passes[case] = not self.failure(case, start.candidate, closely=False)
        return passes

    def failure(
        self, case: Case, candidate: OnnxCandidate, *, closely: bool = True
    ) -> Examination[OnnxCandidate] | None:
        """Return the examination of a sample or a probe, if its outputs are wrong.

        Only a close look measures the limit of an output that is far off, which takes several runs.
        """
        seen = observe(case, candidate, self._shop.job.options)
        if closely or all(seen.outputs[position].error <= TIGHT for position in seen.failing):
            seen = calibrated(seen)
        if seen.failing and self._has_meant_deviation:  # only the layers can tell that it explains an output
            seen = examine(seen).released()
        if seen.failing or seen.refusal:
            return seen
        seen.observation.discard()
        return None

    def broken(self, candidate: OnnxCandidate, cases: Iterable[Case]) -> Flaw | None:
        """Name the first of these that a file fails. At low precision that takes what fails `--probe`."""
        with quietly():
            for case in cases:
                if not (seen := self.failure(case, candidate)):
                    continue
                if not (self._lossy and case.probe) or self._shop.job.options.strict:
                    return Flaw(case.label)
                findings = [] if case.degenerate else [cause.finding for cause in examine(seen).causes]
                if errors := [finding for finding in findings if finding.severity == "error"]:
                    return Flaw(case.label, errors)
        return None

    def concluded(self, result: Diagnosis) -> Comparison | Flaw:
        """Finish the proof of a file that was compared on one provider, and return its report."""
        start, seen = self._shop.start, result.examined[0]
        if result.comparison.verdict != "pass":
            errors = [finding for finding in result.comparison.findings if finding.severity == "error"]
            named = "".join(f": {f.kind} in {f.modules[0] or 'the model'}" for f in errors[:1])
            return Flaw(f"it does not pass compare{named}", errors)
        if lost := [p for p in start.outputs if p not in seen.pairs and p not in seen.skip]:
            return Flaw(f"it lacks {start.case.tape.outputs[lost[0]].name}")
        passed = [case for case, passes in self.probes.items() if passes]
        progress.step(f"proving it on {len(self.probes)} probes")
        with contextlib.closing(seen.candidate), quietly():
            if flaw := self.broken(seen.candidate, passed):
                return flaw._replace(said=f"it fails {flaw.said}, which the first file passes")
            left = [
                case
                for case in self.probes
                if case not in passed and self.failure(case, seen.candidate, closely=False)
            ]
        comparison = self.everywhere(result)
        if isinstance(comparison, Flaw):
            return comparison
        total = len(self.probes)
        said = f"The result passes {total - len(left)} of {total} probes"
        gained = total - len(left) > len(passed)
        said += f", and the first file {len(passed)}." if gained else ": all that the first file passes."
        said += f" Both fail {left[0].label}; compare --probe says where." if left else ""
        return dataclasses.replace(comparison, notices=[*comparison.notices, said])

    def everywhere(self, result: Diagnosis) -> Comparison | Flaw:
        """The same on the other providers that were named, and in a session with no options."""
        job, own = self._shop.job, result.examined[0].candidate
        found = {}
        for worker in workers_for(job.options, job.workers):
            same = worker is own.loaded.worker and own.loaded.opt_level == job.options.opt_level
            found[worker.provider.name] = (
                result.comparison if same else self._on(own, worker, job.options).comparison
            )
        comparison = sweep.joined(found) if len(found) > 1 else result.comparison
        if comparison.verdict != "pass":
            return Flaw(f"it fails on {next(name for name in found if found[name].verdict != 'pass')}")
        plain = job.options.opt_level == Options.opt_level and self._cpu in workers_for(
            job.options, job.workers
        )
        if not plain and not ((usual := self.at_defaults(own)) and usual.comparison.verdict == "pass"):
            return Flaw("it fails in plain onnxruntime, at its defaults")
        return comparison

    @property
    def _cpu(self) -> Worker:
        return self._shop.job.workers.get(providers.resolve("cpu"))

    def at_defaults(self, like: OnnxCandidate) -> Diagnosis | None:
        """Compare a file in a session with no options; None if it does not run there."""
        try:
            return self._on(
                like, self._cpu, dataclasses.replace(self._shop.job.options, opt_level=Options.opt_level)
            )
        except ProviderError as error:
            self._shop.note("plain onnxruntime", error.cause)
            return None

    def _on(self, like: OnnxCandidate, worker: Worker, options: Options) -> Diagnosis:
        progress.step(f"proving it on {worker.name}")
        return self._shop.diagnose_on(like.source.graph, worker, options)
