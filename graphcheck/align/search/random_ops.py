"""Two generators never draw the same numbers, so a random result is judged by its distribution."""

from __future__ import annotations

import dataclasses
import math
import re

import numpy as np

from graphcheck.align.match.catalog import Catalog, Partner
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.shadow import NEXT_NODES, Row, Shadow
from graphcheck.precision import FP32
from graphcheck.reference.tape import Value
from graphcheck.tensors import distributions
from graphcheck.tensors.metrics import as_real
from graphcheck.tensors.trace import Op

FALSE_ALARM_RATE = 1e-8  # for each random result


def sources(catalog: Catalog) -> list[int]:
    """Return the unclaimed random tensors, each followed by the first few that are computed from it."""
    drawn = [i for i, item in enumerate(catalog.items) if Op.DRAWS in item.kind and not catalog.claimed(i)]
    return [
        index for first in drawn[:NEXT_NODES] for index in (first, *catalog.frontier([first])[:NEXT_NODES])
    ]


def same_draw(shadow: Shadow, value: Value) -> Partner | None:
    """Return the candidate's one draw of the kind and shape of a standard normal or uniform one.

    That needs no later layer to bear it out. A wrong scale right after it would else be taken for part of
    the draw, and a few elements' distribution does not show a scale.
    """
    kind = _standard_kind(value.step.name) if value.step and value.step.draws else None
    catalog = shadow.catalog
    alike = [
        index
        for index, item in enumerate(catalog.items)
        if Op.DRAWS in item.kind and item.shape == value.shape and not catalog.claimed(index)
        if _standard_kind(item.op.lower()) == kind
    ]
    return Partner(alike[0], value.shape) if kind and len(alike) == 1 else None


def _standard_kind(op: str) -> str | None:
    if re.fullmatch(r"(randn|randomnormal)(_?like)?", op):
        return "normal"
    return "uniform" if re.fullmatch(r"(rand|randomuniform)(_?like)?", op) else None


def judged(shadow: Shadow, row: Row, expected: np.ndarray) -> Row:
    """Judge a row by the two-sample Kolmogorov-Smirnov statistic, which is its error."""
    catalog = shadow.catalog
    if catalog.has_graph and not any(Op.DRAWS in kind for kind in catalog.kinds(row.partner.index)):
        return dataclasses.replace(row, verdict=Judgement(1.0, 0.0, False), kind="distribution")
    left, right = (as_real(x) for x in (expected, catalog.read(row.partner)))
    if not left.size or not right.size:
        return row
    gap = distributions.gap(left, right, FP32.gate, FP32.epsilon)
    if np.isfinite(left).all() and not np.isfinite(right).all():
        gap = math.inf
    draws = min(step.outputs[0].size for step in shadow.span(row.value) if step.draws)
    limit = distributions.gap_limit(min(draws, left.size), FALSE_ALARM_RATE)
    passed = gap <= limit
    verdict = Judgement(gap, limit, passed, "random" if passed else None)
    return dataclasses.replace(row, verdict=verdict, kind="distribution")
