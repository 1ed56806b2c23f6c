"""Carries a job's files to a worker that shares no file system with us."""

from __future__ import annotations

import ast
import base64
import contextlib
import glob
import itertools
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from graphcheck.errors import InputError
from graphcheck.loading import external_data, shards, specs
from graphcheck.zoo.plan import PATH_OPTIONS, ZooJob

MAX_BYTES = 1 << 30


def files_of(job: ZooJob) -> list[Path]:
    """Return the model's code, what it imports or names beside it, and the files of its options."""
    models = [specs.file_of(spec)[0] for spec in (job.model, job.options.get("against")) if spec]
    imports_from = [model.parent for model in models if model]
    if job.folder:
        imports_from.append(Path(job.folder))
    pending = _named(job)
    found: set[Path] = set()
    while pending:
        path = pending.pop()
        if path in found or not os.path.exists(path):
            continue
        found.add(path)
        if path.is_dir():
            above = {folder.resolve() for folder in (path, *path.parents)}  # a link may lead back up
            inside = (p for p in path.iterdir() if not p.name.startswith((".", "__pycache__")))
            pending += [p for p in inside if not (p.is_symlink() and p.resolve() in above)]
        elif path.suffix.lower() == ".py" and imports_from:
            modules, texts = mentions(path)
            for folder, name in itertools.product(imports_from, modules):
                pending += [folder / f"{name}.py", folder / name]
            pending += filter(None, (_beside(path.parent, text) for text in texts))
        elif path.suffix.lower() == ".onnx":
            pending += _external_data(path)
        elif shards.leads_to_shards(path):
            with contextlib.suppress(InputError):  # the job will report it
                pending += shards.files_of(path)
    return sorted(path for path in found if path.is_file())


def _named(job: ZooJob) -> list[Path]:
    """Return the files and folders that a job itself names."""
    paths = {key: job.options[key] for key in PATH_OPTIONS if key in job.options}
    if "weights" in paths:
        paths["weights"] = specs.weights_of(paths["weights"])[0]
    if "against" in paths:
        paths["against"] = specs.file_of(paths["against"])[0]
    named = [*paths.values(), *(p for pattern in job.files for p in glob.glob(pattern, recursive=True))]
    named += [specs.file_of(job.model)[0], *job.options.get("custom_ops", ())]
    if job.folder:
        top = job.model.partition(":")[0].partition(".")[0]
        named += [Path(job.folder, top), Path(job.folder, f"{top}.py")]
    return [Path(path) for path in named if path and os.path.exists(path)]


def mentions(file: Path) -> tuple[set[str], set[str]]:
    """Return the top-level modules that a source file imports, and its string constants."""
    modules, texts = set(), set()
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):  # the job will report it
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module:
                modules.add(node.module.partition(".")[0])
            elif isinstance(node, ast.Import | ast.ImportFrom):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                texts.add(node.value)
    return modules, texts


def _beside(folder: Path, text: str) -> Path | None:
    parts = PurePosixPath(text.lstrip("/")).parts
    if not parts or ".." in parts or any(part.startswith(".") for part in parts):
        return None
    path = folder.joinpath(*parts)
    return path if os.path.exists(path) else None


def _external_data(path: Path) -> Iterator[Path]:
    with contextlib.suppress(Exception):  # the job will report a damaged file
        yield from filter(None, (_beside(path.parent, name) for name in external_data.locations(path)))


def pack(job: ZooJob) -> dict[str, Any]:
    """Return a job's files as JSON data."""
    if "save" in job.options:
        raise InputError(f"{job.key.name} would save its conversion on a worker.", "leave the key save out.")
    files = files_of(job)
    if (size := sum(file.stat().st_size for file in files)) > MAX_BYTES:
        raise InputError(
            f"The files of {job.key.name} take {size >> 20} MB, and a job can carry {MAX_BYTES >> 20} MB.",
            "have its model file fetch the weights on the worker.",
        )
    root = Path(os.path.commonpath([path.parent for path in (*files, *_named(job))])) if files else None
    contents = {
        f.relative_to(root or "").as_posix(): base64.b64encode(f.read_bytes()).decode() for f in files
    }
    return {"root": root and os.path.join(root, ""), "contents": contents}


def unpack(parcel: dict[str, Any], folder: Path) -> None:
    """Write the files of `pack` under a folder."""
    for name, content in parcel["contents"].items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(base64.b64decode(content))
