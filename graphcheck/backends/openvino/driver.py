"""Converts with `openvino.convert_model`, and runs and taps an IR file."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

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
from graphcheck.backends.openvino import script, traces
from graphcheck.backends.openvino.graph import IrGraph
from graphcheck.backends.openvino.script import ov
from graphcheck.backends.openvino.weights import IrWeights

_NARROW = {"bf16": "bf16", "f16": "fp16"}  # OpenVINO's names for floats, and ours
_EXPOSED = "exposed"
_READ_BY_THE_RUNTIME = "runtime_options"  # of a model's `rt_info`
_BOILERPLATE = re.compile(
    r"Exception (from|happened during)|Check '|FrontEnd API failed|Model wasn't fully|Summary:"
)


def _reason(error: Exception) -> str:
    """Return OpenVINO's message without the lines that only say through which of its sources it came."""
    lines = [line for line in str(error).splitlines() if not _BOILERPLATE.match(line)]
    return "\n".join(lines).strip() or str(error)


@contextlib.contextmanager
def _plainly_worded() -> Iterator[None]:
    """Raise the block's error again with only its reason."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # its front ends have classes of their own
        raise RuntimeError(_reason(error)) from error


class OpenVinoDriver(Driver):
    def __init__(self, device: str | None) -> None:
        super().__init__(device)
        self._core = ov.Core()
        if device is not None and device.upper() != "CPU":  # listing them loads every plugin
            found = self._core.available_devices
            if not any(device.upper() in (name, name.partition(".")[0]) for name in found):
                raise NoDevice(f"it finds only {', '.join(found)}")

    def version(self) -> str:
        return ov.__version__.partition("-")[0]

    def load(self, path: Path, *, plain: bool) -> Executable:
        return _Ir(self._core, path, self.device, plain)

    def import_converter(self) -> Mapping[str, str]:
        if importlib.util.find_spec("torch"):  # an ONNX file needs none
            importlib.import_module("openvino.frontend.pytorch.ts_decoder")
        return {}

    @_plainly_worded()
    def convert(self, model: Captured, folder: Path, *, plain: bool) -> Path:
        path = folder / "model.xml"
        if model.path.suffix.lower() == ".onnx":
            ov.save_model(ov.convert_model(model.path), path)
            return path

        # Left alone, the converter calls every axis dynamic, which a trace does not promise.
        shapes = []
        for port in model.inputs:
            shapes.append(
                ov.PartialShape([size if isinstance(size, int) else -1 for size in port.shape or ()])
            )
        converted = ov.convert_model(
            traces.as_it_was_traced(model.load()), example_input=model.examples(), input=shapes or None
        )
        if len(converted.inputs) == len(model.inputs):
            for theirs, ours in zip(converted.inputs, model.inputs, strict=True):
                theirs.get_tensor().set_names({ours.name})
        ov.save_model(converted, path)
        return path


class _Ir(Executable):
    def __init__(self, core: Any, path: Path, device: str | None, plain: bool) -> None:
        self._core = core
        self._path = path
        self._device = device
        self._plain = plain
        self._graph = self._read()
        self._deployed = self._compiled(self._graph)

    def _read(self) -> IrGraph:
        try:
            return IrGraph(self._core.read_model(self._path, self._path.with_suffix(".bin")))
        except RuntimeError as error:
            lacks_an_op = "Cannot create" in str(error) and "opset" in str(error).lower()
            raise (RuntimeError if lacks_an_op else BadFile)(_reason(error)) from error

    @_plainly_worded()
    def _compiled(self, graph: IrGraph) -> Any:
        return script.compiled(self._core, graph.model, self._device, self._plain).create_infer_request()

    @functools.cached_property
    def _weights(self) -> IrWeights:
        return IrWeights(self._graph)

    def traits(self) -> Traits:
        computed = self._computed()
        is_on_the_cpu = self._plain or (self._device or "CPU").upper() == "CPU"
        notices = []
        if computed != "fp32":
            notices.append(f"OpenVINO computes in {computed} on this device, whatever the file declares.")
        if self._weights.floats != "fp32":
            notices.append(f"The file keeps its weights in {self._weights.floats}.")
        if self._graph.model.get_variables():
            notices.append("The file keeps a state of its own, which was reset before each run.")
        return Traits(
            inputs=self._graph.ports,
            outputs=list(self._graph.outputs),
            named_outputs=self._graph.named_outputs,
            floats=self._weights.floats,
            quantized=self._weights.quantized,
            computed=computed,
            rough=computed != "fp32" and not is_on_the_cpu,
            fast_convolutions=not is_on_the_cpu,
            is_plain=is_on_the_cpu and computed == "fp32" and (self._plain or not self._weights.quantized),
            channels_last=self._graph.declares_channels_last,
            notices=notices,
        )

    def _computed(self) -> str:
        """Return the narrowest float that the device was told to use, and on the CPU does use."""
        compiled = self._deployed.get_compiled_model()
        hint = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        if compiled.get_property("EXECUTION_DEVICES") == ["CPU"]:
            used = set()
            for kernel in compiled.get_runtime_model().get_ordered_ops():
                used.add(kernel.get_rt_info()["runtimePrecision"].astype(str).lower())
                used.update(output.get_element_type().get_type_name() for output in kernel.outputs())
            if hint not in used:
                return "fp32"
        return _NARROW.get(hint, "fp32")

    def run(self, feeds: Arrays) -> Arrays:
        return dict(zip(self._graph.outputs, self._infer(self._deployed, feeds), strict=True))

    @_plainly_worded()
    def _infer(self, request: Any, feeds: Arrays) -> list[np.ndarray]:
        request.reset_state()
        request.infer([feeds[port.name] for port in self._graph.ports], share_outputs=True)
        return [tensor.data for tensor in request.output_tensors]

    def tap(self, feeds: Arrays, only: Collection[str] | None = None) -> TappedRun:
        names, request = self._fully_tapped if only is None else self._tapped(only)
        arrays = self._infer(request, feeds)
        values = dict(zip((*self._graph.outputs.values(), *names), arrays, strict=True))
        return TappedRun(self._results(values), self._graph.outputs)

    @functools.cached_property
    def _fully_tapped(self) -> tuple[list[str], Any]:
        return self._tapped(None)

    def _tapped(self, only: Collection[str] | None) -> tuple[list[str], Any]:
        """Return the names of some results, and a request that gives them after the file's own outputs."""
        graph = self._read()
        names = []
        for name, source in graph.worth_tapping():
            if only is None or name in only:
                graph.add_output(source)
                names.append(name)
        return names, self._compiled(graph)

    def _results(self, values: Arrays) -> Iterator[NodeResult]:
        for node in self._graph.computing:
            yield from self._graph.results_of(node, values, self._weights.scale_of(node))

    def weights(self) -> Iterable[FileWeight]:
        return self._weights.unpacked()

    def expose(self, result: str, folder: Path) -> tuple[str, str]:
        graph = self._read()
        source = graph.source_of(result)
        is_an_output = result in graph.outputs.values()
        (source if is_an_output else graph.add_output(source)).get_tensor().add_names({_EXPOSED})
        notes = graph.model.get_rt_info()  # converters keep their arguments here, and so the user's paths
        for key in [key for key in notes if key != _READ_BY_THE_RUNTIME]:
            del notes[key]
        ov.save_model(graph.model, folder / "model.xml", compress_to_fp16=False)  # which keeps what is fp16
        return "model.xml", _EXPOSED
