"""Shortlists the candidate's tensors that look like a given one.

Reading every tensor for every result would take too long. So each tensor is reduced to a small sample of
its elements, at positions that depend on its size alone. The samples of all tensors of one size are the
rows of one `SampleTable`, which finds those that lie near a result's.

A table is built when it is first asked for, and then kept. Samples only shortlist: no verdict rests on one.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphcheck import layouts
from graphcheck.align.match.partner import (
    Partner,
    Shape,
    fits_shape,
    glimpse_of_tensor,
    is_readable,
    read_as,
    real_size,
)
from graphcheck.align.match.sample_table import FEW_ROWS, Equals, SampleTable, Sought
from graphcheck.precision import FP32
from graphcheck.reference import sampling
from graphcheck.tensors.trace import Traced

ABOUT_EQUAL = 1.5  # two distances within this factor, taken from samples, cannot be told apart
_FEW_LOOKALIKES = 16  # ranking so many costs less than finding out which of them need it
_WIDENING = 4  # of a search that has found too little; all narrower ones then cost less than the last


class Lookalike(NamedTuple):
    """A possible partner. Look-alikes sort by their gap, and then by their place in the trace."""

    gap: float  # the relative distance between its sample and the result's
    partner: Partner


class Surroundings:
    """The tensors that can be read in one array's shape, by their distance from it."""

    def __init__(
        self, shape: Shape, sought: Sought, tables: list[SampleTable], among: np.ndarray | None = None
    ) -> None:
        self._shape = shape
        self._sought = sought
        self._tables = tables
        self._among = among
        self._found: dict[float, list[Equals]] = {}

    def among(self, allowed: np.ndarray) -> Surroundings:
        """Return the same search, of only some tensors. `allowed` has a truth value for each of the trace."""
        return Surroundings(self._shape, self._sought, self._tables, allowed)

    def lookalikes(self, within: float) -> list[Lookalike]:
        """Return the tensors that lie `within` a relative distance, nearest first."""
        lookalikes = []
        for gap, indices in self.groups(within):
            lookalikes += [Lookalike(gap, Partner(index, self._shape)) for index in indices.tolist()]
        return sorted(lookalikes)

    def groups(self, within: float) -> list[Equals]:
        """Return the same tensors, with those that have equal samples together."""
        for searched, found in self._found.items():
            if searched > within:
                return [group for group in found if group.gap <= within]
        if within not in self._found:
            groups = []
            for table in self._tables:
                groups += table.near(self._sought, within, self._among)
            self._found[within] = sorted(groups, key=lambda group: group.gap)
        return self._found[within]

    def outwards(self, within: float) -> Iterator[Equals]:
        """Yield the same groups, and search only about as far as the caller reads."""
        radii = [within]
        while radii[-1] > FP32.epsilon and self._has_many_rows(radii[-1]):
            radii.append(radii[-1] / _WIDENING)
        count = 0
        for radius in reversed(radii):
            groups = self.groups(radius)
            yield from groups[count:]
            count = len(groups)

    def is_crowded(self, within: float) -> bool:
        """Say whether it would take long to find or to rank all that lie `within` a distance."""
        if any(table.count_likely_rows(self._sought, within) > FEW_ROWS for table in self._tables):
            return True
        return sum(len(group.indices) for group in self.groups(within)) > _FEW_LOOKALIKES

    def _has_many_rows(self, within: float) -> bool:
        return sum(table.count_rows(self._sought, within) for table in self._tables) > FEW_ROWS


class SampleIndex:
    """The samples of one trace's tensors."""

    def __init__(self, items: Sequence[Traced]) -> None:
        self._items = items
        self._by_size: dict[int, list[int]] = collections.defaultdict(list)
        # A blocked layout is padded and has lost its logical shape, so its size does not say what it fits.
        self._by_blocking: dict[tuple[str, Shape], list[int]] = collections.defaultdict(list)
        for index, item in enumerate(items):
            if item.layout:
                self._by_blocking[item.layout, item.shape].append(index)
            elif is_readable(item):
                self._by_size[real_size(item)].append(index)
        self._samples: dict[int, np.ndarray] = {}
        self._plain_tables: dict[tuple[int, bool], SampleTable | None] = {}
        self._blocked_tables: dict[tuple[str, Shape, Shape], SampleTable] = {}

    def around(self, array: np.ndarray, *, constants: bool) -> Surroundings:
        """Return the search for an array's look-alikes."""
        tables = [table for table in self._tables_for(array.shape, constants=constants) if table is not None]
        return Surroundings(array.shape, Sought(sampling.glimpse(array)), tables)

    def transposed(self, array: np.ndarray, among: Iterable[int], within: float) -> list[Lookalike]:
        """Return those of a few tensors that look like the array in another axis order, nearest first."""
        indices = []
        for index in among:
            item = self._items[index]
            if not item.layout and fits_shape(item, array.shape):
                indices.append(index)
        if not indices:
            return []
        samples = np.array([self._sample_of(index) for index in indices])
        lookalikes = []
        for order in sampling.other_orders(array.shape):
            gaps = sampling.distances(samples, sampling.glimpse(array.transpose(order)))
            for row in np.flatnonzero(gaps <= within):
                lookalikes.append(Lookalike(float(gaps[row]), Partner(indices[row], array.shape, order)))
        return sorted(lookalikes)

    def _tables_for(self, shape: Shape, *, constants: bool) -> Iterator[SampleTable | None]:
        """Yield the tables of all tensors that can be read in a shape."""
        size = math.prod(shape)
        yield self._plain_table(size, of_constants=False)
        if constants:
            yield self._plain_table(size, of_constants=True)
        for layout, device_shape in self._by_blocking:
            if math.prod(device_shape) >= size and layouts.fits(device_shape, layout, shape):
                yield self._blocked_table(layout, device_shape, shape)

    def _plain_table(self, size: int, *, of_constants: bool) -> SampleTable | None:
        """Return the table of one size, if any. Constants have their own, so no weight is read in vain."""
        key = (size, of_constants)
        if key not in self._plain_tables:
            samples = {}
            for index in self._by_size.get(size, ()):
                is_constant = self._items[index].role == "constant"
                if is_constant == of_constants:
                    samples[index] = self._sample_of(index)
            self._plain_tables[key] = SampleTable(samples) if samples else None
        return self._plain_tables[key]

    def _blocked_table(self, layout: str, device_shape: Shape, shape: Shape) -> SampleTable:
        """Return the table of the tensors with one blocking, each unpacked to `shape`."""
        key = (layout, device_shape, shape)
        if key not in self._blocked_tables:
            indices = self._by_blocking[layout, device_shape]
            samples = {index: sampling.glimpse(read_as(self._items[index], shape)) for index in indices}
            self._blocked_tables[key] = SampleTable(samples)
        return self._blocked_tables[key]

    def _sample_of(self, index: int) -> np.ndarray:
        """Return the sample of a tensor that has no blocked layout."""
        if index not in self._samples:
            self._samples[index] = glimpse_of_tensor(self._items[index])
        return self._samples[index]
