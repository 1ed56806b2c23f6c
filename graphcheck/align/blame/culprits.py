"""Describes a failing row: where in the model its fault is, which nodes have it, and what differs.

A row fails in one of three ways, and each puts the culprit in another place.

- A step of its span computes something else. This is the usual case, and the likeliest step is blamed.
- The candidate reads the wrong tensor, one that is right for another value. The reader is blamed.
- The candidate changes a right result before it is read. The module that holds the extra nodes is blamed.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from graphcheck.align.blame import extra_nodes
from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.findings import MOST_MODULES, leading_modules, modules_of, nodes_of
from graphcheck.align.blame.shapes import unflattened
from graphcheck.align.blame.span_steps import (
    busy_steps,
    is_claimed_earlier,
    lacks_a_node,
    likeliest_first,
    suspects_of,
)
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference.tape import Site, Step, Value, descendants
from graphcheck.results import Detail, Finding
from graphcheck.tensors.metrics import difference, nonfinite_detail, worst_element
from graphcheck.tensors.trace import Op

_MOST_UNSURE_NODES = 8  # an unconfirmed span runs to the end of the graph, and only its start tells
_MOST_MAKERS = MOST_MODULES - 1  # of a result that the candidate changes, which leaves room for its reader


class _Culprit(NamedTuple):
    """Where in the model a fault is. Both lists have the likeliest first."""

    modules: list[str]
    sites: list[Site]
    op: str | None
    detail: str | None = None

    @property
    def site(self) -> Site:
        """The likeliest site whose source file is known."""
        for site in self.sites:
            if site.file:
                return site
        return Site()


def cause_of(shadow: Shadow, row: Row) -> Cause:
    """Return the cause that a failing row shows."""
    value, partner = row.operand or (row.value, row.partner)
    catalog = shadow.catalog
    culprit = _find_culprit(shadow, row, value, partner)
    is_training = _has_a_training_node(shadow, row)
    finding = Finding(
        modules=leading_modules(culprit.modules),
        op=culprit.op,
        source=culprit.site.source,
        nodes=_blamed_nodes(shadow, row, value, partner),
        kind=row.kind,
        error=row.verdict.error,
        limit=row.verdict.limit,
        provider=catalog.items[partner.index].provider,
        detail=_most_telling_detail(shadow, row, culprit, is_training=is_training),
        code=culprit.site.code,
        torch_code=culprit.site.torch_code,
    )
    return _with_difference(Cause(finding, shadow, value, partner, row, training=is_training))


def _find_culprit(shadow: Shadow, row: Row, value: Value, partner: Partner) -> _Culprit:
    """Return where the fault is, given the pair at which the two sides part: the row's, or an operand's."""
    misread = _misread_operand(shadow, row)
    if misread:
        return _wrong_reader(shadow, row, *misread)
    operand_was_right = row.operand is not None and value in shadow.rows
    if operand_was_right:
        return _changed_on_the_way(shadow, row, value)

    steps = suspects_of(shadow, row)
    if steps:
        return _culprit_among(steps)
    # The reference only hands a value on here, as from its last layer to an output.
    if row.operand or value.step is None:
        return _changed_on_the_way(shadow, row, value)
    return _changed_on_the_way(shadow, row, value.step.inputs[0])


def _culprit_among(steps: list[Step], detail: str | None = None) -> _Culprit:
    return _Culprit(modules_of(steps), [step.site for step in steps], steps[0].op, detail)


def _misread_operand(shadow: Shadow, row: Row) -> tuple[Value, str] | None:
    """Return a right operand, and the name of another value's partner that the candidate took for it.

    What the reference computes from the operand only after this row does not count: that was done too early.
    """
    if row.operand is None:
        return None
    operand, partner = row.operand
    while operand not in shadow.rows:
        step = operand.step
        if step is None or not (step.moves and step.inputs) or step.inputs[0].size != operand.size:
            return None
        operand = step.inputs[0]

    catalog = shadow.catalog
    family = catalog.family[partner.index]
    holders = catalog.claims.get(family, ())
    computed_later = {value for value in descendants(operand) if value.index >= row.value.index}
    if holders and {operand, *computed_later}.isdisjoint(holders):
        return operand, catalog.items[family].name
    return None


def _wrong_reader(shadow: Shadow, row: Row, operand: Value, taken: str) -> _Culprit:
    """Blame the step that reads an operand, for which the candidate reads the tensor named `taken`."""
    catalog = shadow.catalog
    span = busy_steps(shadow, row.value)
    readers = [step for step in span if operand in step.inputs]
    steps = readers or span or busy_steps(shadow, operand) or operand.users[:1]
    right = catalog.items[shadow.rows[operand].partner.index].name
    return _culprit_among(steps, f"the {catalog.trace.noun} takes {taken} here, in place of {right}")


def _changed_on_the_way(shadow: Shadow, row: Row, changed: Value) -> _Culprit:
    """Blame the modules between a value and its reader, then those that made it, and last the reader."""
    holders = extra_nodes.holders_of(shadow, changed, row)
    makers = likeliest_first(busy_steps(shadow, changed))
    readers = [step for step in busy_steps(shadow, row.value) if step.outputs[0].dynamic][:1]
    if readers and not holders and _is_read_unchanged_elsewhere(shadow, row, changed):
        noun = shadow.catalog.trace.noun
        detail = f"the {noun} changes an input of this op, though other ops get that tensor unchanged"
        return _culprit_among(likeliest_first(busy_steps(shadow, row.value))[:1] + makers, detail)

    modules = [site.module for site in holders]
    modules += modules_of(makers)[:_MOST_MAKERS]
    modules += modules_of(readers)
    noun = shadow.catalog.trace.noun
    return _Culprit(
        modules=modules or [""],
        sites=holders + [step.site for step in makers + readers],
        op=makers[0].op if makers and not holders else None,
        detail=f"the {noun} changes this result before it is used, and the reference does not",
    )


def _is_read_unchanged_elsewhere(shadow: Shadow, row: Row, value: Value) -> bool:
    """Say whether the same layer of another block reads a value and agrees, as each attention does a mask."""
    if row.value.step is None:
        return False
    line = row.value.step.site.running_line, row.value.step.op
    for other in shadow.rows.values():
        step = other.value.step
        is_like_it = step is not None and (step.site.running_line, step.op) == line
        if is_like_it and other.verdict.passed and value in shadow.operands(other.value):
            return True
    return False


def _has_a_training_node(shadow: Shadow, row: Row) -> bool:
    """Say whether a row's nodes are in training mode. A norm that standardizes a weight is so on purpose."""
    catalog = shadow.catalog
    for index in catalog.span(row.partner.index).inside:
        kind = catalog.items[index].kind
        if Op.TRAINING in kind and (Op.DRAWS in kind or catalog.from_inputs[index] or not catalog.has_graph):
            return True
    return False


