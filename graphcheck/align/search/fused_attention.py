"""Keeps the results of a fused attention node for the values that they can stand for.

Such a node hides many results of the size of its own, and those that it hides lead nowhere. So its result is
tried only for a whole attention, and its cache only for an output.
"""

from __future__ import annotations

import re

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.search.tape_queries import views_of
from graphcheck.reference import kinds
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.trace import Op

_WEIGHING = re.compile("softmax|attention")  # the step that turns an attention's scores into weights


def within_reach(catalog: Catalog, frontier: list[int], value: Value, steps: list[Step]) -> list[int]:
    """Return the tensors of a frontier that no fused attention bars a value with these `steps` from."""
    if not any(catalog.items[index].kind & (Op.ATTENDS | Op.CACHES) for index in frontier):
        return frontier
    ruled_out = Op.OTHER
    if not _ends_attention(value, steps):
        ruled_out |= Op.ATTENDS
    if not _is_returned(value):
        ruled_out |= Op.CACHES
    barred: set[int] = set()
    for index in sorted(frontier):
        # What follows such a node is out of reach too.
        if catalog.items[index].kind & ruled_out or barred.intersection(catalog.parents[index]):
            barred.add(index)
    return [index for index in frontier if index not in barred]


def _ends_attention(value: Value, steps: list[Step]) -> bool:
    """Say whether a span holds a whole attention, and has put its heads in their last order."""
    weighings = [step for step in steps if _WEIGHING.search(step.name)]
    if not weighings:
        return False
    applies_weights = any(kinds.is_product(step) and step.index >= weighings[0].index for step in steps)
    return applies_weights and not _heads_are_reordered_later(value)


def _heads_are_reordered_later(value: Value) -> bool:
    """Say whether a value is a product with batch and heads merged, which a copy will put in order."""
    if value.step is None or value.step.name != "bmm":
        return False
    return any(view.step is not None and view.step.name == "clone" for view in views_of(value))


def _is_returned(value: Value) -> bool:
    """Say whether the model returns a value, or a view of it."""
    for view in views_of(value):
        for reader in view.users:
            if reader.op == "output":
                return True
    return False
