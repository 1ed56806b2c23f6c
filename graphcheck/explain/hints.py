"""Says what kind of difference a fault makes, only where the numbers prove it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.search.weights import leaves_of
from graphcheck.precision import FP16, FP32
from graphcheck.reference import channels, sampling
from graphcheck.tensors.metrics import HUGE, MASKED, as_real, difference

_FEWEST = 4  # a pattern in fewer elements may be chance
_CLEARLY = 8  # a pattern must leave this much less of the difference than there was
_FEW_CHANNELS, _FEW_SHARE = 8, 0.25  # more do not fit a line, and are no longer "only"
_LIKE_FP16 = (FP16.epsilon / 100, FP16.epsilon * 3)  # what rounded weights do to a result, diluted or not
_WIDEST_BORDER = 3  # the padding of a kernel of seven


class _Pair:
    """Two arrays, and how much difference noise can explain."""

    def __init__(
        self, expected: np.ndarray, actual: np.ndarray, limit: float, axis: int | None, spatial: bool
    ) -> None:
        self.raw, self.limit, self.axis = (expected, actual), limit, axis
        self.a, self.b = (as_real(x).astype(np.float64) for x in (expected, actual))
        finite = np.isfinite(self.a) & (np.abs(self.a) < HUGE)
        self.top = float(np.abs(self.a[finite]).max(initial=0))
        self.delta = np.where((self.a == self.b) | (np.isnan(self.a) & np.isnan(self.b)), 0, self.b - self.a)
        masked = self.a.min(initial=0) <= MASKED and self.a.max(initial=0) < -MASKED / 10
        self.finite = bool(np.isfinite(self.delta).all() and finite.all() and not masked)
        self.finite &= bool(self.delta.any())  # integers past 2**53 can differ by less than a float shows
        largest = float(np.abs(self.delta[np.isfinite(self.delta)]).max(initial=0))
        self.noise = min(limit * self.top, largest / _CLEARLY) if self.finite else limit * self.top
        self.wrong = ~(np.abs(self.delta) <= self.noise)
        self.spatial = spatial and self.a.ndim > 2
        # Beside the channels, one head or one column of an attention may be wrong.
        others = (self.a.ndim - 1, 1) if self.a.ndim > 3 and not self.spatial else ()
        self.channel_axes = [] if axis is None else [*dict.fromkeys((axis, *others))]

    def explains(self, model: np.ndarray | float) -> bool:
        return bool(np.abs(self.delta - model).max() <= self.noise)


def hint(cause: Cause) -> str | None:
    """Return the first pattern that fits the difference."""
    arrays = cause.arrays()
    if arrays is None or cause.shadow is None or cause.value is None or arrays[0].shape != arrays[1].shape:
        return None
    if cause.finding.kind in ("distribution", "shape") or (cause.row and cause.row.verdict.passed):
        return None
    steps = blame.busy_steps(cause.shadow, cause.value)
    spatial = any(channels.is_spatial(step) or "pad" in step.name for step in steps)
    with np.errstate(all="ignore"):
        pair = _Pair(*arrays, cause.finding.limit, channels.channel_axis(cause.value), spatial)
        found = _from_graph(cause) if pair.finite else None
        return found or next(filter(None, (pattern(pair) for pattern in _PATTERNS)), None)


def _overflow(pair: _Pair) -> str | None:
    gone = np.isinf(pair.b) & np.isfinite(pair.a)
    if not gone.any():
        return None
    held = np.abs(pair.b[np.isfinite(pair.b)]).max(initial=0) <= FP16.largest
    if held and np.abs(pair.a[gone]).min() > FP16.largest * (1 - FP16.gate):
        return f"overflow: the reference reaches {pair.top:.3g}, and fp16 ends at 65504"
    upwards = (pair.b[gone] > 0).any()
    return "overflow: the graph gives infinity where the reference is finite" if upwards else None


def _rounded(pair: _Pair) -> str | None:
    if not pair.finite or pair.a.size < _FEWEST or pair.limit > FP16.epsilon / _CLEARLY:
        return None
    short = _is_fp16(pair.b) and not _is_fp16(pair.a)
    if short and bool(
        (np.abs(pair.delta) <= np.abs(pair.a) * FP16.epsilon / 2 + pair.noise + 2.0**-24).all()
    ):
        return "the result is rounded to fp16"
    return None


def _whole_numbers(pair: _Pair) -> str | None:
    if not pair.finite or (pair.a != pair.a.round()).any() or (pair.b != pair.b.round()).any():
        return None
    steps = np.unique(np.abs(pair.delta[pair.wrong]))
    wraps = steps.size and not (steps % 2.0 ** (8 * pair.raw[1].dtype.itemsize)).any()
    if wraps and pair.raw[0].dtype.kind in "iu":
        return f"integers wrap round, as {pair.raw[1].dtype} cannot hold them"
    if steps.tolist() == [1] and not pair.wrong.all() and pair.wrong.sum() >= _FEWEST - 1 and pair.top > 1:
        negative = " and only below zero" if (pair.a[pair.wrong] <= 0).all() else ""
        return f"whole numbers are off by one{negative}: another rounding mode"
    return None


def _scaled(pair: _Pair) -> str | None:
    if not pair.finite or pair.a.size < _FEWEST:
        return None
    if pair.explains(offset := float(pair.delta.mean())):
        return f"every element is the reference plus a constant offset of {offset:.4g}"
    gain = float((pair.a * pair.delta).sum() / (pair.a * pair.a).sum())
    if not pair.explains(gain * pair.a):
        return None
    if abs(gain + 2) < FP32.gate:
        return "every element has the opposite sign"
    return f"every element is {_factor(gain)} times the reference"


def _scaled_beside_bias(pair: _Pair) -> str | None:
    for axis in pair.channel_axes if pair.finite else ():
        others = tuple(i for i in range(pair.a.ndim) if i != axis)
        if pair.a.size < _FEWEST * pair.a.shape[axis]:
            continue
        a, shift = pair.a - pair.a.mean(others, keepdims=True), pair.delta.mean(others, keepdims=True)
        if pair.explains(shift):
            return "each channel has a constant offset of its own, as from another bias"
        gain = float((a * pair.delta).sum() / (a * a).sum())
        if pair.explains(shift - a):
            return "each channel holds one value throughout, whatever its input"
        if pair.explains(gain * a + shift):
            return f"apart from its bias, every element is {_factor(gain)} times the reference"
    return None


def _channels(pair: _Pair) -> str | None:
    for axis in pair.channel_axes:
        others = tuple(i for i in range(pair.a.ndim) if i != axis)
        bad = np.flatnonzero(pair.wrong.any(others))
        dense = pair.wrong.take(bad, axis).mean() > _FEW_SHARE if bad.size else False
        if dense and bad.size <= min(_FEW_CHANNELS, pair.a.shape[axis] * _FEW_SHARE):
            which = ", ".join(map(str, bad))
            a, b = pair.a.take(bad, axis), pair.b.take(bad, axis)
            gain = float((a * (b - a)).sum() / (a * a).sum())
            fits = a.size >= _FEWEST and np.abs(b - a - gain * a).max() <= pair.noise
            how = (
                ", with the opposite sign"
                if abs(gain + 2) < FP32.gate
                else f", by a factor of {_factor(gain)}"
            )
            one, more = ("channel", "channels") if axis == pair.axis else ("index", "indices")
            which += f" of axis {axis}" * (axis != pair.axis)
            said = f"only {one} {which} differs" if bad.size == 1 else f"only {more} {which} differ"
            return said + how * bool(fits)
    return None


def _border(pair: _Pair) -> str | None:
    spatial = pair.a.shape[2:]
    if not pair.spatial:
        return None
    for width in range(1, min(_WIDEST_BORDER + 1, (min(spatial) - 1) // 2)):
        inner = pair.wrong[(slice(None),) * 2 + (slice(width, -width),) * len(spatial)]
        if not inner.any() and pair.wrong.any(axis=tuple(range(2, pair.a.ndim))).mean() > 0.5:
            return f"only the border differs, {width} wide, as with other padding"
    return None


def _permuted(pair: _Pair) -> str | None:
    if not pair.finite or np.unique(pair.a).size < _FEWEST:
        return None
    sorted_gap = np.abs(np.sort(pair.a, axis=None) - np.sort(pair.b, axis=None)).max()
    if sorted_gap > min(pair.noise, FP32.gate * pair.top):
        return None
    for order in sampling.other_orders(pair.a.shape):
        if pair.explains(pair.a.transpose(order).reshape(pair.a.shape) - pair.a):
            return "the same values, transposed"
    return "the same values, permuted"


_PATTERNS: tuple[Callable[[_Pair], str | None], ...] = (
    _overflow, _rounded, _scaled, _whole_numbers, _channels, _scaled_beside_bias, _permuted, _border,
)  # fmt: skip


def _from_graph(cause: Cause) -> str | None:
    """Look at the span's own weights, which show a rounding that its result hides."""
    shadow = cause.shadow
    rounding = _LIKE_FP16[0] < cause.finding.error < _LIKE_FP16[1]
    if not (shadow and cause.partner and cause.value and rounding):
        return None
    leaves = (leaf for step in blame.busy_steps(shadow, cause.value) for leaf in leaves_of(step))
    ours = [sampling.plain(leaf.data) for leaf in leaves if not leaf.opaque]
    for index in shadow.catalog.span(cause.partner.index)[1]:
        item = shadow.catalog.items[index]
        twins = [array for array in ours if array.size == np.prod(item.shape) >= 2 * _FEWEST]
        stored = item.read() if item.role == "constant" and twins else np.zeros(0)
        varied = np.unique(sampling.glimpse(stored)).size >= _FEWEST
        if varied and _is_fp16(stored) and not any(map(_is_fp16, twins)):
            return "the weights are rounded to fp16"
    return None


def _is_fp16(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and not difference(array, array.astype(np.float16)).error


def _factor(gain: float) -> str:
    return f"{1 + float(f'{gain:.3g}'):.8g}"
