"""Two generators never draw the same numbers, so a random result is judged by its distribution."""

from __future__ import annotations

import dataclasses
import math
import re

import numpy as np

from graphcheck.align.candidates import Candidates
from graphcheck.align.limits import Verdict
from graphcheck.align.shadow import Row, Shadow
from graphcheck.align.tape import span
from graphcheck.tensors.metrics import as_real

RANDOM_OP = re.compile(r"^(Random|Bernoulli|Multinomial|Dropout)")
FALSE_ALARM_RATE = 1e-8  # for each random result
_NEXT_NODES = 8


def sources(candidates: Candidates) -> list[int]:
    """Return the unclaimed random tensors, each followed by the first few that are computed from it."""
    drawn = [
        i for i, item in enumerate(candidates.items) if RANDOM_OP.match(item.op) and not candidates.claimed(i)
    ]
    return [
        index
        for first in drawn[:_NEXT_NODES]
        for index in (first, *candidates.frontier([first])[:_NEXT_NODES])
    ]


def judged(shadow: Shadow, row: Row, expected: np.ndarray) -> Row:
    """Judge a row by the two-sample Kolmogorov-Smirnov statistic, which is its error."""
    candidates = shadow.candidates
    inside = candidates.span(row.partner.index)[0]
    opaque = {"If", "Loop", "Scan"} & {candidates.items[i].op for i in inside}
    if (
        candidates.has_graph
        and not opaque
        and not any(RANDOM_OP.match(candidates.items[i].op) for i in inside)
    ):
        return dataclasses.replace(row, verdict=Verdict(1.0, 0.0, False), kind="distribution")
    left, right = (np.sort(as_real(x), axis=None) for x in (expected, candidates.read(row.partner)))
    if not left.size or not right.size:
        return row
    # Values that many elements share may differ in their last digits, and would count as a jump.
    grid = np.concatenate([left, right])[:: max(1, left.size // 4096)]
    slack = 1e-3 * np.abs(grid) + 1e-6
    gap = max(
        float(
            (
                np.searchsorted(a, grid, "right") / a.size
                - np.searchsorted(b, grid + slack, "right") / b.size
            ).max()
        )
        for a, b in ((left, right), (right, left))
    )
    draws = min(step.outputs[0].size for step in span([row.value], shadow.given)[0] if step.draws)
    limit = math.sqrt(-math.log(FALSE_ALARM_RATE / 2) / max(min(draws, left.size), 1))
    passed = gap <= limit
    verdict = Verdict(max(gap, 0.0), limit, passed, "random" if passed else None)
    return dataclasses.replace(row, verdict=verdict, kind="distribution")
