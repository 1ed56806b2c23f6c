"""Where graphcheck keeps what it can make again: exports, runtimes, and an interrupted zoo run's results."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs


def cache_dir(part: str) -> Path:
    """Return one folder of the cache, which may not exist yet."""
    root = os.environ.get("GRAPHCHECK_CACHE_DIR") or platformdirs.user_cache_dir("graphcheck")
    return Path(root).expanduser() / part
