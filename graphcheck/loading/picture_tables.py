"""Finds pictures with their prompts in a table or a list."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from graphcheck.loading import items, tables
from graphcheck.loading.items import Entry, Listing
from graphcheck.loading.pictures import Pictured
from graphcheck.results import Gap

# What the usual data sets call a prompt's column, without case or punctuation; the best first.
_PROMPTS = ("prompt", "question", "query", "instruction", "text", "messages", "conversations", "caption")
_PICTURES = re.compile(r"(image|img|picture|photo)s?(path|file|filename|name)?|file(name|path)?|path")
_USERS = ("user", "human")  # the role of a chat's turn
_LLAVA_PLACEHOLDER = "<image>"  # which its data sets have in their turns, whatever the model's own is


def as_pictured(item: Any) -> Pictured | None:
    """Return an item of Python's that has a picture, alone or with a text; None for any other."""
    cells = _cells(item)
    is_of_tensors = any(hasattr(cell, "shape") for cell in cells.values())
    pictures = [each for cell in cells.values() for each in _pictures_in(cell)]
    if is_of_tensors or not pictures:
        return None
    key = _prompt_column([cells], {key: str(key) for key in cells})
    return Pictured([_opened(each, Path()) for each in pictures], _text_in(cells.get(key)))


def listing(path: Path) -> Listing | None:
    """List the rows of a table that names pictures; None if it names none."""
    readable = (record for record in tables.records(path) if not isinstance(record, Gap))
    first = [record for _, record in itertools.islice(readable, tables.FIRST_ROWS)]
    rows = [_cells(record) for record in first]
    of_pictures = list(dict.fromkeys(key for row in rows for key in row if _pictures_in(row[key])))
    if not of_pictures:
        return None
    has_header = isinstance(first[0], list) and _is_header(first[0])
    names = rows.pop(0) if has_header else {key: key for row in rows for key in row}
    of_prompts = _prompt_column(rows, {key: str(name) for key, name in names.items()})

    def entries() -> Iterator[Entry]:
        for record in tables.body(path, has_header=has_header):
            if isinstance(record, Gap):
                yield record
            else:
                place, cells = record[0], _cells(record[1])
                yield _entry(place, [cells.get(key) for key in of_pictures], cells.get(of_prompts), path)

    notice = None
    if of_prompts is not None and len(names) > len(of_pictures) + 1:
        name = names[of_prompts]
        notice = f"The prompts of {path.name} are its {f'column {name + 1}' if type(name) is int else name}."
    return Listing(items.PICTURED, entries, sum(1 for _ in entries()), notice)


def _entry(place: str, picture_cells: list[Any], prompt_cell: Any, table: Path) -> Entry:
    pictures = []
    for cell in filter(None, picture_cells):
        if not _pictures_in(cell):
            return Gap(place, f"{cell!r:.60} names no picture's file")
        pictures += [_opened(each, table.parent) for each in _pictures_in(cell)]
    text = _text_in(prompt_cell)
    if not pictures and text is None:
        return Gap(place, "it has neither a picture nor a text")
    return place, Pictured(pictures, text)


def _cells(record: Any) -> dict[Any, Any]:
    if isinstance(record, Mapping):
        return dict(record)
    return dict(enumerate(record if isinstance(record, list | tuple) else [record]))


def _is_header(cells: list[Any]) -> bool:
    if any(map(_pictures_in, cells)):
        return False
    return any(_plain(cell) in _PROMPTS or _PICTURES.fullmatch(_plain(cell)) for cell in cells) or all(cells)


def _plain(name: Any) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _pictures_in(cell: Any) -> list[Any]:
    """Return the paths or Pillow's images that a cell holds, by itself or in a list."""
    pillow = sys.modules.get("PIL.Image")
    found = []
    for each in cell if isinstance(cell, list | tuple) else [cell]:
        if (
            isinstance(each, str | os.PathLike)
            and items.kind_of(Path(os.fspath(each).strip())) == items.IMAGE
        ):
            found.append(os.fspath(each).strip())
        elif pillow and isinstance(each, pillow.Image):
            found.append(each)
    return found


def _opened(picture: Any, folder: Path) -> Any:
    """Return an image in RGB, or a file's path: from the table's folder, or else from the current one."""
    if not isinstance(picture, str):
        return picture.convert("RGB")
    places = [folder / picture, folder / picture.replace("\\", "/"), Path(picture)]
    return next((place for place in places if os.path.isfile(place)), places[0])


def _prompt_column(rows: list[dict[Any, Any]], names: dict[Any, str]) -> Any:
    """Return the key of the prompts: by its name, or else that of the most words. None without any."""
    words = {}
    for key in names:
        texts = [_text_in(row.get(key)) for row in rows if not _pictures_in(row.get(key))]
        if any(texts):
            words[key] = sum(len(text.split()) for text in texts if text and not text.strip().isdigit())
    for wanted in _PROMPTS:
        for key in words:
            if _plain(names[key]) == wanted:
                return key
    return max(filter(words.get, words), key=words.__getitem__, default=None)


def _text_in(cell: Any) -> str | None:
    """Return a cell's text; of a list of a chat's turns, that of the user's first."""
    if isinstance(cell, list):
        turns = [turn for turn in cell if isinstance(turn, Mapping)]
        turn: Mapping[str, Any] = next((t for t in turns if t.get("role", t.get("from")) in _USERS), {})
        cell = turn.get("content", turn.get("value"))
        if isinstance(cell, list):
            cell = " ".join(str(part.get("text") or "") for part in cell if isinstance(part, Mapping))
        if isinstance(cell, str):
            cell = cell.replace(_LLAVA_PLACEHOLDER, "").strip()
    return cell if isinstance(cell, str) and cell.strip() else None
