"""Unpacks the weights that a graph keeps in a few bits each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import ml_dtypes
import numpy as np
import onnx
from onnx import helper

from graphcheck.graph import experts, packing
from graphcheck.graph.file import Graph
from graphcheck.graph.operands import NodeOperands
from graphcheck.tensors.trace import Stored

# The numbers of bitsandbytes' codes, by `quant_type`: FP4, which has a sign bit, and NF4.
_BNB_MAGNITUDES = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
_BNB_NEGATIVE_QUANTILES = [-1, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500]
_BNB_POSITIVE_QUANTILES = [0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1]
_BNB_NUMBERS = np.array(
    [[*_BNB_MAGNITUDES, *-_BNB_MAGNITUDES], [*_BNB_NEGATIVE_QUANTILES, 0, *_BNB_POSITIVE_QUANTILES]],
    np.float32,
)


def weights_of(graph: Graph) -> list[Stored]:
    """List them. An unknown layout is left out, and its layer is judged by its results alone."""
    nodes = list(graph.every_node())
    makers = {name: node for node in nodes for name in node.output}
    gathered = {node.input[0] for node in nodes if node.op_type == "Gather"}
    found: dict[object, list[Stored]] = {}
    for node in nodes:
        if node.op_type not in _READERS:
            continue
        names = [_unshaped(name, makers) for name in node.input]
        key = (node.op_type, *(name for name in names if name in graph.weights))
        if not found.get(key):
            settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            operands = NodeOperands(
                graph, names, settings, node.name, bool(gathered.intersection(node.output))
            )
            found[key] = list(_READERS[node.op_type](operands))
    return [matrix for matrices in found.values() for matrix in matrices]


def _unshaped(name: str, makers: dict[str, onnx.NodeProto]) -> str:
    """An embedding that shares a product's packed weight reads it through a Reshape."""
    return makers[name].input[0] if name in makers and makers[name].op_type == "Reshape" else name


def _matmul_n_bits(of: NodeOperands) -> Iterator[Stored]:
    # A layout that is not known is not unpacked, so such a weight is judged by its layer's results alone.
    is_reordered = of.name(4) or of.settings.get("weight_prepacked")  # by groups, or for a GPU
    if not is_reordered and of.stored(1, 2, 3) and all(of.shape(1)):
        yield _packed(of, (1, 2, 3), (of.settings["N"], of.settings["K"]), gathered=False)


