"""Puts msprobe's calls back in the order that they ran, where a tool has moved the keys of `dump.json`."""

from __future__ import annotations

import heapq
import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from graphcheck.dumps.checks import natural


@dataclass(frozen=True)
class Flow:
    """What a call read and made. A tensor is known by its statistics, which a reshape keeps."""

    reads: set[Hashable]
    makes: set[Hashable]


def restored(flows: Mapping[str, Flow], parents: Mapping[str, str], seen: list[str]) -> list[str]:
    """Order the calls so that each follows what it needs. `seen` orders those that could both be next."""
    needs = _needs(flows, parents)
    place = {key: position for position, key in enumerate(dict.fromkeys([*seen, *flows]))}
    made = {mark for flow in flows.values() for mark in flow.makes}
    # What reads the result of an op that the dump leaves out ran when nothing else could.
    rank = {key: (not flow.reads & made, place[key], key) for key, flow in flows.items()}
    waiting = defaultdict(list)
    for key, earlier in needs.items():
        for other in earlier:
            waiting[other].append(key)
    ready = sorted(rank[key] for key in flows if not needs[key])
    order: dict[str, None] = {}
    while len(order) < len(flows):
        # Two calls can make equal tensors, and so seem to wait for each other.
        key = (heapq.heappop(ready) if ready else min(rank[k][1:] for k in flows if k not in order))[-1]
        order[key] = None
        for later in waiting.pop(key, ()):
            needs[later].discard(key)
            if not needs[later] and later not in order:
                heapq.heappush(ready, rank[later])
    return list(order)


def _needs(flows: Mapping[str, Flow], parents: Mapping[str, str]) -> dict[str, set[str]]:
    makers, series = defaultdict(list), defaultdict(list)
    for key in sorted(flows, key=natural):
        series[re.sub(r"\.\d+(\.forward)?$", "", key)].append(key)
        for mark in flows[key].makes - flows[key].reads:
            makers[mark].append(key)
    needs = {key: {maker for mark in flow.reads for maker in makers[mark]} for key, flow in flows.items()}
    operands = {key: set(makers) for key, makers in needs.items()}
    for key in flows:  # nothing in a module runs before that module's operands are there
        around = {key}
        outer = parents.get(key, key)
        while outer in flows and outer not in around:
            around.add(outer)
            needs[key] |= operands[outer] - around
            outer = parents.get(outer, key)
    for keys in series.values():  # the calls of one function or module are numbered
        for earlier, later in itertools.pairwise(keys):
            needs[later].add(earlier)
    for child, parent in parents.items():  # a module is recorded when it returns
        if child in flows and parent in flows:
            needs[parent].add(child)
    return needs
