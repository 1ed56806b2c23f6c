"""Keeps onnxruntime's optimizer from a pattern, with the fewest nodes that compute nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from graphcheck.candidates.onnx.tapped import tapped_of
from graphcheck.errors import ProviderError
from graphcheck.precision import FP32
from graphcheck.repair import surgery
from graphcheck.repair.bugs.faults import Edited, Fault, Move
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.repair.workshop import Workshop
from graphcheck.runtime import tensor_files
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import difference
from graphcheck.verdict.excuses import TIGHT

Barrier = Callable[[Editor, ir.Value], ir.Value]

# The optimizer removes an Identity, and a sum with zero. It keeps these, and sees through each at times.
_BARRIERS: dict[str, Barrier] = {
    "Max": lambda edit, x: edit.add("Max", [x], x.name),
    "Reshape": lambda edit, x: edit.add("Reshape", [x, edit.add("Shape", [x], x.name)], x.name),
}
_INTEGER_MAX_OPSET = 12
_OVER_UNFUSED = 4  # the fusions that stay round in other places, which moves the outputs by as much again


def moves(fault: Fault, shop: Workshop) -> Iterator[Move]:
    for op in _BARRIERS:
        what = f"blocked the runtime's rewrite with a {op} node that changes no value"
        yield Move(f"block {op}", what, functools.partial(_blocked, fault, shop, op))


def _blocked(fault: Fault, shop: Workshop, op: str, model: ir.Model) -> Edited:
    graph, seen, barrier = fault.graph, fault.seen, _BARRIERS[op]
    kinds = "f" if op == "Max" and surgery.opset_of(model) < _INTEGER_MAX_OPSET else "fi"
    read = {name for node in graph.nodes for name in node.input}
    edges = [
        name
        for name, value in fault.tensors.items()
        if name in read and name in graph.varying and value.dtype.kind in kinds and value.dtype.itemsize > 1
    ]
    # A barrier on a constant is folded away, but for a dequantized weight, which the optimizer keeps so.
    edges += [
        n.output[0]
        for n in graph.nodes
        if n.op_type == "DequantizeLinear" and n.output[0] not in graph.varying
    ]

    def shift(names: list[str]) -> float:
        """How far the deployed outputs are from those of the graph as it is written."""
        shop.go_on()
        with shop.trying(_with(surgery.load(graph), names, barrier), seen.candidate) as candidate:
            try:
                return _distance(candidate.observe(seen.case).required(), fault)
            except ProviderError:  # so these do not help
                return math.inf

    before, least = shift([]), shift(edges)
    enough = max(_OVER_UNFUSED * least, FP32.gate * TIGHT * min(before, 1.0))
    if not enough < before:
        raise Unfit("the fault stays with every fusion blocked")
    names = fewest(edges, lambda some: shift(some) <= enough)
    nodes = [graph.producer[name].name if name in graph.producer else name for name in names]
    what = f"put a {op} that changes no value after {', '.join(nodes[:3])}{', ...' * (len(nodes) > 3)}"
    return Edited(_with(model, names, barrier), nodes, what=f"{what}, which blocks the runtime's rewrite")


def fewest(pool: list[str], works: Callable[[list[str]], bool], kept: tuple[str, ...] = ()) -> list[str]:
    """Return a part of `pool` that `works` beside those `kept`, with none to spare. The whole works."""
    if len(pool) < 2:
        return pool
    left, right = pool[: len(pool) // 2], pool[len(pool) // 2 :]
    for half in (left, right):
        if works([*kept, *half]):
            return fewest(half, works, kept)
    right = fewest(right, works, (*kept, *left))
    return [*fewest(left, works, (*kept, *right)), *right]


def _with(model: ir.Model, names: list[str], barrier: Barrier) -> ir.Model:
    edit = Editor(model)
    for value in map(edit.__getitem__, names):
        readers, blocked = tuple(value.uses()), barrier(edit, value)
        for node, position in readers:
            node.replace_input_with(position, blocked)
    return model


def _distance(outputs: Outputs, fault: Fault) -> float:
    seen, written = fault.seen, tapped_of(fault.seen).results()
    steady = [name for p, name in seen.pairs.items() if not seen.case.tape.outputs[p].random] or written
    found = [
        difference(written[name].read(), outputs[name].read()).error
        if name in written and written[name].shape == outputs[name].shape
        else math.inf
        for name in steady
    ]
    tensor_files.discard(outputs)
    return float(np.max(found, initial=0.0))
