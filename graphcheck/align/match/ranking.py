"""Tells look-alikes apart: by their place in the graph, by their samples, and then as wholes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

import numpy as np

from graphcheck.align.match import wiring
from graphcheck.align.match.catalog import UNCLAIMED, Catalog
from graphcheck.align.match.lookalikes import ABOUT_EQUAL, Lookalike
from graphcheck.align.match.partner import Shape
from graphcheck.align.match.state import ShadowState
from graphcheck.align.match.wiring import Misplacement
from graphcheck.precision import FP32
from graphcheck.reference import kinds
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import difference

WHOLE_READS = 4  # a result, its casts and its quantized copies look alike
# A tensor's turn is a count of products. These are the turns of tensors that lie outside the frontier.
_PAST = -1
_FAR_AHEAD = math.inf
ONE_ROUNDING = FP32.epsilon  # a tensor that is so near is no worse than an equal one
_ELSEWHERE = Misplacement(has_other_operands=True, has_other_op=True)


def likeliest(
    state: ShadowState, value: Value, array: np.ndarray, lookalikes: list[Lookalike], roots: frozenset[int]
) -> list[Lookalike]:
    """Return the few look-alikes of a result that are worth reading whole, likeliest first."""
    in_turn = _whose_turn_it_is(state, value, array.shape, lookalikes, roots)
    return ranked(state, value, array, in_turn, roots)


def ranked(
    state: ShadowState, value: Value, array: np.ndarray, in_turn: list[Lookalike], roots: frozenset[int]
) -> list[Lookalike]:
    """Return the same, of look-alikes whose turn it is."""

    @functools.cache
    def misplacement_of(index: int) -> Misplacement:
        return wiring.misplacement(state.catalog, index, value.step, roots)

    nearest = _nearest_first(state.catalog, in_turn, roots, misplacement_of)[:WHOLE_READS]
    if state.has_wide_gate:
        return _by_whole_error(state, value, nearest, array, misplacement_of)
    return nearest


def reach_of_first_place(state: ShadowState, least_gap: float) -> float:
    """Return the gap beyond which no look-alike bears on which one is ranked first."""
    reach = max(ABOUT_EQUAL * least_gap, ONE_ROUNDING)
    if state.has_wide_gate and reach > ONE_ROUNDING:  # the first by samples then has rivals by whole error
        return ABOUT_EQUAL * reach
    return reach


class Turns:
    """Says of each tensor whether it lies as many products on from a result's operands as the result does.

    Equal blocks and a loop's calls give results that look alike, and only this tells them apart.
    """

    def __init__(self, state: ShadowState, value: Value, shape: Shape, roots: frozenset[int]) -> None:
        catalog = state.catalog
        self._state = state
        self._roots = roots
        self.own = kinds.count_products(state.span(value))
        self._depths = catalog.depths(roots) if catalog.has_graph else {}
        self._end_of_frontier = max(self._depths, default=-1)
        # Where none fits, the graph counts its products otherwise.
        self.are_telling = any(
            depth == self.own and catalog.fits(index, shape) for index, depth in self._depths.items()
        )

    def of(self, index: int) -> float:
        """Return after how many products a tensor is due; that is `own` if it may be due now."""
        catalog = self._state.catalog
        family = catalog.family[index]
        if family in self._roots:  # a step may change nothing, unless it is a product
            return _PAST if self.own else 0
        if index in self._depths:
            return max(self._depths[index], self.own)
        if not catalog.claimed(index):
            return self.own if index < self._end_of_frontier else _FAR_AHEAD
        # The graph may compute once what the reference computes twice.
        if any(self._state.roots(holder) == self._roots for holder in catalog.claims[family]):
            return self.own
        return _PAST

    def may_be_due(self) -> np.ndarray:
        """Return a truth value for each tensor, which is true at least for all whose turn is `own`."""
        catalog = self._state.catalog
        # What has the same roots is computed from a holder of each, and so comes after that.
        after = max(min(holder.index for holder in catalog.claims[root]) for root in self._roots)
        allowed = catalog.last_holders > after
        end = self._end_of_frontier + 1
        allowed[:end] |= catalog.last_holders[:end] == UNCLAIMED
        for root in self._roots:
            allowed[catalog.members[root]] = True
        return allowed

    def tell_apart(self, indices: Iterable[int]) -> bool:
        """Say whether those of some look-alikes that are not due must be left out; read as few as it takes.

        One alone stays, and so do all that share a later turn: the graph makes that step of several products.
        """
        turns = set()
        for count, index in enumerate(indices, 1):
            turns.add(self.of(index))
            if count > 1 and (len(turns) > 1 or _PAST in turns):
                return True
        return False


def _whose_turn_it_is(
    state: ShadowState, value: Value, shape: Shape, lookalikes: list[Lookalike], roots: frozenset[int]
) -> list[Lookalike]:
    """Keep the look-alikes that may be due now; all, if their turns do not tell them apart."""
    if len(lookalikes) < 2:
        return lookalikes
    turns = Turns(state, value, shape, roots)
    if not turns.are_telling or not turns.tell_apart(lookalike.partner.index for lookalike in lookalikes):
        return lookalikes
    return [lookalike for lookalike in lookalikes if turns.of(lookalike.partner.index) == turns.own]


def _nearest_first(
    catalog: Catalog,
    lookalikes: list[Lookalike],
    roots: frozenset[int],
    misplacement_of: Callable[[int], Misplacement],
) -> list[Lookalike]:
    """Return one look-alike of each family: the nearest first, and among equals the best placed."""
    if len(lookalikes) < 2:
        return lookalikes
    as_good_as_best = ABOUT_EQUAL * min(lookalike.gap for lookalike in lookalikes)
    within_rounding = max(as_good_as_best, ONE_ROUNDING)
    last_root = max(roots, default=-1)
    frontier = set(catalog.frontier(roots)) if roots else set()

    def rank(lookalike: Lookalike) -> tuple[object, ...]:
        index = lookalike.partner.index
        is_a_rival = catalog.has_graph and bool(roots) and lookalike.gap <= within_rounding
        return (
            max(lookalike.gap, within_rounding),
            misplacement_of(index) if is_a_rival else _ELSEWHERE,
            max(lookalike.gap, as_good_as_best),
            catalog.claimed(index),
            index not in frontier,
            index < last_root,  # it precedes an operand
            index,
        )

    best_of_family: dict[int, Lookalike] = {}
    for lookalike in sorted(lookalikes, key=rank):
        best_of_family.setdefault(catalog.family[lookalike.partner.index], lookalike)
    return list(best_of_family.values())


def _by_whole_error(
    state: ShadowState,
    value: Value,
    nearest: list[Lookalike],
    array: np.ndarray,
    misplacement_of: Callable[[int], Misplacement],
) -> list[Lookalike]:
    """Put the unclaimed look-alikes that are about equally near first: the best placed, by whole error.

    At low precision a sample cannot tell a result from itself before its bias, and the whole can.
    """
    if not nearest or nearest[0].gap <= ONE_ROUNDING:
        return nearest
    catalog = state.catalog
    rivals = []
    for lookalike in nearest:
        if lookalike.gap <= ABOUT_EQUAL * nearest[0].gap and not catalog.claimed(lookalike.partner.index):
            rivals.append(lookalike)
    if len(rivals) < 2:
        return nearest

    rivals.sort(key=lambda rival: difference(array, catalog.read(rival.partner), masks=True).l2)
    if state.tolerance.declared.grid and _ends_with_bias(value):  # noise may hide that even from the whole
        with_bias = catalog.after_scale(rivals[0].partner.index)
        rivals.sort(key=lambda rival: rival.partner.index != with_bias)
    elif catalog.has_graph:
        rivals.sort(key=lambda rival: misplacement_of(rival.partner.index))
    others = [lookalike for lookalike in nearest if lookalike not in rivals]
    return rivals + others


def _ends_with_bias(value: Value) -> bool:
    """Say whether a result's own step ends by adding a constant, which may be a node of its own."""
    step = value.step
    if step is None or not (kinds.is_product(step) or "norm" in step.name):
        return False
    return any(not operand.dynamic and len(operand.shape) == 1 for operand in step.inputs)
