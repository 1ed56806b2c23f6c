"""Says what a sound grid may do to one tensor.

Two things are bounded. The error shows a grid that clips or is shifted. The *coarseness* shows one that
wastes its bits: it is the grid's step, over the step that the values' own range needs. Both yardsticks come
from the values and not from the candidate's scales, which would excuse themselves.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphcheck.align.match.grids import Levels
from graphcheck.precision import INT8
from graphcheck.reference import kinds, noise, sampling
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import difference

FLOOR = INT8.floor(steps=1, terms=1)  # the error that any int8 tensor may have
TOO_COARSE = 6  # a grid that many times too coarse has lost over two of its eight bits
LEAST_TELLING = 256  # fewer elements do not show their range
# A calibration set has a wider range than any one sample, so a healthy grid is somewhat coarser than needed.
_OVER_OWN_RANGE = 2


def limit_for(value: Value, tensor: Any) -> float:
    """Return the error that a quantized copy of a value may have, given its elements."""
    on_ideal_grid = sampling.plain(noise.Lossy(INT8).enter(value, tensor))
    least_noise = INT8.noise(sampling.plain(tensor), on_ideal_grid)
    return INT8.limit(FLOOR, _OVER_OWN_RANGE * least_noise)


def coarseness_of(step: float, array: np.ndarray) -> float:
    """Return how many times wider a step is than these values need, or 0 if they do not show their range."""
    width = float(array.max(initial=0)) - float(array.min(initial=0))
    if array.size < LEAST_TELLING or not 0 < width < math.inf:
        return 0.0
    return step * INT8.levels / width


def spoils(levels: Levels, value: Value, tensor: Any) -> bool:
    """Say whether a grid is wrong for these elements of a value.

    What the value's only reader cuts off anyway, as a ReLU does, need not fit into it.
    """
    is_cut_off = len(value.users) == 1 and kinds.clips(value.users[0]) and len(value.users[0].inputs) == 1
    if is_cut_off:
        tensor = value.users[0].run([tensor], False)[0]
    exact = sampling.plain(tensor)
    error = difference(exact, levels.rounded(exact), masks=True).l2
    coarseness = coarseness_of(levels.step / value.quietness, exact)
    is_too_coarse = coarseness > TOO_COARSE and not kinds.is_unit(value.step)
    if is_too_coarse and error > FLOOR:
        return True
    return error > limit_for(value, tensor)
