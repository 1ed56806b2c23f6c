"""Single arrays in files: raw bytes, `.npy` and `.pt`. Sizes are checked before anything is allocated."""

from __future__ import annotations

import functools
import io
import math
import os
import pickletools
import zipfile
from typing import IO

import numpy as np

from graphcheck.dumps.checks import UnsafeFile, checked_shape, damaged, head, known_dtype, reading
from graphcheck.dumps.dump import Entry
from graphcheck.layouts import Shape

_MAGIC = b"\x93NUMPY"
_MAX_HEADER = 10_000  # numpy's own limit
_MAX_PICKLE = 1 << 16  # a tensor's takes 200 bytes
_SMALL = 64 << 20  # a broadcast tensor may be larger than its file, up to this
_NO_PICKLES = "save plain arrays; graphcheck never loads a pickle."


def read_raw(file: str, offset: int, dtype: np.dtype, shape: Shape, order: str = "C") -> np.ndarray:
    with reading(file, "a tensor"):
        flat = np.fromfile(file, np.uint8, math.prod(shape) * dtype.itemsize, offset=offset).view(dtype)
        flat = flat.astype(dtype.newbyteorder("=")) if not dtype.isnative else flat
        return flat.reshape(shape) if order == "C" else flat.reshape(shape[::-1]).T


def npy_entry(name: str, file: str) -> Entry:
    """Describe a `.npy` file from its header."""
    with reading(file, "a .npy file"), open(file, "rb", buffering=0) as stream:
        shape, fortran, dtype = npy_header(stream, os.fstat(stream.fileno()).st_size, file)
        load = functools.partial(read_raw, file, stream.tell(), dtype, shape, "F" if fortran else "C")
    return Entry(name, dtype if dtype.isnative else dtype.newbyteorder("="), shape, file, load)


def npy_header(stream: IO[bytes], size: int, file: str) -> tuple[Shape, bool, np.dtype]:
    """Read the header of `size` bytes of `.npy`: shape, whether in Fortran order, and dtype."""
    start = stream.read(8)
    if start[:1] == b"\x80":
        raise UnsafeFile(f"{file} is a pickle, not an array.", _NO_PICKLES)
    if len(start) < 8 or not start.startswith(_MAGIC):
        raise damaged(file, "it does not start as a .npy file does")
    length = stream.read(2 if start[6] == 1 else 4)
    count = int.from_bytes(length, "little")
    if count > min(_MAX_HEADER, size - stream.tell()):
        raise damaged(file, f"its header claims {count} bytes, in a file of {size}")
    shape, fortran, dtype = _parse_header(length + stream.read(count), len(length))
    if dtype.hasobject:
        raise UnsafeFile(f"{file} holds pickled objects, not numbers.", _NO_PICKLES)
    if dtype.kind not in "biufc" or dtype.char in "gG":
        # numpy saves bfloat16 as two bytes of no type.
        dtype = known_dtype("bfloat16" if dtype == "V2" else str(dtype), file)
    needed, left = math.prod(checked_shape(shape, file)) * dtype.itemsize, size - stream.tell()
    if needed > left:
        raise damaged(file, f"it is truncated: shape {shape} takes {needed} bytes, and it has {left}")
    if needed < left:
        raise damaged(file, f"its header accounts for {needed} bytes of data, and it has {left}")
    return shape, fortran, dtype


@functools.lru_cache(4096)  # a dump has few distinct headers, and parsing one takes longer than opening it
def _parse_header(header: bytes, length_bytes: int) -> tuple[Shape, bool, np.dtype]:
    if b"bfloat16" in header:  # as MindSpore spells it; numpy knows the name once ml_dtypes is loaded
        known_dtype("bfloat16", "")
    parse = np.lib.format.read_array_header_1_0 if length_bytes == 2 else np.lib.format.read_array_header_2_0
    return parse(io.BytesIO(header))


def npy_from_bytes(data: bytes, file: str) -> np.ndarray:
    stream = io.BytesIO(data)
    with reading(file, "a .npy file"):
        shape, fortran, dtype = npy_header(stream, len(data), file)
        flat = np.frombuffer(data, np.uint8, offset=stream.tell()).view(dtype)
        flat = flat.astype(dtype.newbyteorder("=")) if not dtype.isnative else flat
        return flat.reshape(shape, order="F" if fortran else "C")


def check_pt(source: str | IO[bytes], file: str) -> None:
    """Refuse, without importing torch, what is not a whole archive as `torch.save` writes."""
    if zipfile.is_zipfile(source):
        return
    if isinstance(source, str) and head(source, 1) == b"\x80":
        raise UnsafeFile(f"{file} is a bare pickle, not a saved tensor.", _NO_PICKLES)
    raise damaged(file, "it is truncated, or is no saved tensor")


def read_pt(source: str | IO[bytes], file: str) -> np.ndarray:
    """Load one tensor that `torch.save` wrote."""
    check_pt(source, file)
    with reading(file, "a saved tensor"):
        size = _scan_archive(source, file)
        import torch

        from graphcheck.tensors.convert import to_numpy

        if not isinstance(source, str):
            source.seek(0)
        tensor = torch.load(source, map_location="cpu", weights_only=True)
        if not isinstance(tensor, torch.Tensor):
            raise damaged(file, f"it holds a {type(tensor).__name__}, not a tensor")
        if tensor.numel() * tensor.element_size() > max(size, _SMALL):
            raise damaged(file, f"{size} bytes cannot hold shape {tuple(tensor.shape)}")
        return to_numpy(tensor)


def _scan_archive(source: str | IO[bytes], file: str) -> int:
    """Return the archive's size. `weights_only` is the guard; this refuses seconds before torch loads."""
    with zipfile.ZipFile(source) as archive:
        members = archive.infolist()
        size = os.path.getsize(source) if isinstance(source, str) else source.seek(0, os.SEEK_END)
        if sum(member.file_size for member in members) > max(size, _SMALL):
            raise damaged(file, "it claims more data than it has")
        for member in members:
            if member.filename.endswith("data.pkl"):
                with archive.open(member) as stream:
                    program = stream.read(_MAX_PICKLE)
                for code, argument, _ in pickletools.genops(program):
                    if code.name == "GLOBAL" and not str(argument).startswith(("torch", "collections ")):
                        raise UnsafeFile(f"{file} is a pickle that calls {argument!r}.", _NO_PICKLES)
    return size
