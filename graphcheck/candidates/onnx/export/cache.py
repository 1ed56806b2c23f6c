"""Exports on disk, by key.

There are no locks. An entry appears and vanishes by a rename, and a reader checks what it copied, so
a race or a damaged entry is only ever a miss.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from graphcheck.cache_dir import cache_dir
from graphcheck.candidates.onnx.export import footprint
from graphcheck.errors import InputError

DEFAULT_MEGABYTES = 4096

_FORMAT = 3  # of an index; an entry in another is a miss
_INDEX = "entry.json"
# Only folders with these names are ever removed. The user may keep other things in the same place.
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}")
_SCRATCH_NAME = re.compile(r"partial-[0-9a-f]{32}")
_ABANDONED_SECONDS = 3600  # no run takes so long to fill a scratch folder, so its run was killed
_CHUNK_BYTES = 1 << 20


class _CacheEntry(NamedTuple):
    """An export on disk. Entries sort by when they were last used."""

    last_used: float
    size: int
    path: Path


def folder() -> Path:
    """Return where the entries are."""
    return cache_dir("exports")


def bound() -> int:
    """Return how many bytes the cache may hold."""
    given = os.environ.get("GRAPHCHECK_CACHE_MB") or str(DEFAULT_MEGABYTES)
    if not given.strip().isdecimal():
        raise InputError(f"GRAPHCHECK_CACHE_MB is {given!r}.", "set it to a whole number of megabytes.")
    return int(given) << 20


def fetch(key: str, destination: Path) -> dict[str, Any] | None:
    """Copy an entry's files into a folder, and return the facts that were stored with them; or None."""
    entry = folder() / key
    try:
        index = json.loads((entry / _INDEX).read_bytes())
        if index["format"] != _FORMAT or not footprint.holds(index["footprint"]):
            return None
        for stored_name, checksum in index["files"].items():
            name = Path(stored_name).name  # a damaged index must not lead out of the folders
            if _copy(entry / name, destination / name) != checksum:
                return None
        with contextlib.suppress(OSError):  # a cache may be read-only
            os.utime(entry)  # marks it as used
        return index["facts"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # it is absent or damaged
        return None


def store(key: str, files: list[Path], facts: dict[str, Any], used: Mapping[str, Any]) -> None:
    """Keep an export, which holds while its footprint, `used`, does. A full disk is no failure."""
    partial = _scratch()
    with contextlib.suppress(OSError):
        try:
            partial.mkdir(parents=True)
            checksums = {file.name: _copy(file, partial / file.name) for file in files}
            index = {"format": _FORMAT, "files": checksums, "facts": facts, "footprint": dict(used)}
            (partial / _INDEX).write_text(json.dumps(index), encoding="utf-8")
            _remove(folder() / key)
            partial.rename(folder() / key)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    with contextlib.suppress(OSError):
        _evict()


def _scratch() -> Path:
    """Return a new path beside the entries, which no reader looks at."""
    return folder() / f"partial-{uuid.uuid4().hex}"


def _copy(source: Path, target: Path) -> int:
    """Copy a file, and return the checksum of what was copied."""
    checksum = 0
    with source.open("rb") as reader, target.open("wb") as writer:
        while chunk := reader.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
            writer.write(chunk)
    return checksum


def _remove(entry: Path) -> None:
    """Remove an entry. It is renamed first, so that it vanishes at once."""
    with contextlib.suppress(OSError):  # it is not there, or another run was first
        shutil.rmtree(entry.rename(_scratch()))


def _evict() -> None:
    """Remove abandoned scratch folders, and the entries that were used longest ago until the rest fit."""
    entries = []
    for path in folder().iterdir():
        with contextlib.suppress(OSError):  # another run has removed it
            last_used = path.stat().st_mtime
            if _ENTRY_NAME.fullmatch(path.name):
                size = sum(file.stat().st_size for file in path.iterdir())
                entries.append(_CacheEntry(last_used, size, path))
            elif _SCRATCH_NAME.fullmatch(path.name) and time.time() - last_used > _ABANDONED_SECONDS:
                _remove(path)
    room = bound()
    for entry in sorted(entries, reverse=True):
        room -= entry.size
        if room < 0:
            _remove(entry.path)
