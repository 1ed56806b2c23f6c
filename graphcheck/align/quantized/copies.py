"""Measures an activation's quantized copy against the result that it stands for.

Two things are measured. The error shows a grid that clips or is shifted. The *coarseness* shows one that
wastes its bits: it is the grid's step, over the step that the values' own range needs. Both yardsticks come
from the values and not from the candidate's scales, which would excuse themselves.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.quantized.chance import LEAST_TELLING
from graphcheck.align.quantized.grid_rows import is_clipped_next
from graphcheck.align.quantized.grids import Grid
from graphcheck.precision import INT8
from graphcheck.reference import kinds, noise, sampling
from graphcheck.reference.replay import Replay
from graphcheck.tensors.metrics import difference

FLOOR = INT8.floor(steps=1, terms=1)  # the error that any int8 tensor may have
TOO_COARSE = 6  # a grid that many times too coarse has lost over two of its eight bits
# A calibration set has a wider range than any one sample, so a healthy grid is somewhat coarser than needed.
_OVER_OWN_RANGE = 2
_ENOUGH_FOR_LEVELS = LEAST_TELLING**2  # so many elements show two neighbouring levels of an 8-bit grid


class MeasuredCopy(NamedTuple):
    """A quantized copy of a row's result, or of something in its span."""

    row: Row
    partner: Partner  # the copy, or else the row's own partner
    error: float
    limit: float  # infinite where only the coarseness is judged
    coarseness: float  # 0 if it is not known


def measure(shadow: Shadow, row: Row, partner: Partner) -> MeasuredCopy:
    """Measure a quantized tensor that stands for a row's result: its own partner, or a copy of that."""
    tensor = shadow.given[row.value]()
    unrounded = sampling.plain(tensor)
    quantized = shadow.catalog.read(partner)
    if partner is row.partner:  # its error has been judged with the row
        error = row.verdict.error
        limit = math.inf
    else:
        error = difference(unrounded, quantized, masks=True).l2
        limit = limit_for(row, tensor)

    # A softmax or a sigmoid has the range from 0 to 1, however little of that its values use.
    step = 0.0 if kinds.is_unit(row.value.step) else _step_shown_by(quantized)
    return MeasuredCopy(row, partner, error, limit, coarseness_of(step / row.value.quietness, unrounded))


def _step_shown_by(quantized: np.ndarray) -> float:
    """Return the least distance between a tensor's values, or 0 if they show no 8-bit grid."""
    stride = (quantized.size // _ENOUGH_FOR_LEVELS) | 1  # odd, so that it does not keep to a few channels
    levels = np.unique(quantized.ravel()[::stride])
    if not 1 < levels.size <= INT8.levels + 1:
        return 0.0
    return float(np.diff(levels).min())


def limit_for(row: Row, tensor: Any) -> float:
    """Return the error that a quantized copy of a row's result may have, given that result."""
    on_ideal_grid = sampling.plain(noise.Lossy(INT8).enter(row.value, tensor))
    least_noise = INT8.noise(sampling.plain(tensor), on_ideal_grid)
    return INT8.limit(FLOOR, _OVER_OWN_RANGE * least_noise)


def coarseness_of(step: float, array: np.ndarray) -> float:
    """Return how many times wider a step is than these values need, or 0 if they do not show their range."""
    width = float(array.max(initial=0)) - float(array.min(initial=0))
    if array.size < LEAST_TELLING or not 0 < width < math.inf:
        return 0.0
    return step * INT8.levels / width


def spoils_plain_run(grid: Grid, row: Row) -> bool:
    """Say whether a grid would also spoil a row's result in the plain run, where no fault has moved it."""
    if is_clipped_next(row):
        return False
    tensor = Replay().get(row.value)
    if tensor is None:
        return False
    plain = sampling.plain(tensor)
    error = difference(plain, grid.rounded(plain), masks=True).l2
    coarseness = coarseness_of(grid.step / row.value.quietness, plain)
    is_too_coarse = coarseness > TOO_COARSE and not kinds.is_unit(row.value.step)
    if is_too_coarse and error > FLOOR:
        return True
    return error > limit_for(row, tensor)
