"""The floor of an output: what rounding alone does to it, worked out from the steps before it."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from graphcheck.align.match import limits
from graphcheck.precision import FP32, PrecisionPolicy, Tolerance, coarsest
from graphcheck.reference import kinds
from graphcheck.reference.tape import Step, Value, span


def steps_before(output: Value) -> list[Step]:
    """Return the steps that compute something on the way to an output."""
    return [step for step in span([output], ())[0] if not step.moves]


class Lineage:
    """The same for all of a tape's outputs, from one walk. A cache has two outputs for each layer."""

    def __init__(self, outputs: list[Value]) -> None:
        reached: dict[Step | None, int] = collections.defaultdict(int)  # a bit for each output that it feeds
        for position, output in enumerate(outputs):
            reached[output.step] |= 1 << position
        steps, _ = span(outputs, ())
        for step in reversed(steps):
            for operand in step.inputs:
                reached[operand.step] |= reached[step]
        self._computing = [(step, reached[step]) for step in steps if not step.moves]

    def steps_before(self, position: int) -> list[Step]:
        """Return the steps that compute something on the way to the output at a position."""
        bit = 1 << position
        return [step for step, reached in self._computing if reached & bit]


@dataclass(frozen=True)
class Rounding:
    """What the steps before an output may lose."""

    noisiest: list[Step]
    last: list[Step]
    policy: PrecisionPolicy
    depth: float  # what all the other steps add

    @classmethod
    def of(cls, steps: list[Step], tolerance: Tolerance) -> Rounding:
        policy = coarsest(tolerance.policy, kinds.policy_of(steps))
        noisiest = [max(steps, key=kinds.rounding_steps)] if len(steps) > 1 else []
        if tolerance.fast_convolutions:
            noisiest += [step for step in steps if "conv" in step.name][:1]
        # Each step adds its usual error, as noise adds up: two roundings in float32, or the mean size of one.
        usual = 2 * FP32.epsilon if policy.grid else max(2 * FP32.epsilon, policy.epsilon / 4)
        return cls(noisiest, steps[-1:], policy, math.sqrt(len(steps)) * usual)

    def own_floor(self, source: Step | None, rms: float, tolerance: Tolerance) -> float:
        """Return the limit of the noisiest step and the last one, for a part that `source` computed."""
        # Where one step computes all, a part's source may be only a view of it, as of a complex result.
        last = [source] if self.noisiest and source else self.last
        return limits.floor([*self.noisiest, *last], self.policy, rms, tolerance)
