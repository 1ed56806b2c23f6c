"""Opens the model itself, or the module that `--against` names, in torch."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from graphcheck.candidates.kind import Kind, SecondRun, Setting
from graphcheck.interface.deployment import Deployment

if TYPE_CHECKING:
    from graphcheck.candidates.torch.candidate import TorchCandidate
    from graphcheck.candidates.torch.opening import Opener
    from graphcheck.check.totals.logbook import Logbook
    from graphcheck.explain.explainer import Explainer


class TorchKind(Kind):
    """For the runtimes `torch` and `inductor`."""

    runs_autograd = True
    _opener: Opener | None = None

    def open(self, setting: Setting) -> dict[str, Deployment[TorchCandidate]]:
        from graphcheck.candidates.torch.opening import Opener

        self._opener = Opener(setting)
        candidate = self._opener.as_asked(setting.options)
        return {candidate.provider: Deployment.whole(candidate)}

    def explainer(self, setting: Setting, *, searches: bool) -> Explainer:
        from graphcheck.candidates.torch.stages import TorchExplainer

        assert self._opener
        return TorchExplainer(self._opener, searches=searches)

    def second_run(
        self, setting: Setting, deployment: Deployment[TorchCandidate], log: Logbook
    ) -> SecondRun | None:
        """A port that was run in a lower precision is checked in its own too."""
        opener, setup = self._opener, deployment.step.setup
        if opener is None or not opener.is_port or not (setup.dtype or setup.tf32):
            return None
        exact = dataclasses.replace(setup, dtype=None, tf32=False)
        return SecondRun(
            "in float32, where a small fault would show",
            dataclasses.replace(setting.options, precision="auto", metric=()),
            open=lambda: Deployment.whole(opener.opened(exact)),
            repeats_the_first=False,
        )

    def at_precision(
        self, setting: Setting, deployment: Deployment[TorchCandidate]
    ) -> Deployment[TorchCandidate]:
        """Here the option also casts the module."""
        assert self._opener
        return Deployment.whole(self._opener.as_asked(setting.options))

    def for_operators(self, *, is_isolated: bool) -> Kind:
        from graphcheck.candidates.torch.operators.kind import OperatorKind

        return OperatorKind(self.options, self.workers, is_isolated=is_isolated)

    def close(self) -> None:
        if self._opener:
            self._opener.close()
