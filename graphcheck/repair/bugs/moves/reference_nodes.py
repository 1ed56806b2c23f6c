"""Copies the right nodes from the reference, where that is an ONNX file too."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import onnx_ir as ir
import torch

from graphcheck.graph.file import Graph
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.repair.bugs import ways
from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.surgery import Unfit
from graphcheck.tensors.convert import to_numpy


def moves(fault: Fault, reference: Graph, *, may_replace_all: bool) -> Iterator[Move]:
    """Yield a move that copies the nodes up to each target, and last one that copies them all."""
    for target in fault.targets:
        if _has_the_same_form(fault, target) or fault.finding.kind == "shape":
            inputs = _agreed_before(fault, target)
            outputs = {fault.graph_tensor(target).name: target}
            apply = functools.partial(_copy_nodes, fault, reference, inputs, outputs)
            what = f"took the nodes of {fault.place} from the reference"
            if target is not fault.nearest_target:
                what += f", up to {target.name}"
            yield Move("reference", what, apply)
    if may_replace_all:
        yield _copy_of_all_nodes(fault, reference)


def _copy_of_all_nodes(fault: Fault, reference: Graph) -> Move:
    if fault.sound:  # a file that raised has paired no output
        fault = fault.on_first_sample()
    seen = fault.seen
    inputs = {path: name for name, path in seen.candidate.feeding.paths.items()}
    outputs = {name: seen.case.tape.outputs[position] for position, name in seen.pairs.items()}
    apply = functools.partial(_copy_nodes, fault, reference, inputs, outputs)
    return Move("whole", "took all nodes from the reference", apply)


def _has_the_same_form(fault: Fault, value: Value) -> bool:
    """Say whether the file holds an aligned value in the reference's own shape and axis order."""
    return fault.graph_tensor(value).shape == value.shape and not fault.shadow.rows[value].partner.order


def _agreed_before(fault: Fault, target: Value) -> dict[str, str]:
    """Return the file's name for each of the reference's values that the copied nodes may start from."""
    target_name = fault.graph_tensor(target).name
    names = {}
    for value, row in fault.shadow.rows.items():
        if not value.dynamic or value.index >= target.index:
            continue
        is_right = row.verdict.passed and value is not fault.cause.value
        name = fault.graph_tensor(value).name
        if is_right and _has_the_same_form(fault, value) and name != target_name:
            names[value.name] = name
    return names


def _copy_nodes(
    fault: Fault, reference: Graph, inputs: Mapping[str, str], outputs: Mapping[str, Value], model: ir.Model
) -> Edited:
    """Return the graph with the reference's nodes between some of its values.

    Args:
        inputs: The file's name for each value to start from, by the reference's name.
        outputs: The reference's value for each one to compute, by the file's name.
    """
    forms = {}
    for value in fault.seen.case.tape.values:
        if value.name in inputs:
            numpy_dtype = to_numpy(torch.empty(0, dtype=value.dtype)).dtype
            forms[value.name] = (numpy_dtype, value.shape)
    wanted = [value.name for value in outputs.values()]
    if not all(name in reference.producer for name in wanted):
        raise Unfit("it lies in a branch or a loop of the reference")
    piece = ir.from_proto(reference.part(reference.needed(wanted, inputs), wanted, forms))
    ir.external_data.set_base_dir(piece.graph, reference.data_dir)

    right_outputs = dict(zip(outputs, Replay().get_all(outputs.values()), strict=True))
    module = fault.module.strip("/")
    model, replaced = ways.spliced(
        model, piece, inputs=inputs, outputs=right_outputs, module=module, tensors=fault.tensors
    )
    return Edited(model, replaced, last_position=max(value.index for value in outputs.values()))
