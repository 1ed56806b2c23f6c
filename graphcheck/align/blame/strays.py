"""Finds a wrong tensor in a dump that no later layer bears out: the dump ends, or the error does not spread.

The shadow run trusts a faulty pair only once later layers agree again, since a graph's intermediate values
often resemble the reference's. Two patterns need no such proof, as no intermediate value shows them:
some channels wrong and the rest right, and the whole tensor scaled a little.
"""

from __future__ import annotations

import collections
import math

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.catalog import Partner
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.reference import sampling
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Value
from graphcheck.tensors.metrics import MASKED, as_real, difference, is_exact

_MOST_GAIN = 0.15  # further off, a scaled tensor is an intermediate, such as a product before its factor
_CLEAR = 4  # how much further off than all the right channels a wrong one is
_LEAST_SIZE = 32  # a pattern in fewer elements may be chance
_NEARLY_ALL = 0.9  # rounding leaves a few elements of a faulty channel as they were


def first_stray(shadow: Shadow) -> Cause | None:
    """Return the first result without a partner that is a spoiled copy of one of the reference's."""
    by_shape: dict[tuple[int, ...], list[Value]] = collections.defaultdict(list)
    for value in shadow.tape.values:
        if value.glimpse is not None and value.dynamic and not value.random and value.size >= _LEAST_SIZE:
            by_shape[value.shape] += [value] * value.dtype.is_floating_point
    tables = {shape: np.stack([v.glimpse for v in values]) for shape, values in by_shape.items() if values}  # type: ignore[misc]
    catalog = shadow.catalog
    for index, item in enumerate(catalog.items):
        if item.role != "result" or catalog.claimed(index) or is_exact(item.dtype):
            continue
        for shape in (shape for shape in tables if catalog.fits(index, shape)):
            partner = Partner(index, shape)
            sample = sampling.glimpse(catalog.read(partner))
            with np.errstate(all="ignore"):
                gaps = np.abs(tables[shape] - sample)
                near = (gaps <= _MOST_GAIN * np.abs(sample)).mean(axis=1)
                best = int(np.lexsort((np.nansum(gaps, axis=1), -near.round(1)))[0])
            if near[best] > 0.5 and (row := _spoiled(shadow, by_shape[shape][best], partner)):
                cause = blame.cause_of(shadow, row)
                return cause.but(
                    detail=cause.finding.detail or "no later layer of the dump carries this error"
                )
    return None


def _spoiled(shadow: Shadow, value: Value, partner: Partner) -> Row | None:
    expected = own_value(shadow.given, value)
    if expected is None or expected.shape != partner.shape:
        return None
    limit = shadow.judge(value, expected, partner).limit
    a, b = as_real(expected), as_real(shadow.catalog.read(partner))
    if not (_in_some_channels(a, b, limit) or _scaled(a, b, limit)):
        return None
    verdict = shadow.judge(value, expected, partner, calibrate_below=math.inf)
    return None if verdict.passed else Row(value, partner, verdict)


def _in_some_channels(a: np.ndarray, b: np.ndarray, limit: float) -> bool:
    """A clamp or a mask changes part of a channel; a faulty channel changes nearly everywhere."""
    axis = 1 if a.ndim > 3 else -1
    a, b = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (a, b))
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(a - b), nan=np.inf)
        worst, peak = gaps.max(axis=1), np.abs(a).max()
        wrong = worst > limit * peak / _CLEAR
        if not 0 < wrong.sum() <= len(a) / 2 or not 0 < peak < -MASKED or b[wrong].min() < MASKED:
            return False
        changed = gaps[wrong] > limit * np.abs(a[wrong]) / _CLEAR
        return bool(changed[a[wrong] != 0].mean() > _NEARLY_ALL) if a[wrong].any() else False


def _scaled(a: np.ndarray, b: np.ndarray, limit: float) -> bool:
    with np.errstate(all="ignore"):
        gain = float(np.vdot(a, b) / np.vdot(a, a))
    return limit < abs(gain - 1) < _MOST_GAIN and difference(a * gain, b).error <= limit
