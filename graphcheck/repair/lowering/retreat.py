"""Chooses more nodes to leave in float, after a file has failed its proof."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Iterable, Sequence

from graphcheck.graph.file import Graph
from graphcheck.repair.lowering.ranking import NodeGroup
from graphcheck.results import Finding
from graphcheck.tensors.trace import Op

_HARM_THAT_STAYS = 0.8  # the share of the squared error left after a retreat; the error falls by a tenth


def blamed_nodes(graph: Graph, findings: Iterable[Finding]) -> set[str]:
    """Return the nodes that some findings name, with the readers of each grid among them.

    A grid goes only when the nodes that read it return to float.
    """
    blamed: set[str] = set()
    for finding in findings:
        if finding.kind != "budget":  # which is no fault of the nodes that it names
            blamed.update(finding.nodes)

    on_blamed_grids: set[str] = set()
    for node in graph.nodes:
        if on_blamed_grids.intersection(node.input):
            blamed.add(node.name)
        if node.name in blamed and graph.kind(node) & (Op.QUANTIZES | Op.DEQUANTIZES):
            on_blamed_grids.update(node.output)
    return blamed


def next_to_float(still_low: Sequence[NodeGroup], blamed: Collection[str]) -> list[NodeGroup]:
    """Return the groups that hold a blamed node, or else enough of the first ones to make a difference.

    `still_low` is in the order of the ranking. At least one of it comes back, unless it is empty.
    """
    accused = [group for group in still_low if not set(group.nodes).isdisjoint(blamed)]
    if accused:
        return accused

    harm_so_far = list(itertools.accumulate(group.harm for group in still_low))
    if not harm_so_far or not harm_so_far[-1]:  # the ranking gives no hint, so all of them go
        return list(still_low)
    last = bisect.bisect_left(harm_so_far, (1 - _HARM_THAT_STAYS) * harm_so_far[-1])
    return list(still_low[: last + 1])
