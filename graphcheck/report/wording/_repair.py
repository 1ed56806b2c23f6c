"""What a report says about the work of `fix`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from graphcheck.report.wording._findings import size
from graphcheck.report.wording._outputs import output_size, worst_output
from graphcheck.report.wording._phrases import counted, culprits
from graphcheck.results import (
    Attempt,
    Comparison,
    Figures,
    Finding,
)


class Figure(NamedTuple):
    """One measure of a file, before and after its repair."""

    label: str
    before: str | None
    after: str | None
    note: str = ""


def outcome(report: Comparison) -> str:
    """Say what `fix` came to."""
    assert report.repair
    if not (written := report.repair.written):
        return "No repair passed, and nothing was written."
    if not report.changes:
        return f"The file passes already, and was written unchanged to {written}."
    return f"Wrote {written}, with {counted(len(report.changes), 'change')}."


def figures(report: Comparison) -> list[Figure]:
    """Return each figure of a repaired file, before and after."""
    repair = report.repair
    assert repair
    if not (repair.before or repair.after):
        # Where a probe or the interface showed the fault, the samples' outputs were right all along.
        had_wrong_output = any(not output.passed for output in repair.first_outputs)
        if not (report.changes and had_wrong_output and report.outputs):
            return []
        before, after = (output_size(worst_output(rows)) for rows in (repair.first_outputs, report.outputs))
        return [Figure("worst output", before, after)]
    spellings: dict[str, Callable[[Figures], str | None]] = {
        "error": lambda of: f"{of.error:.3g}",
        "held out": lambda of: None if of.held_out is None else f"{of.held_out:.3g}",
        "low precision": lambda of: f"{of.low_share:.1%}",
        "size": lambda of: f"{of.bytes / 1e6:.3g} MB",
        "latency": lambda of: None if of.seconds is None else f"{of.seconds * 1e3:.3g} ms",
    }
    rounded = ", rounded to fp16 as on a GPU" if report.precision == "fp16" else ""
    remarks = {
        "error": f"of the worst output, on the samples that fix tuned on{rounded}",
        "held out": f"the same on {counted(repair.held_out, 'sample')} that it did not tune on",
        "low precision": "the share of the multiply-adds; the others run in float",
        "latency": "the first sample, on this machine",
    }
    rows = (
        Figure(
            label,
            spell(repair.before) if repair.before else None,
            spell(repair.after) if repair.after else None,
            remarks.get(label, ""),
        )
        for label, spell in spellings.items()
    )
    return [row for row in rows if row.before or row.after]


def mended(report: Comparison) -> list[Figure]:
    """Return each finding of the file as it was, with what is left of it."""
    assert report.repair

    def said(finding: Finding) -> str:
        return finding.detail if finding.kind == "budget" and finding.detail else size(finding, report)[1]

    left = {culprits(finding)[0]: said(finding) for finding in report.findings}
    named = ((culprits(finding)[0], finding) for finding in report.repair.first_findings)
    return [Figure(name, said(finding), left.get(name, "no finding")) for name, finding in named]


def attempt(tried: Attempt) -> str:
    return f"{tried.what}: {tried.outcome}" + (
        "" if tried.error is None else f" (output error {tried.error:.2g})"
    )
