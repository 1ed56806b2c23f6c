"""Reads the bounds of a graph's clamps, and the epsilons of its norms."""

from __future__ import annotations

import math
from collections.abc import Iterator

import onnx

from graphcheck.graph.file import Graph
from graphcheck.interface.capabilities import NodeSetting, SettingKind

_CLAMPS = ("Clip", "Min", "Max")
_CASTS = ("Cast", "CastLike")
# Those that measure their operand. A batch norm's epsilon changes every result alike, so it is never idle.
_NORMS = ("LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization")
_DEFAULT_EPSILON = 1e-5  # of all of them


def settings_of(graph: Graph) -> Iterator[NodeSetting]:
    """Yield the settings of the nodes that depend on an input."""
    for node in graph.nodes:
        if node.op_type not in (*_CLAMPS, *_NORMS) or node.output[0] not in graph.varying:
            continue
        attributes = {attribute.name: attribute.f for attribute in node.attribute}
        if node.op_type in _NORMS:
            epsilon = attributes.get("epsilon", _DEFAULT_EPSILON)
            yield NodeSetting(SettingKind.EPSILON, epsilon, node.name, node.input[0], node.output[0])
            continue
        for kind, bound in _bounds(graph, node, attributes):
            if bound is not None:
                yield NodeSetting(kind, bound, node.name, _before_clamps(graph, node), node.output[0])


def _bounds(
    graph: Graph, node: onnx.NodeProto, attributes: dict[str, float]
) -> Iterator[tuple[SettingKind, float | None]]:
    """Yield each bound of a clamp; None for an operand that is no single constant."""
    if node.op_type == "Clip":
        lower, upper = [*node.input, "", ""][1:3]  # before opset 11 they are attributes
        yield SettingKind.LOWER_BOUND, attributes.get("min", _single_float(graph, lower))
        yield SettingKind.UPPER_BOUND, attributes.get("max", _single_float(graph, upper))
        return
    kind = SettingKind.UPPER_BOUND if node.op_type == "Min" else SettingKind.LOWER_BOUND
    for name in node.input:
        yield kind, _single_float(graph, name)


def _single_float(graph: Graph, name: str) -> float | None:
    """Return the number in a constant of one element; None for any other value."""
    while name in graph.producer and graph.producer[name].op_type in _CASTS:
        name = graph.producer[name].input[0]
    if name in graph.weights and math.prod(graph.weights[name].dims) != 1:
        return None
    array = graph.constant(name)
    return float(array.item()) if array is not None and array.size == 1 else None


def _before_clamps(graph: Graph, clamp: onnx.NodeProto) -> str:
    """Return what a clamp works on. Two in a row, one for each bound, work on the same tensor."""
    while True:
        operand = next(name for name in clamp.input if name in graph.varying)
        maker = graph.producer.get(operand)
        if maker is None or maker.op_type not in _CLAMPS:
            return operand
        if sum(name in graph.varying for name in maker.input) > 1:  # it chooses between two tensors
            return operand
        clamp = maker
