"""What every search needs: files to try, their checks, the clock, and the record of attempts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import shutil
import textwrap
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
from rich.text import Text

from graphcheck import progress
from graphcheck.candidates.onnx.candidate import OnnxCandidate, Source
from graphcheck.check.call.examination import Examination
from graphcheck.check.schedules.generating import Generation
from graphcheck.check.schedules.schedule import Check
from graphcheck.check.schedules.step_call import Script
from graphcheck.check.schedules.steps import Steps
from graphcheck.check.totals.metrics import Metrics
from graphcheck.graph.file import Graph
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.deployment import Deployment
from graphcheck.interface.ports import Origin
from graphcheck.options import Options
from graphcheck.pipeline import Diagnosis, Job
from graphcheck.reference.model import Case, Reference
from graphcheck.repair import surgery
from graphcheck.repair.destinations import Room
from graphcheck.results import Attempt, Change, Comparison
from graphcheck.runtime import providers
from graphcheck.runtime.client import Worker

_LONGEST_OUTCOME = 200  # characters; an exporter's error may hold a whole program, in colour


class OutOfTime(Exception):
    """The user's time limit has passed."""


# The files of one model, each on a provider. Most have one. A file's *part* is its position in `parts`.
Files = Deployment[OnnxCandidate]


@dataclass(frozen=True)
class Checked(Diagnosis):
    """A diagnosis, with the files that it is of."""

    files: Files


@dataclass(frozen=True)
class Repaired:
    """Files that passed their proof."""

    files: Files
    comparison: Comparison
    changes: list[Change]


@dataclass
class Workshop:
    """The state of one call of `fix`. Variables of this type are called `shop`."""

    job: Job
    first: Checked  # of the first file, which is the one that was given or exported
    deadline: float  # on the clock of `time.monotonic`
    room: Room
    tried: list[Attempt] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # holds whatever the outcome is
    remedies: list[str] = field(default_factory=list)  # what the user can do where a search has failed

    @property
    def first_sample(self) -> Examination[OnnxCandidate]:
        """The first file on the first sample; of a model in steps, its first call."""
        return self.first.examined[0]

    @functools.cached_property
    def script(self) -> Script | None:
        """How the first files go from step to step; None if each sample is one call."""
        if self.first_sample.case.step is None:
            return None
        job = self.job
        check = Check(job.reference, job.options, Metrics(job.options.metric))
        (steps,) = job.kind.schedules(check, self.first.files)
        assert isinstance(steps, Steps)
        return steps.script

    def part_of(self, candidate: Runnable) -> int:
        """Return which of the model's files a candidate is, or stands in for."""
        return self.part_named(candidate.interface.part)

    def part_named(self, file_name: str | None) -> int:
        """Return the same for the name of a file. Only a model in several files keeps its names."""
        names = [part.interface.part for part in self.first.files.parts]
        return names.index(file_name) if len(names) > 1 else 0

    def reference_of(self, case: Case) -> Reference:
        """Return the reference that a case is a call of: the model's, or else its encoder's."""
        encoder = self.first.files.encoder
        if encoder is None or case.file != encoder.interface.part:
            return self.job.reference
        assert isinstance(self.script, Generation) and self.script.encoder
        return self.script.encoder.reference

    def replacing(self, files: Files, candidates: Iterable[OnnxCandidate]) -> Files:
        """Return a model's files with these candidates in the place of their parts."""
        by_part = {self.part_of(candidate): candidate for candidate in candidates}
        return files.map(lambda file: by_part.get(self.part_of(file), file))

    def cpu_worker(self) -> Worker:
        """Return the CPU provider's worker, and start it if the user named only other providers."""
        return self.job.workers.get(providers.plain_cpu(self.job.options))

    # The clock and the record.

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def check_time(self, step: str | None = None) -> None:
        """Raise `OutOfTime` if the time is up, and else announce a step of the search, if one is given."""
        if self.seconds_left <= 0:
            raise OutOfTime
        if step:
            progress.step(step)

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Keep the time that the block takes from counting against the limit."""
        seconds_left = self.seconds_left
        yield
        self.deadline = time.monotonic() + seconds_left

    def note(self, what: str, outcome: str, error: float | None = None) -> None:
        """Record an attempt, with its outcome cut to one short line of plain text."""
        line = Text.from_ansi(outcome.splitlines()[0]).plain
        line = textwrap.shorten(line, _LONGEST_OUTCOME, placeholder=" [...]")
        self.tried.append(Attempt(what, line.removesuffix("."), error))

    # Files to try.

    def candidate(self, model: ir.Model, like: OnnxCandidate) -> OnnxCandidate:
        """Save a model, and return it as a candidate that is fed and run like another."""
        # It has the name that it would be written under, as the report of a model in steps names its file.
        name = self.room.destination.file_name or like.source.graph.path.name
        path = surgery.save_in_new_folder(model, self.job.scratch, name)
        source = Source.of_file(path, self.job.scratch, self.room.destination.file_name or like.source.part)
        loaded = source.on(like.loaded.worker, self._options_of(like), self.job.scratch).loaded
        return dataclasses.replace(like, source=source, loaded=loaded)

    @contextlib.contextmanager
    def trying(self, model: ir.Model, like: OnnxCandidate) -> Iterator[OnnxCandidate]:
        """Give the block a model as a candidate like another, and delete its file afterwards."""
        candidate = self.candidate(model, like)
        try:
            yield candidate
        finally:
            discard(candidate)

    # Their checks.

    def diagnose(self, files: Files) -> Checked:
        """Run `compare` on some files, in sessions like their own."""
        return self.diagnose_on(files, files.step.loaded.worker, self._options_of(files.step))

    def diagnose_on(self, files: Files, worker: Worker, options: Options) -> Checked:
        """Run `compare` on some files as if the user gave them, but with no search for stages."""
        job = dataclasses.replace(self.job, options=options, depth="layers")

        def as_given(file: OnnxCandidate) -> OnnxCandidate:
            return Source(file.source.graph, Origin.FOREIGN).on(worker, options, job.scratch)

        with quietly():
            return checked(job, dataclasses.replace(files.map(as_given), others=(), name=None))

    def _options_of(self, candidate: OnnxCandidate) -> Options:
        """Return the user's options, at the level of optimization at which a candidate runs."""
        return dataclasses.replace(self.job.options, opt_level=candidate.loaded.opt_level)


def checked(job: Job, files: Files) -> Checked:
    """Run `compare` on some files."""
    return Checked(**vars(job.against(files)), files=files)


def graphs_of(files: Files) -> list[Graph]:
    return [file.source.graph for file in files.parts]


def paths_of(files: Files) -> list[Path]:
    return [graph.path for graph in graphs_of(files)]


def discard(candidate: OnnxCandidate) -> None:
    """Free the session and the file of an attempt."""
    candidate.close()
    shutil.rmtree(candidate.source.graph.path.parent, ignore_errors=True)  # Windows keeps a mapped file


def quietly() -> contextlib.AbstractContextManager[None]:
    """Silence the progress of a check, whose steps would drown those of the search."""
    return progress.listening(None)


def worst_error(comparison: Comparison) -> float | None:
    """Return the largest error among a report's outputs; None if it has none."""
    return max((output.error for output in comparison.outputs), default=None)