def _most_telling_detail(shadow: Shadow, row: Row, culprit: _Culprit, *, is_training: bool) -> str | None:
    """Return the one remark on a fault that helps the user most, if there is any."""
    noun = shadow.catalog.trace.noun
    if lacks_a_node(shadow, row):
        return f"the {noun} has no node for this step"
    if is_training:
        return f"a node of the {noun} is in training mode here; call eval() before the export"
    if not row.sure and len(set(culprit.modules)) > MOST_MODULES:
        return "nothing agrees after this point, so later layers were not checked"
    return culprit.detail


def _blamed_nodes(shadow: Shadow, row: Row, value: Value, partner: Partner) -> list[str]:
    """Name the candidate's nodes that have the fault."""
    catalog = shadow.catalog
    if lacks_a_node(shadow, row):
        return []
    if _misread_operand(shadow, row) or is_claimed_earlier(shadow, value, partner):
        nodes = nodes_of(shadow, row.partner)  # the nodes that made `partner` belong to another row
    else:
        nodes = nodes_of(shadow, partner)
    if not nodes:  # a folded constant has no node, so its first reader is named
        nodes = catalog.nodes(catalog.children[partner.index][:1])
    return nodes if row.sure else nodes[:_MOST_UNSURE_NODES]


def _with_difference(cause: Cause) -> Cause:
    """Return a cause with the kind of its difference, and its worst element, filled in."""
    assert cause.shadow and cause.value and cause.partner and cause.row
    catalog = cause.shadow.catalog
    row = cause.row
    item = catalog.items[cause.partner.index]

    arrays = cause.arrays()
    if arrays is None or arrays[0].shape != arrays[1].shape:
        shapes = _shape_detail(item.shape, cause.value.shape, arrays, catalog.trace.noun)
        return cause.but(kind="shape", error=math.inf, detail=cause.finding.detail or shapes)
    if row.kind == "distribution":
        return cause.but(detail=_distribution_detail(row, catalog.trace.noun))

    expected, actual = unflattened(cause.value, *arrays)
    measured = difference(expected, actual, masks=True)
    cause = cause.but(worst=worst_element(expected, actual))
    if row.operand:  # the row's own error is that of the operand's reader
        cause = cause.but(error=measured.error)

    if measured.nonfinite:
        return cause.but(kind="nonfinite", detail=nonfinite_detail(expected, actual))
    if _is_too_narrow(item.dtype, expected):
        return cause.but(kind="dtype", detail=Detail.contrasting("dtype", item.dtype, expected.dtype))
    return cause


def _shape_detail(
    actual: tuple[int, ...],
    recorded: tuple[int, ...],
    arrays: tuple[np.ndarray, np.ndarray] | None,
    noun: str,
) -> str:
    """Say how shapes differ. Those of the two runs may be equal, where only the operands' are not."""
    if actual != recorded:
        return Detail.contrasting("shape", list(actual), list(recorded))
    if arrays is None:
        return f"the reference cannot run this op on the operands that the {noun} has here"
    expected, arranged = arrays
    shapes = Detail.contrasting("shape", list(arranged.shape), list(expected.shape))
    return shapes.adding(f"both are computed from the {noun}'s operands")


def _distribution_detail(row: Row, noun: str) -> str:
    """Say how random draws differ. A row has no limit where the candidate has no draws to test."""
    if row.verdict.limit:
        return "the random draws follow another distribution"
    return f"the reference draws random numbers here, and the {noun} does not"


def _is_too_narrow(dtype: np.dtype, expected: np.ndarray) -> bool:
    """Say whether an integer type cannot hold some of the reference's integers."""
    are_integers = dtype.kind in "iu" and expected.dtype.kind in "iu"
    return are_integers and not np.array_equal(expected.astype(dtype), expected)
