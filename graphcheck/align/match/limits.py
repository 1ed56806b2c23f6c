"""Limits without knobs: a layer may differ by its own rounding noise, and by no more.

No single tolerance suits both an addition and a softmax over large logits. So each span gets its own limit,
in up to three stages, each of which is reached only if the one before does not pass the pair:

1. The *floor* is worked out from the span's kinds of op and their sizes, and costs nothing.
2. A *measured* limit comes from replaying the span with shaken operands, in float64, or rounding as the
   candidate's precision does. It shows how much this span, on these values, magnifies rounding.
3. `near_ties` excuses the elements at which rounding alone can turn a choice.

The invariant: the size of each limit comes from the reference's own steps and noise. The candidate's error
decides only which of those limits are tried, so a faulty layer cannot widen its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from graphcheck.align.match import near_ties, routing
from graphcheck.align.match.span import SHAKE, Span
from graphcheck.precision import FP32, PrecisionPolicy, Tolerance
from graphcheck.reference import kinds, noise, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step
from graphcheck.tensors.metrics import as_real, difference, is_exact, mask_fill
from graphcheck.verdict.excuses import OVER_NOISE

ELEMENTWISE_ROUNDING = kinds.ELEMENTWISE_EPSILONS * FP32.epsilon  # the lowest floor: one float32 step's
_FAST_CONVOLUTION = 5e-5  # an estimate for Winograd's method and FFTs; not measured on a GPU
_MOST_FOR_LOG1P = 1e-3  # ONNX has only log(1 + x) and exp(x) - 1; past this, their cancellation is a fault
_CONDITION_IN_THE_FLOOR = 2  # the floor already allows for a span that magnifies rounding by so much
_OVER_FLOOR_FOR_SUMS = 2.0  # shaken operands do not show what the order of a sum costs
# So few sums, as of one token's gate, may all be near zero by chance, and one replay is no measure of their
# noise. They are held to the size of their terms.
_FEW_SUMS = 16


@dataclass(frozen=True)
class Judgement:
    """One pair of tensors, judged."""

    error: float
    limit: float
    passed: bool
    excuse: str | None = None  # "tie", "flip" or "random": different, and not wrong
    fill: float | None = None  # the reference's number for "masked out", where the candidate has another
    flipped: float = 0.0  # the share of elements that a flip excuses; `error` is that of the others


def judge_span(span: Span, expected: np.ndarray, actual: np.ndarray, *, calibrate_below: float) -> Judgement:
    """Judge a pair; an error over the floor and below `calibrate_below` earns the later stages."""
    exact = is_exact(expected.dtype)
    measured = difference(expected, actual, masks=True)
    if exact:
        error = measured.error
        limit = 0.0
    else:
        error = span.policy.error(expected, actual, measured)
        limit = floor(span.steps, span.policy, measured.rms, span.tolerance)

    if error > limit and near_ties.is_requantized(span, expected, actual):
        return Judgement(0.0, limit, passed=True, excuse="flip", flipped=float(np.mean(expected != actual)))
    if error <= limit or not calibrate_below:
        fill = mask_fill(expected, actual) if measured.unusual else None
        return Judgement(error, limit, passed=error <= limit, fill=fill)

    if not exact and routing.is_routed(span):
        if error >= calibrate_below and not math.isinf(calibrate_below):
            return Judgement(error, limit, passed=False)
        return _judge_routed(span, expected, actual, least=limit, error=error)

    if not exact and error < calibrate_below:
        limit = _measured_limit(span, expected, actual, least=limit, error=error)
    if error <= limit:
        return Judgement(error, limit, passed=True)

    if math.isinf(calibrate_below) or error < calibrate_below:
        if near_ties.is_tie(span, expected, actual):
            return Judgement(0.0, limit, passed=True, excuse="tie")
        flips = near_ties.excused_flips(span, as_real(expected), as_real(actual), limit)
        if flips is not None:
            return Judgement(flips.remaining_error, limit, passed=True, excuse="flip", flipped=flips.share)
    return Judgement(error, limit, passed=False)


def _judge_routed(
    span: Span, expected: np.ndarray, actual: np.ndarray, *, least: float, error: float
) -> Judgement:
    """Judge the result of some experts, where a token at a tie may have been sent to either of them."""
    limit = least
    if math.isfinite(error):
        limit = _measured_limit(routing.with_routes_held(span), expected, actual, least=least, error=error)
    if error <= limit:
        return Judgement(error, limit, passed=True)

    rerouted = routing.nearest_at_ties(span, expected, actual)
    if rerouted is not None:
        measured = difference(rerouted.result, actual, masks=True)
        remaining = span.policy.error(rerouted.result, actual, measured)
        if remaining <= limit:
            return Judgement(remaining, limit, passed=True, excuse="flip", flipped=rerouted.share)
    return Judgement(error, limit, passed=False)


def judge_fixed(expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance, *, masks: bool) -> Judgement:
    """Judge by `--rtol` and `--atol`, element by element as `torch.testing` does."""
    measured = difference(expected, actual, masks=masks)
    passed = measured.error == 0
    if is_exact(expected.dtype):
        return Judgement(measured.error, 0.0, passed)
    rtol = tolerance.rtol or 0.0
    atol = tolerance.atol or 0.0
    if not passed:
        passed = bool(np.allclose(as_real(actual), as_real(expected), rtol=rtol, atol=atol, equal_nan=True))
    relative_limit = rtol + atol / (measured.rms or 1.0)
    return Judgement(measured.error, relative_limit, passed)


def floor(steps: list[Step], policy: PrecisionPolicy, rms: float, tolerance: Tolerance) -> float:
    """Return the limit that holds for well-conditioned values, which needs no second run.

    `rms` is the size of the result, which turns an absolute error into a relative one.
    """
    busy = [step for step in steps if not step.moves]
    epsilons = math.hypot(*map(kinds.rounding_steps, busy))  # the steps' errors add up as noise does
    limit = FP32.epsilon * max(kinds.ELEMENTWISE_EPSILONS, epsilons)
    if tolerance.fast_convolutions and any("conv" in step.name for step in busy):
        limit += _FAST_CONVOLUTION
    if policy.lossy:
        longest_sum = max(map(kinds.reduction_length, busy), default=1)
        limit += policy.floor(len(busy), longest_sum, tolerance.rough)
    if busy and rms:
        last = busy[-1]
        if kinds.saturates(last):
            limit += approximation(policy, tolerance) / rms
        elif last.name in ("log1p", "expm1"):
            limit += min(policy.approximation() / rms, _MOST_FOR_LOG1P)
    return limit


def approximation(policy: PrecisionPolicy, tolerance: Tolerance) -> float:
    """Return the absolute error of a sigmoid or the like. Only a rough provider computes one in 16 bits."""
    if tolerance.rough:
        return policy.approximation()
    return FP32.approximation()


def _measured_limit(
    span: Span, expected: np.ndarray, actual: np.ndarray, *, least: float, error: float
) -> float:
    """Return a limit from replays of the span. Further ones are run only while `error` is still over it."""
    # A jump would pass for bad conditioning, so flips are excused one by one.
    is_smooth = routing.is_routed(span) or not any(map(kinds.is_discrete, span.steps))
    if span.policy.lossy:
        limit = _limit_at_low_precision(span, expected, actual, least=least, error=error)
    elif is_smooth:
        limit = least * _magnification(span, expected)
    else:
        limit = least
    if error > limit and is_smooth and not span.policy.grid:
        limit = max(limit, OVER_NOISE * span.noise(noise.Wide(), expected))
    return limit


def _limit_at_low_precision(
    span: Span, expected: np.ndarray, actual: np.ndarray, *, least: float, error: float
) -> float:
    """Return a limit from what a replay loses that rounds as the span's arithmetic does."""
    adopted_constants = {operand for operand in span.given if not operand.dynamic}
    lost = span.noise(noise.Lossy(span.policy, stored=adopted_constants), expected)
    limit = span.policy.limit(least, lost, span.tolerance.rough)
    if error > limit:
        limit = max(limit, span.policy.unscaled_limit(lost, expected, actual))
    if error > limit and expected.size < _FEW_SUMS and not span.policy.grid:
        limit = max(limit, least * _cancellation(span, expected))
    return limit


def _cancellation(span: Span, expected: np.ndarray) -> float:
    """Return how many times smaller a matrix product is than sums of such terms usually are; else 1."""
    last = next((step for step in reversed(span.steps) if not step.moves), None)
    if last is None or last.name not in ("mm", "addmm"):
        return 1.0
    left, right = Replay(span.given).get_all(last.inputs[-2:])
    size = float(np.linalg.norm(expected))
    if left is None or right is None or not size:
        return 1.0
    squares = as_real(sampling.plain(left)) ** 2 @ as_real(sampling.plain(right)) ** 2
    return float(np.sqrt(squares.sum())) / size


def _magnification(span: Span, expected: np.ndarray) -> float:
    """Return by what factor a float32 span may exceed its floor, from how it magnifies shaken operands."""
    shaken = noise.Shaken(lambda _: SHAKE, last=span.value.step)
    condition = span.noise(shaken, expected) / SHAKE
    has_sums = any(kinds.reduction_length(step) > 1 for step in span.steps)
    least_factor = _OVER_FLOOR_FOR_SUMS if has_sums else 1.0
    return max(least_factor, condition / _CONDITION_IN_THE_FLOOR)
