"""Converts with `to_edge_transform_and_lower`, and runs and taps a `.pte` file."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.metadata
import io
import json
import math
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck import collector
from graphcheck.backends.driver import (
    Arrays,
    BadFile,
    Captured,
    Driver,
    Executable,
    FileWeight,
    NodeResult,
    NoDevice,
    TappedRun,
    Traits,
)
from graphcheck.backends.executorch import private
from graphcheck.backends.executorch.graph import MethodGraph
from graphcheck.backends.executorch.program import DelegateCall, PteTap, tensors_in
from graphcheck.backends.executorch.reading import LIBRARIES, PteReading, as_pair

with collector.seldom():
    from graphcheck.backends.executorch import script

_EXPOSED = "exposed"
# Room for every tensor at its largest may take gigabytes. So a dynamic one's tap gets the share of that which
# the inputs use of theirs, and more whenever a run finds it too little.
_GROWTH = 4
_MOST_SHARE = 64
_LACKS_ROOM = "maximum capacity"  # in the runtime's log
# Starts each line of that log that may give a reason. The two sources that are left out only print lists.
_SOURCE = re.compile(r"^\[(?!cpuinfo|operator_registry)[\w.]+:\d+\] ")
_LOG_LINES = 3


class ExecuTorchDriver(Driver):
    def __init__(self, device: str | None) -> None:
        super().__init__(device)
        if device is not None and device.lower() != "cpu":
            raise NoDevice("it has only cpu, and a file's own delegates choose where they run")

    def version(self) -> str:
        return importlib.metadata.version("executorch")

    def load(self, path: Path, *, plain: bool) -> Executable:
        return _Pte(path)

    def import_converter(self) -> Mapping[str, str]:
        with collector.seldom():
            importlib.import_module("executorch.backends.xnnpack.partition.xnnpack_partitioner")
            importlib.import_module("torch.export.pt2_archive._package")
            importlib.import_module(LIBRARIES["quantized_decomposed"])
        return {}

    def convert(self, model: Captured, folder: Path, *, plain: bool) -> Path:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        path = folder / "model.pte"
        try:
            with collector.seldom(), _listing_ops_once(), _replaced(tempfile, "tempdir", str(folder)):
                edge = to_edge_transform_and_lower(
                    model.load(), partitioner=[] if plain else [XnnpackPartitioner()]
                )
                with path.open("wb") as file:
                    edge.to_executorch().write_to_file(file)
        except Exception as error:
            raise RuntimeError(_innermost_reason(error)) from error
        return path


class _Runner:
    """Runs a file's method, and loads it anew whenever a run may have left something behind."""

    def __init__(self, file: Path | bytes, reading: PteReading) -> None:
        self._file = file
        self._calling = reading.calling()
        self._has_state = reading.graph is None or reading.graph.has_state
        self._method: script.LoadedMethod | None = self._loaded()

    def _loaded(self) -> script.LoadedMethod:
        with _explained():
            return script.LoadedMethod(self._file, self._calling)

    def __call__(self, feeds: Arrays) -> Sequence[Any]:
        method = self._method or self._loaded()
        self._method = None  # one that fails stays in the middle of its run
        with _explained():
            outputs = method(feeds)
        if not self._has_state:
            self._method = method
        return outputs


