"""Which deviations are meant: those that `--accept` names, and known approximations under a budget."""

from __future__ import annotations

import dataclasses
import fnmatch
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause, approximations
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.search.weights import leaves_of
from graphcheck.options import Options
from graphcheck.precision import Tolerance
from graphcheck.reference import sampling
from graphcheck.reference.tape import Value
from graphcheck.results import Finding
from graphcheck.tensors.metrics import as_real

# The reasons for which a cause is `meant`.
ACCEPTED = "accepted"
APPROXIMATION = "approximation"


def pattern_names(pattern: str, module: str, op: str | None) -> bool:
    """Say whether a pattern names a module, one that holds it, or an op with or without its namespace."""
    if fnmatch.fnmatchcase(module, pattern) or fnmatch.fnmatchcase(module, f"{pattern}.*"):
        return True
    if not op:
        return False
    full_name = op.lower()
    bare_name = full_name.rpartition(".")[2].rstrip("_")
    return fnmatch.fnmatchcase(full_name, pattern.lower()) or fnmatch.fnmatchcase(bare_name, pattern.lower())


@dataclass(frozen=True)
class Acceptance:
    """What one run takes to be meant."""

    patterns: Sequence[str]  # of `--accept`
    has_budget: bool  # which then bounds what a known approximation may cost

    @classmethod
    def of(cls, options: Options, tolerance: Tolerance) -> Acceptance:
        """Return that of a run with these options."""
        has_budget = options.max_error is not None or tolerance.budget is not None
        return cls(options.accept, has_budget=has_budget)

    def covers(self, shadow: Shadow, row: Row) -> bool:
        """Say whether a faulty row is meant, so that the search need not count it."""
        if not self.patterns and not self.has_budget:
            return False
        return self._marked_alone(blame.cause_of(shadow, row)).meant is not None

    def marked(self, causes: Sequence[Cause]) -> tuple[Cause, ...]:
        """Return the causes with those that are meant marked so, and each known approximation named."""
        marked = []
        for cause in causes:
            marked += self._marked_with_twins(cause)
        return tuple(sorted(marked, key=lambda cause: cause.position))

    def _marked_with_twins(self, cause: Cause) -> list[Cause]:
        """Return a cause that may stand for many layers, split where only some of them are meant."""
        by_meaning_and_hint: dict[tuple[str | None, str | None], list[Cause]] = {}
        for occurrence in cause.occurrences:
            marked = self._marked_alone(dataclasses.replace(occurrence, twins=()))
            by_meaning_and_hint.setdefault((marked.meant, marked.finding.hint), []).append(marked)
        return [functools.reduce(Cause.with_twin, alike) for alike in by_meaning_and_hint.values()]

    def _marked_alone(self, cause: Cause) -> Cause:
        """Return the cause of one layer, marked if it is meant."""
        if cause.shadow is None or cause.row is None or cause.value is None or cause.training:
            return cause
        approximation = approximations.shown_by(cause.shadow, cause.row)
        if approximation:
            cause = blame.moved_to(cause, approximation.step).but(hint=approximation.description)

        assert cause.shadow and cause.row
        if self._names_the_culprit(cause.finding, cause.shadow, cause.row):
            return dataclasses.replace(cause, meant=ACCEPTED)
        if not approximation:
            return cause
        if self.has_budget:
            return dataclasses.replace(cause, meant=APPROXIMATION)
        advice = f"if that is meant, give --max-error a budget, or --accept {approximation.step.name}"
        return cause.but(hint=f"{approximation.description}; {advice}")

    def _names_the_culprit(self, finding: Finding, shadow: Shadow, row: Row) -> bool:
        """Say whether a pattern names the layer that is blamed, or another step of its row.

        A fused node does several modules' work. Naming one of them accepts no wrong weight of another.
        """
        if self._any_pattern_names(finding.modules[0], finding.op):
            return True
        steps = blame.busy_steps(shadow, row.value)
        unnamed_steps = [step for step in steps if not self._any_pattern_names(step.site.module, step.op)]
        if len(unnamed_steps) == len(steps):
            return False
        for step in unnamed_steps:
            if not all(_is_in_the_candidate(weight, shadow, row) for weight in leaves_of(step)):
                return False
        return True

    def _any_pattern_names(self, module: str, op: str | None) -> bool:
        return any(pattern_names(pattern, module, op) for pattern in self.patterns)


def _is_in_the_candidate(weight: Value, shadow: Shadow, row: Row) -> bool:
    """Say whether a row's nodes read a constant with just this weight's values, perhaps transposed."""
    inside, starts = shadow.catalog.span(row.partner.index)
    expected = sampling.plain(weight.data)
    for index in (*starts, *inside):
        item = shadow.catalog.items[index]
        if item.role != "constant" or math.prod(item.shape) != expected.size:
            continue
        stored = item.read()
        if _is_stored_as(expected, stored) or _is_stored_as(expected.T, stored):
            return True
    return False


def _is_stored_as(weight: np.ndarray, stored: np.ndarray) -> bool:
    """Say whether a constant holds a weight's elements in their order, rounded to the constant's type."""
    return np.array_equal(as_real(weight.astype(stored.dtype)).ravel(), as_real(stored).ravel())
