"""Unpacks the weights that a graph keeps in a few bits each."""

from __future__ import annotations

import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from graphcheck.graph.file import Graph
from graphcheck.tensors.trace import Stored


def weights_of(graph: Graph) -> list[Stored]:
    """List them. An unknown layout is left out, and its layer is judged by its results alone."""
    nodes = list(graph.every_node())
    makers = {name: node for node in nodes for name in node.output}
    gathered = {node.input[0] for node in nodes if node.op_type == "Gather"}
    found: dict[object, Stored] = {}
    for node in nodes:
        read = _READERS.get(node.op_type)
        names = [_unshaped(name, makers) for name in node.input]
        if read and (key := (node.op_type, *(name for name in names if name in graph.weights))) not in found:
            settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            operands = _Operands(graph, names, settings, node.name, bool(gathered.intersection(node.output)))
            found |= dict.fromkeys([key], stored) if (stored := next(read(operands), None)) else {}
    return list(found.values())


def _unshaped(name: str, makers: dict[str, onnx.NodeProto]) -> str:
    """An embedding that shares a product's packed weight reads it through a Reshape."""
    return makers[name].input[0] if name in makers and makers[name].op_type == "Reshape" else name


class _Operands:
    def __init__(self, graph: Graph, names: list[str], settings: dict, node: str, gathered: bool) -> None:
        self.graph, self.names, self.settings = graph, [*names, "", "", "", ""], settings
        self.node, self.gathered = node, gathered

    def stored(self, *positions: int) -> bool:
        return all(self.names[p] in self.graph.weights or not self.names[p] for p in positions)

    def shape(self, position: int) -> tuple[int, ...]:
        return tuple(self.graph.weights[self.names[position]].dims)

    def dtype(self, position: int) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.graph.weights[self.names[position]].data_type)

    def read(self, position: int) -> np.ndarray | None:
        return self.graph.weight(self.names[position]) if self.names[position] else None


def _matmul_n_bits(of: _Operands) -> Iterator[Stored]:
    plain = not of.names[4] and not of.settings.get(
        "weight_prepacked"
    )  # neither reordered by groups nor for a GPU
    if plain and of.stored(1, 2, 3) and all(of.shape(1)):
        yield _packed(of, (1, 2, 3), (of.settings["N"], of.settings["K"]), gathered=False)


def _gather_block_quantized(of: _Operands) -> Iterator[Stored]:
    by_rows = of.settings.get("gather_axis", 0) == 0 and of.settings.get("quantize_axis", 1) in (1, -1)
    if not (by_rows and of.stored(0, 2, 3)):
        return
    rows, *rest = of.shape(0)
    if of.dtype(0) == np.uint8:
        yield _packed(of, (0, 2, 3), (rows, math.prod(rest) * 8 // of.settings.get("bits", 4)), gathered=True)
    elif len(rest) == 1:
        yield _scaled(of, (0, 2, 3), 1, of.settings.get("block_size", 128) or rest[0], gathered=True)


def _dequantize_linear(of: _Operands) -> Iterator[Stored]:
    block = of.settings.get("block_size", 0)
    if of.stored(0, 1, 2) and len(of.shape(0)) in ((2,) if block else (2, 3, 4, 5)):
        yield _scaled(of, (0, 1, 2), of.settings.get("axis", 1), block, gathered=of.gathered)


_READERS = {
    "MatMulNBits": _matmul_n_bits,
    "GatherBlockQuantized": _gather_block_quantized,
    "DequantizeLinear": _dequantize_linear,
}


def _packed(of: _Operands, at: tuple[int, int, int], shape: tuple[int, int], *, gathered: bool) -> Stored:
    """Several numbers to a byte, low bits first, with a scale and a zero point for each block of a row."""
    bits, block = of.settings.get("bits", 4), of.settings.get("block_size", 128)

    def read(rows: slice) -> np.ndarray:
        data, scales, zeros = (None if a is None else a.reshape(shape[0], -1)[rows] for a in map(of.read, at))
        assert data is not None and scales is not None
        if zeros is not None and zeros.dtype == np.uint8:
            zeros = _numbers(zeros, bits)[:, : scales.shape[1]]
        return _in_blocks(_numbers(data, bits), scales, 2 ** (bits - 1) if zeros is None else zeros, block)[
            :, : shape[1]
        ]

    return Stored(of.names[at[0]], of.node, shape, read, bits, block, gathered=gathered)


def _scaled(of: _Operands, at: tuple[int, int, int], axis: int, block: int, *, gathered: bool) -> Stored:
    """A type of its own, with one scale, one for each slice of an axis, or one for each block along it."""
    dims, dtype, whole = of.shape(at[0]), of.dtype(at[0]), math.prod(of.shape(at[1])) == 1
    first = 0 if whole else 1 - axis % 2 if block else axis
    shape = dims[first], math.prod(dims) // dims[first]

    def read(rows: slice) -> np.ndarray:
        data, scales, zeros = map(of.read, at)
        assert data is not None and scales is not None
        numbers = np.moveaxis(data, first, 0).reshape(shape)[rows].astype(np.float32)
        zeros = np.zeros(scales.shape) if zeros is None else zeros
        if whole:
            return _in_blocks(numbers, scales.reshape(1, 1), zeros.reshape(1, 1), shape[1])
        scales, zeros = (
            np.moveaxis(a, first if block else 0, 0).reshape(shape[0], -1)[rows] for a in (scales, zeros)
        )
        return _in_blocks(numbers, scales, zeros, block or shape[1])

    floating = "float" in dtype.name
    facts = ml_dtypes.finfo(dtype) if floating else ml_dtypes.iinfo(dtype)
    epsilon = float(ml_dtypes.finfo(dtype).eps) if floating else 0.0
    return Stored(
        of.names[at[0]],
        of.node,
        shape,
        read,
        facts.bits,
        0 if whole else block or shape[1],
        epsilon,
        gathered,
    )


def _numbers(packed: np.ndarray, bits: int) -> np.ndarray:
    if 8 % bits:
        spread = np.unpackbits(packed, axis=1, bitorder="little")
        whole = spread[:, : spread.shape[1] // bits * bits].reshape(len(packed), -1, bits)
        return whole @ np.exp2(np.arange(bits, dtype=np.float32))
    numbers = np.empty((*packed.shape, 8 // bits), np.uint8)
    for place in range(8 // bits):
        np.bitwise_and(packed >> place * bits, 2**bits - 1, out=numbers[..., place])
    return numbers.reshape(len(packed), -1).astype(np.float32)


def _in_blocks(numbers: np.ndarray, scales: np.ndarray, zeros: np.ndarray | int, block: int) -> np.ndarray:
    rows, columns = numbers.shape
    blocks = (np.pad(numbers, ((0, 0), (0, -columns % block))) if columns % block else numbers).reshape(
        rows, -1, block
    )
    blocks -= np.asarray(zeros, np.float32)[..., None]
    blocks *= scales.astype(np.float32)[..., None]
    return blocks.reshape(rows, -1)[:, :columns]
