"""Sessions of onnxruntime in this process: on the CPU, and with no optimization, to serve as a reference."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from graphcheck import time_limits
from graphcheck.errors import InputError
from graphcheck.options import Options
from graphcheck.runtime import default_build, providers
from graphcheck.runtime.messages import tidy

_LOG_ONLY_FATAL = 4

_libraries: ContextVar[tuple[str, ...]] = ContextVar("libraries", default=())


@contextlib.contextmanager
def with_custom_ops(options: Options) -> Iterator[None]:
    """Give each `Sessions` that is made inside the block the libraries of `--custom-ops`."""
    token = _libraries.set(providers.libraries_of(options))
    try:
        yield
    finally:
        _libraries.reset(token)


class Sessions:
    """Opens graphs with one set of `settings`, which its owner may adjust."""

    def __init__(self) -> None:
        onnxruntime = default_build.imported()
        self.settings = onnxruntime.SessionOptions()
        self._open = onnxruntime.InferenceSession
        self.settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.settings.log_severity_level = _LOG_ONLY_FATAL
        for library in _libraries.get():
            try:
                self.settings.register_custom_ops_library(library)
            except Exception as error:  # onnxruntime's errors have no common base
                raise InputError(
                    f"--custom-ops {library} does not load: {tidy(str(error))}.",
                    f"give a library of custom operators for onnxruntime {onnxruntime.__version__}.",
                ) from error

    def open(self, model: str | bytes) -> Any:
        """Return an `InferenceSession` of a path or a serialized model."""
        return self._open(model, self.settings, providers=[providers.CPU])


def run_limited(session: Any, names: list[str] | None, feeds: Any, what: str) -> list[Any]:
    """Run a session within the time limits, of which no alarm would tell it. `what` names its graph."""
    import onnxruntime

    settings = onnxruntime.RunOptions()
    with time_limits.running(f"{what} did not finish", is_plain=True):
        timer = threading.Timer(time_limits.seconds_left() or 0, setattr, (settings, "terminate", True))
        timer.daemon = True
        timer.start()
        try:
            return session.run(names, feeds, settings)
        finally:
            timer.cancel()
            time_limits.check()
