"""Keeps the results of a fused node for the values that they can stand for.

Such a node hides many results of the size of its own, and those that it hides lead nowhere. So an attention's
result is tried only for a whole attention, its cache only for an output, and the result of experts only for a
value that has been through some. What a recurrence or a norm keeps to itself has no suspects.
"""

from __future__ import annotations

import re

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.search.tape_queries import views_of
from graphcheck.reference import kinds
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.trace import Op

_WEIGHING = re.compile("softmax|attention")  # the step that turns an attention's scores into weights
_PRODUCTS_OF_AN_EXPERT = 2  # one into it, and one out of it
_STATISTICS = ("pow", "square", "mean", "var")  # with which a norm starts


def within_reach(catalog: Catalog, frontier: list[int], value: Value, steps: list[Step]) -> list[int]:
    """Return the tensors of a frontier that no fused attention bars a value with these `steps` from."""
    ahead = Op.OTHER
    for kind in {catalog.items[index].kind for index in frontier}:
        ahead |= kind
    if not ahead & (Op.ATTENDS | Op.CACHES | Op.ROUTES):
        return frontier
    ruled_out = Op.OTHER
    if not _ends_attention(value, steps):
        ruled_out |= Op.ATTENDS
    if not _is_returned(value):
        ruled_out |= Op.CACHES
    if Op.ROUTES in ahead and kinds.count_products(steps) < _PRODUCTS_OF_AN_EXPERT:
        ruled_out |= Op.ROUTES
    barred: set[int] = set()
    for index in sorted(frontier):
        # What follows such a node is out of reach too.
        if catalog.items[index].kind & ruled_out or barred.intersection(catalog.parents[index]):
            barred.add(index)
    return [index for index in frontier if index not in barred]


def recurrence_comes_next(catalog: Catalog, frontier: list[int]) -> bool:
    """Say whether a fused convolution or linear attention is the next product on a frontier."""
    recurrences = [index for index in frontier if Op.RECURS in catalog.items[index].kind]
    return any(catalog.count_products(index) == 1 for index in recurrences)


def leads_into_experts(catalog: Catalog, index: int) -> bool:
    """Say whether fused experts are the next product to read a tensor. They take a score for each expert."""
    frontier = catalog.frontier([index])
    products = [later for later in frontier if catalog.items[later].kind & (Op.PRODUCT | Op.ROUTES)]
    return bool(products) and Op.ROUTES in catalog.items[min(products)].kind


def is_inside_recurrence(catalog: Catalog, frontier: list[int], value: Value, steps: list[Step]) -> bool:
    """Say whether a value leads into a fused recurrence, and is not its end.

    A linear attention is a hundred small steps of one module, of which the last hands its result on. The
    reference pads the others to whole chunks and repeats their heads, so no tensor is their twin.
    """
    busy = [step for step in steps if not step.moves]
    if not busy or not recurrence_comes_next(catalog, frontier):
        return False
    ends_a_convolution = any("conv" in step.name for step in busy[-2:])  # it may have an activation
    return not (ends_a_convolution or _is_handed_on(value, busy[-1].site.module))


def is_inside_norm(catalog: Catalog, roots: frozenset[int], value: Value, steps: list[Step]) -> bool:
    """Say whether a value is an inner result of a norm that is written out, and is one node of the graph.

    Each of those has the size of many tensors, and their trials would leave no effort for the norm's result.
    """
    busy = [step for step in steps if not step.moves and step.outputs[0].dynamic]
    if len(roots) != 1 or not any(step.name in _STATISTICS for step in busy) or kinds.count_products(busy):
        return False
    module = busy[-1].site.module
    if not module or _is_handed_on(value, module) or _is_returned(value):
        return False
    (root,) = roots
    readers = [child for member in catalog.members[root] for child in catalog.children[member]]
    return any(Op.NORM in catalog.items[reader].kind for reader in readers)


def _is_handed_on(value: Value, module: str) -> bool:
    """Say whether another module computes with a value, or with a view of it."""
    for view in views_of(value):
        if any(not reader.moves and reader.site.module != module for reader in view.users):
            return True
    return False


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
