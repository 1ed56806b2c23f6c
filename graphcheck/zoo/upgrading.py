"""Tells what graphcheck 0.2.0 checks anew from what has changed, for an entry that 0.1 recorded.

Each new check is taken out of a job's summary, as far as the entry shows that the model and its file are as
they were. If what is left is no regression, only those checks caused it. In doubt nothing is taken out.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from graphcheck.results import Gap
from graphcheck.runtime.providers import CPU
from graphcheck.zoo.baseline import BaselineEntry
from graphcheck.zoo.plan import ZooJob

# The names in the JSON, with what each means and what the user can do beside repairing the file.
NEW_CHECKS = {
    "probes": "other sizes and values are now tried; probe = false leaves them out",
    "interface": "a frozen input, a refused sample or nameless outputs out of place now fail; "
    "skip_input and skip_output name what is meant",
    "frozen-number": "a frozen Python number is now a gap; skip_input names one that is meant",
    "fp16-rounding": "each fp16 result is now rounded, as on a GPU",
    "excuses": "an output over its budget is now excused only within bounds; max_error sets the budget",
    "nothing-compared": "outputs that are all empty or NaN no longer pass",
}

_OLDER = "0.1."
_OWN_LIMITS = ("max_error", "rtol", "atol", "metric")
_OF_THE_BUDGET = ("budget", "precision")  # the kinds of finding that blame no layer
_READ_BY_PYTHON = "aten._local_scalar_dense"

Summary = Mapping[str, Any]


class Reduced(NamedTuple):
    """A summary without what some new checks found."""

    summary: Summary
    checks: list[str]


def without_new_checks(job: ZooJob, before: BaselineEntry, summary: Summary) -> Reduced:
    """Return what the release that wrote an entry would have seen; no `checks` if it had them all."""
    if not before.environment.get("graphcheck", "").startswith(_OLDER) or before.verdict == "error":
        return Reduced(summary, [])
    if summary["verdict"] == "error":
        if summary["outputs"] and _gaps_of(summary) <= set(before.gaps or ()):  # so it ran, and as blindly
            return Reduced({**summary, "verdict": before.verdict}, ["nothing-compared"])
        return Reduced(summary, [])

    checks, findings = [], []
    for finding in summary["findings"]:
        if check := _check_behind(finding, job, before, summary):
            checks.append(check)
        else:
            findings.append(finding)

    of_numbers = {Gap.about_input(path) for path in summary["frozen"]}
    gaps = [gap for gap in summary["gaps"] if gap["what"] not in of_numbers]
    if of_numbers and (before.gaps is not None or job.options.get("strict")):
        checks.append("frozen-number")

    outputs = summary["outputs"]
    if _is_rounded(job, summary) and not checks:
        checks.append("fp16-rounding")
    if {"fp16-rounding", "excuses"} & set(checks):  # the layers' own errors are still held to the entry
        outputs = []
    elif "interface" in checks:  # the row of a refused sample holds no measurement
        outputs = [output for output in outputs if output["kind"] != "shape"]

    still_fails = any(f["severity"] == "error" for f in findings) or not all(o["passed"] for o in outputs)
    verdict = summary["verdict"] if still_fails else before.verdict
    reduced = {**summary, "verdict": verdict, "findings": findings, "gaps": gaps, "outputs": outputs}
    return Reduced(reduced, list(dict.fromkeys(checks)))


def _check_behind(finding: Summary, job: ZooJob, before: BaselineEntry, summary: Summary) -> str | None:
    if finding["probe"] and not job.options.get("probe"):
        return "probes"
    if finding["kind"] == "interface" and _was_no_fault(finding, before, summary):
        return "interface"

    # The user may have tightened a limit of their own, which no entry records.
    is_over_the_default = finding["kind"] in _OF_THE_BUDGET and not job.options.keys() & set(_OWN_LIMITS)
    if _is_rounded(job, summary):
        warned_of = {known.module for known in before.findings if known.severity == "warning"}
        is_known_overflow = finding["kind"] == "nonfinite" and bool(warned_of & set(finding["modules"]))
        if is_known_overflow or is_over_the_default:
            return "fp16-rounding"
    if is_over_the_default and _passed_with_such_errors(before, summary):
        return "excuses"
    return None


def _was_no_fault(finding: Summary, before: BaselineEntry, summary: Summary) -> bool:
    """0.1 listed such a fault of the interface as a gap, but for an input that only item() reads."""
    has_wrong_values = any(
        not output["passed"] and output["kind"] != "shape" for output in summary["outputs"]
    )
    if has_wrong_values:
        return False
    return finding["op"] == _READ_BY_PYTHON or bool(set(before.gaps or ()) - _gaps_of(summary))


def _passed_with_such_errors(before: BaselineEntry, summary: Summary) -> bool:
    limits = [float(output["limit"] or 0) for output in summary["outputs"] if not output["passed"]]
    # The entry holds one digit, so its error may have been a third less.
    return before.verdict == "pass" and bool(limits) and before.output_error * 2 / 3 > max(limits)


def _is_rounded(job: ZooJob, summary: Summary) -> bool:
    return summary["precision"] == "fp16" and job.key.provider == CPU and job.key.precision == "auto"


def _gaps_of(summary: Summary) -> set[str]:
    return {gap["what"] for gap in summary["gaps"]}
