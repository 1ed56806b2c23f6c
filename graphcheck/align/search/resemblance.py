"""Measures how much a tensor resembles a result that it does not agree with."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.choosing import SMALLEST_TELLING
from graphcheck.align.match.partner import Partner, Shape
from graphcheck.align.search.tape_queries import views_of
from graphcheck.precision import FP16
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import is_exact

NEAR = 0.3  # unrelated tensors lie 1.4 apart, and still 0.8 after a ReLU
CLOSE = 0.05  # so close a pair is no accident, even where its elements are few or share an offset
_SAME_ELEMENT = 1e-2  # elements that a sparse fault spared agree this well at any float precision
_SPARED = 0.6  # clearly more than half, as a ReLU or an abs leaves half of its operand unchanged
_FEWEST_UNBATCHED = 2  # axes; any vector is a row of some other length


@dataclass(frozen=True)
class Suspect:
    """A possible partner that does not agree."""

    partner: Partner
    gap: float  # between their samples
    near: bool  # its values are plainly related to the result's


def as_suspect(
    catalog: Catalog, index: int, value: Value, array: np.ndarray, inherited: sampling.Order = None
) -> Suspect:
    """Return a tensor as a suspect for a value that computes to `array`, in its likeliest axis order.

    `inherited` is the order in which the candidate holds the value's operand, as with channels last.
    """
    item = catalog.items[index]
    partner = Partner(index, array.shape)
    expected = sampling.glimpse(array)
    actual = catalog.glimpse(partner)
    if item.dtype == np.float16:  # what it cannot hold is infinite there, which a sample has as 0
        expected = np.where(np.abs(expected) > FP16.largest, 0.0, expected)
    gap = float(sampling.distances(actual[None], expected)[0])
    if gap <= NEAR:
        return Suspect(partner, gap, near=True)

    transposed = catalog.transposed(array, [index], NEAR)
    if transposed:
        return Suspect(transposed[0].partner, transposed[0].gap, near=True)
    if _most_elements_agree(expected, actual):
        return Suspect(partner, gap, near=True)
    if inherited and not item.layout and _merges_into(array.shape, inherited, item.shape):
        partner = Partner(index, array.shape, inherited)
    elif not item.layout and item.shape != array.shape:
        partner = Partner(index, array.shape, _guess_axis_order(value, array.shape, item.shape))
    return Suspect(partner, gap, near=False)


def _most_elements_agree(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Say whether two samples differ as a sparse fault makes them; zeros on both sides do not count."""
    telling = (expected != 0) | (actual != 0)
    agreeing = np.abs(actual - expected) <= _SAME_ELEMENT * np.abs(expected)
    return bool(telling.sum() >= SMALLEST_TELLING and agreeing[telling].mean() > _SPARED)


def _guess_axis_order(value: Value, shape: Shape, candidate_shape: Shape) -> sampling.Order:
    """Return how the candidate moved a result's axes, where no values show it.

    A view of the result that has the candidate's shape says how, or else the shapes do.
    """
    orders = list(sampling.other_orders(shape))
    if orders and shape == value.shape:
        for view in views_of(value):
            if view.shape == candidate_shape:
                return _order_of_view(value, view, orders)
    for order in orders:
        if tuple(shape[axis] for axis in order) == candidate_shape:
            return order
    if _merges_into(shape, range(len(shape)), candidate_shape):
        return None
    return next((order for order in orders if _merges_into(shape, order, candidate_shape)), None)


def _merges_into(shape: Shape, order: Iterable[int], candidate_shape: Shape) -> bool:
    """Say whether a shape, with its axes in an order, becomes another by merging neighbours."""
    borders = set(itertools.accumulate((shape[axis] for axis in order), operator.mul, initial=1))
    return borders.issuperset(itertools.accumulate(candidate_shape, operator.mul))


def _order_of_view(value: Value, view: Value, orders: list[tuple[int, ...]]) -> sampling.Order:
    """Return the one of `orders` in which a view has a value's elements, by replaying it on labels."""
    labels = torch.arange(value.size, device=value.device).view(value.shape)
    moved = Replay({value: lambda: labels}).get(view)
    if moved is None:
        return None
    for order in orders:
        if labels.permute(order).ravel().equal(moved.ravel()):
            return order
    return None


def as_resized(
    catalog: Catalog, index: int, array: np.ndarray, inherited: sampling.Order = None
) -> Partner | None:
    """Return a tensor that is like an array but for the length of an axis or two, as after a wrong pad.

    It may have its axes in the `inherited` order, and may lack a batch axis of size 1.
    """
    item = catalog.items[index]
    if item.layout or not catalog.readable(index) or array.ndim == 0:
        return None
    if is_exact(item.dtype) != is_exact(array.dtype) or catalog.fits(index, array.shape):
        return None
    lacks_the_batch = len(item.shape) == array.ndim - 1 >= _FEWEST_UNBATCHED and array.shape[0] == 1
    stored = (1, *item.shape) if lacks_the_batch else item.shape
    if len(stored) != array.ndim:
        return None

    def count_resized(partner: Partner) -> int:
        return sum(length != wanted for length, wanted in zip(partner.shape, array.shape, strict=True))

    readings = [Partner(index, stored)]
    if inherited:
        readings.insert(0, Partner(index, tuple(stored[axis] for axis in np.argsort(inherited)), inherited))
    partner = min(readings, key=count_resized)
    spatial_axes = array.ndim - 2  # all but batch and channels
    return partner if count_resized(partner) <= max(spatial_axes, 1) else None
