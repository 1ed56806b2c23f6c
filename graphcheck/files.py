"""Writing result files: atomically, and never over somebody else's file."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from graphcheck import temporary
from graphcheck.errors import InputError, Unwritable

StrPath = str | os.PathLike[str]

# Every text file that graphcheck writes carries this near its start: a JSON key, or a comment.
MARK = "written_by_graphcheck"
_HEAD_BYTES = 2048
# Lists the files of a dump that graphcheck wrote. With it, a dump that has lost its manifest is not taken
# for a plain folder.
STAMP = ".graphcheck-dump"


def head(path: Path) -> bytes:
    """Return the start of a file that may be about to be replaced."""
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.", "choose another place.") from error


def has_mark(path: Path) -> bool:
    """Say whether graphcheck wrote this file."""
    return MARK.encode() in head(path)


def listed_in(folder: Path) -> set[str]:
    """Return the names of a dump's files that graphcheck wrote; none can lead out of the folder."""
    if not (folder / STAMP).is_file():
        return set()
    return set((folder / STAMP).read_text(errors="replace").splitlines()) & {f.name for f in folder.iterdir()}


def check_writable(path: StrPath, ours: Callable[[Path], bool] = has_mark) -> None:
    """Refuse a destination that holds something which graphcheck did not write."""
    target = Path(path)
    if os.path.isdir(target):
        raise InputError(f"{target} is a folder.", "name a file to write.")
    if os.path.isfile(target) and target.stat().st_size and not ours(target):
        raise InputError(
            f"{target} exists, and graphcheck did not write it.", "choose another name, or remove the file."
        )


def check_place(path: StrPath, *, is_folder: bool = False) -> None:
    """Refuse a place where a file, or the files of a folder, could not be written. Nothing is left there.

    It is tried, since permissions tell nothing of a full disk or of a folder such as /proc.
    """
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path) or is_folder):
        return  # a pipe or a device, which is written as it is
    target = Path(os.path.realpath(path))
    try:
        with contextlib.suppress(FileNotFoundError):
            target.stat()  # raises for a name that is too long, or that leads through a file
        folder = target if is_folder else target.parent
        while not folder.exists() and folder != folder.parent:  # the missing ones will be made
            folder = folder.parent
        if not folder.is_dir():
            raise InputError(f"{path} is a file.", "name a folder.")
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(b"\0")
    except OSError as error:
        raise Unwritable.of(path, error) from error


def write_atomically(path: StrPath, data: str | bytes, ours: Callable[[Path], bool] = has_mark) -> None:
    """Write a whole file or nothing."""
    check_writable(path, ours)
    payload = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or a device cannot be renamed over
            Path(path).write_bytes(payload)
            return
        with replacing(path) as partial:
            partial.write_bytes(payload)
    except OSError as error:
        raise Unwritable.of(path, error) from error


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Give the block a file to write, which takes the place of `path` once the block has succeeded."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with temporary.folder(beside=target) as folder:  # only a rename within one file system is atomic
        partial = folder / "file"
        yield partial
        partial.replace(target)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM during the block, and then raise the first that came."""
    if threading.current_thread() is not threading.main_thread():  # which alone may handle signals
        yield
        return

    received: list[int] = []
    handlers_before = {}
    for number in (signal.SIGINT, signal.SIGTERM):
        handlers_before[number] = signal.signal(number, lambda arrived, _frame: received.append(arrived))
    try:
        yield
    finally:
        for number, handler in handlers_before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def command_line(words: Sequence[str]) -> str:
    """Return a command as this system's shell takes it."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def strict_json(value: Any) -> Any:
    """Return `value` with each non-finite number as a string that `float` reads."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))
    if isinstance(value, str):
        return str(value)  # and no subclass, which YAML's writers refuse
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return value


def json_text(document: dict[str, Any]) -> str:
    """Serialize a document as strict JSON that starts with its format number and our mark."""
    marked = {"format": document["format"], MARK: True, **document}
    return json.dumps(strict_json(marked), indent=2, allow_nan=False) + "\n"
