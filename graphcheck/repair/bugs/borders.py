"""Finds the graph's tensors for the arguments and the results of a module."""

from __future__ import annotations

import torch

from graphcheck.align.match.catalog import Partner
from graphcheck.graph.names import module_of
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.repair.bugs.faults import Fault
from graphcheck.tensors.metrics import difference, is_exact


def operand(fault: Fault, tensor: torch.Tensor) -> str | None:
    """Name the graph's tensor with these values. No fault lies before this one, so they agree."""
    array, shadow = sampling.plain(tensor), fault.shadow
    for _, partner in shadow.catalog.lookalikes(array, shadow.gate, constants=False):
        item = shadow.catalog.items[partner.index]
        alike = item.shape == array.shape and is_exact(item.dtype) == is_exact(array.dtype)
        if not (alike and item.name in fault.graph.varying):
            continue
        if difference(array, shadow.catalog.read(partner), masks=True).error <= shadow.gate:
            return item.name
    return None


def result(fault: Fault, value: Value, module: str, turn: int, calls: int) -> str | None:
    """Name the graph's tensor for a module's result. After a gross fault, the exporter's notes tell."""
    graph, row = fault.graph, fault.shadow.rows.get(value)
    inside = {n.name for n in graph.nodes if f"{module_of(n)}.".startswith(f"{module}.")}
    read = {*graph.outputs, *(name for n in graph.nodes if n.name not in inside for name in n.input)}
    read &= graph.varying
    made = (name for n in graph.nodes if n.name in inside for name in n.output if name in read)
    noted = [name for name in made if name in fault.tensors and fault.tensors[name].shape == value.shape]
    paired = _paired(fault, value)
    if len(noted) != calls or (row and row.sure and row.verdict.passed and paired in noted):
        return paired
    return noted[turn]


def _paired(fault: Fault, value: Value) -> str | None:
    """Name the graph's tensor for a result, right or wrong, or for a view of one."""
    shadow, row, made = fault.shadow, fault.cause.row, value
    if row and row.operand and row.operand[0] is value and fault.cause.shadow is shadow:
        return shadow.catalog.items[row.operand[1].index].name
    while made not in shadow.rows and made.step and made.step.moves and made.step.inputs:
        made = made.step.inputs[0]
    if made not in shadow.rows:
        return None
    catalog, own = shadow.catalog, shadow.rows[made].partner
    if (tensor := Replay(shadow.given).get(value)) is not None:
        array = sampling.plain(tensor)
        for index in catalog.members[catalog.family[own.index]]:
            alike = catalog.items[index].shape == array.shape == value.shape and catalog.readable(index)
            if alike and not difference(array, catalog.read(Partner(index, array.shape))).error:
                return catalog.items[index].name
    return catalog.items[own.index].name if made is value and fault.finding.kind != "value" else None