def _gather_block_quantized(of: NodeOperands) -> Iterator[Stored]:
    by_rows = of.settings.get("gather_axis", 0) == 0 and of.settings.get("quantize_axis", 1) in (1, -1)
    if not (by_rows and of.stored(0, 2, 3)):
        return
    rows, *rest = of.shape(0)
    if of.dtype(0) == np.uint8:
        yield _packed(of, (0, 2, 3), (rows, math.prod(rest) * 8 // of.settings.get("bits", 4)), gathered=True)
    elif len(rest) == 1:
        yield _scaled(of, (0, 2, 3), 1, of.settings.get("block_size", 128) or rest[0], gathered=True)


def _dequantize_linear(of: NodeOperands) -> Iterator[Stored]:
    block = of.settings.get("block_size", 0)
    if of.stored(0, 1, 2) and len(of.shape(0)) in ((2,) if block else (2, 3, 4, 5)):
        yield _scaled(of, (0, 1, 2), of.settings.get("axis", 1), block, gathered=of.gathered)


def _matmul_fp8(of: NodeOperands) -> Iterator[Stored]:
    if of.stored(1, 2):
        yield _scaled(of, (1, 2, None), 1, of.settings.get("block_size", 128), gathered=False)


def _matmul_fp4(of: NodeOperands) -> Iterator[Stored]:
    """NVFP4 has two codes to a byte, an 8-bit float's byte as each block's scale, and one factor for all."""
    block = of.settings.get("block_size", 16)

    def read(rows: slice) -> np.ndarray:
        numbers = packing.E2M1[packing.codes(of.read(1)[rows], 4)]
        scales = of.read(2)[rows].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        return packing.in_blocks(numbers, scales * of.read(3).item(), 0, block)

    if of.stored(1, 2, 3):
        count, width = of.shape(1)
        yield Stored(of.name(1), of.node, (count, 2 * width), read, 4, block, packing.E2M1_EPSILON)


def _matmul_bnb4(of: NodeOperands) -> Iterator[Stored]:
    """bitsandbytes has the high bits first, and its blocks run on from one row into the next."""
    count, columns, block = (of.settings[name] for name in ("N", "K", "block_size"))

    def read(rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(count)
        places = np.arange(start * columns, stop * columns).reshape(-1, columns)
        pairs = of.read(1).reshape(-1)[places // 2]
        codes = np.where(places % 2, pairs & 0xF, pairs >> 4)
        scales = of.read(2).reshape(-1)[places // block].astype(np.float32)
        return _BNB_NUMBERS[of.settings["quant_type"]][codes] * scales

    if of.stored(1, 2):
        has_whole_blocks = columns % block == 0
        own_block = block if has_whole_blocks else 0  # then no range is known but that of the whole
        yield Stored(of.name(1), of.node, (count, columns), read, 4, own_block, packing.E2M1_EPSILON)


_READERS: dict[str, Callable[[NodeOperands], Iterator[Stored]]] = {
    "MatMulNBits": _matmul_n_bits,
    "GatherBlockQuantized": _gather_block_quantized,
    "DequantizeLinear": _dequantize_linear,
    "MatMulBlockQuantizedFp8Weight": _matmul_fp8,
    "MatMulBlockQuantizedFp4Weight": _matmul_fp4,
    "MatMulBnb4": _matmul_bnb4,
    "QMoE": experts.stacks_of,
}


def _packed(of: NodeOperands, at: tuple[int, int, int], shape: tuple[int, int], *, gathered: bool) -> Stored:
    """Several numbers to a byte, low bits first, with a scale and a zero point for each block of a row."""
    bits, block = of.settings.get("bits", 4), of.settings.get("block_size", 128)

    def read(rows: slice) -> np.ndarray:
        data, scales, zeros = (
            None if array is None else array.reshape(shape[0], -1)[rows] for array in map(of.optional, at)
        )
        assert data is not None and scales is not None
        return packing.integers(data, scales, zeros, bits=bits, block=block)[:, : shape[1]]

    return Stored(of.name(at[0]), of.node, shape, read, bits, block, gathered=gathered)


def _scaled(
    of: NodeOperands, at: tuple[int, int, int | None], axis: int, block: int, *, gathered: bool
) -> Stored:
    """A type of its own, with one scale, one for each slice of an axis, or one for each block along it."""
    data_at, scales_at, zeros_at = at
    dims, dtype = of.shape(data_at), of.dtype(data_at)
    has_one_scale = math.prod(of.shape(scales_at)) == 1
    if has_one_scale:
        row_axis = 0
    else:
        row_axis = 1 - axis % 2 if block else axis
    shape = dims[row_axis], math.prod(dims) // dims[row_axis]
    block_length = shape[1] if has_one_scale else block or shape[1]

    def by_rows(scales: np.ndarray) -> np.ndarray:
        """Return scales or zero points with a row for each of the data's, where all may share one."""
        moved = np.moveaxis(scales, row_axis, 0) if block and not has_one_scale else np.atleast_1d(scales)
        table = moved.reshape(len(moved), -1)
        return np.broadcast_to(table, (shape[0], table.shape[1]))

    def read(rows: slice) -> np.ndarray:
        numbers = np.moveaxis(of.read(data_at), row_axis, 0).reshape(shape)[rows].astype(np.float32)
        zeros = None if zeros_at is None else of.optional(zeros_at)
        scales = by_rows(of.read(scales_at))[rows]
        return packing.in_blocks(numbers, scales, 0 if zeros is None else by_rows(zeros)[rows], block_length)

    if "float" in dtype.name:
        bits, epsilon = ml_dtypes.finfo(dtype).bits, float(ml_dtypes.finfo(dtype).eps)
    else:
        bits, epsilon = ml_dtypes.iinfo(dtype).bits, 0.0
    rows_share_scales = has_one_scale or bool(block and of.shape(scales_at)[row_axis] < shape[0])
    own_block = 0 if rows_share_scales else block_length
    return Stored(of.name(data_at), of.node, shape, read, bits, own_block, epsilon, gathered)
