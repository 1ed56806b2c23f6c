"""Where a result goes: to one file, or to a folder that its user's loader takes in place of the given one.

A folder is made beside its place and renamed into it. It lists its files with their digests, so that a later
call can tell an earlier result, which it may replace, from a folder that holds anything else.
"""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from graphcheck import files, temporary
from graphcheck.errors import InputError, Unwritable
from graphcheck.graph import writing
from graphcheck.loading import hub_files
from graphcheck.loading.external_data import locations
from graphcheck.repair.request import MEGABYTE, FixRequest
from graphcheck.report.wording import some

_LISTING = ".graphcheck-fix"
_LISTING_BYTES_PER_FILE = 384  # a digest, and a name of the longest kind
_SIGNATURE_BYTES = 256  # more than a graph's signature takes
# Other graphs, and other frameworks' copies of the weights. No loader of these graphs reads one.
_WEIGHT_SUFFIXES = (
    *(".onnx", ".ort", ".data"),
    *(
        ".safetensors",
        ".bin",
        ".pt",
        ".pth",
        ".pt2",
        ".ckpt",
        ".h5",
        ".msgpack",
        ".ot",
        ".gguf",
        ".tflite",
        ".pb",
    ),
)
_LISTED_FILES = 4


class Destination(Protocol):
    """The place of a result. Its methods take the result's graphs in the order of the given ones."""

    @property
    def file_name(self) -> str | None:
        """What the one graph will be called; None if each keeps its name."""

    @property
    def remarks(self) -> list[str]:
        """What the user must know of a result there."""

    def check(self) -> None:
        """Raise an `InputError` unless a result may go there."""

    def size(self, graphs: Sequence[Path]) -> int:
        """Return the bytes that would be written, or slightly more."""

    def write(self, graphs: Sequence[Path]) -> int:
        """Write all or nothing, and return the bytes that were written."""


@dataclass(frozen=True)
class Room:
    """How large a result may be at its destination."""

    destination: Destination
    max_size: float | None

    def left_beside(self, graphs: Sequence[Path]) -> float:
        """Return the bytes by which these graphs may still grow; less than zero if they are too large."""
        if self.max_size is None:
            return math.inf
        return self.max_size * MEGABYTE - self.destination.size(graphs)

    def objection_to(self, graphs: Sequence[Path]) -> str | None:
        """Return why these graphs are too large; None if they fit."""
        if self.left_beside(graphs) >= 0:
            return None
        return f"it has {self.destination.size(graphs) / MEGABYTE:.4g} MB, over --max-size {self.max_size:g}"


def destination_of(request: FixRequest, onnx: files.StrPath | None, given: Sequence[Path]) -> Destination:
    """Return a folder for a folder, unless `--out` names an ONNX file; `given` is empty for an export."""
    out = request.out
    names_a_file = out.suffix.lower() == ".onnx"
    if names_a_file and len(given) > 1:
        raise InputError(
            f"{onnx} holds a model in {len(given)} files, and {out} is one.",
            f"name a folder, as with --out {out.with_suffix('')}.",
        )
    root = None if onnx is None or names_a_file else hub_files.local(onnx)
    if root is not None and root.is_dir():
        return _Folder(out, root, given)
    return _File(out, given[0] if given else None)


@dataclass(frozen=True)
class _File:
    out: Path
    given: Path | None

    @property
    def file_name(self) -> str:
        return self.out.name

    @property
    def remarks(self) -> list[str]:
        return []

    def check(self) -> None:
        writing.check_destination(self.out, self.given)

    def size(self, graphs: Sequence[Path]) -> int:
        return _size_when_saved(graphs[0], self.given)

    def write(self, graphs: Sequence[Path]) -> int:
        writing.write(graphs[0], self.out, self.given)
        return writing.size_of(self.out)


def _size_when_saved(graph: Path, given: Path | None) -> int:
    is_copied = graph == given and not locations(graph)
    return writing.size_of(graph) + (0 if is_copied else _SIGNATURE_BYTES)


