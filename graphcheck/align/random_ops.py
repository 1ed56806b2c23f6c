"""Two generators never draw the same numbers, so a random result is judged by its distribution."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from graphcheck.align.catalog import Catalog
from graphcheck.align.limits import Verdict
from graphcheck.align.shadow import NEXT_NODES, Row, Shadow
from graphcheck.precision import FP32
from graphcheck.tensors.metrics import as_real
from graphcheck.tensors.trace import Op

FALSE_ALARM_RATE = 1e-8  # for each random result
_GRID_POINTS = 4096  # the statistic is taken at so many, which misses it by far less than its limit


def sources(catalog: Catalog) -> list[int]:
    """Return the unclaimed random tensors, each followed by the first few that are computed from it."""
    drawn = [i for i, item in enumerate(catalog.items) if Op.DRAWS in item.kind and not catalog.claimed(i)]
    return [
        index for first in drawn[:NEXT_NODES] for index in (first, *catalog.frontier([first])[:NEXT_NODES])
    ]


def judged(shadow: Shadow, row: Row, expected: np.ndarray) -> Row:
    """Judge a row by the two-sample Kolmogorov-Smirnov statistic, which is its error."""
    catalog = shadow.catalog
    if catalog.has_graph and not any(Op.DRAWS in kind for kind in catalog.kinds(row.partner.index)):
        return dataclasses.replace(row, verdict=Verdict(1.0, 0.0, False), kind="distribution")
    left, right = (np.sort(as_real(x), axis=None) for x in (expected, catalog.read(row.partner)))
    if not left.size or not right.size:
        return row
    # Values that many elements share may differ in their last digits, and would count as a jump.
    grid = np.concatenate([left, right])[:: max(1, left.size // _GRID_POINTS)]
    later = grid + FP32.gate * np.abs(grid) + FP32.epsilon
    below = [[np.searchsorted(x, at, "right") / x.size for at in (grid, later)] for x in (left, right)]
    gap = float(max((below[0][0] - below[1][1]).max(), (below[1][0] - below[0][1]).max()))
    if np.isfinite(left).all() and not np.isfinite(right).all():
        gap = math.inf
    draws = min(step.outputs[0].size for step in shadow.span(row.value) if step.draws)
    limit = math.sqrt(-math.log(FALSE_ALARM_RATE / 2) / max(min(draws, left.size), 1))
    passed = gap <= limit
    verdict = Verdict(max(gap, 0.0), limit, passed, "random" if passed else None)
    return dataclasses.replace(row, verdict=verdict, kind="distribution")
