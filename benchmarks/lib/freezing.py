"""Edits that are right on the sample and wrong at other sizes or values, and look-alikes that stay right.

They are what a trace does to a model: it keeps a size, a value or a branch as the sample had it.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random

import numpy as np
import onnx
import plain
import random_models
from graph_edits import NoPlace, among, append, computing_nodes, constant, fresh_name, pick
from onnx import GraphProto, NodeProto, helper, numpy_helper

_TO_THE_END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Traced:
    """What the correct graph computes on the sample."""

    original: random_models.Original
    values: dict[str, np.ndarray]  # of every tensor
    moving_axes: dict[str, list[int]]  # of each, the axes whose size follows a dynamic one


def trace(original: random_models.Original) -> Traced:
    """Run the correct graph on the sample, and at a larger size, to see which axes move."""
    tapped = copy.deepcopy(original.graph)
    names = [name for node in tapped.graph.node for name in node.output]
    tapped.graph.ClearField("output")
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in tapped.graph.initializer}
    session = plain.open_session(tapped.SerializeToString())

    def run(inputs: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
        feeds = {port.name: x for port, x in zip(tapped.graph.input, inputs, strict=False)}
        return stored | feeds | dict(zip(names, session.run(names, feeds), strict=True))

    values = run(x.numpy() for x in original.inputs)
    larger = [size + (axis in original.dynamic_axes) for axis, size in enumerate(original.model.shape)]
    moving_axes = {}
    for name, other in run(np.ones(larger, np.float32) for _ in original.inputs).items():
        shape = values[name].shape
        moving_axes[name] = [axis for axis, size in enumerate(other.shape) if size != shape[axis]]
    return Traced(original, values, moving_axes)


Freezing = Callable[[GraphProto, Random, Traced], None]
HARMFUL: dict[str, Freezing] = {}
HARMLESS: dict[str, Freezing] = {}


def _sizes(*sizes: int) -> np.ndarray:
    return np.array(sizes, np.int64)


def _moving_axes(graph: GraphProto, traced: Traced) -> list[tuple[str, int]]:
    """List each computed float tensor's axes that follow a dynamic one, as its name and the axis."""
    names = [node.output[0] for node in computing_nodes(graph)]
    return [(name, axis) for name in names for axis in traced.moving_axes[name]]


def _fold(node: NodeProto, traced: Traced) -> None:
    """Put the sample's result in a node's place."""
    value = numpy_helper.from_array(traced.values[node.output[0]])
    node.CopyFrom(helper.make_node("Constant", [], node.output[:1], node.name, value=value))


def _drop_unread_nodes(graph: GraphProto) -> None:
    """As an exporter does, so that no trace of what was frozen is left."""
    read = {port.name for port in graph.output}
    for index in reversed(range(len(graph.node))):
        if read.intersection(graph.node[index].output):
            read.update(graph.node[index].input)
        else:
            del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:
            del graph.initializer[index]


def _forget_output_shapes(graph: GraphProto) -> None:
    """Leave each output its rank alone, so that the declaration neither gives a fault away nor lies."""
    for port in graph.output:
        for dim in port.type.tensor_type.shape.dim:
            dim.Clear()


def _value_readers(graph: GraphProto, name: str) -> list[NodeProto]:
    return [node for node in graph.node if name in node.input and node.op_type != "Shape"]


def _read_the_sample(graph: GraphProto, readers: Iterable[NodeProto], name: str, traced: Traced) -> None:
    frozen = constant(graph, traced.values[name])
    for node in readers:
        node.input[:] = [frozen if operand == name else operand for operand in node.input]


def _branch(graph: GraphProto, rng: Random, traced: Traced) -> NodeProto:
    """Return a Where that takes one of its sides as a whole."""
    wheres = (node for node in graph.node if node.op_type == "Where")
    return pick(rng, (node for node in wheres if traced.values[node.input[0]].ndim == 0))


