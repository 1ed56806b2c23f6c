"""Tells a failing row in which the candidate only rounds and clips from one in which it computes wrongly."""

from __future__ import annotations

from graphcheck.align.blame import Cause
from graphcheck.align.match import drift, judging
from graphcheck.align.match.span_grids import SpanGrids
from graphcheck.reference.replay import own_value

_LEFT = 0.5  # of a finding's error; the grids must account for most of it


def is_only_rounded(cause: Cause) -> bool:
    """Say whether the candidate has the reference's result, but for what its own grids do on the way."""
    shadow, row = cause.shadow, cause.row
    if shadow is None or row is None or cause.partner is None or cause.finding.kind != "value":
        return False
    if not shadow.tolerance.declared.grid:
        return False
    span = judging.span_of(shadow, row.value, row.partner)
    grids = SpanGrids(shadow, span, row.partner)
    if grids.is_misread:
        return False
    is_of_a_copy = row.operand is not None and row.operand[0] is row.value
    if is_of_a_copy:  # nothing but the grid lies between a result and its quantized copy
        return True

    expected = own_value(shadow.given, row.value)
    if expected is None or expected.shape != row.partner.shape or not expected.size:
        return False
    actual = shadow.catalog.read(row.partner)
    left = drift.judge_rounded(span, grids, expected, actual, calibrate_below=0.0).error
    return left <= min(cause.finding.limit, _LEFT * cause.finding.error)
