"""A comparison on one screen: the verdict, then each finding."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Iterator

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from graphcheck.report import wording
from graphcheck.report.console import printable, text_console
from graphcheck.results import Comparison, Finding, Repair

_STYLES = {"pass": "bold green", "mismatch": "bold red", "error": "bold red", "warning": "bold yellow"}
_FULL_FINDINGS = 3  # more would not fit one screen, so the rest get a line each
_LISTED_FINDINGS = 6
_LISTED_GAPS = 6
_LISTED_METRICS = 8
_LISTED_TEXTS = 4  # of a metric: both sides of its two worst samples
_LISTED_CHANGES = 6
_LISTED_ATTEMPTS = 6
_LONGEST_LINE = 240  # of code
_NODES = 4


def as_text(comparison: Comparison) -> str:
    """Return what `show` prints, without colour."""
    buffer = io.StringIO()
    show(comparison, text_console(buffer))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(comparison: Comparison, console: Console) -> None:
    """Print a comparison."""
    console.print(_headline(comparison), soft_wrap=True)
    _show_findings(comparison, console)
    console.print()
    _grid(console, list(_summary(comparison)), indent=0)
    if comparison.repair:
        _show_repair(comparison, comparison.repair, console)
    if comparison.next:
        advice = f"\nTo search for a file that passes:\n  {printable(comparison.next)}"
        console.print(Text(advice), soft_wrap=True)


def _show_findings(comparison: Comparison, console: Console) -> None:
    findings = comparison.findings
    harmless = wording.harmless(comparison)
    others = [index for index in range(len(findings)) if index not in harmless]
    full = others[:_FULL_FINDINGS]
    # The largest effect has a line wherever it stands.
    largest = max(others, key=lambda index: findings[index].effect or 0.0, default=None)
    listed = [index for index in others if index in (*others[:_LISTED_FINDINGS], largest)]
    for index in listed:
        finding = findings[index]
        if index in full or index - 1 in full:
            console.print()
        console.print(_title(index + 1, finding, brief=index not in full), soft_wrap=True)
        if index in full:
            _grid(console, list(_facts(finding, comparison)), indent=3)
    if len(listed) < len(others):
        console.print(f"... and {len(others) - len(listed)} more; --json and --html list them all.")
    if harmless:
        folded = wording.folded([findings[index] for index in harmless])
        console.print()
        console.print(Text(printable(f"... and {folded}; --json and --html list them all.")), soft_wrap=True)


def _show_repair(comparison: Comparison, repair: Repair, console: Console) -> None:
    console.print()
    console.print(Text(printable(wording.outcome(comparison)), "bold"), soft_wrap=True)
    for number, change in enumerate(comparison.changes[:_LISTED_CHANGES], 1):
        console.print()
        console.print(Text(printable(f"{number}. {wording.sentence(change.what)}")), soft_wrap=True)
        facts = [("why", change.why), ("nodes", wording.some(change.nodes, _NODES))]
        _grid(console, [fact for fact in facts if fact[1]], indent=3)
        if change.code:
            console.print(Text("   in your own script:", "dim"))
            console.print(Text(textwrap.indent(_shortened(change.code), " " * 5)), soft_wrap=True)
    if more := comparison.changes[_LISTED_CHANGES:]:
        console.print(f"... and {len(more)} more; --json and --html list them all.")
    rows = [
        (label, " -> ".join(filter(None, (before, after))) + f"  ({note})" * bool(note))
        for label, before, after, note in wording.figures(comparison)
    ]
    if repair.after:
        rows.append(("left in float", wording.some(repair.in_float, _NODES) or "no MatMul or Conv"))
    if not repair.written:
        nearest = sorted(repair.tried, key=lambda each: math.inf if each.error is None else each.error)
        rows += [
            ("" if n else "tried", wording.attempt(each)) for n, each in enumerate(nearest[:_LISTED_ATTEMPTS])
        ]
        rest = len(nearest) - _LISTED_ATTEMPTS
        rows += [("", f"{rest} more, which came no nearer; --json and --html list them all")] * (rest > 0)
    rows += [("advice", line) for line in repair.advice]
    if rows:
        console.print()
        _grid(console, rows, indent=0)


def _shortened(code: str) -> str:
    lines = printable(code, lines=True).splitlines()
    cut = "...  # --json and --html have it whole"
    return "\n".join(
        line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE // 2] + cut for line in lines
    )


def _headline(comparison: Comparison) -> Text:
    line = f"  {comparison.model} {wording.against(comparison)}"
    line += f": {counts}" if (counts := wording.counts(comparison)) else ""
    return Text.assemble((comparison.verdict.upper(), _STYLES[comparison.verdict]), printable(line))


def _title(number: int, finding: Finding, *, brief: bool) -> Text:
    first, rest = wording.first_and_others(wording.culprits(finding))
    if finding.op:
        rest += f"  {finding.op}"
    if brief:
        rest += f"  {finding.source or ''}  {wording.error(finding)}"
        if finding.effect is not None:
            rest += f"  effect {wording.scientific(finding.effect)}"
    label = "warning: " if finding.severity == "warning" else ""
    return Text.assemble(
        f"{number}. ", (printable(label + first), _STYLES[finding.severity]), printable(rest)
    )


def _facts(finding: Finding, comparison: Comparison) -> Iterator[tuple[str, str]]:
    if finding.source:
        yield "source", f"{finding.source}  {finding.code or ''}"
    yield from wording.facts(finding, comparison, _NODES)


def _summary(comparison: Comparison) -> Iterator[tuple[str, str]]:
    yield from ((row["verdict"], wording.swept(row)) for row in comparison.sweep)
    if comparison.outputs:
        yield "outputs", wording.outputs(comparison)
    for metric in comparison.metrics[:_LISTED_METRICS]:
        yield metric.name, wording.measured(metric) + f" on {metric.provider}" * bool(comparison.sweep)
        details = [("worst", wording.worst(metric))]
        details += [("cost most", layer) for layer in wording.costliest(metric)]
        yield from (("", f"{label}: {text}") for label, text in details if text)
        yield from (("", f"{label}: {text}") for label, text in wording.both_texts(metric)[:_LISTED_TEXTS])
    if unlisted := comparison.metrics[_LISTED_METRICS:]:
        yield "metrics", f"{len(unlisted)} more; --json and --html list them all"
    if comparison.coverage.total:
        yield "coverage", wording.coverage(comparison)
    if probes := wording.probes(comparison):
        yield "probes", probes
    if len(comparison.providers) > 1 and not comparison.sweep:
        yield "nodes", wording.placement(comparison)
    for rank, (_, text) in enumerate(wording.losing(comparison)):
        yield "" if rank else "layer error", text
    for rank, text in enumerate(wording.costly_layers(comparison)):
        yield "" if rank else "cost most", text
    if budget := wording.budget(comparison):
        yield "budget", budget
    for gap in comparison.gaps[:_LISTED_GAPS]:
        yield "not checked", f"{gap.what}: {gap.why}"
    if more := comparison.gaps[_LISTED_GAPS:]:
        yield "not checked", f"{len(more)} more; --json and --html list them all"
    yield from (("note", note) for note in wording.notes(comparison))
    yield from (("error", line) for line in (comparison.error or "").splitlines())


def _grid(console: Console, rows: list[tuple[str, str]], indent: int) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in rows:
        grid.add_row(Text(printable(label)), Text(printable(text)))
    for line in console.render_lines(Padding.indent(grid, indent), pad=False):
        trimmed = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        trimmed.rstrip()
        console.print(trimmed)
