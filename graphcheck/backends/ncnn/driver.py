"""Converts with pnnx, and runs and taps a `.param` file."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import ncnn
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
    Scale,
    TappedRun,
    Traits,
)
from graphcheck.backends.ncnn import converter, script
from graphcheck.backends.ncnn.batches import Batches
from graphcheck.backends.ncnn.graph import ParamGraph, ParamLayer
from graphcheck.backends.ncnn.weights import Weights, quantized_bits
from graphcheck.tensors.port import Port
from graphcheck.tensors.trace import Op

_GPU = re.compile(r"(?:vulkan|gpu)(?::(\d+))?")
_COMPUTE_NOTHING = ("Input", "Split", "MemoryData")
_LARGEST_INTEGER = 127  # of either sign


class NcnnDriver(Driver):
    def __init__(self, device: str | None) -> None:
        super().__init__(device)
        if device is not None and device.lower() != "cpu":
            count = ncnn.get_gpu_count() if hasattr(ncnn, "get_gpu_count") else 0  # a build may lack Vulkan
            gpu = _GPU.fullmatch(device.lower())
            if gpu is None or int(gpu[1] or 0) >= count:
                found = ["cpu", *(f"vulkan:{index}" for index in range(count))]
                raise NoDevice(f"it finds only {', '.join(found)}")

    def version(self) -> str:
        return ncnn.__version__

    def load(self, path: Path, *, plain: bool) -> Executable:
        return _Net(path, self.device, plain)

    def import_converter(self) -> Mapping[str, str]:
        from importlib.metadata import version  # slow to import

        converter.program()
        return {"pnnx": version("pnnx")}

    def convert(self, model: Captured, folder: Path, *, plain: bool) -> Path:
        return converter.convert(model, folder)


class _Net(Executable):
    def __init__(self, path: Path, device: str | None, plain: bool) -> None:
        self._path = path
        self._plain = plain
        self._graph = ParamGraph(path)
        self._weights = Weights(self._graph, path)  # first, as ncnn itself misses some cuts
        if self._weights.unread_bytes and not self._graph.ends_a_line:
            raise BadFile("its last line is cut short")
        self._batches = Batches(self._graph, path)
        self._net = script.loaded(path, device, plain)
        self._layers = [layer for layer in self._graph.layers if layer.writes]

        self._is_stored_in_fp16 = self._weights.has_fp16
        # On x86 this option reaches one kind of layer alone, and needs F16C, which came with AVX.
        if self._net.opt.use_fp16_storage and ncnn.cpu_support_x86_avx():
            for layer in self._layers:
                if layer.op == "InnerProduct" and not quantized_bits(layer):
                    self._weights.round_matrix(layer)

    def traits(self) -> Traits:
        options = self._net.opt
        # The options for fp16 are on by default, and take effect only where the device has it.
        sums_in_fp16 = options.use_vulkan_compute or ncnn.cpu_support_arm_asimdhp()
        stores_fp16 = sums_in_fp16 or ncnn.cpu_support_arm_vfpv4()
        computed = "fp32"
        if options.use_bf16_storage:
            computed = "bf16"
        elif stores_fp16 and (options.use_fp16_storage or options.use_fp16_packed):
            computed = "fp16"

        ports = []
        for blob in self._graph.inputs:
            dtype = "int32" if blob in self._batches.integers else self._graph.dtype_of(blob)
            ports.append(Port(blob, np.dtype(dtype), None))
        bits = min(filter(None, map(quantized_bits, self._layers)), default=0)
        return Traits(
            inputs=ports,
            outputs=self._graph.outputs,
            named_outputs=self._graph.named_outputs,
            floats="fp16" if self._weights.has_fp16 else "fp32",
            quantized={0: None, 8: "int8"}.get(bits, "int4"),
            computed=computed,
            rough=bool(computed == "fp16" and sums_in_fp16 and options.use_fp16_arithmetic),
            fast_convolutions=options.use_winograd_convolution and any(map(_suits_winograd, self._layers)),
            is_plain=self._plain,
            lacks_unit_axes=True,
            notices=list(self._notices(computed)),
        )

    def _notices(self, computed: str) -> Iterator[str]:
        if computed != "fp32":
            yield f"ncnn computes in {computed} on this device, whatever the file declares."
        if self._is_stored_in_fp16:
            yield "The file keeps weights in fp16."
        elif self._weights.has_fp16:
            yield "On this CPU, ncnn rounds the weights of InnerProduct layers to fp16."
        if self._weights.unread_bytes:
            yield f"No layer reads the last {self._weights.unread_bytes} bytes of the file's weights."
        if not self._graph.ends_a_line:
            yield "The file's last line has no end, so it may be cut short."
        if self._batches.guessed:
            yield (
                f"No _ncnn.py script of pnnx beside the file gives the batch axis of "
                f"{', '.join(self._batches.guessed)}, so it was inferred from the layers."
            )

    def run(self, feeds: Arrays) -> Arrays:
        with self._fed(feeds) as extractor:
            return {blob: self._extracted(extractor, blob) for blob in self._graph.outputs}

    def tap(self, feeds: Arrays, only: Collection[str] | None = None) -> TappedRun:
        # An output has its own batch axis, so it stays a result even where a Split makes it.
        return TappedRun(self._results(feeds), {blob: blob for blob in self._graph.outputs})

    def _results(self, feeds: Arrays) -> Iterator[NodeResult]:
        with self._fed(feeds) as extractor:
            extractor.set_light_mode(False)  # which keeps every blob, and changes none
            for layer in self._layers:
                if layer.op not in _COMPUTE_NOTHING:
                    yield from self._results_of(layer, extractor)
                elif layer.op == "Split":
                    parents = [self._graph.original(layer.reads[0])]
                    for blob in filter(self._graph.outputs.__contains__, layer.writes):
                        values = self._extracted(extractor, blob)
                        yield NodeResult(blob, values, layer.op, parents, Op.REARRANGES, layer.name)

    def _results_of(self, layer: ParamLayer, extractor: Any) -> Iterator[NodeResult]:
        """Yield a layer's results. Before them comes the rounding that an int8 layer does to its operand."""
        parents = [self._graph.original(blob) for blob in layer.operands]
        if step := self._weights.operand_steps.get(layer.writes[0]):
            levels = np.nan_to_num(self._extracted(extractor, parents[0]) / np.float32(step))
            rounded = np.trunc(levels + np.copysign(np.float32(0.5), levels))  # halves go away from zero
            integers = rounded.clip(-_LARGEST_INTEGER, _LARGEST_INTEGER).astype(np.int8)
            for kind, what in ((Op.QUANTIZES, "integers"), (Op.DEQUANTIZES, "operand")):
                name = f"the {what} of {layer.writes[0]}"
                yield NodeResult(name, integers, layer.op, parents, kind, layer.name, Scale(step, 0, "int8"))
                parents = [name]

        kind = layer.kind
        if quantized_bits(layer) and layer.op != "Embed":  # which alone rounds no activation
            kind |= Op.QUANTIZED
        parents = [*parents, *self._weights.names_of(layer)]
        for blob in layer.writes:
            step = self._weights.result_steps.get(blob)
            scale = None if step is None else Scale(step, 0, "int8")
            yield NodeResult(
                blob, self._extracted(extractor, blob), layer.op, parents, kind, layer.name, scale
            )

    def weights(self) -> Iterator[FileWeight]:
        for layer in self._layers:
            yield from self._weights.unpacked(layer)

    def expose(self, result: str, folder: Path) -> tuple[str, str]:
        if made_up := re.fullmatch(r"the \w+ of (\S+)", result):  # an operand, before it is rounded
            result = next(layer.reads[0] for layer in self._layers if layer.writes[0] == made_up[1])
        path = folder / "model.param"
        shutil.copyfile(self._path, path)
        shutil.copyfile(self._path.with_suffix(".bin"), path.with_suffix(".bin"))
        forms = {"inputs": self._input_forms(), "result": self._result_form(result)}
        path.with_suffix(".json").write_text(json.dumps(forms), encoding="utf-8")
        return path.name, result

    def _fed(self, feeds: Arrays) -> Any:
        extractor = self._net.create_extractor()
        for blob, form in self._input_forms().items():
            script.feed(extractor, blob, feeds[blob], *form)
        return extractor

    def _extracted(self, extractor: Any, blob: str) -> np.ndarray:
        return script.extracted(extractor, blob, *self._result_form(blob))

    def _input_forms(self) -> dict[str, tuple[str, int, list[int]]]:
        """Return the last arguments of `script.feed` for each input."""
        return {blob: (self._graph.dtype_of(blob), *form) for blob, form in self._batches.inputs.items()}

    def _result_form(self, blob: str) -> tuple[str, int, float | None]:
        """Return the last arguments of `script.extracted`."""
        step = self._weights.result_steps.get(self._graph.original(blob))
        return self._graph.dtype_of(blob), self._batches.axis_of(blob), step


def _suits_winograd(layer: ParamLayer) -> bool:
    """Say whether a layer convolves with a kernel of width 3 and a stride of 1."""
    if layer.op not in ("Convolution", "ConvolutionDepthWise"):  # other layers keep floats under these keys
        return False
    return layer.number(1) == 3 and layer.number(3, 1) == 1
