"""CANN (Ascend) dumps: a file for each op, with a protobuf header and then the tensors' bytes."""

from __future__ import annotations

import functools
import math
import os
import re
from pathlib import Path
from typing import Any

from graphcheck import layouts
from graphcheck.dumps import ascend, scopes
from graphcheck.dumps.arrays import read_raw
from graphcheck.dumps.checks import checked_shape, damaged, head, inside, known_dtype, natural, reading
from graphcheck.dumps.dump import Dump, Entry, Run, attempt, lost, set_layout, unread
from graphcheck.errors import InputError
from graphcheck.layouts import Shape

MAX_HEADER_BYTES = 16 << 20
_NANO = b"\x5a" * 4
_VERSION = re.compile(rb".{8}\n\x03\d\.\d", re.DOTALL)
_NAME = re.compile(r"[^.]+\..+\.\d{1,20}\.\d{16}(?:\.\d{1,20}){0,4}")

_DTYPES = {
    1: "float32", 2: "float16", 3: "int8", 4: "uint8", 5: "int16", 6: "uint16", 7: "int32", 8: "int64",
    9: "uint32", 10: "uint64", 11: "bool", 12: "float64", 16: "complex64", 17: "complex128",
    27: "bfloat16", 34: "float8_e5m2", 35: "float8_e4m3fn",
}  # fmt: skip
_FORMATS = {
    0: None, 1: "NHWC", 2: None, 3: "NC1HWC0", 4: "FRACTAL_Z", 12: "NC1HWC0", 14: "CHWN", 16: "HWCN",
    25: "C1HWNCoC0", 27: "NDHWC", 29: "FRACTAL_NZ", 30: None, 31: "DHWCN", 32: "NDC1HWC0",
    33: "FRACTAL_Z_3D", 35: None, 40: None, 47: None,
}  # fmt: skip
# Real dumps hold these, so a gap calls them by name.
_UNREAD_DTYPES = {
    13: "string", 28: "int4", 29: "uint1", 30: "int2", 31: "uint2", 32: "complex32", 33: "hifloat8",
    36: "float8_e8m0", 37: "float6_e3m2", 38: "float6_e2m3", 39: "float4_e2m1", 40: "float4_e1m2",
}  # fmt: skip
_UNREAD_FORMATS = {
    13: "FRACTAL_Z_C04", 28: "FRACTAL_ZZ", 37: "FRACTAL_Z_3D_TRANSPOSE", 38: "FRACTAL_ZN_LSTM",
    39: "FRACTAL_Z_G", 43: "ND_RNN_BIAS", 44: "FRACTAL_ZN_RNN", 48: "FRACTAL_Z_WINO", 49: "C1HWC0",
}  # fmt: skip

# The fields that are read, as number: name and type; `*` repeats. Field 7 of DumpData is an attribute,
# which has no size, or in an older schema a workspace, which has.
_SCHEMA = {
    "Shape": {1: "dim *uint64"},
    "Origin": {4: "format uint64"},
    "Extra": {3: "size uint64"},
    "Input": {
        1: "data_type uint64", 2: "format uint64", 3: "shape Shape", 5: "size uint64",
        6: "original_shape Shape", 7: "sub_format uint64",
    },
    "Output": {
        1: "data_type uint64", 2: "format uint64", 3: "shape Shape", 4: "original_op Origin",
        6: "size uint64", 7: "original_shape Shape", 8: "sub_format uint64",
    },
    "DumpData": {
        2: "dump_time uint64", 3: "output *Output", 4: "input *Input", 5: "buffer *Extra",
        6: "op_name bytes", 7: "attr *Extra", 8: "space *Extra",
    },
}  # fmt: skip


def runs(folder: str, names: list[str]) -> list[Run]:
    if not any(_is_op_file(folder, name) for name in names):
        return []
    return [Run(folder, lambda: _read(folder, [name for name in names if _is_op_file(folder, name)]))]


def _is_op_file(folder: str, name: str) -> bool:
    """A file with such a name counts whatever it holds, so that a damaged one is a gap, not passed over."""
    if _NAME.fullmatch(name) or (name.isdigit() and len(name) > 12):
        return True
    return not name.endswith(".npy") and bool(_VERSION.match(head(os.path.join(folder, name), 13)))


def _read(folder: str, names: list[str]) -> Dump:
    ops, nameless = [], []
    for name, full in ascend.full_names(folder, names).items():
        op = ascend.op_of(full) if isinstance(full, str) and _NAME.fullmatch(full) else None
        nameless += [full] if isinstance(full, InputError) else []
        when, entries = _op(folder, name, op)
        ids = str(full).rpartition(op.name)[2] if op else name
        ops.append((op.when if op else when, natural(ids), entries))
    ops.sort(key=lambda op: op[:2])
    notices = [
        f"{e.cause} Such files ({len(nameless)}) are known by their headers alone." for e in nameless[:1]
    ]
    return Dump("cann", Path(folder), [entry for *_, entries in ops for entry in entries], notices)


