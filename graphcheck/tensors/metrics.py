"""How far one array is from another."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from graphcheck.results import Element

# Past this, a number stands for infinity (attention masks use the lowest float) and would drown a norm.
HUGE = 1e30
# Masks are also written as -10000 or as the lowest float16.
MASKED = -9e3
FP16_MAX = 65504.0
_FP16_FILLS = (-FP16_MAX, -1e4)  # what converters write for a mask that float16 cannot hold
_CHUNK = 1 << 15
_GAIN_ELEMENTS = 16


@dataclass(frozen=True)
class Difference:
    """Relative errors over the ordinary elements, and the count of special ones that disagree."""

    l2: float
    peak: float  # the largest difference over the largest reference magnitude
    nonfinite: int = 0
    rms: float = 0.0  # of the reference
    unusual: bool = False  # either side has a NaN, infinite or huge element

    @property
    def error(self) -> float:
        """One number for both norms: the max norm sees the sparse faults that L2 averages away."""
        return math.inf if self.nonfinite else max(self.l2, self.peak)


def is_exact(dtype: np.dtype) -> bool:
    """Say whether values of this dtype carry no rounding noise."""
    return dtype.kind in "biu"


def as_real(array: np.ndarray) -> np.ndarray:
    """Return float32 or float64 values; complex numbers gain a last axis of two, as in ONNX."""
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1)
    if array.dtype in (np.float32, np.float64):
        return array
    return array.astype(np.float64 if array.dtype.kind in "iu" else np.float32)


def difference(expected: np.ndarray, actual: np.ndarray, *, masks: bool = False) -> Difference:
    """Measure `actual` against `expected`, which have the same size and element order.

    With `masks`, two ways of writing "masked out" count as equal.
    """
    left, right = as_real(expected).reshape(-1), as_real(actual).reshape(-1)
    squares = norm = gap = top = 0.0
    special, unusual = 0, False
    with np.errstate(all="ignore"):
        for start in range(0, left.size, _CHUNK):  # chunks stay in cache, and bound the memory
            a = left[start : start + _CHUNK].astype(np.float64)
            b = right[start : start + _CHUNK].astype(np.float64)
            delta = b - a
            high, wide = _magnitude(a), _magnitude(delta)
            if not (high < HUGE and wide < HUGE) or (masks and high >= -MASKED):
                ordinary, wrong = _special(a, b, masks)
                special, unusual = special + int(wrong.sum()), True
                a, delta = a[ordinary], delta[ordinary]
                high, wide = _magnitude(a), _magnitude(delta)
            squares += float(np.einsum("i,i", delta, delta))
            norm += float(np.einsum("i,i", a, a))
            gap, top = max(gap, wide), max(top, high)
    if not gap and is_exact(expected.dtype) and is_exact(actual.dtype):
        gap = float(not np.array_equal(expected.reshape(-1), actual.reshape(-1)))  # past 2**53
    rms = math.sqrt(norm / max(left.size, 1))
    if not top or not norm:  # nothing to be relative to
        return Difference(math.sqrt(squares / max(left.size, 1)), gap, special, rms, unusual)
    return Difference(math.sqrt(squares / norm), gap / top, special, rms, unusual)


def centred(array: np.ndarray) -> np.ndarray:
    """Return an array less the mean of its last axis. What is masked out neither counts nor moves."""
    values = as_real(array)
    rows = values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
    result = np.empty_like(rows)
    rows_at_once = _CHUNK // max(rows.shape[1], 1) + 1  # the logits of a long prompt take gigabytes
    for start in range(0, len(rows), rows_at_once):
        some = rows[start : start + rows_at_once]
        kept = np.abs(some) < -MASKED
        mean = np.where(kept, some, 0).sum(-1, keepdims=True) / np.maximum(kept.sum(-1, keepdims=True), 1)
        result[start : start + rows_at_once] = np.where(kept, some - mean.astype(some.dtype), some)
    return result.reshape(values.shape)


def channel_axes(rank: int) -> set[int]:
    """Images keep their channels on axis 1 and matrices last; at rank 3 it may be either."""
    return set() if rank < 2 else {1 if rank > 2 else -1, -1 if rank < 4 else 1}


def usual_channel_axis(rank: int) -> int | None:
    """The likeliest of those, where nothing else tells; a vector has no channels."""
    return None if rank < 2 else 1 if rank > 3 else rank - 1


def channel_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the worst channel's error, against its own size or the whole tensor's, whichever is larger.

    What lies outside the range of `actual` was clipped on purpose, and does not count.
    """
    right, worst = as_real(actual).reshape(expected.shape), 0.0
    with np.errstate(all="ignore"):
        left = as_real(expected)
        kept = (np.abs(left) < -MASKED) & np.isfinite(right)
        delta = np.where(kept, right - np.clip(left, np.nanmin(right), np.nanmax(right)), 0)
        errors, squares = np.square(delta), np.square(np.where(kept, left, 0))
        for axis in channel_axes(left.ndim):
            others = tuple(i for i in range(left.ndim) if i != axis % left.ndim)
            sizes = squares.mean(others)
            worst = max(
                worst, float(np.nan_to_num(errors.mean(others) / np.maximum(sizes, sizes.mean())).max())
            )
    return math.sqrt(worst)


