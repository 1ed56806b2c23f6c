"""The worker's side of each request: it calls the driver, and puts the arrays that come back into files."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphcheck.backends.driver import Arrays, Captured, Driver, Executable
from graphcheck.runtime import tensor_files

Record = dict[str, Any]
FileKey = tuple[str, str, bool]  # the parent's name for a file, its path, and whether it is plain

_MOST_LOADED = 2  # a check turns from a file to the same one on other kernels, and back


class Service:
    """One driver, and the files that it has loaded. Each public method is a request."""

    def __init__(self, driver: str, device: str | None) -> None:
        self._driver_name = driver
        self._device = device
        self._driver: Driver
        self._loaded: dict[str, Executable] = {}

    def start(self) -> str:
        """Import the runtime, and return its version."""
        self._driver = pkgutil.resolve_name(self._driver_name)(self._device)
        return self._driver.version()

    def import_converter(self) -> dict[str, str]:
        return dict(self._driver.import_converter())

    def convert(self, model: list[Any], folder: str, plain: bool) -> str:
        return str(self._driver.convert(Captured.from_json(model), Path(folder), plain=plain))

    def traits(self, file: FileKey) -> Record:
        traits = self._executable(file).traits()
        return {**vars(traits), "inputs": [port.to_json() for port in traits.inputs]}

    def run(self, file: FileKey, feeds: Record, into: str) -> Record:
        outputs = self._executable(file).run(_arrays(feeds))
        with open(into, "wb") as store:
            return {name: _stored(array, store) for name, array in outputs.items()}

    def tap(self, file: FileKey, feeds: Record, only: list[str] | None, into: str) -> Record:
        run = self._executable(file).tap(_arrays(feeds), None if only is None else set(only))
        results = []
        with open(into, "wb") as store:
            for result in run.results:
                record = {**vars(result), "kind": result.kind.value, "parents": list(result.parents)}
                record["values"] = None if result.values is None else _stored(result.values, store)
                record["scale"] = result.scale and dataclasses.astuple(result.scale)
                results.append(record)
        return {"results": results, "outputs": dict(run.outputs)}

    def weights(self, file: FileKey, into: str) -> list[Record]:
        with open(into, "wb") as store:
            weights = self._executable(file).weights()
            return [{**vars(weight), "values": _stored(weight.values, store)} for weight in weights]

    def expose(self, file: FileKey, result: str, folder: str) -> tuple[str, str]:
        return self._executable(file).expose(result, Path(folder))

    def run_script(
        self, script: str, path: str, tensor: str, feeds: Record, plain: bool, into: str
    ) -> Record:
        """Return what a reproducer will compute."""
        array = importlib.import_module(script).run(path, tensor, _arrays(feeds), self._device, plain)
        with open(into, "wb") as store:
            return _stored(array, store)

    def unload(self, file: FileKey) -> None:
        self._loaded.pop(file[0], None)

    def _executable(self, file: FileKey) -> Executable:
        name, path, plain = file
        if name not in self._loaded:
            if len(self._loaded) >= _MOST_LOADED:
                del self._loaded[next(iter(self._loaded))]
            self._loaded[name] = self._driver.load(Path(path), plain=plain)
        return self._loaded[name]


def _arrays(records: Record) -> Arrays:
    return {name: tensor_files.tensor_of(record).read() for name, record in records.items()}


def _stored(array: np.ndarray, store: IO[bytes]) -> Record:
    return tensor_files.to_record(np.asarray(array), store)
