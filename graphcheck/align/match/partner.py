"""How one of the candidate's tensors is read as one of the reference's, whatever its shape or layout."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from graphcheck import layouts
from graphcheck.reference import sampling
from graphcheck.reference.tape import Value
from graphcheck.tensors.trace import Traced

Shape = tuple[int, ...]


@dataclass(frozen=True, order=True)
class Partner:
    """A candidate tensor, seen in a reference tensor's shape and axis order."""

    index: int  # its position in the trace
    shape: Shape
    order: sampling.Order = None


class ProposedPair(NamedTuple):
    """A reference value and a candidate tensor that may stand for it."""

    value: Value
    partner: Partner


def is_readable(item: Traced) -> bool:
    """Say whether a tensor's values are there, and are numbers."""
    return item.role != "untapped" and item.dtype.kind not in "OUS"


def real_size(item: Traced) -> int:
    """Count the real numbers in a tensor; a complex element is a pair of them."""
    elements = math.prod(item.shape)
    if item.dtype.kind == "c":
        return 2 * elements
    return elements


def fits_shape(item: Traced, shape: Shape) -> bool:
    """Say whether a tensor can be read in this shape."""
    if item.layout:
        return layouts.fits(item.shape, item.layout, shape)
    return is_readable(item) and real_size(item) == math.prod(shape)


def read_as(item: Traced, shape: Shape, order: sampling.Order = None) -> np.ndarray:
    """Return a tensor's values in the reference's shape and axis order."""
    if item.layout:
        return np.asarray(layouts.recover(item.read(), item.layout, shape))
    return sampling.arrange(sampling.plain_array(item.read()), shape, order)


def glimpse_of_tensor(item: Traced) -> np.ndarray:
    """Return a tensor's sampled elements, in its own order. It is read only if they were not taken before."""
    if item.glimpse is not None:
        return item.glimpse
    return sampling.glimpse(sampling.plain_array(item.read()))
