"""Runs ONNX graphs on a provider in another process, so that a crash is a report."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
import threading
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from graphcheck import disk, time_limits
from graphcheck.errors import GraphcheckError, InputError, KernelCrash, ProviderCrash, ProviderError
from graphcheck.files import StrPath
from graphcheck.runtime import default_build, inlining, installing, messages
from graphcheck.runtime.messages import tidy
from graphcheck.runtime.process import Died, Faulted, Process, Refused
from graphcheck.runtime.providers import CPU, Provider
from graphcheck.runtime.tensor_files import TensorFile, from_record, to_record

__all__ = ["Placed", "Session", "TensorFile", "Worker", "Workers"]

_AnyWorker = TypeVar("_AnyWorker")

_START_SECONDS = 300
_LOG_LINES = 3
_MISSING_LIBRARY = re.compile(r"with error: (\S+): cannot open shared object")
_TOO_NEW = re.compile(r"Unsupported model IR version|till opset \d+")


class Placed(NamedTuple):
    """Who runs a node. Before onnxruntime 1.24, nodes have no names here if one provider runs them all."""

    provider: str
    node: str
    op_type: str


class Worker:
    """One provider's process. It starts loading at once, and starts again after a crash.

    Unless an interpreter is named, it tries the user's own build, and then what `providers install` made.
    """

    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self._lock = threading.RLock()
        self._keys = itertools.count()
        self._inlined = False
        self.is_closed = False
        self.head_start: tuple[object, Future[Session]] | None = None  # see `head_start.py`
        self.python = provider.python  # None while that is this process's own
        self._passed_over: str | None = None  # why the user's build was, if it does have the provider
        self._start()

    def _start(self) -> None:
        python = self.python or sys.executable
        self._fetched_build = None if self.python else default_build.provide()
        try:
            self._process = Process(python, self.provider.describe(self._fetched_build))
        except OSError as error:
            raise InputError(
                f"Cannot start {python}: {error.strerror}.", "give --ep-python a Python interpreter."
            ) from error
        self._facts: dict[str, Any] = {}
        self._failure: GraphcheckError | None = None
        self.is_missing = False  # `check` has found that this onnxruntime has no such provider
        for request in ("builds", "start", "load"):
            self._process.send(request)

    def check(self) -> None:
        """Wait until the provider has loaded, or raise `ProviderError` with how to get it."""
        with self._lock:
            if self._facts and not self._failure and not self._process.alive:
                self._process.stop()
                self._start()
            if not self._facts and not self._failure:
                self._failure = self._greet()
                if self._failure and self._turn_to_installed(self._failure):
                    self._failure = self._greet()
            if self._failure:
                raise type(self._failure)(self._failure.cause, self._failure.next_step)

    def _turn_to_installed(self, failure: GraphcheckError) -> bool:
        """Start again in graphcheck's own environment for the provider. Return False if there is none."""
        environment = self.provider.entry.environment
        if self.python or self.is_closed or environment is None or environment.python is None:
            return False
        self._passed_over = None if self.is_missing else failure.cause.splitlines()[0]
        self._process.stop()
        self.python = environment.python
        self._start()
        return True

    def _greet(self) -> GraphcheckError | None:
        provider = self.provider
        where = f" in {self.python}" if self.python else ""
        try:
            self._facts["builds"] = self._process.receive(_START_SECONDS)
            self._facts["version"] = self._process.receive(_START_SECONDS)
            self._facts |= self._process.receive(_START_SECONDS)
        except Died as death:
            cause = f"The process for {provider.name}{where} {death} while loading.{self._said()}"
            return ProviderCrash(cause, self._remedy(""))
        except Refused as refusal:
            if refusal.kind == "LibraryError":
                return InputError(
                    f"--custom-ops {tidy(str(refusal))}.",
                    f"give a library of custom operators for onnxruntime {self._facts['version']}.",
                )
            self.is_missing = refusal.kind == "NotInBuildError"
            cause = f"{provider.name} is not available{where}: {tidy(str(refusal))}.{self._said()}"
            return ProviderError(cause, self._remedy(cause))
        return None

    def _remedy(self, cause: str) -> str:
        provider, imports = self.provider, "version" in self._facts
        python = self.python or sys.executable
        if repair := installing.repair(self._facts.get("builds", {}), python, imports=imports):
            return repair
        if not imports:
            return f"install numpy and onnxruntime there, so that `{python} -c 'import onnxruntime'` works."
        if library := _MISSING_LIBRARY.search(cause):
            if library[1] == "libcuda.so.1":
                return "use a machine with an NVIDIA GPU and its driver, where `nvidia-smi` works."
            return f"put {library[1]} on the library path{self._other_build}."
        if provider.settings and not self.is_missing:
            return f"check --ep-option {', '.join(dict(provider.settings))}{self._other_build}."
        if self._is_in_installed:
            return f"{provider.entry.needs or 'delete that environment, and install it again'}."
        return f"{provider.how}."

    @property
    def _is_in_installed(self) -> bool:
        return self.python != self.provider.python

    @property
    def _other_build(self) -> str:
        """A second remedy, as the end of a sentence."""
        if self._is_in_installed:
            return f"; {self.provider.entry.needs}" if self.provider.entry.needs else ""
        return f"; or {self.provider.how}"

    @property
    def own_folder(self) -> str | None:
        """Where its onnxruntime lies, if graphcheck installed that."""
        environment = self.provider.entry.environment
        if self._is_in_installed and environment:
            return str(environment.packages)
        return str(self._fetched_build) if self._fetched_build else None

    @property
    def version(self) -> str:
        """The version of the worker's onnxruntime."""
        self.check()
        return self._facts["version"]

    @property
    def name(self) -> str:
        """The provider's name in the letter case of `Placed.provider`."""
        self.check()
        return self._facts["name"]

    @property
    def options(self) -> dict[str, str]:
        """The provider's options as they are in effect, with a simulator's defaults."""
        self.check()
        return self._facts["options"]

    @property
    def plugin(self) -> tuple[str, int] | None:
        """The module that a plugin was loaded from, and the position of its device among those it offers."""
        self.check()
        return self._facts["plugin"] and tuple(self._facts["plugin"])

    @property
    def notices(self) -> list[str]:
        """What a report should say of this provider."""
        self.check()
        said = []
        if self._facts["simulated"]:
            said.append(f"{self.provider.short} ran on its simulator, since this machine has no such chip.")
        if dropped := self.provider.dropped:
            said.append(
                f"{', '.join(dropped)} was left out, since that cache may serve another graph's engine."
            )
        if self._inlined:
            said.append(
                f"{self.provider.short} got the weights inlined; older builds crash on external data."
            )
        if self._passed_over:
            said.append(f"It ran on graphcheck's onnxruntime {self.version}, not yours: {self._passed_over}")
        if repair := installing.repair(self._facts["builds"], self.python or sys.executable):
            said.append(repair)
        return said

    def open(
        self,
        path: StrPath,
        *,
        data_dir: StrPath | None = None,
        opt_level: str = "all",
        save_optimized: StrPath | None = None,
        copies_weights: bool = True,
        disabled_optimizers: Iterable[str] = (),
        threads: int | None = None,
        fixed_dims: Mapping[str, int] | None = None,
        require_nodes: bool = True,
    ) -> Session:
        """Load a graph.

        Args:
            path: The ONNX file.
            data_dir: The folder of its external data, when that is not beside it.
            opt_level: One of `options.OPT_LEVELS`.
            save_optimized: Where to write the optimized graph; its weights go to that name plus ".data".
            copies_weights: If not, it holds the weights that were changed, and refers to the others' files.
            disabled_optimizers: Names of onnxruntime's graph transformers.
            threads: Intra-op threads; onnxruntime chooses by default.
            fixed_dims: Sizes for named dynamic axes, for a provider with `static_shapes`.
            require_nodes: Fail if the provider takes no node.
        """
        with self._lock, contextlib.ExitStack() as stack:
            self.check()
            key = next(self._keys)
            if self.provider.entry.inlines and (
                copy := stack.enter_context(inlining.inlined(path, data_dir))
            ):
                path, data_dir, self._inlined = copy, None, True
            facts = self._call(
                self._process,
                "load the graph",
                "open",
                key=key,
                path=os.path.abspath(path),
                data_dir=data_dir and os.path.abspath(data_dir),
                opt_level=opt_level,
                save_optimized=save_optimized and os.path.abspath(save_optimized),
                copies_weights=copies_weights,
                disabled_optimizers=list(disabled_optimizers),
                threads=threads,
                fixed_dims={name: int(size) for name, size in (fixed_dims or {}).items()},
            )
            if facts["placement"] is None:
                facts["placement"] = messages.logged_placement(self._process.log(verbose=True))
            session = Session(self, self._process, key, facts)
            if require_nodes and self.name != CPU and all(p.provider != self.name for p in session.placement):
                said = self._said()
                session.close()
                raise self._took_no_node(session.placement, said)
            return session

    def _took_no_node(self, placement: list[Placed], said: str) -> ProviderError:
        kinds = ", ".join(sorted({placed.op_type for placed in placement})[:8])
        causes = "operators, dtypes and options" + ("; it needs fixed shapes" * self.provider.static_shapes)
        return ProviderError(
            f"{self.name} took no node of the graph's {len(placement)} ({kinds or 'of any kind'}), "
            f"so nothing would run on it.{said}",
            f"check that it supports the model's {causes}. --ep cpu checks the export alone.",
        )

    def _call(self, process: Process, task: str, method: str, /, **given: Any) -> Any:
        name, falls_back = self.provider.name, self.provider.entry.falls_back
        with self._lock:
            process.send(method, **given)
            try:
                with self._time_limit(task, method):
                    result = process.receive()
            except Refused as refusal:
                disk.raise_if_full(str(refusal))
                raise self._refusal(process, task, str(refusal)) from None
            except Died as death:
                crash = KernelCrash if isinstance(death, Faulted) else ProviderCrash
                raise crash(
                    f"The process for {name} {death} while trying to {task}.{self._said()}",
                    "try a lower --opt-level or another --ep, and report the crash to the provider's makers.",
                ) from None
            if falls_back and (said := next(filter(re.compile(falls_back).search, process.log()), None)):
                process.stop()  # it keeps to the other device from now on
                raise ProviderCrash(
                    f"{name} would not {task} on the device that was asked for: {tidy(said)}.",
                    "check that this device is there and supports the model, or ask for another.",
                )
            return result

    def _time_limit(self, task: str, method: str) -> contextlib.AbstractContextManager[None]:
        what = f"{self.provider.name} did not {task}"
        if method == "run":
            return time_limits.running(what, is_plain=self.provider.name == CPU)
        return time_limits.loading(what)

    def _refusal(self, process: Process, task: str, message: str) -> ProviderError:
        """Tell a refusal of the graph from a breakdown, after which the next request gets a new process."""
        cause = f"{self.provider.name} could not {task}: {tidy(message)}."
        if messages.is_out_of_memory(message):
            step = "it ran out of memory, so nothing is known of the graph. Free some, or use smaller inputs."
        elif messages.is_device_failure(message) or not self._still_works(process):
            step = (
                "the device failed, so nothing is known of the graph. Check it and its driver, and run again."
            )
        elif unknown := messages.unregistered_op(message):
            cause = f"{self.provider.name} could not {task}: it has no operator {unknown}."
            return ProviderError(cause, messages.NAME_THE_LIBRARY)
        elif _TOO_NEW.search(message):
            step = f"onnxruntime {self.version} is older than this file. Upgrade it, or use a lower --opset."
            return ProviderError(cause, step)
        else:
            return ProviderError(cause, "try another --ep, --opset or --exporter, or a lower --opt-level.")
        process.stop()
        return ProviderCrash(cause, step)

    def _still_works(self, process: Process) -> bool:
        process.send("prove")
        try:
            process.receive(_START_SECONDS)
        except (Refused, Died):  # which is the answer
            return False
        return True

    def _said(self) -> str:
        lines = list(dict.fromkeys(self._process.log()))
        return "".join(f"\n  {tidy(line)[:400]}" for line in lines[-_LOG_LINES:])

    def close(self) -> None:
        """End the process, even in the middle of another thread's request."""
        self.is_closed = True
        self._failure = ProviderError(f"The process for {self.provider.name} has been closed.")
        self._process.stop()


