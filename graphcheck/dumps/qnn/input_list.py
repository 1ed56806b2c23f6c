"""The list of input files that a run was fed: a line for each sample, with `name:=path` or bare paths."""

from __future__ import annotations

import os
import re
from pathlib import Path, PurePosixPath

from graphcheck.dumps import checks
from graphcheck.errors import InputError

_USUAL = re.compile(r"(.*(input|raw).*list.*|inputs?)\.txt", re.IGNORECASE)
_MOST_BYTES = 16 << 20


def find(output: Path, named: str | None) -> Path | None:
    """Look in the output folder and above it, for the list that the command named or for a usual name."""
    for folder in (output, output.parent):
        with checks.reading(folder, "a folder"):
            usual = [folder / name for name in os.listdir(folder) if _USUAL.fullmatch(name)]
        if named and (file := _located(folder, named)):
            return file
        if not named and len(usual) == 1:
            return usual[0]
    return None


def files(listing: Path, sample: int, home: Path) -> list[tuple[str, str]]:
    """Return a sample's names, which may be empty, and files. None may lie outside `home`."""
    with checks.reading(listing, "a list of inputs"):
        text = checks.head(listing, _MOST_BYTES).decode("utf-8-sig")
    lines = [words for line in text.splitlines() if (words := line.split()) and line.lstrip()[0] not in "#%"]
    if sample >= len(lines):
        raise InputError(f"{listing} has no line for sample {sample}.")
    found = []
    for name, _, path in (word.rpartition(":=") for word in lines[sample]):
        if not (file := _located(home, path) or _located(listing.parent, path)):
            raise InputError(f"{listing} names {path}, which is not under {home}.")
        found.append((name, str(file)))
    return found


def _located(folder: Path, path: str) -> Path | None:
    """The path is one of the device or of another folder, so take the longest end of it that is here."""
    parts = [part for part in PurePosixPath(path.replace("\\", "/")).parts if part.strip("/.")]
    files = (folder.joinpath(*parts[start:]) for start in range(len(parts)))
    return next(
        (f for f in files if os.path.isfile(f) and f.resolve().is_relative_to(folder.resolve())), None
    )
