"""What each arithmetic may lose: in a layer, in a replay that rounds like it, and in an output.

Tensors are handled through their own methods, since `diff` uses the policies and never imports torch.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphcheck.tensors import metrics

# One replay is one draw of the noise, and a runtime also rounds inside the steps that it splits up.
_OVER_REPLAY = 4
_OVER_MANY = 2  # where the replay rounds as coarsely as any such runtime, and thousands of errors average out
# What a provider adds that sums in 16 bits and reads activations from tables, as measured on QNN's HTP.
_ROUGH_EPSILONS, _ROUGH_FACTOR = 10, 3
# A long sum is allowed one rounding for each block of terms, added up as noise, and this many at most.
_BLOCK_TERMS, _MOST_SUM_EPSILONS = 256, 8
_FP16_SUBNORMAL = 2.0**-14
_GRID_FLOOR = 0.02  # rounding a bell-shaped tensor to 255 steps costs 0.01, and a layer rounds twice
_GRID_CEILING = 0.45  # a halved scale errs by 0.5, and must never pass
_FILL_OVER_SCORES = 16  # a tensor that also holds values nearer to the size of a fill is just large
_OVER_OTHER_CHANNELS = 4  # the worst of a thousand healthy channels errs by up to this times their mean


class Drift(NamedTuple):
    """The limits between two dumps, where each error includes all that came before it."""

    floor: float  # what one correct layer may add
    growth: float  # how much a correct layer may amplify what it was given
    ceiling: float


@dataclass(frozen=True)
class PrecisionPolicy:
    """float32, which is the reference's own arithmetic and loses nothing more."""

    name: str
    epsilon: float  # the relative step between two neighbouring numbers
    gate: float  # how far apart the samples of a healthy pair can be; the limit decides after that
    budget: float | None  # for an output's relative error; docs/benchmarks.md has the measurements
    drift: Drift
    dtype: str | None = None  # that shows it in a graph
    products_only: bool = False  # other ops keep float32
    largest: float = math.inf  # past it, a result that float32 holds becomes infinite
    # For one token's logits without their mean, where that is another: those of a strange token err by 0.7.
    token_budget: float | None = None

    lossy = False
    grid = False  # integers with a scale, whose error is absolute and whose range clips
    levels = 0  # the steps of that grid
    bits = 0  # of a quantized number; only the layers that have a quantized op get such a policy's limits

    def floor(self, steps: int, terms: int, rough: bool = False) -> float:
        """What a span of so many steps, with a sum of so many terms, loses beyond float32."""
        return 0.0

    def approximation(self) -> float:
        """The absolute error of a sigmoid or the like, which runtimes compute from a polynomial or table."""
        return 2 * self.epsilon

    def error(self, expected: np.ndarray, actual: np.ndarray, found: metrics.Difference) -> float:
        """A layer's error, in the norm that suits this arithmetic."""
        return found.error

    def noise(self, expected: np.ndarray, replayed: np.ndarray) -> float:
        """How far a replay in another arithmetic moved a layer."""
        found = metrics.difference(expected, replayed, masks=True)
        return max(found.l2, found.peak)

    def limit(self, floor: float, noise: float, rough: bool = False) -> float:
        """A layer's limit, given the `noise` of a replay that rounds like this arithmetic."""
        return max(floor, noise * _OVER_REPLAY * (_ROUGH_FACTOR if rough else 1))

    def unscaled_limit(self, noise: float, expected: np.ndarray, actual: np.ndarray) -> float:
        """A further limit, for an error that is plainly no wrong scale."""
        return 0.0

    def round(
        self, tensor: Any, signs: Any, *, weight: bool = False, unit: bool = False, coarser: float = 1.0
    ) -> Any:
        """Lose what a healthy runtime would. `signs()` gives random ones; a `unit` tensor lies in 0 to 1.

        A calibrated grid is so many times `coarser` than this tensor needs.
        """
        return tensor


