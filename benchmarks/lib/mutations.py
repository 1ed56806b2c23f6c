"""Edits of a graph's weights, nodes and interface: harmful ones, and harmless ones that look like them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import numpy as np
import onnx
from graph_edits import (
    among,
    append,
    computing_nodes,
    constant,
    float_shapes,
    fresh_name,
    pick,
    port_names,
    rename,
)
from onnx import GraphProto, TensorProto, helper, numpy_helper

_SIZES = (0.003, 0.01, 0.05, 0.3, 1.0)  # of a change in values; the least is just over the oracle's band
_LIKE = (
    ("Relu", "Tanh", "Sigmoid", "Erf", "Elu", "LeakyRelu", "HardSwish", "Softsign"),
    ("Add", "Sub", "Mul", "Div", "Max", "Min"),
    ("Softmax", "LogSoftmax", "Hardmax"),
    ("ArgMax", "ArgMin"),
    ("Greater", "Less"),
    ("ReduceMean", "ReduceMax", "ReduceL2"),
)
_ATTRIBUTES: dict[str, Callable[[Any], Any]] = {
    "alpha": lambda old: old * 1.1,
    "beta": lambda old: old * 0.9,
    "epsilon": lambda old: old * 1000,
    "axis": lambda old: old - 1,
    "axes": lambda old: [axis + 1 for axis in old],
    "perm": lambda old: sorted(old),
    "pads": lambda old: [old[0] + old[2], old[1], 0, old[3]],
    "keepdims": lambda old: 1 - old,
    "transB": lambda old: 1 - old,
    "count_include_pad": lambda old: 1 - old,
}

Mutation = Callable[[GraphProto, Random], None]
HARMFUL: dict[str, Mutation] = {}
HARMLESS: dict[str, Mutation] = {}


def _two(rng: Random, ports: Sequence[Any]) -> tuple[Any, Any]:
    return pick(rng, itertools.combinations(ports, 2))


def _exchange(first: Any, second: Any) -> None:
    kept = copy.deepcopy(first)
    first.CopyFrom(second)
    second.CopyFrom(kept)


def _edit(graph: GraphProto, rng: Random, ranks: range, change: Callable[[np.ndarray], Any]) -> None:
    """Change one stored float tensor of such a rank."""
    stored = [*graph.initializer, *(node.attribute[0].t for node in graph.node if node.op_type == "Constant")]
    tensor = pick(rng, (t for t in stored if t.data_type == TensorProto.FLOAT and len(t.dims) in ranks))
    changed = np.asarray(change(numpy_helper.to_array(tensor)), np.float32)
    tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))


def _noise(rng: Random, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(rng.getrandbits(32)).normal(0, rng.choice(_SIZES), shape)


def _one_of(rng: Random, count: int) -> np.ndarray:
    return np.arange(count) == rng.randrange(count)


@among(HARMFUL)
def weights(graph: GraphProto, rng: Random) -> None:
    _edit(graph, rng, range(2, 5), lambda w: w * (1 + _noise(rng, rng.choice(((), w.shape)))))


@among(HARMFUL)
def one_weight(graph: GraphProto, rng: Random) -> None:
    _edit(graph, rng, range(1, 5), lambda w: w + _one_of(rng, w.size).reshape(w.shape) * rng.choice(_SIZES))


@among(HARMFUL)
def weights_in_another_order(graph: GraphProto, rng: Random) -> None:
    _edit(graph, rng, range(1, 5), lambda w: rng.choice((w[::-1], w[..., ::-1], w.T.reshape(w.shape))))


@among(HARMFUL)
def bias(graph: GraphProto, rng: Random) -> None:
    _edit(
        graph, rng, range(1, 2), lambda b: rng.choice((b * 0, b + _noise(rng, ()), b + _noise(rng, b.shape)))
    )


@among(HARMFUL)
def scalar(graph: GraphProto, rng: Random) -> None:
    _edit(graph, rng, range(1), lambda c: rng.choice((c * (1 + rng.choice(_SIZES)), c + 0.1, c * 1e-5, -c)))


@among(HARMFUL)
def one_channel(graph: GraphProto, rng: Random) -> None:
    forms = float_shapes(graph)
    name = pick(rng, (node.output[0] for node in computing_nodes(graph) if any(forms[node.output[0]])))
    shape = forms[name]
    axis = rng.choice([axis for axis, size in enumerate(shape) if size])
    factors = np.where(_one_of(rng, shape[axis]), rng.choice((0, -1, 1 + rng.choice(_SIZES))), 1)
    append(graph, name, "Mul", factors.astype(np.float32).reshape(-1, *[1] * (len(shape) - axis - 1)))


@among(HARMFUL)
def attribute(graph: GraphProto, rng: Random) -> None:
    old = pick(rng, (each for node in graph.node for each in node.attribute if each.name in _ATTRIBUTES))
    old.CopyFrom(helper.make_attribute(old.name, _ATTRIBUTES[old.name](helper.get_attribute_value(old))))


@among(HARMFUL)
def op_type(graph: GraphProto, rng: Random) -> None:
    node, like = pick(rng, ((node, like) for node in graph.node for like in _LIKE if node.op_type in like))
    node.op_type = rng.choice([op for op in like if op != node.op_type])
    if like is _LIKE[0]:
        node.ClearField("attribute")


@among(HARMFUL)
def dropped_node(graph: GraphProto, rng: Random) -> None:
    forms, ports = float_shapes(graph), port_names(graph)
    places = (
        (n, name) for n in computing_nodes(graph) for name in n.input if forms.get(name) == forms[n.output[0]]
    )
    node, source = pick(rng, places)
    if (name := node.output[0]) in ports:
        node.CopyFrom(helper.make_node("Identity", [source], [name]))
    else:
        graph.node.remove(node)
        rename(graph, {name: source})


@among(HARMFUL)
def inserted_node(graph: GraphProto, rng: Random) -> None:
    size = np.float32(rng.choice(_SIZES))
    steps = [("Relu",), ("Sigmoid",), ("Tanh",), ("Neg",), ("Abs",), ("Softmax",), ("Round",), ("Sqrt",)]
    steps += [("Add", size), ("Mul", np.float32(1 + size)), ("Clip", np.float32(-2), np.float32(2))]
    append(graph, pick(rng, computing_nodes(graph)).output[0], *rng.choice(steps))


@among(HARMFUL)
def rewired_operand(graph: GraphProto, rng: Random) -> None:
    forms = float_shapes(graph)
    order = list(forms)
    places = (
        (node, at, other)
        for node in computing_nodes(graph)
        for at, name in enumerate(node.input)
        for other in order[: order.index(node.output[0])]
        if other != name and forms[other] == forms.get(name)
    )
    node, at, other = pick(rng, places)
    node.input[at] = other


@among(HARMFUL)
def swapped_operands(graph: GraphProto, rng: Random) -> None:
    node = pick(rng, (node for node in computing_nodes(graph) if node.op_type in ("Sub", "Div", "Concat")))
    node.input.reverse()


@among(HARMFUL)
def dropout_left_on(graph: GraphProto, rng: Random) -> None:
    name, ratio = pick(rng, computing_nodes(graph)).output[0], np.float32(rng.choice((0.02, 0.1, 0.5)))
    append(graph, name, "Dropout", ratio, np.True_, seed=rng.getrandbits(16))
    if rng.random() < 0.7:  # onnxruntime's optimizer deletes a Dropout whose mask nothing reads
        next(node for node in graph.node if name in node.output).output.append(mask := fresh_name(graph))
        graph.node.append(helper.make_node("Not", [mask], [fresh_name(graph)]))


@among(HARMFUL)
def swapped_output_values(graph: GraphProto, rng: Random) -> None:
    """Names and order stay, and each holds the other's tensor."""
    first, second = _two(rng, graph.output)
    rename(graph, {first.name: second.name, second.name: first.name})
    _exchange(first, second)


