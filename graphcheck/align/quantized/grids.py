"""Reads the QuantizeLinear and DequantizeLinear pairs of a trace: each one's grid, and what it lost."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from graphcheck.align.match.catalog import Catalog
from graphcheck.tensors.metrics import HUGE
from graphcheck.tensors.trace import Op


@dataclass(frozen=True, eq=False)
class Grid:
    """One activation's way to 8 or 16 bits and back. Tensors are known by their place in the trace."""

    catalog: Catalog
    source: int
    quantized: int
    copies: tuple[int, ...]  # what its DequantizeLinear nodes made
    step: float
    low: float
    high: float

    @property
    def scale(self) -> int:
        """The constant that holds its step, which the results of a Reshape or a MaxPool share."""
        return self.catalog.parents[self.quantized][1]

    @property
    def misread(self) -> list[int]:
        """The copies that are made with another scale or zero point than the integers were."""
        own = _parameters(self.catalog, self.quantized)
        return [
            i for i in self.copies if (other := _parameters(self.catalog, i)) and own and other[:2] != own[:2]
        ]

    def before(self) -> np.ndarray:
        """Return its operand; a grid that starts at zero may stand for a ReLU too."""
        array = np.nan_to_num(self.catalog.items[self.source].read().astype(np.float32))
        return array.clip(-HUGE if self.low else 0, HUGE)

    def rounded(self, array: np.ndarray) -> np.ndarray:
        """Return what it would make of other values."""
        return (np.round(array / self.step) * self.step).clip(self.low, self.high)

    @functools.cached_property
    def loss(self) -> tuple[float, float]:
        """The norms of what its rounding and clipping took from this run, and of what there was."""
        before = self.before().astype(np.float64)
        return float(np.linalg.norm(self.rounded(before) - before)), float(np.linalg.norm(before))


def of(catalog: Catalog) -> Iterator[Grid]:
    """Yield those with one constant scale, and an operand that was tapped."""
    items = catalog.items
    for index, item in enumerate(items):
        if Op.QUANTIZES in item.kind and (parameters := _parameters(catalog, index)):
            source, (step, zero, limits) = catalog.parents[index][0], parameters
            if catalog.readable(source) and items[source].role != "constant" and not items[source].layout:
                copies = tuple(i for i in catalog.children[index] if Op.DEQUANTIZES in items[i].kind)
                yield Grid(
                    catalog, source, index, copies, step, (limits[0] - zero) * step, (limits[1] - zero) * step
                )


def _parameters(catalog: Catalog, index: int) -> tuple[float, int, tuple[int, int]] | None:
    """Return a node's scale, its zero point, and the ends of its integers."""
    given = catalog.parents[index][1:]
    if not given or not all(catalog.readable(i) and np.prod(catalog.items[i].shape) == 1 for i in given):
        return None
    scale, zero = [*(catalog.items[i].read() for i in given), np.zeros((), np.uint8)][:2]
    if zero.dtype.kind not in "iu" or not 0 < scale.item() < HUGE:
        return None
    return float(scale.item()), int(zero.item()), (np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