class NarrowFloat(PrecisionPolicy):
    """A float with fewer digits."""

    lossy = True

    def floor(self, steps: int, terms: int, rough: bool = False) -> float:
        # Two operands and the result are rounded by half a step each; further steps add up as noise does.
        epsilons = 1.5 + math.sqrt(steps) / 2 + min(math.sqrt(terms / _BLOCK_TERMS), _MOST_SUM_EPSILONS)
        return self.epsilon * (epsilons + _ROUGH_EPSILONS * rough)

    def error(self, expected: np.ndarray, actual: np.ndarray, found: metrics.Difference) -> float:
        return (
            max(found.error, metrics.channel_gain(expected, actual)) if 0 < found.error < 1 else found.error
        )

    def round(
        self, tensor: Any, signs: Any, *, weight: bool = False, unit: bool = False, coarser: float = 1.0
    ) -> Any:
        moved = tensor + tensor * signs() * (self.epsilon / 4)  # the mean size of a rounding error
        if self.largest < math.inf:  # underflow is healthy, overflow is not
            moved = moved.half().to(moved.dtype).where(moved.abs() < _FP16_SUBNORMAL, moved)
        return moved.where(moved.isfinite() & (tensor != tensor.round()), tensor)


class IntegerGrid(PrecisionPolicy):
    """The grid comes from the reference's ranges, since a graph's own scales would excuse themselves."""

    lossy = grid = True
    bits, levels = 8, 255

    def floor(self, steps: int, terms: int, rough: bool = False) -> float:
        return _GRID_FLOOR

    def approximation(self) -> float:
        return 0.0

    def error(self, expected: np.ndarray, actual: np.ndarray, found: metrics.Difference) -> float:
        """L2, as calibration clips outliers on purpose; and the worst channel, which L2 averages away."""
        if found.nonfinite or not found.l2:
            return found.error
        return max(found.l2, metrics.channel_error(expected, actual) / _OVER_OTHER_CHANNELS)

    def noise(self, expected: np.ndarray, replayed: np.ndarray) -> float:
        found = metrics.difference(expected, replayed, masks=True)
        return found.l2 if found.nonfinite else self.error(expected, replayed, found)

    def limit(self, floor: float, noise: float, rough: bool = False) -> float:
        return min(floor + _OVER_REPLAY * noise, _GRID_CEILING)

    def unscaled_limit(self, noise: float, expected: np.ndarray, actual: np.ndarray) -> float:
        """One grid for weights with outliers may lose more than the ceiling, as GPT-2's do."""
        ours, theirs = (metrics.as_real(array).ravel().astype(np.float64) for array in (expected, actual))
        with np.errstate(all="ignore"):
            unscaled = abs(ours @ theirs / (ours @ ours) - 1) < _GRID_CEILING / 2
        return min(_OVER_MANY * noise, self.gate) if unscaled else 0.0

    def round(
        self, tensor: Any, signs: Any, *, weight: bool = False, unit: bool = False, coarser: float = 1.0
    ) -> Any:
        if not tensor.numel() or (weight and tensor.dim() < 2):  # a bias stays float or int32
            return tensor
        ordinary = tensor.abs() < metrics.HUGE
        # A mask's fill is no part of a sound grid. With it, the noise would pass anything.
        if float(tensor.where(ordinary, 0).max()) < -metrics.MASKED / _FILL_OVER_SCORES:
            ordinary &= tensor > metrics.MASKED
        kept = tensor.where(ordinary, 0)
        low, high = min(float(kept.min()), 0.0), max(float(kept.max()), 0.0)
        step = (1.0 if unit else 2 * max(high, -low) if weight else coarser * (high - low)) / self.levels
        return ((kept / step).round() * step).where(ordinary, tensor) if step else tensor


