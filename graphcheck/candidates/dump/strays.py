"""Finds a wrong tensor in a dump that no later layer bears out: the dump ends, or the error does not spread.

The idea: the shadow run trusts a faulty pair only once later layers agree again, since a graph's intermediate
values often resemble the reference's. Two patterns need no such proof, as no intermediate value shows them:
some channels wrong and the rest right, and the whole tensor scaled a little.

The invariant: a tensor is blamed only if it shows one of the two, and is also over its span's measured limit.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from graphcheck.align.blame import Cause, cause_of
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference import sampling
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Tape, Value
from graphcheck.tensors.metrics import MASKED, as_real, difference, is_exact

_MOST_GAIN = 0.15  # further off, a scaled tensor is an intermediate, such as a product before its factor
_LEAST_NEAR = 0.5  # of the sampled elements: both patterns leave most of them within that gain
_UNDER_LIMIT = 4  # a right channel errs so many times less than the limit, and a wrong one stands out
_LEAST_SIZE = 32  # a pattern in fewer elements may be chance
_NEARLY_ALL = 0.9  # rounding leaves a few elements of a faulty channel as they were


class _ResultsOfShape(NamedTuple):
    """The reference's results that have one shape."""

    values: list[Value]
    glimpses: np.ndarray  # a row of sampled elements for each

    def most_like(self, sample: np.ndarray) -> Value | None:
        """Return the result that has most elements near a sample's, unless it too has few of them."""
        with np.errstate(all="ignore"):
            distances = np.abs(self.glimpses - sample)
            share_near = (distances <= _MOST_GAIN * np.abs(sample)).mean(axis=1)
            # The last key comes first: the share, to a tenth, and then the summed distance.
            ranking = np.lexsort((np.nansum(distances, axis=1), -share_near.round(1)))
        best = int(ranking[0])
        return self.values[best] if share_near[best] > _LEAST_NEAR else None


def first_stray(shadow: Shadow) -> Cause | None:
    """Return the cause at the first result without a partner that is a spoiled copy of the reference's."""
    catalog = shadow.catalog
    results_by_shape = _results_by_shape(shadow.tape)
    for index, item in enumerate(catalog.items):
        if item.role != "result" or catalog.claimed(index) or is_exact(item.dtype):
            continue
        for shape, results in results_by_shape.items():
            if not catalog.fits(index, shape):
                continue
            partner = Partner(index, shape)
            value = results.most_like(sampling.glimpse(catalog.read(partner)))
            if value is None:
                continue
            row = _spoiled_row(shadow, value, partner)
            if row is not None:
                cause = cause_of(shadow, row)
                return cause.but(
                    detail=cause.finding.detail or "no later layer of the dump carries this error"
                )
    return None


def _results_by_shape(tape: Tape) -> dict[tuple[int, ...], _ResultsOfShape]:
    """Return the float results that can show a pattern, with the shapes in the order of their first use."""
    by_shape: dict[tuple[int, ...], list[Value]] = {}
    for value in tape.values:
        if value.glimpse is not None and value.dynamic and not value.random and value.size >= _LEAST_SIZE:
            by_shape.setdefault(value.shape, []).append(value)

    results = {}
    for shape, values in by_shape.items():
        floats = [value for value in values if value.dtype.is_floating_point]
        if floats:
            glimpses = np.stack([np.asarray(value.glimpse) for value in floats])
            results[shape] = _ResultsOfShape(floats, glimpses)
    return results


def _spoiled_row(shadow: Shadow, value: Value, partner: Partner) -> Row | None:
    """Return a failing row for a pair that differs by one of the two patterns."""
    expected = own_value(shadow.given, value)
    if expected is None or expected.shape != partner.shape:
        return None
    floor = shadow.judge(value, expected, partner).limit
    if not _shows_a_pattern(as_real(expected), as_real(shadow.catalog.read(partner)), floor):
        return None
    verdict = shadow.judge(value, expected, partner, calibrate_below=math.inf)
    return None if verdict.passed else Row(value, partner, verdict)


def _shows_a_pattern(expected: np.ndarray, actual: np.ndarray, limit: float) -> bool:
    return _is_wrong_in_some_channels(expected, actual, limit) or _is_scaled(expected, actual, limit)


def _is_wrong_in_some_channels(expected: np.ndarray, actual: np.ndarray, limit: float) -> bool:
    """Say whether up to half of the channels differ, each nearly everywhere, and the others agree.

    A clamp or a mask changes only part of a channel.
    """
    expected = _by_channel(expected)
    actual = _by_channel(actual)
    with np.errstate(all="ignore"):
        distances = np.nan_to_num(np.abs(expected - actual), nan=np.inf)
        peak = np.abs(expected).max()
        is_wrong = distances.max(axis=1) > limit * peak / _UNDER_LIMIT
        if not 0 < is_wrong.sum() <= len(expected) / 2:
            return False

        has_ordinary_size = 0 < peak < -MASKED
        is_masked_out = actual[is_wrong].min() < MASKED
        if not has_ordinary_size or is_masked_out:
            return False

        should_be = expected[is_wrong]
        if not should_be.any():
            return False
        is_changed = distances[is_wrong] > limit * np.abs(should_be) / _UNDER_LIMIT
        return bool(is_changed[should_be != 0].mean() > _NEARLY_ALL)


def _by_channel(array: np.ndarray) -> np.ndarray:
    """Return a row for each channel: along the second axis of an image, and the last of anything else."""
    axis = 1 if array.ndim > 3 else -1
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _is_scaled(expected: np.ndarray, actual: np.ndarray, limit: float) -> bool:
    """Say whether one factor near 1 makes the two agree, and is too far from 1 to be rounding."""
    with np.errstate(all="ignore"):
        gain = float(np.vdot(expected, actual) / np.vdot(expected, expected))
    return limit < abs(gain - 1) < _MOST_GAIN and difference(expected * gain, actual).error <= limit
