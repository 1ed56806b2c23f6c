"""Says what kind of difference a fault makes, only where the numbers prove it.

The idea: many faults leave a pattern, such as one factor, a few channels or a border. Each function in
`_PATTERNS` tests for one, and returns its hint or None. The first that fits is given.

The invariant: a pattern has to account for every element that differs by more than noise. A wrong hint sends
the user the wrong way, so none is better.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.search.weights import leaves_of
from graphcheck.explain.deviation import CLEARLY, Deviation
from graphcheck.precision import FP16, FP32
from graphcheck.reference import channels, sampling
from graphcheck.reference.tape import Step
from graphcheck.tensors import boxes
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.metrics import difference
from graphcheck.tensors.trace import Traced

_FEWEST = 4  # a pattern in fewer elements may be chance
_FEWEST_OFF_BY_ONE = _FEWEST - 1  # a rounding mode shows in few of the elements
_FEWEST_IN_A_WEIGHT = 2 * _FEWEST  # a smaller constant may hold round numbers, which fp16 has too
_FEW_CHANNELS = 8  # more do not fit a line
_FEW_SHARE = 0.25  # of the channels; more are no longer "only"
_WRONG_CHANNEL_SHARE = 0.25  # of a channel's elements; with fewer wrong, the fault is not the channel's
_MOST_CHANNELS = 0.5  # other padding shows in over this share of them
_WIDEST_BORDER = 3  # the padding of a kernel of seven
_SMALLEST_FP16 = 2.0**-24  # its step near zero, where that is no longer relative
# What rounded weights do to a result, diluted or not.
_LEAST_FP16_ERROR = FP16.epsilon / 100
_MOST_FP16_ERROR = FP16.epsilon * 3


def hint(cause: Cause) -> str | None:
    """Return the first pattern that fits the difference."""
    if cause.shadow is None or cause.value is None or cause.finding.kind in ("distribution", "shape"):
        return None
    if cause.row and cause.row.verdict.passed:
        return None
    arrays = cause.arrays()
    if arrays is None:
        return None
    expected, actual = arrays
    if expected.shape != actual.shape:
        return None

    steps = blame.busy_steps(cause.shadow, cause.value)
    with np.errstate(all="ignore"):
        deviation = Deviation(
            expected,
            actual,
            limit=cause.finding.limit,
            channel_axis=channels.channel_axis(cause.value),
            is_spatial=any(channels.is_spatial(step) or "pad" in step.name for step in steps),
            noun=cause.shadow.catalog.trace.noun,
        )
        if deviation.is_ordinary and _has_weights_in_fp16(cause, steps):
            return "the weights are rounded to fp16"
        for pattern in _PATTERNS:
            text = pattern(deviation)
            if text:
                return text
    return None


def _has_weights_in_fp16(cause: Cause, steps: list[Step]) -> bool:
    """Say whether the candidate has rounded a weight of the span's `steps`, which their result hides."""
    errs_like_fp16 = _LEAST_FP16_ERROR < cause.finding.error < _MOST_FP16_ERROR
    if cause.shadow is None or cause.partner is None or not errs_like_fp16:
        return False
    weights = []
    for step in steps:
        weights += [sampling.plain(leaf.data) for leaf in leaves_of(step) if not leaf.opaque]
    catalog = cause.shadow.catalog
    starts = catalog.span(cause.partner.index).starts
    return any(_is_a_rounded_weight(catalog.items[index], weights) for index in starts)


def _is_a_rounded_weight(tensor: Traced, weights: list[np.ndarray]) -> bool:
    """Say whether a constant fits fp16, although none of the reference's `weights` of its size does."""
    size = math.prod(tensor.shape)
    of_its_size = [weight for weight in weights if weight.size == size]
    if tensor.role != "constant" or size < _FEWEST_IN_A_WEIGHT or not of_its_size:
        return False
    stored = tensor.read()
    is_varied = np.unique(sampling.glimpse(stored)).size >= _FEWEST
    return is_varied and _fits_fp16(stored) and not any(map(_fits_fp16, of_its_size))


