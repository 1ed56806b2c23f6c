"""Shrinks a pair of tensors to what the report page draws."""

from __future__ import annotations

import math

import numpy as np

from graphcheck.results import Picture
from graphcheck.tensors.metrics import HUGE, as_real, element_gaps, usual_channel_axis

BINS = 24
CHANNELS = 32  # more rows would be under five pixels high
POSITIONS = 24
CELLS = 384  # of one map, which keeps a page of 5,000 layers under 5 MB
PEAK, NOT_FINITE = 254, 255  # shades
_HISTOGRAM_SAMPLES = 1 << 15


def picture(expected: np.ndarray, actual: np.ndarray, axis: int | None = None) -> Picture | None:
    """Return histograms of both sides, and the worst difference by position and by channel, along `axis`."""
    if not expected.size:
        return None
    actual = actual.reshape(expected.shape)
    axis = usual_channel_axis(expected.ndim) if axis is None else axis
    gaps = element_gaps(expected, actual)
    if expected.dtype.kind == "c":
        gaps = gaps.max(axis=-1)
    grid = (1, 1, -1) if axis is None else (math.prod(gaps.shape[:axis]), gaps.shape[axis], -1)
    gaps = gaps.reshape(grid)
    # Among equals this is the first in the tensor's own order, as a finding's worst element is.
    outer, channel, inner = map(int, np.unravel_index(gaps.argmax(), gaps.shape))
    position = outer * gaps.shape[2] + inner
    gaps = gaps.swapaxes(0, 1).reshape(gaps.shape[1], -1)
    peak = float(gaps.max(initial=0, where=np.isfinite(gaps)))
    sides = as_real(expected).ravel(), as_real(actual).ravel()
    return Picture(
        *_histograms(*sides),
        peak,
        _shades(gaps, peak),
        expected.shape,
        axis,
        (channel, position) if gaps[channel, position] else None,
        (_count_nonfinite(sides[0]), _count_nonfinite(sides[1])),
    )


def _count_nonfinite(values: np.ndarray) -> int:
    return values.size - int(np.count_nonzero(np.isfinite(values)))


def _histograms(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float, list[int], list[int]]:
    step = (expected.size // _HISTOGRAM_SAMPLES) | 1
    sides = [x[np.abs(x) < HUGE].astype(np.float64) for x in (expected[::step], actual[::step])]
    both = np.concatenate(sides)
    low, high = (float(both.min()), float(both.max())) if both.size else (0.0, 0.0)
    bins = [((x - low) / ((high - low) or 1.0) * BINS).astype(int).clip(0, BINS - 1) for x in sides]
    left, right = (np.bincount(x, minlength=BINS).tolist() for x in bins)
    return low, high, left, right


def _shades(gaps: np.ndarray, peak: float) -> list[list[int]]:
    """Each cell is the worst of its group, rounded up, so that only equal elements leave it blank."""
    rows = min(len(gaps), CHANNELS)
    for axis, parts in ((1, min(gaps.shape[1], POSITIONS, CELLS // rows)), (0, rows)):
        gaps = np.maximum.reduceat(gaps, np.arange(parts) * gaps.shape[axis] // parts, axis=axis)
    shades = np.ceil(gaps.astype(np.float64) / (peak or 1.0) * PEAK)
    return np.where(np.isfinite(gaps), shades, NOT_FINITE).astype(int).tolist()
