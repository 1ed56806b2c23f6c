"""Ranks nodes by what their rounding does to the outputs, for the work and the bytes that it saves.

A node's own error is no guide: a norm may undo it, or a softmax magnify it. So each is rounded alone in the
float graph, and the outputs are measured. A large graph has too many nodes for that. They are measured in
groups first, and the group that harms most is halved, again and again.

The invariant: each node that is ranked is in exactly one group, and each group's effect was measured.
"""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from graphcheck.repair.lowering.float_session import Arrays
from graphcheck.repair.lowering.recipes import Recipe
from graphcheck.repair.lowering.switches import SwitchedGraph

# Each measurement runs the model on every sample, so their number is bounded.
_MOST_PRODUCT_GROUPS = 128  # up to so many products, each is measured by itself
_MOST_SPLITS = 32
_MOST_SPLITS_BETWEEN_PRODUCTS = 4  # those nodes do next to no work, so a few too many in float cost little


class NodeGroup(NamedTuple):
    """Nodes that go back to float together."""

    nodes: tuple[str, ...]
    effect: float  # the outputs' relative error, if only these are low
    added_bytes: int  # by their weights in float
    cost: float  # their share of the low work, plus that of the weights' bytes which they add

    @property
    def harm(self) -> float:
        """Its part of the outputs' squared error. Independent errors add up in their squares."""
        return self.effect**2


def nodes_of(groups: Sequence[NodeGroup]) -> list[str]:
    nodes: list[str] = []
    for group in groups:
        nodes += group.nodes
    return nodes


def rank(
    recipe: Recipe,
    samples: Sequence[Arrays],
    work: Mapping[str, int],
    weight_bytes: int,
    check_time: Callable[[], None],
    *,
    with_products: bool,
) -> list[NodeGroup]:
    """Return the nodes that may be low, with those first that are least worth it.

    Args:
        work: That of each node.
        weight_bytes: What one element of a low weight takes.
        check_time: Is called before each measurement.
        with_products: Or else only the nodes between them are ranked, which is many times quicker.
    """
    first_groups = [*(_groups_of_products(recipe) if with_products else ()), *_groups_by_op(recipe)]
    most_splits = _MOST_SPLITS if with_products else _MOST_SPLITS_BETWEEN_PRODUCTS
    switched = SwitchedGraph(recipe, samples, [name for group in first_groups for name in group])
    worst_first: list[tuple[float, NodeGroup]] = []  # a heap
    added_bytes = _added_bytes(recipe, weight_bytes)
    weights = recipe.model.graph.initializers.values()
    all_bytes = weight_bytes * sum(weight.const_value.size for weight in weights) or 1
    all_work = sum(work.get(name, 0) for name in recipe.roundings) or 1

    def measure(nodes: Sequence[str]) -> None:
        check_time()
        group_work = sum(work.get(name, 0) for name in nodes) or 1
        group_bytes = sum(added_bytes.get(name, 0) for name in nodes)
        cost = group_work / all_work + group_bytes / all_bytes
        group = NodeGroup(tuple(nodes), switched.effect(nodes), group_bytes, cost)
        heapq.heappush(worst_first, (-group.effect, group))

    for nodes in first_groups:
        measure(nodes)

    groups = []
    splits = 0
    while worst_first:
        _, group = heapq.heappop(worst_first)
        if len(group.nodes) > 1 and group.effect and splits < most_splits:
            splits += 1
            middle = len(group.nodes) // 2
            measure(group.nodes[:middle])
            measure(group.nodes[middle:])
        else:
            groups.append(group)
    return sorted(groups, key=lambda group: -group.harm / group.cost)


def _added_bytes(recipe: Recipe, weight_bytes: int) -> dict[str, int]:
    """Return by how much the file grows with each node in float."""
    added = dict.fromkeys(recipe.roundings, 0)
    for node in recipe.model.graph:
        for position in recipe.roundings.get(node.name, ()):
            operand = node.inputs[position]
            if operand.is_initializer():
                keeps_its_low_copy = len(operand.uses()) > 1
                saved = 0 if keeps_its_low_copy else weight_bytes * operand.const_value.size
                added[node.name] += operand.const_value.nbytes - saved
    return added


def _groups_of_products(recipe: Recipe) -> list[list[str]]:
    """Return the products singly, or with their neighbours."""
    products = recipe.products
    size = max(math.ceil(len(products) / _MOST_PRODUCT_GROUPS), 1)
    return [products[start : start + size] for start in range(0, len(products), size)]


def _groups_by_op(recipe: Recipe) -> list[list[str]]:
    """Return the nodes between products, by their ops."""
    ops = {node.name: node.op_type for node in recipe.model.graph}
    by_op = collections.defaultdict(list)
    for name in recipe.between_products:
        by_op[ops.get(name)].append(name)
    return list(by_op.values())
