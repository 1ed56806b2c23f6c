"""What an export used that only running it shows: files, imports, environment variables, exporter settings.

The key of an entry holds what is known before the export. Its footprint holds the rest, and is looked at
again before the entry is used. An export changes some of this itself, by setting a variable or importing a
module, so there both the state before it and the state after it count as unchanged.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import time
import types
import uuid
import zipimport
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from graphcheck.candidates.onnx.export import contents, patches, registered
from graphcheck.loading import reading, sources

# torch and the exporters read these when they are imported, or in native code, where nothing can watch.
_TOOLCHAIN_VARIABLES = ("TORCH", "PYTORCH", "ATEN_", "FX_", "ONNX", "PYTHONOPTIMIZE")
# torch sets this itself, to a place in the temporary folder, of which each command has its own.
_SCRATCH_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_SETTING_TYPES = frozenset({bool, int, float, str, type(None)})
_SHARED_LIBRARY = re.compile(r" (/.*\.so[.\d]*)$", re.MULTILINE)
_NANOSECONDS = 10**9  # in a second
_START_DOUBT_SECONDS = 1.05  # Linux gives the time of its boot, and so of a process's start, in whole seconds

# Python runs a module as it was when it was imported. None was before this moment, or only just.
_STARTED = min(time.time(), psutil.Process().create_time() + _START_DOUBT_SECONDS)
_RUN = uuid.uuid4().hex  # tells this process from a later one that gets the same id


@dataclasses.dataclass
class _Fork:
    """The last fork on the way to this process. What its parent had not imported was imported since."""

    moment: float = _STARTED
    inherited: frozenset[str] = frozenset()  # the names of modules

    def note(self) -> None:
        self.moment = time.time()
        self.inherited = frozenset(sys.modules)


_FORK = _Fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_FORK.note)


class _Searches:
    """A finder of modules that finds none, and notes what was looked for, and in which package's folders."""

    def __init__(self) -> None:
        self.folders: dict[str, list[str] | None] = {}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        self.folders[name] = None if path is None else list(path)


@dataclasses.dataclass
class Watch:
    """What has been seen of an export."""

    reads: reading.Reads
    searches: _Searches
    environment_before: dict[str, str]
    settings_before: dict[str, str]

    def footprint(self, made: Sequence[Path]) -> dict[str, Any] | None:
        """Return the footprint as JSON, or None if the export asked what cannot be looked at again.

        Native code writes the files that the export `made`, so reading them back looks like reading an input.
        """
        if self.reads.asked_outside:
            return None
        own = {os.path.abspath(file) for file in made}
        read = {path: digest for path, digest in self.reads.digests().items() if path not in own}
        code = _loaded_code()
        files = contents.describe(code)
        may_run_old_code = _may_run_old_code(files)
        doubtful = _doubtful_compiled_files(code, files)
        files |= contents.describe((doubtful | self.reads.of_libraries) - own)
        variables = sorted(self.reads.variables)
        return {
            "read": read,
            "files": files,
            "tested": {path: os.path.exists(path) for path in self.reads.tested - own},
            "folder": os.getcwd() if self.reads.used_relative_paths else None,
            "origins": self._origins(),
            "variables": variables,
            "environments": [
                _environment(self.environment_before, variables),
                _environment(os.environ, variables),
            ],
            "settings": [self.settings_before, _exporter_settings()],
            "process": _process() if may_run_old_code else None,
        }

    def _origins(self) -> list[tuple[str, list[str] | None, str | None]]:
        """Return where each package came from, and which modules were looked for in vain."""
        loaded = sources.namespaces()
        searched = {name: folders for name, folders in self.searches.folders.items() if name not in loaded}
        for name, names in loaded.items():
            is_package = "." not in name and not name.startswith("__") and names.get("__name__") == name
            if is_package and names.get("__file__") and names.get("__spec__"):
                searched[name] = None
        return [(name, folders, _origin(name, folders)) for name, folders in searched.items()]


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    """Note what the block uses."""
    searches = _Searches()
    environment_before = dict(os.environ)
    settings_before = _exporter_settings()
    sys.meta_path.insert(0, searches)
    try:
        with reading.watching() as reads, patches.lookups_heard(reading.note_variable, reading.note_test):
            yield Watch(reads, searches, environment_before, settings_before)
    finally:
        sys.meta_path.remove(searches)


def prepare() -> None:
    """Digest the loaded code now, so that the processes forked from this one need not each do it."""
    contents.describe(_loaded_code())


def holds(footprint: Mapping[str, Any]) -> bool:
    """Say whether everything in a footprint is as it was. An empty one always holds."""
    if not footprint:
        return True
    return (
        footprint["process"] in (None, _process())
        and footprint["folder"] in (None, os.getcwd())
        and _environment(os.environ, footprint["variables"]) in footprint["environments"]
        and reading.digests(footprint["read"]) == footprint["read"]
        and all(os.path.exists(path) == existed for path, existed in footprint["tested"].items())
        and all(_origin(name, folders) == origin for name, folders, origin in footprint["origins"])
        and _settings_hold(*footprint["settings"])
        and contents.unchanged(footprint["files"])
    )


