"""Adopts a pair on trial, and sees whether the layers after it bear it out."""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.precision import FP32
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value, span

# A right pair is borne out within one block of a network, which holds fewer steps and products than these.
MOST_STEPS, MOST_PRODUCTS = 64, 4
_MUCH_BETTER = 3  # noise alone does not shrink an error by so much
_ROUNDING = kinds.ELEMENTWISE_EPSILONS * FP32.epsilon  # below it, an error may vanish by chance
_FEWEST_EXACT = 8  # a smaller mask agrees with another by chance once in a few hundred


@dataclass
class TrialResult:
    """What a trial showed."""

    agreed_after: int | None = None  # steps until a later value agreed anew
    broke: bool = False  # a row that agreed no longer does
    steps: int = 0  # its cost


def attempt(shadow: Shadow, row: Row, unsettled: bool) -> TrialResult:
    """Run on from a row. Unless its value is `unsettled`, every agreeing row that reads it is checked too."""
    shadow.adopt(row)
    try:
        return _run_on(shadow, row, unsettled)
    finally:
        shadow.drop(row)


def agreeing_after(shadow: Shadow, row: Row, stall: int) -> int:
    """Count the results that find a partner once a row is adopted, up to a `stall` of so many that do not."""
    before = set(shadow.rows)
    shadow.adopt(row)
    any(missed > stall for _, missed in shadow.sweep(shadow.steps.index(row.value.step)))  # type: ignore[arg-type]
    fresh = [shadow.rows[value] for value in shadow.rows.keys() - before]
    for each in fresh:
        shadow.drop(each)
    return len(fresh)


def _run_on(shadow: Shadow, row: Row, unsettled: bool) -> TrialResult:
    replay, outcome, taken = Replay(shadow.given), TrialResult(), 0
    depth, seen = {row.value: 0}, set(row.value.users)
    heap = [(step.index, step) for step in row.value.users]
    deepest = MOST_PRODUCTS if shadow.catalog.has_graph else MOST_STEPS
    while heap and taken < MOST_STEPS:
        _, step = heapq.heappop(heap)
        products = max(depth.get(value, 0) for value in step.inputs) + kinds.count_products([step])
        if products > deepest or not any(value in shadow.live for value in step.outputs):
            continue
        missing = [value for value in step.inputs if value not in replay.known]
        detour = span(missing, replay.known)[0]
        if kinds.count_products(detour) > deepest + 2:  # a far reader, as of a skip connection
            continue
        taken += not (step.moves or step.inner)
        outcome.steps += 1 + len(detour)
        replay.held.update(zip(missing, replay.get_all(missing), strict=True))
        for value, tensor in zip(step.outputs, replay.compute(step), strict=True):
            if value in shadow.rows:
                change = _change(shadow, shadow.rows[value], tensor)
                if change < 0:
                    return TrialResult(None, True, outcome.steps)
                agrees = change > 0
            elif tensor is not None and value in shadow.live:
                agrees = _agrees_anew(shadow, value, tensor, row)
                if agrees and unsettled:
                    return TrialResult(taken, False, outcome.steps)
                replay.held[value], depth[value] = tensor, products
                for user in set(value.users) - seen:
                    seen.add(user)
                    heapq.heappush(heap, (user.index, user))
            else:
                continue
            if agrees and outcome.agreed_after is None:
                outcome.agreed_after = taken
    return outcome


def _change(shadow: Shadow, row: Row, tensor: Any) -> int:
    """Say whether an agreeing row is now broken (-1), much better (1), or as it was."""
    if not row.verdict.passed or row.verdict.excuse:
        return 0
    if tensor is None or (array := sampling.plain(tensor)).shape != row.partner.shape:
        return -1
    error = shadow.judge(row.value, array, row.partner).error
    if error > max(row.verdict.limit, row.verdict.error):
        return -1
    return int(row.verdict.error > _ROUNDING and error < row.verdict.error / _MUCH_BETTER)


def _agrees_anew(shadow: Shadow, value: Value, tensor: Any, cause: Row) -> bool:
    if value in shadow.outputs:
        return shadow.find(value, tensor) is not None
    found = shadow.find(value, tensor) if shadow.seeks_partner(value) else None
    if (
        found is None
        or shadow.catalog.claimed(found.partner.index)
        or found.partner.index < cause.partner.index
    ):
        return False
    # A small mask, or a tensor of zeros or of NaN, agrees with too much to prove anything.
    array = sampling.plain(tensor)
    with np.errstate(invalid="ignore"):
        if np.isnan(array).all():
            return False
        varied = bool((array != array.flat[0]).any())
    return (
        varied and array.size >= _FEWEST_EXACT if array.dtype.kind in "biu" else varied or bool(array.flat[0])
    )
