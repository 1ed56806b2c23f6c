"""Chooses the partner of one result, among the candidate's tensors that agree with it.

Names play no part. The `Shortlist` has the tensors that look like the result, with the likeliest
first, and the first one that passes as a whole is the partner. Nothing here adopts it, or changes the
alignment in any other way.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graphcheck.align.match import folding, sorts
from graphcheck.align.match.catalog import NEXT_NODES
from graphcheck.align.match.judging import judge_pair
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shortlist import Shortlist
from graphcheck.align.match.state import Row, ShadowState
from graphcheck.reference import kinds, sampling
from graphcheck.reference.tape import Value

SMALLEST_TELLING = 4  # a constant with fewer elements equals some initializer by chance
# A rounded replay of a longer span is so noisy that its limit would pass a stranger.
_MOST_CALIBRATED_PRODUCTS = 2
_MOST_CALIBRATED_STEPS = 48
# Within a low precision's gate, a smaller result looks like some tensor of a later layer by chance, as one
# token's norm or its router's scores do. So its partner may lie no further on than its own products explain.
_FEWEST_BEYOND_CHANCE = 16
_NODES_PER_PRODUCT = 2  # an attention is one step, and two products of a graph


def input_row(state: ShadowState, value: Value) -> Row | None:
    """Return the row that pairs one of the model's inputs with the candidate's, if one agrees."""
    if value.opaque:
        return None
    catalog = state.catalog
    array = sampling.plain(value.data)
    lookalikes = catalog.lookalikes(array, state.gate, constants=False)
    if not lookalikes:
        inputs = [index for index, item in enumerate(catalog.items) if item.role == "input"]
        first_tensors = inputs if catalog.has_graph else catalog.frontier([])[:NEXT_NODES]
        lookalikes = catalog.transposed(array, first_tensors, state.gate)
    partners = [lookalike.partner for lookalike in lookalikes]
    partners.sort(key=lambda partner: (catalog.claimed(partner.index), partner.index))
    for partner in partners:
        if catalog.has_graph and catalog.items[partner.index].role != "input":
            continue
        verdict = judge_pair(state, value, array, partner)
        if verdict.passed:
            return Row(value, partner, verdict)
    return None


def agreeing_row(state: ShadowState, value: Value, tensor: Any, *, peek: bool = False) -> Row | None:
    """Return a row whose partner agrees with `tensor`, which is what `value` now computes to.

    With `peek`, there is none if the likeliest partner is still nearer to one of the next few results.
    """
    array = sampling.plain(tensor)
    if value in state.outputs:
        return _output_row(state, value, array)
    fewest_elements = 1 if value.dynamic else SMALLEST_TELLING
    if array.size < fewest_elements or folding.is_folded_with_its_norm(state, value):
        return None
    row = sorts.row_despite_ties(state, value, array)
    if row is not None:
        return row

    roots = state.roots(value)
    for gap, partner in Shortlist(state, value, array, roots):
        if _is_alike_by_chance(state, value, array, partner.index, roots):
            continue
        if peek and gap and folding.belongs_to_next(state, value, tensor, partner, gap):
            return None
        verdict = judge_pair(state, value, array, partner, calibrate_below=_calibration_ceiling(state, value))
        # Adopting an operand for a result that is nearly that operand would hide a deleted step.
        is_nearly_an_operand = verdict.error != 0 and state.catalog.family[partner.index] in roots
        if verdict.passed and not is_nearly_an_operand:
            return Row(value, partner, verdict)
    return None


def _output_row(state: ShadowState, value: Value, array: np.ndarray) -> Row | None:
    """Return the row of an output, whose partner is known beforehand, if the two agree."""
    partner = Partner(state.outputs[value], array.shape)
    if not state.catalog.fits(partner.index, array.shape):
        return None
    verdict = judge_pair(state, value, array, partner)
    return Row(value, partner, verdict) if verdict.passed else None


def _is_alike_by_chance(
    state: ShadowState, value: Value, array: np.ndarray, index: int, roots: frozenset[int]
) -> bool:
    """Say whether a result tells too little for a tensor in another place to be its partner."""
    catalog = state.catalog
    family = catalog.family[index]
    is_an_unread_input = catalog.has_graph and not catalog.items[family].node and family not in roots
    if value.dynamic and is_an_unread_input and not array.any():  # every layer's state starts as zeros
        return True
    if state.has_wide_gate and array.size < _FEWEST_BEYOND_CHANCE and array.dtype.kind == "f":
        return catalog.count_products(index) > _NODES_PER_PRODUCT * kinds.count_products(state.span(value))
    return False


def _calibration_ceiling(state: ShadowState, value: Value) -> float:
    """Return the error below which a pair earns a measured limit while partners are still being chosen."""
    if not state.has_wide_gate:
        return 0.0  # only low precision needs calibrating as a rule; float32 waits until a pair is in doubt
    steps = state.span(value)
    if len(steps) >= _MOST_CALIBRATED_STEPS or kinds.count_products(steps) > _MOST_CALIBRATED_PRODUCTS:
        return 0.0
    return state.gate
