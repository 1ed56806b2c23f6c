"""Uses the graph's structure to tell apart tensors whose values cannot be told apart.

Zeros, ones, a value and the same plus a tiny epsilon: a graph holds many tensors that are equal, or equal
within a low precision's noise. Of those, the true partner is computed from the partners of the result's own
operands and from nothing else, and by the same op.

This evidence only orders look-alikes that are equally near. It never makes a pair agree.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from graphcheck.align.match.catalog import Catalog
from graphcheck.reference.tape import Step

_LONGEST_WAY = 64  # nodes from the operands: one op's few, each with a Q and a DQ round it
# What one side spells out, and the other leaves to an attribute or to the rank.
_QUALIFIERS = re.compile(r"^(native|reduce|qlinear|safe)|(imum|alization|olution)$|^r(?=sub)|^a(?=max|min)")


class Misplacement(NamedTuple):
    """How a tensor's place in the graph differs from a result's. The true partner sorts first."""

    has_other_operands: bool
    has_other_op: bool


def misplacement(catalog: Catalog, index: int, step: Step | None, roots: frozenset[int]) -> Misplacement:
    """Return how far a tensor is from being what `step` makes of the families `roots`."""
    maker = catalog.family[index]
    return Misplacement(
        has_other_operands=not _is_made_from(catalog, maker, roots),
        has_other_op=step is None or _stem(step.name) != _stem(catalog.items[maker].op),
    )


def successors(catalog: Catalog, roots: frozenset[int]) -> set[int]:
    """Return some tensors, among which are all that have no other operands than the `roots`."""
    # Such a tensor is made from each root, so the ways from any one lead to it.
    last_root = max(roots)
    reached = {last_root}
    newest = [last_root]
    for _ in range(_LONGEST_WAY + 1):
        members = [member for family in newest for member in catalog.members[family]]
        families = {catalog.family[child] for member in members for child in catalog.children[member]}
        newest = [family for family in families - reached if not catalog.claimed(family)]
        reached |= families
    return {member for family in reached for member in catalog.members[family]}


def _is_made_from(catalog: Catalog, index: int, roots: frozenset[int]) -> bool:
    """Say whether a tensor is computed from all of the `roots`, and from no other result's partner."""
    reached: set[int] = set()
    seen = {index}
    pending = [index]
    while pending:
        for parent in catalog.parents[pending.pop()]:
            family = catalog.family[parent]
            if family in roots:
                reached.add(family)
            elif family not in seen and catalog.from_inputs[family]:
                if catalog.claimed(family) or len(seen) > _LONGEST_WAY:
                    return False
                seen.add(family)
                pending.append(family)
    return reached == roots


def _stem(op: str) -> str:
    """Return an op's name without what torch and ONNX spell differently: "amax" and "ReduceMax" are "max"."""
    return _QUALIFIERS.sub("", op.lower().replace("_", ""))
