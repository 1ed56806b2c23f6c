"""Calls that stand alone: the samples of a list or a stream.

Every sample of a short list has its layers compared. Of a longer series, those are compared on the first, on
the first few that fail, and at the end on the worst of the rest, so memory does not grow with its length.
"""

from __future__ import annotations

import dataclasses
import gc
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from graphcheck import progress
from graphcheck.align.blame import Cause
from graphcheck.check.call import tap_shift
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.observing import calibrated, observe
from graphcheck.check.probes.probing import ProbeStart
from graphcheck.check.schedules import opening
from graphcheck.check.schedules.schedule import Check, Ending, Turn
from graphcheck.check.schedules.screen import Screen
from graphcheck.check.schedules.step_call import SteppedPart
from graphcheck.check.schedules.texts import OwnTexts, Rereading
from graphcheck.check.totals.ledger import badness
from graphcheck.errors import InputError, ProviderCrash, first_line
from graphcheck.interface import hidden_state
from graphcheck.interface.assignments import Inputs
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.state_links import StateLinks
from graphcheck.loading.subject import Sample
from graphcheck.reference.model import SHORT_LIST, Case, Item, label_of
from graphcheck.results import Gap, Output
from graphcheck.tensors.lazy import Outputs
from graphcheck.tensors.metrics import as_real
from graphcheck.verdict import State

_MOST_FAULTY = 4  # samples whose layers are compared once the verdict is settled; most repeat the first
_WORST = 2  # of the others: a fault too small to fail an output is likeliest where the error is largest
_MOST_DRAWN = 4  # samples on which a random output's distribution is tested; each takes hundreds of runs
_SURELY = 16  # times its floor; a measured limit is seldom more than a few
_COLLECT_EVERY = 32  # tapes are cycles that hold their inputs and outputs, and Python counts only objects


class _Held(NamedTuple):
    """A streamed sample whose layers may be compared at the end."""

    badness: float
    sample: Sample


@dataclasses.dataclass
class _Counts:
    """Of the samples so far."""

    checked: int = 0
    differing: int = 0
    faulty: int = 0
    layered: int = 0
    taped: int = 0  # after the first
    undrawn: int = 0  # whose random outputs were passed over


