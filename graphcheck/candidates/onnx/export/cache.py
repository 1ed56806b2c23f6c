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
from typing import Any

from graphcheck.cache_dir import cache_dir
from graphcheck.candidates.onnx.export import footprint
from graphcheck.errors import InputError

DEFAULT_MEGABYTES = 4096

_FORMAT = 3
_INDEX = "entry.json"
_OURS = re.compile(r"[0-9a-f]{64}|partial-[0-9a-f]{32}")
_ABANDONED_SECONDS = 3600
_CHUNK = 1 << 20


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
    """Copy an entry's files into a folder, and return the facts that were stored with them."""
    entry = folder() / key
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # a miss
        index = json.loads((entry / _INDEX).read_bytes())
        if index["format"] != _FORMAT or not footprint.holds(index["footprint"]):
            return None
        names = {Path(name).name: checksum for name, checksum in index["files"].items()}
        if all(_copy(entry / name, destination / name) == checksum for name, checksum in names.items()):
            with contextlib.suppress(OSError):  # a cache may be read-only
                os.utime(entry)
            return index["facts"]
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
    return folder() / f"partial-{uuid.uuid4().hex}"


def _copy(source: Path, target: Path) -> int:
    checksum = 0
    with source.open("rb") as reader, target.open("wb") as writer:
        while chunk := reader.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
            writer.write(chunk)
    return checksum


def _remove(entry: Path) -> None:
    with contextlib.suppress(OSError):  # it is not there, or another run was first
        shutil.rmtree(entry.rename(_scratch()))


def _evict() -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    entries = []
    for entry in folder().iterdir():
        with contextlib.suppress(OSError):  # another run has removed it
            used = entry.stat().st_mtime
            partial = entry.name.startswith("partial")
            if _OURS.fullmatch(entry.name) and not partial:
                entries.append((used, sum(file.stat().st_size for file in entry.iterdir()), entry))
            elif _OURS.fullmatch(entry.name) and time.time() - used > _ABANDONED_SECONDS:
                _remove(entry)
    left = bound()
    for _, size, entry in sorted(entries, reverse=True):
        left -= size
        if left < 0:
            _remove(entry)