class _Folder:
    """The checked graphs under their own names, with the given folder's configuration and tokenizer."""

    file_name = None

    def __init__(self, out: Path, root: Path, given: Sequence[Path]) -> None:
        self._out = out
        self._root = root
        self._given = given

        own = {graph.parent / name for graph in given for name in (graph.name, *locations(graph))}
        beside = {path for folder in (root, given[0].parent) for path in folder.iterdir()}
        for config in root.glob("*/config.json"):  # as sentence-transformers keeps its pooling
            if not (config.parent / _LISTING).exists():  # and no earlier result below the given folder
                beside.add(config)
        self._side_files = []
        self._left_out = []
        for path in sorted(beside - own):
            if not path.is_file() or path.name.startswith("."):
                continue
            if _holds_weights(path):
                self._left_out.append(path)
            elif not files.has_mark(path):  # which a report has
                self._side_files.append(path)

    @property
    def remarks(self) -> list[str]:
        if not self._left_out:
            return []
        names = some([path.name for path in self._left_out], _LISTED_FILES)
        return [f"These files were not checked, and are not in {self._out}: {names}."]

    def check(self) -> None:
        out = self._out
        if out.resolve() in (self._root.resolve(), *self._given[0].resolve().parents):
            raise InputError(f"{out} holds {self._given[0]}, an input of this call.", "choose another name.")
        if out.resolve() == Path.cwd():
            raise InputError(f"{out} is the current folder, which cannot be replaced.", "name a new one.")
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} exists, and is no folder.", "choose another name, or remove it.")
        stranger = _first_stranger_in(out) if out.exists() else None
        if stranger:
            raise InputError(
                f"{out} holds {stranger.relative_to(out)}, which is not as fix wrote it.",
                "choose another name, or remove the folder.",
            )
        files.check_place(out)

    def size(self, graphs: Sequence[Path]) -> int:
        listed = len(self._side_files) + 2 * len(graphs)  # a graph may have a data file
        side_bytes = sum(path.stat().st_size for path in self._side_files)
        graph_bytes = sum(map(_size_when_saved, graphs, self._given))
        return graph_bytes + side_bytes + listed * _LISTING_BYTES_PER_FILE

    def write(self, graphs: Sequence[Path]) -> int:
        self.check()
        target = self._out.resolve()
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            # Only a rename within one file system is atomic, so the folder is made beside its target.
            with temporary.folder(beside=target) as staging:
                partial = Path(staging, "new")
                self._fill(partial, graphs)
                _exchange(partial, target, aside=Path(staging, "old"))
        except OSError as error:
            raise Unwritable.of(self._out, error) from error
        return sum(path.stat().st_size for path in _files_in(target))

    def _fill(self, folder: Path, graphs: Sequence[Path]) -> None:
        def place_of(path: Path) -> Path:
            place = folder / path.relative_to(self._root)
            place.parent.mkdir(parents=True, exist_ok=True)
            return place

        for path in self._side_files:
            shutil.copyfile(path, place_of(path))
        for graph, given in zip(graphs, self._given, strict=True):
            # transformers.js fetches a graph's weights by this name, and does not ask the graph.
            optimums = f"{given.name}_data"
            data_name = optimums if optimums in locations(given) else f"{given.name}.data"
            writing.save(graph, place_of(given), given, data_name)

        digests = {path.relative_to(folder).as_posix(): writing.digest(path) for path in _files_in(folder)}
        (folder / _LISTING).write_text(json.dumps({files.MARK: digests}))


def _holds_weights(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith(_WEIGHT_SUFFIXES) or ".onnx_data" in name


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())


def _first_stranger_in(folder: Path) -> Path | None:
    """Return a file of a folder that `fix` did not write there, or that has been changed since."""
    listing = folder / _LISTING
    try:
        digests = dict(json.loads(listing.read_bytes())[files.MARK]) if listing.exists() else {}
    except (OSError, ValueError, KeyError, TypeError):  # somebody else's, or damaged
        return listing
    for path in _files_in(folder):
        listed = digests.get(path.relative_to(folder).as_posix())
        if path != listing and (listed is None or not path.is_file() or listed != writing.digest(path)):
            return path
    return None


def _exchange(partial: Path, target: Path, *, aside: Path) -> None:
    """Put a folder in another's place. That takes two renames, so a signal waits until both are done."""
    with files.signals_deferred():
        if target.exists():
            target.rename(aside)
        try:
            partial.rename(target)
        except OSError:
            if aside.exists():
                aside.rename(target)
            raise
