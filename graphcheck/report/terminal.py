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

from graphcheck.precision import POLICIES
from graphcheck.report import wording
from graphcheck.report.console import printable
from graphcheck.results import Comparison, Finding, Output, Repair

_STYLES = {"pass": "bold green", "mismatch": "bold red", "error": "bold red", "warning": "bold yellow"}
_FULL_FINDINGS = 3  # more would not fit one screen, so the rest get a line each
_LISTED_FINDINGS = 6
_LISTED_GAPS = 6
_LISTED_METRICS = 8
_LISTED_CHANGES = 6
_LISTED_ATTEMPTS = 6
_LONGEST_LINE = 240  # of code
_NODES = 4
_RANKED_LAYERS = 3


def as_text(comparison: Comparison) -> str:
    """Return what `show` prints, without colour."""
    buffer = io.StringIO()
    show(
        comparison,
        Console(file=buffer, width=120, markup=False, emoji=False, highlight=False, color_system=None),
    )
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def show(comparison: Comparison, console: Console) -> None:
    """Print a comparison."""
    findings = comparison.findings
    console.print(_headline(comparison), soft_wrap=True)
    # Errors get the room first.
    full = sorted(range(len(findings)), key=lambda i: findings[i].severity != "error")[:_FULL_FINDINGS]
    listed = [i for i in range(len(findings)) if i in full or i < _LISTED_FINDINGS]
    for index in listed:
        finding = findings[index]
        if index in full or index - 1 in full:
            console.print()
        console.print(_title(index + 1, finding, brief=index not in full), soft_wrap=True)
        if index in full:
            _grid(console, list(_facts(finding, comparison)), indent=3)
    if len(listed) < len(findings):
        console.print(f"... and {len(findings) - len(listed)} more; --json and --html list them all.")
    console.print()
    _grid(console, list(_summary(comparison)), indent=0)
    if comparison.repair:
        _show_repair(comparison, comparison.repair, console)


def _show_repair(comparison: Comparison, repair: Repair, console: Console) -> None:
    console.print()
    console.print(Text(printable(wording.outcome(comparison)), "bold"), soft_wrap=True)
    for number, change in enumerate(comparison.changes[:_LISTED_CHANGES], 1):
        console.print()
        console.print(Text(printable(f"{number}. {change.what[0].upper()}{change.what[1:]}")), soft_wrap=True)
        facts = [("why", change.why), ("nodes", _some(change.nodes))]
        _grid(console, [fact for fact in facts if fact[1]], indent=3)
        if change.code:
            console.print(Text("   in your own script:", "dim"))
            console.print(Text(textwrap.indent(_shortened(change.code), " " * 5)), soft_wrap=True)
    if more := comparison.changes[_LISTED_CHANGES:]:
        console.print(f"... and {len(more)} more; --json and --html list them all.")
    rows = wording.figures(repair, comparison.precision)
    rows += [("in float", _some(repair.in_float) or "no product")] * bool(repair.after)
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


def _some(names: list[str]) -> str:
    return ", ".join(names[:_NODES]) + f" and {len(names) - _NODES} more" * (len(names) > _NODES)


def _headline(comparison: Comparison) -> Text:
    errors = sum(finding.severity == "error" for finding in comparison.findings)
    counts = [_count(errors, "finding"), _count(len(comparison.findings) - errors, "warning")]
    counts.append(_count(len(comparison.gaps), "gap"))
    where = f" on {next(iter(comparison.providers))}" if len(comparison.providers) == 1 else ""
    line = f"  {comparison.model} against {comparison.against}{where}, {comparison.precision}"
    line += ": " + ", ".join(filter(None, counts)) if any(counts) else ""
    if comparison.verdict == "mismatch" and not (errors or comparison.repair):
        line += ", and --strict accepts none" * any(counts)
    return Text.assemble((comparison.verdict.upper(), _STYLES[comparison.verdict]), printable(line))


def _count(number: int, noun: str) -> str:
    return wording.counted(number, noun) if number else ""


def _title(number: int, finding: Finding, *, brief: bool) -> Text:
    first, *others = [module or "(the model itself)" for module in finding.modules] or ["(unknown module)"]
    rest = (f" (with {', '.join(others)})" if others else "") + (f"  {finding.op}" if finding.op else "")
    if brief:
        rest += f"  {finding.source or ''}  {wording.error(finding)}"
    label = "warning: " if finding.severity == "warning" else ""
    return Text.assemble(
        f"{number}. ", (printable(label + first), _STYLES[finding.severity]), printable(rest)
    )


