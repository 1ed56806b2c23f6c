"""Keeps onnxruntime's optimizer from a pattern that it rewrites wrongly, by nodes that change no value.

The idea: a rewrite needs its nodes to be next to each other, so a barrier between two of them stops it. With
a barrier after every value, the graph runs as it is written. Most of those only cost speed, so they are
halved until none can be spared.

The invariant: the barriers that are still in question, together with those that are kept, always bring the
deployed outputs back to those of the graph as it is written.
"""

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
from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.repair.workshop import Workshop
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import difference
from graphcheck.verdict.excuses import TIGHT

# The optimizer removes an Identity, and a sum with zero. It keeps these, and sees through each at times.
_BARRIER_OPS = ("Max", "Reshape")
_INTEGER_MAX_OPSET = 12  # before it, Max takes only floats
_OVER_UNFUSED = 4  # the fusions that stay round in other places, which moves the outputs by as much again
_SHARE_OF_THE_FAULT = FP32.gate * TIGHT  # a shift that shrinks to so little of itself counts as gone
_MOST_NAMED = 3  # nodes in the sentence of the report, which lists them all beside it


def moves(fault: Fault, shop: Workshop) -> Iterator[Move]:
    """Yield a move for each kind of barrier."""
    for op in _BARRIER_OPS:
        what = f"blocked the runtime's rewrite with a {op} node that changes no value"
        yield Move(f"block {op}", what, functools.partial(_block_rewrite, fault, shop, op))


def fewest(pool: list[str], works: Callable[[list[str]], bool], kept: tuple[str, ...] = ()) -> list[str]:
    """Return a part of `pool` that `works` beside those `kept`, with none to spare. The whole must work."""
    if len(pool) < 2:
        return pool
    middle = len(pool) // 2
    left = pool[:middle]
    right = pool[middle:]
    for half in (left, right):
        if works([*kept, *half]):
            return fewest(half, works, kept)

    # Some of each half are needed, so each is cut down while the other is kept.
    needed_right = fewest(right, works, (*kept, *left))
    needed_left = fewest(left, works, (*kept, *needed_right))
    return [*needed_left, *needed_right]


def _block_rewrite(fault: Fault, shop: Workshop, op: str, model: ir.Model) -> Edited:
    """Return the graph with the fewest barriers of one op that stop the faulty rewrite."""
    places = _places_for_barriers(fault, op, surgery.opset_of(model))
    shift_with = functools.partial(_shift_with_barriers, fault, shop, op)
    unblocked_shift = shift_with([])
    least_shift = shift_with(places)
    allowed_shift = max(_OVER_UNFUSED * least_shift, _SHARE_OF_THE_FAULT * min(unblocked_shift, 1.0))
    if not allowed_shift < unblocked_shift:  # written this way round for a NaN
        raise Unfit("the fault stays with every fusion blocked")
    needed = fewest(places, lambda names: shift_with(names) <= allowed_shift)

    producers = fault.graph.producer
    nodes = [producers[name].name if name in producers else name for name in needed]
    listed = ", ".join(nodes[:_MOST_NAMED])
    if len(nodes) > _MOST_NAMED:
        listed += ", ..."
    what = f"put a {op} that changes no value after {listed}, which blocks the runtime's rewrite"
    return Edited(_with_barriers(model, needed, op), nodes, what=what)


def _places_for_barriers(fault: Fault, op: str, opset: int) -> list[str]:
    """Return the names of all values after which a barrier of this op can stand."""
    graph = fault.graph
    takes_integers = op != "Max" or opset >= _INTEGER_MAX_OPSET
    read_by_a_node: set[str] = set()
    for node in graph.nodes:
        read_by_a_node.update(node.input)

    places = []
    for name, tensor in fault.tensors.items():
        if name not in read_by_a_node or name not in graph.varying:
            continue
        op_takes_it = tensor.dtype.kind == "f" or (takes_integers and tensor.dtype.kind == "i")
        if op_takes_it and tensor.dtype.itemsize > 1:
            places.append(name)
    # A barrier on a constant is folded away, but for a dequantized weight, which the optimizer keeps so.
    for node in graph.nodes:
        if node.op_type == "DequantizeLinear" and node.output[0] not in graph.varying:
            places.append(node.output[0])
    return places


def _with_barriers(model: ir.Model, names: list[str], op: str) -> ir.Model:
    """Put a barrier between each of these values and all its readers, and return the model."""
    editor = Editor(model)
    for name in names:
        value = editor[name]
        readers = tuple(value.uses())
        operands = [value]
        if op == "Reshape":  # to its own shape
            operands.append(editor.add("Shape", [value], value.name))
        barrier = editor.add(op, operands, value.name)
        for node, position in readers:
            node.replace_input_with(position, barrier)
    return model


def _shift_with_barriers(fault: Fault, shop: Workshop, op: str, names: list[str]) -> float:
    """Return how far the deployed outputs are from those as written, with barriers after these values."""
    shop.check_time()
    model = _with_barriers(surgery.load(fault.graph), names, op)
    with shop.trying(model, fault.seen.candidate) as candidate:
        try:
            observation = candidate.observe(fault.seen.case)
            shift = _shift_from_written(observation.required(), fault)
        except ProviderError:  # so these barriers do not help
            return math.inf
        observation.discard()
        return shift


def _shift_from_written(deployed: Outputs, fault: Fault) -> float:
    """Return the largest error of an output against that of the graph as it is written."""
    seen = fault.seen
    written = tapped_of(seen).results()
    not_random = [
        name for position, name in seen.pairs.items() if not seen.case.tape.outputs[position].random
    ]
    errors = []
    for name in not_random or written:
        if name in written and written[name].shape == deployed[name].shape:
            errors.append(difference(written[name].read(), deployed[name].read()).error)
        else:
            errors.append(math.inf)
    return float(np.max(errors, initial=0.0))
