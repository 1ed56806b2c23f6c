"""The parent's side of a backend's worker: it starts the process, and turns its failures into errors."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphcheck import disk, time_limits
from graphcheck.backend_registry import Backend
from graphcheck.backends.driver import NoDevice
from graphcheck.errors import InputError, KernelCrash, ProviderCrash, ProviderError
from graphcheck.files import StrPath
from graphcheck.runtime import messages
from graphcheck.runtime.client import Workers
from graphcheck.runtime.environments import Environment
from graphcheck.runtime.process import Died, Faulted, Process, Refused
from graphcheck.runtime.providers import interpreter

_SCRIPT = Path(__file__).with_name("worker.py")
_START_SECONDS = 300
_LOG_LINES = 3
_LONGEST_LINE = 400  # characters; a converter's message may go on to print a whole graph
_TORCHS_TRACE = re.compile(r"While executing %|Original traceback:")  # what torch.fx adds to an error


class DriverError(ProviderError):
    """A driver raised an exception, and its process lives."""

    def __init__(self, cause: str, next_step: str = "", *, refusal: Refused | None = None) -> None:
        super().__init__(cause, next_step)
        self.kind = refusal.kind if refusal else ""  # the name of that exception's class
        self.message = str(refusal or "")  # whole, where the cause has only its start


def environment_of(backend: Backend) -> Environment:
    """Return where `providers install` puts a backend."""
    return Environment("runtime-" + re.sub(r"\W", "", backend.title.lower()), extends_the_users=True)


class BackendWorker:
    """One backend's process. It starts loading at once, and starts again after a crash.

    Unless an interpreter is named, it tries the user's own packages, and then what `providers install` made.
    """

    def __init__(self, backend: Backend, python: StrPath | None, device: str | None) -> None:
        self.backend = backend
        self.device = device
        self._python = None if python is None else interpreter(python, "--runtime-python")
        self._is_closed = False
        self._imports = ["start"]  # the requests that every new process begins with
        self._start()

    @classmethod
    def among(
        cls, workers: Workers, backend: Backend, python: StrPath | None, device: str | None
    ) -> BackendWorker:
        """Return the pool's worker for a backend, without waiting for it to load."""
        return workers.held((backend, str(python), device), lambda: cls(backend, python, device))

    def _start(self) -> None:
        packages = ("graphcheck", self.backend.driver.partition(":")[0].partition(".")[0])
        folders = {package: _folder_of(package) for package in packages}
        description = {"driver": self.backend.driver, "device": self.device, "folders": folders}
        python = self._python or sys.executable
        try:
            self._process = Process(python, json.dumps(description), script=_SCRIPT)
        except OSError as error:
            cause = f"Cannot start {python}: {error.strerror}."
            raise InputError(cause, "give --runtime-python a Python interpreter.") from error
        self._answers: dict[str, Any] = {}  # to those requests, or else their errors
        for request in self._imports:
            self._process.send(request)

    def expect_conversion(self) -> None:
        """Have the converter imported, without waiting for it."""
        if "import_converter" not in self._imports:
            self._imports.append("import_converter")
            self._process.send("import_converter")

    @property
    def version(self) -> str:
        """The runtime's."""
        return self._answer_to("start")

    @property
    def converter_versions(self) -> Mapping[str, str]:
        """Those of the converter's libraries."""
        self.require_converter()
        return self._answers["import_converter"]

    def require_runtime(self) -> None:
        """Wait until the runtime has loaded, or raise `ProviderError` with how to get it."""
        self._answer_to("start")

    def require_converter(self) -> None:
        """Likewise for its converter."""
        self.expect_conversion()
        self._answer_to("import_converter")

    def _answer_to(self, request: str) -> Any:
        has_crashed_since = "start" in self._answers and not self._process.alive
        if has_crashed_since and not any(isinstance(each, Exception) for each in self._answers.values()):
            self._process.stop()
            self._start()
        for awaited in self._imports[: self._imports.index(request) + 1]:
            if awaited not in self._answers:
                self._answers[awaited] = self._imported(awaited)
            if isinstance(self._answers[awaited], Exception):
                if self._turn_to_installed():
                    return self._answer_to(request)
                raise self._answers[awaited]
        return self._answers[request]

    def _turn_to_installed(self) -> bool:
        """Start again in graphcheck's own environment for the backend. Return False if there is none."""
        installed = environment_of(self.backend).python
        if self._python or self._is_closed or installed is None:
            return False
        self._process.stop()
        self._python = installed
        self._start()
        return True

    def _imported(self, request: str) -> Any:
        """Return the reply to an import, or the error to raise for it."""
        backend = self.backend
        what = backend.title if request == "start" else f"The converter of {backend.title}"
        where = f" in {self._python}" if self._python else ""
        remedy = f"run `{backend.install}`, or name an interpreter that has it with --runtime-python."
        if self._python and self._python == environment_of(backend).python:
            remedy = f"delete {environment_of(backend).folder}, and {remedy}"
        try:
            return self._process.receive(_START_SECONDS)
        except Died as death:
            return ProviderCrash(f"{what}{where} {death} while loading.{self._said()}", remedy)
        except Refused as refusal:
            if refusal.kind == NoDevice.__name__:
                cause = f"{backend.title} has no device {self.device}: {_clause(refusal)}."
                return DriverError(cause, "name another with --device, or leave it out.", refusal=refusal)
            return DriverError(
                f"{what} is not available{where}: {_clause(refusal)}.", remedy, refusal=refusal
            )

    def call(self, task: str, method: str, /, **arguments: Any) -> Any:
        """Return the result of a request. The `task` completes "could not ..."."""
        self.require_runtime()
        for request in self._imports:  # their replies come first
            if request not in self._answers:
                self._answers[request] = self._imported(request)

        title = self.backend.title
        self._process.mark_log()
        self._process.send(method, **arguments)
        try:
            with _time_limit(f"{title} did not {task}", method):
                return self._process.receive()
        except Died as death:
            crash = KernelCrash if isinstance(death, Faulted) else ProviderCrash
            cause = f"The process for {title} {death} while trying to {task}.{self._said()}"
            raise crash(cause, f"report the crash to the makers of {title}.") from None
        except Refused as refusal:
            disk.raise_if_full(str(refusal))
            cause = f"{title} could not {task}: {_clause(refusal)}."
            if messages.is_out_of_memory(str(refusal)):
                self._process.stop()
                raise ProviderCrash(cause, "free some memory, or use smaller inputs.") from None
            advice = f"try another version of {title}, or another --runtime."
            raise DriverError(cause, advice, refusal=refusal) from None

    @property
    def is_alive(self) -> bool:
        return self._process.alive

    def _said(self) -> str:
        lines = list(dict.fromkeys(self._process.log()))
        return "".join(f"\n  {line[:_LONGEST_LINE]}" for line in lines[-_LOG_LINES:])

    def close(self) -> None:
        """End the process."""
        self._is_closed = True
        self._answers["start"] = ProviderError(f"The process for {self.backend.title} has been closed.")
        self._process.stop()


def _time_limit(what: str, method: str) -> contextlib.AbstractContextManager[None]:
    if method == "convert":  # as an export, it has none
        return contextlib.nullcontext()
    if method in ("run", "tap", "run_script"):
        return time_limits.running(what, is_plain=False)
    return time_limits.loading(what)


def _folder_of(package: str) -> str:
    """Return the entry of the import path in which a top-level package or module lies."""
    spec = importlib.util.find_spec(package)
    assert spec is not None
    locations = list(spec.submodule_search_locations or ())
    return os.path.dirname(locations[0] if locations else str(spec.origin))


def _clause(refusal: Refused) -> str:
    """Return the start of a driver's message, on one line."""
    text = " ".join(_TORCHS_TRACE.split(str(refusal))[0].split())
    return text[:_LONGEST_LINE].rstrip(".") + ("..." if len(text) > _LONGEST_LINE else "")
