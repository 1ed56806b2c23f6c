"""CSV files, as a tool wrote them or as a spreadsheet saved them again."""

from __future__ import annotations

import csv
import io
from dataclasses import dataclass

from graphcheck.dumps import checks
from graphcheck.errors import InputError

MAX_BYTES = 1 << 30
_SEPARATORS = ";\t|,"  # the comma is last, since it also stands in the shapes and numbers of the others
_LINES_TRIED = 64


@dataclass(frozen=True)
class Table:
    """The rows that hold anything, by their line numbers."""

    rows: dict[int, list[str]]
    separator: str

    def number(self, text: str) -> str:
        """Return a number as Python spells it. Where commas do not separate, they are decimal marks."""
        return text if self.separator == "," else text.replace(",", ".")


def read(file: str) -> Table:
    with checks.reading(file, "UTF-8 text"), open(file, "rb") as stream:
        if stream.seek(0, io.SEEK_END) > MAX_BYTES:
            raise InputError(f"{file} is over the limit of {MAX_BYTES >> 30} GB.", "dump fewer tensors.")
        stream.seek(0)
        text = stream.read().decode("utf-8-sig")
    lines = text.splitlines()[:_LINES_TRIED]
    separator = max(_SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    with checks.reading(file, "CSV"):
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        cells = [(rows.line_num, [cell.strip() for cell in row]) for row in rows]
    return Table({line: row for line, row in cells if any(row)}, separator)
