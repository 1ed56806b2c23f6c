"""A backend's file in its worker. Each request loads it if need be, so it outlives a crash."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import uuid
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck.backends.client import BackendWorker
from graphcheck.backends.driver import Traits
from graphcheck.candidates.backend import tracing
from graphcheck.candidates.backend.tracing import FileTrace, FileWeights
from graphcheck.errors import ProviderError
from graphcheck.runtime import tensor_files
from graphcheck.runtime.tensor_files import TensorFile
from graphcheck.tensors.port import Port

Inputs = Mapping[str, np.ndarray]

_LARGEST_KEPT = 256 << 20  # bytes; a smaller file takes less memory than importing torch does


def _new_key() -> str:
    return uuid.uuid4().hex


@dataclass(eq=False)
class LoadedFile:
    """One file on one set of kernels."""

    worker: BackendWorker
    path: Path
    scratch: Path
    plain: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)  # our names for some of its ports and outputs
    same_as: LoadedFile | None = None  # the same file on other kernels, whose weights serve for this one too
    key: str = field(default_factory=_new_key)  # by which the worker knows it; a path may get another file
    untappable: str | None = None  # why tapping failed, once it has

    def with_aliases(self, aliases: Mapping[str, str]) -> LoadedFile:
        return dataclasses.replace(self, aliases=aliases) if aliases else self

    def on_plain_kernels(self) -> LoadedFile:
        return dataclasses.replace(self, plain=True, same_as=self, key=_new_key(), untappable=None)

    @functools.cached_property
    def traits(self) -> Traits:
        record = self._call("load", "traits")
        ports = [Port.from_json(port) for port in record["inputs"]]
        record["inputs"] = [dataclasses.replace(port, name=self._alias(port.name)) for port in ports]
        record["outputs"] = [self._alias(name) for name in record["outputs"]]
        record["named_outputs"] = [
            name for name in record["outputs"] if name in (*record["named_outputs"], *self.aliases.values())
        ]
        return Traits(**record)

    def run(self, feeds: Inputs) -> dict[str, TensorFile]:
        """Return the outputs as deployed."""
        with self._written(feeds) as records:
            outputs = self._call("run", "run", feeds=records, into=self._new_path())
        return {self._alias(name): tensor_files.tensor_of(record) for name, record in outputs.items()}

    def tap(self, feeds: Inputs, only: Collection[str] | None = None) -> FileTrace:
        """Return all tensors, of which at least those that are `only` asked for have values."""
        with self._written(feeds) as records:
            run = self._call(
                "tap", "tap", feeds=records, only=None if only is None else list(only), into=self._new_path()
            )
        return tracing.trace_of(run, self.own_feeds(feeds), self._weights, self.aliases)

    def expose(self, result: str, folder: Path) -> tuple[str, str]:
        """Write a reproducer's copy, and return what its script calls the file and the result."""
        name, tensor = self._call("copy", "expose", result=result, folder=str(folder.absolute()))
        return name, tensor

    def run_script(self, path: Path, tensor: str, feeds: Inputs) -> np.ndarray:
        """Return what a reproducer's script gives."""
        with self._written(feeds) as records:
            record = self.worker.call(
                "run the reproducer",
                "run_script",
                script=self.worker.backend.script,
                path=str(path.absolute()),
                tensor=tensor,
                feeds=records,
                plain=self.plain,
                into=self._new_path(),
            )
        return tensor_files.tensor_of(record).read()

    def own_feeds(self, feeds: Inputs) -> Inputs:
        """Return some feeds by the file's own names for its ports."""
        own_name = {alias: name for name, alias in self.aliases.items()}
        return {own_name.get(port, port): array for port, array in feeds.items()}

    def close(self) -> None:
        """Free its memory in the worker, if that is worth loading it again for."""
        parts = self.path.parent.glob(f"{glob.escape(self.path.stem)}.*")  # its weights may lie beside it
        if (
            self.worker.is_alive
            and sum(part.stat().st_size for part in parts if part.is_file()) > _LARGEST_KEPT
        ):
            with contextlib.suppress(ProviderError):  # a worker that dies here has freed it too
                self._call("free", "unload")

    @functools.cached_property
    def _weights(self) -> FileWeights:
        if self.same_as:
            return self.same_as._weights
        return FileWeights(self._call("read the weights of", "weights", into=self._new_path()))

    def _call(self, verb: str, method: str, **arguments: Any) -> Any:
        file = (self.key, str(self.path.absolute()), self.plain)
        return self.worker.call(f"{verb} {self.path.name}", method, file=file, **arguments)

    def _alias(self, name: str) -> str:
        return self.aliases.get(name, name)

    def _new_path(self) -> str:
        return str(self.scratch.absolute() / _new_key())

    @contextlib.contextmanager
    def _written(self, feeds: Inputs) -> Iterator[dict[str, Any]]:
        """Give the block the records of some feeds, which lie in a file for that long."""
        path = self._new_path()
        try:
            with open(path, "wb") as store:
                own = self.own_feeds(feeds)
                records = {name: tensor_files.to_record(array, store) for name, array in own.items()}
            yield records
        finally:
            Path(path).unlink(missing_ok=True)
