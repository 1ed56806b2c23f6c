"""Tells look-alikes apart: by their place in the graph, by their samples, and then as wholes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from graphcheck.align.match import wiring
from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.lookalikes import ABOUT_EQUAL, Lookalike
from graphcheck.align.match.partner import Shape
from graphcheck.align.match.state import ShadowState
from graphcheck.align.match.wiring import Misplacement
from graphcheck.precision import FP32
from graphcheck.reference import kinds
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import difference

_WHOLE_READS = 4  # a result, its casts and its quantized copies look alike
# A tensor's turn is a count of products. These are the turns of tensors that lie outside the frontier.
_PAST = -1
_FAR_AHEAD = math.inf
_ONE_ROUNDING = FP32.epsilon  # a tensor that is so near is no worse than an equal one
_ELSEWHERE = Misplacement(has_other_operands=True, has_other_op=True)


def likeliest(
    state: ShadowState, value: Value, array: np.ndarray, lookalikes: list[Lookalike], roots: frozenset[int]
) -> list[Lookalike]:
    """Return the few look-alikes of a result that are worth reading whole, likeliest first."""
    in_turn = _whose_turn_it_is(state, value, array.shape, lookalikes, roots)

    @functools.cache
    def misplacement_of(index: int) -> Misplacement:
        return wiring.misplacement(state.catalog, index, value.step, roots)

    ranked = _nearest_first(state.catalog, in_turn, roots, misplacement_of)[:_WHOLE_READS]
    if state.has_wide_gate:
        return _by_whole_error(state, value, ranked, array, misplacement_of)
    return ranked


def _whose_turn_it_is(
    state: ShadowState, value: Value, shape: Shape, lookalikes: list[Lookalike], roots: frozenset[int]
) -> list[Lookalike]:
    """Keep the look-alikes that lie as many products on from the operands as the result does.

    Equal blocks and a loop's calls give results that look alike, and only this tells them apart.
    """
    catalog = state.catalog
    if len(lookalikes) < 2 or not catalog.has_graph:
        return lookalikes
    own_depth = kinds.count_products(state.span(value))
    depths = catalog.depths(roots)
    if not any(depth == own_depth and catalog.fits(index, shape) for index, depth in depths.items()):
        return lookalikes  # the graph counts its products otherwise

    turns = [_turn_of(state, lookalike.partner.index, roots, depths, own_depth) for lookalike in lookalikes]
    if len(set(turns)) == 1 and _PAST not in turns:
        return lookalikes  # a step that the graph makes of several products
    return [lookalike for lookalike, turn in zip(lookalikes, turns, strict=True) if turn == own_depth]


def _turn_of(
    state: ShadowState, index: int, roots: frozenset[int], depths: dict[int, int], own_depth: int
) -> float:
    """Return after how many products a tensor is due; that is `own_depth` if it may be due now."""
    catalog = state.catalog
    family = catalog.family[index]
    if family in roots:  # a step may change nothing, unless it is a product
        return _PAST if own_depth else 0
    if index in depths:
        return max(depths[index], own_depth)
    if not catalog.claimed(index):
        return own_depth if index < max(depths) else _FAR_AHEAD
    # The graph may compute once what the reference computes twice.
    if any(state.roots(holder) == roots for holder in catalog.claims[family]):
        return own_depth
    return _PAST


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
    within_rounding = max(as_good_as_best, _ONE_ROUNDING)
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
    ranked: list[Lookalike],
    array: np.ndarray,
    misplacement_of: Callable[[int], Misplacement],
) -> list[Lookalike]:
    """Put the unclaimed look-alikes that are about equally near first: the best placed, by whole error.

    At low precision a sample cannot tell a result from itself before its bias, and the whole can.
    """
    if not ranked or ranked[0].gap <= _ONE_ROUNDING:
        return ranked
    catalog = state.catalog
    rivals = []
    for lookalike in ranked:
        if lookalike.gap <= ABOUT_EQUAL * ranked[0].gap and not catalog.claimed(lookalike.partner.index):
            rivals.append(lookalike)
    if len(rivals) < 2:
        return ranked

    rivals.sort(key=lambda rival: difference(array, catalog.read(rival.partner), masks=True).l2)
    if state.tolerance.declared.grid and _ends_with_bias(value):  # noise may hide that even from the whole
        with_bias = catalog.after_scale(rivals[0].partner.index)
        rivals.sort(key=lambda rival: rival.partner.index != with_bias)
    elif catalog.has_graph:
        rivals.sort(key=lambda rival: misplacement_of(rival.partner.index))
    others = [lookalike for lookalike in ranked if lookalike not in rivals]
    return rivals + others


def _ends_with_bias(value: Value) -> bool:
    """Say whether a result's own step ends by adding a constant, which may be a node of its own."""
    step = value.step
    if step is None or not (kinds.is_product(step) or "norm" in step.name):
        return False
    return any(not operand.dynamic and len(operand.shape) == 1 for operand in step.inputs)
