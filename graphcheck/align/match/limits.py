"""Limits without knobs: a layer may differ by its own rounding noise, and by no more."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from graphcheck.precision import FP32, PrecisionPolicy, Tolerance
from graphcheck.reference import kinds, noise
from graphcheck.reference.replay import Given, Replay, ReplayMode
from graphcheck.reference.sampling import plain
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors import ties
from graphcheck.tensors.metrics import as_real, difference, is_exact, mask_fill
from graphcheck.verdict.excuses import MOST_REQUANTIZED, OVER_NOISE, TIGHT

_FAST_CONVOLUTION = 5e-5  # an estimate for Winograd's method and FFTs; not measured on a GPU
_MOST_FOR_LOG1P = 1e-3  # ONNX has only log(1 + x) and exp(x) - 1; past this, their cancellation is a fault
_SHAKE = 4 * FP32.epsilon  # large enough to survive the rounding of the shaken number itself
_FLIP_TRIES = 6  # three patterns, each pushed both ways


@dataclass(frozen=True)
class Judgement:
    """One pair of tensors, judged."""

    error: float
    limit: float
    passed: bool
    excuse: str | None = None  # "tie", "flip" or "random": different, and not wrong
    fill: float | None = None  # the reference's number for "masked out", where the candidate has another
    flipped: float = 0.0  # the share of elements that a flip excuses; `error` is that of the others


def floor(steps: list[Step], policy: PrecisionPolicy, rms: float, tolerance: Tolerance) -> float:
    """Return the limit that holds for well-conditioned values, which needs no second run."""
    busy = [step for step in steps if not step.moves]
    limit = FP32.epsilon * max(kinds.ELEMENTWISE_EPSILONS, math.hypot(*map(kinds.rounding_steps, busy)))
    if tolerance.fast_convolutions and any("conv" in step.name for step in busy):
        limit += _FAST_CONVOLUTION
    if policy.lossy:
        limit += policy.floor(len(busy), max(map(kinds.reduction_length, busy), default=1), tolerance.rough)
    if busy and rms and kinds.saturates(busy[-1]):
        limit += approximation(policy, tolerance) / rms
    elif busy and rms and busy[-1].name in ("log1p", "expm1"):
        limit += min(policy.approximation() / rms, _MOST_FOR_LOG1P)
    return limit


def approximation(policy: PrecisionPolicy, tolerance: Tolerance) -> float:
    """Return the absolute error of a sigmoid or the like. Only a rough provider computes one in 16 bits."""
    return (policy if tolerance.rough else FP32).approximation()


def judge_fixed(expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance, *, masks: bool) -> Judgement:
    """Judge by `--rtol` and `--atol`, element by element as `torch.testing` does."""
    found = difference(expected, actual, masks=masks)
    if is_exact(expected.dtype):
        return Judgement(found.error, 0.0, not found.error)
    rtol, atol = tolerance.rtol or 0.0, tolerance.atol or 0.0
    left, right = as_real(expected), as_real(actual)
    close = not found.error or bool(np.allclose(right, left, rtol=rtol, atol=atol, equal_nan=True))
    return Judgement(found.error, rtol + atol / (found.rms or 1.0), close)


class Span:
    """The steps that lead to a value from adopted ones: the unit that is measured and calibrated."""

    def __init__(
        self, value: Value, steps: list[Step], given: Given, policy: PrecisionPolicy, tolerance: Tolerance
    ) -> None:
        self.value, self.steps, self.policy, self._tolerance = value, steps, policy, tolerance
        self._given = {root: given[root] for step in steps for root in step.inputs if root in given}

    def judge(self, expected: np.ndarray, actual: np.ndarray, *, calibrate_below: float) -> Judgement:
        """Judge a pair; an error over the floor and below `calibrate_below` earns a measured limit."""
        exact, found = is_exact(expected.dtype), difference(expected, actual, masks=True)
        error = found.error if exact else self.policy.error(expected, actual, found)
        limit = 0.0 if exact else floor(self.steps, self.policy, found.rms, self._tolerance)
        if error > limit and self._is_requantized(expected, actual):
            return Judgement(0.0, limit, True, "flip", flipped=float(np.mean(expected != actual)))
        if error <= limit or not calibrate_below:
            fill = mask_fill(expected, actual) if found.unusual else None
            return Judgement(error, limit, error <= limit, fill=fill)
        if not exact and error < calibrate_below:
            limit = self._calibrated(expected, actual, limit, error)
        if error <= limit:
            return Judgement(error, limit, True)
        if math.isinf(calibrate_below) or error < calibrate_below:
            if self._is_tie(expected, actual):
                return Judgement(0.0, limit, True, "tie")
            if verdict := self._apart_from_flips(as_real(expected), as_real(actual), limit):
                return verdict
        return Judgement(error, limit, False)

    def _again(self, arithmetic: ReplayMode, like: np.ndarray) -> np.ndarray:
        tensor = Replay(self._given, arithmetic).get(self.value)
        return like if tensor is None or plain(tensor).shape != like.shape else plain(tensor)

    def _noise(self, arithmetic: ReplayMode, expected: np.ndarray) -> float:
        return self.policy.noise(expected, self._again(arithmetic, expected))

    def _calibrated(self, expected: np.ndarray, actual: np.ndarray, least: float, error: float) -> float:
        # A jump would pass for bad conditioning, so flips are excused one by one.
        limit, smooth = least, not any(map(kinds.is_discrete, self.steps))
        if self.policy.lossy:
            rounding = noise.Lossy(self.policy, stored={root for root in self._given if not root.dynamic})
            lost = self._noise(rounding, expected)
            limit = self.policy.limit(least, lost, self._tolerance.rough)
            limit = max(limit, self.policy.unscaled_limit(lost, expected, actual)) if error > limit else limit
        elif smooth:
            condition = self._noise(noise.Shaken(lambda _: _SHAKE, last=self.value.step), expected) / _SHAKE
            # Shaken operands do not show the order of a sum, and the floor allows for a condition of two.
            sums = any(kinds.reduction_length(step) > 1 for step in self.steps)
            limit = least * max(2.0 if sums else 1.0, condition / 2)
        if error > limit and smooth and not self.policy.grid:
            limit = max(limit, OVER_NOISE * self._noise(noise.Wide(), expected))
        return limit

    def _is_requantized(self, expected: np.ndarray, actual: np.ndarray) -> bool:
        """An integer kernel and its float twin round the same sum to neighbouring steps now and then."""
        if not self.value.grid or not any(
            v.grid for step in self.steps if not step.moves for v in step.inputs
        ):
            return False
        steps = np.abs(actual - expected) / self.value.grid[0]
        whole = np.abs(steps - steps.round()).max() < FP32.gate
        return bool(whole and steps.round().max() == 1 and steps.round().mean() < MOST_REQUANTIZED)

    def _apart_from_flips(self, expected: np.ndarray, actual: np.ndarray, limit: float) -> Judgement | None:
        """Return a pass if the pair agrees but for elements that rounding alone can flip."""
        choosing = [step for step in self.steps if kinds.is_discrete(step)]
        if not choosing:
            return None

        def passing(unstable: np.ndarray, most: float) -> Judgement | None:
            rest = difference(expected, np.where(unstable, expected, actual), masks=True).error
            share = float(np.mean(unstable & (expected != actual)))
            is_excused = 0 < share <= most and rest <= limit
            return Judgement(rest, limit, True, "flip", flipped=share) if is_excused else None

        # Each side rounds the steps before the choice in its own way. At low precision a provider may also
        # choose from other values than its tap shows. The outputs' budget bounds how many flip so.
        if verdict := passing(self._unstable(expected, actual, operands=self.policy.lossy), most=1.0):
            return verdict

        # Both sides chose from the same operands, so they can differ only where the op computes before it
        # chooses, and the graph does that in another way. Many such flips are a disagreement about the op.
        if self.policy.lossy or all(map(kinds.chooses_exactly, choosing)):
            return None
        most = MOST_REQUANTIZED if any(map(kinds.quantizes, choosing)) else TIGHT
        return passing(self._unstable(expected, actual, operands=True), most)

    def _unstable(self, expected: np.ndarray, actual: np.ndarray, *, operands: bool) -> np.ndarray:
        """Return the elements that shaking the results, and the `operands`, moves as far as they err."""

        def amount(step: Step | None) -> float:
            return max(self.policy.epsilon, FP32.epsilon * kinds.rounding_steps(step) if step else _SHAKE)

        unstable = np.zeros(expected.shape, bool)
        for seed in range(_FLIP_TRIES):
            arithmetic = noise.Shaken(
                amount, seed, self.value.step, rounded=self.policy.lossy, operands=operands
            )
            shaken = as_real(self._again(arithmetic, expected))
            with np.errstate(all="ignore"):
                moved = np.abs(shaken - expected)
                unstable |= (shaken != expected) & (moved >= np.abs(actual - expected) / 2)
        return unstable

    def _has_ties(self, step: Step) -> bool:
        values = Replay(self._given).compute(step)[0] if kinds.leaves_ties_open(step) else None
        return values is not None and values.dim() == 1 and values.unique().numel() < values.numel()

    def _is_tie(self, expected: np.ndarray, actual: np.ndarray) -> bool:
        """Say whether the candidate only chose otherwise among elements that are equal at its precision."""
        step, lossy = self.value.step, self.policy.lossy
        axis = kinds.selection_axis(step) if step and (lossy or kinds.leaves_ties_open(step)) else None
        if step is None or axis is None:
            same = np.array_equal(np.sort(expected, axis=None), np.sort(actual, axis=None))
            return same and any(map(self._has_ties, self.steps))
        source, ordered = (
            Replay(self._given).get(step.inputs[0]),
            not step.call or step.call.argument("sorted", True),
        )
        if source is None or not source.dim():
            return False
        if not is_exact(expected.dtype):
            return not ordered and np.array_equal(np.sort(expected, axis), np.sort(actual, axis))
        # A provider may round what a tap shows, and choose from the unrounded values.
        epsilon = 2 * self.policy.epsilon * lossy
        return not ties.wrong_selection(
            as_real(plain(source)), expected, actual.astype(np.int64), axis, epsilon, ordered
        )