def _overflow(deviation: Deviation) -> str | None:
    expected = deviation.expected
    actual = deviation.actual
    overflowed = np.isinf(actual) & np.isfinite(expected)
    if not overflowed.any():
        return None
    rest_is_within_fp16 = np.abs(actual[np.isfinite(actual)]).max(initial=0) <= FP16.largest
    all_are_past_fp16 = np.abs(expected[overflowed]).min() > FP16.largest * (1 - FP16.gate)
    if rest_is_within_fp16 and all_are_past_fp16:
        return f"overflow: the reference reaches {deviation.peak:.3g}, and fp16 ends at 65504"
    if (actual[overflowed] > 0).any():  # minus infinity alone may be a mask
        return f"overflow: the {deviation.noun} gives infinity where the reference is finite"
    return None


def _result_in_fp16(deviation: Deviation) -> str | None:
    expected = deviation.expected
    limit_would_hide_it = deviation.limit > FP16.epsilon / CLEARLY
    if not deviation.is_ordinary or expected.size < _FEWEST or limit_would_hide_it:
        return None
    if not _fits_fp16(deviation.actual) or _fits_fp16(expected):
        return None
    one_rounding = np.abs(expected) * FP16.epsilon / 2 + deviation.noise + _SMALLEST_FP16
    if (np.abs(deviation.delta) <= one_rounding).all():
        return "the result is rounded to fp16"
    return None


def _result_in_bf16(deviation: Deviation) -> str | None:
    expected, actual = deviation.expected, deviation.actual
    if not deviation.is_ordinary or expected.size < _FEWEST or expected.dtype.kind != "f":
        return None
    rounded = to_torch(expected).bfloat16().float().numpy()
    if np.array_equal(rounded, actual) and not _is_whole(actual):
        return "the result is rounded to bf16, as when a converter computes in the checkpoint's own type"
    return None


def _one_offset_or_factor(deviation: Deviation) -> str | None:
    if not deviation.is_ordinary or deviation.expected.size < _FEWEST:
        return None
    offset = float(deviation.delta.mean())
    if deviation.is_explained_by(offset):
        return f"every element is the reference plus a constant offset of {offset:.4g}"
    gain = _fitted_gain(deviation.expected, deviation.delta)
    if not deviation.is_explained_by(gain * deviation.expected):
        return None
    if _flips_the_sign(gain):
        return "every element has the opposite sign"
    return f"every element is {_as_factor(gain)} times the reference"


def _whole_numbers(deviation: Deviation) -> str | None:
    if not (deviation.is_ordinary and _is_whole(deviation.expected) and _is_whole(deviation.actual)):
        return None
    wrong = deviation.wrong
    distances = np.unique(np.abs(deviation.delta[wrong]))

    modulus = 2.0 ** (8 * deviation.actual_dtype.itemsize)
    wraps_round = distances.size > 0 and not (distances % modulus).any()
    if wraps_round and deviation.expected_dtype.kind in "iu":
        return f"integers wrap round, as {deviation.actual_dtype} cannot hold them"

    some_are_off_by_one = distances.tolist() == [1] and wrong.sum() >= _FEWEST_OFF_BY_ONE and not wrong.all()
    may_be_truth_values = deviation.peak <= 1
    if not some_are_off_by_one or may_be_truth_values:
        return None
    if (deviation.expected[wrong] <= 0).all():
        return "whole numbers are off by one and only below zero: another rounding mode"
    return "whole numbers are off by one: another rounding mode"


def _form_of_boxes(deviation: Deviation) -> str | None:
    if not deviation.is_ordinary or not deviation.peak:
        return None
    limit = deviation.noise / deviation.peak
    if boxes.are_corners_of(deviation.actual, deviation.expected, limit):
        return f"the {deviation.noun} has each box as two corners, and the model as a centre and a size"
    if boxes.are_corners_of(deviation.expected, deviation.actual, limit):
        return f"the {deviation.noun} has each box as a centre and a size, and the model as two corners"
    return None


def _few_channels(deviation: Deviation) -> str | None:
    for axis in deviation.axes_to_search:
        indices = np.flatnonzero(deviation.wrong.any(deviation.axes_but(axis)))
        most = min(_FEW_CHANNELS, deviation.expected.shape[axis] * _FEW_SHARE)
        if 0 < indices.size <= most and deviation.wrong.take(indices, axis).mean() > _WRONG_CHANNEL_SHARE:
            return _which_differ(deviation, axis, indices) + _how_they_differ(deviation, axis, indices)
    return None


