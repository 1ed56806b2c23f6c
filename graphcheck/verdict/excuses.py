"""Every reason for which an output that is over its limit is still not wrong.

An excuse never changes a measurement: the output keeps its `error` and `limit`, and gains the reason and the
amount. Each function here takes its proof as plain numbers, holds them to the most that the excuse can cover,
and returns None if they fall short. Callers gather the proof, and grant no excuse of their own.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from graphcheck.results import Excuse, Gap, Output

NEAR_TIE = "a tie or a flip"
ROUNDING_ALONE = "the model's own sensitivity to rounding"
CARRIED_ROUNDING = "rounding that the state carries on"
NEAR_ZERO = "a sum that happens to be near zero"
TINY = "the absolute accuracy of a tiny value"
CACHE = "the loss of a cache, which only the file reads"
METRIC = "no more than the bound of --metric allows"
ACCEPTED = "an accepted deviation"
DERIVED_INPUT = "the loss on an input that the file was not calibrated for"

# A float32 error past this comes from a flip or from cancellation, so a wider limit would prove little.
TIGHT = 0.02
# Both sides differ from the exact result, and one replay is one draw of that noise.
OVER_NOISE = 8
# Two unrelated tensors of one size lie so far apart.
UNRELATED = math.sqrt(2)
# Two ways of requantizing differ near a half step only; a wrong rounding mode, in half of all elements.
MOST_REQUANTIZED = 0.25


class Flips(NamedTuple):
    """How many of the choices of one op came out otherwise."""

    flipped: float
    made: int
    budget: float  # the share of them that may

    @property
    def share(self) -> float:
        return self.flipped / max(self.made, 1)

    @property
    def allowed(self) -> float:
        """The budget's count, with one standard deviation for chance. Any one choice may be a near tie."""
        expected = self.budget * self.made
        return max(expected + math.sqrt(expected), 1.0)

    @property
    def are_few(self) -> bool:
        return self.flipped <= self.allowed


def granted(output: Output, excuse: Excuse | None) -> Output:
    """Return the output with its excuse, if it has one."""
    if excuse is None:
        return output
    return dataclasses.replace(output, passed=True, excuse=excuse)


def withdrawn(output: Output) -> Output:
    """Return an excused output as the wrong one that it was measured to be."""
    return dataclasses.replace(output, passed=False, excuse=None)


def gap_of(output: Output, label: str) -> Gap | None:
    """Return the gap that an excuse leaves where it says that nothing can be known of the output."""
    if output.excuse is None:
        return None
    what = f"{output.name} on {label}"
    if output.excuse.reason == ROUNDING_ALONE:
        return Gap(what, "float32 rounding alone changes it as much in PyTorch, so a fault would not show")
    if output.excuse.reason == NEAR_ZERO and output.error >= 1:
        return Gap(what, "it is a sum that is nearer to zero than its rounding, so a fault would not show")
    return None


def near_tie(flips: Flips, place: str) -> Excuse | None:
    """Rounding flipped some choices, such as those of an argmax or a threshold.

    Needs: every layer agrees; what each choice was made from is within its budget; and with the candidate's
    choices taken over, the output is within its limit.
    Covers: the budget's share of one op's choices.
    """
    if not flips.are_few:
        return None
    return Excuse(NEAR_TIE, flips.share, min(flips.allowed / max(flips.made, 1), 1.0), place)


def rounding_alone(error: float, noise: float) -> Excuse | None:
    """The model magnifies float32's rounding so much that nothing can be shown, which leaves a gap.

    Needs: every layer agrees; and `noise` is how far rounding moves this very part of the model's output.
    Covers: a few times that.
    """
    return _within(ROUNDING_ALONE, error, OVER_NOISE * noise)


def carried_rounding(error: float) -> Excuse | None:
    """Rounding adds up over the steps of a model with a state.

    Needs: from the candidate's own state, each step and all that it hands on are within their limits.
    Covers: what a float32 limit may be.
    """
    return _within(CARRIED_ROUNDING, error, TIGHT)


def carried_flips(error: float, flips: Flips, place: str) -> Excuse | None:
    """Rounding sent some tokens to other experts, and the state carries on what those made of them.

    Needs: from the candidate's own state, every layer and output of this step and of each earlier one agrees.
    Covers: the budget's share of the routers' choices, and a loss that leaves the output related.
    """
    return near_tie(flips, place) if error <= UNRELATED else None


def near_zero(error_of_terms: float, budget: float) -> Excuse | None:
    """A lone logit may be near zero by chance, which makes any loss a large relative error.

    Needs: a part of a few elements, at low precision, and its error against the terms of its last sum.
    Covers: the budget, on that scale.
    """
    return _within(NEAR_ZERO, error_of_terms, budget)


def tiny(absolute_error: float, accuracy: float) -> Excuse | None:
    """Runtimes compute a sigmoid and its like to an absolute accuracy, however small the result.

    Needs: the part comes from such an op, or lies beside far larger values at low precision.
    Covers: that accuracy.
    """
    return _within(TINY, absolute_error, accuracy)


def cache(error: float) -> Excuse | None:
    """A budget is for what the user reads, and a cache is held by its layers and by the next step's outputs.

    Needs: low precision, and an output that feeds an input of the next step.
    Covers: any loss that leaves it related to the model's.
    """
    return _within(CACHE, error, UNRELATED)


def metric(error: float) -> Excuse:
    """The user's own measure takes the place of the default budget.

    Needs: low precision, no --max-error, and a bound on a metric of this output.
    Covers: whatever meets that bound, which fails the run by itself otherwise.
    """
    return Excuse(METRIC, error, None)


def accepted(error: float, budget: float | None, place: str) -> Excuse | None:
    """The user named the layers that deviate, or the numbers prove a known approximation there.

    Needs: going on from the candidate's values at those layers, the output is within its limit.
    Covers: the budget, where one holds.
    """
    if budget is not None and not error <= budget:
        return None
    return Excuse(ACCEPTED, error, budget, place)


def derived_input(error: float, ruin: float) -> Excuse | None:
    """A low-precision file's budget is for inputs like those that it was made for.

    Needs: a quick probe on which no layer is at fault.
    Covers: a loss short of ruin.
    """
    return _within(DERIVED_INPUT, error, ruin)


def _within(reason: str, amount: float, most: float) -> Excuse | None:
    # Written this way round so that a NaN is not excused.
    return Excuse(reason, amount, most) if amount <= most else None