def channel_gain(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the largest relative gain by which one whole channel is off.

    Rounding noise is not proportional to the values, so this sees a small fault in a few channels that
    low precision hides from both norms.
    """
    left, right, worst = as_real(expected), as_real(actual).reshape(expected.shape), 0.0
    for axis in channel_axes(left.ndim):
        a, b = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (left, right))
        if a.shape[1] < _GAIN_ELEMENTS:
            continue
        step = (a.shape[1] // 512) | 1
        with np.errstate(all="ignore"):
            a, b = a[:, ::step], b[:, ::step]
            active = (a != 0) & (b != 0) & (np.abs(a) < -MASKED) & np.isfinite(b)
            count = active.sum(1, keepdims=True)
            x, y = np.where(active, a, 0), np.where(active, b - a, 0)
            scale = float(np.square(x).sum() / max(count.sum(), 1))
            x, y = (np.where(active, v - v.sum(1, keepdims=True) / np.maximum(count, 1), 0) for v in (x, y))
            xx, xy, yy = (np.einsum("ij,ij->i", u, v) for u, v in ((x, x), (x, y), (y, y)))
            sure = (
                (count[:, 0] >= _GAIN_ELEMENTS)
                & (xy * xy > 0.9 * xx * yy)
                & (xx > 1e-3 * scale * count[:, 0])
            )
            # A repeated value has the same rounding error each time, and any two lie on a line.
            sure[sure] = _count_distinct(b[sure]) >= _GAIN_ELEMENTS
            worst = max(worst, float(np.abs(xy / xx)[sure].max(initial=0)))
    return worst


def _count_distinct(rows: np.ndarray) -> np.ndarray:
    """Count the different values in each row."""
    return 1 + np.count_nonzero(np.diff(np.sort(rows, axis=1), axis=1), axis=1)


def clipped_like(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Clip to the range of `actual` where many of its elements sit at an end, as past a calibrated range."""
    if not actual.size or is_exact(expected.dtype):
        return expected
    values = as_real(actual)
    if not np.any((values > values.min()) & (values < values.max())):
        return expected  # with nothing between its ends, anything would agree with it once clipped
    low, high = (end if np.count_nonzero(values == end) > 2 else None for end in (values.min(), values.max()))
    return expected if low is None and high is None else np.clip(as_real(expected), low, high)


def mask_fill(expected: np.ndarray, actual: np.ndarray) -> float | None:
    """Return the reference's way of writing "masked out", if `actual` has another."""
    if not expected.size or is_exact(expected.dtype) or is_exact(actual.dtype):
        return None
    ours, theirs = float(as_real(expected).min()), float(as_real(actual).min())
    return ours if ours != theirs and min(ours, theirs) <= -HUGE and max(ours, theirs) <= MASKED else None


def nonfinite_detail(expected: np.ndarray, actual: np.ndarray) -> str:
    """Say where one of two arrays of one shape is NaN or infinite, and the other is not."""
    sorts = {"NaN": np.isnan, "infinite": np.isinf, "finite": np.isfinite}
    expected = as_real(expected)
    actual = as_real(actual)
    changes = []
    for now, before in itertools.permutations(sorts, 2):
        count = np.count_nonzero(sorts[now](actual) & sorts[before](expected))
        if count:
            verb = "is" if count == 1 else "are"
            changes.append(f"{count} of {actual.size} values {verb} {now} where the reference is {before}")
    return (
        ", and ".join(changes)
        or "its infinite or huge values have other places or signs than the reference's"
    )


def element_gaps(expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """Return how far each element is off, in two arrays of one shape.

    It is infinite where a NaN, infinite or huge value disagrees, and 0 where both are masked out.
    """
    if is_exact(expected.dtype) and is_exact(actual.dtype):
        # Floats cannot tell integers past 2**53 apart, and a difference of unsigned ones wraps round rightly.
        left, right = (np.atleast_1d(x).astype(np.uint64) for x in (expected, actual))
        return np.where(expected > actual, left - right, right - left).reshape(expected.shape).astype(float)
    a, b = as_real(expected), as_real(actual)
    b = b.reshape(a.shape)
    with np.errstate(all="ignore"):
        gaps = np.asarray(np.abs(a - b))
        if _magnitude(a) < -MASKED and _magnitude(gaps) < HUGE:
            return gaps
        ordinary, wrong = _special(a, b, True)
    return np.where(wrong, np.inf, np.where(ordinary, gaps, 0))


def worst_element(expected: np.ndarray, actual: np.ndarray) -> Element | None:
    """Find the element that differs most, in two arrays of one shape."""
    if not expected.size:
        return None
    gaps = element_gaps(expected, actual)
    index = np.unravel_index(int(gaps.argmax()), gaps.shape)
    a, b = (
        int(x.reshape(gaps.shape)[index])
        if is_exact(x.dtype)
        else float(as_real(x).reshape(gaps.shape)[index])
        for x in (expected, actual)
    )
    return Element(tuple(map(int, index)), a, b)


def _magnitude(values: np.ndarray) -> float:
    return float(np.maximum(values.max(initial=0), -values.min(initial=0)))


def _special(a: np.ndarray, b: np.ndarray, masks: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return where both are ordinary numbers, and where a NaN, infinite or huge value disagrees."""
    ordinary = np.isfinite(b) & (np.abs(a) < HUGE)
    same = (a == b) | (np.isnan(a) & np.isnan(b)) | (np.isfinite(a) & (np.abs(a - b) <= 1e-4 * np.abs(a)))
    if masks:
        masked = ((a <= -HUGE) & (b <= MASKED)) | ((b <= -HUGE) & np.isfinite(b) & (a <= MASKED))
        masked |= (a < -FP16_MAX) & np.isclose(b[..., None], _FP16_FILLS, rtol=1e-2).any(axis=-1)
        masked |= (a <= MASKED) & (np.abs(a - b) <= -1e-3 * a)  # it would drown the scores beside it
        same, ordinary = same | masked, ordinary & ~masked
    return ordinary, ~ordinary & ~same
