"""Keeps a result from taking the partner of a light step that the candidate folded into it.

A convolution with its batch norm is one node in most graphs. Where the norm changes little, that node's
result looks like the bare convolution's too, and pairing those two would make the norm look like a fault.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.lookalikes import ABOUT_EQUAL
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.state import ShadowState
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay, own_value
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.trace import Op

_PEEK_STEPS = 3  # a bias, a norm and an activation are folded into the product before them


def is_folded_with_its_norm(state: ShadowState, value: Value) -> bool:
    """Say whether a value is a product that only a batch norm reads, in a graph that folded such norms.

    In float32 values tell as well, and also find a norm that was written out as a product and a sum.
    """
    return state.tolerance.policy.grid and has_lost_its_norm(state.catalog, value, state.roots(value))


def has_lost_its_norm(catalog: Catalog, value: Value, roots: frozenset[int]) -> bool:
    """Say whether a value is a product that only a batch norm reads, where the graph has no such norm."""
    if not catalog.has_graph or value.step is None or len(value.users) != 1:
        return False
    reader = value.users[0]
    if not kinds.is_product(value.step) or "batch_norm" not in reader.name or reader.inputs[0] is not value:
        return False
    for index, depth in catalog.depths(roots).items():
        if depth == 1 and Op.NORM in catalog.items[index].kind:
            return False
    return True


def gave_its_weights_away(state: ShadowState, value: Value, array: np.ndarray, partner: Partner) -> bool:
    """Say whether a value is a layer norm that only products read, and the partner is that without weights.

    The weights were then folded into those products, or else lost; the products' rows tell which.
    """
    step = value.step
    if step is None or "layer_norm" not in step.name or partner.shape != array.shape:
        return False
    weights = [operand for operand in step.inputs if not operand.dynamic]
    if not weights or not _only_products_read(value):
        return False
    neutral = dict(zip(weights, (torch.ones, torch.zeros), strict=False))  # a scale, and perhaps a shift
    given = {
        weight: functools.partial(fill, weight.shape, dtype=weight.dtype, device=weight.device)
        for weight, fill in neutral.items()
    }
    bare = own_value({**state.given, **given}, value)
    if bare is None:
        return False
    samples = np.array([sampling.glimpse(bare), sampling.glimpse(array)])
    bare_gap, gap = sampling.distances(samples, state.catalog.glimpse(partner))
    return bool(bare_gap < gap / ABOUT_EQUAL)


def _only_products_read(value: Value) -> bool:
    """Say whether a value has readers, and each is a product or only moves it towards such."""
    for reader in value.users:
        moves_it_on = reader.moves and reader.op != "output" and all(map(_only_products_read, reader.outputs))
        if not (moves_it_on or kinds.is_product(reader)):
            return False
    return bool(value.users)


def belongs_to_next(state: ShadowState, value: Value, tensor: Any, partner: Partner, gap: float) -> bool:
    """Say whether a light step that follows a value comes nearer to the partner than the value's `gap`."""
    replay = Replay(state.given)
    partner_sample: np.ndarray | None = None  # read only once there is a step to compare it with
    for _ in range(_PEEK_STEPS):
        if len(value.users) != 1 or not _is_light(value.users[0], value):
            return False
        step = value.users[0]
        replay.held[value] = tensor
        tensor = replay.compute(step)[0]
        value = step.outputs[0]
        if tensor is None:
            return False
        array = sampling.plain(tensor)
        if array.shape != partner.shape:
            return False
        if partner_sample is None:
            partner_sample = state.catalog.glimpse(partner)
        later_gap = sampling.distances(partner_sample[None], sampling.glimpse(array))[0]
        if later_gap < _gap_to_beat(state, step, gap):
            return True
    return False


def _gap_to_beat(state: ShadowState, step: Step, gap: float) -> float:
    """Return how near a later step must come to win the partner: as a rule, clearly nearer."""
    if state.tolerance.declared.grid and len(step.inputs) > 1:
        # A grid's noise hides a norm that is nearly the identity, so there a draw goes to the later step.
        return gap * ABOUT_EQUAL
    return gap / ABOUT_EQUAL


def _is_light(step: Step, operand: Value) -> bool:
    """Say whether a step is elementwise, and has no other operand that depends on the input."""
    if not step.outputs or not others_are_constant(step, operand):
        return False
    result = step.outputs[0]
    if result.opaque or result.shape != operand.shape:
        return False
    return not kinds.is_product(step) and kinds.reduction_length(step) == 1


def others_are_constant(step: Step, operand: Value) -> bool:
    """Say whether a step's operands, but for this one, do not depend on the input."""
    return all(value is operand or not value.dynamic for value in step.inputs)