class _Pte(Executable):
    def __init__(self, path: Path) -> None:
        try:
            with _explained():
                program = script.Runtime.get().load_program(path)
        except RuntimeError as error:
            raise BadFile(str(error)) from error
        self._path = path
        self._reading = PteReading(path, program)
        self._deployed = _Runner(path, self._reading)
        self._share = 0.0  # it only grows, so that the tapped file is seldom made anew
        self._tapped: tuple[dict[PteTap, int | None], _Runner] | None = None  # the latest

    def traits(self) -> Traits:
        return self._reading.traits()

    def run(self, feeds: Arrays) -> Arrays:
        outputs = self._deployed(feeds)
        return {
            name: script.as_array(outputs[position], as_pair(self._reading.output_scale(position)))
            for name, position in self._reading.outputs.items()
        }

    @property
    def _graph(self) -> MethodGraph:
        if self._reading.graph is None:
            raise RuntimeError(self._reading.why_unread)
        return self._reading.graph

    def tap(self, feeds: Arrays, only: Collection[str] | None = None) -> TappedRun:
        graph = self._graph
        outputs = {name: str(graph.outputs[position]) for name, position in self._reading.outputs.items()}
        inside, outside = [], []
        for name, result in graph.results.items():
            if result.tap.is_inside and result.tap.tensor.dtype and (only is None or name in only):
                inside.append(result.tap)
            elif not result.tap.is_inside and result.tap.tensor.dtype:  # a copy stops no fusion
                outside.append(result.tap)

        self._share = max(self._share, self._share_used_by(feeds))
        step = private.MOST_TAPS_INSIDE
        values = self._values_of([*outside, *inside[:step]], feeds)
        for start in range(step, len(inside), step):
            values |= self._values_of(inside[start : start + step], feeds)
        results = (
            NodeResult(
                each.name, values.get(each.tap), each.op, each.parents, each.kind, each.node, each.scale
            )
            for each in graph.results.values()
        )
        return TappedRun(results, outputs)

    def _share_used_by(self, feeds: Arrays) -> float:
        """Return the largest share that a call uses of an axis, among those that it does not fill."""
        shares = []
        for name, tensor in self._graph.inputs.items():
            sizes = zip(feeds[name].shape, tensor.shape, strict=False)
            shares += [max(size, 1) / end for size, end in sizes if size < end]
        return max(shares, default=1.0)

    def _room_for(self, tap: PteTap) -> int | None:
        """Return how many elements a tap is to hold; None if it has the shape that the file gives it."""
        size = tap.tensor.size
        if not tap.is_inside:
            return math.ceil(size * min(self._share, 1)) if tap.tensor.is_dynamic else None
        call = self._reading.method.instructions[tap.position]
        assert isinstance(call, DelegateCall)
        is_dynamic = any(each.is_dynamic for each in tensors_in(call.arguments))
        # A delegate works out its sizes anew, and a faulty one may get more than it declares.
        return math.ceil(size * (self._share if is_dynamic else max(self._share, 1)))

    def _with_outputs(self, rooms: Mapping[PteTap, int | None]) -> bytes:
        assert self._reading.file
        return self._reading.file.tapped(self._reading.method.name, rooms)

    def _values_of(self, taps: Sequence[PteTap], feeds: Arrays) -> dict[PteTap, np.ndarray]:
        while True:
            rooms = {tap: self._room_for(tap) for tap in taps}
            if self._tapped is None or self._tapped[0] != rooms:
                self._tapped = None  # to free it first
                self._tapped = (rooms, _Runner(self._with_outputs(rooms), self._reading))
            try:
                outputs = self._tapped[1](feeds)[len(self._reading.method.outputs) :]
                return dict(zip(rooms, map(script.as_array, outputs), strict=True))
            except RuntimeError as error:
                if _LACKS_ROOM not in str(error) or self._share >= _MOST_SHARE:
                    raise
                self._deployed(feeds)  # which raises if it is the file that has no room for these inputs
                self._share *= _GROWTH

    def weights(self) -> Iterable[FileWeight]:
        return (weight.read(name) for name, weight in self._graph.weights.items())

    def expose(self, result: str, folder: Path) -> tuple[str, str]:
        reading, graph = self._reading, self._graph
        path = folder / "model.pte"
        if result in graph.outputs:
            shutil.copyfile(self._path, path)
            position = graph.outputs.index(result)
        else:
            tap = graph.results[result].tap
            path.write_bytes(self._with_outputs({tap: self._room_for(tap)}))
            position = len(graph.outputs)

        calling = reading.calling() | {"outputs": {_EXPOSED: (position, as_pair(reading.scale_of(result)))}}
        if reading.weights_path:
            calling["weights"] = shutil.copyfile(reading.weights_path, path.with_suffix(".ptd")).name
        path.with_suffix(".json").write_text(json.dumps(calling, indent=2), encoding="utf-8")
        return path.name, _EXPOSED


class _Log(io.StringIO):
    """Keeps what the runtime prints, and passes it on at once, since the process may abort."""

    def write(self, text: str) -> int:
        print(text, end="", file=sys.__stderr__, flush=True)
        return super().write(text)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Add the runtime's reasons to an error of the block. It only logs them, and raises a number."""
    log = _Log()
    try:
        with contextlib.redirect_stderr(log):
            yield
    except RuntimeError as error:
        lines = [_SOURCE.sub("", line) for line in log.getvalue().splitlines() if _SOURCE.match(line)]
        # A line that names an op says most. The last ones only list a failed call's arguments.
        telling = [line for line in lines if "::" in line and "operator" in line][:1]
        reasons = dict.fromkeys([*telling, *lines[:_LOG_LINES]])
        raise RuntimeError("; ".join([*(line.rstrip(". ") for line in reasons), str(error)])) from error


@contextlib.contextmanager
def _replaced(module: object, name: str, value: object) -> Iterator[None]:
    """Give a module's attribute another value in the block."""
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def _listing_ops_once() -> contextlib.AbstractContextManager[object]:
    """Return a context in which torch makes an object for each op once, and not 200 times in a conversion.

    That takes a third of a small model's time. A torch that has no such function is left alone.
    """
    utils = importlib.import_module("torch._export.utils")
    name = "_materialize_cpp_cia_ops"
    if not hasattr(utils, name):
        return contextlib.nullcontext()
    return _replaced(utils, name, functools.cache(getattr(utils, name)))


def _innermost_reason(error: BaseException) -> str:
    """Return the message of an error's first cause. The converter's own only list the passes that had run."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip() or repr(error)
