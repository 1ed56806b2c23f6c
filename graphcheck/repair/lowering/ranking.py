"""Ranks nodes by what their rounding does to the outputs, for the work that it saves.

A node's own error is no guide: a norm may undo it, or a softmax magnify it. So each is rounded alone in the
float graph, and the outputs are measured. A large graph has too many nodes for that. They are measured in
groups first, and the group that harms most is halved, again and again.

The invariant: each node that may be low is in exactly one group, and each group's effect was measured.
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


class NodeGroup(NamedTuple):
    """Nodes that go back to float together."""

    nodes: tuple[str, ...]
    effect: float  # the outputs' relative error, if only these are low
    work: int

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
    recipe: Recipe, samples: Sequence[Arrays], work: Mapping[str, int], check_time: Callable[[], None]
) -> list[NodeGroup]:
    """Return all nodes that may be low, with those first that are least worth it.

    `work` is that of each node, and `check_time` is called before each measurement.
    """
    switched = SwitchedGraph(recipe, samples)
    worst_first: list[tuple[float, NodeGroup]] = []  # a heap

    def measure(nodes: Sequence[str]) -> None:
        check_time()
        group_work = sum(work.get(name, 0) for name in nodes) or 1
        group = NodeGroup(tuple(nodes), switched.effect(nodes), group_work)
        heapq.heappush(worst_first, (-group.effect, group))

    for nodes in _first_groups(recipe):
        measure(nodes)

    groups = []
    splits = 0
    while worst_first:
        _, group = heapq.heappop(worst_first)
        if len(group.nodes) > 1 and group.effect and splits < _MOST_SPLITS:
            splits += 1
            middle = len(group.nodes) // 2
            measure(group.nodes[:middle])
            measure(group.nodes[middle:])
        else:
            groups.append(group)
    return sorted(groups, key=lambda group: -group.harm / group.work)


def _first_groups(recipe: Recipe) -> list[list[str]]:
    """Return the products singly or with their neighbours, and then the other nodes by their ops."""
    products = recipe.products
    size = max(math.ceil(len(products) / _MOST_PRODUCT_GROUPS), 1)
    groups = [products[start : start + size] for start in range(0, len(products), size)]

    ops = {node.name: node.op_type for node in recipe.model.graph}
    others_by_op = collections.defaultdict(list)
    for name in recipe.between_products:
        others_by_op[ops.get(name)].append(name)
    return [*groups, *others_by_op.values()]
