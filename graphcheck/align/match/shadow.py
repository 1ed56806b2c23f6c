"""The shadow run: replay the reference, pair each result by value, measure it, and adopt its partner.

In a plain comparison each layer inherits the errors of all before it, so the largest error says nothing
about the culprit. Here the reference follows the candidate. Once a result has found its *partner* among the
candidate's tensors, it is put aside and the replay goes on from the partner, which is then *adopted*.

The invariant: each step starts from what the candidate's next node started from, so each row's error is
that layer's own. A result without a partner keeps this true, and only makes the next row's span longer.

Only agreeing pairs are adopted here; `search.resync` pairs the ones that disagree. It also drives the sweep.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from graphcheck import progress
from graphcheck.align.match import choosing, judging
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.state import ShadowState
from graphcheck.precision import Tolerance
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Tape, Value
from graphcheck.tensors.trace import Trace


class SweepProgress(NamedTuple):
    """How far a sweep has come."""

    position: int  # of the step that it just ran, in `Shadow.steps`
    missed: int  # how many results in a row found no partner, constants aside


class Shadow(ShadowState):
    """One alignment of a tape with a trace. It starts with the inputs paired, and `sweep` pairs the rest.

    Attributes:
        unreplayed: The steps that refused the candidate's values when they were last swept, and why.
        searched: Whether the search for faults has reached the end.
    """

    def __init__(
        self,
        tape: Tape,
        trace: Trace,
        tolerance: Tolerance,
        outputs: dict[Value, str],
        ends: Sequence[Value] = (),
    ) -> None:
        """Start an alignment.

        `outputs` names the candidate's tensor for each of the reference's outputs that has one. What leads
        to the further `ends` seeks partners too.
        """
        super().__init__(tape, trace, tolerance, outputs, ends)
        self._output_names = outputs
        self._ends = ends
        self.unreplayed: dict[Step, str] = {}
        self.searched = False
        for value in tape.inputs:
            row = choosing.input_row(self, value)
            if row is not None:
                self.adopt(row)

    def anew(self, trace: Trace, ends: Sequence[Value] = ()) -> Shadow:
        """Return a fresh alignment of the same tape, with further `ends`."""
        return Shadow(self.tape, trace, self.tolerance, self._output_names, [*self._ends, *ends])

    def sweep(self, start: int) -> Iterator[SweepProgress]:
        """Pair what agrees from `steps[start]` on, and yield after each step that had to be run."""
        replay = Replay(self.given)
        # The steps before `start` are not run again, so what they refused still stands.
        for step, why in self.unreplayed.items():
            if step.index < self.steps[start].index:
                replay.failures[step] = why
        self.unreplayed = replay.failures
        missed = 0
        for position in range(start, len(self.steps)):
            step = self.steps[position]
            if all(value in self.rows or value not in self.live for value in step.outputs):
                replay.release(step)
                continue
            progress.at_layer("comparing layers", step.site.module, position / len(self.steps))
            for value, tensor in zip(step.outputs, replay.advance(step), strict=True):
                if tensor is None or not (self.seeks_partner(value) or value in self.outputs):
                    continue
                row = choosing.agreeing_row(self, value, tensor, peek=True)
                if row is not None:
                    self.adopt(row)
                    replay.held.pop(value, None)  # so that its readers get the partner
                if value.dynamic:
                    missed = missed + 1 if row is None else 0
            yield SweepProgress(position, missed)

    def judge(
        self, value: Value, array: np.ndarray, partner: Partner, *, calibrate_below: float = 0.0
    ) -> Judgement:
        """Measure `array`, which is what a value computes to, against a partner; see `judging.judge_pair`."""
        return judging.judge_pair(self, value, array, partner, calibrate_below=calibrate_below)
