"""`compare`, from the model to the verdict: reference, candidate, evidence, explanation, report."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from graphcheck.align.blame import Cause
from graphcheck.candidates import Candidate
from graphcheck.candidates.onnx import refused_node
from graphcheck.candidates.onnx.candidate import Source
from graphcheck.candidates.onnx.folder import Deployment, Files, files_of
from graphcheck.candidates.onnx.stages import Ladder
from graphcheck.check.call.examination import Examination
from graphcheck.check.schedules import planning
from graphcheck.check.schedules.samples import examine_all
from graphcheck.check.schedules.steps import examine_steps
from graphcheck.check.totals import pooled_flips, summary, sweep
from graphcheck.check.totals.checked import Checked
from graphcheck.errors import ProviderError
from graphcheck.explain import diagnosis
from graphcheck.explain.keeping import Kept
from graphcheck.graph import arithmetic
from graphcheck.loading import hub_files, models
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.precision import FP16, POLICIES
from graphcheck.preflight import open_dump, start_workers
from graphcheck.reference import submodule
from graphcheck.reference.model import Reference
from graphcheck.results import Comparison, Gap
from graphcheck.runtime import providers
from graphcheck.runtime.client import Workers

if TYPE_CHECKING:
    from graphcheck.candidates.onnx.export import Exported
    from graphcheck.dumps import Dump


def check(
    spec: str, options: Options, *, workers: Workers | None = None, dump: Dump | None = None
) -> Comparison:
    """Load a MODEL as the command line spells it, and compare it."""
    with contextlib.nullcontext(workers) if workers else Workers() as pool:
        start_workers(options, pool)
        return compare(models.load(spec, options), options, workers=pool, dump=dump)


def compare(
    subject: Subject,
    options: Options,
    *,
    workers: Workers | None = None,
    depth: str = "stages",
    exported: Exported | None = None,
    dump: Dump | None = None,
    kept: Kept | None = None,
) -> Comparison:
    """Compare a model with its graph or its dump; a caller may have `exported` it, or opened the `dump`.

    `depth` is "outputs" (no findings; for packs of operators), "layers" (no stages) or "stages".
    What is `kept` gives the layers' tensors afterwards.
    """
    with (
        contextlib.nullcontext(workers) if workers else Workers() as pool,
        contextlib.nullcontext(kept.folder)
        if kept
        else tempfile.TemporaryDirectory(prefix="graphcheck-", ignore_cleanup_errors=True) as folder,
    ):
        job = dataclasses.replace(Job.of(subject, options, pool, Path(folder), depth), kept=kept)
        if (dump := dump or open_dump(options)) and not dump.has_values:
            from graphcheck import dump_command

            return dump_command.compare_statistics(job.reference.subject, options, dump)
        candidates = job.candidates(exported, dump)
        if len(candidates) == 1:
            return job.against(*candidates.values()).comparison
        return sweep.joined({name: job.attempt(candidate) for name, candidate in candidates.items()})


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """A comparison, with the evidence behind it, which lasts as long as the job's scratch folder."""

    comparison: Comparison
    causes: list[Cause]
    examined: list[Examination]  # the first sample's comes first


