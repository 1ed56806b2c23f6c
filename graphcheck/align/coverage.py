"""Counts how many of the reference's results were checked: by a partner, or as a step towards one."""

from __future__ import annotations

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.incomparable import why_incomparable
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference.tape import Value
from graphcheck.results import Coverage
from graphcheck.tensors.metrics import is_exact
from graphcheck.tensors.trace import Op

_FUSED = Op.PRODUCT | Op.CACHES | Op.NORM  # the kinds of node that may do the work of many steps
# An attention that is written out has about as many steps. A longer span is several layers, and a fault in
# it is neither placed nor told from their rounding.
_MOST_NEIGHBOURS = 16


def coverage_of(shadow: Shadow) -> Coverage:
    """Count the results that are computed from the input on the way to an output, and the checked ones."""
    fused: set[Value] = set()
    for row in shadow.rows.values():
        fused.update(_hidden_in_fused_node(shadow, row))

    counted = []
    for step in shadow.steps:
        if step.moves or step.inner:
            continue
        for value in step.outputs:
            if value.dynamic and value in shadow.live and value not in fused:
                counted.append(value)
    blank = {value for value, row in shadow.rows.items() if why_incomparable(shadow, row)}
    compared = [value for value in shadow.rows if value not in blank]
    lone = set(counted).difference(shadow.rows)
    return Coverage(
        aligned=len(set(counted).intersection(compared)),
        total=len(counted),
        with_neighbour=len(_in_short_spans(shadow, compared, lone)),
        incomparable=len(blank.intersection(counted)),
    )


def _in_short_spans(shadow: Shadow, compared: list[Value], lone: set[Value]) -> set[Value]:
    """Return those of the lone results that a nearby row was computed from, as a folded convolution's is."""
    checked: set[Value] = set()
    for paired in compared:
        inside: set[Value] = set()
        for step in shadow.span(paired):
            inside.update(lone.intersection(step.inputs))
        if len(inside) <= _MOST_NEIGHBOURS:
            checked |= inside
    return checked


def _hidden_in_fused_node(shadow: Shadow, row: Row) -> list[Value]:
    """Return what a row's module computes on the way to its result, if the candidate does all in one node.

    A fused norm or attention has no tensor that those values could be paired with.
    """
    last = row.value.step
    if last is None or not _is_one_fused_node(shadow.catalog, row.partner.index):
        return []
    hidden = []
    for step in shadow.span(row.value):
        if step.site.module == last.site.module:
            hidden += [value for value in step.outputs if value not in shadow.rows]
    return hidden


def _is_one_fused_node(catalog: Catalog, index: int) -> bool:
    """Say whether a tensor comes from a fused node, and no other node of its span computes floats."""
    if not catalog.items[catalog.family[index]].kind & _FUSED:
        return False
    inside, _ = catalog.span(index)
    nodes = set()
    for member in inside:
        item = catalog.items[member]
        computes_floats = not is_exact(item.dtype) and not item.kind & (Op.REARRANGES | Op.CONSTANT)
        if computes_floats and item.node:  # an input, such as an empty cache, has no node
            nodes.add(item.node)
    return len(nodes) == 1
