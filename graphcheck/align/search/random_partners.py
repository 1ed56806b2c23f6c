"""Finds the partner of a random result in the candidate's trace.

Two generators never draw the same numbers, so values cannot find it. It is looked for at the candidate's own
random nodes, and `tensors.distributions` says whether the two could be draws of one distribution.
"""

from __future__ import annotations

import dataclasses
import re

import numpy as np

from graphcheck.align.match.catalog import NEXT_NODES, Catalog
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.precision import FP32
from graphcheck.reference.tape import Value
from graphcheck.tensors import distributions
from graphcheck.tensors.metrics import as_real
from graphcheck.tensors.trace import Op

# How torch and ONNX spell the ops that draw from a standard distribution, in lower case.
_STANDARD_DRAWS = {
    "normal": re.compile(r"(randn|randomnormal)(_?like)?"),
    "uniform": re.compile(r"(rand|randomuniform)(_?like)?"),
}


def sources(catalog: Catalog) -> list[int]:
    """Return the unclaimed random tensors, each followed by the first few that are computed from it."""
    indices = []
    for draw in _unclaimed_draws(catalog)[:NEXT_NODES]:
        indices.append(draw)
        indices += catalog.frontier([draw])[:NEXT_NODES]
    return indices


def same_draw(shadow: Shadow, value: Value) -> Partner | None:
    """Return the partner of a standard normal or uniform draw, if the candidate has just one like it.

    That needs no later layer to bear it out. A wrong scale right after it would else be taken for part of
    the draw, and a few elements' distribution does not show a scale.
    """
    if not value.step or not value.step.draws:
        return None
    distribution = _standard_distribution(value.step.name)
    if distribution is None:
        return None
    alike = []
    for index in _unclaimed_draws(shadow.catalog):
        item = shadow.catalog.items[index]
        if item.shape == value.shape and _standard_distribution(item.op.lower()) == distribution:
            alike.append(index)
    return Partner(alike[0], value.shape) if len(alike) == 1 else None


def judged(shadow: Shadow, row: Row, expected: np.ndarray) -> Row:
    """Return a row judged by its distribution. Its error is the two-sample Kolmogorov-Smirnov statistic."""
    if _is_known_not_random(shadow.catalog, row.partner):
        verdict = Judgement(error=1.0, limit=0.0, passed=False)
        return dataclasses.replace(row, verdict=verdict, kind="distribution")
    expected = as_real(expected)
    actual = as_real(shadow.catalog.read(row.partner))
    if not expected.size or not actual.size:
        return row
    smallest_draw = min(step.outputs[0].size for step in shadow.span(row.value) if step.draws)
    test = distributions.gap_test(
        expected,
        actual,
        draws=min(smallest_draw, expected.size),
        rate=distributions.LAYER_FALSE_ALARM_RATE,
        rtol=FP32.gate,
        atol=FP32.epsilon,
    )
    verdict = Judgement(test.gap, test.limit, test.passed, excuse="random" if test.passed else None)
    return dataclasses.replace(row, verdict=verdict, kind="distribution")


def _unclaimed_draws(catalog: Catalog) -> list[int]:
    """Return the results of the candidate's random nodes that are nobody's partner yet."""
    draws = [index for index, item in enumerate(catalog.items) if Op.DRAWS in item.kind]
    return [index for index in draws if not catalog.claimed(index)]


def _standard_distribution(op: str) -> str | None:
    """Return "normal" or "uniform" for an op that draws from that standard distribution, or else None."""
    for distribution, spelling in _STANDARD_DRAWS.items():
        if spelling.fullmatch(op):
            return distribution
    return None


def _is_known_not_random(catalog: Catalog, partner: Partner) -> bool:
    """Say whether the graph shows that none of the nodes that made a partner draws."""
    return catalog.has_graph and not any(Op.DRAWS in kind for kind in catalog.kinds(partner.index))
