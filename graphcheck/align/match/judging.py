"""Judges one pair of an alignment: works out its span and its arithmetic, and leaves the rest to `limits`."""

from __future__ import annotations

import math

import numpy as np

from graphcheck.align.match import corrected_bias, drift, limits, rounded_constants
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.span import Span
from graphcheck.align.match.state import ACTIVE_DROPOUT, ShadowState
from graphcheck.precision import PrecisionPolicy, coarsest, of_dtype
from graphcheck.reference import kinds
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.metrics import clipped_like, difference, is_exact
from graphcheck.tensors.trace import Op


def judge_pair(
    state: ShadowState, value: Value, expected: np.ndarray, partner: Partner, *, calibrate_below: float = 0.0
) -> Judgement:
    """Measure `expected`, which is what a value computes to, against a partner, with the limit of its span.

    An error that is over the span's floor and below `calibrate_below` earns a measured limit and a look for
    near ties, which cost further replays. So 0 asks for a quick verdict, and infinity for the last word.
    """
    actual = state.catalog.read(partner)
    if actual.size != expected.size:
        return Judgement(math.inf, 0.0, passed=False)
    if _only_the_candidate_drops(state, value, partner):
        # It fails however little it dropped this time.
        return Judgement(difference(expected, actual).error, 0.0, passed=False)
    if state.tolerance.fixed:
        return limits.judge_fixed(expected, actual, state.tolerance, masks=True)

    span = span_of(state, value, partner)
    policy = span.policy
    excused = _without_clipping(state, span, expected, actual, calibrate_below) if policy.grid else actual
    verdict = limits.judge_span(span, expected, excused, calibrate_below=calibrate_below)
    if policy.grid and not verdict.passed and verdict.error <= calibrate_below:
        return drift.judge_on_own_grids(state, span, partner, expected, actual) or verdict
    if not verdict.passed and state.tolerance.declared.grid:
        return corrected_bias.judge_correction(state, span, expected, verdict) or verdict
    if not verdict.passed and state.tolerance.declared.lossy:
        return rounded_constants.judge_rounding(span, expected, actual, verdict) or verdict
    return verdict


def _without_clipping(
    state: ShadowState, span: Span, expected: np.ndarray, actual: np.ndarray, calibrate_below: float
) -> np.ndarray:
    """Return a partner's values with the reference's in place of those that a grid may rightly have cut off.

    The reference's values stay as they are, since a replay's distance from them makes the limit.
    """
    if is_exact(expected.dtype):
        return actual
    kept = expected
    if _may_leave_calibrated_range(state, span.value):
        kept = clipped_like(expected, actual)
    if math.isinf(calibrate_below) and _only_feeds_relu(span.value):
        # What a ReLU will cut off may be gone already, as is a bias that a dead channel's scale cannot hold.
        is_cut_off = np.abs(actual) < -kept * span.policy.epsilon
        kept = np.where(is_cut_off, actual, kept)
    if kept is expected:
        return actual
    with np.errstate(invalid="ignore"):
        return np.where(kept == expected, actual, expected + (actual - kept))


def span_of(state: ShadowState, value: Value, partner: Partner) -> Span:
    """Return the steps that lead to a value from adopted ones, with the arithmetic that they are held to."""
    steps = state.span(value)
    return Span(value, steps, state.given, _arithmetic_of(state, steps, partner), state.tolerance)


def _only_the_candidate_drops(state: ShadowState, value: Value, partner: Partner) -> bool:
    """Say whether an unclaimed partner went through a dropout in training mode, and the value did not."""
    if not state.watches_dropout or value.random or state.catalog.claimed(partner.index):
        return False
    return ACTIVE_DROPOUT in state.catalog.kinds(partner.index)


def _may_leave_calibrated_range(state: ShadowState, value: Value) -> bool:
    """Say whether a value follows a fault or a derived input, for which no layer's range was calibrated."""
    if state.tolerance.uncalibrated:
        return True
    return any(fault.value.index < value.index for fault in state.faults)


def _only_feeds_relu(value: Value) -> bool:
    """Say whether a value has readers, and each is a ReLU."""
    return bool(value.users) and all(user.name == "relu" for user in value.users)


def _arithmetic_of(state: ShadowState, steps: list[Step], partner: Partner) -> PrecisionPolicy:
    """Return the coarsest arithmetic that either side may use in this span."""
    policies = [kinds.policy_of(steps)]
    everywhere = state.tolerance.everywhere
    if not everywhere.products_only or _either_side_multiplies(state, steps, partner):
        policies.append(everywhere)
    if state.tolerance.declared.lossy:
        policies += _shown_by_the_graph(state, partner)
    return coarsest(*policies)


def _either_side_multiplies(state: ShadowState, steps: list[Step], partner: Partner) -> bool:
    """Say whether a span has a product. The graph may use one where torch has none, as for a distance."""
    return any(map(kinds.is_product, steps)) or state.catalog.count_products(partner.index) > 0


def _shown_by_the_graph(state: ShadowState, partner: Partner) -> list[PrecisionPolicy]:
    """Return the arithmetics that the types and ops of a partner's span show."""
    items = state.catalog.items
    inside, starts = state.catalog.span(partner.index)
    dtypes = {items[index].dtype for index in inside + starts}
    policies = [of_dtype(dtype) for dtype in dtypes]
    declared = state.tolerance.declared
    if declared.bits and any(Op.QUANTIZED in items[index].kind for index in inside):
        policies.append(declared)
    return policies
