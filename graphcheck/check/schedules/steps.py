"""Checks a model step by step: the outputs of every step, and the layers of those that tell most.

An output is judged against the reference's own run, so it has all the error that the state has gathered.
Layers are compared from the graph's state, so that an error there is the step's own.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.candidates.onnx import taps
from graphcheck.check.call import excusing
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import accounted, examine
from graphcheck.check.call.merging import shows_more
from graphcheck.check.call.observing import calibrated, observe
from graphcheck.check.probes import probing
from graphcheck.check.schedules import samples
from graphcheck.check.schedules.planning import Planned
from graphcheck.check.schedules.screen import Screen
from graphcheck.check.schedules.step_call import Chunk, Part, Recurrence, StepCall
from graphcheck.check.streaming import released
from graphcheck.check.totals.checked import Checked
from graphcheck.check.totals.ledger import Ledger
from graphcheck.check.totals.metrics import Measures
from graphcheck.errors import InputError
from graphcheck.loading import trees
from graphcheck.options import Options
from graphcheck.reference import noise
from graphcheck.reference.model import Reference, label_of
from graphcheck.results import Excuse, Gap, Output
from graphcheck.tensors.metrics import difference
from graphcheck.verdict import State, excuses

# Prompts whose last step has its layers compared. The longest context shows a wrong window or position,
# which a low precision's budget would hide.
_EXAMINED_RUNS = 3


def examine_steps(reference: Reference, planned: Planned, options: Options) -> Checked:
    """Check each sample's steps, and the probes on the first call of each file."""
    progress.step(f"running the steps on {planned.script.later.candidate.provider}")
    return _Stepping(reference, planned, options).through()


