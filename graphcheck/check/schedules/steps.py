"""Calls that hand on a cache or state: the outputs of every step, and the layers of those that tell most.

An output is judged against the reference's own run, so it has all the error that the state has gathered.
Layers are compared from the candidate's state, so that an error there is the step's own.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import accounted, examine
from graphcheck.check.call.merging import shows_more
from graphcheck.check.call.observing import calibrated, observe
from graphcheck.check.probes.probing import ProbeStart
from graphcheck.check.schedules.drift import RunDrift
from graphcheck.check.schedules.recurrence import Recurrence
from graphcheck.check.schedules.schedule import Check, Ending, Turn
from graphcheck.check.schedules.screen import Screen
from graphcheck.check.schedules.step_call import Chunk, Script, StepCall, SteppedPart
from graphcheck.check.schedules.texts import OwnTexts
from graphcheck.errors import InputError
from graphcheck.interface.candidate import Runnable
from graphcheck.options import Options
from graphcheck.reference.model import label_of
from graphcheck.results import Gap, Output
from graphcheck.verdict import State, excuses

# Runs whose last step has its layers compared. The longest context shows a wrong window or position, which a
# low precision's budget would hide.
_EXAMINED_RUNS = 3

Measured = dict[int, Output]  # by position


class Steps:
    """The schedule of a model with a state."""

    def __init__(
        self, check: Check, script: Script, ending: Ending | None = None, *, probes: bool = True
    ) -> None:
        """`ending` has what making the script showed of the candidate's interface."""
        self.check = check
        self.script = script
        self._ending = ending or Ending()
        self._probes = probes
        # Of the first call of each part, with a state and without; later calls are screened against those.
        self.screens: dict[tuple[SteppedPart, bool], Screen] = {}
        self._first_calls: list[tuple[SteppedPart, Examination[Runnable]]] = []
        self._calls = 0
        self._layered = 0

    def turns(self) -> Iterator[Turn]:
        progress.step(f"running the steps on {self.script.later.candidate.provider}")
        own_texts = OwnTexts(self.check, self.script)
        with progress.counting(self.check.reference.subject.count) as advance:
            for number, chunks in enumerate(self.script.runs(self._chunks())):
                own_texts.prepare(chunks[0])
                run = _Run(self, chunks, examines_its_end=number < _EXAMINED_RUNS)
                for turn in run.turns():
                    self._calls += 1
                    yield turn
                own_texts.compare(chunks[0])
                for _ in {index for index, _ in chunks}:
                    advance()
        own_texts.finish()

    def _chunks(self) -> Iterator[Chunk]:
        subject = self.check.reference.subject
        numbers = itertools.count()
        for item in itertools.chain(subject.samples, subject.more() if subject.more else ()):
            if isinstance(item, Gap):
                self.check.log.ledger.lack(item)
            else:
                yield next(numbers), item

    def observed(self, call: StepCall, *, adopting: bool = True) -> Examination[Runnable]:
        """Return a step recorded and observed; by default from the candidate's state."""
        options = self._options_for(call.part)
        if call.part.inherits and not adopting:  # its outputs then have the error of the files before it
            options = dataclasses.replace(options, precision=call.part.inherits)
        seen = observe(call.case(adopting=adopting), call.candidate, options)
        return self.check.metrics.in_place_of_budgets(seen)

    def with_layers(self, seen: Examination[Runnable]) -> Examination[Runnable]:
        self._layered += 1
        return examine(seen)

    def keep_as_first(self, call: StepCall, seen: Examination[Runnable]) -> None:
        """Enter the first call of its kind."""
        self.check.log.examined.append(seen)
        self.screens[_kind_of(call)] = Screen(seen)
        if call.step == 0:
            self._first_calls.append((call.part, seen))

    def _options_for(self, part: SteppedPart) -> Options:
        options = self.check.options
        return dataclasses.replace(options, skip_output=(*options.skip_output, *part.optional_outputs))

    def finish(self) -> Ending:
        log = self.check.log
        log.ledger.lack(*self.check.reference.subject.gaps)
        log.examined.sort(key=lambda seen: seen.case.step or 0)
        log.notices.append(f"{self._calls} calls were checked; the layers were compared on {self._layered}.")
        log.notices += log.ledger.notices
        if not self._probes:
            return self._ending
        starts = [self._probe_start(part, seen) for part, seen in self._first_calls]
        return dataclasses.replace(self._ending, probe_starts=starts)

    def _probe_start(self, part: SteppedPart, seen: Examination[Runnable]) -> ProbeStart:
        # A probe is one call, and nothing reads its cache.
        candidate = dataclasses.replace(part.candidate, cache=dict.fromkeys(part.candidate.cache))
        options = self._options_for(part)
        options = dataclasses.replace(options, skip_input=(*options.skip_input, *part.made_inputs))
        return ProbeStart(part.reference, seen.but(candidate=candidate), options)


