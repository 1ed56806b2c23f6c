"""Makes an ONNX file loadable whose external data lies behind links, as in the cache of the Hugging Face hub.

onnx refuses such data, since a link that came with a stranger's model could name any file of this machine. So
a symbolic link is followed only to where a model's own files are, and what is found there is copied.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx

from graphcheck import disk, progress
from graphcheck.errors import InputError


def without_links(path: Path, external: Iterable[onnx.TensorProto], scratch: Path) -> Path:
    """Return a graph's file itself; or, if these tensors of it lie behind links, a copy in `scratch`."""
    names = {entry.value for tensor in external for entry in tensor.external_data if entry.key == "location"}
    folder = path.parent.resolve()
    targets = {name: (folder / name).resolve() for name in names}
    has_links = any(target != folder / name or target.stat().st_nlink > 1 for name, target in targets.items())
    if not has_links:
        return path

    homes = _homes(path)
    for name, target in targets.items():
        if not any(target.is_relative_to(home) for home in homes):
            raise InputError(
                f"{path} keeps its weights in {name}, which is a link to {target}, outside its folder.",
                "if that is meant, copy the folder with its links resolved, as `cp -rL` does.",
            )
    targets[path.name] = path
    disk.require(sum(target.stat().st_size for target in targets.values()))
    progress.step(f"copying {path.name}, whose weights lie behind links")
    copy = Path(tempfile.mkdtemp(dir=scratch))
    for name, target in targets.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(target, copy / name)
    return copy / path.name


def _homes(path: Path) -> list[Path]:
    """Return the folders that a graph's links may lead into."""
    folder = path.parent.resolve()
    homes = [folder, path.resolve().parent]
    for parent in folder.parents:
        if parent.name == "snapshots":  # the hub's cache has blobs for each repository, and shared ones
            homes += [parent.parent / "blobs", parent.parent.parent / "blobs"]
    return homes
