"""Finds the dumps under a path, whatever their format, and picks one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from graphcheck.dumps import (
    ascend,
    ascend_statistics,
    cann,
    checks,
    mindspore,
    msprobe,
    native,
    onnx_data,
    plain,
    polygraphy,
    qnn,
)
from graphcheck.dumps.dump import Dump, Run
from graphcheck.errors import InputError
from graphcheck.files import StrPath

# Each takes a folder and the names of its files. The first that recognizes a folder reads it.
_READERS = (
    native.runs, msprobe.runs, qnn.runs, mindspore.runs, onnx_data.runs, cann.runs, ascend_statistics.runs,
    polygraphy.runs, plain.runs, qnn.loose_runs,
)  # fmt: skip
_OWN_SUBFOLDERS = (native.runs, msprobe.runs, qnn.runs)
MAX_DEPTH = 10
MAX_FOLDERS = 50_000
_FORMATS = (
    "graphcheck's own, CANN, MindSpore, msprobe, qnn-net-run, Polygraphy, ONNX test data, or .npy files"
)
_LISTED = 3


def open_dump(path: StrPath) -> Dump:
    """Open the dump at or under `path`. Of several steps, ranks or devices, the first is taken."""
    given = os.fspath(path)
    with checks.reading(given, "a dump"):
        runs = _runs(given)
    if not runs:
        raise _nothing_in(given)
    taken = given if os.path.isfile(given) else runs[0].path
    with checks.reading(taken, "a dump"):
        dump = runs[0].open()
        dump.unread += ascend.absent(taken) if os.path.isdir(taken) else []
    if problem := next((entry.problem for entry in dump.unread if not dump.entries), None):
        raise problem if len({gap.why for gap in dump.gaps}) == 1 else dump.nothing_compared()
    if not dump.entries and not dump.calls:
        raise InputError(f"{taken} lists no tensors.", "check what the dump was told to record.")
    dump.samples = [run for run in runs[1:] if run.series and run.series == runs[0].series]
    # What was fed is no other dump, once it has been read as this one's inputs.
    fed = {os.path.dirname(os.path.abspath(entry.file)) for entry in dump.entries if entry.role == "input"}
    samples = set(dump.samples)
    runs = [runs[0], *(run for run in runs[1:] if not (run in samples or _is_among(run, fed)))]
    if len(runs) > 1:
        others = ", ".join(run.path for run in runs[1 : 1 + _LISTED]) + (", ..." * (len(runs) > 1 + _LISTED))
        dump.notices.insert(
            0,
            f"{given} holds {len(runs)} dumps; took {runs[0].path}. To pick another, give its path: {others}",
        )
    if os.path.isfile(given) and dump.path == Path(given).parent:
        dump.path = Path(given)
    return dump


def _is_among(run: Run, folders: set[str]) -> bool:
    path = os.path.abspath(run.path)
    return run.stray and bool(folders & {path, os.path.dirname(path)})


def _runs(path: str) -> list[Run]:
    if os.path.isdir(path):
        return sorted(_walk(path), key=lambda run: run.stray)
    file = path if os.path.exists(path) else path.rpartition("#")[0]
    if not os.path.isfile(file):
        return []
    real = os.path.realpath(file) if os.path.islink(file) else file
    folder, names = os.path.dirname(real) or ".", [os.path.basename(real)]
    runs = qnn.loose_runs(folder, names) or _recognize(folder, names)[1]
    return runs if file == path else [run for run in runs if run.path.endswith(path[len(file) :])]


def _recognize(folder: str, names: list[str]) -> tuple[object, list[Run]]:
    return next(((reader, runs) for reader in _READERS if (runs := reader(folder, names))), (None, []))


def _walk(root: str) -> Iterator[Run]:
    pending, seen = [(root, 0)], 0
    while pending:
        folder, depth = pending.pop()
        with checks.reading(folder, "a folder"), os.scandir(folder) as listing:
            items = [item for item in listing if item.name == native.STAMP or not item.name.startswith(".")]
        staging = Path(folder, native.STAGING)
        if staging.is_dir() and (not items or (staging / native.SWAPPING).exists()):
            raise native.incomplete(folder)
        reader, runs = _recognize(folder, sorted(item.name for item in items if item.is_file()))
        yield from runs
        if reader in _OWN_SUBFOLDERS or depth == MAX_DEPTH:
            continue
        children = [item.path for item in items if item.is_dir(follow_symlinks=False)]
        pending += [(child, depth + 1) for child in sorted(children, key=checks.natural, reverse=True)]
        seen += len(children)
        if seen > MAX_FOLDERS:
            raise InputError(f"{root} has over {MAX_FOLDERS} folders.", "give the dump's own folder.")


def _nothing_in(path: str) -> InputError:
    if not os.path.exists(path):
        return InputError(f"{path} does not exist.", "give a dump's folder or file.")
    if os.path.isdir(path):
        names = sorted(os.listdir(path))
        cause = f"{path} holds no dump, only {', '.join(names[:_LISTED])}" if names else f"{path} is empty"
        return InputError(
            f"{cause}{', ...' if len(names) > _LISTED else '.'}", f"give a folder with a dump: {_FORMATS}."
        )
    if os.path.isfile(path) and checks.head(path, 1) == b"\x80":
        return InputError(
            f"{path} is a pickle, which graphcheck never loads.", "save the arrays as .npy files."
        )
    return InputError(
        f"{path} is not a dump that graphcheck knows.", f"give one of these, unpacked: {_FORMATS}."
    )
