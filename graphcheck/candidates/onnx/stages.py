"""Finds which stage of the conversion broke a layer: the first rung of this ladder that is wrong.

    capture             the exported program, run in torch
    translation         the export without its optimizer
    onnx-optimizer      the export
    runtime-optimizer   the graph as onnxruntime optimizes it
    kernel              the graph means the right thing, by the specification or on the CPU

A file that was made elsewhere has `export` in place of the first three. Rounding that is done rightly is on
no rung: it is `quantization` where it adds up, and `calibration` where one grid does not fit its values. A
workaround is named only if a run showed it to work.

The rungs are not tried in that order. `_climb` first rules out the last two, which need no further export,
and `_in_the_export` then tells the first three apart.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.align.quantized import rightly
from graphcheck.candidates.kind import Setting
from graphcheck.candidates.onnx import captured, examples, optimizers, specification
from graphcheck.candidates.onnx.candidate import OnnxCandidate, Source
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import same_fault
from graphcheck.check.call.observing import observe
from graphcheck.errors import GraphcheckError
from graphcheck.explain import shared_scale
from graphcheck.explain.explainer import Explainer, Staged, TorchExample, Workaround
from graphcheck.explain.workarounds import is_cured
from graphcheck.results import Finding
from graphcheck.runtime import providers
from graphcheck.runtime.client import Worker

Seen = Examination[OnnxCandidate]

_FROZEN = "a value, size or branch was frozen at export, and holds for that sample only"


def evident(cause: Cause, seen: Seen) -> str | None:
    """Return the stage where the examination itself shows it."""
    if cause.supplied:
        return "inputs"
    if cause.only_deployed:
        return "runtime-optimizer" if cause.value and seen.candidate.loaded.optimizes else "kernel"
    if cause.finding.kind == "state":
        return "capture" if seen.candidate.source.exported else "export"
    if cause.finding.kind == "interface":
        return "export"
    return None


class OnnxExplainer(Explainer):
    """Walks the rungs for each cause, making each further export and run once at most."""

    def __init__(self, setting: Setting, *, searches: bool) -> None:
        super().__init__()
        self._setting = setting
        self._searches = searches
        self._exports: dict[tuple[str, bool], Source | None] = {}
        self._runs: dict[tuple[object, ...], Seen | None] = {}

    def staged(self, cause: Cause, seen: Seen) -> Staged:
        if self._searches and not cause.meant:
            staged = self._climb(cause, seen)
        else:
            staged = Staged(evident(cause, seen))
        is_on_another_input = bool(seen.case.index or seen.case.probe)
        if staged.stage == "capture" and is_on_another_input:
            return dataclasses.replace(staged, hint=_FROZEN)
        return staged

    def is_one_kernel(self, one: Finding, other: Finding) -> bool:
        both_blame_a_kernel = one.stage == other.stage == "kernel"
        on_one_vendors_provider = one.provider == other.provider and one.provider != providers.CPU
        is_same_wrong_op = one.op == other.op and one.kind == other.kind == "value"
        return both_blame_a_kernel and on_one_vendors_provider and is_same_wrong_op

    def example(self, cause: Cause, seen: Seen) -> TorchExample | None:
        return examples.smallest(cause, seen)

    def _climb(self, cause: Cause, seen: Seen) -> Staged:
        """Return the stage of a fault, by further runs where the examination does not show it."""
        progress.step(f"finding the stage of {cause.finding.modules[0] or 'the fault'}")
        source = seen.candidate.source
        stage = evident(cause, seen)
        if stage == "runtime-optimizer":
            return Staged(stage, optimizers.workaround(seen))
        if stage and (cause.value is None or cause.supplied):
            return Staged(stage)
        if seen.candidate.provider != providers.CPU:
            return self._beside_the_cpu(cause, seen)
        if cause.value is None:  # a fault of the whole model, which no span can be tried for
            if cause.over_budget is not None and seen.tolerance.policy.lossy:
                return Staged("quantization")
            is_a_loss = cause.finding.kind in ("precision", "budget")
            return Staged(None if source.exported or is_a_loss else "export")

        # Many draws are taken from the deployed graph alone, so only another run tells about its optimizer.
        shows_in_draws_alone = cause.partner is None and cause.finding.kind == "distribution"
        if shows_in_draws_alone and self._cures(source, cause, seen, opt_level="none"):
            return Staged("runtime-optimizer", Workaround("--opt-level none"))
        if hint := shared_scale.of_masked_scores(cause):
            return Staged("quantization", hint=hint)
        if rightly.is_only_rounded(cause):
            return Staged("calibration")
        is_cleared = specification.clears_graph(cause, seen)
        if is_cleared:
            return Staged("kernel")
        if cause.maybe_supplied:
            return Staged(None)
        if source.exported is None:
            staged = Staged("export" if source.foreign else "kernel")
        else:
            staged = self._in_the_export(cause, seen, source.exported.exporter)
        if is_cleared is None and staged.stage in ("export", "translation"):
            self.notices.append(
                f"The fault in {cause.finding.modules[0] or 'the model'} may be onnxruntime's own, as its "
                "result is too large to work out by ONNX's definition. A smaller input would tell."
            )
        return staged

    @property
    def _cpu(self) -> Worker:
        return self._setting.workers.get(providers.plain_cpu(self._setting.options))

    def _beside_the_cpu(self, cause: Cause, seen: Seen) -> Staged:
        """Return the stage of a fault on another provider: the CPU's if that has it too, else its own."""
        on_cpu = self._again(seen, seen.candidate.source, self._cpu, seen.candidate.loaded.opt_level)
        if on_cpu is None:
            return Staged(None)
        for other in on_cpu.causes:
            if same_fault(other, cause, loosely=True):
                return self._climb(other, on_cpu)
        if cause.over_budget in [on_cpu.outputs[position].name for position in on_cpu.failing]:
            return self._climb(cause, on_cpu)  # a loss that faults hide has no cause in a call of its own

        lower_level = optimizers.workaround(seen) if seen.failing else None
        if lower_level and not seen.candidate.compiles:
            return Staged("runtime-optimizer", lower_level)
        if lower_level is None and is_cured(cause, seen, on_cpu):
            return Staged("kernel", Workaround("the CPU provider computes this layer correctly"))
        return Staged("kernel", lower_level)

    def _in_the_export(self, cause: Cause, seen: Seen, exporter: str) -> Staged:
        """Return which stage of the export made a graph that is wrong as it is written."""
        if self._was_captured_wrongly(cause, seen):
            return Staged("capture", self._other_exporter(cause, seen, exporter))

        unoptimized = self._export(exporter, optimize=False)
        if unoptimized is None:
            return Staged(None, self._other_exporter(cause, seen, exporter))

        is_right: bool | None
        again = self._again(seen, unoptimized, self._cpu, "none")
        if again:
            is_right = not any(same_fault(cause, other, loosely=True) for other in again.causes)
            if is_right and self._cures(unoptimized, cause, seen):
                switch = "optimize" if exporter == "dynamo" else "do_constant_folding"
                return Staged("onnx-optimizer", _export_with(f"{switch}=False"))
        else:  # onnxruntime may lack a kernel for what the optimizer folds away
            candidate = unoptimized.on(self._cpu, self._setting.options, self._setting.scratch)
            is_right = specification.outputs_agree(candidate, seen)

        stage = None
        if is_right is not None:
            stage = "onnx-optimizer" if is_right else "translation"
        return Staged(stage, self._other_exporter(cause, seen, exporter))

    def _other_exporter(self, cause: Cause, seen: Seen, exporter: str) -> Workaround | None:
        other = "legacy" if exporter == "dynamo" else "dynamo"
        source = self._export(other, optimize=True)
        if source and self._cures(source, cause, seen):
            return _export_with(f"dynamo={other == 'dynamo'}", f" (--exporter {other})")
        return None

    def _was_captured_wrongly(self, cause: Cause, seen: Seen) -> bool:
        assert seen.candidate.source.exported
        try:
            program = seen.candidate.source.exported.captured()
        except GraphcheckError as error:
            self.note_failure("the captured program", error)
            return False
        return captured.has_the_fault(program, cause, seen, self._setting.reference)

    def _cures(self, source: Source, cause: Cause, seen: Seen, opt_level: str | None = None) -> bool:
        """Say whether another graph, or level, has no fault but the other known ones."""
        loaded = seen.candidate.loaded
        again = self._again(seen, source, loaded.worker, opt_level or loaded.opt_level)
        return is_cured(cause, seen, again)

    def _export(self, exporter: str, *, optimize: bool) -> Source | None:
        """Return another export of the model; None if it fails."""
        from graphcheck.candidates.onnx.export import apart, export

        if (exporter, optimize) not in self._exports:
            setting = self._setting
            folder = setting.scratch / "ladder"
            options = dataclasses.replace(setting.options, exporter=exporter)
            subject = setting.reference.subject
            job = functools.partial(export, subject, options, folder, optimize=optimize)
            try:
                # The other exporter may crash on this model, and the same one has just survived it.
                exported = apart.export_apart(job, subject, exporter, folder) if optimize else job()
                self._exports[exporter, optimize] = Source.of_export(exported, setting.scratch)
            except GraphcheckError as error:
                self._exports[exporter, optimize] = None
                self.note_failure(
                    f"a {exporter} export" if optimize else f"an unoptimized {exporter} export", error
                )
        return self._exports[exporter, optimize]

    def _again(self, seen: Seen, source: Source, worker: Worker, opt_level: str) -> Seen | None:
        """Return the same call examined on another rung; None if that rung does not run."""
        key = seen.case, source, worker, opt_level
        if key not in self._runs:
            options = dataclasses.replace(seen.options, opt_level=opt_level)
            candidate = source.on(worker, options, self._setting.scratch)
            if source is seen.candidate.source:
                candidate = candidate.fed(seen.candidate.feeding)
            try:
                with contextlib.closing(candidate):
                    self._runs[key] = examine(observe(seen.case, candidate, options))
            except GraphcheckError as error:
                self._runs[key] = None
                self.note_failure(f"the {candidate.label} on {worker.name}", error)
        return self._runs[key]


def _export_with(keyword: str, flag: str = "") -> Workaround:
    return Workaround(f"export with {keyword}{flag}", f"torch.onnx.export(model, args, path, {keyword})")
