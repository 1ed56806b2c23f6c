"""What is kept of the samples that keep no tape: enough for the verdict, and a report of bounded size."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable

from graphcheck.results import Gap, Output
from graphcheck.verdict import Evidence, State

# A row takes about 300 bytes of JSON, so the report stays well under a megabyte.
_MOST_ROWS = {True: 500, False: 200}  # of outputs that passed, and that did not
_MOST_GAPS = 200
_MOST_NOTICES = 4  # of samples, which tend to repeat each other


def badness(output: Output) -> float:
    """How much of its limit an output uses."""
    if output.limit is None:
        return 0.0
    return output.error / output.limit if output.limit else math.inf if output.error else 0.0


class Ledger:
    """Past a bound, one row stands for all others of its output, and gaps are only counted."""

    def __init__(self) -> None:
        self._states: set[State] = set()
        self._rows: dict[bool, list[Output]] = {True: [], False: []}
        self._others: dict[tuple[str, bool], Output] = {}
        self._gaps: dict[Gap, None] = {}
        self._unlisted = 0
        self.notices: list[str] = []

    def add(self, outputs: Iterable[Output], states: Iterable[State], notices: Iterable[str] = ()) -> None:
        self._states.update(states)
        self.notices = [*self.notices, *notices][:_MOST_NOTICES]
        for output in outputs:
            if len(self._rows[output.passed]) < _MOST_ROWS[output.passed]:
                self._rows[output.passed].append(output)
            elif (other := self._others.setdefault((output.name, output.passed), output)) is not output:
                worse = max(other, output, key=badness)
                self._others[output.name, output.passed] = dataclasses.replace(worse, count=other.count + 1)

    def lack(self, *gaps: Gap) -> None:
        for gap in gaps:
            if gap in self._gaps or len(self._gaps) < _MOST_GAPS:
                self._gaps[gap] = None
            else:
                self._unlisted += 1

    def outputs(self, examined: Collection[Output]) -> list[Output]:
        """Return the rows, less those that the later examinations of their samples have."""
        again = {(output.sample, output.name): output for output in examined}
        listed = [*self._rows[True], *self._rows[False]]
        rows = [row for row in listed if not again.pop((row.sample, row.name), None)]
        for row in self._others.values():
            moved = sum((output.name, output.passed) == (row.name, row.passed) for output in again.values())
            rows += [dataclasses.replace(row, count=row.count - moved)] * (row.count > moved)
        return rows

    @property
    def evidence(self) -> list[Evidence]:
        gaps = [
            *self._gaps,
            *[Gap(f"{self._unlisted} more", "they are too many to list")] * bool(self._unlisted),
        ]
        # A sample that could not be checked is a gap, and does not undo what the others proved.
        return (
            [Evidence(tuple(self._states or [State.WAIVED]), (), tuple(gaps))] if self._states or gaps else []
        )
