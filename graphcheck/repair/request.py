"""What a call of `fix` asks for. One that cannot succeed is refused before torch is imported."""

from __future__ import annotations

import contextlib
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path

from graphcheck import time_limits
from graphcheck.errors import InputError, TimedOut
from graphcheck.graph import writing
from graphcheck.loading import specs
from graphcheck.options import ONNXRUNTIME, Options

SECONDS = 600  # the time limit of a search, unless the user gives another
MEGABYTE = 10**6
# A step that is under way when the search's time is up, such as a proof, is given so many times as long as
# the search or the first comparison, and at least so many seconds.
_TIMES_TO_FINISH = 2
_LEAST_SECONDS_TO_FINISH = 30
_LEAST_SECONDS_FOR_A_RUN = 5


@dataclass(frozen=True)
class FixRequest:
    """The options that `fix` has beside those of `compare`."""

    out: Path
    seconds: float = SECONDS
    max_size: float | None = None  # in megabytes, of all that is written

    def last_moment(self, first_comparison_seconds: float) -> time_limits.Deadline:
        """Return when a search that begins now is stopped, even in a step that never asks the time."""
        longest = max(self.seconds, first_comparison_seconds)
        to_finish = max(_TIMES_TO_FINISH * longest, _LEAST_SECONDS_TO_FINISH)
        error = TimedOut("The search was stopped.", "give a longer --time-limit.")
        return time_limits.Deadline(time.monotonic() + self.seconds + to_finish, error)

    def limiting_runs(self, options: Options) -> contextlib.AbstractContextManager[None]:
        """Give no run of a file inside the block longer than the whole search has."""
        return time_limits.for_runs(options.timeout, time_limit=max(self.seconds, _LEAST_SECONDS_FOR_A_RUN))

    def check(self, model: object, options: Options) -> None:
        """Raise an `InputError` if there is no graph to repair, or no time, room or place for the result."""
        if options.dump is not None:
            raise InputError(
                "A dump holds no graph to repair.", "give the ONNX file that it was made from with --onnx."
            )
        # `Options` moves an ONNX file from `against` to `onnx`, so what is left there is another model.
        if options.runtime != ONNXRUNTIME or options.against is not None:
            raise InputError("fix repairs ONNX files alone.", "run compare, which names the line to change.")
        if options.save is not None:
            raise InputError("fix writes its result to `out`.", "leave `save` out.")
        if not 0 < self.seconds < math.inf:
            raise InputError(
                f"time_limit cannot be {self.seconds}.", "give a number of seconds, more than zero."
            )
        if self.max_size is not None and not 0 < self.max_size < math.inf:
            raise InputError(
                f"max_size cannot be {self.max_size}.", "give a number of megabytes, more than zero."
            )

        reference = _onnx_file_of(model)
        # A file on the hub, or one in a folder, is checked later, when its path is known.
        if options.onnx is None or Path(options.onnx).is_file():
            given = Path(options.onnx) if options.onnx else reference
            writing.check_destination(self.out, given)
        if reference and reference.is_file():
            writing.check_weights_survive(self.out, reference)
            if self.out.resolve() in reference.resolve().parents:
                raise InputError(
                    f"{self.out} holds {reference}, an input of this call.", "choose another name."
                )


def _onnx_file_of(model: object) -> Path | None:
    """Return the path of a MODEL that is itself an ONNX file; None for any other."""
    if not isinstance(model, str | os.PathLike):
        return None
    spec = os.fspath(model)
    if not spec.lower().endswith(".onnx"):
        return None
    path, _ = specs.file_of(spec)
    return path