@dataclasses.dataclass(frozen=True)
class Job:
    """One reference, to which any number of candidates can be held."""

    reference: Reference
    options: Options
    workers: Workers
    scratch: Path
    depth: str
    kept: Kept | None = None

    @classmethod
    def of(cls, subject: Subject, options: Options, workers: Workers, scratch: Path, depth: str) -> Job:
        if options.module:
            subject = submodule.part_of(subject, options.module, options.seed)
        return cls(Reference(subject, options.seed, scratch), options, workers, scratch, depth)

    def candidates(self, exported: Exported | None, dump: Dump | None) -> dict[str, Candidate | Deployment]:
        reference, options, scratch = self.reference, self.options, self.scratch
        if dump:
            from graphcheck.candidates.dump.candidate import DumpCandidate

            return {"dump": DumpCandidate(dump, str(options.dump))}
        chosen = start_workers(options, self.workers)
        if len(chosen) == 1:
            chosen[0].check()  # before the export, which is slow
        obtain = functools.partial(Source.obtain, reference.subject, reference.graph, options)
        if exported:
            sources = Files(None, source := Source.of_export(exported, scratch), source)
        elif options.onnx is None:
            tape = reference.cases[0].tape
            sources = Files(None, source := obtain(tape.digest() if options.cache else "", scratch), source)
        else:
            sources = files_of(hub_files.local(options.onnx)).map(functools.partial(obtain, "", scratch))
        on = functools.partial(Source.on, options=options, scratch=scratch)
        return {each.provider.name: sources.map(functools.partial(on, worker=each)) for each in chosen}

    def check(
        self, candidate: Candidate | Deployment, options: Options, beside: Examination | None = None
    ) -> Checked:
        reference, shallow = self.reference, self.depth == "outputs"
        if not isinstance(candidate, Files):
            return examine_all(reference, candidate, options)
        with contextlib.ExitStack() as stack:
            for part in candidate.parts:
                stack.callback(part.close)
            if not shallow and (planned := planning.plan(reference, candidate, options)):
                checked = examine_steps(reference, planned, options)
            else:
                checked = examine_all(reference, candidate.step, options, shallow=shallow, beside=beside)
        checked = pooled_flips.with_pooled_flips(checked)
        unchecked = [f"The folder's other files were not checked: {', '.join(candidate.others)}."]
        return dataclasses.replace(checked, notices=[*checked.notices, *unchecked * bool(candidate.others)])

    def against(self, candidate: Candidate | Deployment) -> Diagnosis:
        reference, options = self.reference, self.options
        try:
            checked = self.check(candidate, options)
        except ProviderError as error:
            parts = candidate.parts if isinstance(candidate, Files) and self.depth == "stages" else ()
            raise functools.reduce(refused_node.located, (part.target for part in parts), error) from None
        on_cpu, gaps = self._cross_check(candidate, checked)
        examined = [checked.examined[0].adding(gaps=gaps), *checked.examined[1:]]
        evidence = [*(seen.evidence for seen in (*examined, *on_cpu)), *checked.evidence]
        ladder = Ladder(reference, options, self.workers, self.scratch) if self.depth == "stages" else None
        causes, notices = diagnosis.explain([*on_cpu, *examined], ladder, options)
        examined[0] = examined[0].adding(notices=notices)
        checked = dataclasses.replace(checked, examined=examined, evidence=evidence)
        comparison = summary.summarize(reference.subject, checked, causes, options)
        if self.kept:
            self.kept.add(causes, summary.shown_of(examined))
        return Diagnosis(comparison, causes, [*examined, *on_cpu])

    def attempt(self, candidate: Candidate | Deployment) -> Comparison:
        """In a sweep, one provider's failure does not cost the others' results."""
        try:
            return self.against(candidate).comparison
        except ProviderError as error:
            return Comparison("error", model=self.reference.subject.name, error=str(error))

    def _cross_check(
        self, files: Candidate | Deployment, checked: Checked
    ) -> tuple[list[Examination], list[Gap]]:
        """Check the graph on the CPU too, in an arithmetic that shows what the first run would hide."""
        if not isinstance(files, Files) or self.depth == "outputs":
            return [], []
        source, target = files.step.source, files.step.target
        is_foreign = source.graph is not self.reference.graph
        is_fp16 = self.options.round_fp16 and arithmetic.float_policy(source.graph) is FP16
        passes = not any(seen.is_faulty for seen in checked.examined)
        if is_foreign and POLICIES[target.worker.provider.precision].lossy:
            what, rounded, beside = "in float32, where a small fault would show", False, None
        elif is_fp16 and passes and target.rounds:
            what, rounded, beside = "as the CPU provider optimizes it", False, checked.examined[0]
        elif is_fp16 and passes:
            what, rounded, beside = "with each fp16 result rounded", True, checked.examined[0]
        else:
            return [], []

        precision = self.options.precision if beside else "auto"
        metric = self.options.metric if beside else ()
        options = dataclasses.replace(self.options, precision=precision, metric=metric, round_fp16=rounded)
        try:
            cpu = self.workers.get(providers.resolve("cpu"))
            on_cpu = files.map(lambda part: part.source.on(cpu, options, self.scratch))
            examined = self.check(on_cpu, options, beside).examined
        except ProviderError as error:
            return [], [Gap(f"the graph {what}", error.cause)]
        if beside:  # the report's outputs and metrics are of the first run, which passed
            examined = [
                seen.but(causes=tuple(c.adding(f"seen {what}") for c in seen.causes)) for seen in examined
            ]
        return examined, []
