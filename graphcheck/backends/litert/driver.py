"""Runs and taps a `.tflite` file. That needs ai-edge-litert alone, and none of its private calls."""

from __future__ import annotations

import dataclasses
import importlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ai_edge_litert
import numpy as np

from graphcheck import collector
from graphcheck.backends.driver import (
    Arrays,
    Captured,
    Driver,
    Executable,
    FileWeight,
    NodeResult,
    NoDevice,
    TappedRun,
    Traits,
)
from graphcheck.backends.litert import halves, ports, script, weights
from graphcheck.backends.litert.graph import TfliteGraph
from graphcheck.backends.litert.model_file import ModelFile, scale_of, type_of

_CONVERTER = "graphcheck.backends.litert.converter"
_LACKS_AN_OP = re.compile(r"unresolved custom op|Select TensorFlow op", re.IGNORECASE)
_FAILED_NODE = re.compile(r"Node number \d+ \(([^)]+)\)")
_BORROWED_OP = re.compile(r"(?:Flex|ONNX_|STABLEHLO_)(\w+)")  # of another framework, whose name it keeps


class LiteRtDriver(Driver):
    def __init__(self, device: str | None) -> None:
        super().__init__(device)
        if device is not None and device.lower() != "cpu":
            raise NoDevice("its interpreter runs only on the CPU")

    def version(self) -> str:
        return ai_edge_litert.__version__

    def load(self, path: Path, *, plain: bool) -> Executable:
        return _Tflite(path, plain)

    def import_converter(self) -> Mapping[str, str]:
        with collector.seldom():
            return importlib.import_module(_CONVERTER).VERSIONS

    def convert(self, model: Captured, folder: Path, *, plain: bool) -> Path:
        path = folder / "model.tflite"
        importlib.import_module(_CONVERTER).convert(model, path)
        return path


