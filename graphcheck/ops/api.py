"""`check`: patterns and cases as assertions, for pytest."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any

from graphcheck import files
from graphcheck.errors import GraphcheckWarning, InputError
from graphcheck.files import StrPath
from graphcheck.ops import known as known_failures
from graphcheck.ops import report, repros, run, sweep, work
from graphcheck.ops.patterns import Case, Pattern
from graphcheck.ops.request import PROFILE_VARIABLE, Request, dtype_named, profile_named
from graphcheck.ops.rows import OpsRun
from graphcheck.ops.suites import generated
from graphcheck.options import ONNXRUNTIME, Options
from graphcheck.runtime.client import Workers

_OPTIONS = (
    "ep_options",
    "ep_python",
    "runtime_python",
    "opt_level",
    "exporter",
    "opset",
    "precision",
    "seed",
    "timeout",
    "repro",
    "strict",
)


def check(
    what: Pattern | Case | Sequence[Case],
    *,
    ep: str | Sequence[str] = "cpu",
    dtype: Any = "float32",
    variant: str | Sequence[str] = "plain",
    threads: int | Sequence[int] = (),
    profile: str | None = None,
    known: StrPath | None = None,
    runtime: str = ONNXRUNTIME,
    device: str | None = None,
    **options: Any,
) -> None:
    """Check a pattern, a case or a list of cases in every configuration.

    Args:
        what: What to check.
        ep: One provider or several; likewise for the next three.
        dtype: What float32 tensors are cast to.
        variant: "plain" or "channels_last".
        threads: onnxruntime's intra-op threads.
        profile: "dev", "ci" or "nightly"; by default what GRAPHCHECK_PROFILE says, or "dev".
        known: A file of known failures.
        runtime: As `--runtime` spells it.
        device: Where that runs the cases, such as "cuda"; the reference is the CPU.
        **options: `ep_options`, `ep_python`, `runtime_python`, `opt_level`, `exporter`, `opset`,
            `precision`, `seed`, `timeout`, `repro` and `strict`, as in `graphcheck.compare`.

    Raises:
        AssertionError: A case fails or is rejected by a kernel, or too few were compared. The message has
            the smallest failing case.
    """
    __tracebackhide__ = True
    if unknown := sorted(options.keys() - _OPTIONS):
        raise InputError(f"check has no option {unknown[0]}.", f"choose from {', '.join(_OPTIONS)}.")
    settings = run.with_short_names(Options(ep=tuple(_listed(ep)), runtime=runtime, device=device, **options))
    if runtime != ONNXRUNTIME:  # a probe would open the device, or compile, once more for nothing
        settings = dataclasses.replace(settings, probe=False)
    targets = run.targets_of(settings, _listed(threads))
    request = Request(
        suite="generated",
        dtypes=[dtype_named(str(name)) for name in _listed(dtype)],
        variants=_listed(variant),
        profile=profile_named(profile or os.environ.get(PROFILE_VARIABLE) or "dev"),
    )
    entries = known_failures.load(known) if known else ()
    groups = list(generated.groups({"pattern": _as_pattern(what)}, request, settings))
    if not groups:
        raise AssertionError("The pattern is enabled on none of these configurations.")
    if settings.repro:
        files.check_place(settings.repro, is_folder=True)
    with Workers() as workers:
        work.greet(settings, workers)
        executor = sweep.InProcess(lambda task: work.perform(task, workers))
        rows = sweep.sweep(groups, targets, settings, entries, executor)
    if settings.repro:
        repros.write(rows, settings.repro)
    result = OpsRun(rows, entries, strict=settings.strict)
    if result.verdict != "pass" or result.rejecting:  # the caller asserts that these cases run
        raise AssertionError("\n".join(report.problems(result)))
    for gap in result.gaps:
        warnings.warn(f"Not checked: {gap.what}: {gap.why}", GraphcheckWarning, stacklevel=2)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _as_pattern(what: Any) -> Pattern:
    if isinstance(what, Pattern):
        return what
    cases = _listed(what)
    if not cases or not all(isinstance(case, Case) for case in cases):
        raise InputError(
            f"Cannot check a {type(what).__name__}.", "give a pattern, a Case or a list of cases."
        )
    return Pattern(lambda: cases, getattr(cases[0].function, "__name__", "case").strip("<>"))
