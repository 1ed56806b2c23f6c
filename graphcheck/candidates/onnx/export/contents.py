"""Tells quickly whether any of some thousands of files has changed, also after they were installed anew.

A file whose size and times are as they were is unchanged: the time of its last change cannot be set back, as
the time of its last write can. Only for another file is the content looked at.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import hashlib
import os
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphcheck.loading import reading, sources

_HAS_TIME_OF_CHANGE = os.name != "nt"  # on Windows, `st_ctime` is when the file was made
_REMEMBERED_FILES = 1 << 15  # several times as many as torch and a large library load


class Stamp(NamedTuple):
    """What the file system says of a file or a folder. Times are in nanoseconds."""

    size: int
    written: int
    changed: int


class _NotedHash(NamedTuple):
    """A file's hash in its package's `RECORD`."""

    digest: str
    noted: int  # when the `RECORD` was written, in nanoseconds


_ABSENT = Stamp(size=-1, written=0, changed=0)


def describe(paths: Iterable[str]) -> dict[str, tuple[Stamp, str]]:
    """Return the stamp and the content's digest of each file or folder, which may be absent."""
    described = {}
    for path in paths:
        stamp = _stamp(path)
        described[path] = stamp, _content(path, stamp)
    return described


def unchanged(described: Mapping[str, Sequence[Any]]) -> bool:
    """Say whether all of these have the content that they were described with."""
    for path, (stamp, content) in described.items():
        now = _stamp(path)
        is_untouched = _HAS_TIME_OF_CHANGE and now == tuple(stamp)
        if not is_untouched and _content(path, now) != content:
            return False
    return True


@functools.lru_cache(_REMEMBERED_FILES)
def is_older(compiled: str, source: Stamp) -> bool:
    """Say whether a compiled file exists, and was written before its source last changed."""
    stamp = _stamp(compiled)
    return stamp != _ABSENT and stamp.written < source.changed


def _stamp(path: str) -> Stamp:
    try:
        facts = os.stat(path)
    except OSError:
        return _ABSENT
    changed = facts.st_ctime_ns if _HAS_TIME_OF_CHANGE else facts.st_mtime_ns
    return Stamp(facts.st_size, facts.st_mtime_ns, changed)


def _read_content(path: str, stamp: Stamp) -> str:
    """Return a digest of the content, or else the stamp, for a file that is too large or cannot be read."""
    is_large = stamp.size > reading.HASHED_BYTES
    # Without a time of change, an edit can hide from the installer's hash. It is then only a last resort.
    if stamp != _ABSENT and (_HAS_TIME_OF_CHANGE or is_large):
        installed = _as_installed(path, stamp)
        if installed:
            return installed
    with contextlib.suppress(OSError):
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            return reading.digests([path])[path]
        if stat.S_ISREG(mode) and not is_large:
            return hashlib.sha1(Path(path).read_bytes(), usedforsecurity=False).hexdigest()
    return str(stamp)


# Only with a time of change does an equal stamp prove an equal content.
_content = functools.lru_cache(_REMEMBERED_FILES)(_read_content) if _HAS_TIME_OF_CHANGE else _read_content


def _as_installed(path: str, stamp: Stamp) -> str | None:
    """Return the installer's own hash of a file, if the file has not been touched since that was noted."""
    site = sources.site_of(path)
    if not site:
        return None
    record = _noted_hashes(site).get(path.removeprefix(site).replace(os.sep, "/"))
    if record is None or stamp.changed > record.noted:
        return None
    return record.digest


@functools.cache
def _noted_hashes(site: str) -> dict[str, _NotedHash]:
    """Return, for each file of a site's packages, its hash in a `RECORD` and when that was written."""
    hashes = {}
    for record in glob.glob(os.path.join(glob.escape(site), "*.dist-info", "RECORD")):
        stamp = _stamp(record)
        noted = min(stamp.written, stamp.changed)
        with contextlib.suppress(OSError):  # the package's files are then read themselves
            for line in Path(record).read_text(encoding="utf-8", errors="replace").splitlines():
                name, _, rest = line.partition(",")
                if rest.startswith("sha"):
                    hashes[name] = _NotedHash(rest, noted)
    return hashes
