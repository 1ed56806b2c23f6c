"""A run's result for the terminal, for CI and as a support matrix. Imports no torch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from graphcheck.ops import model
from graphcheck.ops.model import ExaminedFailure
from graphcheck.ops.rows import STANDINGS, OpRow, OpsRun
from graphcheck.report import junit, wording
from graphcheck.report.console import printable

_STYLES = {
    "pass": "green",
    "mismatch": "bold red",
    "error": "bold magenta",
    "partial": "yellow",
    "unsupported": "yellow",
    "known": "cyan",
}
# By a row's status: the outcome that gives it, and the verb for one case and for more.
_LEADS = {
    "pass": (model.PASS, "passes", "pass"),
    "mismatch": (model.MISMATCH, "mismatches", "mismatch"),
    "error": (model.RUNTIME_FAILED, "could not be run", "could not be run"),
    "known": ("known", "is a known failure", "are known failures"),
}
_LISTED_ROWS = 100  # past this, only the rows with a failure are listed
_LINE_LENGTH = 400


def _outcomes(row: OpRow) -> Counter[str]:
    return Counter(result.outcome if result.known is None else "known" for result in row.results)


def _lead(row: OpRow) -> tuple[str, str, str]:
    return _LEADS.get(row.status, _LEADS["pass"])


def share(row: OpRow) -> str:
    """Say how many cases gave the row its status, as "1 of 5 cases mismatches"."""
    if not row.results:
        return "no cases"
    outcome, singular, plural = _lead(row)
    count, total = _outcomes(row)[outcome], len(row.results)
    return f"{count} of {wording.counted(total, 'case')} {singular if 1 in (count, total) else plural}"


def tally(row: OpRow) -> str:
    """Say what became of all of a row's cases, as "1 of 5 cases mismatches; 3 pass, 1 export failed"."""
    others = [(outcome, count) for outcome, count in _outcomes(row).most_common() if outcome != _lead(row)[0]]
    rest = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in others)
    return f"{share(row)}; {rest}" if rest else share(row)


def details(run: OpsRun, row: OpRow) -> dict[str, str]:
    """Return the facts of a row's smallest failure, and of its smallest rejected case, by label."""
    diagnosis, rejection = row.diagnosis, row.smallest(model.REJECTED)
    facts = {"the rest" if row.partial else "why": run.reason(row)}
    if diagnosis:
        facts |= {"case": diagnosis.result.case, "stage": diagnosis.stage, "hint": diagnosis.hint}
        facts |= {
            "workaround": diagnosis.workaround,
            "replay": _replay(diagnosis),
            "reproducer": diagnosis.repro,
        }
        # Each way of drawing is a case of its own, and may fail for a reason of its own.
        others = [
            r for r in row.failures(model.MISMATCH) if r.kind == "distribution" and r != diagnosis.result
        ]
        facts["also"] = "; ".join(f"{result.case}: {result.reason}" for result in others)
    if rejection and rejection != diagnosis:
        facts |= {"also rejected": rejection.result.case, "because": rejection.result.reason}
        facts |= {"its replay": _replay(rejection), "its reproducer": rejection.repro}
    return {label: text for label, text in facts.items() if text}


def _replay(diagnosis: ExaminedFailure) -> str | None:
    return diagnosis.blob and f"--blob '{diagnosis.blob}'"


def _headline(row: OpRow) -> str:
    return f"{row.group.name} ({row.label}): {tally(row)}"


def _has_failure(row: OpRow) -> bool:
    return bool(row.failures(model.MISMATCH, model.RUNTIME_FAILED, model.REJECTED))


def _detail_lines(run: OpsRun, row: OpRow) -> list[str]:
    facts = details(run, row)
    if not _has_failure(row):
        facts.pop("case", None)
    shortened = {
        k: v if len(v) <= _LINE_LENGTH or k.endswith(("replay", "reproducer")) else f"{v[:_LINE_LENGTH]}..."
        for k, v in facts.items()
    }
    return [f"{label}: {' '.join(text.split())}" for label, text in shortened.items()]


def _remarks(run: OpsRun) -> Iterator[str]:
    yield from run.shortfalls
    yield from (f"Not checked: {gap.what}: {gap.why}" for gap in run.gaps)
    for entry in run.fixed:
        yield f"The known failure of {entry.op} no longer fails; remove its entry ({entry.reason})."


