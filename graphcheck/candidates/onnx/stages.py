"""Which stage of the conversion broke a layer: the first rung of the ladder that is wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from pathlib import Path

from graphcheck import progress
from graphcheck.align.alignment import align
from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx import optimizers, specification
from graphcheck.candidates.onnx.candidate import Source
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import same_fault
from graphcheck.check.call.observing import observe
from graphcheck.errors import GraphcheckError
from graphcheck.graph.ops import kind_of
from graphcheck.options import Options
from graphcheck.reference import sampling
from graphcheck.reference.model import Reference
from graphcheck.reference.record import record
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Tape
from graphcheck.runtime import providers
from graphcheck.runtime.client import Worker, Workers
from graphcheck.tensors.trace import Op, Trace, Traced


def evident(cause: Cause, seen: Examination) -> str | None:
    """Return the stage where the examination itself shows it."""
    if cause.supplied:
        return "inputs"
    if cause.only_deployed:
        return "runtime-optimizer" if cause.value and seen.onnx.target.optimizes else "kernel"
    if cause.finding.kind == "state":
        return "capture" if seen.onnx.source.exported else "export"
    return "export" if cause.finding.kind == "interface" else None


class Ladder:
    """Walks the rungs for each cause, making each further export once at most."""

    def __init__(self, reference: Reference, options: Options, workers: Workers, scratch: Path) -> None:
        self._reference, self._options, self._workers, self._scratch = reference, options, workers, scratch
        self._exports: dict[tuple[str, bool], Source | None] = {}
        self._runs: dict[tuple[object, ...], Examination | None] = {}
        self.notices: list[str] = []  # of the rungs that could not be tried

    def climb(self, cause: Cause, seen: Examination) -> tuple[str | None, str | None]:
        """Return the stage, and a workaround if one was seen to work."""
        progress.step(f"finding the stage of {cause.finding.modules[0] or 'the fault'}")
        source, target, stage = seen.onnx.source, seen.onnx.target, evident(cause, seen)
        if stage == "runtime-optimizer":
            return stage, optimizers.workaround(seen)
        if stage and (cause.value is None or cause.supplied):
            return stage, None
        if target.worker.name != providers.CPU:
            return self._from_cpu(cause, seen)
        if cause.value is None:
            lost = cause.finding.kind in ("precision", "budget")
            return None if source.exported or lost else "export", cause.finding.workaround
        # Many draws are taken from the deployed graph alone, so only another run tells about its optimizer.
        if (
            cause.partner is None
            and cause.finding.kind == "distribution"
            and self._cured(cause, seen, source, "none")
        ):
            return "runtime-optimizer", "--opt-level none"
        if specification.clears_graph(cause, seen):
            return "kernel", None
        if cause.maybe_supplied:
            return None, None
        if source.exported is None:
            return "export" if source.foreign else "kernel", None
        return self._in_export(cause, seen, source.exported.exporter)

    @property
    def _cpu(self) -> Worker:
        return self._workers.get(providers.resolve("cpu"))

    def _from_cpu(self, cause: Cause, seen: Examination) -> tuple[str | None, str | None]:
        on_cpu = self._again(seen, seen.onnx.source, self._cpu, seen.onnx.target.opt_level)
        if on_cpu is None:
            return None, None
        if twin := next((other for other in on_cpu.causes if same_fault(other, cause, loosely=True)), None):
            return self.climb(twin, on_cpu)
        lower = optimizers.workaround(seen) if seen.failing else None
        if lower and not seen.onnx.target.worker.provider.compiles:
            return "runtime-optimizer", lower
        return "kernel", lower or cause.finding.workaround or "the CPU provider computes this layer correctly"

    def _in_export(self, cause: Cause, seen: Examination, exporter: str) -> tuple[str | None, str | None]:
        stage: str | None = "capture"
        right: bool | None = None
        if not self._captured_wrongly(cause, seen):
            raw = self._export(exporter, optimize=False)
            if raw and (unoptimized := self._again(seen, raw, self._cpu, "none")):
                right = not any(same_fault(cause, other, loosely=True) for other in unoptimized.causes)
                if right and self._cured(cause, seen, raw):
                    return (
                        "onnx-optimizer",
                        f"export with {'optimize' if exporter == 'dynamo' else 'do_constant_folding'}=False",
                    )
            elif raw:  # onnxruntime may lack a kernel for what the optimizer folds away
                right = specification.outputs_agree(raw.on(self._cpu, self._options, self._scratch), seen)
            stage = None if right is None else "onnx-optimizer" if right else "translation"
        other = "legacy" if exporter == "dynamo" else "dynamo"
        cured = self._cured(cause, seen, self._export(other, optimize=True))
        return stage, f"export with dynamo={other == 'dynamo'} (--exporter {other})" if cured else None

    def _cured(
        self, cause: Cause, seen: Examination, source: Source | None, opt_level: str | None = None
    ) -> bool:
        target, known = seen.onnx.target, [other for other in seen.causes if other is not cause]
        again = self._again(seen, source, target.worker, opt_level or target.opt_level) if source else None
        return again is not None and all(
            any(same_fault(c, k, loosely=True) for k in known) for c in again.causes
        )

    def _export(self, exporter: str, *, optimize: bool) -> Source | None:
        from graphcheck.candidates.onnx.export import apart, export

        if (exporter, optimize) not in self._exports:
            given = (
                self._reference.subject,
                dataclasses.replace(self._options, exporter=exporter),
                self._scratch / "ladder",
            )
            try:
                job = functools.partial(export, *given, optimize=optimize)
                exported = apart.export_apart(job, exporter, given[2]) if optimize else job()
                self._exports[exporter, optimize] = Source.of_export(exported, self._scratch)
            except GraphcheckError as error:
                self._exports[exporter, optimize] = None
                self._note(f"a{'n unoptimized' * (not optimize)} {exporter} export", error.cause)
        return self._exports[exporter, optimize]

    def _again(self, seen: Examination, source: Source, worker: Worker, opt_level: str) -> Examination | None:
        """Examine the same sample on another rung; None if that rung does not run."""
        if (key := (seen.case, source, worker, opt_level)) not in self._runs:
            options = dataclasses.replace(seen.options, opt_level=opt_level)
            with contextlib.closing(source.on(worker, options, self._scratch)) as candidate:
                try:
                    fed = candidate.fed(seen.onnx.way) if source is seen.onnx.source else candidate
                    self._runs[key] = examine(observe(seen.case, fed, options))
                except GraphcheckError as error:
                    self._runs[key] = None
                    self._note(f"the {candidate.label} on {worker.name}", error.cause)
        return self._runs[key]

    def _note(self, rung: str, why: str) -> None:
        self.notices.append(
            f"To find a stage or a workaround, {rung} was tried, and failed: {why.splitlines()[0]}"
        )

    def _captured_wrongly(self, cause: Cause, seen: Examination) -> bool:
        """Run the exported program or the traced module in torch, and look for the same fault there."""
        assert seen.onnx.source.exported is not None
        reference, tape = self._reference, seen.case.tape
        try:
            function = seen.onnx.source.exported.captured()
        except GraphcheckError as error:
            self._note("the captured program", error.cause)
            return False
        try:
            captured = record(reference.subject, seen.case.sample, reference.seed, function)
        except Exception:  # what it was captured from is the first sample, so it must run on that
            return bool(seen.case.index or seen.case.probe)
        tensors = [i for i, value in enumerate(tape.outputs) if value not in tape.numbers]
        theirs = [i for i, value in enumerate(captured.outputs) if value not in captured.numbers]
        if len(tensors) != len(theirs):
            return True
        results = [sampling.plain_array(captured.results[j]) for j in theirs]
        wrong = not all(
            seen.gauge.measure(i, result).passed for i, result in zip(tensors, results, strict=True)
        )
        if cause.finding.severity == "error" and seen.failing and (not wrong or len(seen.causes) == 1):
            return wrong
        pairs = {i: str(captured.outputs[j].index) for i, j in zip(tensors, theirs, strict=True)}
        found = align(tape, _as_trace(captured), seen.tolerance, pairs).causes
        return any(same_fault(cause, other, loosely=True) for other in found)


def _as_trace(tape: Tape) -> Trace:
    """Present a second tape as a candidate."""
    values = [v for v in tape.values if v.dynamic and not v.opaque and v.size]
    tensors = []
    for value, tensor in zip(values, Replay().get_all(values), strict=True):
        if tensor is not None:
            array, step = sampling.plain(tensor), value.step
            parents = tuple(str(v.index) for v in step.inputs) if step else ()
            op, role = (step.name, "result") if step else ("", "input")
            kind = Op.DRAWS if step and step.draws else kind_of(op)
            facts = array.shape, array.dtype, array.view, op, op, role, parents
            tensors.append(Traced(str(value.index), *facts, kind=kind))
    return Trace(tensors)
