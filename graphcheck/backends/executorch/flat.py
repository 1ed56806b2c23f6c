"""Reads a flatbuffer by the text of its schema, and writes a changed copy.

A flatbuffer's references only point forwards. So a changed copy is the whole old buffer with new tables in
front of it, and those refer to whatever stays. Nothing is decoded that nobody asks for, and nothing is lost.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

ALIGNMENT = 128  # the old buffer moves by a multiple of this, which none of its fields exceeds
_LEAD = 8  # bytes: the root's place, and the identifier
_CODES = {"bool": "?", "byte": "b", "ubyte": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I"}
_CODES |= {"long": "q", "ulong": "Q", "float": "f", "double": "d"}
_CODES |= {"int8": "b", "uint8": "B", "int32": "i", "uint32": "I", "int64": "q", "uint64": "Q"}
_DECLARATION = re.compile(r"\b(table|enum|union)\s+(\w+)\s*(?::\s*(\w+))?\s*\{(.*?)\}", re.DOTALL)
_FIELD = re.compile(r"(\w+)\s*:\s*(\[?)\s*(?:\w+\.)*(\w+)\s*\]?\s*(?:=\s*(-?\d+))?[^;]*;")


class _Field(NamedTuple):
    slot: int  # a union has the slot before this one too, for the number of its variant
    type: str
    is_vector: bool
    default: int


class FlatSchema:
    """The tables, enums and unions that some `.fbs` files declare."""

    def __init__(self, text: str) -> None:
        declarations = _DECLARATION.findall(re.sub(r"//.*", "", text))
        self.codes = dict(_CODES)  # as `struct` spells each type that is a number
        self.unions: dict[str, dict[str, str]] = {}  # each variant's type of table, in their order
        for keyword, name, base, body in declarations:
            if keyword == "enum":
                self.codes[name] = _CODES[base]
            elif keyword == "union":
                variants = re.findall(r"(\w+)(?:\s*:\s*(\w+))?", body)
                self.unions[name] = {variant: table or variant for variant, table in variants}
        self.tables = {name: self._fields(body) for kind, name, _, body in declarations if kind == "table"}

    def _fields(self, body: str) -> dict[str, _Field]:
        fields = {}
        slot = -1
        for name, bracket, type_, default in _FIELD.findall(body):
            slot += 2 if type_ in self.unions else 1
            fields[name] = _Field(slot, type_, bool(bracket), int(default or 0))
        return fields

    def root(self, type_: str, data: memoryview) -> FlatTable:
        return FlatTable(self, type_, data, _followed(data, 0))


@dataclass(frozen=True, eq=False)
class FlatTable:
    """One table of a buffer. Indexing gives a field; an absent one is its default, empty or None."""

    schema: FlatSchema
    type: str
    data: memoryview
    position: int
    variant: str = ""  # its name in the union that holds it

    @property
    def fields(self) -> Mapping[str, _Field]:
        return self.schema.tables[self.type]

    def place_of(self, slot: int) -> int | None:
        """Return where a field lies in the buffer, if it is there."""
        layout = self.position - _number("i", self.data, self.position)
        entry = 4 + 2 * slot
        offset = _number("H", self.data, layout + entry) if entry < _number("H", self.data, layout) else 0
        return self.position + offset if offset else None

    def __getitem__(self, name: str) -> Any:
        field, schema, data = self.fields[name], self.schema, self.data
        place = self.place_of(field.slot)
        if field.is_vector:
            return () if place is None else self._vector(field.type, _followed(data, place))
        if field.type in schema.codes:
            return field.default if place is None else _number(schema.codes[field.type], data, place)
        if place is None:
            return None
        if field.type == "string":
            return bytes(self._vector("ubyte", _followed(data, place))).decode()
        if field.type not in schema.unions:
            return FlatTable(schema, field.type, data, _followed(data, place))
        number = data[self.place_of(field.slot - 1) or 0]
        variant, type_ = list(schema.unions[field.type].items())[number - 1]
        return FlatTable(schema, type_, data, _followed(data, place), variant)

    def _vector(self, type_: str, position: int) -> Any:
        """Return a view of bytes, a tuple of other numbers, or a list of tables."""
        count, start = _number("I", self.data, position), position + 4
        code = self.schema.codes.get(type_)
        if code == "B":
            return self.data[start : start + count]
        if code:
            return struct.unpack_from(f"<{count}{code}", self.data, start)
        places = range(start, start + 4 * count, 4)
        return [FlatTable(self.schema, type_, self.data, _followed(self.data, place)) for place in places]

    def changed(self, **fields: Any) -> NewTable:
        return NewTable(self.type, fields, self)


class NewTable(NamedTuple):
    """A table to write. Its fields hold numbers, strings, old and new tables, and lists of those."""

    type: str
    fields: Mapping[str, Any]
    base: FlatTable | None = None  # which gives it all other fields


def new(type_: str, /, **fields: Any) -> NewTable:
    return NewTable(type_, fields)


def rewritten(root: NewTable, header_size: int = 0) -> bytearray:
    """Return the buffer of a changed root, with room for a header after its identifier."""
    assert root.base is not None
    writer = _Writer(root.base)
    writer.builder.Finish(writer.reference_to(root))
    body = writer.builder.Output()
    gap = header_size + -(len(body) + _LEAD + header_size) % ALIGNMENT
    root_place = _LEAD + gap + _followed(body, 0)
    return bytearray(struct.pack("<I4s", root_place, bytes(root.base.data[4:_LEAD])) + bytes(gap)) + body


def padded(data: bytes | bytearray | memoryview) -> bytes:
    return b"".join([data, bytes(-len(data) % ALIGNMENT)])


class _Writer:
    """Puts tables in front of an old buffer. The builder knows a place by its distance from the end."""

    def __init__(self, root: FlatTable) -> None:
        import flatbuffers  # running a file does not need it

        old = padded(root.data)
        self._schema = root.schema
        self._old_size = len(old)
        self.builder = flatbuffers.Builder(2 * len(old))
        self.builder.CreateByteVector(old)

    def reference_to(self, table: FlatTable | NewTable) -> int:
        """Return a table's place, after writing it if it is new."""
        if isinstance(table, FlatTable):
            return self._old_size - table.position

        declared = self._schema.tables[table.type]
        numbers: dict[int, bytes] = {}
        references: dict[int, int] = {}
        for name, field in declared.items():
            if name in table.fields:
                self._add(field, table.fields[name], numbers, references)
            elif table.base is not None:
                self._keep(field, table.base, numbers, references)

        builder = self.builder
        builder.StartObject(max((field.slot + 1 for field in declared.values()), default=0))
        for slot, reference in references.items():
            builder.PrependUOffsetTRelativeSlot(slot, reference, 0)
        for slot, packed in numbers.items():
            builder.Prep(len(packed), 0)
            self._place(packed)
            builder.Slot(slot)
        return builder.EndObject()

    def _add(self, field: _Field, value: Any, numbers: dict[int, bytes], references: dict[int, int]) -> None:
        code = self._schema.codes.get(field.type)
        if field.is_vector:
            references[field.slot] = self._vector(code, value)
        elif code:
            numbers[field.slot] = struct.pack(f"<{code}", value)
        elif field.type == "string":
            references[field.slot] = self.builder.CreateString(value)
        else:
            references[field.slot] = self.reference_to(value)
            if field.type in self._schema.unions:
                types = list(self._schema.unions[field.type].values())
                numbers[field.slot - 1] = bytes([types.index(value.type) + 1])

    def _keep(
        self, field: _Field, base: FlatTable, numbers: dict[int, bytes], references: dict[int, int]
    ) -> None:
        place = base.place_of(field.slot)
        if place is None:
            return
        if field.type in self._schema.codes and not field.is_vector:
            size = struct.calcsize(f"<{self._schema.codes[field.type]}")
            numbers[field.slot] = bytes(base.data[place : place + size])
            return
        references[field.slot] = self._old_size - _followed(base.data, place)
        if field.type in self._schema.unions:
            numbers[field.slot - 1] = bytes([base.data[base.place_of(field.slot - 1) or 0]])

    def _vector(self, code: str | None, items: Any) -> int:
        if code:
            size = struct.calcsize(f"<{code}")
            self.builder.StartVector(size, len(items), size)
            self._place(struct.pack(f"<{len(items)}{code}", *items))
        else:
            references = [self.reference_to(item) for item in items]
            self.builder.StartVector(4, len(references), 4)
            for reference in reversed(references):
                self.builder.PrependUOffsetTRelative(reference)
        return self.builder.EndVector()

    def _place(self, packed: bytes) -> None:
        """Write bytes for which the builder has made room."""
        builder = self.builder
        builder.head -= len(packed)
        builder.Bytes[builder.head : builder.head + len(packed)] = packed


def _number(code: str, data: Any, place: int) -> Any:
    return struct.unpack_from(f"<{code}", data, place)[0]


def _followed(data: Any, place: int) -> int:
    """Return the place that the reference at one points to."""
    return place + _number("I", data, place)
