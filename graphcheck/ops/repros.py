"""Writes the reproducers that jobs sent back. Imports no torch."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable
from pathlib import Path

from graphcheck import files
from graphcheck.errors import InputError
from graphcheck.ops.rows import Row

_NAME_LENGTH = 120


def check_folder(folder: files.StrPath) -> None:
    """Refuse a destination that cannot be a folder, before the work is done."""
    if Path(folder).exists() and not Path(folder).is_dir():
        raise InputError(f"{folder} is a file.", "give --repro a folder.")


def write(rows: Iterable[Row], folder: files.StrPath) -> None:
    """Give each row's reproducer a folder of its own, and note the script's path in the row."""
    taken: set[str] = set()
    for row in rows:
        if not (row.diagnosis and row.diagnosis.script):
            continue
        stem = re.sub(r"[^\w.]+", "-", f"{row.group.name} {row.label}").strip(".-")[:_NAME_LENGTH]
        home, number = Path(folder, stem), 1
        while home.name.lower() in taken or _foreign(home, row.diagnosis.script):
            number += 1
            home = Path(folder, f"{stem}-{number}")
        taken.add(home.name.lower())
        # The script goes first: its mark is what makes the folder ours.
        for name in sorted(row.diagnosis.files, key=lambda name: not name.endswith(".py")):
            files.write_atomically(
                home / name, base64.b64decode(row.diagnosis.files[name]), lambda path: True
            )
        row.repro = str(home / row.diagnosis.script)


def _foreign(home: Path, script: str) -> bool:
    return home.exists() and not ((home / script).is_file() and files.has_mark(home / script))
