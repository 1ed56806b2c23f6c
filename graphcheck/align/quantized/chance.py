"""Tells what a sound grid loses by chance, on a tensor too small to show its range, from a wrong scale.

The idea: a few values may all lie near zero, where half a step is a large error, or one of them may lie past
the calibrated range. Neither says anything about the scale.

The invariant: a cause is dropped only where the candidate's values are the reference's, rounded to the
candidate's own grid. The outputs' budget binds either way.
"""

from __future__ import annotations

import numpy as np

from graphcheck.align.blame import Cause
from graphcheck.align.match.grid_limits import LEAST_TELLING
from graphcheck.align.match.grids import Grid
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.quantized.grid_rows import grids_of_span
from graphcheck.tensors.metrics import difference

_FEW = 8  # fewer elements all lie near zero, where half a step is a large error, on over 1 sample in 200
_TAIL_SHARE = 0.02  # of the elements, or one: a calibration set of a few samples leaves no more outside
_TAIL_REACH = 1 / 8  # of the range: one standard deviation or so, and a halved scale clips by up to a half


def without_chance(shadow: Shadow, causes: list[Cause]) -> list[Cause]:
    """Return the causes without those that a sound grid makes on a small tensor."""
    if not causes:
        return []
    sound_grids = [grid for grid in shadow.grids.values() if not grid.misread]
    return [cause for cause in causes if not _is_chance(shadow, cause, sound_grids)]


def _is_chance(shadow: Shadow, cause: Cause, sound_grids: list[Grid]) -> bool:
    """Say whether a cause is at a small tensor, and one of the grids in its span explains it."""
    if cause.finding.kind != "value" or cause.value is None or cause.value.size >= LEAST_TELLING:
        return False
    arrays = cause.arrays()
    if arrays is None:
        return False
    expected, actual = arrays
    for grid in grids_of_span(shadow, cause, sound_grids):
        if grid.operand().size == cause.value.size and explains(grid, expected, actual, cause.finding.limit):
            return True
    return False


def explains(grid: Grid, expected: np.ndarray, actual: np.ndarray, limit: float) -> bool:
    """Say whether a pair is over its limit only by this grid's rounding of a few values, or by a tail."""
    if expected.shape != actual.shape or not 0 < expected.size < LEAST_TELLING:
        return False

    rounded = grid.rounded(expected)
    is_within_a_step = np.abs(rounded - actual).max() <= grid.step
    is_what_the_grid_gives = is_within_a_step or difference(rounded, actual).l2 <= limit
    if not is_what_the_grid_gives:
        return False

    past_range = np.maximum(grid.low - expected, expected - grid.high)
    is_clipped = past_range > grid.step
    clips_few = is_clipped.sum() <= max(1, _TAIL_SHARE * expected.size)
    clips_little = past_range.max() <= _TAIL_REACH * (grid.high - grid.low)
    if not (clips_few and clips_little):
        return False

    if expected.size < _FEW:
        return True
    rounded_without_clipping = np.where(is_clipped, expected, rounded)
    return bool(difference(expected, rounded_without_clipping).l2 <= limit)
