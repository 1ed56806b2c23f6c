"""An ONNX reference has the right nodes already, so they are copied from it."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import onnx_ir as ir
import torch

from graphcheck.graph.file import Graph
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.repair.bugs import ways
from graphcheck.repair.bugs.faults import Edited, Fault, Move
from graphcheck.repair.surgery import Unfit
from graphcheck.tensors.convert import to_numpy


def moves(fault: Fault, reference: Graph, *, whole: bool) -> Iterator[Move]:
    rows, items = fault.shadow.rows, fault.shadow.catalog.items
    names = {value: items[row.partner.index].name for value, row in rows.items()}
    same = {
        v for v, row in rows.items() if items[row.partner.index].shape == v.shape and not row.partner.order
    }
    for target in (target for target in fault.targets if target in same or fault.finding.kind == "shape"):
        sound = (v for v in same if v.dynamic and v.index < target.index and rows[v].verdict.passed)
        roots = {v.name: names[v] for v in sound if v is not fault.cause.value and names[v] != names[target]}
        apply = functools.partial(_copied, fault, reference, roots, {names[target]: target})
        yield Move("reference", f"took the nodes of {fault.place} from the reference", apply)
    if whole:
        fault = fault.on_first_sample if fault.sound else fault  # a file that raised has paired no output
        roots = {path: name for name, path in fault.seen.candidate.feeding.paths.items()}
        outputs = fault.seen.case.tape.outputs
        results = {name: outputs[position] for position, name in fault.seen.pairs.items()}
        yield Move(
            "whole",
            "took all nodes from the reference",
            functools.partial(_copied, fault, reference, roots, results),
        )


def _copied(
    fault: Fault, graph: Graph, roots: dict[str, str], results: dict[str, Value], model: ir.Model
) -> Edited:
    tape = fault.seen.case.tape
    values, wanted = {v.name: v for v in tape.values if v.name in roots}, [v.name for v in results.values()]
    forms = {name: (to_numpy(torch.empty(0, dtype=v.dtype)).dtype, v.shape) for name, v in values.items()}
    if not all(name in graph.producer for name in wanted):
        raise Unfit("it lies in a branch or a loop of the reference")
    piece = ir.from_proto(graph.part(graph.needed(wanted, roots), wanted, forms))
    ir.external_data.set_base_dir(piece.graph, graph.data_dir)
    outputs = dict(zip(results, Replay().get_all(results.values()), strict=True))
    model, nodes = ways.spliced(
        model, piece, roots, outputs, fault.finding.modules[0].strip("/"), fault.tensors
    )
    return Edited(model, nodes, end=max(value.index for value in results.values()))
