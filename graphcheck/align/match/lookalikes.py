"""Shortlists the candidate's tensors that look like a given one.

Reading every tensor for every result would take too long. So each tensor is reduced to a small sample of
its elements, at positions that depend on its size alone. The samples of all tensors of one size are the
rows of one table, and a single subtraction compares a result with them all.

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
from graphcheck.reference import sampling
from graphcheck.tensors.trace import Traced

ABOUT_EQUAL = 1.5  # two distances within this factor, taken from samples, cannot be told apart


class Lookalike(NamedTuple):
    """A possible partner. Look-alikes sort by their gap, and then by their place in the trace."""

    gap: float  # the relative distance between its sample and the result's
    partner: Partner


class _SampleTable(NamedTuple):
    """The samples of some tensors, one in each row."""

    indices: list[int]
    samples: np.ndarray

    def near(
        self, sample: np.ndarray, within: float, shape: Shape, order: sampling.Order = None
    ) -> list[Lookalike]:
        """Return the tensors that lie `within` a relative distance of a sample, as partners of `shape`."""
        gaps = sampling.distances(self.samples, sample)
        lookalikes = []
        for row in np.flatnonzero(gaps <= within):
            lookalikes.append(Lookalike(float(gaps[row]), Partner(self.indices[row], shape, order)))
        return lookalikes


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
        self._plain_tables: dict[tuple[int, bool], _SampleTable] = {}
        self._blocked_tables: dict[tuple[str, Shape, Shape], _SampleTable] = {}

    def lookalikes(self, array: np.ndarray, within: float, *, constants: bool) -> list[Lookalike]:
        """Return the tensors whose sampled elements lie `within` a relative distance, nearest first."""
        sample = sampling.glimpse(array)
        lookalikes = []
        for table in self._tables_for(array.shape, constants=constants):
            if table.indices:
                lookalikes += table.near(sample, within, array.shape)
        return sorted(lookalikes)

    def transposed(self, array: np.ndarray, among: Iterable[int], within: float) -> list[Lookalike]:
        """Return those of a few tensors that look like the array in another axis order, nearest first."""
        indices = []
        for index in among:
            item = self._items[index]
            if not item.layout and fits_shape(item, array.shape):
                indices.append(index)
        if not indices:
            return []
        table = self._table_of(indices)
        lookalikes = []
        for order in sampling.other_orders(array.shape):
            sample = sampling.glimpse(array.transpose(order))
            lookalikes += table.near(sample, within, array.shape, order)
        return sorted(lookalikes)

    def _tables_for(self, shape: Shape, *, constants: bool) -> Iterator[_SampleTable]:
        """Yield the tables of all tensors that can be read in a shape."""
        size = math.prod(shape)
        yield self._plain_table(size, of_constants=False)
        if constants:
            yield self._plain_table(size, of_constants=True)
        for layout, device_shape in self._by_blocking:
            if math.prod(device_shape) >= size and layouts.fits(device_shape, layout, shape):
                yield self._blocked_table(layout, device_shape, shape)

    def _plain_table(self, size: int, *, of_constants: bool) -> _SampleTable:
        """Return the table of one size. Constants have their own, so that no weight is read in vain."""
        key = (size, of_constants)
        if key not in self._plain_tables:
            indices = []
            for index in self._by_size.get(size, ()):
                is_constant = self._items[index].role == "constant"
                if is_constant == of_constants:
                    indices.append(index)
            self._plain_tables[key] = self._table_of(indices)
        return self._plain_tables[key]

    def _blocked_table(self, layout: str, device_shape: Shape, shape: Shape) -> _SampleTable:
        """Return the table of the tensors with one blocking, each unpacked to `shape`."""
        key = (layout, device_shape, shape)
        if key not in self._blocked_tables:
            indices = self._by_blocking[layout, device_shape]
            samples = [sampling.glimpse(read_as(self._items[index], shape)) for index in indices]
            self._blocked_tables[key] = _SampleTable(indices, np.array(samples))
        return self._blocked_tables[key]

    def _table_of(self, indices: list[int]) -> _SampleTable:
        """Return a table of tensors that have one size and no blocked layout."""
        for index in indices:
            if index not in self._samples:
                self._samples[index] = glimpse_of_tensor(self._items[index])
        return _SampleTable(indices, np.array([self._samples[index] for index in indices]))
