"""Ranks layers by what their own error does to an output. A large one may be washed out, a small one not."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from graphcheck.align import blame
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.check.call.examination import Examination
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value, span
from graphcheck.results import Cost
from graphcheck.tensors.metrics import difference

_TRIED = 8  # the layers that lose most by themselves; each costs a run of the model
_NAMED = 3


class CostlyRow(NamedTuple):
    row: Row
    cost: Cost


def costliest(seen: Examination, output_name: str) -> list[CostlyRow]:
    """Return the layers whose own error, added alone to a clean run, moves an output most."""
    names = [value.name for value in seen.case.tape.outputs]
    if seen.alignment is None or output_name not in names:
        return []
    position = names.index(output_name)
    output = seen.case.tape.outputs[position]
    expected = sampling.plain_array(seen.case.tape.results[position])
    shadow = seen.alignment.shadow

    steps_before, _ = span([output], ())
    before = {value for step in steps_before for value in step.outputs}
    losing = [
        row
        for row in seen.alignment.rows
        if row.value in before and row.verdict.error and not row.value.random
    ]
    losing.sort(key=lambda row: -row.verdict.error)

    costly = []
    for row in losing[:_TRIED]:
        steps = blame.likeliest_first(blame.busy_steps(shadow, row.value))
        modules = blame.modules_of(steps)[: blame.MOST_MODULES]
        effect = _effect(shadow, row.value, output, expected)
        costly.append(
            CostlyRow(row, Cost(modules, blame.nodes_of(shadow, row.partner), row.verdict.error, effect))
        )
    costly.sort(key=lambda layer: -layer.cost.effect)
    return costly[:_NAMED]


def _effect(shadow: Shadow, value: Value, output: Value, expected: np.ndarray) -> float:
    """Return the relative error of an output, if only the layer that makes `value` erred."""
    assert value.step
    from_their_operands = Replay(shadow.given).compute(value.step)[value.step.outputs.index(value)]
    theirs = shadow.given[value]()
    replay = Replay()
    clean = replay.get(value)
    is_additive = value.dtype.is_floating_point and from_their_operands is not None and clean is not None
    if is_additive and from_their_operands.shape == theirs.shape == clean.shape:
        own_error = (theirs - from_their_operands).where(theirs != from_their_operands, 0)
        theirs = clean + own_error

    replay.held[value] = theirs
    moved = replay.get(output)
    if moved is None or sampling.plain(moved).shape != expected.shape:
        return math.inf
    found = difference(expected, sampling.plain(moved), masks=True)
    return math.inf if found.nonfinite else found.l2