@among(HARMFUL)
def swapped_output_names(graph: GraphProto, rng: Random) -> None:
    first, second = _two(rng, graph.output)
    rename(graph, {first.name: second.name, second.name: first.name})


@among(HARMFUL)
def dropped_output(graph: GraphProto, rng: Random) -> None:
    graph.output.remove(rng.choice(_two(rng, graph.output)))


@among(HARMFUL)
def repeated_output(graph: GraphProto, rng: Random) -> None:
    """One output holds a copy of another."""
    kept, lost = rng.sample(_two(rng, graph.output), 2)
    name = lost.name
    rename(graph, {name: fresh_name(graph)})
    graph.node.append(helper.make_node("Identity", [kept.name], [name]))
    lost.CopyFrom(helper.make_value_info(name, kept.type))


@among(HARMFUL)
def intermediate_among_outputs(graph: GraphProto, rng: Random) -> None:
    """It pushes an output back by one place, or takes its place."""
    at = rng.randrange(len(graph.output))
    graph.output.insert(at, _intermediate(graph, rng))
    if rng.random() < 0.5:
        del graph.output[at + 1]


@among(HARMFUL)
def reshaped_output(graph: GraphProto, rng: Random) -> None:
    port = rng.choice(graph.output)
    first, last = np.array([0]), np.array([-1])
    steps = [("Transpose",), ("Reshape", last), ("Unsqueeze", first), ("Slice", first, last, last)]
    append(graph, port.name, *rng.choice(steps))
    port.type.tensor_type.ClearField("shape")


