"""What a piece of work read, so that its result is reused only while all of that stays as it was."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import hashlib
import json
import os
import re
import stat
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

from graphcheck.cache_dir import cache_dir
from graphcheck.files import StrPath
from graphcheck.loading.sources import OF_THE_MODEL, Owner, is_users, owner_of

# Up to here, hashing takes a few hundredths of a second. Larger files are known by their size and times.
HASHED_BYTES = 16 << 20

_KERNEL = ("/proc/", "/sys/", "/dev/")  # no files, and never twice the same
_READ_NATIVELY = "*.safetensors"  # opened unseen by Python, usually after a configuration that lies beside it
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_QUOTED_WORD = re.compile(rb"""["'](\w+)(?=["'])""")
_ASKING_OUTSIDE = frozenset({"subprocess.Popen", "os.system", "socket.connect", "sqlite3.connect"})
_ABSENT, _UNSTEADY = "absent", "changed while it was in use"


@dataclasses.dataclass(eq=False)
class Reads:
    """The files and folders that a block used, outside graphcheck's cache."""

    written: set[str] = dataclasses.field(default_factory=set)
    # What it read inside installed packages, and the folders that a library listed.
    of_libraries: set[str] = dataclasses.field(default_factory=set)
    tested: set[str] = dataclasses.field(default_factory=set)  # paths, not of files, that it asked about
    variables: set[str] = dataclasses.field(default_factory=set)
    used_relative_paths: bool = False
    asked_outside: bool = False  # the model's code ran a program, or used the network or a database
    _first_seen: dict[str, str] = dataclasses.field(default_factory=dict)

    def digests(self) -> dict[str, str]:
        """Digest each of the user's inputs. What the block made is none, nor is scratch that is gone."""
        found = {}
        for path, before in list(self._first_seen.items()):
            now = stamp(path)
            if now != _ABSENT or before == _ABSENT:
                steady = now == before or path in self.written or os.path.isdir(path)
                found[path] = _digest(path) if steady else _UNSTEADY
        for folder in {os.path.dirname(path) for path in found if path.endswith(".json")}:
            found |= digests(glob.glob(os.path.join(glob.escape(folder), _READ_NATIVELY)))
        return found

    def note(self, path: str, *, reads: bool, writes: bool) -> None:
        if reads and path not in self.written and path not in self._first_seen:
            self._first_seen[path] = stamp(path)
        if writes:
            self.written.add(path)


_watching: list[Reads] = []


@contextlib.contextmanager
def watching() -> Iterator[Reads]:
    """Note the files that the block opens or runs, or looks for in vain, and the folders that it lists."""
    _listen()
    _watching.append(reads := Reads())
    try:
        yield reads
    finally:
        _watching.remove(reads)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_on_event)  # for good: Python cannot remove one


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watching:
        return
    if event == "open":
        path, mode, flags = arguments
        # Folders are opened to make or remove scratch files, and by `os.open` even from another folder.
        is_input = os.path.isfile(path) if mode is None else not os.path.isdir(path)
        reads = is_input and not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        _note(path, reads=reads, writes=bool(flags & (os.O_WRONLY | os.O_RDWR)))
    elif event == "exec":  # an import may open only the compiled file
        name = getattr(arguments[0], "co_filename", "<")
        _note(None if name.startswith("<") else name)
    elif event in ("os.listdir", "os.scandir"):
        # Imports and the toolchain list the model's folder too, where unrelated files come and go.
        if (caller := _caller(sys._getframe().f_back)) in OF_THE_MODEL:
            _note("." if arguments[0] is None else arguments[0], by_library=caller is Owner.LIBRARY)
    elif event in _ASKING_OUTSIDE and _caller(sys._getframe().f_back) in OF_THE_MODEL:
        for watcher in _watching:
            watcher.asked_outside = True


def note_variable(name: str, asker: types.FrameType) -> None:
    """Note an environment variable that the model's code reads. The toolchain copies them all."""
    if _caller(asker) in OF_THE_MODEL:
        for watcher in _watching:
            watcher.variables.add(name)


def note_test(given: Any, asker: types.FrameType) -> None:
    """Note a path that the model's code asks about. If it is a file, native code may read that next."""
    if not isinstance(given, str | bytes | os.PathLike) or _caller(asker) not in OF_THE_MODEL:
        return
    if os.path.isfile(given):
        _note(given)
    elif path := _watched(given):
        for watcher in _watching:
            watcher.tested.add(path)


def _note(given: Any, *, reads: bool = True, writes: bool = False, by_library: bool = False) -> None:
    if not (path := _watched(given)):
        return
    for watcher in _watching:
        if is_users(path) and not by_library:
            watcher.note(path, reads=reads, writes=writes)
        elif reads:
            watcher.of_libraries.add(path)


def _watched(given: Any) -> str | None:
    """Return the whole path of something that may be an input."""
    if not isinstance(given, str | bytes | os.PathLike):  # a descriptor was noted when it was opened
        return None
    path = os.path.abspath(os.fsdecode(given))
    ours = tuple(os.path.abspath(cache_dir(part)) for part in ("exports", "zoo")) if is_users(path) else ()
    if "\0" in path or "__pycache__" in path or path.startswith(_KERNEL + ours):
        return None
    if not os.path.isabs(given):
        for watcher in _watching:
            watcher.used_relative_paths = True
    return path


def _caller(frame: types.FrameType | None) -> Owner:
    """Return whose code led to this frame, through however much of the standard library."""
    while frame:
        name = frame.f_code.co_filename
        is_standard = name.startswith(("<frozen", _STANDARD_LIBRARY)) and "-packages" not in name
        if "importlib._bootstrap" in name or f"importlib{os.sep}metadata" in name:
            break
        if not is_standard:
            return owner_of(name)
        frame = frame.f_back
    return Owner.TOOLCHAIN


def digests(paths: Iterable[str]) -> dict[str, str]:
    """Return, for each file or folder, a text that changes when it does."""
    return {path: _digest(path) for path in sorted(map(os.path.abspath, paths))}


def stamp(path: StrPath) -> str:
    """Return a file's size, and the times of its last write and its last change of any kind."""
    try:
        facts = os.stat(path)
    except OSError:
        return _ABSENT
    return f"{facts.st_size} bytes at {facts.st_mtime_ns} and {facts.st_ctime_ns}"


def _digest(path: str) -> str:
    try:
        facts = os.stat(path)
        if stat.S_ISDIR(facts.st_mode):
            return _hash(sorted(set(os.listdir(path)) - {"__pycache__"}))
        if not stat.S_ISREG(facts.st_mode):
            return os.urandom(16).hex()  # a pipe may give anything the next time
        with open(path, "rb") as file:
            large = facts.st_size > HASHED_BYTES
            return stamp(path) if large else hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return _ABSENT


def variables(paths: Iterable[str]) -> str:
    """Digest the environment variables that these source files name. The values may be secrets."""
    names: set[bytes] = set()
    for path in paths:
        if path.endswith(".py") and os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                source = file.read()
            if b"environ" in source or b"getenv" in source:
                names.update(_QUOTED_WORD.findall(source))
    return _hash(sorted(pair for pair in os.environ.items() if os.fsencode(pair[0]) in names))


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
