"""Temporary folders that not even a killed run leaves for good.

A folder's process holds a lock in it, which the system frees however that process ends. Whoever next makes a
folder in the same place removes those whose lock is free.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import filelock

_PREFIX = "graphcheck-"
_LOCK = ".lock"
# Written once the lock is held. It names the machine, as a shared disk may not show another machine's locks.
_OWNER = ".graphcheck-owner"


class TemporaryFolder:
    """A new folder in the system's temporary one; or, hidden, `beside` a file that is about to be written."""

    def __init__(self, *, beside: Path | None = None) -> None:
        if beside is None:
            parent, prefix, suffix = Path(tempfile.gettempdir()), _PREFIX, ""
        else:
            parent, prefix, suffix = beside.parent, f".{_PREFIX}", ".partial"
        for earlier in parent.glob(f"{prefix}*{suffix}"):
            _remove_if_abandoned(earlier)

        self.path = Path(tempfile.mkdtemp(suffix, prefix, parent))
        self._lock = None
        try:
            self._lock = lock_of(self.path)
            if self._lock:  # without one, nobody else can tell when to remove it
                (self.path / _OWNER).write_text(platform.node(), encoding="utf-8")
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        remove_locked(self.path, self._lock)


@contextlib.contextmanager
def folder(*, beside: Path | None = None) -> Iterator[Path]:
    """Give the block a `TemporaryFolder`."""
    made = TemporaryFolder(beside=beside)
    try:
        yield made.path
    finally:
        made.remove()


def is_ours(path: Path) -> bool:
    """Say whether a folder is a `TemporaryFolder`."""
    return path.name.startswith(_PREFIX) and os.path.exists(path / _OWNER)


class Locked(Exception):
    """A living process holds a folder's lock."""


def lock_of(path: Path) -> filelock.BaseFileLock | None:
    """Take the lock of a folder, or raise `Locked`. Return None on a file system that has no locks."""
    import filelock  # here, as a backend's worker borrows this module in an environment without it

    lock = filelock.FileLock(path / _LOCK, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise Locked from None
    except (NotImplementedError, OSError):
        (path / _LOCK).touch()  # raises if it was the writing that failed
        return None
    return lock


def _empty(path: Path) -> None:
    """Remove all that a folder holds but its lock and its owner."""
    for item in path.iterdir():
        if item.is_dir() and not item.is_symlink():
            shutil.rmtree(item, ignore_errors=True)
        elif item.name not in (_LOCK, _OWNER):
            with contextlib.suppress(OSError):  # Windows keeps a file that is mapped
                item.unlink()


def remove_locked(path: Path, lock: filelock.BaseFileLock | None) -> None:
    """Remove a folder and free its lock. The owner goes last, so that a removal cut short is taken up."""
    with contextlib.suppress(FileNotFoundError):  # it has gone with a folder around it
        _empty(path)
    if lock:
        lock.release()
    shutil.rmtree(path, ignore_errors=True)


def _remove_if_abandoned(path: Path) -> None:
    with contextlib.suppress(
        OSError, ValueError, Locked
    ):  # it is no folder of ours, has just gone, or is in use
        is_this_users = not hasattr(os, "getuid") or path.lstat().st_uid == os.getuid()
        if path.is_symlink() or not is_this_users:
            return
        if (path / _OWNER).read_text(encoding="utf-8") == platform.node() and (lock := lock_of(path)):
            remove_locked(path, lock)
