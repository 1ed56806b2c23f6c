"""Which source files are the user's own, and which packages are installed. Imports no torch."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

_NOT_USERS = tuple(
    os.path.join(spelling, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    )
    for spelling in (folder, os.path.realpath(folder))
)


def is_users(filename: str) -> bool:
    """Say whether a source file lies outside installed packages and outside graphcheck."""
    if filename.startswith("<"):
        return False
    return not (filename.startswith(_NOT_USERS) or _resolved(filename).startswith(_NOT_USERS))


@functools.lru_cache(4096)
def _resolved(filename: str) -> str:
    return os.path.realpath(filename)


def digests(files: Iterable[str]) -> dict[str, str]:
    """Return each file's SHA-256, or "" for one that cannot be read."""
    digests = dict.fromkeys(sorted(map(os.path.abspath, files)), "")
    for name in digests:
        with contextlib.suppress(OSError), open(name, "rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


@contextlib.contextmanager
def watching() -> Iterator[set[str]]:
    """Collect the user's source files that the block loads: by import, by a loader, or through runpy."""
    before, found = loaded(), set()
    open_code, get_code = io.open_code, SourceFileLoader.get_code

    def opened(path: str) -> Any:
        found.add(path)
        return open_code(path)

    def compiled(loader: SourceFileLoader, name: str) -> Any:
        found.add(loader.path)
        return get_code(loader, name)

    io.open_code, SourceFileLoader.get_code = opened, compiled  # type: ignore[method-assign,assignment]
    try:
        yield found
    finally:
        io.open_code, SourceFileLoader.get_code = open_code, get_code  # type: ignore[method-assign]
        found -= {file for file in found if not is_users(file)}
        found |= loaded() - before


def loaded() -> set[str]:
    """Return the user's source files that are imported now."""
    # Asking a lazy module for an attribute would import it.
    files = {object.__getattribute__(m, "__dict__").get("__file__") for m in _modules()}
    launchers = sysconfig.get_path("scripts")
    named = (file for file in files if isinstance(file, str) and os.path.isabs(file))
    return {file for file in named if is_users(file) and os.path.dirname(file) != launchers}


def _modules() -> list[Any]:
    return [module for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]


def installed() -> list[str]:
    """Return the name and version of every installed package, as its metadata folder spells them."""
    names: set[str] = set()
    for folder in filter(os.path.isdir, sys.path):
        with contextlib.suppress(OSError):
            names.update(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    return sorted(names)