def _insert_before(graph: GraphProto, node: NodeProto, op: str, operand: str) -> str:
    """Compute one more op just before a node, and return the name of its result."""
    name = fresh_name(graph)
    graph.node.insert(list(graph.node).index(node), helper.make_node(op, [operand], [name]))
    return name


@among(HARMFUL)
def frozen_shape(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """A size that the model reads, for a mask, a divisor or a range, stays the sample's."""
    shapes = (node for node in graph.node if node.op_type == "Shape")
    _fold(pick(rng, (node for node in shapes if traced.moving_axes[node.input[0]])), traced)
    _drop_unread_nodes(graph)


@among(HARMFUL)
def size_frozen_in_reshape(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """It raises at another size; or, where another axis takes the rest, it regroups the elements."""
    name, axis = pick(rng, _moving_axes(graph, traced))
    shape = _sizes(*traced.values[name].shape)
    others = [other for other in traced.moving_axes[name] if other != axis]
    if others:
        shape[others] = 0  # as it comes
        shape[rng.choice(others)] = rng.choice((0, -1))
    append(graph, name, "Reshape", shape)


@among(HARMFUL)
def size_frozen_in_slice(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """Only a larger size shows it."""
    name, axis = pick(rng, _moving_axes(graph, traced))
    append(graph, name, "Slice", _sizes(0), _sizes(traced.values[name].shape[axis]), _sizes(axis))


@among(HARMFUL)
def size_frozen_in_expand(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """A size of 1 is repeated in silence, and any other raises."""
    places = _moving_axes(graph, traced)
    name, axis = pick(rng, ((name, axis) for name, axis in places if traced.values[name].shape[axis] > 1))
    shape = np.ones(traced.values[name].ndim, np.int64)
    shape[axis] = traced.values[name].shape[axis]
    append(graph, name, "Expand", shape)


@among(HARMFUL)
def right_for_one_item(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """Where the sample has one item, the graph mixes several up, and keeps their shape."""
    places = _moving_axes(graph, traced)
    name, axis = pick(rng, ((name, axis) for name, axis in places if traced.values[name].shape[axis] == 1))
    reversal = ("Slice", _sizes(-1), _sizes(-_TO_THE_END), _sizes(axis), _sizes(-1))
    append(graph, name, *rng.choice((reversal, ("CumSum", np.int64(axis)))))


@among(HARMFUL)
def static_trace_declared_dynamic(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """Every size that the model reads is the sample's, and somebody edits the inputs' declaration."""
    original = traced.original
    shapes = [node for node in graph.node if node.op_type == "Shape"]
    axis = pick(rng, (axis for axis in original.model.varying_axes if axis not in original.dynamic_axes))
    for node in shapes:
        _fold(node, traced)
    for port in graph.input:
        port.type.tensor_type.shape.dim[axis].dim_param = random_models.axis_name(axis)
    _forget_output_shapes(graph)


@among(HARMFUL)
def input_frozen_and_dropped(graph: GraphProto, rng: Random, traced: Traced) -> None:
    if len(graph.input) == 1:
        raise NoPlace
    port = rng.choice(graph.input)
    _read_the_sample(graph, graph.node, port.name, traced)
    graph.input.remove(port)


@among(HARMFUL)
def input_frozen_and_kept(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """The file still asks for it, and reads its shape at most."""
    name = rng.choice(graph.input).name
    _read_the_sample(graph, _value_readers(graph, name), name, traced)


@among(HARMFUL)
def input_frozen_on_one_path(graph: GraphProto, rng: Random, traced: Traced) -> None:
    name = pick(rng, (port.name for port in graph.input if len(_value_readers(graph, port.name)) > 1))
    _read_the_sample(graph, [rng.choice(_value_readers(graph, name))], name, traced)


@among(HARMFUL)
def frozen_result(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """As after a detour through `.item()` or numpy."""
    _fold(pick(rng, computing_nodes(graph)), traced)
    _drop_unread_nodes(graph)


@among(HARMFUL)
def frozen_branch(graph: GraphProto, rng: Random, traced: Traced) -> None:
    node = _branch(graph, rng, traced)
    condition, then, otherwise = node.input
    taken = then if traced.values[condition] else otherwise
    node.CopyFrom(helper.make_node("Identity", [taken], node.output, node.name))
    _drop_unread_nodes(graph)


@among(HARMLESS)
def sizes_read_at_run_time(graph: GraphProto, rng: Random, traced: Traced) -> None:
    name, _ = pick(rng, _moving_axes(graph, traced))
    node = append(graph, name, rng.choice(("Reshape", "Expand")))
    node.input.append(_insert_before(graph, node, "Shape", node.input[0]))


@among(HARMLESS)
def constants_that_fit_any_size(graph: GraphProto, rng: Random, traced: Traced) -> None:
    name, axis = pick(rng, _moving_axes(graph, traced))
    kept, single = _sizes(*traced.values[name].shape), _sizes(*traced.values[name].shape)
    kept[traced.moving_axes[name]] = 0
    kept[axis] = rng.choice((0, -1))
    single[traced.moving_axes[name]] = 1
    whole = ("Slice", _sizes(0), _sizes(_TO_THE_END), _sizes(axis))
    append(graph, name, *rng.choice((("Reshape", kept), ("Expand", single), whole)))


@among(HARMLESS)
def static_size_in_slice(graph: GraphProto, rng: Random, traced: Traced) -> None:
    name = pick(rng, computing_nodes(graph)).output[0]
    shape = traced.values[name].shape
    axis = pick(rng, (axis for axis in range(len(shape)) if axis not in traced.moving_axes[name]))
    append(graph, name, "Slice", _sizes(0), _sizes(shape[axis]), _sizes(axis))


@among(HARMLESS)
def sizes_frozen_and_declared(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """The file is as frozen as a harmful one, and says so."""
    name, _ = pick(rng, _moving_axes(graph, traced))
    for node in graph.node:
        if node.op_type == "Shape":
            _fold(node, traced)
    append(graph, name, "Reshape", _sizes(*traced.values[name].shape))
    for port in (*graph.input, *graph.output):
        kind = port.type.tensor_type.elem_type
        port.type.CopyFrom(helper.make_tensor_type_proto(kind, traced.values[port.name].shape))


@among(HARMLESS)
def axes_named_otherwise(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """Each input gets a name of its own for an axis that they share, or none."""
    axis = pick(rng, traced.original.dynamic_axes)
    nameless = rng.random() < 0.5
    for index, port in enumerate(graph.input):
        dim = port.type.tensor_type.shape.dim[axis]
        dim.Clear()
        if not nameless:
            dim.dim_param = f"s{index}"
    _forget_output_shapes(graph)


@among(HARMLESS)
def unread_input_kept(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """The file ignores an input, as the model does."""
    if not traced.original.model.takes_spare:
        raise NoPlace
    name = random_models.INPUT_NAMES[len(graph.input)]
    graph.input.append(helper.make_value_info(name, graph.input[0].type))


@among(HARMLESS)
def stored_values_folded(graph: GraphProto, rng: Random, traced: Traced) -> None:
    """A result that no input reaches becomes a constant."""
    live = {port.name for port in graph.input}
    foldable = []
    for node in graph.node:
        if live.intersection(node.input):
            live.update(node.output)
        elif node.op_type != "Constant":
            foldable.append(node)
    _fold(pick(rng, foldable), traced)
    _drop_unread_nodes(graph)


@among(HARMLESS)
def branch_turned_round(graph: GraphProto, rng: Random, traced: Traced) -> None:
    node = _branch(graph, rng, traced)
    condition, then, otherwise = node.input
    node.input[:] = [_insert_before(graph, node, "Not", condition), otherwise, then]
