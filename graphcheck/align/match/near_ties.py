"""Recognizes differences that come from a choice which rounding alone can turn.

At a comparison, a rounding or a sort, the last bit of an operand can change the result by any amount, so no
limit covers it. A *tie* is another choice among equal elements. A *flip* is an element that lands on the
other side of an edge. Each is excused only where the reference's own values or replays show it to be open.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphcheck.align.match.span import SHAKE, Span
from graphcheck.precision import FP32
from graphcheck.reference import kinds, noise, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step
from graphcheck.tensors import ties
from graphcheck.tensors.metrics import as_real, difference, is_exact
from graphcheck.verdict.excuses import MOST_REQUANTIZED, TIGHT

_FLIP_TRIES = 6  # three patterns, each pushed both ways
_TIED_EPSILONS = 2  # at low precision, two elements this close may have changed places by rounding


class FlippedElements(NamedTuple):
    """The elements of a pair that differ, and that rounding alone can flip."""

    share: float  # of all elements
    remaining_error: float  # of the others


def is_requantized(span: Span, expected: np.ndarray, actual: np.ndarray) -> bool:
    """Say whether a few elements of a quantized result are one step off, and none is further.

    An integer kernel and its float twin round the same sum to neighbouring steps now and then, the more
    often as the kernel rounds its bias too.
    """
    scale = kinds.step_of_grid(span.value)
    if not scale or not any(map(_computes_on_a_grid, span.steps)):
        return False
    steps_off = np.abs(actual - expected) / scale
    whole_steps = steps_off.round()
    is_on_the_grid = np.abs(steps_off - whole_steps).max() < FP32.gate
    return bool(is_on_the_grid and whole_steps.max() == 1 and whole_steps.mean() < MOST_REQUANTIZED)


def _computes_on_a_grid(step: Step) -> bool:
    """Say whether a step computes something from a quantized operand."""
    return not step.moves and any(map(kinds.step_of_grid, step.inputs))


def is_tie(span: Span, expected: np.ndarray, actual: np.ndarray) -> bool:
    """Say whether the candidate only chose otherwise among elements that are equal at its precision."""
    step = span.value.step
    if step is not None and (span.policy.lossy or kinds.leaves_ties_open(step)):
        axis = kinds.selection_axis(step)
        if axis is not None:
            return _selects_equal_elements(span, step, axis, expected, actual)
    # The choice may lie earlier in the span, and have left the result's elements in another order.
    same_elements = np.array_equal(np.sort(expected, axis=None), np.sort(actual, axis=None))
    return same_elements and any(_sorts_equal_elements(span, earlier) for earlier in span.steps)


def _selects_equal_elements(
    span: Span, step: Step, axis: int, expected: np.ndarray, actual: np.ndarray
) -> bool:
    """Say whether two results of a step that selects along an axis stand for the same elements."""
    source = Replay(span.given).get(step.inputs[0])
    if source is None or source.dim() == 0:
        return False
    is_ordered = not step.call or step.call.argument("sorted", True)
    if not is_exact(expected.dtype):  # these are the elements themselves, and not their indices
        return not is_ordered and np.array_equal(np.sort(expected, axis), np.sort(actual, axis))
    # A provider may round what a tap shows, and choose from the unrounded values.
    epsilon = _TIED_EPSILONS * span.policy.epsilon if span.policy.lossy else 0.0
    elements = as_real(sampling.plain(source))
    return not ties.wrong_selection(elements, expected, actual.astype(np.int64), axis, epsilon, is_ordered)


def _sorts_equal_elements(span: Span, step: Step) -> bool:
    """Say whether a step sorts a vector in which some elements are equal, and leaves their order open."""
    if not kinds.leaves_ties_open(step):
        return False
    elements = Replay(span.given).compute(step)[0]
    return elements is not None and elements.dim() == 1 and elements.unique().numel() < elements.numel()


def excused_flips(
    span: Span, expected: np.ndarray, actual: np.ndarray, limit: float
) -> FlippedElements | None:
    """Return the flips of a pair that is within `limit` but for elements that rounding alone can flip."""
    choosing = [step for step in span.steps if kinds.is_discrete(step)]
    if not choosing:
        return None

    # Each side rounds the steps before the choice in its own way. At low precision a provider may also
    # choose from other values than its tap shows. The outputs' budget bounds how many flip so.
    flips = _flips_by_shaking(span, expected, actual, operands=span.policy.lossy)
    if flips.share > 0 and flips.remaining_error <= limit:
        return flips

    # Both sides chose from the same operands, so they can differ only where the op computes before it
    # chooses, and the graph does that in another way. Many such flips are a disagreement about the op.
    if span.policy.lossy or all(map(kinds.chooses_exactly, choosing)):
        return None
    largest_share = MOST_REQUANTIZED if any(map(kinds.quantizes, choosing)) else TIGHT
    flips = _flips_by_shaking(span, expected, actual, operands=True)
    if 0 < flips.share <= largest_share and flips.remaining_error <= limit:
        return flips
    return None


def _flips_by_shaking(
    span: Span, expected: np.ndarray, actual: np.ndarray, *, operands: bool
) -> FlippedElements:
    """Return the flips that shaking the span's results, and its `operands`, can account for."""
    unstable = _unstable_elements(span, expected, actual, operands=operands)
    without_flips = np.where(unstable, expected, actual)
    return FlippedElements(
        share=float(np.mean(unstable & (expected != actual))),
        remaining_error=difference(expected, without_flips, masks=True).error,
    )


def _unstable_elements(span: Span, expected: np.ndarray, actual: np.ndarray, *, operands: bool) -> np.ndarray:
    """Return a mask of the elements that shaking moves at least half as far as they err."""

    def shake_of(step: Step | None) -> float:
        in_float32 = SHAKE if step is None else FP32.epsilon * kinds.rounding_steps(step)
        return max(span.policy.epsilon, in_float32)

    unstable = np.zeros(expected.shape, bool)
    for seed in range(_FLIP_TRIES):
        arithmetic = noise.Shaken(
            shake_of, seed, span.value.step, rounded=span.policy.lossy, operands=operands
        )
        shaken = as_real(span.replayed(arithmetic, expected))
        with np.errstate(all="ignore"):
            moved_far_enough = np.abs(shaken - expected) >= np.abs(actual - expected) / 2
            unstable |= (shaken != expected) & moved_far_enough
    return unstable
