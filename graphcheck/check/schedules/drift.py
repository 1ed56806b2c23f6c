"""Excuses what an output gathers over steps that are each right by themselves."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

from graphcheck.align.blame import Cause
from graphcheck.check.call import excusing
from graphcheck.check.call.examination import Examination
from graphcheck.check.schedules.rerouting import Rerouting
from graphcheck.check.schedules.step_call import Chunk, Script, StepCall
from graphcheck.loading import trees
from graphcheck.reference import noise
from graphcheck.results import Excuse, Output
from graphcheck.tensors.metrics import difference
from graphcheck.verdict import excuses


class RunDrift:
    """The drift of one run of steps."""

    def __init__(self, script: Script, run: list[Chunk], examined: Callable[[StepCall], Examination]) -> None:
        """`examined` compares the layers of a step, from the candidate's state."""
        self._rerouting = Rerouting(script, run, examined)
        self._script = script
        self._run = run
        self._shaken: Iterator[StepCall] | None = None  # the same run, on inputs that differ by a rounding

    def excuse(
        self, call: StepCall, seen: Examination, position: int, output: Output, meant: list[Cause]
    ) -> Excuse | None:
        """Return the excuse for a failing output, given the deviations so far that are `meant`."""
        if meant:
            place = meant[0].finding.modules[0] or "the model"
            return excuses.accepted(output.error, excusing.budget_for(seen, position, meant), place)
        tolerance = seen.tolerance
        if tolerance.fixed or output.limit == tolerance.max_error:
            return None  # the user's limit is for the whole error, however it arose
        if tolerance.budgeted:  # and a default budget is for all rounding
            return self._excuse_by_flips(call, seen, output)
        return (
            excuses.carried_rounding(output.error)
            or self._excuse_by_flips(call, seen, output)
            or excuses.rounding_alone(output.error, self._moved_by_rounding(call, position))
        )

    def _excuse_by_flips(self, call: StepCall, seen: Examination, output: Output) -> Excuse | None:
        flips = self._rerouting.flips_until(call.step, seen)
        if flips is None or self._rerouting.place is None:
            return None
        return excuses.carried_flips(output.error, flips, self._rerouting.place)

    def _moved_by_rounding(self, call: StepCall, position: int) -> float:
        """Return how far the model's output moves if the inputs of all steps so far differ by a rounding."""
        if self._shaken is None:
            chunks = [(index, trees.map_tensors(noise.shaken, sample)) for index, sample in self._run]
            self._shaken = self._script.calls(chunks)
        for other in self._shaken:
            if other.step == call.step and other.part is call.part:
                self._shaken = itertools.chain([other], self._shaken)  # its other outputs may be asked for
                ours, moved = call.results[position], other.results[position]
                return difference(ours, moved).error if ours.shape == moved.shape else 0.0
        return 0.0
