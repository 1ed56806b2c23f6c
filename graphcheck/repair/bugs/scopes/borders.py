"""Finds the graph's tensors for the arguments and the results of a module.

An argument comes before the fault, so its values find it. A result may be so wrong that its values say
nothing. Then the modules that the exporter noted for the nodes tell where the module ends.
"""

from __future__ import annotations

import torch

from graphcheck.align.match.partner import Partner
from graphcheck.graph.names import module_of
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.repair.bugs.fault import Fault
from graphcheck.tensors.metrics import difference, is_exact


def lies_in(path: str, module: str) -> bool:
    """Say whether a path is that of a module, or of one of its submodules."""
    return f"{path}.".startswith(f"{module}.")


def name_of_argument(fault: Fault, tensor: torch.Tensor) -> str | None:
    """Return the name of the graph's tensor with these values. No fault lies before it, so they agree."""
    array = sampling.plain(tensor)
    catalog = fault.shadow.catalog
    gate = fault.shadow.gate
    for _, partner in catalog.lookalikes(array, gate, constants=False):
        lookalike = catalog.items[partner.index]
        has_the_form = lookalike.shape == array.shape and is_exact(lookalike.dtype) == is_exact(array.dtype)
        if not (has_the_form and lookalike.name in fault.graph.varying):
            continue
        if difference(array, catalog.read(partner), masks=True).error <= gate:
            return lookalike.name
    return None


def name_of_result(fault: Fault, value: Value, module: str, *, turn: int, turns: int) -> str | None:
    """Return the name of the graph's tensor for a result of one of a module's `turns` calls."""
    noted = _leaving_module(fault, module, value.shape)
    aligned = _name_by_alignment(fault, value)
    if len(noted) != turns:  # so the notes do not say which tensor is of which call
        return aligned
    row = fault.shadow.rows.get(value)
    is_surely_right = row is not None and row.sure and row.verdict.passed
    if is_surely_right and aligned in noted:
        return aligned
    return noted[turn]


def _leaving_module(fault: Fault, module: str, shape: tuple[int, ...]) -> list[str]:
    """Return the varying tensors of a shape that a module's nodes make, and that are read outside it."""
    graph = fault.graph
    made_inside: list[str] = []
    read_outside = set(graph.outputs)
    for node in graph.nodes:
        noted = module_of(node)
        if noted is not None and lies_in(noted, module):
            made_inside += node.output
        else:
            read_outside.update(node.input)

    names = []
    for name in made_inside:
        is_handed_on = name in read_outside and name in graph.varying
        if is_handed_on and name in fault.tensors and fault.tensors[name].shape == shape:
            names.append(name)
    return names


def _name_by_alignment(fault: Fault, value: Value) -> str | None:
    """Return the name of the graph's tensor for a result, right or wrong, or for a view of one."""
    shadow = fault.shadow
    faulty_row = fault.cause.row
    if faulty_row and faulty_row.operand and fault.cause.shadow is shadow:
        operand, wrong_partner = faulty_row.operand
        if operand is value:
            return shadow.catalog.items[wrong_partner.index].name

    origin = value
    while origin not in shadow.rows and origin.step and origin.step.moves and origin.step.inputs:
        origin = origin.step.inputs[0]
    if origin not in shadow.rows:
        return None
    view = _name_of_equal_view(fault, value, shadow.rows[origin].partner)
    if view is not None:
        return view
    if (
        origin is value and fault.finding.kind != "value"
    ):  # such as a wrong shape, with which no view is equal
        return fault.graph_tensor(value).name
    return None


def _name_of_equal_view(fault: Fault, value: Value, partner: Partner) -> str | None:
    """Return the name of the tensor in a partner's family that has exactly a value's shape and elements."""
    catalog = fault.shadow.catalog
    tensor = Replay(fault.shadow.given).get(value)
    if tensor is None:
        return None
    array = sampling.plain(tensor)
    for index in catalog.members[catalog.family[partner.index]]:
        has_the_shape = catalog.items[index].shape == array.shape == value.shape
        if not (has_the_shape and catalog.readable(index)):
            continue
        if difference(array, catalog.read(Partner(index, array.shape))).error == 0:
            return catalog.items[index].name
    return None