class Samples:
    """The schedule of a model without a state."""

    def __init__(self, check: Check, candidate: Runnable) -> None:
        progress.step(f"running on {candidate.provider}")
        self.check = check
        self._others = check.reference.others()
        self._ahead = list(itertools.islice(self._others, SHORT_LIST))
        self.is_short = len(check.reference.cases) + len(self._ahead) <= SHORT_LIST

        for item in self._ahead:
            if not isinstance(item, Gap):
                index, sample = item
                check.reference.meet(index, sample, check.reference.inputs(sample))

        self._opening = opening.opened(check.reference, candidate, check.options, self._ahead)
        self._first = self._opening.first
        self.candidate = self._first.candidate
        self.counts = _Counts()
        self.listed = [self._first]  # observed, and waiting for their layers
        self.screens: list[Screen] = []  # the first sample's, and the last taped one's, which may be nearer
        self._held: dict[int, _Held] = {}
        self._rereading = Rereading(SteppedPart(check.reference, self.candidate, StateLinks()))
        self._own_texts = OwnTexts(check, self._rereading)

    def turns(self) -> Iterator[Turn]:
        """Yield each sample after the first, and compare the layers of the listed ones after their turns."""
        self._compare_texts(self._first.case.index, self._first.case.sample)
        for case in self.check.reference.cases[1:]:
            yield _SampleTurn(self, case.index, case.sample, case)
            self._compare_texts(case.index, case.sample)
        if self.is_short:
            yield from self._turns_of(self._ahead)
            self._examine_listed()
            return

        self._examine_listed()
        self.screens = [Screen(self._first)]
        progress.step("running the samples")
        with progress.counting(self.check.reference.subject.count, self.counts.checked) as advance:
            for item in self._unlisted():
                yield from self._turns_of([item])
                advance()

    def _turns_of(self, items: list[Item]) -> Iterator[Turn]:
        for item in items:
            if isinstance(item, Gap):
                self.check.log.ledger.lack(item)
            else:
                yield _SampleTurn(self, *item)
                self._compare_texts(*item)

    def _compare_texts(self, index: int, sample: Sample) -> None:
        if not self.check.metrics.wants_texts:
            return
        for (prompt,) in self._rereading.runs([(index, sample)]):
            self._own_texts.prepare(prompt)
            self._own_texts.compare(prompt)

    def _unlisted(self) -> Iterator[Item]:
        """Yield the rest of a long series, and hold on to none of it."""
        while self._ahead:
            yield self._ahead.pop(0)
        yield from self._others

    def _examine_listed(self) -> None:
        """Compare the layers of the observed samples. Observing all first loads the file only once."""
        metrics, beside = self.check.metrics, self.check.beside
        for seen in self.listed:
            metrics.add_examined(seen)
        metrics.require_fit()
        if beside is None:
            self.candidate.close()  # the taps need the memory

        for observed in self.listed:
            seen = metrics.in_place_of_budgets(observed)
            if beside is None or calibrated(seen).is_suspect or tap_shift.loses_much_more(seen, beside):
                seen = examine(seen)
            else:
                seen = calibrated(seen)
            if observed is self._first:
                self._first = seen
            self.check.log.examined.append(self._unless_needed(seen))
            self.counts.checked += 1
            self.counts.layered += 1
            self.counts.faulty += seen.is_faulty
            self.counts.differing += bool(seen.failing or seen.refusal)
        self.listed = []

    def _unless_needed(self, seen: Examination[Runnable]) -> Examination[Runnable]:
        """Return a sample without its layers, unless the report will read them."""
        is_needed = seen.causes or seen.case.index in (0, *self.check.metrics.worst)
        return seen if is_needed else seen.released()

    def with_layers(self, seen: Examination[Runnable]) -> Examination[Runnable]:
        """Return a streamed sample with its layers."""
        self.candidate.close()  # the taps need the memory
        self.counts.layered += 1
        return examine(seen)

    def enter(
        self,
        index: int,
        sample: Sample,
        rows: list[Output],
        states: Iterable[State],
        notices: Iterable[str] = (),
    ) -> None:
        """Enter a streamed sample in the ledger, and hold on to it while it is among the worst."""
        self.counts.checked += 1
        self.counts.differing += not all(row.passed for row in rows)
        named = [dataclasses.replace(row, sample_name=sample.name or None) for row in rows]
        self.check.log.ledger.add(named, states, notices)

        held = self._held | {index: _Held(max(map(badness, rows), default=0.0), sample)}
        by_badness = sorted(held, key=lambda number: -held[number].badness)
        worst = [number for number in by_badness[:_WORST] if held[number].badness]
        wanted = {*worst, *self.check.metrics.worst}
        self._held = {number: kept for number, kept in held.items() if number in wanted}

    def finish(self) -> Ending:
        self._own_texts.finish()
        if not self.is_short:
            self._finish_stream()
        reference = self.check.reference
        causes = list(self._opening.causes)
        gaps = [*reference.subject.gaps, *self._opening.gaps]
        hidden = hidden_state.unshared(reference, self.candidate.interface)
        if isinstance(hidden, Cause):
            causes.append(hidden)
        elif hidden:
            gaps.append(hidden)
        return Ending(causes, gaps, [ProbeStart(reference, self._first, self.check.options)])

    def _finish_stream(self) -> None:
        log, counts = self.check.log, self.counts
        self.candidate.close()
        self.screens = []
        for index, held in self._held.items():
            self._examine_again(index, held.sample)
        log.examined.sort(key=lambda seen: seen.case.index)

        if counts.undrawn:
            why = f"its distribution was tested on {_MOST_DRAWN} samples, as each takes many runs"
            log.ledger.lack(Gap(f"the random output of {counts.undrawn} samples", why))
        checked = f"{counts.checked} samples were checked"
        if counts.differing:
            checked += f", and {counts.differing} of them differ"
        log.notices += [f"{checked}; the layers were compared on {counts.layered}.", *log.ledger.notices]

    def _examine_again(self, index: int, sample: Sample) -> None:
        check = self.check
        try:
            case = opening.recorded(check.reference, self.candidate, index, sample)
        except InputError as error:
            check.log.ledger.lack(opening.gap_for(index, sample, error))
            return
        seen = self.with_layers(
            check.metrics.in_place_of_budgets(observe(case, self.candidate, check.options))
        )
        check.log.examined.append(self._unless_needed(seen))
        for output in seen.outputs.values():
            check.log.ledger.withdraw(output)


