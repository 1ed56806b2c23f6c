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
from graphcheck.runtime.client import Worker

_LONGEST_OUTCOME = 200  # exporters' errors hold whole programs, in colour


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
    """One call of `fix`."""

    job: Job
    first: Diagnosis  # of the file as it was given or exported
    deadline: float
    name: str  # of the file to write, which the report of a model in steps calls it by
    tried: list[Attempt] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    @property
    def start(self) -> Examination[OnnxCandidate]:
        """The first file on the first sample."""
        return self.first.examined[0]

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def go_on(self, step: str | None = None) -> None:
        """Announce a step of the search, if there is time for it."""
        if self.seconds_left <= 0:
            raise OutOfTime
        if step:
            progress.step(step)

    def note(self, what: str, outcome: str, error: float | None = None) -> None:
        said = textwrap.shorten(
            Text.from_ansi(outcome.splitlines()[0]).plain, _LONGEST_OUTCOME, placeholder=" [...]"
        )
        self.tried.append(Attempt(what, said.removesuffix("."), error))

    def candidate(self, model: ir.Model, like: OnnxCandidate) -> OnnxCandidate:
        """Save a model, and put it in the place of another candidate."""
        return self.opened(surgery.stage(model, self.job.scratch, self.name), like)

    def opened(self, path: Path, like: OnnxCandidate) -> OnnxCandidate:
        """Put a file in the place of another candidate."""
        source = Source.of_file(path, self.job.scratch)
        loaded = source.on(like.loaded.worker, self._options(like), self.job.scratch).loaded
        return dataclasses.replace(like, source=source, loaded=loaded)

    @contextlib.contextmanager
    def trying(self, model: ir.Model, like: OnnxCandidate) -> Iterator[OnnxCandidate]:
        """The same for a file that is not kept."""
        candidate = self.candidate(model, like)
        try:
            yield candidate
        finally:
            discard(candidate)

    def _options(self, like: OnnxCandidate) -> Options:
        return dataclasses.replace(self.job.options, opt_level=like.loaded.opt_level)

    def diagnose(self, candidate: OnnxCandidate) -> Diagnosis:
        """Run `compare` on a candidate's file, in a session like its own."""
        return self.diagnose_on(candidate.source.graph, candidate.loaded.worker, self._options(candidate))

    def diagnose_on(self, graph: Graph, worker: Worker, options: Options) -> Diagnosis:
        job = dataclasses.replace(self.job, options=options, depth="layers")
        candidate = Source(graph, Origin.FOREIGN).on(worker, options, job.scratch)
        with quietly():
            return job.against(Deployment.whole(candidate))


def discard(candidate: OnnxCandidate) -> None:
    """Free the session and the file of an attempt."""
    candidate.close()
    shutil.rmtree(candidate.source.graph.path.parent, ignore_errors=True)  # Windows keeps a mapped file


def quietly() -> contextlib.AbstractContextManager[None]:
    """The steps of a check would drown those of the search."""
    return progress.listening(None)


def worst_error(comparison: Comparison) -> float | None:
    return max((output.error for output in comparison.outputs), default=None)
