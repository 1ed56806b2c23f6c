"""ONNX files on the Hugging Face hub, `hf:REPO/PATH`, as files on this machine. Imports no torch."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from graphcheck import progress
from graphcheck.cache_dir import cache_dir
from graphcheck.errors import GraphcheckError, InputError, RunError, first_line
from graphcheck.files import StrPath
from graphcheck.loading import external_data, specs

_GENAI_CONFIG = "genai_config.json"
_CONFIGS = ("config.json", _GENAI_CONFIG)
_USUAL_FOLDER = "onnx"  # where optimum and transformers.js put a repository's graphs
# A repository holds each graph in a dozen precisions. Of each role, the first set that it has whole is taken.
_ROLES = (
    (("encoder_model.onnx",),),
    (
        ("decoder_model_merged.onnx",),
        ("decoder_model.onnx", "decoder_with_past_model.onnx"),
        ("decoder_model.onnx",),
    ),
)
_WHOLE_MODEL = "model.onnx"
_NAMES_SHOWN = 6


def local(spec: StrPath) -> Path:
    """Return a path as it is; download an `hf:` file or folder, with its external data, and return that."""
    if not specs.on_hub(spec):
        return Path(spec)
    parts = os.fspath(spec).removeprefix("hf:").strip("/").split("/")
    if len(parts) < 2 or {"", ".", ".."} & set(parts):
        raise InputError(f"{spec} names no file on the hub.", "write it as hf:OWNER/NAME/PATH.")
    with _fetching(spec):
        repo = _Repo("/".join(parts[:2]))
        path = "/".join(parts[2:])
        graphs = [path] if path in repo.files else _graphs_in(repo, path)
        folder = posixpath.dirname(graphs[0])
        for graph in graphs:
            for location in _external_data(repo, graph):
                repo.fetch(posixpath.normpath(posixpath.join(folder, location)))
        for name in _CONFIGS:
            beside = posixpath.join(folder, name)
            if found := next((place for place in (beside, name) if place in repo.files), None):
                repo.fetch(found, beside)
        return repo.lay_out(path, graphs[0] if path in repo.files else folder)


@contextlib.contextmanager
def _fetching(spec: StrPath) -> Iterator[None]:
    try:
        from huggingface_hub import errors
    except ImportError as error:
        raise RunError(
            f"{spec} needs huggingface_hub: {first_line(error)}", 'run `pip install ".[hub]"` in the clone.'
        ) from error
    try:
        yield
    except GraphcheckError:
        raise
    except Exception as error:
        wrong = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError)
        raise (InputError if wrong else RunError)(
            f"Cannot fetch {spec}: {first_line(error)}",
            "check the repository's id, the network, and for a private one HF_TOKEN.",
        ) from error


class _Repo:
    """One commit of a repository. The hub's client downloads and keeps its files."""

    def __init__(self, name: str) -> None:
        import huggingface_hub

        self._hub: Any = huggingface_hub
        self.name, self._fetched = name, dict[str, Path]()
        if self._hub.is_offline_mode():
            snapshot = Path(self._hub.snapshot_download(name, allow_patterns=[], local_files_only=True))
            self._commit = snapshot.name
            self.files = {p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()}
        else:
            info = self._hub.model_info(name)
            self._commit, self.files = info.sha, {file.rfilename for file in info.siblings}

    def fetch(self, name: str, place: str = "") -> Path:
        """Download a file, which will lie at `place` or else at its own."""
        if name not in self.files:
            raise InputError(f"hf:{self.name} lacks {name}, which its graph needs.", "choose another file.")
        progress.step(f"fetching hf:{self.name}/{name}")
        path = self._fetched[place or name] = Path(self._hub.hf_hub_download(self.name, name))
        return path

    def lay_out(self, asked: str, result: str) -> Path:
        """Give what was fetched a folder of its own, with no other variant in it, and no symbolic link.

        onnx refuses external data behind a symbolic link, and a file that has several hard links.
        """
        root = (
            cache_dir("hub") / self.name.replace("/", "--") / self._commit / (asked.replace("/", "--") or "-")
        )
        for name, cached in self._fetched.items():
            target = root / name
            if not target.is_file() or target.stat().st_size != cached.stat().st_size:
                target.parent.mkdir(parents=True, exist_ok=True)
                partial = target.with_name(f".{uuid.uuid4().hex}.partial")
                try:
                    shutil.copyfile(cached, partial)
                    partial.replace(target)
                finally:
                    partial.unlink(missing_ok=True)
        return root / result


def _external_data(repo: _Repo, graph: str) -> list[str]:
    try:
        return external_data.locations(repo.fetch(graph))
    except DecodeError as error:
        raise InputError(
            f"hf:{repo.name}/{graph} is not an ONNX file.", "name one, or the folder that holds it."
        ) from error


def _listed_graphs(repo: _Repo, folder: str) -> list[str]:
    """Return the graphs that onnxruntime-genai's configuration names."""
    config = posixpath.join(folder, _GENAI_CONFIG)
    parts = json.loads(repo.fetch(config).read_bytes()).get("model", {}) if config in repo.files else {}
    names = (part.get("filename") for part in parts.values() if isinstance(part, dict))
    return [path for name in names if name and (path := posixpath.join(folder, name)) in repo.files]


def _graphs_in(repo: _Repo, path: str) -> list[str]:
    graphs = sorted(name for name in repo.files if name.lower().endswith(".onnx"))
    inside = [name for name in graphs if not path or name.startswith(f"{path}/")]
    for folder in (path, posixpath.join(path, _USUAL_FOLDER)):
        names = {posixpath.basename(name) for name in inside if posixpath.dirname(name) == folder}
        if listed := _listed_graphs(repo, folder):
            return listed
        roles = [next((one for one in sets if names.issuperset(one)), ()) for sets in _ROLES]
        chosen = [name for role in roles for name in role]
        if _WHOLE_MODEL in names and not all(roles):
            chosen = [_WHOLE_MODEL]
        if chosen:
            return [posixpath.join(folder, name) for name in chosen]
    if len(inside) == 1:
        return inside
    offered = inside or difflib.get_close_matches(path, graphs, _NAMES_SHOWN, cutoff=0)
    problem = "has several graphs and no plain one in" if inside else "has no ONNX file at"
    raise InputError(
        f"hf:{repo.name} {problem} {path or 'its top'}.",
        f"name one, such as {', '.join(offered[:_NAMES_SHOWN])}." if offered else "name another repository.",
    )
