"""The unit that is measured and calibrated: the steps that lead to a value from adopted ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphcheck.precision import FP32, PrecisionPolicy, Tolerance
from graphcheck.reference import sampling
from graphcheck.reference.replay import Given, Replay, ReplayMode
from graphcheck.reference.tape import Step, Value

# The relative change of a shaken operand: large enough to survive the rounding of that number itself.
SHAKE = 4 * FP32.epsilon


class Span:
    """The steps that lead to a value, ready to be run again in another arithmetic."""

    def __init__(
        self, value: Value, steps: list[Step], given: Given, policy: PrecisionPolicy, tolerance: Tolerance
    ) -> None:
        self.value = value
        self.steps = steps
        self.policy = policy
        self.tolerance = tolerance
        # Only what the steps read, since the value itself may be given too, and must be computed.
        self.given: dict[Value, Callable[[], Any]] = {}
        for step in steps:
            for operand in step.inputs:
                if operand in given:
                    self.given[operand] = given[operand]

    def replayed(self, arithmetic: ReplayMode, expected: np.ndarray) -> np.ndarray:
        """Return the value in another arithmetic, or `expected` if that fails or gives another shape."""
        tensor = Replay(self.given, arithmetic).get(self.value)
        if tensor is None:
            return expected
        array = sampling.plain(tensor)
        return array if array.shape == expected.shape else expected

    def noise(self, arithmetic: ReplayMode, expected: np.ndarray) -> float:
        """Return how far another arithmetic moves the value from `expected`."""
        return self.policy.noise(expected, self.replayed(arithmetic, expected))
