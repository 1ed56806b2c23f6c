"""Where graphcheck keeps what it can make again: exports, runtimes, and an interrupted zoo run's results."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path

import platformdirs


def cache_dir(part: str) -> Path:
    """Return one folder of the cache, which may not exist yet."""
    if chosen := os.environ.get("GRAPHCHECK_CACHE_DIR"):
        return Path(chosen).expanduser() / part
    root = platformdirs.user_cache_path("graphcheck")
    _make_private(root)
    return root / part


@functools.cache
def _make_private(root: Path) -> None:
    """Make a folder that only its owner can enter, as exports hold the user's weights."""
    with contextlib.suppress(OSError):  # a home may be read-only; whoever needs to write there says so
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
