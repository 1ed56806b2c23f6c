"""Tells what a sound grid loses by chance, on a tensor too small to show its range, from a wrong scale.

The outputs' budget binds either way.
"""

from __future__ import annotations

import numpy as np

from graphcheck.align.quantized.grids import Grid
from graphcheck.tensors.metrics import difference

LEAST_TELLING = 256  # fewer elements do not show their range
_FEW = 8  # fewer elements all lie near zero, where half a step is a large error, on over 1 sample in 200
_TAIL_SHARE = 0.02  # of the elements, or one: a calibration set of a few samples leaves no more outside
_TAIL_REACH = 1 / 8  # of the range: one standard deviation or so, and a halved scale clips by up to a half


def explains(grid: Grid, expected: np.ndarray, actual: np.ndarray, limit: float) -> bool:
    """Say whether a pair is over its limit only by this grid's rounding of a few values, or by a tail."""
    if expected.shape != actual.shape or not 0 < expected.size < LEAST_TELLING:
        return False
    rounded = grid.rounded(expected)
    is_the_grids = np.abs(rounded - actual).max() <= grid.step or difference(rounded, actual).l2 <= limit

    past = np.maximum(grid.low - expected, expected - grid.high)
    is_clipped = past > grid.step
    is_a_tail = is_clipped.sum() <= max(1, _TAIL_SHARE * expected.size)
    is_a_tail &= past.max() <= _TAIL_REACH * (grid.high - grid.low)

    rounding = difference(expected, np.where(is_clipped, expected, rounded)).l2
    return bool(is_the_grids and is_a_tail and (expected.size < _FEW or rounding <= limit))
