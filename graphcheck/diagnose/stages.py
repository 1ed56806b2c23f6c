"""Which stage of the conversion broke a layer: the first rung of the ladder that is wrong."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path

from graphcheck import progress
from graphcheck.align import sampling
from graphcheck.align.alignment import align
from graphcheck.align.blame import Cause
from graphcheck.align.record import record
from graphcheck.align.replay import Replay
from graphcheck.align.tape import Tape
from graphcheck.diagnose import optimizers, specification
from graphcheck.errors import GraphcheckError
from graphcheck.examine.candidate import Candidate, from_export
from graphcheck.examine.cases import Reference
from graphcheck.examine.localizing import localize
from graphcheck.examine.merging import same_fault
from graphcheck.examine.run import Run
from graphcheck.graph.target import Target
from graphcheck.options import Options
from graphcheck.runtime.client import Worker
from graphcheck.runtime.providers import CPU
from graphcheck.tensors.store import Store, Stored


class Ladder:
    """Walks the rungs for each cause, making each further export once at most."""

    def __init__(self, reference: Reference, options: Options, cpu: Worker, scratch: Path) -> None:
        self._reference, self._options, self._cpu, self._scratch = reference, options, cpu, scratch
        self._exports: dict[tuple[str, bool], Candidate | None] = {}
        self._runs: dict[tuple[int, int, int, str], Run | None] = {}

    def climb(self, cause: Cause, seen: Run) -> tuple[str | None, str | None]:
        """Return the stage, and a workaround if one was seen to work."""
        progress.step(f"finding the stage of {cause.finding.modules[0] or 'the fault'}")
        exported = seen.candidate.exported
        if cause.finding.stage == "runtime-optimizer":
            return "runtime-optimizer", optimizers.workaround(seen)
        if cause.value is None and cause.finding.stage:
            return cause.finding.stage, None
        if seen.target.worker.name != CPU:
            on_cpu = self._again(seen, seen.candidate, self._cpu, seen.target.opt_level)
            twin = (
                next((c for c in on_cpu.causes if same_fault(c, cause, loosely=True)), None)
                if on_cpu
                else None
            )
            if on_cpu is None:
                return None, None
            if twin is None:
                lower = optimizers.workaround(seen) if seen.failing else None
                if lower and not seen.target.worker.provider.compiles:
                    return "runtime-optimizer", lower
                return (
                    "kernel",
                    lower or cause.finding.workaround or "the CPU provider computes this layer correctly",
                )
            return self.climb(twin, on_cpu)
        if cause.value is None:
            return (
                None if exported or cause.finding.kind == "precision" else "export"
            ), cause.finding.workaround
        if specification.clears_graph(cause, seen):
            return "kernel", None
        if exported is None:
            return "export" if self._options.onnx is not None else "kernel", None
        if self._captured_wrongly(cause, seen):
            return "capture", self._other_exporter(cause, seen)
        raw = self._export(exported.exporter, optimize=False)
        unoptimized = raw and self._again(seen, raw, self._cpu, "none")
        if not unoptimized:  # onnxruntime may lack a kernel for what the optimizer folds away
            right = raw and specification.outputs_agree(raw, seen)
            stage = None if right is None else "onnx-optimizer" if right else "translation"
            return stage, self._other_exporter(cause, seen)
        if any(same_fault(cause, other, loosely=True) for other in unoptimized.causes):
            return "translation", self._other_exporter(cause, seen)
        option = "optimize" if exported.exporter == "dynamo" else "do_constant_folding"
        works = self._cured(cause, seen, raw)
        return "onnx-optimizer", f"export with {option}=False" if works else self._other_exporter(cause, seen)

    def _other_exporter(self, cause: Cause, seen: Run) -> str | None:
        assert seen.candidate.exported is not None
        other = "legacy" if seen.candidate.exported.exporter == "dynamo" else "dynamo"
        if self._cured(cause, seen, self._export(other, optimize=True)):
            return f"export with dynamo={other == 'dynamo'} (--exporter {other})"
        return None

    def _cured(self, cause: Cause, seen: Run, candidate: Candidate | None) -> bool:
        run = candidate and self._again(seen, candidate, seen.target.worker, seen.target.opt_level)
        known = [other for other in seen.causes if other is not cause]
        return bool(run) and all(
            any(same_fault(c, k, loosely=True) for k in known) for c in (run.causes if run else ())
        )

    def _export(self, exporter: str, *, optimize: bool) -> Candidate | None:
        from graphcheck.diagnose.trial_export import export_apart
        from graphcheck.export import export

        if (exporter, optimize) not in self._exports:
            options = dataclasses.replace(self._options, exporter=exporter)
            try:
                subject, folder = self._reference.subject, self._scratch / "ladder"
                exported = (
                    export_apart(subject, options, folder)
                    if optimize
                    else export(subject, options, folder, optimize=False)
                )
                self._exports[exporter, optimize] = from_export(exported, self._scratch)
            except GraphcheckError:
                self._exports[exporter, optimize] = None
        return self._exports[exporter, optimize]

    def _again(self, seen: Run, candidate: Candidate, worker: Worker, opt_level: str) -> Run | None:
        """Examine the same sample on another rung; None if that rung does not run."""
        key = (id(seen.case), id(candidate), id(worker), opt_level)
        if key not in self._runs:
            target = Target(candidate.graph, worker, self._scratch, opt_level, seen.target.threads)
            tolerance = candidate.tolerance(self._options, worker.provider, seen.case)
            try:
                self._runs[key] = localize(Run(seen.case, candidate, target, tolerance))
            except GraphcheckError:
                self._runs[key] = None
            finally:
                target.close()
        return self._runs[key]

    def _captured_wrongly(self, cause: Cause, seen: Run) -> bool:
        """Run the exported program or the traced module in torch, and look for the same fault there."""
        assert seen.candidate.exported is not None
        reference, tape = self._reference, seen.case.tape
        try:
            function = seen.candidate.exported.captured()
        except Exception:
            return False
        try:
            captured = record(reference.subject, seen.case.sample, reference.seed, function)
        except Exception:  # what it was captured from is the first sample, so it must run on that
            return bool(seen.case.index or seen.case.probe)
        tensors = [i for i, value in enumerate(tape.outputs) if value not in tape.numbers]
        theirs = [i for i, value in enumerate(captured.outputs) if value not in captured.numbers]
        if len(tensors) != len(theirs):
            return True
        verdicts = [
            seen.judge.judge(i, sampling.plain_array(captured.results[j]), 0)
            for i, j in zip(tensors, theirs, strict=True)
        ]
        wrong = not all(verdict.passed for verdict in verdicts)
        if cause.finding.severity == "error" and seen.failing and (not wrong or len(seen.causes) == 1):
            return wrong
        pairs = {i: str(captured.outputs[j].index) for i, j in zip(tensors, theirs, strict=True)}
        found = align(tape, _as_store(captured), seen.tolerance, pairs).causes
        return any(same_fault(cause, other, loosely=True) for other in found)


def _as_store(tape: Tape) -> Store:
    """Present a second tape as a candidate."""
    values = [v for v in tape.values if v.dynamic and not v.opaque and v.size]
    tensors = []
    for value, tensor in zip(values, Replay().get_all(values), strict=True):
        if tensor is not None:
            array, step = sampling.plain(tensor), value.step
            parents = tuple(str(v.index) for v in step.inputs) if step else ()
            op = "" if step is None else "RandomUniform" if step.draws else step.name
            read = functools.partial(array.view)
            tensors.append(
                Stored(
                    str(value.index),
                    array.shape,
                    array.dtype,
                    read,
                    op,
                    op,
                    "result" if step else "input",
                    parents,
                )
            )
    return Store(tensors)