class ScaledFloat(IntegerGrid):
    """Eight-bit floats. Their range is calibrated and clips as a grid's does, and their error is relative."""

    def floor(self, steps: int, terms: int, rough: bool = False) -> float:
        return self.epsilon / 2  # e4m3 loses a fifth of it in each rounding, and e5m2 two fifths

    def limit(self, floor: float, noise: float, rough: bool = False) -> float:
        return min(floor + _OVER_MANY * noise, _GRID_CEILING)

    def round(
        self, tensor: Any, signs: Any, *, weight: bool = False, unit: bool = False, coarser: float = 1.0
    ) -> Any:
        moved = tensor + tensor * signs() * (self.epsilon / 4)
        return tensor if weight and tensor.dim() < 2 else moved.where(tensor.abs() < metrics.HUGE, tensor)


class WeightGrid(PrecisionPolicy):
    """Weights in a few bits, and activations in float, which a kernel may round to 8 bits block by block."""

    lossy, bits = True, 4

    def floor(self, steps: int, terms: int, rough: bool = False) -> float:
        return _GRID_FLOOR

    def approximation(self) -> float:
        return FP32.approximation()

    def limit(self, floor: float, noise: float, rough: bool = False) -> float:
        return min(floor + _OVER_MANY * noise, _GRID_CEILING)

    def round(
        self, tensor: Any, signs: Any, *, weight: bool = False, unit: bool = False, coarser: float = 1.0
    ) -> Any:
        if not tensor.numel() or tensor.dim() < 1 + weight:
            return tensor
        ordinary = tensor.abs() < metrics.HUGE
        kept = tensor.where(ordinary, 0)
        step = kept.abs().amax(-1, keepdim=True) / (2 ** ((self.bits if weight else INT8.bits) - 1) - 1)
        return ((kept / step).round() * step).where(ordinary & (step > 0), tensor)


# The budgets come from the errors of pretrained models in `benchmarks/budgets`:
# - int8 and fp8 lie between the worst usable file, 0.22, and the best ruined one, 0.43.
# - int4 is twice the worst usable file, and bf16 three times.
# - fp16 is eight times the worst healthy file, as a provider that also sums in 16 bits loses more.
# - A token's logits err by up to 0.34 in usable int8 files, and 0.62 in int4. Another position's err by 0.7
#   to 1.1, so int4's budget for a token catches only the grossest faults, and its layers do the checking.
FP32 = PrecisionPolicy("fp32", 2.0**-23, 1e-3, None, Drift(3e-5, 10.0, 1e-2))
TF32 = NarrowFloat("tf32", 2.0**-10, 0.05, 0.05, Drift(5e-3, 4.0, 0.1), products_only=True)
FP16 = NarrowFloat("fp16", 2.0**-10, 0.05, 0.05, Drift(5e-3, 4.0, 0.1), "float16", largest=metrics.FP16_MAX)
BF16 = NarrowFloat("bf16", 2.0**-7, 0.2, 0.15, Drift(4e-2, 4.0, 0.5), "bfloat16")
INT8 = IntegerGrid("int8", 2.0**-6, 0.6, 0.3, Drift(0.2, 3.0, 0.7), token_budget=0.5)
FP8 = ScaledFloat("fp8", 2.0**-3, 0.6, 0.3, Drift(0.2, 3.0, 0.7), token_budget=0.5)
INT4 = WeightGrid("int4", 2.0**-6, 0.05, 0.5, Drift(0.3, 3.0, 0.7), token_budget=0.75)
# Each loses more than the last.
POLICIES = {policy.name: policy for policy in (FP32, TF32, FP16, BF16, INT8, FP8, INT4)}
_RANK = {name: rank for rank, name in enumerate(POLICIES)}
_OF_DTYPE = {policy.dtype: policy for policy in POLICIES.values()}


def coarsest(*policies: PrecisionPolicy) -> PrecisionPolicy:
    """Return the policy that loses most."""
    return max(policies, key=lambda policy: _RANK[policy.name], default=FP32)


def of_dtype(dtype: object) -> PrecisionPolicy:
    """Return the policy that a dtype of numpy or torch shows."""
    return _OF_DTYPE.get(str(dtype).removeprefix("torch."), FP32)
