"""Cuts a span out of a tapped graph, as a model that runs by itself on the operands that the runtime had."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from graphcheck.candidates.onnx.taps import Tapping
from graphcheck.graph.file import Graph

_READ_ONLY_A_SHAPE = ("Shape", "Size")


def cut(
    tapping: Tapping, output: str, starts: list[str], *, smallest: bool = True
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return the nodes from `starts` to `output` as a model with its weights inside, and its real inputs.

    Unless it is to be the `smallest`, it keeps the nodes that only give it sizes, and its dynamic axes.
    """
    graph = tapping.graph
    given = _values_to_start_from(tapping, output, starts, smallest=smallest)
    forms = {name: (value.dtype, value.shape) for name, value in given.items()}
    model = graph.part(graph.needed([output], given), [output], forms)

    if not smallest:  # a fusion may depend on an axis being dynamic
        declared = {port.name: port for port in graph.model.graph.input}
        for port in model.graph.input:
            if port.name in declared:
                port.CopyFrom(declared[port.name])
    for weight in model.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(graph.weight(weight.name), weight.name))

    inputs = {}
    for port in model.graph.input:
        value = given[port.name]
        inputs[port.name] = value if isinstance(value, np.ndarray) else value.read()
    return model, inputs


def _values_to_start_from(
    tapping: Tapping, output: str, starts: list[str], *, smallest: bool
) -> dict[str, Any]:
    """Return the arrays and tapped tensors that a cut takes as inputs, where it reads them."""
    tapped = tapping.varying_tensors()
    tapped.pop(output, None)
    given: dict[str, Any] = dict(tapping.feeds)
    given |= {name: tapped[name] for name in starts if name in tapped}
    given |= {name: array for name, array in tapping.pinned.items() if name != output}
    if smallest:  # or the span would hold all that made a tensor of which only the shape is read
        measured = _read_for_their_shape_alone(tapping.graph, output, given)
        given |= {name: tapped[name] for name in measured if name in tapped}
    return given


def _read_for_their_shape_alone(graph: Graph, output: str, given: dict[str, Any]) -> list[str]:
    """Return the values on the way from the `given` ones to `output` whose elements play no part in it."""
    contributing = _read_for_their_elements(graph, output, given)
    names = []
    for node in graph.needed([output], given):
        if node.op_type in _READ_ONLY_A_SHAPE and node.input[0] not in contributing:
            names.append(node.input[0])
    return names


def _read_for_their_elements(graph: Graph, output: str, given: Container[str]) -> set[str]:
    """Return `output` and the values whose elements go into it, as far back as the `given` ones."""
    names = set()
    pending = [output]
    while pending:
        name = pending.pop()
        if name in names:
            continue
        names.add(name)
        node = graph.producer.get(name)
        if name not in given and node is not None and node.op_type not in _READ_ONLY_A_SHAPE:
            pending += graph.reads[node.name]
    return names
