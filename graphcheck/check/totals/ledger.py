"""What is kept of the calls that keep no tape: enough for the verdict, and a report of bounded size."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable

from graphcheck.results import Gap, Output
from graphcheck.verdict import Evidence, State

# A row takes about 300 bytes of JSON, so the report stays well under a megabyte.
_MOST_PASSING_ROWS = 500
_MOST_FAILING_ROWS = 200
_MOST_GAPS = 200
_MOST_NOTICES = 4  # of calls, which tend to repeat each other


def badness(output: Output) -> float:
    """Return how much of its limit an output uses."""
    if output.limit is None or not output.error:
        return 0.0
    return output.error / output.limit if output.limit else math.inf


class Ledger:
    """Past a bound, one row stands for all further ones of its output, and gaps are only counted."""

    def __init__(self) -> None:
        self._states: set[State] = set()
        self._passing: list[Output] = []
        self._failing: list[Output] = []
        self._worst_unlisted: dict[tuple[str, bool], Output] = {}  # by name, and by whether they passed
        self._gaps: dict[Gap, None] = {}
        self._unlisted_gaps = 0
        self.notices: list[str] = []

    def add(self, outputs: Iterable[Output], states: Iterable[State], notices: Iterable[str] = ()) -> None:
        """Enter one call."""
        self._states.update(states)
        self.notices = [*self.notices, *notices][:_MOST_NOTICES]
        for output in outputs:
            if output.passed and len(self._passing) < _MOST_PASSING_ROWS:
                self._passing.append(output)
            elif not output.passed and len(self._failing) < _MOST_FAILING_ROWS:
                self._failing.append(output)
            else:
                self._count(output)

    def _count(self, output: Output) -> None:
        key = output.name, output.passed
        known = self._worst_unlisted.get(key)
        if known:
            output = dataclasses.replace(max(known, output, key=badness), count=known.count + 1)
        self._worst_unlisted[key] = output

    def lack(self, *gaps: Gap) -> None:
        """Enter what was not checked."""
        for gap in gaps:
            if gap in self._gaps or len(self._gaps) < _MOST_GAPS:
                self._gaps[gap] = None
            else:
                self._unlisted_gaps += 1

    def withdraw(self, output: Output) -> None:
        """Take out the row of an output whose call has since been examined, and now has a row of its own."""
        for rows in (self._passing, self._failing):
            for index, row in enumerate(rows):
                if (row.sample, row.name) == (output.sample, output.name):
                    del rows[index]
                    return
        key = output.name, output.passed
        counted = self._worst_unlisted.get(key)
        if counted and counted.count > 1:
            self._worst_unlisted[key] = dataclasses.replace(counted, count=counted.count - 1)
        elif counted:
            del self._worst_unlisted[key]

    def revise(self, change: Callable[[Output], Output]) -> None:
        """Replace each row by what `change` makes of it."""
        self._passing = [change(row) for row in self._passing]
        self._failing = [change(row) for row in self._failing]
        self._worst_unlisted = {key: change(row) for key, row in self._worst_unlisted.items()}

    def outputs(self) -> list[Output]:
        """Return the rows."""
        return [*self._passing, *self._failing, *self._worst_unlisted.values()]

    @property
    def evidence(self) -> list[Evidence]:
        """The states and gaps of all its calls, as one piece of evidence; none if it is empty."""
        gaps = list(self._gaps)
        if self._unlisted_gaps:
            gaps.append(Gap(f"{self._unlisted_gaps} more", "they are too many to list"))
        if not self._states and not gaps:
            return []
        # A call that could not be checked is a gap, and does not undo what the others proved.
        return [Evidence(tuple(self._states or [State.WAIVED]), (), tuple(gaps))]
