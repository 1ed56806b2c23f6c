"""`compare`, from the model to the verdict: reference, candidate, evidence, explanation, report."""

from __future__ import annotations

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphcheck import collector, disk, preflight, progress, time_limits
from graphcheck.align.blame import Cause
from graphcheck.candidates import saving
from graphcheck.candidates.dump.kind import DumpKind
from graphcheck.candidates.kind import Kind, Setting
from graphcheck.check import driver
from graphcheck.check.call.examination import Examination
from graphcheck.check.schedules import outputs_only
from graphcheck.check.schedules.schedule import Check
from graphcheck.check.totals import summary, sweep
from graphcheck.check.totals.costs import Costs
from graphcheck.check.totals.logbook import Logbook
from graphcheck.check.totals.metrics import Metrics
from graphcheck.errors import GraphcheckError, ProviderError, TimedOut
from graphcheck.explain import diagnosis, harm
from graphcheck.explain.keeping import Kept
from graphcheck.interface.deployment import Deployment
from graphcheck.loading import models
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.reference import submodule
from graphcheck.reference.model import Reference
from graphcheck.results import Comparison, Gap
from graphcheck.runtime import in_process
from graphcheck.runtime.client import Workers
from graphcheck.verdict import Evidence, verdict


def check(spec: str, options: Options) -> Comparison:
    """Load a MODEL by its spelling and compare it, for a zoo's job. The command calls `compare` itself."""
    with Workers() as workers:
        kind = preflight.start(options, workers)
        return compare(models.load(spec, options), options, kind=kind)


def compare(
    subject: Subject,
    options: Options,
    *,
    workers: Workers | None = None,
    kind: Kind | None = None,
    depth: str = "stages",
    kept: Kept | None = None,
) -> Comparison:
    """Compare a model with the candidate that the options name.

    Args:
        subject: The model and its samples.
        options: What to check, and how.
        workers: Processes to use and leave running.
        kind: The candidate's, if the caller has started it already.
        depth: "outputs" (no findings; for packs of operators), "layers" (no search for stages) or "stages".
        kept: Keeps the layers' tensors for afterwards.
    """
    with collector.paced(), time_limits.for_runs(options.timeout), contextlib.ExitStack() as stack:
        kind = kind or preflight.start(options, workers or stack.enter_context(Workers()))
        stack.callback(kind.close)
        scratch = kept.folder if kept else stack.enter_context(disk.scratch_folder())
        stack.enter_context(disk.explaining())
        stack.enter_context(in_process.with_custom_ops(options))
        disk.require(disk.LEAST_BYTES)
        job = Job.of(subject, options, kind, scratch, depth, kept)
        if isinstance(kind, DumpKind) and not kind.dump.has_values:  # so there is nothing to align
            from graphcheck import dump_command

            return dump_command.compare_statistics(job.reference.subject, options, kind.dump)

        deployments = kind.open(job)
        first, *others = deployments.values()
        if others:
            comparison = sweep.joined({name: job.attempt(each) for name, each in deployments.items()})
        else:
            comparison = job.against(first).comparison
        if options.save is None:
            return comparison
        saved = saving.save(kind.converted_file(first), options, passes=comparison.verdict == "pass")
        return dataclasses.replace(comparison, notices=[*comparison.notices, saved])


def _count_gaps(evidence: list[Evidence]) -> int:
    return len({gap for part in evidence for gap in part.gaps})


@dataclass(frozen=True)
class Diagnosis:
    """A comparison, with the evidence behind it, which lasts as long as the job's scratch folder."""

    comparison: Comparison
    causes: list[Cause]
    examined: list[Examination[Any]]  # the first sample's comes first


