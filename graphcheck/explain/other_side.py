"""Names the place of a fault in the candidate's own source code, where its trace has one."""

from __future__ import annotations

import dataclasses

from graphcheck.align.blame import MOST_MODULES, Cause, counterparts
from graphcheck.align.blame.span_steps import is_claimed_earlier
from graphcheck.reference import kinds
from graphcheck.results import Place
from graphcheck.tensors.trace import Op, Traced


def place_of(cause: Cause) -> Place | None:
    """Return the modules and the line of a finding's nodes, likeliest first."""
    if cause.shadow is None:
        return None
    nodes = set(cause.finding.nodes)
    tensors = [tensor for tensor in cause.shadow.catalog.items if tensor.place and tensor.node in nodes]
    if cause.partner and (not tensors or _lacks_a_view(cause)):
        return _place_of_missing_step(cause)

    tensors.reverse()  # among equals the last, whose result is the one that differs
    blamed_op = cause.finding.op
    blames_a_product = any(step.op == blamed_op and kinds.is_product(step) for step in cause.shadow.steps)
    tensors.sort(key=lambda tensor: _unlikeliness(tensor, blamed_op, blames_a_product=blames_a_product))
    places = [tensor.place for tensor in tensors if tensor.place]
    if not places:
        return None
    modules = dict.fromkeys(module for place in places for module in place.modules)
    return dataclasses.replace(places[0], modules=list(modules)[:MOST_MODULES])


def _lacks_a_view(cause: Cause) -> bool:
    """Say whether the candidate reads a right result as it lies, where the model first rearranges it."""
    assert cause.shadow and cause.value and cause.partner
    is_a_wrong_view = cause.row is not None and cause.row.operand and cause.value not in cause.shadow.rows
    return bool(is_a_wrong_view) and is_claimed_earlier(cause.shadow, cause.value, cause.partner)


def _place_of_missing_step(cause: Cause) -> Place | None:
    """Return the module that should have had a step, with its line nearest to where the step is missing."""
    assert cause.shadow and cause.partner
    module = counterparts.in_the_candidate(cause.shadow, cause.finding.modules[0])
    went_on_from = cause.partner.index

    ranked = []
    for index, tensor in enumerate(cause.shadow.catalog.items):
        if tensor.place:
            is_elsewhere = tensor.place.modules[0] != module
            ranked.append((is_elsewhere, abs(index - went_on_from), -index, tensor.place))
    if not ranked:
        return None
    *_, nearest = min(ranked)
    return dataclasses.replace(nearest, modules=[module], op=None)


def _unlikeliness(
    tensor: Traced, blamed_op: str | None, *, blames_a_product: bool
) -> tuple[bool, bool, bool]:
    """Rank first the op that is blamed in the model, then those of its sort, and views last."""
    is_the_blamed_op = tensor.place is not None and tensor.place.op == blamed_op
    is_of_its_sort = (Op.PRODUCT in tensor.kind) == blames_a_product
    return not is_the_blamed_op, Op.REARRANGES in tensor.kind, not is_of_its_sort
