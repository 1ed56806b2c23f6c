"""Completes each finding with its stage, workaround, hint and reproducer."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from graphcheck.align.blame import MOST_MODULES, Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.merging import Shown
from graphcheck.explain import epsilon, hints, other_side, repro
from graphcheck.explain.explainer import Explainer, Staged
from graphcheck.options import Options
from graphcheck.results import Finding, spelled_module


def explained(shown: Iterable[Shown], explainer: Explainer, options: Options) -> list[Cause]:
    """Return one cause for each fault, with all that can be said about it."""
    repeats: dict[Cause, list[Finding]] = {}  # of each cause's kernel, in other layers
    for cause, seen in shown:
        cause = _described(cause, seen, explainer)
        same_kernel = [known for known in repeats if explainer.is_one_kernel(cause.finding, known.finding)]
        if same_kernel:
            repeats[same_kernel[0]].append(cause.finding)
            continue
        if options.repro is not None:
            script = repro.write(Path(options.repro), cause, seen, explainer)
            cause = cause.but(repro=script and str(script))
        repeats[cause] = []
    return [_with_repeats(cause, findings) for cause, findings in repeats.items()]


def _described(cause: Cause, seen: Examination, explainer: Explainer) -> Cause:
    """Return a cause with its stage, hint and workaround, and its place in the candidate's source."""
    staged = explainer.staged(cause, seen)
    with np.errstate(all="ignore"):
        cause = epsilon.named(cause)
    cause = cause.but(stage=staged.stage, hint=_hint(cause, staged), against=other_side.place_of(cause))
    if staged.workaround is None:
        return cause
    cause = cause.but(workaround=staged.workaround.advice)
    return dataclasses.replace(cause, workaround_code=staged.workaround.code)


def _hint(cause: Cause, staged: Staged) -> str | None:
    """Return the finding's own hint, or else what its stage and its numbers suggest."""
    if cause.finding.hint:
        return cause.finding.hint
    suggestions = [text for text in (staged.hint, hints.hint(cause)) if text]
    return "; ".join(suggestions) or None


def _with_repeats(cause: Cause, repeats: list[Finding]) -> Cause:
    if not repeats:
        return cause
    modules = [spelled_module(other.modules[0]) for other in repeats[:MOST_MODULES]]
    if len(repeats) > MOST_MODULES:
        modules.append("...")
    is_an_error = any(finding.severity == "error" for finding in (cause.finding, *repeats))
    cause = cause.adding(f"the same kernel errs in {', '.join(modules)}")
    effects = [finding.effect for finding in (cause.finding, *repeats) if finding.effect is not None]
    return cause.but(severity="error" if is_an_error else "warning", effect=max(effects, default=None))