def _kind_of(call: StepCall) -> tuple[SteppedPart, bool]:
    return call.part, call.step > 0


class _Run:
    """The steps from one fresh state. Either side may end them early, as at the end of its context."""

    def __init__(self, steps: Steps, chunks: list[Chunk], *, examines_its_end: bool) -> None:
        self.steps = steps
        self.examined_step = len(chunks) - 1 if examines_its_end else None
        self._log = steps.check.log
        self._chunks = chunks
        self._drift = RunDrift(steps.script, chunks, lambda call: steps.with_layers(steps.observed(call)))
        self._next_step = 0
        self._has_ended = False
        self._sound_until = 0  # up to this step, each is right from the candidate's own state

    def turns(self) -> Iterator[Turn]:
        try:
            with progress.stepping(len(self._chunks)) as begin:
                begin(0)
                for call in self.steps.script.calls(self._chunks):
                    yield _StepTurn(self, call)
                    if self._has_ended:
                        return
                    self._next_step = call.step if call.part.precedes else call.step + 1
                    begin(self._next_step)
        except InputError as error:
            self.end(error)

    def end(self, error: InputError) -> None:
        """Enter the steps that could not be made. If no step could, the check cannot be made either."""
        if not self.steps.screens:
            raise error
        self._has_ended = True
        check, step = self.steps.check, self._next_step
        why = error.cause.splitlines()[0]
        steps_were_asked_for = check.options.steps or check.reference.subject.state
        if isinstance(self.steps.script, Recurrence) and step == 1 and not steps_were_asked_for:
            self._log.ledger.add((), (), [f"The model was not run on from its cache: {why}"])
            return
        index, sample = self._chunks[min(step, len(self._chunks) - 1)]
        what = label_of(sample, index, step)
        self._log.ledger.lack(Gap(f"{what} and later ones" if step else what, why))

    def _again(self) -> Iterator[StepCall]:
        """Yield the calls from step 1 on, made anew. To keep the states of all would fill the memory."""
        calls = self.steps.script.calls(self._chunks)
        return (call for call in calls if call.step and not call.part.precedes)

    def keep_if_news(self, seen: Examination[Runnable]) -> None:
        """For each new fault of a step, keep the first step that shows it. Enter the rest in the ledger."""

        @functools.cache
        def examined(step: int) -> Examination[Runnable]:
            if step == seen.case.step:
                return seen
            call = next(call for call in self._again() if call.step == step)
            return self.steps.with_layers(self.steps.observed(call))

        last = seen.case.step or 0
        for cause in seen.causes:
            if not self._log.is_news([cause]):
                continue
            clean, faulty = 0, last
            while faulty - clean > 1:
                # Most faults that fail an output do so at once, so the step before is tried first.
                middle = faulty - 1 if faulty == last else (clean + faulty) // 2
                if _shows(cause, examined(middle)):
                    faulty = middle
                else:
                    clean = middle
            self._log.examined.append(examined(faulty))

        if seen not in self._log.examined:
            evidence = seen.released().evidence
            self._log.ledger.add((), evidence.states, seen.notices)
            self._log.ledger.lack(*evidence.gaps)

    def traced_back(self, call: StepCall, seen: Examination[Runnable] | None, failing: Measured) -> Measured:
        """Find why outputs fail: this step is wrong, an earlier one spoiled the state, or errors add up.

        Returns those of the outputs that are judged anew. `seen` is the step's examination, if it has one.
        """
        if self._sound_until < call.step - 1:
            for earlier in itertools.islice(self._again(), self._sound_until, call.step - 1):
                self._looked_into(earlier, always=False)
                if self._log.is_faulty:
                    return {}
        if seen is None:
            seen = self._looked_into(call, always=not self._sound_until)
            if self._log.is_faulty:
                return {}
        self._sound_until = call.step

        excused = self._excused_as_drift(call, seen, failing)
        if excused:
            return excused
        # Neither a step nor drift explains it. The outputs get a cause, as any that no layer's fault reaches.
        adopting = seen.tolerance.budgeted or seen.tolerance.fixed
        seen = self.steps.with_layers(self.steps.observed(call, adopting=adopting))
        seen = accounted(seen.adding(outputs=failing))
        self._log.examined.append(seen)
        return {position: seen.outputs[position] for position in failing}

    def _looked_into(self, call: StepCall, *, always: bool) -> Examination[Runnable]:
        """Return a step judged from the candidate's state, with its layers if it looks wrong even so."""
        seen = calibrated(self.steps.observed(call))
        if always or seen.is_suspect:
            seen = self.steps.with_layers(seen)
            self.keep_if_news(seen)
        return seen

    def _excused_as_drift(self, call: StepCall, seen: Examination, failing: Measured) -> Measured:
        """Return all failing outputs excused, or none."""
        handed_on = {name for name in call.part.links.gives if math.prod(call.deployed[name].shape)}
        handed_on.difference_update(call.candidate.interface.windows)  # the attention that fills one reads it
        state_was_compared = handed_on <= set(seen.pairs.values())
        if not state_was_compared or any(output.kind != "value" for output in failing.values()):
            return {}

        meant = [cause for cause in self._log.causes if cause.meant]
        excused = {}
        for position, output in failing.items():
            excuse = self._drift.excuse(call, seen, position, output, meant)
            if excuse is None:
                return {}
            excused[position] = excuses.granted(output, excuse)
        for output in excused.values():
            gap = excuses.gap_of(output, "a whole run")
            if gap:
                self._log.ledger.lack(gap)
        return excused


