"""Ranks layers by what their own error does to an output. A large one may be washed out, a small one not."""

from __future__ import annotations

import math

import numpy as np

from graphcheck.align import blame
from graphcheck.align.alignment import Alignment
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value, span
from graphcheck.results import Cost
from graphcheck.tensors.metrics import difference

_TRIED = 8  # the layers that lose most by themselves; each costs a run of the model
_NAMED = 3


def costliest(alignment: Alignment, position: int, expected: np.ndarray) -> list[tuple[Row, Cost]]:
    """Add each layer's own error alone to a clean run, and see how far the output at `position` moves."""
    shadow = alignment.shadow
    output = shadow.tape.outputs[position]
    before = {value for step in span([output], ())[0] for value in step.outputs}
    rows = [
        row for row in alignment.rows if row.value in before and row.verdict.error and not row.value.random
    ]
    rows = sorted(rows, key=lambda row: -row.verdict.error)[:_TRIED]
    costs = []
    for row in rows:
        steps = blame.likeliest_first(blame.busy_steps(shadow, row.value))
        modules = blame.modules_of(steps)[: blame.MOST_MODULES]
        effect = _effect(shadow, row.value, output, expected)
        costs.append((row, Cost(modules, blame.nodes_of(shadow, row.partner), row.verdict.error, effect)))
    return sorted(costs, key=lambda entry: -entry[1].effect)[:_NAMED]


def _effect(shadow: Shadow, value: Value, output: Value, expected: np.ndarray) -> float:
    assert value.step
    own = Replay(shadow.given).compute(value.step)[value.step.outputs.index(value)]
    theirs = shadow.given[value]()
    replay = Replay()
    clean = replay.get(value)
    additive = value.dtype.is_floating_point and own is not None and clean is not None
    if additive and own.shape == theirs.shape == clean.shape:
        theirs = clean + (theirs - own).where(theirs != own, 0)
    replay.held[value] = theirs
    moved = replay.get(output)
    if moved is None or (array := sampling.plain(moved)).shape != expected.shape:
        return math.inf
    found = difference(expected, array, masks=True)
    return math.inf if found.nonfinite else found.l2
