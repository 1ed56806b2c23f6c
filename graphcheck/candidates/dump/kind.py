"""Opens the dump that the options name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphcheck import dumps
from graphcheck.candidates.kind import Kind, Setting
from graphcheck.errors import InputError
from graphcheck.options import Options
from graphcheck.runtime.client import Workers

if TYPE_CHECKING:
    from graphcheck.candidates.dump.candidate import DumpCandidate
    from graphcheck.check.schedules.schedule import Check, Schedule
    from graphcheck.interface.deployment import Deployment


class DumpKind(Kind):
    """It lists the dump at once, so that a broken one is refused before the model loads."""

    def __init__(self, options: Options, workers: Workers) -> None:
        super().__init__(options, workers)
        assert options.dump is not None
        self.dump = dumps.open_dump(options.dump)
        if options.onnx is not None and self.dump.arranged:  # else the file is what gives the dump its shapes
            raise InputError("--onnx and --dump both name the thing to check.", "give one of them.")

    def open(self, setting: Setting) -> dict[str, Deployment[DumpCandidate]]:
        from graphcheck.candidates.dump.candidate import DumpCandidate
        from graphcheck.interface.deployment import Deployment

        return {"dump": Deployment.whole(DumpCandidate(self.dump, setting.options))}

    def schedules(self, check: Check, deployment: Deployment[DumpCandidate]) -> list[Schedule]:
        from graphcheck.candidates.dump.schedule import DumpedRuns

        return [DumpedRuns(check, deployment.step)]
