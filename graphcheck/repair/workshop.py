"""What every search needs: files to try, their checks, the clock, and the record of attempts."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import textwrap
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir
from rich.text import Text

from graphcheck import progress
from graphcheck.candidates.onnx.candidate import OnnxCandidate, Source
from graphcheck.check.call.examination import Examination
from graphcheck.graph.file import Graph
from graphcheck.interface.deployment import Deployment
from graphcheck.interface.ports import Origin
from graphcheck.options import Options
from graphcheck.pipeline import Diagnosis, Job
from graphcheck.repair import surgery
from graphcheck.results import Attempt, Change, Comparison
from graphcheck.runtime import providers
from graphcheck.runtime.client import Worker

_LONGEST_OUTCOME = 200  # characters; an exporter's error may hold a whole program, in colour


class OutOfTime(Exception):
    """The user's time limit has passed."""


@dataclass(frozen=True)
class Repaired:
    """A file that passed its proof."""

    path: Path
    comparison: Comparison
    changes: list[Change]


@dataclass
class Workshop:
    """The state of one call of `fix`. Variables of this type are called `shop`."""

    job: Job
    first: Diagnosis  # of the first file, which is the one that was given or exported
    deadline: float  # on the clock of `time.monotonic`
    name: str  # of the file to write; attempts get it too, as the report of a model in steps names its file
    tried: list[Attempt] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    @property
    def first_sample(self) -> Examination[OnnxCandidate]:
        """The first file on the first sample."""
        return self.first.examined[0]

    def cpu_worker(self) -> Worker:
        """Return the CPU provider's worker, and start it if the user named only other providers."""
        return self.job.workers.get(providers.resolve("cpu"))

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
        return self.opened(surgery.save_in_new_folder(model, self.job.scratch, self.name), like)

    def opened(self, path: Path, like: OnnxCandidate) -> OnnxCandidate:
        """Return a file as a candidate that is fed and run like another."""
        source = Source.of_file(path, self.job.scratch)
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

    def diagnose(self, candidate: OnnxCandidate) -> Diagnosis:
        """Run `compare` on a candidate's file, in a session like its own."""
        return self.diagnose_on(candidate.source.graph, candidate.loaded.worker, self._options_of(candidate))

    def diagnose_on(self, graph: Graph, worker: Worker, options: Options) -> Diagnosis:
        """Run `compare` on a graph as on a file that the user gave, but with no search for stages."""
        job = dataclasses.replace(self.job, options=options, depth="layers")
        candidate = Source(graph, Origin.FOREIGN).on(worker, options, job.scratch)
        with quietly():
            return job.against(Deployment.whole(candidate))

    def _options_of(self, candidate: OnnxCandidate) -> Options:
        """Return the user's options, at the level of optimization at which a candidate runs."""
        return dataclasses.replace(self.job.options, opt_level=candidate.loaded.opt_level)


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
