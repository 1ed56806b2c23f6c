"""The choices before an output, such as those of an argmax, a threshold or NMS, and how many of them flipped.

Each choice is looked at by itself: the reference takes over the candidate's earlier ones, so that one flip is
not counted again in all that follows from it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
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
    steps: dict[Value, Step]  # the op that chooses, in each row's span
    meant: Given  # the candidate's values at the layers whose deviation is meant

    @classmethod
    def before(cls, output: Value, shadow: Shadow, meant: Given) -> Choices | None:
        """Return them; None if no choice came out otherwise."""
        earlier = {value for step in span([output], ())[0] for value in step.outputs}
        steps = {}
        for value in sorted(earlier & shadow.rows.keys(), key=lambda value: value.index):
            step = next(filter(kinds.is_discrete, shadow.span(value)), None)
            # What low precision chooses wrongly without the data, as T5's buckets, is wrong every time.
            if step and (value.dynamic or not shadow.tolerance.policy.lossy):
                steps[value] = step

        values = list(steps)
        for first, ours in enumerate(Replay(meant).get_all(values)):
            theirs = sampling.plain(shadow.given[values[first]]())
            if ours is None or ours.shape != theirs.shape or difference(sampling.plain(ours), theirs).error:
                return cls(shadow, {value: steps[value] for value in values[first:]}, meant)
        return None

    @property
    def place(self) -> str:
        """Name the first op that chose otherwise."""
        step = next(iter(self.steps.values()))
        return f"{step.op} ({step.site.module or 'the model'})"

    @property
    def given(self) -> Given:
        """What the reference takes over, to go on from the candidate's choices."""
        return {**self.meant, **{value: self.shadow.given[value] for value in self.steps}}

    def are_near(self) -> bool:
        """Say whether what each choice was made from is itself within the budget, offset apart."""
        tolerance = self.shadow.tolerance
        operands = [v for v in self._operands() if v.dynamic and v.dtype.is_floating_point]
        ranked = {step.inputs[0] for step in self.steps.values() if kinds.selection_axis(step) is not None}
        sides = Replay(self.given).get_all(operands), Replay(self.shadow.given).get_all(operands)
        for value, ours, theirs in zip(operands, *sides, strict=True):
            if ours is None or theirs is None or ours.shape != theirs.shape:
                continue
            ours, theirs = sampling.plain(ours), sampling.plain(theirs)
            found = difference(ours, theirs, masks=True)
            if found.nonfinite or found.l2 > (tolerance.budget or self.shadow.gate):
                return False
            if tolerance.budgeted and value in ranked and ours.size > 2:  # a ranking sees no offset
                ours, theirs = centred(ours.ravel()), centred(theirs.ravel())
                if difference(ours, theirs, masks=True).l2 > tolerance.ruin:
                    return False
        return True

    def flips(self) -> Flips | None:
        """Return the flips of the op that comes nearest to its allowance; None if each op chose the same."""
        found = list(self._flips(Replay(self.shadow.given)))
        for value, step in self.steps.items():
            verdict = self.shadow.rows[value].verdict
            is_hidden = value is not step.outputs[-1]  # the graph's own choices lie inside the span
            if verdict.excuse and is_hidden:
                made = step.outputs[-1].size
                found.append(Flips(verdict.flipped * made, made, self._budget(step)))
        return max(found, key=lambda flips: flips.flipped / flips.allowed, default=None)

    def own_share(self) -> float:
        """Return the share of one op's choices that rounding alone flips in the reference itself."""
        shaken = Replay(self.given, noise.Shaken(noise.typical_rounding, operands=False))
        return max((flips.share for flips in self._flips(shaken, adopted=False)), default=0.0)

    def _operands(self) -> list[Value]:
        return list(dict.fromkeys(value for step in self.steps.values() for value in step.inputs))

    def _budget(self, step: Step) -> float:
        budget = self.shadow.tolerance.budget or TIGHT
        return max(budget, MOST_REQUANTIZED) if kinds.quantizes(step) else budget

    def _flips(self, other: Replay, *, adopted: bool = True) -> Iterator[Flips]:
        """Compare each op's choices in the reference with those in another replay, or with `adopted` rows."""
        operands, own = self._operands(), Replay(self.given)
        for replay in (own, other):
            replay.held.update(zip(operands, replay.get_all(operands), strict=True))
        for step in dict.fromkeys(self.steps.values()):
            result = step.outputs[-1]
            ours = Replay({v: _held(own, v) for v in step.inputs}).get(result)
            if adopted and result in self.shadow.rows:
                theirs = self.shadow.given[result]()
            else:
                theirs = Replay({v: _held(other, v) for v in step.inputs}).get(result)
            if ours is None or theirs is None:
                continue
            ours, theirs = sampling.plain(ours), sampling.plain(theirs)
            if not np.array_equal(ours, theirs):
                yield from self._counted(step, sampling.plain(own.held[step.inputs[0]]), ours, theirs)

    def _counted(
        self, step: Step, source: np.ndarray, ours: np.ndarray, theirs: np.ndarray
    ) -> Iterator[Flips]:
        budget, axis = self._budget(step), kinds.selection_axis(step)
        if ours.shape != theirs.shape or _PICKS_A_SET.search(step.name):
            left, right = _members(ours), _members(theirs)
            yield Flips(max(len(left - right), len(right - left)), max(len(left), len(right)), budget)
        elif axis is not None and source.ndim:
            yield Flips(ties.count_strangers(as_real(source), ours, theirs, axis), ours.size, budget)
        elif is_exact(ours.dtype):
            flipped = ours != theirs
            yield Flips(int(flipped.sum()), ours.size, budget)
            if ours.dtype == bool:  # a mask that is nearly all background must not lose its foreground
                rare = ours if ours.mean() < 0.5 else ~ours
                yield Flips(
                    int(flipped[rare].sum()), int(rare.sum()), max(budget, self.shadow.tolerance.ruin)
                )
        else:
            # A cast or a remainder moves every element a little, and only a jump is a flip.
            noticeable = (self.shadow.tolerance.budget or self.shadow.gate) * difference(ours, theirs).rms
            yield Flips(int((np.abs(as_real(ours) - as_real(theirs)) > noticeable).sum()), ours.size, budget)


def _held(replay: Replay, value: Value) -> Any:
    return lambda: replay.held[value]


def _members(indices: np.ndarray) -> set[bytes]:
    """Return the rows of a result whose length the values decide."""
    return {row.tobytes() for row in np.atleast_1d(indices)}
