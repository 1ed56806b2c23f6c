"""Reads the records of a .csv, .tsv, .jsonl or .json file, as spreadsheets and scripts save them."""

from __future__ import annotations

import codecs
import csv
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from graphcheck.loading import texts
from graphcheck.results import Gap

_JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".tsv", ".csv", *_JSON_LINES, ".json")
FIRST_ROWS = 100  # that show a file's form
_SEPARATORS = "\t,;|"  # the likeliest first: a text may well hold a comma, and seldom a tab
_EXCEL_HINT = "sep="  # a first line that names the separator

Record = tuple[str, Any] | Gap  # a place such as `pairs.csv:3`, with a list of cells or a JSON value


def records(path: Path) -> Iterator[Record]:
    """Yield each record that is not blank, or the gap that it leaves."""
    suffix = path.suffix.lower()
    try:
        texts.require_decodable(path, _encoding(path))
        if suffix == ".json":
            yield from _of_json(path)
        elif suffix in _JSON_LINES:
            yield from _of_json_lines(path)
        else:
            yield from _of_separated(path)
    except OSError as error:
        yield Gap(path.name, f"it cannot be read: {error.strerror}")


def body(path: Path, *, has_header: bool) -> Iterator[Record]:
    """Yield the records but for the header, which is the first that can be read."""
    is_header = has_header
    for record in records(path):
        if is_header and not isinstance(record, Gap):
            is_header = False
        else:
            yield record


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # Excel's "Unicode text"
    return "utf-16" if is_wide else texts.ENCODING


def _opened(path: Path) -> IO[str]:
    return path.open(encoding=_encoding(path), newline="")


def _of_json(path: Path) -> Iterator[Record]:
    try:
        with _opened(path) as file:
            whole = json.load(file)
    except (ValueError, RecursionError):  # many a .json file has one record on each line
        yield from _of_json_lines(path)
        return
    for number, record in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield f"{path.name}:{number}", record


def _of_json_lines(path: Path) -> Iterator[Record]:
    with _opened(path) as lines:
        for number, line in enumerate(lines, 1):
            place = f"{path.name}:{number}"
            if line.strip():
                try:
                    yield place, json.loads(line)
                except (ValueError, RecursionError) as error:
                    yield Gap(place, f"it is no JSON: {error}")


def _of_separated(path: Path) -> Iterator[Record]:
    separator = _separator(path)
    quoting = csv.QUOTE_MINIMAL if _has_quoted_cells(path, separator) else csv.QUOTE_NONE
    width, line = 0, 0
    try:
        for line, cells in _rows(path, separator, quoting=quoting):
            place, width = f"{path.name}:{line}", width or len(cells)
            if any(cell.strip() for cell in cells[width:]):
                yield Gap(place, f"it has {len(cells)} cells, and the first row {width}")
            else:
                yield place, cells[:width]
    except csv.Error as error:
        yield Gap(f"the rows of {path.name} after line {line}", str(error))


def _rows(path: Path, separator: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row that is not blank, with the line on which it starts."""
    with _opened(path) as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, **dialect)
        start = 1
        for cells in reader:
            is_a_hint = start == 1 and bool(cells) and cells[0].lower().startswith(_EXCEL_HINT)
            if any(cell.strip() for cell in cells) and not is_a_hint:
                yield start, cells
            start = reader.line_num + 1


def _separator(path: Path) -> str:
    """Return the separator that splits the first row, and most of the next into as many cells."""
    if path.suffix.lower() == ".txt":
        return "\t"

    def regular_rows(separator: str, quoting: int) -> int:
        try:
            rows = itertools.islice(_rows(path, separator, quoting=quoting), FIRST_ROWS)
            widths = [len(cells) for _, cells in rows]
        except csv.Error:  # a stray quote made one cell of the rest
            return 0
        return widths.count(widths[0]) if widths and widths[0] > 1 else 0

    counts = {separator: regular_rows(separator, csv.QUOTE_MINIMAL) for separator in _SEPARATORS}
    if path.suffix.lower() == ".tsv" and regular_rows("\t", csv.QUOTE_NONE):
        return "\t"
    if not any(counts.values()):
        return "\t" if path.suffix.lower() == ".tsv" else ","
    return max(counts, key=counts.__getitem__)


def _has_quoted_cells(path: Path, separator: str) -> bool:
    """Say whether quotes enclose cells. Between tabs they are often just a part of the text."""
    if separator != "\t":
        return True
    try:
        quoted = sum(1 for _ in _rows(path, separator, strict=True))
        lines, widths = 0, set()
        for _, cells in _rows(path, separator, quoting=csv.QUOTE_NONE):
            lines += 1
            widths.add(len(cells))
    except csv.Error:
        return False
    return quoted == lines or len(widths) > 1
