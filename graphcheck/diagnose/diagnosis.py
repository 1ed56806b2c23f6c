"""Completes each finding with its stage, workaround, hint and reproducer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path

from graphcheck.align.blame import Cause
from graphcheck.diagnose import hints, repro
from graphcheck.diagnose.stages import Ladder
from graphcheck.examine.cases import Reference
from graphcheck.examine.examination import Examination
from graphcheck.examine.merging import merged
from graphcheck.options import Options
from graphcheck.results import Finding
from graphcheck.runtime.client import Worker


def findings(
    runs: list[Examination],
    reference: Reference,
    options: Options,
    cpu: Callable[[], Worker] | None,
    scratch: Path,
) -> list[Finding]:
    """Return one finding for each fault of these runs. Without a `cpu`, stages are not looked for."""
    faults = merged(([(cause, run) for cause in run.causes] for run in runs), lambda pair: pair[0])
    ladder = Ladder(reference, options, cpu(), scratch) if cpu and faults else None
    found = []
    for cause, run in faults:
        stage, workaround = (
            ladder.climb(cause, run) if ladder else (cause.finding.stage, cause.finding.workaround)
        )
        frozen = stage == "capture" and bool(run.case.index or run.case.probe)
        hint = hints.hint(cause, frozen=frozen)
        finding = dataclasses.replace(cause.finding, stage=stage, workaround=workaround, hint=hint)
        found.append(_with_repro(finding, cause, run, options))
    return found


def of_dump(causes: list[Cause], options: Options) -> list[Finding]:
    """The same for a dump, whose stage cannot be known."""
    return [_with_repro(dataclasses.replace(c.finding, hint=hints.hint(c)), c, None, options) for c in causes]


def _with_repro(finding: Finding, cause: Cause, run: Examination | None, options: Options) -> Finding:
    script = None if options.repro is None else repro.write(Path(options.repro), finding, cause, run)
    return dataclasses.replace(finding, repro=script and str(script))
