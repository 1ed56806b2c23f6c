"""Measures what a process and its children take at their peak, from outside. It needs Linux's /proc."""

import contextlib
import os
import re
from pathlib import Path


def bytes_below(folder: Path, *, leaving_out: str = "") -> int:
    """Return the size of the files below a folder, but for those whose paths match a pattern."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            if not (leaving_out and re.search(leaving_out, path)):
                with contextlib.suppress(FileNotFoundError):
                    total += os.stat(path).st_size
    return total


def family(pid: int) -> list[int]:
    """Return a process and all its descendants."""
    pids = [pid]
    for parent in pids:
        with contextlib.suppress(OSError):  # it has ended
            for task in Path(f"/proc/{parent}/task").iterdir():
                pids += map(int, (task / "children").read_text().split())
    return pids


def deleted_but_mapped(pids: list[int], folder: Path) -> int:
    """Return the mapped bytes of a folder's deleted files, which still take their space."""
    spans = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                if line.endswith("(deleted)") and str(folder) in line:
                    addresses, _, offset, _, inode, *_ = line.split()
                    start, end = (int(address, 16) for address in addresses.split("-"))
                    spans[inode, offset] = end - start
    return sum(spans.values())


def private_memory(pids: list[int]) -> int:
    """Return the bytes of these processes that no file backs."""
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
            total += int(found[1]) << 10 if found else 0
    return total
