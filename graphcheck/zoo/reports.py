"""A zoo run for people and for CI: terminal, JUnit, Markdown, and an HTML index with a page for each job."""

from __future__ import annotations

import collections
import dataclasses
import re
import urllib.parse
from pathlib import Path
from typing import Any

from graphcheck import files
from graphcheck.errors import InputError
from graphcheck.report import junit
from graphcheck.report.console import printable
from graphcheck.report.destinations import index_and_pages
from graphcheck.report.markdown import literal
from graphcheck.results import Comparison
from graphcheck.verdict import Evidence, State, verdict
from graphcheck.zoo.changes import ZooRow
from graphcheck.zoo.main_error import main_error
from graphcheck.zoo.plan import Key

FORMAT = 1

_JOB_PAGE = re.compile(r".*-[0-9a-f]{8}\.html")  # as `Key.file_name` ends

_COLOURS = {
    "pass": "green",
    "mismatch": "red",
    "error": "yellow",
    "fixed": "green",
    "regressed": "red",
    "missing": "red",
}


@dataclasses.dataclass(frozen=True)
class ZooRun:
    """The rows of one run."""

    name: str
    rows: list[ZooRow]
    has_baseline: bool = False
    updated: str | None = None  # the baseline that was written
    notices: list[str] = dataclasses.field(default_factory=list)

    @property
    def verdict(self) -> str:
        # A shard may be empty, and is then asked nothing.
        return verdict([Evidence(tuple(map(self._state, self.rows)) or (State.WAIVED,))])

    def _state(self, row: ZooRow) -> State:
        if self.updated or not row.failed:
            return State.MATCHED if row.verdict == "pass" else State.WAIVED
        # Against a baseline, a job that no longer runs is a regression like any other.
        return State.WRONG if self.has_baseline or row.verdict == "mismatch" else State.UNPROVED

    @property
    def by_urgency(self) -> list[ZooRow]:
        return sorted(self.rows, key=lambda row: (not row.failed, not row.explanation()))

    @property
    def headline(self) -> str:
        verdicts = collections.Counter(row.verdict for row in self.rows if row.change != "missing")
        changes = collections.Counter(
            row.change for row in self.rows if row.change != "same" and self.has_baseline
        )
        caveats = {
            "regressed only by checks that are new in 0.2.0": sum(bool(row.new_checks) for row in self.rows),
            "waived": sum(bool(row.waiver) for row in self.rows),
            "with gaps": sum(bool(row.summary["gaps"]) for row in self.rows),
        }
        counts = [
            ", ".join(f"{n} {word}" for word, n in part.items() if n) for part in (verdicts, changes, caveats)
        ]
        judged = "NO REGRESSION" if self.verdict == "pass" else "REGRESSION"
        word = (
            f"UPDATED {self.updated}"
            if self.updated
            else judged
            if self.has_baseline
            else self.verdict.upper()
        )
        return f"{word}: {'; '.join(filter(None, counts)) or 'no job in this shard'}"

    def to_dict(self) -> dict[str, Any]:
        models = [row.to_dict() for row in self.rows]
        return {"format": FORMAT, "verdict": self.verdict, "models": models, "notices": self.notices}


def show(run: ZooRun, console: Any) -> None:
    """Print a line for each job, with what fails the run last, beside the verdict."""
    from rich.text import Text

    width = min(max((len(str(row.key)) for row in run.rows), default=0), 48)
    for row in sorted(run.rows, key=lambda row: (row.failed, bool(row.explanation()))):
        line = Text(f"{printable(str(row.key)):{width}}  ")
        for word in (row.verdict, row.change) if run.has_baseline else (row.verdict,):
            line.append(f"{word:10}", _COLOURS.get(word, ""))
        line.append(row.coverage, "dim")
        console.print(line, soft_wrap=True)
        for text in row.explanation():
            console.print("    " + printable(text, lines=True).replace("\n", "\n    "), soft_wrap=True)
    for notice in run.notices:
        console.print(f"note: {printable(notice)}", soft_wrap=True)
    console.print(
        f"\n{printable(run.headline)}",
        style="bold green" if run.verdict == "pass" else "bold red",
        soft_wrap=True,
    )