def _process() -> str:
    """Return a name that no other process has, not even one that was forked from this."""
    return f"{_RUN} {os.getpid()}"


def _environment(environment: Mapping[str, str], names: Sequence[str]) -> str:
    """Return a digest of these variables, and the toolchain's. The values may be secrets."""
    wanted = {name.upper() for name in names}  # as Windows keeps them
    chosen = []
    for name, value in environment.items():
        is_toolchains = name.startswith(_TOOLCHAIN_VARIABLES) and name != _SCRATCH_VARIABLE
        if is_toolchains or name.upper() in wanted:
            chosen.append((name, value))
    return hashlib.sha256(ascii(sorted(chosen)).encode()).hexdigest()


def _origin(name: str, folders: list[str] | None) -> str | None:
    """Return the file that a module was imported from, or else would be.

    That is "" for a module without a file, and None if there is no such module. `folders` are its package's.
    """
    module = sys.modules.get(name)
    if module is not None:
        return str(sources.names_of(module).get("__file__") or "")
    if folders is None:
        spec = importlib.util.find_spec(name)
    else:  # by its last name alone, since its package may not be imported
        spec = importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], folders)
    if spec is None:
        return None
    return str(spec.origin) if spec.has_location else ""


def _loaded_code() -> dict[str, str | None]:
    """Return the file of every imported module, with its compiled file, and the native libraries in use."""
    files: dict[str, str | None] = dict.fromkeys(torch.ops.loaded_libraries)
    for names in sources.namespaces().values():
        if names.get("__name__") == "__main__":
            continue  # a launcher; a script of the user's is in the key
        loader = names.get("__loader__")
        file = loader.archive if isinstance(loader, zipimport.zipimporter) else names.get("__file__")
        if isinstance(file, str) and os.path.isabs(file):
            files[file] = getattr(names.get("__spec__"), "cached", None)
    with contextlib.suppress(OSError):  # only Linux lists them
        mapped = _SHARED_LIBRARY.findall(Path("/proc/self/maps").read_text(errors="replace"))
        files |= dict.fromkeys(file for file in set(mapped) if sources.site_of(file))
    return files


def _may_run_old_code(files: Mapping[str, tuple[contents.Stamp, str]]) -> bool:
    """Say whether any file may have changed after its import. The export then holds in this process only."""
    since_fork = _imported_since_fork()
    for file, (stamp, _) in files.items():
        earliest_import = _FORK.moment if file in since_fork else _STARTED
        if stamp.changed > earliest_import * _NANOSECONDS:
            return True
    return False


def _doubtful_compiled_files(
    code: Mapping[str, str | None], files: Mapping[str, tuple[contents.Stamp, str]]
) -> set[str]:
    """Return the compiled files that are older than their source's last change.

    Python keeps running a compiled file after an edit that leaves the source's size and time alone.
    """
    doubtful = set()
    for source, compiled in code.items():
        stamp, _ = files[source]
        if compiled and contents.is_older(compiled, stamp):
            doubtful.add(compiled)
    return doubtful


def _imported_since_fork() -> set[str | None]:
    """Return the files of the modules that this process did not inherit."""
    files = {name: names.get("__file__") for name, names in sources.namespaces().items()}
    inherited = {file for name, file in files.items() if name in _FORK.inherited}
    return set(files.values()) - inherited


def _exporter_settings() -> dict[str, str]:
    """Return a digest of each loaded module of the exporters, for what a program has assigned to it."""
    digests = {}
    for module, names in sources.namespaces().items():
        if f"{module}.".startswith(registered.EXPORTERS):
            settings = _settings_in(names)
            for kind in registered.classes_of(module, names):
                settings += _settings_in(vars(kind))
            digests[module] = hashlib.sha256(ascii(settings).encode()).hexdigest()[:16]
    return digests


def _settings_in(names: Mapping[str, Any]) -> list[Any]:
    """Return the plain values of a module or a class, and which function each name stands for."""
    settings: list[Any] = []
    for name, value in list(names.items()):
        if type(value) in _SETTING_TYPES and not name.startswith("__"):
            settings += [name, value]
        elif type(value) is types.FunctionType:
            settings += [name, value.__code__.co_qualname]
    return settings


def _settings_hold(before: Mapping[str, str], after: Mapping[str, str]) -> bool:
    """Say whether the exporters' modules are set as they were before an export, or as they were after it.

    A module that was loaded before the export may have been changed, and only a loaded one can tell. So each
    of those must be loaded now too.
    """
    now = _exporter_settings()
    if not before.keys() <= now.keys():
        return False
    used = now.keys() & after.keys()
    return all(now[name] in (before.get(name), after[name]) for name in used)
