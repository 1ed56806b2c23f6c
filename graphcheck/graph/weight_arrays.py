"""Reads a graph's initializers, so that reading a few rows of a large one costs only those rows."""

from __future__ import annotations

import functools
import math
import mmap
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper

_LARGE_BYTES = 1 << 16  # a smaller weight is read in the time that mapping it takes
_MOST_KEPT = 3  # the numbers, scales and zero points of one matrix


class WeightArrays:
    """Maps the large weights that lie in a file as numpy has them. The last few others are kept, unpacked."""

    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._mapped = functools.lru_cache(_MOST_KEPT)(_mapped)  # each holds a descriptor
        self._kept: list[tuple[onnx.TensorProto, np.ndarray]] = []

    def read(self, tensor: onnx.TensorProto) -> np.ndarray:
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        size = math.prod(tensor.dims) * dtype.itemsize
        if size < _LARGE_BYTES:
            return self._unpacked(tensor)
        if external_data_helper.uses_external_data(tensor):
            place = external_data_helper.ExternalDataInfo(tensor)
            if place.length == size:  # so no byte holds several numbers
                file = self._mapped(self._data_dir / place.location)
                return np.ndarray(tuple(tensor.dims), dtype, file, place.offset or 0)

        for kept, array in self._kept:
            if kept is tensor:
                return array
        array = self._unpacked(tensor)
        self._kept = [(tensor, array), *self._kept][:_MOST_KEPT]
        return array

    def _unpacked(self, tensor: onnx.TensorProto) -> np.ndarray:
        copy = onnx.TensorProto()
        copy.CopyFrom(tensor)  # reading fills the message, and the skeleton must stay light
        return numpy_helper.to_array(copy, str(self._data_dir))


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