def _op(folder: str, name: str, op: ascend.AscendOp | None) -> tuple[float, list[Entry]]:
    """Return when an op ran, by its header, and its tensors."""
    kind, node = op[:2] if op else ("", name)
    try:
        file = inside(folder, name)
        header, start, size = _header(file)
    except InputError as error:
        return math.inf, [unread(node, error, "unknown")]
    node = header.op_name.decode(errors="replace") or node
    parts = (*header.input, *header.output, *header.buffer, *header.attr, *header.space)
    claimed = start + sum(part.size for part in parts)
    entries = _entries(file, header, start, kind, node)
    if claimed != size:  # then no offset can be trusted
        cause = "it is truncated, or its header is wrong" if claimed > size else "its header is wrong"
        problem = damaged(file, f"{cause} (the header describes {claimed} bytes, and the file has {size})")
        entries = [lost(entry, problem) for entry in entries] or [unread(node, problem)]
    return header.dump_time, entries


def _header(file: str) -> tuple[Any, int, int]:
    """Return the header, where the data starts, and the file's size."""
    with reading(file, "a CANN dump"), open(file, "rb", buffering=0) as stream:
        size, prefix = os.fstat(stream.fileno()).st_size, stream.read(8)
        if prefix.startswith(_NANO):
            raise InputError(f"{file} is in CANN's nano format.", "convert it to .npy with msaccucmp.")
        length = int.from_bytes(prefix, "little")
        if not 0 < length <= min(size - 8, MAX_HEADER_BYTES):
            raise damaged(
                file, f"it is truncated, or its header's length is wrong ({length} of {size} bytes)"
            )
        return _message_class().FromString(stream.read(length)), 8 + length, size


def _entries(file: str, header: Any, offset: int, op: str, node: str) -> list[Entry]:
    entries, modules = [], scopes.from_onnx(node)
    for side, role, tensors in (("input", "operand", header.input), ("output", "result", header.output)):
        for slot, tensor in enumerate(tensors):
            name = f"{node}.{side}.{slot}"
            if tensor.data_type or tensor.size:  # an optional input that was not given has neither
                entry = attempt(name, functools.partial(_entry, name, file, tensor, offset, role), role)
                entry.node, entry.op, entry.modules = node, op, modules
                entries.append(entry)
            offset += tensor.size
    return entries


def _entry(name: str, file: str, tensor: Any, offset: int, role: str) -> Entry:
    for what, number, known, others in (
        ("dtype", tensor.data_type, _DTYPES, _UNREAD_DTYPES),
        ("layout", tensor.format, _FORMATS, _UNREAD_FORMATS),
    ):
        if number not in known:
            raise InputError(
                f"{file} has it in the unknown {what} {others.get(number, f'number {number}')}.",
                "convert the dump to .npy with msaccucmp.",
            )
    dtype, shape = known_dtype(_DTYPES[tensor.data_type], file), checked_shape(tensor.shape.dim, file)
    if math.prod(shape) * dtype.itemsize > tensor.size:
        raise damaged(file, f"{tensor.size} bytes cannot hold {name}, of shape {shape} and dtype {dtype}")
    entry = Entry(name, dtype, shape, file, functools.partial(read_raw, file, offset, dtype, shape), role)
    if layout := _FORMATS[tensor.format]:
        if not set_layout(entry, layout):
            raise damaged(file, f"{name} cannot have shape {shape} in {layout}")
        if entry.shape is None and tensor.original_shape.dim:
            _set_logical_shape(entry, layout, tensor)
    return entry


def _set_logical_shape(entry: Entry, layout: str, tensor: Any) -> None:
    """`original_shape` is in the source framework's axis order, which only outputs name."""
    original = checked_shape(tensor.original_shape.dim, entry.file)
    if math.prod(original) > math.prod(entry.stored_shape):
        raise damaged(entry.file, f"{entry.name}, of shape {entry.stored_shape}, cannot hold {original}")
    named = _FORMATS.get(tensor.original_op.format) if entry.role == "result" else None
    groups = max(tensor.sub_format, 1) if layout.startswith("FRACTAL_Z") else 1
    if shape := _in_torch_order(original, named, entry.stored_shape, layout, groups):
        entry.logical_shape, entry.groups = shape, groups


@functools.lru_cache(4096)
def _in_torch_order(
    original: Shape, named: str | None, device: Shape, layout: str, groups: int
) -> Shape | None:
    orders = (None,) if layout == "FRACTAL_NZ" else (named, None, "NHWC", "HWCN", "NDHWC", "DHWCN")
    shapes = (layouts.padded_shape(original, order) if order else original for order in orders)
    return next((shape for shape in shapes if shape and layouts.fits(device, layout, shape, groups)), None)


@functools.cache
def _message_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    schema = descriptor_pb2.FileDescriptorProto(name="cann.proto", syntax="proto3")
    for message, fields in _SCHEMA.items():
        described = schema.message_type.add(name=message)
        for number, text in fields.items():
            name, kind = text.split()
            field = described.field.add(name=name, number=number)
            field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
            kind = kind.removeprefix("*")
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, kind
            else:
                field.type = field.TYPE_BYTES if kind == "bytes" else field.TYPE_UINT64
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("DumpData"))
