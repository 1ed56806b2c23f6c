"""Limits without knobs: a layer may differ by its own rounding noise, and by no more."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from graphcheck.align import kinds, noise
from graphcheck.align.replay import Arithmetic, Given, Replay
from graphcheck.align.sampling import plain
from graphcheck.align.tape import Step, Value
from graphcheck.tensors.metrics import Difference, as_real, channel_gain, difference, is_exact, mask_fill

FP32 = noise.EPSILON["fp32"]
_OF_DTYPE = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_ORDER = ("fp32", "tf32", "fp16", "bf16", "int8")
INT8_FLOOR = 0.02
INT8_CEILING = 0.45  # a halved scale errs by 0.5
_OVER_FLOAT64 = 8
_OVER_EMULATION = 4
_ROUGH_EPSILONS = 10
_FAST_CONVOLUTION = 5e-5


@dataclass(frozen=True)
class Tolerance:
    """The arithmetic that the user accepts."""

    everywhere: str = "fp32"  # what the provider may do to any node
    declared: str = "fp32"  # accepted only in spans where the graph's own types and ops show it
    rtol: float | None = None
    atol: float | None = None
    # A provider that computes in 16 bits by itself also sums in them, and reads activations from tables.
    rough: bool = False
    # cuDNN and others may convolve by Winograd's method or by FFT, which lose more than a direct sum.
    fast_convolutions: bool = False

    @property
    def precision(self) -> str:
        return coarsest(self.everywhere, self.declared)

    @property
    def fixed(self) -> bool:
        return self.rtol is not None or self.atol is not None


@dataclass(frozen=True)
class Verdict:
    """One pair of tensors, judged."""

    error: float
    limit: float
    passed: bool
    excuse: str | None = None  # "tie", "flip" or "random": different, and not wrong
    fill: float | None = None  # the reference's number for "masked out", where the candidate has another


def coarsest(*precisions: str) -> str:
    """Return the precision that loses most."""
    return max(precisions, key=_ORDER.index)


def precision_of(steps: list[Step]) -> str:
    """Return the precision that the reference itself computes these steps in."""
    return coarsest("fp32", *(_OF_DTYPE.get(v.dtype, "fp32") for step in steps for v in step.outputs))


def floor(steps: list[Step], precision: str, rms: float, tolerance: Tolerance) -> float:
    """Return the limit that holds for well-conditioned values, which needs no second run."""
    busy = [step for step in steps if not step.moves]
    limit = FP32 * max(8.0, math.hypot(*map(kinds.rounding_steps, busy)))
    if tolerance.fast_convolutions and any("conv" in step.name for step in busy):
        limit += _FAST_CONVOLUTION
    if precision == "int8":
        return limit + INT8_FLOOR
    if precision != "fp32":
        length = max(map(kinds.reduction_length, busy), default=1)
        epsilons = 1.5 + math.sqrt(len(busy)) / 2 + min(math.sqrt(length) / 16, 8)
        limit += noise.EPSILON[precision] * (epsilons + _ROUGH_EPSILONS * tolerance.rough)
    if busy and kinds.saturates(busy[-1]) and rms:
        limit += min(2 * noise.EPSILON[precision] / rms, 0.5)
    elif busy and busy[-1].name in ("log1p", "expm1") and rms:  # ONNX has only log(1 + x) and exp(x) - 1
        limit += min(2 * noise.EPSILON[precision] / rms, 1e-3)
    return limit


def measure(expected: np.ndarray, actual: np.ndarray, precision: str) -> tuple[float, Difference]:
    """Return a layer's error in the norm that suits its precision."""
    found = difference(expected, actual, masks=True)
    if precision == "int8":  # calibration clips outliers on purpose
        return (math.inf if found.nonfinite else found.l2), found
    if precision != "fp32" and 0 < found.error < 1:
        return max(found.error, channel_gain(expected, actual)), found
    return found.error, found


def judge_fixed(expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance, *, masks: bool) -> Verdict:
    """Judge by `--rtol` and `--atol`, element by element as `torch.testing` does."""
    found = difference(expected, actual, masks=masks)
    if is_exact(expected.dtype):
        return Verdict(found.error, 0.0, not found.error)
    rtol, atol = tolerance.rtol or 0.0, tolerance.atol or 0.0
    left, right = as_real(expected), as_real(actual)
    close = not found.error or bool(np.allclose(right, left, rtol=rtol, atol=atol, equal_nan=True))
    return Verdict(found.error, rtol + atol / (found.rms or 1.0), close)


