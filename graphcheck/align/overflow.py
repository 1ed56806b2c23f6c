"""Finds an fp16 overflow that nothing after it shows.

The CPU provider computes fp16 nodes in float32 and drops the casts between them, so only the tapped copy
of such a result overflows. A provider that stores fp16 would carry the infinity on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.candidates import Partner
from graphcheck.align.limits import Verdict
from graphcheck.align.replay import own_value
from graphcheck.align.shadow import Row, Shadow
from graphcheck.align.tape import Value, descendants
from graphcheck.tensors.metrics import difference

_CLOSE = 0.01


def latent(shadow: Shadow) -> Iterator[Cause]:
    """Yield a harmless cause for the first overflowing result of each span."""
    candidates, explained = shadow.candidates, set[Value]()
    alone = [value for step in shadow.steps for value in step.outputs if shadow.seeks_partner(value)]
    for value in alone:
        if value in explained or not value.dtype.is_floating_point:
            continue
        for index in candidates.frontier(shadow.roots(value))[:8]:
            partner = Partner(index, value.shape)
            if candidates.items[index].dtype != np.float16 or not candidates.fits(index, value.shape):
                continue
            actual = candidates.read(partner)
            expected = own_value(shadow.given, value) if np.isinf(actual).any() else None
            if expected is not None and _overflows_to(expected, actual):
                cause = blame.cause_of(shadow, Row(value, partner, Verdict(math.inf, 0.0, False)))
                explained |= {
                    v for v in descendants(value) if v.step and v.step.site.module == cause.finding.modules[0]
                }
                yield as_harmless(cause)
                break


def as_harmless(cause: Cause) -> Cause:
    """Mark an overflow as one that this provider avoids."""
    cause.harmless = True
    cause.update(detail=f"{cause.finding.detail}; as deployed, this provider keeps the result in float32")
    return cause


def _overflows_to(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape:
        return False
    gone = np.isinf(actual) & (np.abs(expected) > 65000) & (np.abs(expected) < 1e30)
    return bool(gone.any()) and difference(expected, np.where(gone, expected, actual)).error < _CLOSE
