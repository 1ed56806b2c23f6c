"""The choices before an output, such as those of an argmax, a threshold or NMS, and how many of them flipped.

An op that chooses turns a rounding error into a whole other result. So each such op is run on the operands
of both sides, and the choices that differ are counted.

The invariant: each choice is looked at by itself. The reference takes over the candidate's earlier ones, so
that one flip is not counted again in all that follows from it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.align.match.shadow import Shadow
from graphcheck.reference import kinds, noise, sampling
from graphcheck.reference.replay import Given, Replay
from graphcheck.reference.tape import Step, Value, span
from graphcheck.tensors import ties
from graphcheck.tensors.metrics import as_real, centred, difference, is_exact
from graphcheck.verdict.excuses import MOST_REQUANTIZED, TIGHT, Flips

_PICKS_A_SET = re.compile("nms|suppression|nonzero|unique")  # one more member moves all the later ones


@dataclass(frozen=True)
class Choices:
    """The rows before an output that hold a choice, from the first that came out otherwise."""

    shadow: Shadow
    steps: dict[Value, Step]  # for each row's value, the op in its span that chooses
    meant: Given  # the candidate's values at the layers whose deviation is meant

    @classmethod
    def before(cls, output: Value, shadow: Shadow, meant: Given) -> Choices | None:
        """Return the choices before an output; None if none of them came out otherwise."""
        steps = _choosing_steps(output, shadow)
        values = list(steps)
        for position, expected in enumerate(Replay(meant).get_all(values)):
            actual = sampling.plain(shadow.given[values[position]]())
            if _differ(expected, actual):
                return cls(shadow, {value: steps[value] for value in values[position:]}, meant)
        return None

    @property
    def place(self) -> str:
        """The name of the first op that chose otherwise, with its module."""
        step = next(iter(self.steps.values()))
        return f"{step.op} ({step.site.place})"

    @property
    def given(self) -> Given:
        """What the reference takes over, to go on from the candidate's choices."""
        chosen = {value: self.shadow.given[value] for value in self.steps}
        return {**self.meant, **chosen}

    def are_near(self) -> bool:
        """Say whether what each choice was made from is itself within the budget, offset apart."""
        operands = [value for value in self._operands() if value.dynamic and value.dtype.is_floating_point]
        ranked = {step.inputs[0] for step in self.steps.values() if kinds.selection_axis(step) is not None}
        in_reference = Replay(self.given).get_all(operands)
        in_candidate = Replay(self.shadow.given).get_all(operands)
        for value, expected, actual in zip(operands, in_reference, in_candidate, strict=True):
            if expected is None or actual is None or expected.shape != actual.shape:
                continue
            if self._is_far(sampling.plain(expected), sampling.plain(actual), is_ranked=value in ranked):
                return False
        return True

    def flips(self) -> Flips | None:
        """Return the flips of the op that comes nearest to its allowance; None if each op chose the same."""
        counts = list(self._flips_against(Replay(self.shadow.given), reads_adopted_rows=True))
        counts += self._flips_inside_spans()
        return max(counts, key=lambda flips: flips.flipped / flips.allowed, default=None)

    def own_share(self) -> float:
        """Return the share of one op's choices that rounding alone flips in the reference itself."""
        shaken = Replay(self.given, noise.Shaken(noise.typical_rounding, operands=False))
        counts = self._flips_against(shaken, reads_adopted_rows=False)
        return max((flips.share for flips in counts), default=0.0)

    def _operands(self) -> list[Value]:
        """Return what the choices are made from, each value once."""
        operands = []
        for step in self.steps.values():
            operands += step.inputs
        return list(dict.fromkeys(operands))

    @property
    def _largest_plain_error(self) -> float:
        """The relative error that a tensor may have with no flip in it."""
        return self.shadow.tolerance.budget or self.shadow.gate

    def _is_far(self, expected: np.ndarray, actual: np.ndarray, *, is_ranked: bool) -> bool:
        """Say whether an operand differs by more than a near tie explains."""
        tolerance = self.shadow.tolerance
        measured = difference(expected, actual, masks=True)
        if measured.nonfinite or measured.l2 > self._largest_plain_error:
            return True
        if tolerance.budgeted and is_ranked and expected.size > 2:  # a ranking sees no offset
            without_offset = difference(centred(expected.ravel()), centred(actual.ravel()), masks=True)
            return without_offset.l2 > tolerance.ruin
        return False

    def _flip_budget(self, step: Step) -> float:
        """Return the share of an op's choices that may flip."""
        budget = self.shadow.tolerance.budget or TIGHT
        return max(budget, MOST_REQUANTIZED) if kinds.quantizes(step) else budget

    def _flips_inside_spans(self) -> Iterator[Flips]:
        """Yield the flips that a row was excused for, where the candidate's choices lie inside its span."""
        for value, step in self.steps.items():
            verdict = self.shadow.rows[value].verdict
            result = step.outputs[-1]
            if verdict.excuse and value is not result:
                yield Flips(verdict.flipped * result.size, made=result.size, budget=self._flip_budget(step))

    def _flips_against(self, other: Replay, *, reads_adopted_rows: bool) -> Iterator[Flips]:
        """Yield how each op's choices in the reference differ from those on another replay's operands.

        With `reads_adopted_rows`, the candidate's own choices are taken wherever a row has them.
        """
        operands = self._operands()
        own_operands = dict(zip(operands, Replay(self.given).get_all(operands), strict=True))
        other_operands = dict(zip(operands, other.get_all(operands), strict=True))
        for step in dict.fromkeys(self.steps.values()):
            result = step.outputs[-1]
            expected = _chosen_by(step, own_operands)
            if reads_adopted_rows and result in self.shadow.rows:
                actual = self.shadow.given[result]()
            else:
                actual = _chosen_by(step, other_operands)
            if expected is None or actual is None:
                continue
            expected = sampling.plain(expected)
            actual = sampling.plain(actual)
            if not np.array_equal(expected, actual):
                yield from self._counted(step, sampling.plain(own_operands[step.inputs[0]]), expected, actual)

    def _counted(
        self, step: Step, operand: np.ndarray, expected: np.ndarray, actual: np.ndarray
    ) -> Iterator[Flips]:
        """Yield the flips between two results of an op, counted as suits its kind of choice."""
        budget = self._flip_budget(step)
        axis = kinds.selection_axis(step)
        if expected.shape != actual.shape or _PICKS_A_SET.search(step.name):
            yield _flips_of_set(expected, actual, budget)
        elif axis is not None and operand.ndim:
            strangers = ties.count_strangers(as_real(operand), expected, actual, axis)
            yield Flips(strangers, made=expected.size, budget=budget)
        elif is_exact(expected.dtype):
            yield Flips(int((expected != actual).sum()), made=expected.size, budget=budget)
            if expected.dtype == bool:
                yield _flips_of_rarer_value(expected, actual, max(budget, self.shadow.tolerance.ruin))
        else:
            # A cast or a remainder moves every element a little, and only a jump is a flip.
            noticeable = self._largest_plain_error * difference(expected, actual).rms
            is_jump = np.abs(as_real(expected) - as_real(actual)) > noticeable
            yield Flips(int(is_jump.sum()), made=expected.size, budget=budget)


