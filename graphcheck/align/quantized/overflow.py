"""Finds an fp16 overflow that no later layer shows, as where a clamp takes the infinity away."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.catalog import Partner
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.shadow import NEXT_NODES, Row, Shadow
from graphcheck.precision import PrecisionPolicy, of_dtype
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Value, descendants
from graphcheck.tensors.metrics import HUGE, difference


def latent(shadow: Shadow) -> Iterator[Cause]:
    """Yield a cause for the first overflowing result of each span."""
    catalog, policy, explained = shadow.catalog, shadow.tolerance.declared, set[Value]()
    alone = [value for step in shadow.steps for value in step.outputs if shadow.seeks_partner(value)]
    for value in alone:
        if value in explained or not value.dtype.is_floating_point:
            continue
        for index in catalog.frontier(shadow.roots(value))[:NEXT_NODES]:
            partner = Partner(index, value.shape)
            if of_dtype(catalog.items[index].dtype) is not policy or not catalog.fits(index, value.shape):
                continue
            actual = catalog.read(partner)
            expected = own_value(shadow.given, value) if np.isinf(actual).any() else None
            if expected is not None and _overflows_to(expected, actual, policy):
                cause = blame.cause_of(shadow, Row(value, partner, Judgement(math.inf, 0.0, False)))
                module = cause.finding.modules[0]
                explained |= {v for v in descendants(value) if v.step and v.step.site.module == module}
                yield cause
                break


def _overflows_to(expected: np.ndarray, actual: np.ndarray, policy: PrecisionPolicy) -> bool:
    if expected.shape != actual.shape:
        return False
    gone = (
        np.isinf(actual) & (np.abs(expected) > policy.largest * (1 - policy.gate)) & (np.abs(expected) < HUGE)
    )
    return bool(gone.any()) and difference(expected, np.where(gone, expected, actual)).error < policy.gate
