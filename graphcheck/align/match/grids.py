"""Reads the QuantizeLinear and DequantizeLinear pairs of a trace: each one's grid, and what it lost."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphcheck.align.match.catalog import Catalog
from graphcheck.precision import INT8
from graphcheck.tensors.metrics import HUGE
from graphcheck.tensors.trace import Op

_DEFAULT_ZERO_POINT = np.zeros((), np.uint8)  # as ONNX specifies for a node that is given none
_QUANTILES = 33  # enough to tell apart the few tensors of one span
_ENOUGH_FOR_LEVELS = 256**2  # so many elements show two neighbouring levels of an 8-bit grid


class GridLoss(NamedTuple):
    """What a grid did to its operand in one run, as two L2 norms."""

    lost: float  # of what rounding and clipping took away
    whole: float  # of what there was


class _ScaleAndZero(NamedTuple):
    """How one node turns floats into integers, or back."""

    scale: float
    zero_point: int
    dtype: np.dtype  # of the integers


@dataclass(frozen=True, eq=False, kw_only=True)
class Levels:
    """Evenly spaced numbers, of which zero is one."""

    step: float  # between two neighbouring numbers
    low: float  # the least number
    high: float  # and the greatest

    def rounded(self, array: Any) -> Any:
        """Return the elements of an array or a tensor rounded to its steps, and clipped to its range."""
        return ((array / self.step).round() * self.step).clip(self.low, self.high)


def quantiles_of(array: np.ndarray) -> np.ndarray:
    """Return evenly spaced ones of an array's sorted elements, which no order of its axes changes."""
    places = np.linspace(0, array.size - 1, _QUANTILES).astype(int)
    return np.sort(array, axis=None)[places].astype(np.float64).clip(-HUGE, HUGE)


def step_shown_by(quantized: np.ndarray) -> float:
    """Return the least distance between a tensor's values, or 0 if they show no 8-bit grid."""
    stride = (quantized.size // _ENOUGH_FOR_LEVELS) | 1  # odd, so that it does not keep to a few channels
    levels = np.unique(quantized.ravel()[::stride])
    if not 1 < levels.size <= INT8.levels + 1:
        return 0.0
    return float(np.diff(levels).min())


@dataclass(frozen=True, eq=False)
class Grid(Levels):
    """One activation's way to 8 or 16 bits and back. Tensors are known by their place in the trace."""

    catalog: Catalog
    source: int  # the float tensor that is quantized
    quantized: int  # its integers
    copies: tuple[int, ...]  # the floats that its DequantizeLinear nodes made of those

    @property
    def scale(self) -> int:
        """The constant that holds its step, which the results of a Reshape or a MaxPool share."""
        return self.catalog.parents[self.quantized][1]

    @functools.cached_property
    def misread(self) -> list[int]:
        """The copies that are made with another scale or zero point than the integers were."""
        written = _scale_and_zero(self.catalog, self.quantized)
        if written is None:
            return []
        misread = []
        for copy in self.copies:
            read = _scale_and_zero(self.catalog, copy)
            if read is not None and (read.scale != written.scale or read.zero_point != written.zero_point):
                misread.append(copy)
        return misread

    @functools.cached_property
    def size(self) -> int:
        """How many elements it rounds."""
        return math.prod(self.catalog.items[self.source].shape)

    @functools.cached_property
    def quantiles(self) -> np.ndarray:
        """Those of the elements that it was given."""
        return quantiles_of(self.catalog.items[self.source].read())

    def operand(self) -> np.ndarray:
        """Return the values that it was given, as finite numbers.

        A grid that starts at zero may stand for a ReLU too, so what lies below zero is not its loss.
        """
        array = np.nan_to_num(self.catalog.items[self.source].read().astype(np.float32))
        least = 0 if self.low == 0 else -HUGE
        return array.clip(least, HUGE)

    @functools.cached_property
    def loss(self) -> GridLoss:
        """What its rounding and clipping took from this run."""
        operand = self.operand().astype(np.float64)
        lost = np.linalg.norm(self.rounded(operand) - operand)
        return GridLoss(lost=float(lost), whole=float(np.linalg.norm(operand)))

    @property
    def shrinkage(self) -> float:
        """The share by which it made this run's values smaller, by clipping them or rounding them to zero."""
        operand = self.operand().astype(np.float64).ravel()
        squares = float(operand @ operand)
        return max(1 - float(self.rounded(operand) @ operand) / squares, 0.0) if squares else 0.0


def grids_of(catalog: Catalog) -> Iterator[Grid]:
    """Yield the grids of a trace that have one constant scale, and an activation that was tapped."""
    for index, item in enumerate(catalog.items):
        if Op.QUANTIZES not in item.kind:
            continue
        parameters = _scale_and_zero(catalog, index)
        if parameters is None:
            continue
        source = catalog.parents[index][0]
        operand = catalog.items[source]
        if not catalog.readable(source) or operand.role == "constant" or operand.layout:
            continue

        integers = np.iinfo(parameters.dtype)
        yield Grid(
            catalog,
            source=source,
            quantized=index,
            copies=tuple(dequantized_copies(catalog, index)),
            step=parameters.scale,
            low=(integers.min - parameters.zero_point) * parameters.scale,
            high=(integers.max - parameters.zero_point) * parameters.scale,
        )


def dequantized_copies(catalog: Catalog, quantized: int) -> list[int]:
    """Return the tensors that DequantizeLinear nodes made of these integers."""
    return [child for child in catalog.children[quantized] if Op.DEQUANTIZES in catalog.items[child].kind]


def _scale_and_zero(catalog: Catalog, index: int) -> _ScaleAndZero | None:
    """Return the parameters of the node that made a tensor, if it has one sound scale and uses integers."""
    operands = catalog.parents[index][1:]
    if not operands or not all(_is_one_number(catalog, operand) for operand in operands):
        return None
    scale = catalog.items[operands[0]].read()
    zero_point = catalog.items[operands[1]].read() if len(operands) > 1 else _DEFAULT_ZERO_POINT
    if zero_point.dtype.kind not in "iu" or not 0 < scale.item() < HUGE:
        return None
    return _ScaleAndZero(float(scale.item()), int(zero_point.item()), zero_point.dtype)


def _is_one_number(catalog: Catalog, index: int) -> bool:
    return catalog.readable(index) and bool(np.prod(catalog.items[index].shape) == 1)
