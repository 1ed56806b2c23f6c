"""Reads a `.tflite` file with LiteRT's own schema. Its weights stay on disk.

The interpreter trusts a file that it is given by path, so one that is cut short has to be refused here.
"""

from __future__ import annotations

import mmap
import struct
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from graphcheck.backends.driver import BadFile, Scale

IDENTIFIER = b"TFL3"
_HEAD = 8  # bytes: the offset of the root table, and the identifier
_WORD = 4  # bytes of an offset, a length or a tensor's index
_OUTPUTS_FIELD = 8  # where a subgraph's table of fields has its outputs
_DESCRIPTION_FIELD = 10  # of the model's table
_DATA_FIELD = 4  # of a buffer's
_LEFT_OUT = -1  # in place of an optional operand
# The entries of a file's metadata that the runtime or a delegate reads.
_READ_BY_THE_RUNTIME = (
    "min_runtime_version",
    "keep_stablehlo_constant",
    "reduced_precision_support",
    "model_control_dependencies",
    "buffer_location",
)


def _names_in(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


_OPS = _names_in(schema.BuiltinOperator)
_TYPES = _names_in(schema.TensorType)


class _Bounded(mmap.mmap):
    """A mapped file whose strings must end within it. Numbers and vectors are checked by their readers."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop >= len(self):  # a zero follows each string
            raise IndexError("a string ends outside the file")
        return super().__getitem__(key)


class ModelFile:
    """One whole file.

    Attributes:
        model: The schema's `ModelT`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with open(path, "rb") as file:
            if file.read(_HEAD)[_WORD:] != IDENTIFIER:
                raise BadFile("it does not begin as a .tflite file does")
            self._bytes = _Bounded(file.fileno(), 0, access=mmap.ACCESS_READ)
        try:
            self._root = schema.Model.GetRootAs(self._bytes, 0)
            self.model = schema.ModelT.InitFromObj(self._root)
        except (struct.error, ValueError, IndexError, TypeError) as error:
            raise BadFile("it is cut short or damaged, as it points past its own end") from error
        if not self.model.subgraphs:
            raise BadFile("it has no graph")
        end = max(self._ends_of_appended_data(), default=0)
        if end > len(self._bytes):
            raise BadFile(f"it is cut short, with {len(self._bytes)} of {end} bytes")

    def _ends_of_appended_data(self) -> Iterator[int]:
        """Yield where each of the buffers ends that lie after the flatbuffer, as those of large files do."""
        for buffer in self.model.buffers or ():
            yield buffer.offset + buffer.size
        for subgraph in self.model.subgraphs:
            for node in subgraph.operators or ():
                yield node.largeCustomOptionsOffset + node.largeCustomOptionsSize

    def data(self, buffer_index: int) -> np.ndarray:
        """Return a buffer's bytes. That of a tensor which is computed has none."""
        if buffer_index < len(self.model.buffers or ()):
            buffer = self.model.buffers[buffer_index]
            if buffer.size:
                return np.frombuffer(self._bytes, np.uint8, buffer.size, buffer.offset)
            if buffer.data is not None:
                return buffer.data
        return np.zeros(0, np.uint8)

    def metadata(self, name: str) -> bytes | None:
        """Return the entry of this name, if there is one."""
        for entry in self.model.metadata or ():
            if text(entry.name) == name:
                return self.data(entry.buffer).tobytes()
        return None

    def without_notes(self) -> bytearray:
        """Return the file's content less what may name its maker's paths and source. Nothing else moves.

        That is its description, its metadata, and the archive of labels and settings that tools append.
        """
        content = bytearray(self._bytes)
        if zipfile.is_zipfile(self._path):
            with zipfile.ZipFile(self._path) as archive:
                del content[min((each.header_offset for each in archive.infolist()), default=len(content)) :]

        spans = [_vector_in(self._root._tab, _DESCRIPTION_FIELD)]
        for entry in self.model.metadata or ():
            if text(entry.name) not in _READ_BY_THE_RUNTIME:
                buffer = self._root.Buffers(entry.buffer)
                spans += [_vector_in(buffer._tab, _DATA_FIELD), (buffer.Offset(), buffer.Size())]
        for start, length in spans:
            content[start : start + length] = b" " * length
        return content

    def op_of(self, node: Any) -> str:
        """Return a node's type, such as CONV_2D. A custom or composite op goes by its own name."""
        code = self.model.operatorCodes[node.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)  # the older field stops at 127
        if number == schema.BuiltinOperator.CUSTOM:
            return text(code.customCode)
        if number == schema.BuiltinOperator.STABLEHLO_COMPOSITE and node.builtinOptions2:
            return text(node.builtinOptions2.name)
        return _OPS.get(number, f"op {number}")

    def subgraphs_under(self, nodes: Sequence[Any]) -> list[int]:
        """Return the subgraphs that some nodes run, such as a loop's body, and those that these run."""
        found: list[int] = []
        pending = list(nodes)
        while pending:
            for index in _called_by(pending.pop()):
                if index not in found:
                    found.append(index)
                    pending += self.model.subgraphs[index].operators or ()
        return found

    def with_outputs(self, subgraph: int, further: Sequence[int]) -> bytes:
        """Return the file's content with further tensors among a subgraph's outputs.

        A flatbuffer's offsets point forwards, so a longer list can be put at its end, and nothing moves.
        """
        table = self._root.Subgraphs(subgraph)._tab
        field = table.Pos + table.Offset(_OUTPUTS_FIELD)
        outputs = indices(self.model.subgraphs[subgraph].outputs)
        outputs += [index for index in further if index not in outputs]

        padding = bytes(-len(self._bytes) % _WORD)
        offset = struct.pack("<I", len(self._bytes) + len(padding) - field)
        vector = struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs)
        content = memoryview(self._bytes)
        return b"".join((content[:field], offset, content[field + _WORD :], padding, vector))


