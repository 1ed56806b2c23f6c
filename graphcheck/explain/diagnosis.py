"""Completes each finding with its stage, workaround, hint and reproducer."""

from __future__ import annotations

from pathlib import Path

from graphcheck.align.blame import MOST_MODULES, Cause
from graphcheck.candidates.onnx import stages
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.merging import merged
from graphcheck.explain import hints, repro
from graphcheck.options import Options
from graphcheck.results import Finding
from graphcheck.runtime.providers import CPU


def explain(
    examined: list[Examination], ladder: stages.Ladder | None, options: Options
) -> tuple[list[Cause], list[str]]:
    """Return one cause for each fault, and what could not be found out. A dump's stage cannot be known."""
    found: list[Cause] = []
    repeats: dict[int, list[Finding]] = {}
    for cause, seen in merged(
        ([(cause, seen) for cause in seen.causes] for seen in examined), lambda pair: pair[0]
    ):
        stage, workaround = stages.evident(cause, seen), cause.finding.workaround
        if ladder and seen.candidate.runs and not cause.meant:
            stage, workaround = ladder.climb(cause, seen)
        hint = hints.hint(cause, frozen=stage == "capture" and bool(seen.case.index or seen.case.probe))
        workaround = workaround or cause.finding.workaround
        cause = cause.but(stage=stage, workaround=workaround, hint=cause.finding.hint or hint)
        twin = next((i for i, other in enumerate(found) if _same_kernel(cause.finding, other.finding)), None)
        if twin is not None:
            repeats.setdefault(twin, []).append(cause.finding)
            continue
        script = None if options.repro is None else repro.write(Path(options.repro), cause, seen)
        found.append(cause.but(repro=script and str(script)))
    causes = [_with_repeats(cause, repeats.get(index, [])) for index, cause in enumerate(found)]
    return causes, ladder.notices if ladder else []


def _same_kernel(one: Finding, other: Finding) -> bool:
    """A vendor's broken kernel is one fault, however many layers use it."""
    vendor = one.stage == other.stage == "kernel" and one.provider == other.provider != CPU
    return vendor and one.op == other.op and one.kind == other.kind == "value"


def _with_repeats(cause: Cause, repeats: list[Finding]) -> Cause:
    if not repeats:
        return cause
    others = ", ".join(other.modules[0] for other in repeats[:MOST_MODULES]) + ", ..." * (
        len(repeats) > MOST_MODULES
    )
    detail = "; ".join(filter(None, (cause.finding.detail, f"the same kernel errs in {others}")))
    return cause.but(detail=detail, severity=min(each.severity for each in (cause.finding, *repeats)))
