"""The steps that the mutations of an ONNX graph share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from random import Random
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

_Item = TypeVar("_Item")


class NoPlace(Exception):
    """The graph has nothing that this mutation applies to. Raised before any edit."""


def among(table: dict[str, _Item]) -> Callable[[_Item], _Item]:
    """Return a decorator that lists a mutation in the table, under its name."""
    return lambda mutation: table.setdefault(mutation.__name__.replace("_", " "), mutation)


def pick(rng: Random, items: Iterable[_Item]) -> _Item:
    """Return one of the items, or raise `NoPlace`."""
    if not (items := list(items)):
        raise NoPlace
    return rng.choice(items)


def port_names(graph: GraphProto) -> set[str]:
    return {port.name for port in (*graph.input, *graph.output)}


def float_shapes(graph: GraphProto) -> dict[str, tuple[int, ...]]:
    """Return the shape of each float tensor that depends on an input, in the order of computation.

    A size that is dynamic or unknown is 0.
    """
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    types = {v.name: v.type.tensor_type for v in (*inferred.input, *inferred.value_info, *inferred.output)}
    live = [port.name for port in graph.input]
    for node in graph.node:
        live += node.output if set(node.input) & set(live) else ()
    floats = (name for name in live if name in types and types[name].elem_type == TensorProto.FLOAT)
    return {name: tuple(dim.dim_value for dim in types[name].shape.dim) for name in floats}


def computing_nodes(graph: GraphProto) -> list[NodeProto]:
    """Return the nodes whose result is a float tensor that depends on an input."""
    forms = float_shapes(graph)
    return [node for node in graph.node if node.output[0] in forms]


def fresh_name(graph: GraphProto) -> str:
    taken = {name for node in graph.node for name in node.output} | {t.name for t in graph.initializer}
    return next(name for i in itertools.count() if (name := f"added_{i}") not in taken)


def constant(graph: GraphProto, value: np.ndarray | np.generic) -> str:
    """Store a value in the graph, and return its name."""
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name := fresh_name(graph)))
    return name


def append(
    graph: GraphProto, name: str, op: str, *constants: np.ndarray | np.generic, **attributes: Any
) -> NodeProto:
    """Pass a tensor through one more node, whose result takes over its name. Return that node."""
    operands = [constant(graph, value) for value in constants]
    at, producer = next((i, node) for i, node in enumerate(graph.node) if name in node.output)
    producer.output[list(producer.output).index(name)] = before = fresh_name(graph)
    graph.node.insert(at + 1, helper.make_node(op, [before, *operands], [name], **attributes))
    return graph.node[at + 1]


def rename(graph: GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)