class Span:
    """The steps that lead to a value from adopted ones: the unit that is measured and calibrated."""

    def __init__(
        self, value: Value, steps: list[Step], given: Given, precision: str, tolerance: Tolerance
    ) -> None:
        self.value, self.steps, self.precision, self._tolerance = value, steps, precision, tolerance
        self._given = {root: given[root] for step in steps for root in step.inputs if root in given}

    def judge(self, expected: np.ndarray, actual: np.ndarray, *, calibrate_below: float) -> Verdict:
        """Judge a pair; an error over the floor and below `calibrate_below` earns a measured limit."""
        exact = is_exact(expected.dtype)
        error, found = measure(expected, actual, "fp32" if exact else self.precision)
        limit = 0.0 if exact else floor(self.steps, self.precision, found.rms, self._tolerance)
        if error <= limit or not calibrate_below:
            return Verdict(
                error, limit, error <= limit, fill=mask_fill(expected, actual) if found.unusual else None
            )
        if not exact and error < calibrate_below:
            limit = self._calibrated(expected, limit, error)
        if error <= limit:
            return Verdict(error, limit, True)
        if math.isinf(calibrate_below) or error < calibrate_below:
            if self._is_tie(expected, actual):
                return Verdict(0.0, limit, True, "tie")
            if (rest := self._without_flips(expected, actual)) <= limit:
                return Verdict(rest, limit, True, "flip")
        return Verdict(error, limit, False)

    def _again(self, arithmetic: Arithmetic, like: np.ndarray) -> np.ndarray:
        tensor = Replay(self._given, arithmetic).get(self.value)
        return like if tensor is None or plain(tensor).shape != like.shape else plain(tensor)

    def _noise(self, arithmetic: Arithmetic, expected: np.ndarray) -> float:
        found = difference(expected, self._again(arithmetic, expected), masks=True)
        return found.l2 if self.precision == "int8" else max(found.l2, found.peak)

    def _calibrated(self, expected: np.ndarray, least: float, error: float) -> float:
        if self.precision == "int8":
            return min(least + _OVER_EMULATION * self._noise(noise.Lossy("int8"), expected), INT8_CEILING)
        if self.precision != "fp32":
            factor = _OVER_EMULATION * (3 if self._tolerance.rough else 1)
            limit = max(least, factor * self._noise(noise.Lossy(self.precision), expected))
        elif any(map(kinds.is_discrete, self.steps)):
            limit = least  # a jump would pass for bad conditioning; flips are excused one by one
        else:
            shake = 4 * FP32
            condition = self._noise(noise.Shaken(lambda _: shake, last=self.value.step), expected) / shake
            sums = any(kinds.reduction_length(step) > 1 for step in self.steps)
            limit = least * max(2.0 if sums else 1.0, condition / 2)
        if error > limit and not any(map(kinds.is_discrete, self.steps)):
            limit = max(limit, _OVER_FLOAT64 * self._noise(noise.Wide(), expected))
        return limit

    def _without_flips(self, expected: np.ndarray, actual: np.ndarray) -> float:
        """Return the error apart from the elements that rounding noise alone can flip."""
        if not any(map(kinds.is_discrete, self.steps)):
            return math.inf
        epsilon = noise.EPSILON.get(self.precision, INT8_FLOOR)

        def amount(step: Step | None) -> float:
            return max(epsilon, FP32 * (kinds.rounding_steps(step) if step else 4))

        left, right = as_real(expected), as_real(actual)
        unstable = np.zeros(left.shape, bool)
        with np.errstate(all="ignore"):
            for seed in range(6):
                shaken = as_real(self._again(noise.Shaken(amount, seed, self.value.step), expected))
                unstable |= (shaken != left) & (np.abs(shaken - left) >= np.abs(right - left) / 2)
        return difference(left, np.where(unstable, left, right)).error if unstable.any() else math.inf

    def _has_ties(self, step: Step) -> bool:
        values = Replay(self._given).compute(step)[0] if kinds.leaves_ties_open(step) else None
        return values is not None and values.dim() == 1 and values.unique().numel() < values.numel()

    def _is_tie(self, expected: np.ndarray, actual: np.ndarray) -> bool:
        """Say whether the candidate only chose otherwise among equal elements."""
        step = self.value.step
        if step is None or not kinds.leaves_ties_open(step) or len(step.outputs) != 2:
            same = np.array_equal(np.sort(expected, axis=None), np.sort(actual, axis=None))
            return same and any(map(self._has_ties, self.steps))
        replay = Replay(self._given)
        source, values = replay.get(step.inputs[0]), replay.compute(step)[0]
        if source is None or values is None or not source.dim() or values.numel() != actual.size:
            return False
        axis = step.call.argument("dim", -1)
        source = source.cpu()
        values = (values if values.dim() == source.dim() else values.unsqueeze(axis)).cpu()
        picked: Any = torch.from_numpy(as_real(actual).copy()).reshape(values.shape)
        if self.value is step.outputs[1]:
            indices = picked.long()
            repeated = bool((indices.sort(axis).values.diff(dim=axis) == 0).any())
            if repeated or indices.min() < 0 or indices.max() >= source.shape[axis]:
                return False
            picked = source.gather(axis, indices)
        if step.call.argument("sorted", True) is False:
            picked, values = picked.sort(axis).values, values.sort(axis).values
        return not difference(plain(values), plain(picked)).error