def _vector_in(table: Any, field: int) -> tuple[int, int]:
    """Return where a table's string or vector of bytes starts, and its length; 0 for one that is absent."""
    offset = table.Offset(field)
    return (table.Vector(offset), table.VectorLen(offset)) if offset else (0, 0)


def _called_by(node: Any) -> Iterator[int]:
    for options in (node.builtinOptions, node.builtinOptions2):
        for field, value in vars(options).items() if options else ():
            if field.lower().endswith("subgraphindex"):
                yield value
            elif field.lower().endswith("subgraphindices"):
                yield from indices(value)


def text(string: bytes | None) -> str:
    return (string or b"").decode(errors="replace")


def indices(vector: Any) -> list[int]:
    """Return the tensors that a vector lists. The schema gives None for an absent one."""
    return [] if vector is None else [int(index) for index in vector if index != _LEFT_OUT]


def shape_of(tensor: Any) -> tuple[int, ...]:
    return () if tensor.shape is None else tuple(map(int, tensor.shape))


def type_of(tensor: Any) -> str:
    """Return the name of a tensor's type, such as "float16". That is numpy's too, where it has the type."""
    return _TYPES.get(tensor.type, "unknown").lower()


def is_quantized(tensor: Any) -> bool:
    """Say whether a tensor holds numbers that a scale turns into those that are meant."""
    parameters = tensor.quantization
    if parameters is None or type_of(tensor) in ("float32", "float16", "bfloat16", "float64", "bool"):
        return False  # calibration may leave its figures on a float
    return parameters.details is not None or (parameters.scale is not None and any(parameters.scale))


def scale_of(tensor: Any) -> Scale | None:
    """Return the grid of a quantized tensor that has only one."""
    parameters = tensor.quantization
    if not is_quantized(tensor) or parameters.scale is None or len(parameters.scale) != 1:
        return None
    has_a_zero_point = parameters.zeroPoint is not None and len(parameters.zeroPoint)
    zero_point = int(parameters.zeroPoint[0]) if has_a_zero_point else 0
    return Scale(float(parameters.scale[0]), zero_point, type_of(tensor))
