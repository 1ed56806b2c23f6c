"""A dump's tensor as one logical shape, and how far two such views are apart."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from graphcheck import layouts
from graphcheck.dumps import statistics
from graphcheck.dumps.dump import Dump, Entry
from graphcheck.layouts import Shape
from graphcheck.tensors import metrics

SKETCH_SIZE = 128
_MOST_PADDING = 1024  # a 1 x 1 matrix in FRACTAL_NZ, or one element in C1HWNCoC0
_CHANNEL_SIZE = 8  # fewer elements than this are no average
_MASKED = -9e3


@dataclass(frozen=True, eq=False)
class View:
    """An entry, read as a tensor of `shape`."""

    dump: Dump
    entry: Entry
    shape: Shape
    layout: str | None = None  # where the entry alone does not give the logical array

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self) -> np.ndarray:
        if self.layout:
            return layouts.to_logical(self.entry.raw(), self.layout, self.shape)
        return self.dump.values(self.entry)

    @functools.cached_property
    def summary(self) -> dict[str, float]:
        if self.entry.statistics and self.layout and not self.entry.load:
            return statistics.without_padding(
                self.entry.statistics, math.prod(self.entry.stored_shape), self.size
            )
        if self.entry.statistics and not self.layout:
            return self.entry.statistics
        return statistics.summarize(self.read()) if self.entry.load else {}

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        return statistics.comparable(self.summary, self.size)

    @functools.cached_property
    def sketch(self) -> np.ndarray:
        """The same scattered elements of every tensor of this size; enough to shortlist, never to judge."""
        picked = self.read().reshape(-1)[_positions(self.size)]
        with np.errstate(all="ignore"):
            values = (picked.real + picked.imag if picked.dtype.kind == "c" else picked).astype(np.float32)
            return np.where((values > _MASKED) & (values < 1e15), values, np.float32(0))


@dataclass(frozen=True)
class Distance:
    """Relative errors between two views."""

    error: float
    l2: float
    nonfinite: bool = False
    absolute: float = 0.0  # the RMS of the difference


def own_view(dump: Dump, entry: Entry) -> View | None:
    return None if entry.shape is None else View(dump, entry, entry.shape)


def padded_view(dump: Dump, entry: Entry) -> View:
    """View a tensor whose logical shape is lost, padding and all."""
    shape = layouts.padded_shape(entry.stored_shape, entry.layout or "")
    return View(dump, entry, shape, entry.layout) if shape else View(dump, entry, entry.stored_shape)


def views_as(dump: Dump, entry: Entry, shape: Shape) -> list[View]:
    """Return the ways in which undoing a layout that the dump left open gives this shape."""
    if (
        not (entry.load or entry.layout)
        or not 0 < math.prod(shape) <= math.prod(entry.stored_shape) <= math.prod(shape) * _MOST_PADDING
    ):
        return []
    if entry.layout:
        options = _fitting(entry.stored_shape, entry.layout, shape) if entry.shape is None else ()
    else:
        options = _fitting(entry.stored_shape, None, shape) if not dump.names_layouts else ()
    return [View(dump, entry, shape, layout) for layout in options]


@functools.lru_cache(1 << 16)
def _fitting(device: Shape, layout: str | None, shape: Shape) -> tuple[str, ...]:
    if layout is None:
        return tuple(layouts.fitting(device, shape))
    return (layout,) if layouts.fits(device, layout, shape) else ()


@functools.lru_cache(1024)
def _positions(size: int) -> np.ndarray:
    if size <= SKETCH_SIZE:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).integers(size, size=SKETCH_SIZE))


def read_both(left: View, right: View) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays in the left one's shape, without what can only be padding."""
    a, b = left.read(), right.read().reshape(left.shape)
    if left.entry.shape is None and right.entry.shape is None and left.layout and a.size:
        # Neither knows how long the blocked axes are: cut the tail of the last block that one leaves zero.
        for axis in (-1, -2) if left.layout == "FRACTAL_NZ" else (1,):
            block = 16 if axis == -2 else left.entry.stored_shape[-1]
            used = min(_used(x, axis, block) for x in (a, b))
            a, b = (x.take(range(used), axis) for x in (a, b))
    return a, b


def note_padding(left: View, right: View) -> None:
    """Note non-zero padding, now that a partner has told what is padding."""
    if left.layout or right.layout:
        for view, logical in zip((left, right), read_both(left, right), strict=True):
            if view.layout and layouts.nonzero(view.entry.raw()) > layouts.nonzero(logical):
                view.dump.note_padding(view.entry)


def _used(array: np.ndarray, axis: int, block: int) -> int:
    """Return the length of an axis without the zeros that end its last block."""
    start = max(array.shape[axis] - block, 0)
    tail = np.moveaxis(array, axis, 0)[start:]
    filled = np.flatnonzero((tail != 0).reshape(len(tail), -1).any(axis=1))
    return start + int(filled[-1]) + 1 if filled.size else array.shape[axis]


def measure(left: View, right: View, by_statistics: bool) -> Distance:
    """Measure the whole of two views of one size."""
    if by_statistics:
        return _measure_statistics(left, right)
    a, b = read_both(left, right)
    if a.dtype == b.dtype and a.tobytes() == b.tobytes():
        return Distance(0.0, 0.0)
    found = metrics.difference(a, b, masks=True)
    if metrics.is_exact(a.dtype) and metrics.is_exact(b.dtype) and a.dtype.itemsize * b.dtype.itemsize > 1:
        share = float(np.mean(a != b))  # indices have no scale
        return Distance(share, share)
    worst = channel_errors(a, b, found.rms).max(initial=0) if found.error and not found.nonfinite else 0
    return Distance(max(found.error, float(worst)), found.l2, bool(found.nonfinite), found.l2 * found.rms)


def channel_errors(a: np.ndarray, b: np.ndarray, rms: float) -> np.ndarray:
    """Return each channel's relative L2 error, which sees a fault in a few that the whole averages away."""
    axis = 1 if a.ndim > 3 else a.ndim - 1
    if a.ndim < 2 or not rms or a.dtype.kind == "c" or a.size < _CHANNEL_SIZE * a.shape[axis]:
        return np.zeros(0)
    shape = (math.prod(a.shape[:axis]), a.shape[axis], -1)
    with np.errstate(all="ignore"):
        x = metrics.as_real(a).reshape(shape)
        delta = metrics.as_real(b).reshape(shape) - x
        errors, norms = (np.einsum("ncp,ncp->c", v, v).astype(np.float64) for v in (delta, x))
        # A nearly dead channel has the same absolute noise as the others.
        floor = (rms / 2) ** 2 * a.size / a.shape[axis]
        return np.nan_to_num(np.sqrt(errors / np.maximum(norms, floor)), nan=0, posinf=0)


def _measure_statistics(left: View, right: View) -> Distance:
    summaries = (left.summary, right.summary)
    broken = [statistics.is_nonfinite(summary) for summary in summaries]
    if broken[0] != broken[1] and not any(map(statistics.is_masked, summaries)):
        return Distance(math.inf, math.inf, nonfinite=True)
    error = float(np.nan_to_num(statistics.distance(left.numbers, right.numbers)))
    return Distance(error, error, absolute=error * float(np.nan_to_num(left.numbers[3])))