def _facts(finding: Finding, comparison: Comparison) -> Iterator[tuple[str, str]]:
    if finding.source:
        yield "source", f"{finding.source}  {finding.code or ''}"
    if finding.nodes:
        ran = f"  (on {finding.provider})" if finding.provider and len(comparison.providers) > 1 else ""
        yield "nodes", _some(finding.nodes) + ran
    on = f" on {where}" if (where := wording.occasion(finding)) else ""
    if wording.is_unmet_bound(finding, comparison.metrics):
        yield "metric", f"{finding.detail}{on}"
    else:
        yield "error", wording.error(finding) + on + (f": {finding.detail}" if finding.detail else "")
    if worst := finding.worst:
        yield "worst", f"{list(worst.index)} is {worst.actual:.8g}, reference {worst.expected:.8g}"
    if finding.stage:
        yield "stage", f"{finding.stage}: {wording.STAGES[finding.stage]}"
    yield from (
        (label, text)
        for label, text in (
            ("hint", finding.hint),
            ("workaround", finding.workaround),
            ("repro", finding.repro),
        )
        if text
    )
    if finding.severity == "warning":
        why = "healthy runtimes differ on such an input too" if finding.probe else "no output shows it"
        yield "severity", f"{why}; --strict makes it fail"


def _summary(comparison: Comparison) -> Iterator[tuple[str, str]]:
    for row in comparison.sweep:
        nodes = sum(row["nodes"].values())
        took = f"{row['precision']}, {row['nodes'].get(row['provider'], nodes)} of {nodes} nodes"
        yield row["verdict"], f"{row['provider']}: {'could not run' if row['error'] else took}"
    if comparison.outputs:
        yield "outputs", _outputs(comparison.outputs)
    for metric in comparison.metrics[:_LISTED_METRICS]:
        yield metric.name, wording.measured(metric) + f" on {metric.provider}" * bool(comparison.sweep)
        details = ("worst", wording.worst(metric)), ("cost most", wording.costs(metric))
        yield from (("", f"{label}: {text}") for label, text in details if text)
    if unlisted := comparison.metrics[_LISTED_METRICS:]:
        yield "metrics", f"{len(unlisted)} more; --json and --html list them all"
    if comparison.coverage.total:
        yield "coverage", f"{comparison.coverage.aligned} of {comparison.coverage.total} results aligned"
    if len(comparison.providers) > 1 and not comparison.sweep:
        yield "nodes", ", ".join(f"{count} on {name}" for name, count in comparison.providers.items())
    if POLICIES[comparison.precision].lossy and not (comparison.findings or comparison.metrics):
        # The row of a random draw holds a test statistic, and no loss.
        drawn = any(output.kind == "distribution" for output in comparison.outputs)
        losing = [layer for layer in comparison.layers if not drawn or layer.inherited is not None]
        for rank, layer in enumerate(sorted(losing, key=lambda row: -row.error)[:_RANKED_LAYERS]):
            yield (
                "" if rank else "own error",
                f"{layer.error:.1e}  {', '.join(layer.modules[:3]) or layer.value}",
            )
    if comparison.cached:
        yield "note", "The export came from the cache; --no-cache exports afresh."
    if comparison.budget is not None:
        raised = any((output.limit or 0) > comparison.budget for output in comparison.outputs)
        wider = ", and more for values near zero" * (raised and POLICIES[comparison.precision].lossy)
        bounded = any(metric.bound is not None for metric in comparison.metrics)
        wider += ", unless the default yields to a metric's bound" * bounded
        yield (
            "budget",
            f"{comparison.budget:g} for each output part's relative error{wider}; --max-error sets it",
        )
    for gap in comparison.gaps[:_LISTED_GAPS]:
        yield "not checked", f"{gap.what}: {gap.why}"
    if more := comparison.gaps[_LISTED_GAPS:]:
        yield "not checked", f"{len(more)} more; --json and --html list them all"
    yield from (("note", notice) for notice in comparison.notices)
    yield from (("error", line) for line in (comparison.error or "").splitlines())


def _outputs(outputs: list[Output]) -> str:
    worst = max(outputs, key=lambda o: (not o.passed, o.error / o.limit if o.limit else o.error))
    total, failing = sum(o.count for o in outputs), sum(o.count for o in outputs if not o.passed)
    share = f"{failing} of {total} differ" if failing else f"{total} compared"
    if (steps := len({output.step for output in outputs} - {None})) > 1:
        first = min((o.step for o in outputs if not o.passed and o.step is not None), default=None)
        share += f" over {steps} steps" + f", from step {first} on" * (first is not None)
    where = wording.occasion(worst)
    figure = worst.detail or f"error {worst.error:.1e}" + f", limit {worst.limit or 0:.1e}" * bool(
        worst.limit
    )
    return f"{share}; worst is {worst.name}{f' on {where}' * bool(where)}: {figure}"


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
