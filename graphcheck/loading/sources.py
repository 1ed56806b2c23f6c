"""Which source files are the user's own, and which packages are installed. Imports no torch."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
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
    for folder in sys.path:
        if os.path.isdir(folder) and os.access(folder, os.R_OK):
            names.update(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    return sorted(names)