def _choosing_steps(output: Value, shadow: Shadow) -> dict[Value, Step]:
    """Return the rows before an output that hold a choice, in execution order, each with its first."""
    steps_before, _ = span([output], ())
    values_before = {value for step in steps_before for value in step.outputs}
    choosing = {}
    for value in sorted(values_before & shadow.rows.keys(), key=lambda value: value.index):
        # What low precision chooses wrongly without the data, as T5's buckets, is wrong every time.
        if shadow.tolerance.policy.lossy and not value.dynamic:
            continue
        for step in shadow.span(value):
            if kinds.is_discrete(step):
                choosing[value] = step
                break
    return choosing


def _differ(expected: Any, actual: np.ndarray) -> bool:
    """Say whether a replayed tensor is missing, or is not just what the candidate has."""
    if expected is None or expected.shape != actual.shape:
        return True
    return bool(difference(sampling.plain(expected), actual).error)


def _chosen_by(step: Step, operands: Mapping[Value, Any]) -> Any:
    """Return an op's choices on these operands; None if it refuses them."""
    given = {value: functools.partial(operands.get, value) for value in step.inputs}
    return Replay(given).get(step.outputs[-1])


def _flips_of_set(expected: np.ndarray, actual: np.ndarray, budget: float) -> Flips:
    """Count the rows that only one side has, in a result whose length the values decide."""
    expected_rows = {row.tobytes() for row in np.atleast_1d(expected)}
    actual_rows = {row.tobytes() for row in np.atleast_1d(actual)}
    flipped = max(len(expected_rows - actual_rows), len(actual_rows - expected_rows))
    return Flips(flipped, made=max(len(expected_rows), len(actual_rows)), budget=budget)


def _flips_of_rarer_value(expected: np.ndarray, actual: np.ndarray, budget: float) -> Flips:
    """Count the flips in a mask's foreground, which one that is nearly all background must not lose."""
    is_rare = expected if expected.mean() < 0.5 else ~expected
    flipped = (expected != actual)[is_rare]
    return Flips(int(flipped.sum()), made=int(is_rare.sum()), budget=budget)
