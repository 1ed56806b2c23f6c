"""ONNX files on the Hugging Face hub, `hf:REPO/PATH`, as files on this machine. Imports no torch."""

from __future__ import annotations

import contextlib
import difflib
import json
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from graphcheck.errors import GraphcheckError, InputError, RunError, first_line
from graphcheck.files import StrPath
from graphcheck.loading import external_data, hub_access, hub_repository, specs
from graphcheck.loading.hub_repository import Repository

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
_BESIDE_A_DECODER = ("embed_tokens.onnx", "vision_encoder.onnx")  # transformers.js's, for one of embeddings
_VARIANT = re.compile(r"(.*_)?model[_.-].+\.onnx", re.IGNORECASE)  # such as model_q4.onnx
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_NAMES_SHOWN = 6


def local(spec: StrPath, note: Callable[[str], None] = lambda _: None) -> Path:
    """Return a path as it is; download an `hf:` file or folder, with its external data, and return that.

    `note` hears of it if the hub's cache stood in for the hub.
    """
    if not specs.on_hub(spec):
        return Path(spec)
    with _fetching(spec):
        repo, path = hub_repository.open_at(spec)
        graphs = [path] if path in repo.files else _graphs_in(repo, path)
        folder = posixpath.dirname(graphs[0])
        for graph in graphs:
            for location in _external_data(repo, graph):
                repo.fetch(posixpath.normpath(posixpath.join(posixpath.dirname(graph), location)))
        for name in _CONFIGS:
            beside = posixpath.join(folder, name)
            if found := next((place for place in (beside, name) if place in repo.files), None):
                repo.fetch(found, beside)
        if repo.found.snapshot:
            note(f"{repo.found.notice} The graphs: {', '.join(graphs)}.")
        return repo.lay_out(path) / (path if path in repo.files else folder)


def tokenizer_home(spec: StrPath) -> hub_access.ModelHome:
    """Return where the tokenizer of an `hf:` file or folder is: beside it, or at the repository's top."""
    with _fetching(spec):
        repo, path = hub_repository.open_at(spec)
    folder = posixpath.dirname(path) if path in repo.files else path
    arg = {"revision": repo.revision} if repo.revision else {}
    if folder and any(posixpath.join(folder, name) in repo.files for name in _TOKENIZER_FILES):
        arg["subfolder"] = folder
    return hub_access.ModelHome(str(repo.found.snapshot or repo.name), arg)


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
        failure = InputError if isinstance(error, errors.HFValidationError) else RunError
        raise hub_access.refusal(str(spec), error) or failure(
            f"Cannot fetch {spec}, and it is not cached: {first_line(error)}",
            "check the repository's id, the network and HF_HUB_OFFLINE.",
        ) from error


def _external_data(repo: Repository, graph: str) -> list[str]:
    try:
        return external_data.locations(repo.fetch(graph))
    except DecodeError as error:
        raise InputError(
            f"{repo}/{graph} is not an ONNX file.", "name one, or the folder that holds it."
        ) from error


def _listed_graphs(repo: Repository, folder: str) -> list[str]:
    """Return the graphs that onnxruntime-genai's configuration names."""
    config = posixpath.join(folder, _GENAI_CONFIG)
    parts = json.loads(repo.fetch(config).read_bytes()).get("model", {}) if config in repo.files else {}
    names = (part.get("filename") for part in parts.values() if isinstance(part, dict))
    return [path for name in names if name and (path := posixpath.join(folder, name)) in repo.files]


def _graphs_in(repo: Repository, path: str) -> list[str]:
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
        elif chosen:
            chosen += [name for name in _BESIDE_A_DECODER if name in names]
        if chosen:
            return [posixpath.join(folder, name) for name in chosen]
    # The one variant that happens to be cached is not what the folder means.
    if len(inside) == 1 and (repo.is_listed_whole or not _VARIANT.fullmatch(posixpath.basename(inside[0]))):
        return inside
    if not repo.is_listed_whole:
        held = ", ".join(graphs[:_NAMES_SHOWN]) or "none"
        raise hub_access.not_cached(f"{repo}/{path}", repo.found, f"of the graphs, it has {held}.")
    offered = inside or difflib.get_close_matches(path, graphs, _NAMES_SHOWN, cutoff=0)
    problem = "has several graphs and no plain one in" if inside else "has no ONNX file at"
    raise InputError(
        f"{repo} {problem} {path or 'its top'}.",
        f"name one, such as {', '.join(offered[:_NAMES_SHOWN])}." if offered else "name another repository.",
    )
