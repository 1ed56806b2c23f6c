"""Tensors that cross between processes: spans of one file, described by small JSON records.

A record's dtype is a numpy name, "text" for strings (stored as JSON), or the ONNX number of a type that
numpy lacks. Types narrower than a byte are packed as in ONNX, low bits first.
"""

from __future__ import annotations

import contextlib
import json
import math
import mmap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

# ONNX's number: ml_dtypes' name, and the bits of an element.
_ONNX_TYPES = {
    16: ("bfloat16", 16),
    17: ("float8_e4m3fn", 8),
    18: ("float8_e4m3fnuz", 8),
    19: ("float8_e5m2", 8),
    20: ("float8_e5m2fnuz", 8),
    21: ("uint4", 4),
    22: ("int4", 4),
    23: ("float4_e2m1fn", 4),
    24: ("float8_e8m0fnu", 8),
    25: ("uint2", 2),
    26: ("int2", 2),
}
_ONNX_NUMBERS = {name: number for number, (name, _) in _ONNX_TYPES.items()}
# A map keeps a descriptor for as long as its array lives, so small tensors are simply read.
_MAP_FROM_BYTES = 1 << 20


@dataclass(frozen=True)
class TensorFile:
    """A tensor on disk. It holds neither memory nor a descriptor."""

    path: str
    offset: int
    size: int  # in bytes
    shape: tuple[int, ...]
    stored_as: str | int

    @property
    def dtype(self) -> np.dtype:
        if isinstance(self.stored_as, int):
            import ml_dtypes  # slow to import, and workers should start first

            return np.dtype(getattr(ml_dtypes, _ONNX_TYPES[self.stored_as][0]))
        return np.dtype(object if self.stored_as == "text" else self.stored_as)

    def read(self, *, mapping: bool = True, on_map: Callable[[mmap.mmap], None] | None = None) -> np.ndarray:
        """Return the values. Writing to the array leaves the file alone; dropping it frees its pages.

        Without `mapping` they are a copy. `on_map` gets the map, which lives as long as any view of them.
        """
        data = self._mapped(on_map) if mapping and self.size >= _MAP_FROM_BYTES else self._copied()
        if self.stored_as == "text":
            return np.array(json.loads(data.tobytes()), dtype=object).reshape(self.shape)
        if (bits := _bits(self.stored_as)) < 8:
            spread = (data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8((1 << bits) - 1)
            data = spread.ravel()[: math.prod(self.shape)]
        return data.view(self.dtype).reshape(self.shape)

    def _copied(self) -> np.ndarray:
        data = np.empty(self.size, np.uint8)
        with open(self.path, "rb") as file:  # buffered, since one raw read ends at 2 GB
            file.seek(self.offset)
            file.readinto(data.data)
        return data

    def _mapped(self, on_map: Callable[[mmap.mmap], None] | None) -> np.ndarray:
        lead = self.offset % mmap.ALLOCATIONGRANULARITY
        with open(self.path, "rb", buffering=0) as file:
            pages = mmap.mmap(
                file.fileno(), lead + self.size, access=mmap.ACCESS_COPY, offset=self.offset - lead
            )
        if on_map:
            on_map(pages)
        return np.frombuffer(pages, np.uint8, offset=lead)


def discard(values: Mapping[str, Any]) -> None:
    """Delete the files that hold these tensors."""
    for path in {tensor.path for tensor in flatten(values).values()}:
        with contextlib.suppress(PermissionError):  # Windows keeps a mapped file; it goes with its folder
            Path(path).unlink(missing_ok=True)


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give each member of a sequence a name of its own, and drop what is no tensor."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, list):
            flat |= {f"{name}[{index}]": item for index, item in enumerate(value)}
        elif value is not None:
            flat[name] = value
    return flat


def from_record(record: Any, path: str) -> TensorFile | list[TensorFile] | None:
    """Turn what the worker says of an output into a tensor, a sequence of them, or nothing."""
    if record is None:
        return None
    if isinstance(record, list):
        return [_tensor(item, path) for item in record]
    return _tensor(record, path)


def to_record(value: Any, file: IO[bytes]) -> Any:
    """Describe an input for the worker, appending it to `file` unless it is on disk already."""
    if isinstance(value, list):
        return [to_record(item, file) for item in value]
    tensor = value if isinstance(value, TensorFile) else append(np.asarray(value), file)
    place = {"path": tensor.path, "offset": tensor.offset, "size": tensor.size}
    return {**place, "shape": tensor.shape, "dtype": tensor.stored_as}


def tensor_of(record: dict[str, Any]) -> TensorFile:
    """Return the tensor that `to_record` described."""
    return _tensor(record, record["path"])


def _tensor(record: dict[str, Any], path: str) -> TensorFile:
    return TensorFile(path, record["offset"], record["size"], tuple(record["shape"]), record["dtype"])


def _bits(stored_as: str | int) -> int:
    return _ONNX_TYPES[stored_as][1] if isinstance(stored_as, int) else 8


def append(array: np.ndarray, file: IO[bytes]) -> TensorFile:
    """Write an array at the end of an open file, and return where it lies."""
    offset = file.tell()
    if array.dtype.kind in "OSU":
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
        return TensorFile(file.name, offset, file.write(json.dumps(texts).encode()), array.shape, "text")
    stored_as = _ONNX_NUMBERS.get(array.dtype.name, array.dtype.name)
    native = array if array.dtype.isnative else array.astype(array.dtype.name)
    data = np.ascontiguousarray(native).reshape(-1).view(np.uint8)
    if (bits := _bits(stored_as)) < 8:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        groups = np.pad(data & np.uint8((1 << bits) - 1), (0, -data.size % shifts.size))
        data = np.bitwise_or.reduce(groups.reshape(-1, shifts.size) << shifts, axis=1)
    return TensorFile(file.name, offset, file.write(data.data), array.shape, stored_as)
