"""Finds the samples that lie near a given one, without measuring the distance to each.

Two samples are at least as far apart as their *places* along any one direction. So the table keeps them
in the order of those, and a search measures only the *window* of rows whose place is near enough. A wide
window is first sifted by the places along further directions.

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
_DIRECTIONS = 8  # where each lets a third of the rows through, all let one in thousands
_ROUNDING = 1e-12  # a hundred times what float64 loses in a sum over one sample
_UNDERFLOW = 1e-150  # a smaller difference has a square of zero, so it measures as none


class Equals(NamedTuple):
    """The tensors that have one and the same sample."""

    gap: float  # its relative distance from the sample that was sought
    indices: np.ndarray  # in the order of the trace


class SampleTable:
    """The samples of some tensors of one size. Equal samples share a row."""

    def __init__(self, samples: Mapping[int, np.ndarray]) -> None:
        """`samples` has at least one, by the index of its tensor, in the order of the trace."""
        holders: dict[bytes, list[int]] = {}
        for index, sample in samples.items():
            holders.setdefault((sample + 0.0).tobytes(), []).append(index)  # the sum makes -0 into 0
        groups = list(holders.values())

        rows = np.array([samples[group[0]] for group in groups])
        places = np.einsum("ij,dj->di", rows, _directions(rows.shape[1]))
        order = np.argsort(places[0])
        self._places = np.ascontiguousarray(places[:, order])  # by direction, and then by row
        self._first_places: list[float] = self._places[0].tolist()
        self._rows = rows[order]
        self._squares = np.einsum("ij,ij->i", self._rows, self._rows)
        # The tensors, row by row, and where each row's begin.
        self._indices = np.array([index for row in order for index in groups[row]])
        self._starts = np.cumsum([0, *(len(groups[row]) for row in order)])

    def count_rows(self, sought: Sought, within: float) -> int:
        """Count the rows that a search would have to look at."""
        start, stop = self._window(sought, within)
        return stop - start

    def count_likely_rows(self, sought: Sought, within: float) -> int:
        """Count those of them that it would have to measure."""
        return len(self._sifted(sought, within, *self._window(sought, within)))

    def near(self, sought: Sought, within: float, among: np.ndarray | None = None) -> list[Equals]:
        """Return the tensors that lie `within` a relative distance of a sample, in no order.

        `among` says for each tensor of the trace whether it may be returned.
        """
        start, stop = self._window(sought, within)
        if start == stop:
            return []
        if among is None:
            rows = self._sifted(sought, within, start, stop)
        else:
            first, end = self._starts[start], self._starts[stop]
            is_allowed = among[self._indices[first:end]]
            rows = start + np.flatnonzero(
                np.logical_or.reduceat(is_allowed, self._starts[start:stop] - first)
            )
        if len(rows) > FEW_ROWS:
            # Written out as a product, a distance is quicker to get, and rougher.
            chosen = slice(start, stop) if len(rows) == stop - start else rows
            squares = self._squares[chosen] + sought.length**2
            products = np.einsum("ij,j->i", self._rows[chosen], sought.sample)
            rows = rows[(1 - _ROUNDING) * squares - 2 * products <= sought.radius(within) ** 2]

        gaps = sampling.distances(self._rows[rows], sought.sample)
        is_near = gaps <= within
        groups = []
        for row, gap in zip(rows[is_near].tolist(), gaps[is_near].tolist(), strict=True):
            indices = self._indices[self._starts[row] : self._starts[row + 1]]
            groups.append(Equals(gap, indices if among is None else indices[among[indices]]))
        return groups

    def _window(self, sought: Sought, within: float) -> tuple[int, int]:
        radius, place = sought.radius(within), float(sought.places[0])
        start = bisect.bisect_left(self._first_places, place - radius)
        return start, bisect.bisect_right(self._first_places, place + radius, start)

    def _sifted(self, sought: Sought, within: float, start: int, stop: int) -> np.ndarray:
        """Return the rows of a window; of a wide one, only those that are near along every direction."""
        if stop - start <= FEW_ROWS:
            return np.arange(start, stop)
        offsets = np.abs(self._places[:, start:stop] - sought.places[:, None])
        return start + np.flatnonzero(offsets.max(axis=0) <= sought.radius(within))


class Sought:
    """A sample to search for."""

    def __init__(self, sample: np.ndarray) -> None:
        self.sample = sample
        self.length = math.sqrt(np.einsum("i,i", sample, sample))
        self.places = np.einsum("j,dj->d", sample, _directions(len(sample)))

    def radius(self, within: float) -> float:
        """Return a little more than the absolute distance that a relative one stands for."""
        radius = within * (self.length or 1.0)  # as in `sampling.distances`
        return radius + _ROUNDING * (radius + self.length) + _UNDERFLOW


@functools.cache
def _directions(size: int) -> np.ndarray:
    """Return rows of length 1. They are drawn, so that no pattern of a model's tensors is blind to them."""
    directions = np.random.default_rng(size).standard_normal((_DIRECTIONS, size))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)
