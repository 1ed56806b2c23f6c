"""Lists the items of `--inputs`: the files of a folder, or the lines of a text."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graphcheck.dumps.checks import natural
from graphcheck.errors import InputError
from graphcheck.loading import data_files, media, texts
from graphcheck.results import Gap

IMAGE, SOUND, ARRAY, TEXT, PAIR = "image", "sound", "array", "text", "pair"
PICTURED = "picture and text"

_KINDS = {
    **dict.fromkeys(media.IMAGE_SUFFIXES, IMAGE),
    **dict.fromkeys((*media.SOUND_SUFFIXES, *media.UNREAD_SOUND_SUFFIXES), SOUND),
    **dict.fromkeys((".npy", ".npz", ".safetensors", ".pt", ".pth"), ARRAY),
    ".txt": TEXT,
}
# Labels and notes lie beside the samples of most data sets, often one for each.
_BESIDE = (TEXT, ".json", ".jsonl", ".csv", ".tsv", ".xml", ".yaml", ".yml", ".md", "")
_LITTER = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")

Entry = tuple[str, Any] | Gap  # a name, with a file, a line, a pair of texts or a `Pictured`


@dataclass(frozen=True)
class Listing:
    """Items of one kind, in order."""

    kind: str  # one of the six above, or else the files' suffix
    entries: Callable[[], Iterator[Entry]]
    total: int
    notice: str | None = None


def kind_of(path: Path) -> str:
    """Return what a file holds, by its suffix."""
    return _KINDS.get(path.suffix.lower(), path.suffix.lower())


def listing(path: Path, *, any_kind: bool) -> Listing:
    """List a folder or one file. Of a folder's kinds of file, the commonest is taken."""
    if not path.is_dir():
        data_files.check_file(path)
        if kind_of(path) == TEXT:
            texts.require_decodable(path)
        return _of_files(kind_of(path), {path.name: path}, [], None)
    files, gaps = _walk(path)
    counts = collections.Counter(map(kind_of, files.values()))
    known = list(dict.fromkeys(_KINDS.values()))
    usable = [kind for kind in (*known, *(sorted(counts) if any_kind else ())) if counts[kind]]
    if not usable:
        raise InputError(
            f"{path} holds no image, sound, array or .txt file, and no input_0.pb.",
            "check the path; for other files, define preprocess(item) in a model file.",
        )
    kind = max(usable, key=lambda kind: (kind not in _BESIDE, counts[kind]))
    taken = {name: file for name, file in files.items() if kind_of(file) == kind}
    others = [name for name in files if name not in taken]
    notice = (
        f"Only the {kind} files of {path} are samples; {len(others)} more, such as {others[0]}, are not."
        if others
        else None
    )
    return _of_files(kind, taken, gaps, notice)


def _of_files(kind: str, files: dict[str, Path], gaps: list[Gap], notice: str | None) -> Listing:
    def entries() -> Iterator[Entry]:
        yield from gaps
        for name, file in files.items():
            yield from _lines(name, file) if kind == TEXT else [(name, file)]

    return Listing(kind, entries, sum(1 for _ in entries()), notice)


def _walk(root: Path) -> tuple[dict[str, Path], list[Gap]]:
    found, gaps = [], list[Gap]()

    def unreadable(error: OSError) -> None:
        gaps.append(
            Gap(os.path.relpath(error.filename, root), f"the folder cannot be read: {error.strerror}")
        )

    def wanted(name: str) -> bool:
        return not name.startswith(".") and name not in _LITTER

    for folder, folders, names in os.walk(root, onerror=unreadable, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}  # a link may lead back up
        folders[:] = [name for name in folders if wanted(name) and (here / name).resolve() not in above]
        found += [(here / name).relative_to(root) for name in names if wanted(name)]
    found.sort(key=lambda file: ([natural(part.lower()) for part in file.parts], file))
    return {file.as_posix(): root / file for file in found}, gaps


def _lines(name: str, file: Path) -> Iterator[Entry]:
    try:
        texts.require_decodable(file)
    except InputError as error:
        yield Gap(name, error.clause)
        return
    with file.open(encoding=texts.ENCODING) as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield f"{name}:{number}", line.removesuffix("\n")