@dataclass(frozen=True)
class Job(Setting):
    """One reference, to which any number of candidates of one kind can be held."""

    kind: Kind
    depth: str
    kept: Kept | None = None

    @classmethod
    def of(
        cls,
        subject: Subject,
        options: Options,
        kind: Kind,
        scratch: Path,
        depth: str,
        kept: Kept | None = None,
    ) -> Job:
        if options.module:
            subject = submodule.part_of(subject, options.module, options.seed)
        return cls(
            Reference(subject, options.seed, scratch), options, kind.workers, scratch, kind, depth, kept
        )

    def against(self, deployment: Deployment[Any]) -> Diagnosis:
        """Check a candidate of any kind, explain its faults, and return its report."""
        searches = self.depth == "stages"
        try:
            log = self._logbook(deployment, self.options)
        except ProviderError as error:
            raise (self.kind.located(error, deployment) if searches else error) from None
        second = self._second_run(deployment, log)
        evidence = log.evidence(second)  # all that follows only explains it

        explainer = self.kind.explainer(self, searches=searches)
        shown = harm.measured([*second, *log.examined], log.costs, thorough=searches)
        causes = diagnosis.explained(shown, explainer, self.options)
        if searches:
            causes = [self._with_precision_tried(cause, deployment, log) for cause in causes]
        log.examined[0] = log.examined[0].adding(notices=explainer.notices)
        if deployment.others:
            log.notices.append(f"The folder's other files were not checked: {', '.join(deployment.others)}.")

        costs = harm.costs_of(log.examined, causes, log.costs, log.notices) if searches else []
        comparison = summary.summarize(self.reference.subject, log, evidence, causes, self.options)
        comparison = dataclasses.replace(comparison, costs=costs)
        if deployment.name:
            comparison = dataclasses.replace(comparison, against=deployment.name)
        if self.kept:
            self.kept.add(causes, summary.shown_of(log.examined))
        return Diagnosis(comparison, causes, [*log.examined, *second])

    def attempt(self, deployment: Deployment[Any]) -> Comparison:
        """Return one provider's report in a sweep, where its failure must not cost the others theirs."""
        try:
            return self.against(deployment).comparison
        except (ProviderError, TimedOut) as error:
            return Comparison("error", model=self.reference.subject.name, error=str(error))

    def _with_precision_tried(self, cause: Cause, deployment: Deployment[Any], log: Logbook) -> Cause:
        """Return a cause with its lower `--precision` for a workaround, if the whole check passes with it."""
        if cause.computes_like is None:
            return cause
        flag = f"--precision {cause.computes_like}"
        progress.step(f"trying {flag}")
        options = dataclasses.replace(self.options, precision=cause.computes_like)
        job = dataclasses.replace(self, options=options, depth="layers")
        try:
            lowered = self.kind.at_precision(job, deployment)
            again = job._logbook(lowered, options)
            evidence = again.evidence(job._second_run(lowered, again))
        except GraphcheckError as error:
            log.notices.append(
                f"As a workaround, {flag} was tried, and failed: {error.cause.splitlines()[0]}"
            )
            return cause
        # A stream that cannot be read again leaves a gap in place of its later samples.
        has_seen_as_much = _count_gaps(evidence) <= _count_gaps(log.evidence())
        if has_seen_as_much and verdict(evidence, strict=options.strict) == "pass":
            return cause.but(workaround=f"{flag} accepts this loss")
        return cause

    def _logbook(
        self, deployment: Deployment[Any], options: Options, beside: Examination | None = None
    ) -> Logbook:
        with contextlib.ExitStack() as stack:
            for part in deployment.parts:
                stack.callback(part.close)
            if self.depth == "outputs":
                return outputs_only.observed(self.reference, deployment.step, options)
            log = Logbook(costs=Costs(thorough=self.depth == "stages"))
            check = Check(self.reference, options, Metrics(options.metric), log, beside)
            return driver.drive(check, self.kind.schedules(check, deployment))

    def _second_run(self, deployment: Deployment[Any], log: Logbook) -> list[Examination]:
        """Return the examined calls of the further check that a kind may need, or enter a gap for it."""
        run = None if self.depth == "outputs" else self.kind.second_run(self, deployment, log)
        if run is None:
            return []
        first = log.examined[0]
        try:
            examined = self._logbook(
                run.open(), run.options, first if run.repeats_the_first else None
            ).examined
        except ProviderError as error:
            log.examined[0] = first.adding(
                gaps=[Gap(f"the {deployment.step.interface.noun} {run.what}", error.cause)]
            )
            return []
        if not run.repeats_the_first:
            return examined

        # The report's outputs and metrics are the first run's, so a finding says in which run it shows.
        labelled = []
        for seen in examined:
            labelled.append(seen.but(causes=tuple(cause.adding(f"seen {run.what}") for cause in seen.causes)))
        return labelled