class _SampleTurn:
    """One sample after the first. It is also the `Call` that the candidate is fed from."""

    def __init__(self, samples: Samples, index: int, sample: Sample, case: Case | None = None) -> None:
        self._samples = samples
        self._check = samples.check
        self._index = index
        self._listed_case = case
        self._is_listed = samples.is_short or case is not None  # so its layers are compared in any case
        self._seen: Examination[Runnable] | None = None
        self.sample = sample
        self.label = label_of(sample, index)
        self.inputs: Inputs = {}

    def screen(self) -> bool:
        if self._is_listed:
            return False
        try:
            results = self._check.reference.plain(self.sample)
        except Exception as error:
            raise InputError(f"the model raised {first_line(error)}") from error
        self.inputs = self._check.reference.inputs(self.sample)
        self._check.reference.meet(self._index, self.sample, self.inputs)

        observation = self._samples.candidate.observe(self)
        if observation.refusal and isinstance(observation.refusal.error, ProviderCrash):
            raise observation.refusal.error
        if observation.refusal:  # its layers show where
            return False
        try:
            return any(self._passes(screen, results, observation.outputs) for screen in self._samples.screens)
        finally:
            observation.discard()

    def _passes(self, screen: Screen, results: list[np.ndarray], deployed: Outputs) -> bool:
        """Enter the sample, and say so, if a screen can settle it."""
        like, counts, metrics = screen.like, self._samples.counts, self._check.metrics
        values = like.case.tape.outputs
        has_drawn_enough = counts.taped + 1 >= _MOST_DRAWN
        undrawn = [position for position in like.pairs if values[position].random and has_drawn_enough]
        measured = screen.measure(results, deployed, self.inputs, self._index, undrawn)
        if measured is None:
            return False
        for position in undrawn:
            if _one_draw_is_wrong(results[position], deployed[like.pairs[position]].read()):
                return False

        rows = [metrics.excused(output, like.tolerance) for output in measured.values()]
        failing = [row for row in rows if not row.passed]
        surely_fails = like.tolerance.budgeted or any(badness(row) > _SURELY for row in failing)
        if failing and not (surely_fails and counts.faulty >= _MOST_FAULTY):
            return False

        named = {value.name: result for value, result in zip(values, results, strict=True)}
        metrics.add_like(like, self._index, self.sample.name, named, deployed, self.inputs, self.sample.query)
        counts.undrawn += bool(undrawn)
        states = [State.of(row) for row in rows] or [State.IN_DISTRIBUTION]
        self._samples.enter(self._index, self.sample, rows, states)
        return True

    def record(self) -> bool:
        samples, check = self._samples, self._check
        case = self._listed_case or opening.recorded(
            check.reference, samples.candidate, self._index, self.sample
        )
        if opening.is_left_out(case, samples.candidate):
            check.log.ledger.lack(Gap(self.label, "the model was converted for other sizes"))
            return True
        if self._is_listed:
            samples.listed.append(observe(case, samples.candidate, check.options))
            return True

        samples.counts.taped += 1
        if samples.counts.taped % _COLLECT_EVERY == 0:
            gc.collect()
        seen = observe(case, samples.candidate, check.options)
        check.metrics.add_examined(seen)
        self._seen = check.metrics.in_place_of_budgets(calibrated(seen))
        if self._seen.is_suspect and samples.counts.faulty < _MOST_FAULTY:
            return False
        self._enter(self._seen)
        return True

    def find_cause(self) -> None:
        assert self._seen
        counts = self._samples.counts
        seen = self._samples.with_layers(self._seen)
        counts.faulty += seen.is_faulty
        if self._check.log.is_news(seen.causes):
            self._check.log.examined.append(seen)
            counts.checked += 1
            counts.differing += seen.is_faulty
        else:
            self._enter(seen.released())

    def _enter(self, seen: Examination[Runnable]) -> None:
        if not seen.refusal:
            self._samples.screens[1:] = [Screen(seen)]
        seen.observation.discard()
        evidence = seen.evidence
        self._check.log.ledger.lack(*evidence.gaps)
        self._samples.enter(
            self._index, self.sample, list(seen.reported.values()), evidence.states, seen.notices
        )

    def give_up(self, error: InputError) -> None:
        if self._listed_case:  # the user wrote it out, so the call itself is wrong
            raise error
        self._check.log.ledger.lack(opening.gap_for(self._index, self.sample, error))


def _one_draw_is_wrong(expected: np.ndarray, actual: np.ndarray) -> bool:
    """Say whether a random output has another form than the model's, or is not finite."""
    same_form = (expected.shape, expected.dtype.kind) == (actual.shape, actual.dtype.kind)
    return not same_form or not np.isfinite(as_real(actual)).all()
