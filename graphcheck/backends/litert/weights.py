"""Reads a file's constants: the numbers that they stand for, and the precision in which they are kept."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from graphcheck.backends.driver import FileWeight
from graphcheck.backends.litert.model_file import ModelFile, indices, is_quantized, shape_of, type_of

FLOATS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_BITS = {"int2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8, "int16": 16}
_BITS |= {"float8_e4m3fn": 8, "float8_e5m2": 8}
_BYTE = 8  # bits
NO_NUMBERS = ("string", "resource", "variant", "unknown")
_UNPACKERS = ("DEQUANTIZE", "DENSIFY")  # of a constant, they only give the numbers that it stands for
_TABLES = {("EMBEDDING_LOOKUP", 1), ("GATHER", 0), ("GATHER_ND", 0)}  # an op, and the place of its operand
# Filters have their channels last. These orders give torch's, with the channels of the result first.
_FILTER_AXES = {
    ("CONV_2D", 1): (0, 3, 1, 2),
    ("TRANSPOSE_CONV", 1): (0, 3, 1, 2),
    ("DEPTHWISE_CONV_2D", 1): (3, 0, 1, 2),
    ("CONV_3D", 1): (4, 3, 0, 1, 2),
}


def dtype_of(tensor: Any) -> np.dtype:
    """Return the type of a tensor of numbers."""
    name = type_of(tensor)
    return np.dtype(name if name in np.sctypeDict else getattr(ml_dtypes, name))


@dataclass(frozen=True)
class Constant:
    """A tensor that the file stores."""

    name: str
    tensor: Any
    subgraph: int
    use: tuple[str, int] | None = None  # the first op that computes with it, and its place among the operands

    @property
    def bits(self) -> int:
        """Of each number, if it is quantized; 0 for a bias, whose 32 or 64 lose nothing."""
        return _BITS.get(type_of(self.tensor), 0) if is_quantized(self.tensor) else 0


def constants_of(file: ModelFile, subgraph: int) -> dict[int, Constant]:
    """Return the constants that a subgraph reads or gives out, by their tensors' indices.

    What DEQUANTIZE makes of a stored tensor is that same constant. XNNPACK never fills such a tensor.
    """
    graph = file.model.subgraphs[subgraph]
    computed = {index for node in graph.operators or () for index in indices(node.outputs)}
    stored = {}  # for each constant, the tensor that holds its data
    for index, tensor in enumerate(graph.tensors or ()):
        is_empty = 0 in shape_of(tensor) and index not in computed
        if (is_empty or file.data(tensor.buffer).size) and not tensor.isVariable:
            stored[index] = index
    for index in indices(graph.inputs):
        stored.pop(index, None)

    uses: dict[int, tuple[str, int] | None] = {}
    for node in graph.operators or ():
        op, operands = file.op_of(node), indices(node.inputs)
        if _unpacks(op, node, graph) and operands[0] in stored:
            stored[int(node.outputs[0])] = stored[operands[0]]
            continue
        for place, index in enumerate(operands):
            if index in stored:
                uses.setdefault(stored[index], (op, place))
    for index in indices(graph.outputs):
        if index in stored:
            uses.setdefault(stored[index], None)

    return {
        index: Constant(f"constant {subgraph}.{source}", graph.tensors[source], subgraph, uses[source])
        for index, source in stored.items()
        if source in uses
    }


def _unpacks(op: str, node: Any, graph: Any) -> bool:
    if op != "CAST":
        return op in _UNPACKERS
    source, result = (type_of(graph.tensors[ends[0]]) for ends in (node.inputs, node.outputs))
    return source in FLOATS and result == "float32"


def usual_float(constants: Iterable[Constant]) -> str | None:
    """Return the type in which most elements of the float constants are kept, if there are any."""
    elements: collections.Counter[str] = collections.Counter()
    for constant in constants:
        if type_of(constant.tensor) in FLOATS:
            elements[FLOATS[type_of(constant.tensor)]] += math.prod(shape_of(constant.tensor))
    return max(elements, key=lambda name: elements[name], default=None)


def coarsest_grid(constants: Iterable[Constant]) -> str | None:
    """Return the coarsest precision of a quantized constant, if there is one."""
    found = set()
    for constant in constants:
        if type_of(constant.tensor).startswith("float8"):
            found.add("fp8")
        elif constant.bits:
            found.add("int4" if constant.bits < _BYTE else "int8")
    return next((name for name in ("int4", "fp8", "int8") if name in found), None)


def unpacked(file: ModelFile, constant: Constant) -> FileWeight:
    """Return a constant as the numbers that it stands for."""
    tensor = constant.tensor
    if type_of(tensor) in NO_NUMBERS:
        return FileWeight(constant.name, np.zeros(0, np.float32))
    if tensor.sparsity is not None:  # its values would only give hints, but its type sets limits
        return FileWeight(constant.name, np.zeros(0, dtype_of(tensor)), constant.bits)

    values, block = _elements(file, tensor), 0
    if is_quantized(tensor):
        values, block = _scaled(values.astype(np.float32), file, constant)
    axes = _FILTER_AXES.get(constant.use or ("", 0), ())
    if len(axes) == values.ndim:
        values = values.transpose(axes)
    return FileWeight(constant.name, values, constant.bits, block, gathered=constant.use in _TABLES)


def _elements(file: ModelFile, tensor: Any) -> np.ndarray:
    """Return a stored tensor. Integers of under a byte are packed, low bits first."""
    data, shape = file.data(tensor.buffer), shape_of(tensor)
    bits = _BITS.get(type_of(tensor), _BYTE)
    if bits >= _BYTE:
        return np.frombuffer(data, dtype_of(tensor), math.prod(shape)).reshape(shape)
    at_the_top = data[:, None] << np.arange(_BYTE - bits, -1, -bits, dtype=np.uint8)
    if not type_of(tensor).startswith("u"):
        at_the_top = at_the_top.view(np.int8)  # so that the shift keeps the sign
    return (at_the_top >> (_BYTE - bits)).ravel()[: math.prod(shape)].reshape(shape)


def _scaled(values: np.ndarray, file: ModelFile, constant: Constant) -> tuple[np.ndarray, int]:
    """Return what a quantized constant's elements stand for, and how many share a scale; 0 if all do."""
    parameters = constant.tensor.quantization
    if parameters.details is not None:
        return _scaled_by_blocks(values, file, constant)

    along_its_axis = [1] * values.ndim
    if len(parameters.scale) > 1:  # old files give a bias the axis of its filter
        along_its_axis[min(parameters.quantizedDimension, values.ndim - 1)] = -1
    if parameters.zeroPoint is not None and len(parameters.zeroPoint):
        values = values - np.asarray(parameters.zeroPoint, np.float32).reshape(along_its_axis)
    values = values * np.asarray(parameters.scale, np.float32).reshape(along_its_axis)
    return np.asarray(values), values.size // len(parameters.scale) if len(parameters.scale) > 1 else 0


def _scaled_by_blocks(values: np.ndarray, file: ModelFile, constant: Constant) -> tuple[np.ndarray, int]:
    """Do the same where further tensors hold a scale and a zero point for each block of the last axis."""
    details = constant.tensor.quantization.details
    block = getattr(details, "blockSize", 0)
    if block <= 0 or getattr(details, "quantizedDimensions", None) is not None:
        return np.zeros(0, np.float32), 0  # another scheme, which is judged by its layer's results alone

    tensors = file.model.subgraphs[constant.subgraph].tensors
    blocks = values.reshape(-1, block)
    if details.zeroPoints >= 0 and shape_of(tensors[details.zeroPoints]) == shape_of(tensors[details.scales]):
        blocks = blocks - _elements(file, tensors[details.zeroPoints]).astype(np.float32).reshape(-1, 1)
    blocks = blocks * _elements(file, tensors[details.scales]).astype(np.float32).reshape(-1, 1)
    return blocks.reshape(values.shape), block
