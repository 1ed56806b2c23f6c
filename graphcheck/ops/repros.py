"""Writes the reproducers that jobs sent back. Imports no torch."""

from __future__ import annotations

import base64
import dataclasses
import re
from collections.abc import Iterable
from pathlib import Path

from graphcheck import files
from graphcheck.ops import model
from graphcheck.ops.rows import OpRow

_NAME_LENGTH = 120


def write(rows: Iterable[OpRow], folder: files.StrPath) -> None:
    """Give each reproducer a folder of its own, and note the script's path in its diagnosis."""
    taken: set[str] = set()
    for row in rows:
        for outcome, diagnosis in list(row.diagnoses.items()):
            if not diagnosis.script:
                continue
            title = f"{row.group.name} {row.label} {'' if outcome == model.MISMATCH else outcome}"
            stem = re.sub(r"[^\w.]+", "-", title).strip(".-")[:_NAME_LENGTH]
            home, number = Path(folder, stem), 1
            while home.name.lower() in taken or _foreign(home, diagnosis.script):
                number += 1
                home = Path(folder, f"{stem}-{number}")
            taken.add(home.name.lower())
            # The script goes first: its mark is what makes the folder ours.
            for name in sorted(diagnosis.files, key=lambda name: not name.endswith(".py")):
                files.write_atomically(home / name, base64.b64decode(diagnosis.files[name]), lambda _: True)
            row.diagnoses[outcome] = dataclasses.replace(diagnosis, repro=str(home / diagnosis.script))


def _foreign(home: Path, script: str) -> bool:
    return home.exists() and not ((home / script).is_file() and files.has_mark(home / script))