def _which_differ(deviation: Deviation, axis: int, indices: np.ndarray) -> str:
    """Return the words for some indices of an axis, which are "channels" only on the true channel axis."""
    listed = ", ".join(map(str, indices))
    is_one = indices.size == 1
    if axis == deviation.channel_axis:
        return f"only channel {listed} differs" if is_one else f"only channels {listed} differ"
    if is_one:
        return f"only index {listed} of axis {axis} differs"
    return f"only indices {listed} of axis {axis} differ"


def _how_they_differ(deviation: Deviation, axis: int, indices: np.ndarray) -> str:
    """Return a clause with the one factor by which some channels are off, or nothing if there is none."""
    expected = deviation.expected.take(indices, axis)
    delta = deviation.actual.take(indices, axis) - expected
    gain = _fitted_gain(expected, delta)
    has_one_factor = expected.size >= _FEWEST and np.abs(delta - gain * expected).max() <= deviation.noise
    if not has_one_factor:
        return ""
    if _flips_the_sign(gain):
        return ", with the opposite sign"
    return f", by a factor of {_as_factor(gain)}"


def _offset_for_each_channel(deviation: Deviation) -> str | None:
    if not deviation.is_ordinary:
        return None
    expected = deviation.expected
    for axis in deviation.axes_to_search:
        if expected.size < _FEWEST * expected.shape[axis]:
            continue
        within_a_channel = deviation.axes_but(axis)
        offsets = deviation.delta.mean(within_a_channel, keepdims=True)
        if deviation.is_explained_by(offsets):
            return "each channel has a constant offset of its own, as from another bias"
        centred = expected - expected.mean(within_a_channel, keepdims=True)
        if deviation.is_explained_by(offsets - centred):
            return "each channel holds one value throughout, whatever its input"
        gain = _fitted_gain(centred, deviation.delta)
        if deviation.is_explained_by(gain * centred + offsets):
            return f"apart from its bias, every element is {_as_factor(gain)} times the reference"
    return None


def _permuted(deviation: Deviation) -> str | None:
    expected = deviation.expected
    if not deviation.is_ordinary or np.unique(expected).size < _FEWEST:
        return None
    distance_when_sorted = np.abs(np.sort(expected, axis=None) - np.sort(deviation.actual, axis=None)).max()
    if distance_when_sorted > min(deviation.noise, FP32.gate * deviation.peak):
        return None
    for order in sampling.other_orders(expected.shape):
        transposed = expected.transpose(order).reshape(expected.shape)
        if deviation.is_explained_by(transposed - expected):
            return "the same values, transposed"
    return "the same values, permuted"


def _border(deviation: Deviation) -> str | None:
    if not deviation.is_spatial:
        return None
    wrong = deviation.wrong
    spatial_axes = tuple(range(2, wrong.ndim))
    widest_with_an_inside = (min(wrong.shape[2:]) - 1) // 2 - 1  # of three elements or more along each axis
    for width in range(1, min(_WIDEST_BORDER, widest_with_an_inside) + 1):
        inner_places = [slice(width, -width) for _ in spatial_axes]
        inside = (slice(None), slice(None), *inner_places)
        if not wrong[inside].any() and wrong.any(axis=spatial_axes).mean() > _MOST_CHANNELS:
            return f"only the border differs, {width} wide, as with other padding"
    return None


_PATTERNS: tuple[Callable[[Deviation], str | None], ...] = (
    _overflow,
    _result_in_fp16,
    _result_in_bf16,
    _one_offset_or_factor,
    _whole_numbers,
    _form_of_boxes,
    _few_channels,
    _offset_for_each_channel,
    _permuted,
    _border,
)


def _fits_fp16(array: np.ndarray) -> bool:
    """Say whether an array holds floats that fp16 has exactly."""
    return array.dtype.kind == "f" and not difference(array, array.astype(np.float16)).error


def _is_whole(array: np.ndarray) -> bool:
    return bool((array == array.round()).all())


def _fitted_gain(expected: np.ndarray, delta: np.ndarray) -> float:
    """Return the multiple of `expected` that is nearest to `delta`. A gain of 0.05 is a factor of 1.05."""
    return float((expected * delta).sum() / (expected * expected).sum())


def _flips_the_sign(gain: float) -> bool:
    return abs(gain + 2) < FP32.gate


def _as_factor(gain: float) -> str:
    """Return a gain's factor as text, with three digits of its distance from 1."""
    rounded_gain = float(f"{gain:.3g}")
    return f"{1 + rounded_gain:.8g}"
