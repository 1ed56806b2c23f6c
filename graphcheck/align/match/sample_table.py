"""Finds the samples that lie near a given one, without measuring the distance to each.

Two samples are at least as far apart as their *places* along any one direction. So the table keeps its samples
in the order of those, and a search measures only the *window* of rows whose place is near enough.

The invariant: a search gives just what measuring every row would. Each bound leaves room for its rounding.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphcheck.reference import sampling

FEW_ROWS = 256  # measuring so many takes about as long as the calls around it
_ROUNDING = 1e-12  # a hundred times what float64 loses in a sum over one sample
_UNDERFLOW = 1e-150  # a smaller difference has a square of zero, so it measures as none


class Equals(NamedTuple):
    """The tensors that have one and the same sample."""

    gap: float  # its relative distance from the sample that was sought
    indices: Mapping[int, None]  # a set, in the order of the trace


class SampleTable:
    """The samples of some tensors of one size. Equal samples share a row."""

    def __init__(self, samples: Mapping[int, np.ndarray]) -> None:
        """`samples` has at least one, by the index of its tensor, in the order of the trace."""
        holders: dict[bytes, dict[int, None]] = {}
        distinct = []
        for index, sample in samples.items():
            key = (sample + 0.0).tobytes()  # the sum makes -0 into 0
            if key not in holders:
                holders[key] = {}
                distinct.append(sample)
            holders[key][index] = None

        rows = np.array(distinct)
        places = np.einsum("ij,j->i", rows, _direction(rows.shape[1]))
        order = np.argsort(places)
        unordered_holders = list(holders.values())
        self._holders = [unordered_holders[row] for row in order]
        self._places: list[float] = places[order].tolist()
        self._rows = rows[order]
        self._squares = np.einsum("ij,ij->i", self._rows, self._rows)

    def count_rows(self, sought: Sought, within: float) -> int:
        """Count the rows that a search would have to look at."""
        start, stop = self._window(sought, within)
        return stop - start

    def near(self, sought: Sought, within: float) -> list[Equals]:
        """Return the tensors that lie `within` a relative distance of a sample, in no order."""
        start, stop = self._window(sought, within)
        if start == stop:
            return []
        rows = np.arange(start, stop)
        if len(rows) > FEW_ROWS:
            # Written out as a product, a distance is quicker to get, and rougher.
            squares = self._squares[start:stop] + sought.length**2
            products = np.einsum("ij,j->i", self._rows[start:stop], sought.sample)
            rows = rows[(1 - _ROUNDING) * squares - 2 * products <= sought.radius(within) ** 2]
        gaps = sampling.distances(self._rows[rows], sought.sample)
        return [Equals(float(gaps[row]), self._holders[rows[row]]) for row in np.flatnonzero(gaps <= within)]

    def _window(self, sought: Sought, within: float) -> tuple[int, int]:
        radius = sought.radius(within)
        start = bisect.bisect_left(self._places, sought.place - radius)
        return start, bisect.bisect_right(self._places, sought.place + radius, start)


class Sought:
    """A sample to search for."""

    def __init__(self, sample: np.ndarray) -> None:
        self.sample = sample
        self.length = math.sqrt(np.einsum("i,i", sample, sample))
        self.place = float(np.einsum("i,i", sample, _direction(len(sample))))

    def radius(self, within: float) -> float:
        """Return a little more than the absolute distance that a relative one stands for."""
        radius = within * (self.length or 1.0)  # as in `sampling.distances`
        return radius + _ROUNDING * (radius + self.length) + _UNDERFLOW


@functools.cache
def _direction(size: int) -> np.ndarray:
    """Return a vector of length 1. It is drawn, so that no pattern of a model's tensors is blind to it."""
    direction = np.random.default_rng(size).standard_normal(size)
    return direction / np.linalg.norm(direction)
