"""Completes each finding with its stage, workaround, hint and reproducer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

from graphcheck.align.blame import Cause
from graphcheck.diagnose import hints, repro
from graphcheck.diagnose.stages import Ladder
from graphcheck.examine.cases import Reference
from graphcheck.examine.merging import merged
from graphcheck.examine.run import Run
from graphcheck.options import Options
from graphcheck.results import Finding
from graphcheck.runtime.client import Worker
from graphcheck.runtime.providers import CPU


def findings(
    runs: list[Run],
    reference: Reference,
    options: Options,
    cpu: Callable[[], Worker] | None,
    scratch: Path,
) -> list[Finding]:
    """Return one finding for each fault of these runs. Without a `cpu`, stages are not looked for."""
    faults = merged(([(cause, run) for cause in run.causes] for run in runs), lambda pair: pair[0])
    ladder = Ladder(reference, options, cpu(), scratch) if cpu and faults else None
    found: list[Finding] = []
    repeats: dict[int, list[Finding]] = {}
    for cause, run in faults:
        stage, workaround = (
            ladder.climb(cause, run) if ladder else (cause.finding.stage, cause.finding.workaround)
        )
        frozen = stage == "capture" and bool(run.case.index or run.case.probe)
        hint = hints.hint(cause, frozen=frozen)
        finding = dataclasses.replace(cause.finding, stage=stage, workaround=workaround, hint=hint)
        twin = next((i for i, other in enumerate(found) if _same_kernel(finding, other)), None)
        if twin is None:
            found.append(_with_repro(finding, cause, run, options))
        else:
            repeats.setdefault(twin, []).append(finding)
    return [_with_repeats(finding, repeats.get(index, [])) for index, finding in enumerate(found)]


def _same_kernel(one: Finding, other: Finding) -> bool:
    """A vendor's broken kernel is one fault, however many layers use it."""
    vendor = one.stage == other.stage == "kernel" and one.provider == other.provider != CPU
    return vendor and one.op == other.op and one.kind == other.kind == "value"


def _with_repeats(finding: Finding, repeats: list[Finding]) -> Finding:
    if not repeats:
        return finding
    others = ", ".join(other.modules[0] for other in repeats[:3]) + ", ..." * (len(repeats) > 3)
    detail = "; ".join(filter(None, (finding.detail, f"the same kernel errs in {others}")))
    severity = min(each.severity for each in (finding, *repeats))
    return dataclasses.replace(finding, detail=detail, severity=severity)


def of_dump(causes: list[Cause], options: Options) -> list[Finding]:
    """The same for a dump, whose stage cannot be known."""
    return [_with_repro(dataclasses.replace(c.finding, hint=hints.hint(c)), c, None, options) for c in causes]


def _with_repro(finding: Finding, cause: Cause, run: Run | None, options: Options) -> Finding:
    script = None if options.repro is None else repro.write(Path(options.repro), finding, cause, run)
    return dataclasses.replace(finding, repro=str(script) if script else None)
