"""Names the place of a fault in the candidate's own source code, where its trace has one."""

from __future__ import annotations

import dataclasses

from graphcheck.align.blame import MOST_MODULES, Cause
from graphcheck.results import Place
from graphcheck.tensors.trace import Op, Traced


def place_of(cause: Cause) -> Place | None:
    """Return the modules and the line of a finding's nodes, likeliest first."""
    if cause.shadow is None:
        return None
    nodes = set(cause.finding.nodes)
    tensors = [tensor for tensor in cause.shadow.catalog.items if tensor.place and tensor.node in nodes]
    if not tensors and cause.partner:  # the candidate has no op for the step, and went on from this tensor
        tensors = [cause.shadow.catalog.items[cause.partner.index]]

    tensors.reverse()  # among equals the last, whose result is the one that differs
    tensors.sort(key=lambda tensor: _unlikeliness(tensor, cause.finding.op))
    places = [tensor.place for tensor in tensors if tensor.place]
    if not places:
        return None
    modules = dict.fromkeys(module for place in places for module in place.modules)
    return dataclasses.replace(places[0], modules=list(modules)[:MOST_MODULES])


def _unlikeliness(tensor: Traced, blamed_op: str | None) -> tuple[bool, bool, bool]:
    """Rank first the op that is blamed in the model, then products, and views last."""
    is_the_blamed_op = tensor.place is not None and tensor.place.op == blamed_op
    return not is_the_blamed_op, Op.PRODUCT not in tensor.kind, Op.REARRANGES in tensor.kind
