"""A run's result for the terminal, for CI and as a support matrix. Imports no torch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from graphcheck.ops import model
from graphcheck.ops.rows import STATUSES, Row, Run
from graphcheck.report import junit
from graphcheck.report.console import printable

_STYLES = {
    "pass": "green",
    "mismatch": "bold red",
    "error": "bold magenta",
    "unsupported": "yellow",
    "known": "cyan",
}
_LISTED_ROWS = 100  # past this, only the rows that fail the run are listed
_LINE_LENGTH = 400


def tally(row: Row) -> str:
    """Return what became of a row's cases, as "18 pass, 2 export failed"."""
    counts = Counter(
        "known" if result.known is not None and result.verdict != model.IGNORED else result.verdict
        for result in row.results
    )
    return ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in counts.most_common())


def details(run: Run, row: Row) -> dict[str, str]:
    """Return the facts of a row's smallest failure, by label."""
    failure, diagnosis = row.smallest_failure, row.diagnosis
    facts = {"the rest" if row.partial else "why": run.reason(row), "case": failure and failure.case}
    if diagnosis:
        facts |= {"stage": diagnosis.stage, "hint": diagnosis.hint, "workaround": diagnosis.workaround}
        facts |= {"replay": diagnosis.blob and f"--blob '{diagnosis.blob}'", "reproducer": row.repro}
    # Each way of drawing is a case of its own, and may fail for a reason of its own.
    others = [r for r in row.failures(model.MISMATCH) if r.kind == "distribution" and r != failure]
    facts["also"] = "; ".join(f"{result.case}: {result.reason}" for result in others)
    return {label: text for label, text in facts.items() if text}


def _headline(row: Row) -> str:
    return f"{row.group.name} ({row.label}): {tally(row) or 'no cases'}"


def _detail_lines(run: Run, row: Row) -> list[str]:
    facts = details(run, row)
    if row.status not in ("mismatch", "error"):
        facts.pop("case", None)
    shortened = {
        k: v if len(v) <= _LINE_LENGTH or k == "replay" else f"{v[:_LINE_LENGTH]}..."
        for k, v in facts.items()
    }
    return [f"{label}: {' '.join(text.split())}" for label, text in shortened.items()]


def _remarks(run: Run) -> Iterator[str]:
    yield from run.shortfalls
    yield from (f"Not checked: {gap.what}: {gap.why}" for gap in run.gaps)
    for entry in run.fixed:
        yield f"The known failure of {entry.op} no longer fails; remove its entry ({entry.reason})."


def problems(run: Run) -> Iterator[str]:
    """Yield, as plain lines, why a run failed."""
    for row in run.rows:
        if row.status != "pass":
            yield f"{row.status}: {_headline(row)}"
            yield from (f"  {line}" for line in _detail_lines(run, row))
    yield from _remarks(run)


def show(run: Run, console: Console) -> None:
    """Print the rows, the worst last, and then the totals."""
    order = ("pass", "known", "unsupported", "error", "mismatch")
    listed = order if len(run.rows) <= _LISTED_ROWS else order[-2:]
    for row in sorted(
        (row for row in run.rows if row.status in listed), key=lambda row: order.index(row.status)
    ):
        status = (f"{row.status:<12}", _STYLES[row.status])
        console.print(Text.assemble(status, printable(_headline(row))), soft_wrap=True)
        for line in _detail_lines(run, row):
            console.print(f"{'':12}{printable(line)}", soft_wrap=True)
    console.print()
    for remark in (*run.notices, *_remarks(run)):
        console.print(printable(remark), soft_wrap=True)
    partial = sum(row.partial for row in run.rows)
    totals = [
        f"{count} {status}"
        + (f" ({partial} with some cases unsupported)" if status == "pass" and partial else "")
        for status, count in run.summary.items()
        if count
    ]
    compared = f"{sum(row.compared for row in run.rows)} of {sum(len(row.results) for row in run.rows)}"
    verdict = (run.verdict.upper(), _STYLES[run.verdict])
    console.print(Text.assemble(verdict, f"  {', '.join(totals)}; {compared} cases compared"), soft_wrap=True)
    if listed != order:
        console.print("Only failures are listed; --html and --json have every row.")


def to_junit(run: Run) -> str:
    """Return a test case for each row, and one for each other reason that fails the run."""
    cases = [
        junit.Case(
            f"{row.group.name}[{row.label}]",
            row.status,
            "\n".join([*_detail_lines(run, row), tally(row)]),
            "ops",
        )
        for row in run.rows
    ]
    if run.shortfalls:
        cases.append(junit.Case("enough cases were compared", "error", "\n".join(run.shortfalls), "ops"))
    for entry in run.fixed:
        status = "mismatch" if run.strict else "skipped"
        cases.append(
            junit.Case(f"known failure of {entry.op}", status, f"no longer fails: {entry.reason}", "ops")
        )
    for gap in run.gaps:
        cases.append(
            junit.Case(f"not checked: {gap.what}", "mismatch" if run.strict else "skipped", gap.why, "ops")
        )
    return junit.render("graphcheck ops", cases)


def to_html(run: Run) -> str:
    """Return the support matrix: operators and variants by providers and dtypes."""
    from graphcheck.report import html

    def column(row: Row) -> tuple[str, str]:
        threads = f", {row.target.threads} threads" if row.target.threads else ""
        return row.target.provider + threads, row.group.dtype

    lines: dict[tuple[str, str], dict[tuple[str, str], Row]] = defaultdict(dict)
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in run.rows:
        lines[row.group.name, "" if row.group.variant == model.PLAIN else row.group.variant][column(row)] = (
            row
        )
        totals[column(row)][row.status] += 1
    return html.page(
        "ops/matrix.html.j2",
        run=run,
        lines=lines,
        totals=dict(sorted(totals.items())),
        statuses=STATUSES,
        remarks=[*run.notices, *_remarks(run)],
        tally=tally,
        details=details,
        environment=run.environment,
    )