class _Tflite(Executable):
    def __init__(self, path: Path, plain: bool) -> None:
        self._path = path
        self._plain = plain
        self._file = ModelFile(path)
        self._entry = ports.entry_of(self._file)
        self._graph = TfliteGraph(self._file, self._entry)
        self._has_state = self._graph.has_state
        subgraph = self._file.model.subgraphs[self._entry.subgraph]
        self._ports = [ports.port_of(name, subgraph, index) for name, index in self._entry.inputs.items()]
        # The last interpreter, by whether it keeps all tensors and by the shapes that it was made for.
        self._idle: dict[bool, tuple[list[Any], Any]] = {}
        self._prepare()

    def _prepare(self) -> None:
        """Have the interpreter look for its kernels, so that a file which cannot run does not load."""
        interpreter = script.interpreter_for(str(self._path), plain=self._plain)
        if self._entry.subgraph:
            return  # a signature's runner does that only when it is called
        shapes = [port.shape for port in self._ports]
        try:
            interpreter.allocate_tensors()
        except RuntimeError as error:
            is_dynamic = any(shape is None or None in shape for shape in shapes)
            if is_dynamic and not _LACKS_AN_OP.search(str(error)):
                return  # a dynamic axis has the size 1 until it is fed, which need not suit the graph
            raise RuntimeError(_reason(error)) from error
        self._idle[False] = shapes, interpreter

    def traits(self) -> Traits:
        floats = self._graph.floats
        in_fp16 = not self._plain and halves.computes_in_fp16(self._file)
        notices = list(self._entry.notices)
        if in_fp16:
            notices.append("XNNPACK computes in fp16 on this CPU, as the file's metadata allows.")
        if floats != "fp32":
            notices.append(f"The file keeps its weights in {floats}.")
        if self._has_state:
            notices.append("The file keeps a state of its own, which was reset before each run.")
        return Traits(
            inputs=self._ports,
            outputs=list(self._entry.outputs),
            named_outputs=self._entry.named_outputs,
            floats=floats,
            quantized=self._graph.quantized,
            computed="fp16" if in_fp16 else "fp32",
            rough=in_fp16,
            narrows_int64=True,
            is_plain=self._plain,
            channels_last=True,
            notices=notices,
        )

    def run(self, feeds: Arrays) -> Arrays:
        interpreter = self._after_a_run(feeds, keeps_all=False)
        outputs = {}
        for name, index in self._entry.outputs.items():
            array = script.read(interpreter, self._entry.subgraph, index)
            scale = scale_of(self._graph.tensors[index])
            outputs[name] = script.real_numbers(array, scale.step, scale.zero_point) if scale else array
        return outputs

    def _after_a_run(self, feeds: Arrays, *, keeps_all: bool) -> Any:
        """Return an interpreter that has run. One serves again only where nothing can be left in it."""
        shapes = [feeds[name].shape for name in self._entry.inputs]
        made_for, interpreter = self._idle.pop(keeps_all, (None, None))
        if made_for != shapes:
            interpreter = script.interpreter_for(str(self._path), plain=self._plain, keeps_all=keeps_all)
        self._invoke(interpreter, feeds)
        if not self._has_state:  # `reset_all_variables` would leave resource variables as they are
            self._idle[keeps_all] = shapes, interpreter
        return interpreter

    def _invoke(self, interpreter: Any, feeds: Arrays) -> None:
        by_index = {index: feeds[name] for name, index in self._entry.inputs.items()}
        try:
            script.invoke(interpreter, self._entry.signature, by_index)
        except RuntimeError as error:
            raise RuntimeError(_reason(error)) from error

    def tap(self, feeds: Arrays, only: Collection[str] | None = None) -> TappedRun:
        outputs = self._entry.outputs
        tapped = set()
        for index, result in self._graph.results.items():
            is_wanted = only is None or result.name in only or index in outputs.values()
            if is_wanted and type_of(self._graph.tensors[index]) not in weights.NO_NUMBERS:
                tapped.add(index)

        if only is None:
            interpreter = self._after_a_run(feeds, keeps_all=True)
        else:  # to keep all tensors, XNNPACK takes each node by itself, and so fuses nothing
            content = self._file.with_outputs(self._entry.subgraph, sorted(tapped))
            interpreter = script.interpreter_for(content, plain=self._plain)
            self._invoke(interpreter, feeds)
        sources = {name: self._graph.name_of(index) for name, index in outputs.items()}
        return TappedRun(self._results(interpreter, tapped, feeds), sources)

    def _results(self, interpreter: Any, tapped: set[int], feeds: Arrays) -> Iterator[NodeResult]:
        fed = {index: feeds[name] for name, index in self._entry.inputs.items()}
        for index, result in self._graph.results.items():
            values: np.ndarray | None = None
            if index in fed and result.scale:  # its memory may have been used again
                values = script.quantized(fed[index], *dataclasses.astuple(result.scale))
            elif index in tapped:
                values = script.read(interpreter, self._entry.subgraph, index)
            yield dataclasses.replace(result, values=values)

    def weights(self) -> Iterable[FileWeight]:
        return (weights.unpacked(self._file, constant) for constant in self._graph.constants)

    def expose(self, result: str, folder: Path) -> tuple[str, str]:
        (folder / "model.tflite").write_bytes(self._file.without_notes())
        index = self._graph.index_of(result)
        place = {
            "signature": self._entry.signature,
            "subgraph": self._entry.subgraph,
            "inputs": list(self._entry.inputs.values()),
            "index": index,
            "is_output": index in self._entry.outputs.values(),
        }
        return "model.tflite", json.dumps(place)


def _reason(error: Exception) -> str:
    """Return the interpreter's message. The op of a node that failed comes first, as the rest may be long."""
    message = str(error)
    failed = _FAILED_NODE.search(message)
    borrowed = failed and _BORROWED_OP.fullmatch(failed[1])
    if not borrowed:
        return message
    return f"{borrowed[0]}, which may stand for aten::{borrowed[1].lower()}, failed: {message}"
