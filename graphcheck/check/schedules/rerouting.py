"""Counts the tokens of a run that rounding has sent to other experts than the reference's.

Such a token leaves another state behind, so the steps after it may lose more than their budget, although each
is right from the candidate's own state and has no flip itself.
"""

from __future__ import annotations

from collections.abc import Callable

from graphcheck.align.match import routing
from graphcheck.check.call.examination import Examination
from graphcheck.check.schedules.step_call import Chunk, Script, StepCall
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Tape
from graphcheck.tensors import ties
from graphcheck.tensors.metrics import as_real
from graphcheck.verdict.excuses import TIGHT, Flips


class Rerouting:
    """The routers' choices in one run of steps. Each step's layers are compared once, on demand."""

    def __init__(self, script: Script, run: list[Chunk], examined: Callable[[StepCall], Examination]) -> None:
        """`examined` compares the layers of a step, from the candidate's state."""
        self._calls = (call for call in script.calls(run) if call.part.reference is script.later.reference)
        self._examined = examined
        self._counted_until = -1
        self._flipped = 0.0
        self._made = 0
        self._is_sound = True
        self.place: str | None = None  # the first router that chose otherwise

    def flips_until(self, step: int, seen: Examination) -> Flips | None:
        """Return the flips of all steps up to one; None if there is none, or if one of those is wrong."""
        if not _routers(seen.case.tape):
            return None
        while self._is_sound and self._counted_until < step:
            call = next(self._calls)
            self._count(call)
            self._counted_until = call.step
        if not (self._is_sound and self._flipped):
            return None
        return Flips(self._flipped, self._made, budget=seen.tolerance.budget or TIGHT)

    def _count(self, call: StepCall) -> None:
        seen = self._examined(call)
        ours, theirs = _routers(call.case(adopting=False).tape), _routers(seen.case.tape)
        if seen.is_faulty or seen.failing or seen.alignment is None or len(ours) != len(theirs):
            self._is_sound = False
            return

        shadow = seen.alignment.shadow
        all_scores = Replay().get_all(step.inputs[0] for step in ours)
        their_choices = Replay(shadow.given).get_all(step.outputs[1] for step in theirs)
        for step, scores, actual in zip(ours, all_scores, their_choices, strict=True):
            if scores is None or actual is None:
                self._is_sound = False
                return
            expected = sampling.plain(step.run([scores], False)[1])
            strangers = ties.count_strangers(
                as_real(sampling.plain(scores)), expected, sampling.plain(actual), -1
            )
            self._note(step, strangers)
            self._made += expected.size

        for value, row in shadow.rows.items():  # a fused node may also have broken a tie in its own way
            routers = [step for step in shadow.span(value) if step in theirs] if row.verdict.flipped else []
            for step in routers[:1]:
                self._note(step, row.verdict.flipped * step.outputs[1].size)
        seen.released()

    def _note(self, router: Step, flipped: float) -> None:
        self._flipped += flipped
        if flipped and self.place is None:
            self.place = f"{router.op} ({router.site.place})"


def _routers(tape: Tape) -> list[Step]:
    """Return the steps that choose experts, in order; none for a model without experts."""
    if not any(map(kinds.runs_experts, tape.steps)):
        return []
    return [step for step in tape.steps if routing.picks_best_scores(step)]