def _notes(run: OpsRun) -> Iterator[str]:
    yield from run.notices
    if rejected := sum(len(row.failures(model.REJECTED)) for row in run.rejecting):
        cases = wording.counted(rejected, "case")
        yield f"Kernels rejected {cases} that torch runs. With --strict, that fails the run."
    yield from _remarks(run)


def problems(run: OpsRun) -> Iterator[str]:
    """Yield, as plain lines, why a run failed."""
    for row in run.rows:
        if row.standing != "pass" or _has_failure(row):
            yield f"{row.standing}: {_headline(row)}"
            yield from (f"  {line}" for line in _detail_lines(run, row))
    yield from _remarks(run)


def show(run: OpsRun, console: Console) -> None:
    """Print the rows, the worst last, and then the totals."""
    order = ("pass", "partial", "known", "unsupported", "error", "mismatch")
    listed = [row for row in run.rows if len(run.rows) <= _LISTED_ROWS or _has_failure(row)]
    for row in sorted(listed, key=lambda row: order.index(row.standing)):
        status = (f"{row.standing:<12}", _STYLES[row.standing])
        console.print(Text.assemble(status, printable(_headline(row))), soft_wrap=True)
        for line in _detail_lines(run, row):
            console.print(f"{'':12}{printable(line)}", soft_wrap=True)
    console.print()
    for remark in _notes(run):
        console.print(printable(remark), soft_wrap=True)
    partial = sum(row.partial for row in run.rows if row.standing == "pass")
    totals = [
        f"{count} {status}"
        + (f" ({partial} with some cases unsupported)" if status == "pass" and partial else "")
        for status, count in run.totals.items()
        if count
    ]
    compared = f"{sum(row.compared for row in run.rows)} of {sum(len(row.results) for row in run.rows)}"
    verdict = (run.verdict.upper(), _STYLES[run.verdict])
    console.print(Text.assemble(verdict, f"  {', '.join(totals)}; {compared} cases compared"), soft_wrap=True)
    if len(listed) < len(run.rows):
        console.print("Only failures are listed; --html and --json have every row.")


def to_junit(run: OpsRun) -> str:
    """Return a test case for each row, and one for each other reason that fails the run."""
    cases = []
    for row in run.rows:
        status = "skipped" if row.standing == "partial" else row.status
        if run.strict and row.failures(model.REJECTED):
            status = "mismatch"
        lines = [f"{row.standing}: {tally(row)}", *_detail_lines(run, row)]
        cases.append(junit.JunitCase(f"{row.group.name}[{row.label}]", status, "\n".join(lines), "ops"))
    if run.shortfalls:
        cases.append(junit.JunitCase("enough cases were compared", "error", "\n".join(run.shortfalls), "ops"))
    for entry in run.fixed:
        status = "mismatch" if run.strict else "skipped"
        cases.append(
            junit.JunitCase(f"known failure of {entry.op}", status, f"no longer fails: {entry.reason}", "ops")
        )
    for gap in run.gaps:
        cases.append(
            junit.JunitCase(
                f"not checked: {gap.what}", "mismatch" if run.strict else "skipped", gap.why, "ops"
            )
        )
    return junit.render("graphcheck ops", cases)


def to_html(run: OpsRun) -> str:
    """Return the support matrix: operators and variants by providers and dtypes."""
    from graphcheck.report import html

    def column(row: OpRow) -> tuple[str, str]:
        threads = f", {row.target.threads} threads" if row.target.threads else ""
        return row.target.provider + threads, row.group.dtype

    lines: dict[tuple[str, str], dict[tuple[str, str], OpRow]] = defaultdict(dict)
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in run.rows:
        lines[row.group.name, "" if row.group.variant == model.PLAIN else row.group.variant][column(row)] = (
            row
        )
        totals[column(row)][row.standing] += 1
    return html.page(
        "ops/matrix.html.j2",
        run=run,
        lines=lines,
        totals=dict(sorted(totals.items())),
        statuses=STANDINGS,
        remarks=list(_notes(run)),
        share=share,
        tally=tally,
        details=details,
        environment=run.environment,
    )
