"""Opens packs of single operators in torch."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from graphcheck.candidates.kind import FailedCall, Setting
from graphcheck.candidates.torch.candidate import TorchCandidate
from graphcheck.candidates.torch.kind import TorchKind
from graphcheck.candidates.torch.opening import Opener
from graphcheck.candidates.torch.operators import script
from graphcheck.candidates.torch.operators.executor import OperatorPlacement
from graphcheck.candidates.torch.process import ExecutorProcess
from graphcheck.candidates.torch.setup import Setup
from graphcheck.interface.deployment import Deployment
from graphcheck.options import Options
from graphcheck.runtime.client import Workers


class OperatorKind(TorchKind):
    """Each case has dtypes of its own, so `--precision` casts nothing here: it says what is accepted."""

    def __init__(self, options: Options, workers: Workers, *, is_isolated: bool) -> None:
        super().__init__(options, workers)
        self._is_isolated = is_isolated
        self._setup = Setup(
            device=options.device or "cpu",
            tf32=options.precision == "tf32",
            compiled=options.runtime == "inductor",
        )

    def open(self, setting: Setting) -> dict[str, Deployment[TorchCandidate]]:
        # A fork for each pack would start the device, or the compiler, each time. And a process that has a
        # device cannot run autograd in a fork, once its reference has run autograd.
        self._opener = _PackOpener(setting, forks=not self._is_isolated)
        candidate = self._opener.opened(self._setup)
        return {candidate.provider: Deployment.whole(candidate)}

    @property
    def only_stage(self) -> str | None:
        if self._setup.is_on_the_cpu:
            return "compiler" if self._setup.compiled else None
        return None if self._setup.compiled else "device"

    def write_script(self, call: FailedCall, home: Path) -> Path | None:
        return script.write(call, self._setup, home)


class _PackOpener(Opener):
    def __init__(self, setting: Setting, *, forks: bool) -> None:
        super().__init__(setting)
        self._forks = forks

    def _process(self, setup: Setup) -> ExecutorProcess:
        usual = self._placement(setup)
        fields = {field.name: getattr(usual, field.name) for field in dataclasses.fields(usual)}
        return ExecutorProcess(OperatorPlacement(**fields), forks=self._forks)
