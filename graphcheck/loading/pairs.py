"""Finds the pairs of texts in a table or a list: a query, and each passage that a reranker scores for it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphcheck.loading import items, tables
from graphcheck.loading.items import Entry, Listing
from graphcheck.results import Gap

# What the usual data sets and libraries call the two, without case or punctuation.
_QUERIES = re.compile(r"(query|question)(text)?|queries|q|anchor|premise|(sentence|text)[1a]")
_PASSAGES = re.compile(
    r"(passage|document|doc|answer|context|candidate|positive|negative|pos|neg)(s|text|\d+)?"
    r"|(positive|negative)(passages|ctxs)|hypothesis|(sentence|text)[2b]|textpair"
)
_TEXTS = re.compile(r"texts?|sentences?|content|body|prompt")  # a passage, a query or a text that is alone
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|nan|true|false", re.IGNORECASE)

Key = str | int  # of a column


def as_pair(item: Any) -> tuple[str, str] | None:
    """Return the two texts of an item of Python's; None if it is anything else."""
    if isinstance(item, Mapping) and all(isinstance(value, str | int | float) for value in item.values()):
        item = [item[key] for key in _named_columns(list(item))]
    if isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(text, str) for text in item):
        return item[0], item[1]
    return None


@dataclass(frozen=True)
class _Columns:
    """Where the texts of a file's records are."""

    keys: Sequence[Key]  # the query's, and then those of its passages; or that of a single text
    header: Sequence[str] | None  # of a table whose first row names its columns
    count: int  # of all columns

    def name(self, key: Key) -> str:
        if isinstance(key, str):
            return key
        return self.header[key] if self.header else f"column {key + 1}"


def listing(path: Path) -> Listing | None:
    """List the pairs of a table, or its texts if it has one column of them; None if it has none."""
    readable = (record for record in tables.records(path) if not isinstance(record, Gap))
    first = [record for _, record in itertools.islice(readable, tables.FIRST_ROWS)]
    columns = _columns_of(first)
    if columns is None:
        return None

    def entries() -> Iterator[Entry]:
        for record in tables.body(path, has_header=columns.header is not None):
            if isinstance(record, Gap):
                yield record
            else:
                yield from _entries(*record, columns)

    query, *passages = map(columns.name, columns.keys)
    notice = None
    if passages and (columns.count > 2 or columns.header):
        notice = f"The pairs of {path.name} are its {query} with its {' and its '.join(passages)}."
    elif not passages and columns.count > 1:
        notice = f"{path.name} gives single texts, its {query}, and no pairs."
    return Listing(items.PAIR if passages else items.TEXT, entries, sum(1 for _ in entries()), notice)


def _cells(record: Any) -> Mapping[Any, Any]:
    if isinstance(record, Mapping):
        return record
    return dict(enumerate(record if isinstance(record, list) else [record]))


def _texts_in(cell: Any) -> list[str]:
    """Return a cell's text, or each of a list of passages, which may be records with a `text`."""
    texts = []
    for part in cell if isinstance(cell, list) else [cell]:
        if isinstance(part, Mapping):
            part = part.get("text")
        if isinstance(part, str) and part.strip():
            texts.append(part)
    return texts


def _entries(place: str, record: Any, columns: _Columns) -> Iterator[Entry]:
    cells = _cells(record)
    first, *others = columns.keys
    queries = _texts_in(cells.get(first))
    passages = [text for key in others for text in _texts_in(cells.get(key))]
    if not queries or (others and not passages):
        yield Gap(place, f"it has no text in its {columns.name(others[0] if queries else first)}")
        return
    found: Sequence[str | tuple[str, str]] = list(itertools.product(queries, passages)) if others else queries
    for number, item in enumerate(found, 1):
        yield (f"{place}.{number}" if len(found) > 1 else place), item


def _columns_of(records: list[Any]) -> _Columns | None:
    """Return the columns of texts, by their names or else by what the first records hold."""
    if not records:
        return None
    header = records[0] if _is_header(records) else None
    rows = [_cells(record) for record in (records[1:] if header else records)]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    texts = {key: [text for row in rows for text in _texts_in(row.get(key))] for key in keys}
    worded = [key for key in keys if _mostly([not _is_number(text) for text in texts[key]])]

    if header:
        by_name = {header[key]: key for key in worded if key < len(header)}
    else:
        by_name = {key: key for key in worded if isinstance(key, str)}
    named = [by_name[name] for name in _named_columns(list(by_name))]
    # An id or a label is one word. So may a query be, in a table that has nothing else.
    prose = [key for key in worded if _mostly([_is_prose(text) for text in texts[key]])]
    if len(named) > 1:
        chosen = named
    elif len(prose) > 1:
        chosen = prose
    elif len(worded) == 2 and not named:
        chosen = worded
    else:
        chosen = named or prose or worded[:1]
    return _Columns(chosen, header, len(keys)) if chosen else None


def _named_columns(names: Sequence[Any]) -> list[Any]:
    """Return the name of the query, and then those of its passages, as far as they are known."""

    def matching(pattern: re.Pattern[str]) -> list[Any]:
        return [name for name in names if pattern.fullmatch(re.sub(r"[\W_]", "", str(name).lower()))]

    queries, passages, texts = matching(_QUERIES), matching(_PASSAGES), matching(_TEXTS)
    if queries:
        return [queries[0], *(passages or texts[:1])]
    return [texts[0], *passages] if texts else []


def _is_header(records: list[Any]) -> bool:
    first, *rest = records
    if not isinstance(first, list) or not all(isinstance(cell, str) for cell in first):
        return False
    known = _named_columns(first)
    if len(known) > 1:
        return True
    if any(map(_is_prose, first)) or any(map(_is_number, first)):
        return False
    heads_numbers = any(_is_number(str(cell)) for row in rest[:1] for cell in _cells(row).values())
    return bool(known) or heads_numbers


def _is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def _is_prose(text: str) -> bool:
    """Say whether a cell has several words, or is in a script that may need no spaces."""
    return len(text.split()) > 1 or not text.isascii()


def _mostly(facts: list[bool]) -> bool:
    return 2 * sum(facts) > len(facts)


def is_tabbed(path: Path) -> bool:
    """Say whether most of the first lines of a text file are cells between tabs."""
    first = itertools.islice(tables.records(path), tables.FIRST_ROWS)
    return _mostly([not isinstance(record, Gap) and len(record[1]) > 1 for record in first])