def _shows(cause: Cause, seen: Examination) -> bool:
    return not shows_more([cause], seen.causes)


class _StepTurn:
    """One step. Its outputs are judged but for the cache, and once a fault is known they get no tape."""

    def __init__(self, run: _Run, call: StepCall) -> None:
        self._run = run
        self._steps = run.steps
        self._check = run.steps.check
        self._call = call
        self._seen: Examination[Runnable] | None = None  # with its layers, from the candidate's state
        self._outputs: Measured = {}

    def screen(self) -> bool:
        call, metrics = self._call, self._check.metrics
        self._examine_if_due()
        if not call.deployed:
            return True

        screen = self._steps.screens[_kind_of(call)]
        like = screen.like
        results = dict(zip(call.named, call.results, strict=True))
        metrics.add_like(like, call.index, call.sample.name, results, call.deployed, call.inputs)
        if self._examination_has_the_outputs:
            return False

        measured = screen.measure(call.results, call.deployed, call.inputs, call.index, like.cached) or {}
        self._outputs = {position: metrics.excused(row, like.tolerance) for position, row in measured.items()}
        if not measured and not self._check.log.is_faulty:
            return False
        return self._enter_if_settled()

    def _examine_if_due(self) -> None:
        call = self._call
        is_first = _kind_of(call) not in self._steps.screens
        # From a state that a known fault has put out of shape, any layer may differ.
        is_last = call.step == self._run.examined_step and (
            call.is_adoptable or not self._check.log.is_faulty
        )
        if is_first or is_last or not call.deployed:
            self._seen = self._steps.with_layers(self._steps.observed(call))
            if is_first:
                self._steps.keep_as_first(call, self._seen)
            else:
                self._run.keep_if_news(self._seen)

    @property
    def _examination_has_the_outputs(self) -> bool:
        """Whether it was examined, and with no state to adopt, so against the reference's own run."""
        return self._seen is not None and not self._call.state

    def record(self) -> bool:
        seen = self._seen
        if seen is None or not self._examination_has_the_outputs:
            seen = calibrated(self._steps.observed(self._call, adopting=False))
            seen = self._check.metrics.in_place_of_budgets(seen)
            self._check.log.ledger.lack(*seen.evidence.gaps)
            seen.observation.discard()
        self._outputs = {
            position: row for position, row in seen.outputs.items() if position not in seen.cached
        }
        return self._enter_if_settled()

    def find_cause(self) -> None:
        failing = {position: row for position, row in self._outputs.items() if not row.passed}
        self._outputs |= self._run.traced_back(self._call, self._seen, failing)
        self._enter()

    def give_up(self, error: InputError) -> None:
        self._run.end(error)

    def _enter_if_settled(self) -> bool:
        is_settled = self._check.log.is_faulty or all(row.passed for row in self._outputs.values())
        if is_settled:
            self._enter()
        return is_settled

    def _enter(self) -> None:
        call = self._call
        rows = []
        for row in self._outputs.values():
            rows.append(
                dataclasses.replace(
                    row, step=call.step, file=call.part.file, sample_name=call.sample.name or None
                )
            )
        self._check.log.ledger.add(rows, map(State.of, rows))
