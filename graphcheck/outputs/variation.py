"""A budget cannot be met by an offset.

A pressure of 1,000 ± 0.3 is within any budget of the constant 1,000. So the error is also measured against
what varies in the output: what is left without the constant that the model adds last, without the mean of
all elements, and without the mean of each channel.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from graphcheck.outputs.expectation import FEW
from graphcheck.outputs.piece import Piece
from graphcheck.precision import FP32
from graphcheck.tensors.metrics import HUGE, MASKED, as_real, channel_axes

# Of an output's size. A smaller variation is the model's own float32 rounding.
_LEAST_VARIATION = 100 * FP32.epsilon
# Rows may differ less than this because the inputs are alike, and then any low precision blurs them.
_LEAST_BETWEEN_ROWS = 0.05
# What differs between rows is small beside a healthy file's noise too, so it is lost only where one
# constant for each channel, which errs by 1, would be about as near.
_MOST_BETWEEN_ROWS = 0.9


class Lost(NamedTuple):
    """An error that is too large for the variation of an output."""

    error: float
    limit: float
    remark: str


class _Variation(NamedTuple):
    """One way to take an offset out. The sizes are L2 norms."""

    size: float
    error: float
    least: float  # of the output's own size, for it to count
    limit: float


def lost(piece: Piece, ruin: float) -> Lost | None:
    """Return how a piece has lost the model's variation; None if no error reaches `ruin` of it."""
    if not piece.loss:
        return None
    expected = as_real(piece.expected).astype(np.float64)
    is_ordinary = np.abs(expected) < HUGE
    if (expected[is_ordinary] > MASKED).any():
        is_ordinary &= expected > MASKED
    expected = np.where(is_ordinary, expected, 0.0)
    error = np.where(is_ordinary, as_real(piece.actual) - expected, 0.0)

    whole = _norm(expected)
    for each in _variations(piece, expected, error, is_ordinary, ruin):
        if each.size > each.least * whole and each.error > each.limit * each.size:
            remark = f"the differences among its values, {each.size / whole:.1e} of their size, are lost"
            return Lost(each.error / each.size, each.limit, remark)
    return None


def _variations(
    piece: Piece, expected: np.ndarray, error: np.ndarray, counted: np.ndarray, ruin: float
) -> Iterator[_Variation]:
    expectation, position = piece.expectation, piece.position
    offset = expectation.offset(position)
    if offset is not None:
        size = _norm(np.where(counted, expected - offset.ravel()[piece.part.where], 0.0))
        if expected.size < FEW and _norm(error) > ruin * size:  # so few may be near their offset by chance
            size = max(size, expectation.terms(position, piece.part) * _norm(expected))
        yield _Variation(size, _norm(error), _LEAST_VARIATION, ruin)

    if np.count_nonzero(counted) < FEW:
        return
    yield _Variation(_spread(expected, counted, (0,)), _spread(error, counted, (0,)), _LEAST_VARIATION, ruin)

    if _norm(error) <= _MOST_BETWEEN_ROWS * _LEAST_BETWEEN_ROWS * _norm(expected):
        return
    shape = expectation.shape(position)
    expected, error, counted = (_in_place(flat, piece, shape) for flat in (expected, error, counted))
    for axes in _row_axes(len(shape)):
        size = _spread(expected, counted, axes)
        yield _Variation(
            size, _spread(error, counted, axes), _LEAST_BETWEEN_ROWS, max(_MOST_BETWEEN_ROWS, ruin)
        )


def _row_axes(rank: int) -> set[tuple[int, ...]]:
    """Return the axes along which one channel's elements lie: the batch alone, and all but the channels'."""
    if rank < 2:
        return set()
    beside_channels = {
        tuple(axis for axis in range(rank) if axis != channels % rank) for channels in channel_axes(rank)
    }
    return {(0,), *beside_channels}


def _in_place(flat: np.ndarray, piece: Piece, shape: tuple[int, ...]) -> np.ndarray:
    """Return a piece's elements where they lie in the output, with zeros around them."""
    whole = np.zeros(shape, flat.dtype)
    whole.reshape(-1)[piece.part.where] = flat
    return whole


def _spread(values: np.ndarray, counted: np.ndarray, axes: tuple[int, ...]) -> float:
    """Return the norm of the counted values, less their mean along the axes. The others are zeros."""
    count = np.maximum(counted.sum(axes, keepdims=True), 1)
    mean = values.sum(axes, keepdims=True) / count
    return _norm(np.where(counted, values - mean, 0.0))


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values.ravel()))