class _Stepping:
    def __init__(self, reference: Reference, planned: Planned, options: Options) -> None:
        self._reference, self._planned, self._script, self._options = (
            reference,
            planned,
            planned.script,
            options,
        )
        self._measures, self._ledger = Measures(options), Ledger()
        self._examined: list[Examination] = []
        self._firsts: dict[tuple[Part, bool], Examination] = {}  # of each file, with a cache and without
        self._screens: dict[Examination, Screen] = {}  # of those
        self._run: list[Chunk] = []
        self._shaken: Iterator[StepCall] | None = None  # the same run, on inputs that differ by a rounding
        self._sound = 0  # up to this step of the run, each is right from the graph's own state
        self._calls = self._layered = 0

    def through(self) -> Checked:
        subject = self._reference.subject
        with progress.counting(subject.total) as advance:
            for number, run in enumerate(self._script.runs(self._chunks())):
                self._follow(run, len(run) - 1 if number < _EXAMINED_RUNS else None)
                for _ in {index for index, _ in run}:
                    advance()
        self._ledger.lack(*subject.gaps)
        first, *rest = sorted(self._examined, key=lambda seen: seen.case.step or 0)
        causes = [cause.but(provider=first.candidate.provider) for cause in self._planned.causes]
        examined = [*map(samples.named, [first.adding(causes=causes, gaps=self._planned.gaps), *rest])]
        notice = f"{self._calls} calls were checked; the layers were compared on {self._layered}."
        notices = [notice, *self._ledger.notices]
        sizes = []
        for probed in self._probed(fails=any(seen.is_faulty for seen in examined)):
            examined += probed.examined
            notices += probed.notices
            sizes += probed.sizes
            self._ledger.lack(*probed.gaps)
        checked = Checked(examined, self._ledger.evidence, self._ledger.outputs([]), [], notices, sizes)
        return self._measures.concluded(checked)

    def _chunks(self) -> Iterator[Chunk]:
        subject, numbers = self._reference.subject, itertools.count()
        for item in itertools.chain(subject.samples, subject.more() if subject.more else ()):
            if isinstance(item, Gap):
                self._ledger.lack(item)
            else:
                yield next(numbers), item

    def _probed(self, *, fails: bool) -> Iterator[probing.Probed]:
        """A probe is one call, and nothing reads its cache."""
        for (part, later), seen in self._firsts.items():
            if not later:
                candidate = dataclasses.replace(part.candidate, cache=dict.fromkeys(part.candidate.cache))
                first = seen.but(candidate=candidate)
                options = self._aside(part)
                options = dataclasses.replace(options, skip_input=(*options.skip_input, *part.conventional))
                yield probing.probed(part.reference, first, options, fails=fails)

    def _follow(self, run: list[Chunk], last: int | None) -> None:
        """Make one run's calls. Either side may end it early, as at the end of its context."""
        step, self._run, self._sound, self._shaken = 0, run, 0, None
        try:
            for call in self._script.calls(self._run):
                self._check(call, due=call.step == last)
                step = call.step + (call.part.reference is self._reference)
        except InputError as error:
            if not self._examined:
                raise
            (index, sample), why = self._run[min(step, len(self._run) - 1)], error.cause.splitlines()[0]
            asked = self._options.steps or self._reference.subject.state
            if isinstance(self._script, Recurrence) and step == 1 and not asked:
                self._ledger.add((), (), [f"The model was not run on from its cache: {why}"])
            else:
                self._ledger.lack(Gap(label_of(sample, index, step) + " and later ones" * bool(step), why))

    @property
    def _faulty(self) -> bool:
        return any(seen.is_faulty for seen in self._examined)

    def _check(self, call: StepCall, *, due: bool) -> None:
        self._calls += 1
        kind = call.part, call.step > 0
        # From a state that a known fault has put out of shape, any layer may differ.
        due = due and (call.adoptable or not self._faulty)
        seen = (
            self._layers(self._observed(call))
            if due or kind not in self._firsts or not call.deployed
            else None
        )
        if seen and self._firsts.setdefault(kind, seen) is seen:
            self._examined.append(seen)
            self._screens[seen] = Screen(seen)
        elif seen:
            self._keep_news(seen)
        outputs = self._outputs(call, self._firsts[kind], seen) if call.deployed else {}
        if not (self._faulty or all(output.passed for output in outputs.values())):
            outputs |= self._traced_back(call, seen, {p: o for p, o in outputs.items() if not o.passed})
        name, place = call.sample.name or None, call.part.file
        rows = [
            dataclasses.replace(o, step=call.step, file=place, sample_name=name) for o in outputs.values()
        ]
        self._ledger.add(rows, map(State.of, rows))

    def _aside(self, part: Part) -> Options:
        return dataclasses.replace(self._options, skip_output=(*self._options.skip_output, *part.aside))

    def _observed(self, call: StepCall, *, adopting: bool = True) -> Examination:
        seen = observe(call.case(adopting=adopting), call.candidate, self._aside(call.part))
        return self._measures.lenient(seen)

    def _layers(self, seen: Examination) -> Examination:
        self._layered += 1
        return examine(seen)

    def _outputs(self, call: StepCall, like: Examination, seen: Examination | None) -> dict[int, Output]:
        """Judge a step's outputs but for the cache. Once a fault is known, no tape is spent on them."""
        results, deployed = dict(zip(call.named, call.results, strict=True)), call.deployed
        self._measures.add_like(like, call.index, call.sample.name, results, deployed, call.inputs)
        if seen is None or call.own:
            found = (
                self._screens[like].measure(call.results, deployed, call.inputs, call.index, like.cached)
                or {}
            )
            found = {p: self._measures.excused(output, like.tolerance) for p, output in found.items()}
            if self._faulty or (found and all(output.passed for output in found.values())):
                return found
            seen = self._measures.lenient(calibrated(self._observed(call, adopting=False)))
            self._ledger.lack(*seen.evidence.gaps)
            taps.discard(seen.deployed)
        return {p: output for p, output in seen.outputs.items() if p not in seen.cached}

    def _again(self) -> Iterator[StepCall]:
        """The states of all steps would fill the memory, so a run is made anew to reach an earlier one."""
        return (call for call in self._script.calls(self._run) if call.step)

    def _keep_news(self, seen: Examination) -> None:
        """Keep an examination if it shows something new, or else the first step that shows the same."""

        @functools.cache
        def at(step: int) -> Examination:
            return self._layers(self._observed(next(c for c in self._again() if c.step == step)))

        for cause in seen.causes:
            if not any(_shows(cause, other) for other in self._examined):
                low, high = 0, seen.case.step or 0
                while high - low > 1:
                    # Most faults that fail an output do so at once, so the step before is tried first.
                    middle = high - 1 if high == seen.case.step else (low + high) // 2
                    low, high = (low, middle) if _shows(cause, at(middle)) else (middle, high)
                self._examined.append(seen if high == seen.case.step else at(high))
        if seen not in self._examined:
            evidence = released(seen).evidence
            self._ledger.add((), evidence.states, seen.notices)
            self._ledger.lack(*evidence.gaps)

    def _traced_back(
        self, call: StepCall, seen: Examination | None, failing: dict[int, Output]
    ) -> dict[int, Output]:
        """Find why outputs fail: this step is wrong, an earlier one spoiled the state, or errors add up."""
        earlier = itertools.islice(self._again(), self._sound, max(call.step - 1, self._sound))
        for each in itertools.chain(earlier if self._sound < call.step - 1 else (), [call] * (seen is None)):
            own = calibrated(self._observed(each))
            if own.is_suspect or (each is call and not self._sound):
                self._keep_news(own := self._layers(own))
            if self._faulty:
                return {}
            seen = own if each is call else seen
        assert seen
        self._sound, tolerance = call.step, seen.tolerance
        filled = {name for name in call.part.carried.gives if math.prod(call.deployed[name].shape)}
        each_step_is_right = filled <= set(seen.pairs.values())  # with all that it hands on
        if each_step_is_right and all(output.kind == "value" for output in failing.values()):
            found = {p: self._drift(call, seen, p, output) for p, output in failing.items()}
            if all(found.values()):
                excused = {p: excuses.granted(failing[p], excuse) for p, excuse in found.items()}
                self._ledger.lack(*filter(None, (excuses.gap_of(o, "a whole run") for o in excused.values())))
                return excused

        seen = self._layers(self._observed(call, adopting=tolerance.budgeted or tolerance.fixed))
        self._examined.append(seen := accounted(seen.adding(outputs=failing)))
        return {p: seen.outputs[p] for p in failing}

    def _drift(self, call: StepCall, seen: Examination, position: int, output: Output) -> Excuse | None:
        """Return the excuse for what an output has gathered over steps that are each right by themselves."""
        tolerance = seen.tolerance
        if meant := [cause for each in self._examined for cause in each.causes if cause.meant]:
            place = meant[0].finding.modules[0] or "the model"
            return excuses.accepted(output.error, excusing.budget_for(seen, position, meant), place)
        if tolerance.budgeted or tolerance.fixed or output.limit == tolerance.max_error:
            return None
        return excuses.carried_rounding(output.error) or excuses.rounding_alone(
            output.error, self._moved_by_rounding(call, position)
        )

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


def _shows(cause: Cause, seen: Examination) -> bool:
    return not shows_more([cause], seen.causes)
