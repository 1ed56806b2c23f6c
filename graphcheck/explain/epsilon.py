"""Recognizes a norm that the candidate computes with another epsilon, and finds that number.

The idea: a norm's result changes steadily with its epsilon. So bisection finds the one epsilon that could
explain a failing row, and the row's span is replayed with that number, rounded as a person would write it.

The invariant: an epsilon is named only if the row agrees with it, and a wrong scale of the norm would not do
as well. Where all variances are equal, as in a single row of features, the two cannot be told apart.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.explain.deviation import CLEARLY
from graphcheck.precision import FP32
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay, ReplayMode
from graphcheck.reference.tape import Step, Value

_SMALLEST = 1e-13  # below BERT's 1e-12, the smallest in use
_LARGEST = 1.0
_HALVINGS = 18  # of that range of exponents, which leaves four digits
_MOST_DIGITS = 3  # a number that needs more was not written by anyone, and may fit by chance
_SILENCING = 1e30  # an epsilon that leaves only the norm's bias
_DIVIDING = ("rsqrt", "sqrt", "pow", "div", "reciprocal")  # what reads the sum in a norm that is written out
_BETTER_THAN_A_SCALE = 4  # times less error; rounding alone does not make one of two fits so much better


def named(cause: Cause) -> Cause:
    """Return a cause at its norm and with both epsilons for its hint, if they explain it; else as it is."""
    shadow, row = cause.shadow, cause.row
    if shadow is None or row is None or row.operand or row.verdict.passed:
        return cause
    if cause.value is not row.value or cause.finding.kind != "value" or cause.finding.hint:
        return cause

    for step in shadow.span(row.value):
        own = _epsilon_of(step)
        theirs = None if own is None else _Trial(cause, step, own).proven_epsilon()
        if theirs is not None:
            trace = shadow.catalog.trace
            noun = trace.noun if trace.has_source else "file"
            hint = f"the {noun} has an epsilon of {theirs:g} in this norm, and the model {own:g}"
            return blame.moved_to(cause, step).but(hint=hint)
    return cause


def _argument_name(step: Step) -> str | None:
    """Return which argument of a step may be an epsilon: a norm's own, or the number in `variance + 1e-6`."""
    if "norm" in step.name:
        return "eps"
    is_a_sum = step.name == "add" and step.outputs[0].dynamic
    if is_a_sum and any(reader.name in _DIVIDING for reader in step.outputs[0].users):
        return "other"
    return None


def _epsilon_of(step: Step) -> float | None:
    """Return a step's epsilon; None if it has none, or is not one of torch's."""
    name = _argument_name(step)
    if name is None or step.call is None:
        return None
    number = step.call.argument(name)
    return number if isinstance(number, float) and 0 <= number < _LARGEST else None


class _Trial:
    """One failing row, replayed with other epsilons in one step of its span."""

    def __init__(self, cause: Cause, step: Step, own: float) -> None:
        assert cause.shadow and cause.row
        self._shadow = cause.shadow
        self._row = cause.row
        self._step = step
        self._own = own
        self._operands = {
            value: read for value, read in cause.shadow.given.items() if value is not cause.row.value
        }

    def proven_epsilon(self) -> float | None:
        """Return the roundest epsilon with which the row agrees, if nothing simpler explains it as well."""
        row = self._row
        nearest = self._nearest_epsilon()
        if nearest is None:
            return None
        rounded = [float(f"{nearest:.{digits}g}") for digits in range(1, _MOST_DIGITS + 1)]
        errors = {epsilon: self._error_with(epsilon) for epsilon in dict.fromkeys(rounded)}
        # A rounder number is taken unless another is clearly nearer.
        good_enough = min(row.verdict.limit, row.verdict.error / CLEARLY, 2 * min(errors.values()))
        for epsilon, error in errors.items():
            if error <= good_enough:
                return epsilon if self._differs_from_a_scale(epsilon, error) else None
        return None

    def _nearest_epsilon(self) -> float | None:
        """Return the epsilon that moves the result as far as the candidate's is moved; None if none does."""
        expected = self._result(self._row.value, self._own)
        actual = self._shadow.catalog.read(self._row.partner)
        if expected is None or expected.shape != actual.shape:
            return None
        deviation = actual.astype(np.float64) - expected

        def overshoots(exponent: float) -> bool:
            result = self._result(self._row.value, math.exp(exponent))
            return result is not None and float(((result - actual) * deviation).sum()) > 0

        low, high = math.log(_SMALLEST), math.log(_LARGEST)
        low_overshoots = overshoots(low)
        if low_overshoots == overshoots(high):
            return 0.0  # the one number left: the candidate may have no epsilon, or one too small to show
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            if overshoots(middle) == low_overshoots:
                low = middle
            else:
                high = middle
        return math.exp(low)

    def _error_with(self, epsilon: float) -> float:
        tensor = Replay(self._operands, _WithEpsilon(self._step, epsilon)).get(self._row.value)
        if tensor is None:
            return math.inf
        return self._shadow.judge(self._row.value, sampling.plain(tensor), self._row.partner).error

    def _differs_from_a_scale(self, epsilon: float, error: float) -> bool:
        """Say whether an epsilon that leaves this `error` does clearly more to its step than a factor."""
        result = self._step.outputs[0]
        before = self._result(result, self._own)
        after = self._result(result, epsilon)
        bias = self._result(result, _SILENCING) if "norm" in self._step.name else np.zeros(())
        if before is None or after is None or bias is None:
            return False
        scaled = before - bias
        change = after - before
        gain = (scaled * change).sum() / (scaled * scaled).sum()
        unexplained = np.abs(change - gain * scaled).max() / np.abs(before).max()
        return bool(unexplained > _BETTER_THAN_A_SCALE * max(error, FP32.epsilon))

    def _result(self, value: Value, epsilon: float) -> np.ndarray | None:
        tensor = Replay(self._operands, _WithEpsilon(self._step, epsilon)).get(value)
        return None if tensor is None else sampling.plain(tensor).astype(np.float64)


class _WithEpsilon(ReplayMode):
    """Runs one step with another epsilon, and the others as recorded."""

    def __init__(self, step: Step, epsilon: float) -> None:
        self._step = step
        self._call = step.call.with_argument(_argument_name(step), epsilon)

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        if step is self._step:
            step = dataclasses.replace(step, run=self._call)
        return super().run(step, tensors)
