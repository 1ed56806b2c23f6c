"""Narrows a pooling, a resizing or a sampling to one plane: one channel of one item of the batch.

`onnx.reference` loops in Python over these ops' elements, which takes minutes for a real image's features.
Each plane is computed by itself, so the one that holds the worst element is enough to clear the graph.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from graphcheck.candidates.onnx import opsets

_BY_PLANES = ("MaxPool", "AveragePool", "LpPool", "Resize", "GridSample")
_SIZES = 3  # the place of that operand of Resize


class Narrowed(NamedTuple):
    """A model that computes only a window of another's result."""

    model: onnx.ModelProto
    inputs: dict[str, np.ndarray]
    window: tuple[slice, ...]


def around(
    model: onnx.ModelProto, inputs: dict[str, np.ndarray], element: tuple[int, ...], shape: tuple[int, ...]
) -> Narrowed | None:
    """Return a model's last node for the plane of one element of its result; None if it has no planes."""
    *earlier, node = model.graph.node
    names_its_axes = any(attribute.name == "axes" for attribute in node.attribute)
    if node.op_type not in _BY_PLANES or names_its_axes or len(node.output) > 1 or len(shape) < 3:
        return None
    if any(each.op_type in _BY_PLANES for each in earlier):  # its operands would take as long
        return None
    names = list(dict.fromkeys(filter(None, node.input)))
    evaluated = opsets.evaluate(_with_graph(model, earlier, list(model.graph.input), names), inputs)
    if evaluated is None or evaluated[0].shape[:2] != shape[:2]:  # as where the channels are last
        return None

    operands = dict(zip(names, evaluated, strict=True))
    item, channel, row = (slice(index, index + 1) for index in element[:3])
    window: tuple[slice, ...] = (item, channel)
    operands[node.input[0]] = operands[node.input[0]][window]
    if node.op_type == "GridSample":  # each point is sampled by itself too, and slowly
        operands[node.input[1]] = operands[node.input[1]][item, row]
        window = (item, channel, row)
    elif node.op_type == "Resize" and len(node.input) > _SIZES and node.input[_SIZES]:
        operands[node.input[_SIZES]] = np.array([1, 1, *operands[node.input[_SIZES]][2:]], np.int64)

    ports = [helper.make_empty_tensor_value_info(name) for name in names]
    alone = _with_graph(model, [node], ports, list(node.output))
    del alone.graph.initializer[:]
    return Narrowed(alone, operands, window)


def _with_graph(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], inputs: list[onnx.ValueInfoProto], outputs: list[str]
) -> onnx.ModelProto:
    ports = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "part", inputs, ports, model.graph.initializer)
    return helper.make_model(graph, opset_imports=model.opset_import, functions=model.functions)
