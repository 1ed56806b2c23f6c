"""Finds an fp16 overflow that no later layer shows, as where a clamp takes the infinity away.

The idea: a result that overflowed finds no partner, and the next one agrees again, so no row fails. Each
result that is left alone is therefore compared with the 16-bit tensors that come next in the candidate.

The invariant: a tensor is blamed only if it is infinite where the reference is too large for its type, and
is the reference's result everywhere else.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.catalog import NEXT_NODES
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.precision import PrecisionPolicy, of_dtype
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Value, descendants
from graphcheck.tensors.metrics import HUGE, difference


def latent(shadow: Shadow) -> Iterator[Cause]:
    """Yield a cause for each result that overflows, unless it follows from an earlier one in its module."""
    explained: set[Value] = set()
    for value in _floats_without_partner(shadow):
        if value in explained:
            continue
        partner = _overflowed_partner(shadow, value)
        if partner is None:
            continue

        cause = blame.cause_of(shadow, Row(value, partner, Judgement(math.inf, limit=0.0, passed=False)))
        for later in descendants(value):
            if later.step and later.step.site.module == cause.finding.modules[0]:
                explained.add(later)
        yield cause


def _floats_without_partner(shadow: Shadow) -> Iterator[Value]:
    for step in shadow.steps:
        for value in step.outputs:
            if shadow.seeks_partner(value) and value.dtype.is_floating_point:
                yield value


def _overflowed_partner(shadow: Shadow, value: Value) -> Partner | None:
    """Return the tensor that is a value with its largest elements made infinite, if one comes next."""
    catalog = shadow.catalog
    policy = shadow.tolerance.declared
    for index in catalog.frontier(shadow.roots(value))[:NEXT_NODES]:
        if of_dtype(catalog.items[index].dtype) is not policy or not catalog.fits(index, value.shape):
            continue
        partner = Partner(index, value.shape)
        actual = catalog.read(partner)
        if not np.isinf(actual).any():
            continue
        expected = own_value(shadow.given, value)
        if expected is not None and _differs_only_by_overflow(expected, actual, policy):
            return partner
    return None


def _differs_only_by_overflow(expected: np.ndarray, actual: np.ndarray, policy: PrecisionPolicy) -> bool:
    """Say whether some elements are infinite for being too large for the type, and the others are near."""
    if expected.shape != actual.shape:
        return False
    magnitude = np.abs(expected)
    is_too_large = magnitude > policy.largest * (1 - policy.gate)  # rounding may push one over that is near
    is_ordinary = magnitude < HUGE  # a larger number stands for infinity in the reference too
    has_overflowed = np.isinf(actual) & is_too_large & is_ordinary
    if not has_overflowed.any():
        return False
    return difference(expected, np.where(has_overflowed, expected, actual)).error < policy.gate
