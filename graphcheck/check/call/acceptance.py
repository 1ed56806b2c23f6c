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
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.align.search.weights import leaves_of
from graphcheck.options import Options
from graphcheck.precision import Tolerance
from graphcheck.reference import sampling
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import as_real

ACCEPTED, APPROXIMATION = "accepted", "approximation"


def names(pattern: str, module: str, op: str | None) -> bool:
    """Say whether a pattern names a module, one that holds it, or an op with or without its namespace."""
    if fnmatch.fnmatchcase(module, pattern) or fnmatch.fnmatchcase(module, f"{pattern}.*"):
        return True
    spellings = (op.lower(), op.lower().rpartition(".")[2].rstrip("_")) if op else ()
    return any(fnmatch.fnmatchcase(spelling, pattern.lower()) for spelling in spellings)


@dataclass(frozen=True)
class Acceptance:
    """What one run takes to be meant."""

    patterns: Sequence[str]
    has_budget: bool

    @classmethod
    def of(cls, options: Options, tolerance: Tolerance) -> Acceptance:
        return cls(options.accept, options.max_error is not None or tolerance.budget is not None)

    def covers(self, shadow: Shadow, row: Row) -> bool:
        """Say whether a faulty row is meant, so that the search need not count it."""
        if not (self.patterns or self.has_budget):
            return False
        return self._marked_one(blame.cause_of(shadow, row)).meant is not None

    def marked(self, causes: Sequence[Cause]) -> tuple[Cause, ...]:
        """Return the causes with those that are meant marked so, and each known approximation named.

        One cause may stand for the same fault in many layers. It is split where only some of them are meant.
        """
        marked = []
        for cause in causes:
            groups: dict[tuple[str | None, str | None], list[Cause]] = {}
            for place in (cause, *cause.twins):
                each = self._marked_one(dataclasses.replace(place, twins=()))
                groups.setdefault((each.meant, each.finding.hint), []).append(each)
            marked += [functools.reduce(Cause.with_twin, group) for group in groups.values()]
        return tuple(sorted(marked, key=lambda cause: cause.position))

    def _marked_one(self, cause: Cause) -> Cause:
        if cause.shadow is None or cause.row is None or cause.value is None or cause.training:
            return cause
        if known := approximations.shown_by(cause.shadow, cause.row):
            cause = blame.moved_to(cause, known.step).but(hint=known.description)
        if self._names_the_culprit(cause):
            return dataclasses.replace(cause, meant=ACCEPTED)
        if known and self.has_budget:
            return dataclasses.replace(cause, meant=APPROXIMATION)
        if known:
            return cause.but(
                workaround=f"if it is meant, give --max-error a budget, or --accept {known.step.name}"
            )
        return cause

    def _names_the_culprit(self, cause: Cause) -> bool:
        """A fused node does several modules' work. Naming one of them accepts no wrong weight of another."""
        assert cause.shadow and cause.row
        finding = cause.finding
        if any(names(pattern, finding.modules[0], finding.op) for pattern in self.patterns):
            return True
        steps = blame.busy_steps(cause.shadow, cause.row.value)
        others = [s for s in steps if not any(names(each, s.site.module, s.op) for each in self.patterns)]
        if len(others) == len(steps):
            return False
        weights = [leaf for step in others for leaf in leaves_of(step)]
        return all(_is_in_the_graph(weight, cause.shadow, cause.row) for weight in weights)


def _is_in_the_graph(weight: Value, shadow: Shadow, row: Row) -> bool:
    """Say whether a row's nodes read a constant with just this weight's values, perhaps transposed."""
    inside, starts = shadow.catalog.span(row.partner.index)
    ours = sampling.plain(weight.data)
    for index in (*starts, *inside):
        item = shadow.catalog.items[index]
        if item.role != "constant" or math.prod(item.shape) != ours.size:
            continue
        theirs = item.read()
        for arranged in (ours, ours.T):
            if np.array_equal(as_real(arranged.astype(theirs.dtype)).ravel(), as_real(theirs).ravel()):
                return True
    return False