def junit_text(run: ZooRun) -> str:
    """A case fails if it fails the run; an accepted failure is skipped."""
    cases = []
    for row in run.rows:
        failure = "error" if row.verdict == "error" else "mismatch"
        status = failure if row.failed and not run.updated else "pass" if row.verdict == "pass" else "known"
        cases.append(
            junit.JunitCase(
                str(row.key), status, "\n".join(row.explanation()), seconds=row.summary.get("seconds", 0)
            )
        )
    return junit.render(f"graphcheck zoo {run.name}", cases)


def markdown_text(run: ZooRun) -> str:
    """Return a summary for a pull request: what needs a look comes first, and the rest is folded."""

    def table(rows: list[ZooRow]) -> list[str]:
        cells = (
            (
                literal(str(r.key)),
                r.verdict,
                r.change if run.has_baseline else "",
                "<br>".join(map(literal, r.explanation())) or r.coverage,
            )
            for r in rows
        )
        return [
            "| model | verdict | change | details |",
            "| --- | --- | --- | --- |",
            *(f"| {' | '.join(c)} |" for c in cells),
            "",
        ]

    notable = [row for row in run.by_urgency if row.explanation()]
    quiet = [row for row in run.rows if not row.explanation()]
    lines = [
        f"<!-- {files.MARK} -->",
        f"## graphcheck zoo: {literal(run.name)}",
        "",
        f"**{literal(run.headline)}**",
        "",
    ]
    lines += table(notable) if notable else []
    lines += (
        [f"<details><summary>{len(quiet)} passed</summary>", "", *table(quiet), "</details>", ""]
        if quiet
        else []
    )
    return "\n".join(lines + [f"{literal(notice)}\n" for notice in run.notices])


def standing(run: ZooRun, row: ZooRow) -> tuple[str, str]:
    """Say what a job's result means for the run, in a word and in a sentence."""
    if row.failed and run.updated:
        return "accepted", f"This run wrote the result into {run.updated}, so later runs accept it."
    if row.failed and row.new_checks:
        return "regressed", "Only checks that the baseline's graphcheck lacked cause this. It fails the run."
    if row.failed and row.change == "regressed":
        alone = "By itself it still passes, but it" if row.verdict == "pass" else "It"
        return "regressed", f"{alone} is worse than in the baseline, which fails the run."
    if row.failed:
        return row.verdict, "This job fails the run."
    if row.verdict != "pass":
        return "waived", "This failure is accepted, and does not fail the run."
    if row.change == "fixed":
        return "fixed", "It is better than in the baseline."
    return "pass", "It is no worse than in the baseline." if row.change == "same" else "This job passes."


class Pages:
    """The index, and a folder of pages beside it."""

    def __init__(self, path: str) -> None:
        self.index, self._folder = index_and_pages(path)
        self._links: dict[Key, str] = {}

    def add(self, key: Key, page: str) -> None:
        files.write_atomically(self._page(key), page)
        self._links[key] = urllib.parse.quote(f"{self._folder.name}/{self._page(key).name}")

    def _page(self, key: Key) -> Path:
        return self._folder / f"{key.file_name}.html"

    def write_index(self, run: ZooRun) -> None:
        """Tell each page how the run judged its job, remove those of other runs, and write the index."""
        from graphcheck.report import html

        back = urllib.parse.quote(f"../{self.index.name}")
        for row in run.rows:
            if row.key in self._links:
                page = self._page(row.key).read_text(encoding="utf-8")
            elif row.verdict == "error" and row.change != "missing":  # it died before it could draw one
                page = html.render(Comparison("error", model=str(row.key), error=row.summary["error"]))
            else:
                continue
            word, sentence = standing(run, row)
            banner = {"run": run, "row": row, "word": word, "sentence": sentence, "back": back}
            self.add(row.key, html.framed(page, f"{word}: {row.key}", "zoo/banner.html.j2", **banner))
        self._remove_others()
        environment = {name: v for row in run.rows for name, v in row.summary["environment"].items()}
        page = html.page(
            "zoo/index.html.j2", run=run, links=self._links, environment=environment, main_error=main_error
        )
        files.write_atomically(self.index, page)

    def _remove_others(self) -> None:
        current = {self._page(key) for key in self._links}
        for page in set(self._folder.glob("*.html")) - current:
            if _JOB_PAGE.fullmatch(page.name) and page.is_file() and files.has_mark(page):
                try:
                    page.unlink()
                except OSError as error:
                    raise InputError(f"Cannot remove {page}: {error.strerror}.", "remove it.") from error
