"""`compare`, from the model to the verdict."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from graphcheck import progress
from graphcheck.diagnose import diagnosis, probes
from graphcheck.errors import ProviderError
from graphcheck.examine import candidate as candidates
from graphcheck.examine import summary
from graphcheck.examine.candidate import Candidate
from graphcheck.examine.cases import Case, Reference
from graphcheck.examine.localizing import localize
from graphcheck.examine.run import Run
from graphcheck.graph.target import Target
from graphcheck.loading import models
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.preflight import start_workers
from graphcheck.results import Comparison
from graphcheck.runtime import providers
from graphcheck.runtime.client import Worker, Workers

if TYPE_CHECKING:
    from graphcheck.export import Exported


def check(spec: str, options: Options, *, workers: Workers | None = None) -> Comparison:
    """Load a MODEL as the command line spells it, and compare it."""
    with contextlib.nullcontext(workers) if workers else Workers() as pool:
        start_workers(options, pool)
        return compare(models.load(spec, options), options, workers=pool)


def compare(
    subject: Subject,
    options: Options,
    *,
    workers: Workers | None = None,
    depth: str = "stages",
    exported: Exported | None = None,
) -> Comparison:
    """Compare a model with its graph or its dump.

    `depth` is "outputs" (no findings; for packs of operators), "layers" (no stages) or "stages".
    """
    with (
        contextlib.nullcontext(workers) if workers else Workers() as pool,
        tempfile.TemporaryDirectory(prefix="graphcheck-", ignore_cleanup_errors=True) as folder,
    ):
        scratch = Path(folder)
        reference = Reference(subject, options.seed, scratch)
        if options.dump is not None:
            return _against_dump(reference, options)
        chosen = start_workers(options, pool)
        progress.step("running the reference")
        cases = [reference.run(sample, index) for index, sample in enumerate(subject.samples)]
        if len(chosen) == 1:
            chosen[0].check()  # before the export, which is slow
        if exported is None:
            candidate = candidates.obtain(reference, options, cases, scratch)
        else:
            candidate = candidates.from_export(exported, scratch)
        job = _Job(reference, options, candidate, cases, pool, scratch, depth)
        if len(chosen) == 1:
            return job.on(chosen[0])
        return summary.of_sweep({worker.provider.name: job.attempt(worker) for worker in chosen})


@dataclasses.dataclass
class _Job:
    reference: Reference
    options: Options
    candidate: Candidate
    cases: list[Case]
    workers: Workers
    scratch: Path
    depth: str

    def attempt(self, worker: Worker) -> Comparison:
        """In a sweep, one provider's failure does not cost the others' results."""
        try:
            return self.on(worker)
        except ProviderError as error:
            return Comparison("error", model=self.reference.subject.name, error=str(error))

    def on(self, worker: Worker) -> Comparison:
        options = self.options
        runs = list(self._examine(worker, options))
        # A lossy provider's limits would hide a small fault of the graph, such as a wrong epsilon.
        on_cpu = []
        if worker.provider.precision != "fp32" and self.depth != "outputs" and self._has_export:
            with contextlib.suppress(ProviderError):
                on_cpu = list(
                    self._examine(self._cpu, dataclasses.replace(options, precision="auto", max_error=None))
                )
        findings = diagnosis.findings(
            [*on_cpu, *runs],
            self.reference,
            options,
            (lambda: self._cpu) if self.depth == "stages" else None,
            self.scratch,
        )
        return summary.of_runs(self.reference.subject, runs, findings, options)

    @property
    def _cpu(self) -> Worker:
        return self.workers.get(providers.resolve("cpu"))

    @property
    def _has_export(self) -> bool:
        return self.reference.subject.onnx is None or self.options.onnx is not None

    def _examine(self, worker: Worker, options: Options) -> Iterator[Run]:
        candidate, first, shallow = self.candidate, self.cases[0], self.depth == "outputs"
        target = Target(candidate.graph, worker, self.scratch, options.opt_level, options.threads)
        tolerance = candidate.tolerance(options, worker.provider, first)
        with contextlib.closing(target):
            progress.step(f"running on {worker.provider.name}")
            candidate.settle_binding(target, first, tolerance)
            runs = [
                Run(case, candidate, target, tolerance, options.max_error, shallow) for case in self.cases
            ]
            target.close()  # the taps need the memory
            for run in runs:
                yield run if shallow else _localized(run, keep=run is runs[0])
            low = tolerance.precision != "fp32"
            derived = (
                probes.cases(self.reference, candidate, first, low_precision=low) if options.probe else ()
            )
            for case in derived:
                progress.step(f"trying {case.label}")
                run = Run(case, candidate, target, tolerance, None, shallow)
                run.calibrate()
                yield _localized(run) if not shallow and (run.failing or run.refusal or low) else run


def _localized(run: Run, *, keep: bool = False) -> Run:
    """The taps of a clean run are not looked at again, and many samples would fill the disk."""
    localize(run)
    if run.written and not (keep or run.causes):
        run.written[1].discard()
    return run


def _against_dump(reference: Reference, options: Options) -> Comparison:
    from graphcheck.dumps import open_dump
    from graphcheck.examine import dumped

    assert options.dump is not None
    progress.step(f"comparing layers with {options.dump}")
    dump = open_dump(options.dump)
    if not dump.has_values:
        from graphcheck import dumping

        return dumping.compare_statistics(reference.subject, options, dump)
    examined = dumped.examine(reference, dump, options)
    findings = diagnosis.of_dump(examined.alignment.causes, options)
    return summary.of_dump(reference.subject, examined, findings, dump, options)
