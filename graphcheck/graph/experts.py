"""Unpacks the weights of a `QMoE` node. Each stack becomes one matrix, with one expert under another."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np

from graphcheck.graph import packing
from graphcheck.graph.operands import NodeOperands
from graphcheck.tensors.trace import Stored

_ALTERNATING = 1  # the `swiglu_fusion` in which each row of the gate is followed by that of its value
_BLOCKS_OF_FP4 = {"fp4": 32, "wfp4afp8": 32, "nvfp4": 16}


class _Projection(NamedTuple):
    """The positions of one stack's operands."""

    label: str  # as the node's settings start
    data: int
    scales: int
    zeros: int
    global_scales: int


_INTO_THE_EXPERTS = _Projection("fc1", data=2, scales=3, zeros=11, global_scales=15)
_OUT_OF_THEM = _Projection("fc2", data=5, scales=6, zeros=12, global_scales=16)

# Given a stack's operands, each for one expert, returns some rows of that expert.
_Unpack = Callable[[np.ndarray, np.ndarray | None, np.ndarray | None, np.ndarray], np.ndarray]


class _Layout(NamedTuple):
    """How one expert's matrix is kept."""

    rows: int
    columns: int
    bits: int
    block: int
    epsilon: float
    unpack: _Unpack


def stacks_of(of: NodeOperands) -> Iterator[Stored]:
    """Yield a node's stacks. One that alternates comes a second time, as most models have it: gates first."""
    for projection in (_INTO_THE_EXPERTS, _OUT_OF_THEM):
        if not of.stored(*projection[1:]) or len(of.shape(projection.data)) != 3:
            continue
        layout = _layout_of(of, projection)
        if layout is None:
            continue
        rows = np.arange(layout.rows)
        yield _stack(of, projection, layout, rows)
        if projection is _INTO_THE_EXPERTS and of.settings.get("swiglu_fusion") == _ALTERNATING:
            yield _stack(of, projection, layout, np.concatenate([rows[::2], rows[1::2]]))


def _stack(of: NodeOperands, at: _Projection, layout: _Layout, order: np.ndarray) -> Stored:
    """Return a stack in which each expert has its rows in this order."""
    experts = of.shape(at.data)[0]

    def read(rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(experts * layout.rows)
        data = of.read(at.data)
        scales, zeros, factors = map(of.optional, (at.scales, at.zeros, at.global_scales))
        numbers = np.empty((stop - start, layout.columns), np.float32)
        for expert in range(start // layout.rows, (stop - 1) // layout.rows + 1):
            first = expert * layout.rows
            low, high = max(start, first), min(stop, first + layout.rows)
            own_scales = None if scales is None else scales[expert]
            own_zeros = None if zeros is None else zeros[expert]
            part = layout.unpack(data[expert], own_scales, own_zeros, order[low - first : high - first])
            numbers[low - start : high - start] = part if factors is None else part * factors[expert]
        return numbers

    shape = (experts * layout.rows, layout.columns)
    stack = Stored(of.name(at.data), of.node, shape, read, layout.bits, layout.block, layout.epsilon)
    return dataclasses.replace(stack, experts=experts)


def _layout_of(of: NodeOperands, at: _Projection) -> _Layout | None:
    """Return a stack's layout; None if it is unknown.

    Integers may also be reordered for a GPU, which the node does not say. No weight is then related to them.
    """
    kind = of.settings.get("quant_type", b"int").decode()
    if kind == "int" and of.name(at.scales):
        return _integers(of, at)
    if kind in _BLOCKS_OF_FP4 and of.name(at.scales):
        return _four_bit_floats(of, at, _BLOCKS_OF_FP4[kind])
    if kind == "fp8":
        return _eight_bit_floats(of, at)
    return None


def _integers(of: NodeOperands, at: _Projection) -> _Layout:
    bits = of.settings.get(f"{at.label}_expert_weight_bits", of.settings.get("expert_weight_bits", 4))
    _, count, width = of.shape(at.data)
    columns = width * 8 // bits
    blocks = of.shape(at.scales)[2] if len(of.shape(at.scales)) == 3 else 1
    block = columns if blocks == 1 else of.settings.get("block_size") or columns // blocks

    def unpack(
        data: np.ndarray, scales: np.ndarray | None, zeros: np.ndarray | None, rows: np.ndarray
    ) -> np.ndarray:
        assert scales is not None
        if zeros is not None and zeros.ndim == 1:  # one for each row, packed across the rows
            zeros = packing.codes(zeros[None], bits).T.astype(np.float32)
        own_zeros = None if zeros is None else zeros[rows]
        return packing.integers(
            data[rows], scales.reshape(count, -1)[rows], own_zeros, bits=bits, block=block
        )

    return _Layout(count, columns, bits, block, 0.0, unpack)


def _four_bit_floats(of: NodeOperands, at: _Projection, block: int) -> _Layout:
    """These are declared by columns, with two rows to a byte. Prepacked ones lie by rows all the same."""
    _, columns, half = of.shape(at.data)
    lies_by_rows = of.settings.get("weights_prepacked") == 1 and of.settings["quant_type"] == b"nvfp4"

    def unpack(
        data: np.ndarray, scales: np.ndarray | None, _: np.ndarray | None, rows: np.ndarray
    ) -> np.ndarray:
        assert scales is not None
        if lies_by_rows:
            codes = packing.codes(data.reshape(2 * half, -1)[rows], 4)
        else:
            codes = np.ascontiguousarray(packing.codes(data, 4).T[rows])
        return packing.in_blocks(packing.E2M1[codes], scales[rows], 0, block)

    return _Layout(2 * half, columns, 4, block, packing.E2M1_EPSILON, unpack)


def _eight_bit_floats(of: NodeOperands, at: _Projection) -> _Layout:
    """These have a scale for each square block, or else one for each expert."""
    _, count, columns = of.shape(at.data)
    block = max(of.settings.get("block_size", 0), 0)

    def unpack(
        data: np.ndarray, scales: np.ndarray | None, _: np.ndarray | None, rows: np.ndarray
    ) -> np.ndarray:
        numbers = data[rows].view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        if scales is None or not block:
            return numbers
        return packing.in_blocks(numbers, scales[rows // block], 0, block)

    return _Layout(count, columns, 8, block, float(ml_dtypes.finfo(ml_dtypes.float8_e4m3fn).eps), unpack)
