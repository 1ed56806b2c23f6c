"""The key of an export: everything that could change the graph."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import torch

from graphcheck.export.fingerprint import Fingerprint, Opaque
from graphcheck.loading.failures import is_users
from graphcheck.loading.subject import Subject

_PACKAGE = Path(__file__).parents[1]


def key_of(subject: Subject, settings: Any, trace: str) -> str | None:
    """Return the key, or None where one could not be trusted."""
    program, digest = subject.program, Fingerprint()
    model = subject.module if program is None else (str(program), program.state_dict, program.constants)
    try:
        # The tracer freezes values as well as shapes, so the inputs count whole.
        digest.add([model, [(sample.args, sample.kwargs) for sample in subject.samples], settings, trace])
    except Opaque:
        return None
    ours = [str(file) for part in ("export", "loading") for file in (_PACKAGE / part).glob("*.py")]
    sources = file_digests(digest.files | _loaded_sources() | set(ours))
    digest.add([sources, _installed(), sys.version, str(torch.__version__), torch.get_default_dtype()])
    return digest.hexdigest()


def file_digests(files: Iterable[str]) -> dict[str, str]:
    """Return each file's SHA-256, or "" for one that cannot be read."""
    digests = dict.fromkeys(sorted(map(os.path.abspath, files)), "")
    for name in digests:
        with contextlib.suppress(OSError), open(name, "rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


@contextlib.contextmanager
def watching_sources() -> Iterator[set[str]]:
    """Collect the user's source files that the block loads: by import, by a loader, or through runpy."""
    before, found = _loaded_sources(), set()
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
        found.intersection_update(filter(is_users, list(found)))
        found |= _loaded_sources() - before


def _loaded_sources() -> set[str]:
    # Asking a lazy module for an attribute would import it.
    files = {object.__getattribute__(m, "__dict__").get("__file__") for m in _modules()}
    launchers = sysconfig.get_path("scripts")
    named = (file for file in files if isinstance(file, str) and os.path.isabs(file))
    return {file for file in named if is_users(file) and os.path.dirname(file) != launchers}


def _modules() -> list[Any]:
    return [module for module in list(sys.modules.values()) if issubclass(type(module), type(sys))]


def _installed() -> list[str]:
    """Return the name and version of every installed package, as its metadata folder spells them."""
    names: set[str] = set()
    for folder in filter(os.path.isdir, sys.path):
        with contextlib.suppress(OSError):
            names.update(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    return sorted(names)
