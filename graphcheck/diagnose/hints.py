"""Says what kind of difference a fault makes, only where the numbers prove it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable

import numpy as np

from graphcheck.align import blame, sampling
from graphcheck.align.blame import Cause
from graphcheck.align.weights import leaves_of
from graphcheck.tensors.metrics import MASKED, as_real, difference

_FP16_MAX = 65504.0
_FEWEST = 4  # a pattern in fewer elements may be chance


class _Pair:
    """Two arrays, and how much difference noise can explain."""

    def __init__(self, expected: np.ndarray, actual: np.ndarray, limit: float, ops: str) -> None:
        self.raw, self.limit = (expected, actual), limit
        self.a, self.b = (as_real(x).astype(np.float64) for x in (expected, actual))
        finite = np.isfinite(self.a) & (np.abs(self.a) < 1e30)
        self.top = float(np.abs(self.a[finite]).max(initial=0))
        self.delta = np.where((self.a == self.b) | (np.isnan(self.a) & np.isnan(self.b)), 0, self.b - self.a)
        masked = self.a.min(initial=0) <= MASKED and self.a.max(initial=0) < -MASKED / 10
        self.finite = bool(np.isfinite(self.delta).all() and finite.all() and not masked)
        largest = float(np.abs(self.delta[np.isfinite(self.delta)]).max(initial=0))
        self.noise = min(limit * self.top, largest / 8) if self.finite else limit * self.top
        self.wrong = ~(np.abs(self.delta) <= self.noise)
        # Channels are on axis 1 in images and after a convolution, and last in sequences.
        self.spatial = self.a.ndim > 2 and bool(
            re.search("conv|pool|upsample|batch_norm|group_norm|pad", ops)
        )
        self.channel_axes = [] if self.a.ndim < 2 else [1 if self.spatial else self.a.ndim - 1]
        self.channel_axes += [1] * (self.a.ndim > 3 and not self.spatial)

    def explains(self, model: np.ndarray | float) -> bool:
        return bool(np.abs(self.delta - model).max() <= self.noise)


def hint(cause: Cause, *, frozen: bool = False) -> str | None:
    """Return the first pattern that fits; `frozen` says that capture got the export sample right."""
    froze = "a value, size or branch was frozen at export, and holds for that sample only" if frozen else None
    return "; ".join(filter(None, (froze, _pattern(cause)))) or None


def _pattern(cause: Cause) -> str | None:
    arrays = cause.arrays()
    if arrays is None or cause.shadow is None or cause.value is None or arrays[0].shape != arrays[1].shape:
        return None
    if cause.finding.kind in ("distribution", "shape") or (cause.row and cause.row.verdict.passed):
        return None
    ops = " ".join(step.name for step in blame.busy_steps(cause.shadow, cause.value))
    with np.errstate(all="ignore"):
        pair = _Pair(*arrays, cause.finding.limit, ops)
        found = _from_graph(cause) if pair.finite else None
        return found or next(filter(None, (pattern(pair) for pattern in _PATTERNS)), None)


def _overflow(pair: _Pair) -> str | None:
    gone = np.isinf(pair.b) & np.isfinite(pair.a)
    if not gone.any():
        return None
    if (
        np.abs(pair.a[gone]).min() > _FP16_MAX * 0.99
        and np.abs(pair.b[np.isfinite(pair.b)]).max(initial=0) <= _FP16_MAX
    ):
        return f"overflow: the reference reaches {pair.top:.3g}, and fp16 ends at 65504"
    return (
        "overflow: the graph gives infinity where the reference is finite"
        if (pair.b[gone] > 0).any()
        else None
    )


def _rounded(pair: _Pair) -> str | None:
    if not pair.finite or pair.a.size < _FEWEST or pair.limit > 1e-4:
        return None
    short = np.array_equal(pair.b.astype(np.float16), pair.b) and not np.array_equal(
        pair.a.astype(np.float16), pair.a
    )
    if short and bool((np.abs(pair.delta) <= np.abs(pair.a) * 2.0**-11 + pair.noise + 6e-8).all()):
        return "the result is rounded to fp16"
    return None


def _whole_numbers(pair: _Pair) -> str | None:
    if not pair.finite or (pair.a != pair.a.round()).any() or (pair.b != pair.b.round()).any():
        return None
    steps = np.unique(np.abs(pair.delta[pair.wrong]))
    if (
        pair.raw[0].dtype.kind in "iu"
        and steps.size
        and not (steps % 2.0 ** (8 * pair.raw[1].dtype.itemsize)).any()
    ):
        return f"integers wrap round, as {pair.raw[1].dtype} cannot hold them"
    if steps.tolist() == [1] and not pair.wrong.all() and pair.wrong.sum() >= 3 and pair.top > 1:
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
    if abs(gain + 2) < 1e-3:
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
        if pair.explains(gain * a + shift):
            return f"apart from its bias, every element is {_factor(gain)} times the reference"
    return None


def _channels(pair: _Pair) -> str | None:
    for axis in pair.channel_axes:
        others = tuple(i for i in range(pair.a.ndim) if i != axis)
        bad = np.flatnonzero(pair.wrong.any(others))
        dense = pair.wrong.take(bad, axis).mean() > 0.25 if bad.size else False
        if dense and bad.size <= min(8, pair.a.shape[axis] // 4):
            which = ", ".join(map(str, bad))
            a, b = pair.a.take(bad, axis), pair.b.take(bad, axis)
            gain = float((a * (b - a)).sum() / (a * a).sum())
            fits = a.size >= _FEWEST and np.abs(b - a - gain * a).max() <= pair.noise
            how = (
                ""
                if not fits
                else ", with the opposite sign"
                if abs(gain + 2) < 1e-3
                else f", by a factor of {_factor(gain)}"
            )
            return (
                f"only channel {which} differs{how}"
                if bad.size == 1
                else f"only channels {which} differ{how}"
            )
    return None


def _border(pair: _Pair) -> str | None:
    spatial = pair.a.shape[2:]
    if not pair.spatial or min(spatial) < 5:
        return None
    for width in range(1, min(4, (min(spatial) - 1) // 2)):
        if (
            not pair.wrong[(slice(None),) * 2 + (slice(width, -width),) * len(spatial)].any()
            and pair.wrong.any(axis=tuple(range(2, pair.a.ndim))).mean() > 0.5
        ):
            return f"only the border differs, {width} wide, as with other padding"
    return None


def _permuted(pair: _Pair) -> str | None:
    if not pair.finite or np.unique(pair.a.ravel()[:4096]).size < _FEWEST:
        return None
    if np.abs(np.sort(pair.a, axis=None) - np.sort(pair.b, axis=None)).max() > min(
        pair.noise, 1e-3 * pair.top
    ):
        return None
    for order in itertools.islice(sampling.other_orders(pair.a.shape), 120):
        if pair.explains(pair.a.transpose(order).reshape(pair.a.shape) - pair.a):
            return "the same values, transposed"
    return "the same values, permuted"


_PATTERNS: tuple[Callable[[_Pair], str | None], ...] = (
    _overflow, _rounded, _scaled, _whole_numbers, _channels, _scaled_beside_bias, _permuted, _border,
)  # fmt: skip


def _from_graph(cause: Cause) -> str | None:
    """Look at the span's own weights, which show a rounding that its result hides."""
    shadow = cause.shadow
    if (
        shadow is None
        or cause.partner is None
        or cause.value is None
        or not 1e-5 < cause.finding.error < 3e-3
    ):
        return None
    leaves = (leaf for step in blame.busy_steps(shadow, cause.value) for leaf in leaves_of(step))
    ours = [sampling.plain(leaf.data) for leaf in leaves if not leaf.opaque]
    for index in shadow.candidates.span(cause.partner.index)[1]:
        item = shadow.candidates.items[index]
        twins = [array for array in ours if array.size == np.prod(item.shape) >= 8]
        stored = item.read() if item.role == "constant" and twins else np.zeros(0)
        varied = np.unique(stored.ravel()[:64]).size >= _FEWEST
        if varied and _is_fp16(stored) and not any(map(_is_fp16, twins)):
            return "the weights are rounded to fp16"
    return None


def _is_fp16(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and not difference(array, array.astype(np.float16)).error


def _factor(gain: float) -> str:
    return f"{1 + float(f'{gain:.3g}'):.8g}"
