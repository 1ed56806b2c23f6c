"""Reads an IR's constants: the numbers that they stand for, and the precision in which they are kept.

A compressed weight is a small graph of its own, such as integers, a cast and a product with their scales.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphcheck.backends.driver import FileWeight, Scale
from graphcheck.backends.openvino.graph import IrGraph, type_of
from graphcheck.backends.openvino.script import ov

_FLOATS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16"}
_FEW_BITS = {"i8": "int8", "u8": "int8", "f8e4m3": "fp8", "f8e5m2": "fp8"}
_FEW_BITS |= dict.fromkeys(("i4", "u4", "nf4", "f4e2m1", "u2", "u3"), "int4")
_COARSEST_FIRST = ("int4", "fp8", "int8")
_BYTE_LEVELS = (255, 256)  # a FakeQuantize with so many is an 8-bit grid
_OFF_CENTRE = 1e-2  # of a step; a grid whose zero lies further from a level is no grid of integers


class IrWeights:
    """The constants that a file's computing nodes and outputs read."""

    def __init__(self, graph: IrGraph) -> None:
        self._graph = graph
        self._sources = {}  # each constant that is read, by its name
        self._gathered = set()
        for node in (*graph.computing, *graph.model.get_results()):
            for position, source in enumerate(node.input_values()):
                name = graph.name_of(source)
                if name not in graph.varying:
                    self._sources[name] = source
                    if position == 0 and node.get_type_name() == "Gather":
                        self._gathered.add(name)

    @functools.cached_property
    def floats(self) -> str:
        """The type in which most elements of the float constants are kept."""
        elements: collections.Counter[str] = collections.Counter()
        for source in self._sources.values():
            stored = _stored(source)
            if stored is not None and type_of(stored) in _FLOATS:
                elements[_FLOATS[type_of(stored)]] += _size(stored)
        return max(elements, key=lambda name: elements[name], default="fp32")

    @functools.cached_property
    def quantized(self) -> str | None:
        """The coarsest precision of a weight or an activation that is quantized."""
        found = {
            _FEW_BITS[type_of(_stored(source))] for source in self._sources.values() if _is_packed(source)
        }
        ops = {node.get_type_name() for node in self._graph.nodes}
        found |= {name for op, name in (("FakeQuantize", "int8"), ("FakeConvert", "fp8")) if op in ops}
        return next((name for name in _COARSEST_FIRST if name in found), None)

    def unpacked(self) -> Iterator[FileWeight]:
        for name, source in self._sources.items():
            values, stored = _values(source), _stored(source)
            if _is_packed(source):
                scales = max((_size(node.output(0)) for node in _constants(source)[1:]), default=1)
                block = values.size // scales if scales > 1 else 0
                yield FileWeight(
                    name, values, stored.get_element_type().bitwidth, block, name in self._gathered
                )
            elif source.get_node().get_type_name() == "FakeQuantize":
                yield FileWeight(name, values, bits=8)
            elif values.dtype.kind == "f" and any(type_of(node) == "f16" for node in _constants(source)):
                yield FileWeight(name, values.astype(np.float16))
            else:
                yield FileWeight(name, values)

    def scale_of(self, node: Any) -> Scale | None:
        """Return the grid of a FakeQuantize that has one range, and gives it back unchanged."""
        if node.get_type_name() != "FakeQuantize" or node.get_attributes()["levels"] not in _BYTE_LEVELS:
            return None
        if not self._graph.varying.isdisjoint(self._graph.operands(node)[1:]):
            return None
        ends = [np.unique(_values(source)) for source in node.input_values()[1:]]
        if any(end.size != 1 for end in ends):
            return None
        low, high, given_low, given_high = (float(end[0]) for end in ends)
        if (low, high) != (given_low, given_high) or not low <= 0 < high:
            return None
        step = (high - low) / (node.get_attributes()["levels"] - 1)
        zero_point = -low / step
        return (
            Scale(step, round(zero_point), "uint8")
            if abs(zero_point - round(zero_point)) < _OFF_CENTRE
            else None
        )


def _size(source: Any) -> int:
    return math.prod(source.get_shape())


def _constants(source: Any) -> list[Any]:
    """Return the Constant nodes that a constant tensor is computed from, the largest first."""
    found = {}
    seen = set()
    pending = [source.get_node()]
    while pending:
        node = pending.pop()
        if node.get_instance_id() not in seen:
            seen.add(node.get_instance_id())
            pending += [operand.get_node() for operand in node.input_values()]
            if node.get_type_name() == "Constant":
                found[node.get_instance_id()] = node
    return sorted(found.values(), key=lambda node: -_size(node.output(0)))


def _stored(source: Any) -> Any:
    """Return the largest of the constants that one is computed from."""
    constants = _constants(source)
    return constants[0].output(0) if constants else None


def _is_packed(source: Any) -> bool:
    """Say whether a constant is a float that is made of narrow numbers and a scale."""
    constants = _constants(source)
    return type_of(source) in _FLOATS and len(constants) > 1 and type_of(constants[0]) in _FEW_BITS


def _values(source: Any) -> np.ndarray:
    """Return a constant tensor's elements, in float32 if numpy lacks their type."""
    if type_of(source) in ("bf16", *_FEW_BITS) and type_of(source) not in ("i8", "u8"):
        source = ov.opset13.convert(source, "f32").output(0)
    return _evaluated(source).data


def _evaluated(source: Any) -> Any:
    node = source.get_node()
    if node.get_type_name() == "Constant":
        return node.get_tensor_view()
    operands = ov.TensorVector([_evaluated(operand) for operand in node.input_values()])
    results = ov.TensorVector()
    for output in node.outputs():
        shape = output.get_partial_shape()
        results.append(ov.Tensor(output.get_element_type(), shape.get_shape() if shape.is_static else [0]))
    if not node.evaluate(results, operands):  # few ops lack this, and a weight's values only give hints
        return ov.Tensor(ov.Type.f32, [0])
    return results[source.get_index()]
