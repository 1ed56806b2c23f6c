"""Gives the driver the runs that a dump holds, in place of the model's samples."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from graphcheck import progress
from graphcheck.candidates.dump import examining
from graphcheck.candidates.dump.candidate import DumpCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import accounted
from graphcheck.check.schedules.schedule import Check, Ending, Turn
from graphcheck.dumps import open_dump
from graphcheck.errors import InputError
from graphcheck.reference.model import SHORT_LIST
from graphcheck.results import Gap


class DumpedRuns:
    """The schedule of a dump. A run's layers are what shows its outputs, so each has them compared."""

    def __init__(self, check: Check, candidate: DumpCandidate) -> None:
        self.check = check
        self.candidate = dataclasses.replace(candidate, in_series=bool(candidate.dump.samples))
        self.aligned: list[Examination[DumpCandidate]] = []
        self.gaps: list[Gap] = []

    def turns(self) -> Iterator[Turn]:
        progress.step(f"reading {self.candidate.label}")
        yield _RunTurn(self, self.candidate)

        later_runs = self.candidate.dump.samples
        for run in later_runs[: SHORT_LIST - 1]:
            try:
                dump = open_dump(run.path)
            except InputError as error:
                self.gaps.append(Gap(run.path, error.clause))
            else:
                yield _RunTurn(self, dataclasses.replace(self.candidate, dump=dump))
        left = later_runs[SHORT_LIST - 1 :]
        if left:
            what = f"{left[0].path} and on, {len(left)} in all"
            self.gaps.append(Gap(what, f"a run checks {SHORT_LIST} samples of a dump"))

    def finish(self) -> Ending:
        metrics = self.check.metrics
        for seen in self.aligned:
            metrics.add_examined(seen)
        self.check.log.examined += [accounted(metrics.in_place_of_budgets(seen)) for seen in self.aligned]
        return Ending(gaps=[*self.gaps, *self.check.reference.subject.gaps, *self._not_dumped()])

    def _not_dumped(self) -> list[Gap]:
        """Return a gap for the samples and steps that were given or asked for, and that the dump lacks."""
        subject, options = self.check.reference.subject, self.check.options
        count = len(self.aligned)
        why = (
            f"the dump holds {count} runs of the model" if count > 1 else "a dump holds one run of the model"
        )
        gaps = []
        asks_for_more = (options.samples or 1) > count
        if asks_for_more:
            gaps.append(Gap("--samples", why))
        if (options.steps or 1) > 1:
            gaps.append(Gap("--steps", why))
        if subject.more and not asks_for_more:
            streamed_and_dumped = max(count - len(subject.samples), 0)
            if next(itertools.islice(subject.more(), streamed_and_dumped, None), None):
                gaps.append(Gap("the other samples", why))
        return gaps


class _RunTurn:
    """One run of a dump."""

    def __init__(self, runs: DumpedRuns, candidate: DumpCandidate) -> None:
        self._runs = runs
        self._candidate = candidate

    def screen(self) -> bool:
        return False

    def record(self) -> bool:
        return False

    def find_cause(self) -> None:
        self._runs.aligned.append(examining.aligned_run(self._runs.check.reference, self._candidate))

    def give_up(self, error: InputError) -> None:
        if not self._runs.aligned:
            raise error
        self._runs.gaps.append(Gap(str(self._candidate.dump.path), error.clause))