@among(HARMFUL)
def recast_output(graph: GraphProto, rng: Random) -> None:
    port = rng.choice(graph.output)
    types = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.INT32, TensorProto.BOOL)
    to = rng.choice([each for each in types if each != port.type.tensor_type.elem_type])
    append(graph, port.name, "Cast", to=to)
    port.type.tensor_type.elem_type = to


@among(HARMFUL)
def swapped_input_values(graph: GraphProto, rng: Random) -> None:
    """Names and order stay, and each goes where the other should."""
    first, second = _two(rng, graph.input)
    rename(graph, {first.name: second.name, second.name: first.name})
    _exchange(first, second)


@among(HARMFUL)
def swapped_input_names(graph: GraphProto, rng: Random) -> None:
    first, second = _two(rng, graph.input)
    rename(graph, {first.name: second.name, second.name: first.name})


@among(HARMLESS)
def nothing(graph: GraphProto, rng: Random) -> None:
    pass


@among(HARMLESS)
def reordered_outputs(graph: GraphProto, rng: Random) -> None:
    """Harmless where the names are the model's; the oracle sees when it is not."""
    _exchange(*_two(rng, graph.output))


@among(HARMLESS)
def reordered_inputs(graph: GraphProto, rng: Random) -> None:
    _exchange(*_two(rng, graph.input))


@among(HARMLESS)
def renamed_outputs(graph: GraphProto, rng: Random) -> None:
    ports = rng.sample(list(graph.output), rng.randint(1, len(graph.output)))
    rename(graph, {port.name: f"result_{rng.getrandbits(32):x}" for port in ports})


@among(HARMLESS)
def renamed_inputs(graph: GraphProto, rng: Random) -> None:
    ports = rng.sample(list(graph.input), rng.randint(1, len(graph.input)))
    rename(graph, {port.name: f"feed_{rng.getrandbits(32):x}" for port in ports})


@among(HARMLESS)
def stripped_names(graph: GraphProto, rng: Random) -> None:
    inner = {name for node in graph.node for name in node.output} | {t.name for t in graph.initializer}
    rename(graph, {name: f"t{i}" for i, name in enumerate(sorted(inner - port_names(graph)))})
    for node in graph.node:
        node.name = ""


@among(HARMLESS)
def intermediate_as_last_output(graph: GraphProto, rng: Random) -> None:
    graph.output.append(_intermediate(graph, rng))


@among(HARMLESS)
def idle_nodes(graph: GraphProto, rng: Random) -> None:
    name = pick(rng, computing_nodes(graph)).output[0]
    chains = [
        [("Identity",)],
        [("Neg",)] * 2,
        [("Transpose",)] * 2,
        [("Dropout", np.float32(0.5), np.False_)],
    ]
    chains += [[("Add", np.float32(0))], [("Mul", np.float32(4)), ("Div", np.float32(4))]]
    for step in rng.choice(chains):
        append(graph, name, *step)


@among(HARMLESS)
def dead_node(graph: GraphProto, rng: Random) -> None:
    graph.node.append(helper.make_node("Exp", [pick(rng, float_shapes(graph))], [fresh_name(graph)]))


@among(HARMLESS)
def commuted_operands(graph: GraphProto, rng: Random) -> None:
    node = pick(rng, (node for node in computing_nodes(graph) if node.op_type in ("Add", "Mul", "Max")))
    node.input.reverse()


@among(HARMLESS)
def op_spelled_otherwise(graph: GraphProto, rng: Random) -> None:
    node = pick(rng, (node for node in computing_nodes(graph) if node.op_type in ("Relu", "Sub", "Softmax")))
    if node.op_type == "Relu":
        node.op_type = "Max"
        node.input.append(constant(graph, np.float32(0)))
    elif node.op_type == "Sub":
        node.input.reverse()
        append(graph, node.output[0], "Neg")
    else:
        node.op_type = "LogSoftmax"
        append(graph, node.output[0], "Exp")


def _intermediate(graph: GraphProto, rng: Random) -> onnx.ValueInfoProto:
    names = (node.output[0] for node in computing_nodes(graph))
    name = pick(rng, (name for name in names if name not in port_names(graph)))
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
