"""Measures what each rounding does to the outputs, and ranks the upgrades that would take that away.

A weight's own error is no guide: a norm may undo it, or a softmax magnify it. So roundings are switched on in
the twin, and the outputs are measured. Neighbours of one shape play the same role in their layers, and are
measured together. Only a group that matters is then measured one by one.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphcheck.repair.lowering.calls import JudgedOutput, Play, relative_error
from graphcheck.repair.lowering.in_place.grids import FLOAT, Form
from graphcheck.repair.lowering.in_place.matrices import Matrix
from graphcheck.repair.lowering.in_place.twin import ErrorSource, Twin
from graphcheck.repair.lowering.switches import RUINED

_GROUP_SIZE = 4
_MATERIAL = 0.02  # of all harm; the order within a group with less changes little
# Each measurement runs the model on its samples, so those are bounded: in number, and in multiply-adds.
_MOST_SAMPLES = 8
_MOST_WORK = 5e9
_LAST_STEP = 1  # the prompt and one step take each branch of a decoder
_NODE_BYTES = 1024  # that the nodes and names of another form may add to each use
_FUSED_PREMIUM = 4  # times its cost, since the file's maker chose that operator


class LadderStep(NamedTuple):
    """One step up a matrix's ladder."""

    matrix: Matrix
    form: Form
    harm: float  # that it takes away
    cost: float
    added_bytes: int


def samples_for_effects(samples: Sequence[Play], matrices: Sequence[Matrix]) -> list[Play]:
    """Return as many of the samples as a measurement can afford. The matrices have their work on all."""
    work_of_one = sum(matrix.work for matrix in matrices) / len(samples)
    count = min(max(int(_MOST_WORK / max(work_of_one, 1)), 1), _MOST_SAMPLES)
    return [sample.up_to(_LAST_STEP) for sample in samples[:: math.ceil(len(samples) / count)]]


def harms(
    twin: Twin,
    matrices: Sequence[Matrix],
    samples: Sequence[Play],
    watched: Collection[str],
    check_time: Callable[[], None],
) -> dict[ErrorSource, float]:
    """Return each rounding's part of the squared error of the `watched` outputs, or of all if none is."""
    unrounded = list(twin.outputs(samples, roundings=()))

    def harm_of(roundings: Collection[ErrorSource]) -> float:
        check_time()
        squares = collections.defaultdict(list)  # by output
        for (call, expected), (_, actual) in zip(unrounded, twin.outputs(samples, roundings), strict=True):
            for name, output in call.judged.items():
                if name in expected and (output.name in watched or not watched):
                    for shown in twin.behind_labels(call).get(name) or [name]:
                        squares[shown].append(_error(expected[shown], actual[shown], output) ** 2)
        return float(sum(map(np.mean, squares.values())))

    by_group = {group: harm_of(group) for group in _groups_of(matrices)}
    total = sum(by_group.values())
    found = {}
    for group, harm in by_group.items():
        is_material = len(group) > 1 and harm > _MATERIAL * total
        for rounding in group:
            found[rounding] = harm_of([rounding]) if is_material else harm / len(group)
    return found


def _error(expected: np.ndarray, actual: np.ndarray, output: JudgedOutput) -> float:
    return min(relative_error(expected, actual, output), RUINED)


def _groups_of(matrices: Sequence[Matrix]) -> list[tuple[ErrorSource, ...]]:
    alike = collections.defaultdict(list)
    for matrix in matrices:
        role = min(matrix.parts), matrix.shape
        alike[role, False].append(ErrorSource(matrix, of_operand=False))
        if matrix.first_form.rounds_operand:
            alike[role, True].append(ErrorSource(matrix, of_operand=True))

    groups = []
    for roundings in alike.values():
        for start in range(0, len(roundings), _GROUP_SIZE):
            groups.append(tuple(roundings[start : start + _GROUP_SIZE]))
    return groups


def ranked_upgrades(
    matrices: Sequence[Matrix], harm_of: Mapping[ErrorSource, float], all_bytes: int
) -> list[LadderStep]:
    """Return the steps of all ladders, the best bargains first, with each ladder's in their order."""
    all_work = sum(matrix.work for matrix in matrices) or 1
    by_worth = []
    for matrix in matrices:
        steps = _steps_of(matrix, harm_of, all_bytes, all_work)
        worth = math.inf
        for start, step in enumerate(steps):
            # A poor step is worth as much as the best stretch of the ladder that it leads up to.
            harms_saved = itertools.accumulate(later.harm for later in steps[start:])
            costs = itertools.accumulate(later.cost for later in steps[start:])
            worth = min(worth, max(harm / cost for harm, cost in zip(harms_saved, costs, strict=True)))
            by_worth.append((worth, step))
    return [step for _, step in sorted(by_worth, key=lambda pair: -pair[0])]


def _steps_of(
    matrix: Matrix, harm_of: Mapping[ErrorSource, float], all_bytes: int, all_work: int
) -> list[LadderStep]:
    """Return the steps of one ladder. Only the first form's harm was measured; the others' follow from it."""
    ladder = matrix.ladder
    first_loss = matrix.estimated_loss(ladder[0]) or 1.0

    def harm_in(form: Form) -> float:
        of_weight = harm_of[ErrorSource(matrix, of_operand=False)] * matrix.estimated_loss(form) / first_loss
        return of_weight + (harm_of[ErrorSource(matrix, of_operand=True)] if form.rounds_operand else 0.0)

    harm_by_form = {form: harm_in(form) for form in ladder}
    steps = []
    for lower, upper in itertools.pairwise(ladder):
        added_bytes = max(matrix.bytes_in(upper) - matrix.bytes_in(lower), 0)
        leaves_integers = lower.rounds_operand or (upper == FLOAT and not ladder[0].rounds_operand)
        cost = (added_bytes + 1) / all_bytes + (matrix.work / all_work if leaves_integers else 0.0)
        if lower == ladder[0] and any(use.is_fused for use in matrix.uses):
            cost *= _FUSED_PREMIUM
        harm = max(harm_by_form[lower] - harm_by_form[upper], 0.0)
        steps.append(LadderStep(matrix, upper, harm, cost, added_bytes + _NODE_BYTES * len(matrix.uses)))
    return steps
