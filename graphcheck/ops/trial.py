"""Takes one pack through a kind of candidate, and says at which step it failed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphcheck import disk, pipeline
from graphcheck.candidates.kind import Kind, NothingToRun
from graphcheck.errors import ExportError, ProviderCrash, ProviderError, RunError
from graphcheck.interface.candidate import Description
from graphcheck.ops import judge, model, pack
from graphcheck.ops.pack import Ready
from graphcheck.options import Options
from graphcheck.tensors.lazy import Outputs


class NoResult(ProviderError):
    """A runtime answered that it will not run a pack."""

    def __init__(self, outcome: str, error: RunError) -> None:
        super().__init__(error.cause, error.next_step)
        self.outcome = outcome  # of a call that gets this answer alone


class PackRun(NamedTuple):
    """A pack that has run."""

    outputs: judge.PackOutputs
    description: Description


@contextlib.contextmanager
def running(members: Sequence[Ready], kind: Kind, options: Options) -> Iterator[PackRun]:
    """Open and run a pack, whose outputs can be read in the block. Raises `NoResult` or a breakdown."""
    with disk.scratch_folder() as scratch, contextlib.closing(kind):
        job = pipeline.Job.of(pack.subject_of(members), options, kind, scratch, "outputs")
        with _failing_as(model.REFUSED):
            (deployment,) = kind.open(job).values()
        with _failing_as(model.REJECTED):
            diagnosis = job.against(deployment)
        seen = diagnosis.examined[0]
        measured = judge.all_outputs(diagnosis.comparison, members)

        def in_order(outputs: Outputs) -> list[judge.Readable]:
            return [outputs[seen.pairs[position]] for position in range(len(measured))]

        @functools.cache
        def again() -> list[judge.Readable]:
            return in_order(seen.candidate.observe(seen.case).required())

        precision = seen.tolerance.everywhere
        with contextlib.closing(seen.candidate):
            outputs = judge.PackOutputs(measured, in_order(seen.deployed), again, precision)
            yield PackRun(outputs, seen.candidate.describe())


@contextlib.contextmanager
def _failing_as(outcome: str) -> Iterator[None]:
    try:
        yield
    except ProviderCrash:
        raise
    except NothingToRun as error:
        raise NoResult(model.FOLDED, error) from None
    except ExportError as error:
        raise NoResult(model.EXPORT_FAILED, error) from None
    except ProviderError as error:
        raise NoResult(outcome, error) from None