class Session:
    """A graph that a worker has loaded."""

    def __init__(self, worker: Worker, process: Process, key: int, facts: dict[str, Any]) -> None:
        self._worker, self._process, self._key = worker, process, key
        self.placement = [Placed(*row) for row in facts["placement"]]
        self._providers = {placed.node: placed.provider for placed in self.placement}
        self.inputs: list[str] = facts["inputs"]
        self.outputs: list[str] = facts["outputs"]

    @property
    def alive(self) -> bool:
        """False once its worker has broken down."""
        return self._process.alive

    def provider_of(self, node: str) -> str | None:
        """Return who runs a node of the file, where that is known."""
        return self._providers.get(node, self._providers.get(""))

    def run(
        self, feeds: Mapping[str, Any], out_dir: StrPath, outputs: Iterable[str] | None = None
    ) -> dict[str, TensorFile | list[TensorFile] | None]:
        """Run the graph on arrays, `TensorFile`s or lists of them; the results lie in a file in `out_dir`.

        A sequence comes back as a list, and a value that is no tensor (an empty optional, a map) as None.
        """
        names = list(self.compute(feeds, out_dir, outputs))
        return self.write({str(Path(out_dir).absolute() / f"{uuid.uuid4().hex}.out"): names})

    def compute(
        self, feeds: Mapping[str, Any], folder: StrPath, outputs: Iterable[str] | None = None
    ) -> dict[str, int]:
        """Return the bytes of each result of a run. The worker holds them for `write`.

        Arrays get to it through a file in `folder`.
        """
        inputs = Path(folder).absolute() / f"{uuid.uuid4().hex}.in"
        inputs.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(str(inputs), "wb") as file:
                records = {name: to_record(value, file) for name, value in feeds.items()}
            names = list(dict.fromkeys(self.outputs if outputs is None else outputs))
            return self._request("run the graph", "run", feeds=records, outputs=names)
        finally:
            inputs.unlink(missing_ok=True)

    def write(self, files: Mapping[str, list[str]]) -> dict[str, TensorFile | list[TensorFile] | None]:
        """Return the results of the last `compute` on disk, given the names of those that go to each path."""
        records = self._request("run the graph", "write", files=files)
        results = {}
        for path, names in files.items():
            for name in names:
                results[name] = from_record(records[name], path)
        return results

    def close(self) -> None:
        """Free the graph's memory; results stay readable."""
        if self.alive:
            with contextlib.suppress(ProviderError):  # a worker that dies here has freed it too
                self._request("free the graph", "close")

    def _request(self, task: str, method: str, **arguments: Any) -> Any:
        return self._worker._call(self._process, task, method, key=self._key, **arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Workers:
    """One worker for each provider and set of options, started when first asked for."""

    def __init__(self) -> None:
        self._workers: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get(self, provider: Provider) -> Worker:
        """Return the provider's worker without waiting for it to load."""
        return self.held(provider, lambda: Worker(provider))

    def held(self, key: Hashable, start: Callable[[], _AnyWorker]) -> _AnyWorker:
        """Return the worker of any runtime that is known by `key`. It must have a method `close`."""
        with self._lock:
            if key not in self._workers:
                self._workers[key] = start()
            return self._workers[key]

    def close(self) -> None:
        """End every worker."""
        with self._lock:
            while self._workers:
                self._workers.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
