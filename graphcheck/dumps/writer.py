"""Writes graphcheck's own dumps: whole or not at all, and never over somebody else's files."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from graphcheck import files, layouts, temporary
from graphcheck.dumps.checks import NARROW
from graphcheck.dumps.native import FORMAT, MANIFEST, STAGING, STAMP, SWAPPING
from graphcheck.dumps.statistics import summarize
from graphcheck.errors import InputError, Unwritable

SIDES = ("torch", "onnx", "candidate")
_NAME_LENGTH = 80


class Writer:
    """One side of a dump."""

    def __init__(self, folder: Path, layout: str | None = None, values: bool = True) -> None:
        self.folder, self.values = folder, values
        self.layout = (
            None if layout is None or layouts.canonical(layout) in layouts.HOST else layouts.canonical(layout)
        )
        self.records: list[dict[str, Any]] = []
        with _writing(folder):
            folder.mkdir(exist_ok=True)

    def add(self, name: str, array: np.ndarray, role: str, **described: Any) -> dict[str, Any]:
        """Write one tensor, and return its record in the manifest."""
        layout = self.layout if self._takes_layout(array) else None
        record: dict[str, Any] = {"order": len(self.records), "name": name, "role": role}
        record |= {"node": None, "op": None, "module": None, "modules": [], "source": None, **described}
        record |= {"shape": list(array.shape), "dtype": array.dtype.name, "layout": layout}
        record |= {"statistics": summarize(array), "file": None}
        if self.values:
            stem = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("_.")[-_NAME_LENGTH:]
            record["file"] = f"{len(self.records):05}_{stem}.npy"
            stored = layouts.to_device(array, layout) if layout else np.asarray(array, order="C")
            widened = stored.astype(np.float32) if array.dtype.name in NARROW else stored
            with _writing(self.folder):
                np.save(self.folder / record["file"], widened, allow_pickle=False)
        self.records.append(record)
        return record

    def finish(self, **header: Any) -> None:
        """Write the manifest, with each tensor and each call on a line of its own."""
        calls = header.pop("calls", [])
        text = files.json_text({"format": FORMAT, **header}).rstrip().removesuffix("}").rstrip()
        for key, records in (("tensors", self.records), ("calls", calls)):
            lines = (f"\n    {json.dumps(files.strict_json(record), allow_nan=False)}" for record in records)
            text += f',\n  "{key}": [{",".join(lines)}\n  ]'
        with _writing(self.folder):
            (self.folder / MANIFEST).write_text(text + "\n}\n", encoding="utf-8")

    def _takes_layout(self, array: np.ndarray) -> bool:
        if self.layout is None:
            return False
        rank = layouts.rank(self.layout)
        return array.ndim > 1 if rank is None else array.ndim == rank


def check_destination(folder: Path) -> None:
    """Refuse anything but a new folder, an empty one, or an earlier dump."""
    if not folder.exists() or _is_ours(folder):
        return
    if not folder.is_dir():
        raise InputError(f"{folder} is a file.", "name a new or empty folder.")
    for item in folder.iterdir():
        side = item.name in SIDES and _is_ours(item)
        if not (side or item.name == STAGING or (item.is_file() and files.has_mark(item))):
            raise InputError(
                f"{folder} holds {item.name}, which graphcheck did not write.", "name a new or empty folder."
            )


@contextlib.contextmanager
def staged(folder: Path, sides: tuple[str, ...]) -> Iterator[dict[str, Path]]:
    """Yield a scratch folder for each side; they replace the earlier dump only once all are whole."""
    with _claimed(folder) as staging:
        yield {side: staging / side for side in sides}
        targets = {side: destination(folder, side, sides) for side in sides}
        with _writing(folder), files.signals_deferred():
            for side, target in targets.items():
                _check_free(staging / side, target)
            (staging / SWAPPING).touch()  # until it is gone, readers refuse the whole folder
            for old in (*(folder / side for side in SIDES), folder):
                _clear(old, keep_folder=old == folder)
            for side, target in targets.items():
                _move(staging / side, target)
            (staging / SWAPPING).unlink()


@contextlib.contextmanager
def _claimed(folder: Path) -> Iterator[Path]:
    """Keep other runs out of a folder, and yield its staging folder, cleared of what a killed run left."""
    staging = folder / STAGING
    with _writing(folder):
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        if not staging.exists():  # or else another run may be moving its files, and the lock comes first
            check_destination(folder)
        staging.mkdir(parents=True, exist_ok=True)
        try:
            lock = temporary.lock_of(staging)
        except temporary.Locked:
            cause = f"Another run is writing a dump to {folder}."
            raise InputError(cause, "wait for it, or name another folder.") from None
    try:
        with _writing(folder):
            check_destination(folder)
            for side in SIDES:
                shutil.rmtree(staging / side, ignore_errors=True)
        yield staging
    finally:
        if not (staging / SWAPPING).exists():  # half a dump must go on being refused
            temporary.remove_locked(staging, lock)
        elif lock:
            lock.release()
        for path in made:
            with contextlib.suppress(OSError):  # it holds the dump, or what somebody put there meanwhile
                path.rmdir()


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Report an error of the block as that of the dump's folder, by the name that the user gave."""
    try:
        yield
    except OSError as error:
        raise Unwritable.of(
            folder.parent.parent if folder.parent.name == STAGING else folder, error
        ) from error


def destination(folder: Path, side: str, sides: tuple[str, ...]) -> Path:
    return folder / side if len(sides) > 1 else folder


def _is_ours(folder: Path) -> bool:
    return (folder / STAMP).is_file()


def _check_free(source: Path, target: Path) -> None:
    """The user may have put files of their own into an earlier dump."""
    ours = files.listed_in(target)
    for item in source.iterdir():
        if item.name not in ours and os.path.lexists(target / item.name):
            raise InputError(
                f"{target / item.name} was not written by graphcheck.", "name a new or empty folder."
            )


def _clear(folder: Path, keep_folder: bool) -> None:
    if _is_ours(folder):
        for name in files.listed_in(folder):
            (folder / name).unlink()
        (folder / STAMP).unlink()
        if not keep_folder and not folder.is_symlink() and not any(folder.iterdir()):
            folder.rmdir()


def _move(source: Path, target: Path) -> None:
    names = sorted(item.name for item in source.iterdir())
    target.mkdir(exist_ok=True)
    (target / STAMP).write_text("".join(f"{name}\n" for name in names))
    for name in names:
        (source / name).replace(target / name)
