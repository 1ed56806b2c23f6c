"""Gives freed memory back while a long run makes large tensors.

A tape's many small objects land between the large blocks, and glibc then cannot reuse those: without this,
200 layers of 16 MB grow the process by a gigabyte.
"""

from __future__ import annotations

import ctypes
import sys

_EVERY_BYTES = 256 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_made = 0


def made(nbytes: int) -> None:
    """Note that a tensor was made."""
    global _made
    _made += nbytes
    if _made > _EVERY_BYTES and _trim is not None:
        _made = 0
        _trim(0)
