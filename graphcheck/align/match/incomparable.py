"""Tells a pair that agrees from one that could not have differed, as behind a layer that gives NaN."""

from __future__ import annotations

import numpy as np

from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference.replay import own_value
from graphcheck.tensors.metrics import as_real


def why_incomparable(shadow: Shadow, row: Row) -> str | None:
    """Say why a pair agrees whatever the layer computes: it holds no number. None for any other pair."""
    if row.verdict.error != 0 or not row.value.dtype.is_floating_point:
        return None
    if shadow.catalog.glimpse(row.partner).any():  # which has 0 for NaN and infinity, and saves a read
        return None
    actual = as_real(shadow.catalog.read(row.partner))
    if not actual.size or np.isfinite(actual).any():
        return None

    has_nan = bool(np.isnan(actual).any())
    has_infinite_operand = False
    for operand in sorted(shadow.operands(row.value), key=lambda each: not each.dynamic):  # weights last
        array = own_value(shadow.given, operand, adopted=True) if operand.dtype.is_floating_point else None
        if array is None:
            continue
        if has_nan and np.isnan(as_real(array)).any():
            return "its operands are NaN"
        has_infinite_operand |= bool(np.isinf(as_real(array)).any())
    if has_infinite_operand:
        return "its operands are infinite"
    # Infinities from ordinary operands are a result like any other, such as a mask.
    return "it is NaN on both sides" if has_nan else None
