"""`compare`, from the model to the verdict: reference, candidate, evidence, explanation, report."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from graphcheck.candidates import Candidate
from graphcheck.candidates.onnx.candidate import OnnxCandidate, Source
from graphcheck.check import summary, sweep
from graphcheck.check.examination import Examination
from graphcheck.check.samples import examine_all
from graphcheck.errors import ProviderError
from graphcheck.explain import diagnosis
from graphcheck.explain.stages import Ladder
from graphcheck.loading import models
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.precision import POLICIES
from graphcheck.preflight import open_dump, start_workers
from graphcheck.reference.model import Reference
from graphcheck.results import Comparison, Gap
from graphcheck.runtime import providers
from graphcheck.runtime.client import Workers

if TYPE_CHECKING:
    from graphcheck.dumps import Dump
    from graphcheck.export import Exported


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
) -> Comparison:
    """Compare a model with its graph or its dump; a caller may have `exported` it, or opened the `dump`.

    `depth` is "outputs" (no findings; for packs of operators), "layers" (no stages) or "stages".
    """
    with (
        contextlib.nullcontext(workers) if workers else Workers() as pool,
        tempfile.TemporaryDirectory(prefix="graphcheck-", ignore_cleanup_errors=True) as folder,
    ):
        job = _Job(Reference(subject, options.seed, Path(folder)), options, pool, Path(folder), depth)
        if (dump := dump or open_dump(options)) and not dump.has_values:
            from graphcheck import dumping

            return dumping.compare_statistics(subject, options, dump)
        candidates = job.candidates(exported, dump)
        if len(candidates) == 1:
            return job.against(*candidates.values())
        return sweep.joined({name: job.attempt(candidate) for name, candidate in candidates.items()})


@dataclasses.dataclass(frozen=True)
class _Job:
    reference: Reference
    options: Options
    workers: Workers
    scratch: Path
    depth: str

    def candidates(self, exported: Exported | None, dump: Dump | None) -> dict[str, Candidate]:
        reference, options, scratch = self.reference, self.options, self.scratch
        if dump:
            from graphcheck.candidates.dump.candidate import DumpCandidate

            return {"dump": DumpCandidate(dump, str(options.dump))}
        chosen, first = start_workers(options, self.workers), reference.cases[0]
        if len(chosen) == 1:
            chosen[0].check()  # before the export, which is slow
        if exported:
            source = Source.of_export(exported, scratch)
        else:
            digest = first.tape.digest() if options.cache and options.onnx is None else ""
            source = Source.obtain(reference.subject, reference.graph, options, digest, scratch)
        return {worker.provider.name: source.on(worker, options, scratch) for worker in chosen}

    def against(self, candidate: Candidate) -> Comparison:
        reference, options = self.reference, self.options
        checked = examine_all(reference, candidate, options, shallow=self.depth == "outputs")
        on_cpu, gaps = self._cross_check(candidate)
        examined = [checked.examined[0].adding(gaps=gaps), *checked.examined[1:]]
        evidence = [*(seen.evidence for seen in (*examined, *on_cpu)), *checked.evidence]
        ladder = Ladder(reference, options, self.workers, self.scratch) if self.depth == "stages" else None
        causes, notices = diagnosis.explain([*on_cpu, *examined], ladder, options)
        examined[0] = examined[0].adding(notices=notices)
        checked = dataclasses.replace(checked, examined=examined, evidence=evidence)
        return summary.summarize(reference.subject, checked, causes, options)

    def attempt(self, candidate: Candidate) -> Comparison:
        """In a sweep, one provider's failure does not cost the others' results."""
        try:
            return self.against(candidate)
        except ProviderError as error:
            return Comparison("error", model=self.reference.subject.name, error=str(error))

    def _cross_check(self, candidate: Candidate) -> tuple[list[Examination], list[Gap]]:
        """A lossy provider's limits would hide a small fault of the graph, such as a wrong epsilon."""
        if not isinstance(candidate, OnnxCandidate) or candidate.source.graph is self.reference.graph:
            return [], []
        if self.depth == "outputs" or not POLICIES[candidate.target.worker.provider.precision].lossy:
            return [], []
        options = dataclasses.replace(self.options, precision="auto", metric=())
        try:
            cpu = candidate.source.on(self.workers.get(providers.resolve("cpu")), options, self.scratch)
            return examine_all(self.reference, cpu, options).examined, []
        except ProviderError as error:
            return [], [Gap("the graph in float32, where a small fault would show", error.cause)]
