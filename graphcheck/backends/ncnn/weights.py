"""Reads a `.bin` file: each layer's arrays, the precision in which they are kept, and their scales.

The file is a row of arrays without names or sizes. So each of ncnn's own layers is asked to load its weights,
and the arrays that it asks for are cut from the file.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ncnn
import numpy as np

from graphcheck.backends.driver import BadFile, FileWeight
from graphcheck.backends.ncnn.graph import ParamGraph, ParamLayer

_TAGGED = 0  # the kind of array that starts with a word for its type; any other is float32
_TYPES = {
    0: "<f4",
    0x0002C056: "<f4",
    0x01306B47: "<f2",
    0x000D4B38: "i1",
}  # any other word: a table of bytes
_WORD = 4  # bytes; each array is padded to whole ones

# The parameter that says how a layer is quantized. The first three also keep their activations' scales.
_CALIBRATED = ("Convolution", "ConvolutionDepthWise", "InnerProduct")
_TERMS = dict.fromkeys((*_CALIBRATED, "RNN", "LSTM", "GRU"), 8)
_TERMS |= dict.fromkeys(("Embed", "Gemm", "MultiHeadAttention", "SDPA"), 18)
_REQUANTIZES = 100  # a greater term of a convolution: its result is int8 too
_IN_BLOCKS = 400  # from this term on, its hundreds are the bits of weights that are packed in blocks


def quantized_bits(layer: ParamLayer) -> int:
    """Return the width of the integers that a layer's weights are; 0 if they are floats."""
    term = _term(layer)
    if term >= _IN_BLOCKS:
        return term // 100
    return 8 if term else 0


def _term(layer: ParamLayer) -> int:
    return layer.number(_TERMS[layer.op]) if layer.op in _TERMS else 0


class _Cutter(ncnn.ModelBin):
    """Cuts the arrays that layers ask for from a file, and keeps them."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        if not path.is_file():
            raise BadFile(f"its weights are not beside it, as {path.name}")
        self._name = path.name
        self.rest = np.memmap(path, mode="r") if path.stat().st_size else np.zeros(0, np.uint8)
        self.arrays: list[np.ndarray] = []

    def load(self, count: int, kind: int) -> Any:
        tag = int(self._next("<u4", 1)[0]) if kind == _TAGGED else 0
        array = (
            self._next(_TYPES[tag], count)
            if tag in _TYPES
            else self._next("<f4", 256)[self._next("u1", count)]
        )
        self.arrays.append(array)
        return ncnn.Mat(count, elemsize=1 if array.dtype == np.int8 else 4)  # its layer never runs

    def _next(self, dtype: str, count: int) -> np.ndarray:
        size = count * np.dtype(dtype).itemsize
        padded = size + -size % _WORD
        if not 0 <= padded <= len(self.rest):
            raise BadFile(f"{self._name} is cut short, or holds the weights of another model")
        array, self.rest = self.rest[:size].view(dtype), self.rest[padded:]
        return array


class Weights:
    """The arrays of one file. A layer's are kept under the first blob that it writes.

    Attributes:
        operand_steps: The step to which a calibrated layer rounds its operand.
        result_steps: The step of each blob that holds integers.
    """

    def __init__(self, graph: ParamGraph, path: Path) -> None:
        self._graph = graph
        self._arrays: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._scales: dict[str, list[np.ndarray]] = {}
        self.operand_steps: dict[str, float | None] = {}
        self.result_steps: dict[str, float | None] = {}

        cutter = _Cutter(path.with_suffix(".bin"))
        net = ncnn.Net()
        if net.load_param(str(path)):
            raise BadFile("ncnn refuses the parameters of one of its layers")
        for layer, theirs in zip(graph.layers, net.layers(), strict=True):
            cutter.arrays = []
            if theirs.load_model(cutter):
                raise BadFile(f"its layer {layer.name} does not declare the sizes of its weights")
            if cutter.arrays:
                self._keep(layer, cutter.arrays)
        self.unread_bytes = len(cutter.rest)

    def _keep(self, layer: ParamLayer, arrays: list[np.ndarray]) -> None:
        """Tell a layer's weights from the scales that follow them."""
        blob, term = layer.writes[0], _term(layer)
        if term >= _IN_BLOCKS:
            return  # they are not unpacked, so the layer is judged by its results alone
        if term and layer.op in _CALIBRATED:
            if term > _REQUANTIZES:
                self.result_steps[blob] = _step_of(arrays.pop())
            self.operand_steps[blob] = _step_of(arrays.pop())
            self._scales[blob] = [arrays.pop()]
        elif term:  # each array of integers has one of scales, in the same order
            first_scale = len(arrays) - sum(array.dtype == np.int8 for array in arrays)
            self._scales[blob] = arrays[first_scale:]
            arrays = arrays[:first_scale]
        self._arrays[blob] = arrays

    @property
    def has_fp16(self) -> bool:
        return any(array.dtype == np.float16 for arrays in self._arrays.values() for array in arrays)

    def round_matrix(self, layer: ParamLayer) -> None:
        """Note that the runtime keeps a layer's first array in fp16, whatever the file does."""
        arrays = self._arrays[layer.writes[0]]
        arrays[0] = arrays[0].astype(np.float16, copy=False)

    def names_of(self, layer: ParamLayer) -> list[str]:
        """Return the names of a layer's weights. No blob has a space in its own."""
        blob = layer.writes[0]
        return [f"weight {position} of {blob}" for position in range(len(self._arrays[blob]))]

    def unpacked(self, layer: ParamLayer) -> Iterator[FileWeight]:
        """Yield a layer's weights, or the constant that it is."""
        blob = layer.writes[0]
        if layer.op == "MemoryData":
            (array,) = self._arrays[blob] or [np.zeros(1, np.float32)]
            array = array.view(self._graph.dtype_of(blob)) if array.itemsize == _WORD else array
            yield FileWeight(blob, array.reshape(layer.declared_shape))
            return

        scales = iter(self._scales.get(blob, ()))
        for position, (name, array) in enumerate(zip(self.names_of(layer), self._arrays[blob], strict=True)):
            rows = _rows(layer, position)
            shape = (rows, -1) if rows > 0 and array.size % rows == 0 else (-1,)
            if array.dtype != np.int8:
                yield FileWeight(name, array.reshape(shape))
                continue
            scale = next(scales, np.ones(1, np.float32))
            values = array.reshape(scale.size, -1) / np.where(scale > 0, scale, np.float32("inf"))[:, None]
            block = values.shape[1] if scale.size > 1 else 0
            yield FileWeight(name, values.reshape(shape), 8, block, gathered=layer.op == "Embed")


def _step_of(scales: np.ndarray) -> float | None:
    """Return the step of an activation; None for one that was zero throughout calibration."""
    scale = float(scales[0])
    return 1 / scale if 0 < scale < np.inf else None


def _rows(layer: ParamLayer, position: int) -> int:
    """Return the rows of a layer's matrix or kernel; 0 for any other of its arrays."""
    if position > 0:
        return 0
    if layer.op == "Embed":
        return layer.number(1)
    if layer.op == "Gemm" and not layer.number(4):  # its constant is the second operand
        return layer.number(8) if layer.number(3) else layer.number(9)
    return layer.number(0) if layer.op == "InnerProduct" or "conv" in layer.op.lower() else 0
