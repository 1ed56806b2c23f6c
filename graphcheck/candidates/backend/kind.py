"""Opens the file that `--against` names, or the model's conversion, on the runtime of a backend."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from graphcheck.backend_registry import Backend
from graphcheck.backends.client import BackendWorker
from graphcheck.candidates.kind import Kind, SecondRun, Setting
from graphcheck.errors import InputError
from graphcheck.interface.deployment import Deployment
from graphcheck.options import Options
from graphcheck.runtime.client import Workers

if TYPE_CHECKING:
    from graphcheck.candidates.backend.candidate import BackendCandidate
    from graphcheck.candidates.backend.opening import FileOpener
    from graphcheck.check.totals.logbook import Logbook
    from graphcheck.explain.explainer import Explainer


class BackendKind(Kind):
    """One kind for all backends, which differ only in their drivers."""

    def __init__(self, options: Options, workers: Workers, backend: Backend) -> None:
        super().__init__(options, workers)
        self._worker = BackendWorker.among(workers, backend, options.runtime_python, options.device)
        self._opener: FileOpener | None = None
        self._locates = True
        if options.against is None:
            if not backend.converts:
                cause = f"graphcheck has no converter for {backend.title}."
                raise InputError(cause, "name a file with --against.")
            self._worker.expect_conversion()

    def open(self, setting: Setting) -> dict[str, Deployment[BackendCandidate]]:
        from graphcheck.candidates.backend.opening import FileOpener

        self._opener = FileOpener(setting, self._worker, locates=self._locates)
        candidate = self._opener.as_asked()
        return {candidate.provider: Deployment.whole(candidate)}

    def converted_file(self, deployment: Deployment[BackendCandidate]) -> Path:
        return deployment.step.file.path

    def for_operators(self, *, is_isolated: bool) -> Kind:
        self._locates = False  # a case is one call, and has no module or line of the user's
        return self

    def explainer(self, setting: Setting, *, searches: bool) -> Explainer:
        from graphcheck.candidates.backend.stages import BackendExplainer

        assert self._opener
        return BackendExplainer(self._opener, setting.reference.subject, searches=searches)

    def second_run(
        self, setting: Setting, deployment: Deployment[BackendCandidate], log: Logbook
    ) -> SecondRun | None:
        """A file that its runtime computes in fewer bits than it declares is checked in its own too."""
        opener, candidate, backend = self._opener, deployment.step, self._worker.backend
        can_reload = backend.plain_kernels is not None and not backend.plain_by_conversion
        if opener is None or not can_reload or not candidate.arithmetic.computed.lossy:
            return None
        return SecondRun(
            f"{backend.plain_kernels}, where a small fault would show",
            dataclasses.replace(setting.options, precision="auto", metric=()),
            open=lambda: Deployment.whole(opener.on_plain_kernels(candidate)),
            repeats_the_first=False,
        )
