"""Finds a model's weights in `--weights`: a state dict, or a training checkpoint. Nothing in it is run."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_safe_globals, safe_globals

from graphcheck.errors import InputError
from graphcheck.files import StrPath
from graphcheck.loading import data_files, inert_pickle, shards, specs
from graphcheck.loading.inert_pickle import Inert, as_mapping

_NESTED_UNDER = ("state_dict", "model_state_dict", "model")  # where training scripts put the weights
_AVERAGED = ("state_dict_ema", "model_ema")
# What DataParallel and Lightning's usual attribute prepend; torch.compile's name may stand at any depth.
_WRAPPERS = re.compile(r"((module|model)\.)*")
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")

Table = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The part of a file that belongs to the model, named from the model down, and without `_orig_mod`."""

    path: Path
    tensors: dict[str, Any]  # mapped from the file, where its format allows that
    versions: dict[str, Any] | None  # a state dict's `_metadata`, by module


def read(
    spec: StrPath, own: Collection[str], notices: list[str], renamed: Callable[[str], str] = str
) -> Checkpoint:
    """Return the weights in a file for a model whose state dict has the names `own`.

    `renamed` gives the name that the model's library makes of a stored one.
    """
    path, key = specs.weights_of(spec)
    content, load = _open(path)
    table, key = _table_in(content, path, key, notices)
    state = {uncompiled(str(name)): value for name, value in (as_mapping(table) or {}).items()}
    prefix = f"{key}." if key else _prefix(state, set(map(uncompiled, own)), renamed, path)
    inside = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    if not inside:
        raise InputError(f"{path} has no weights under {key or 'any key'}.", "give this model's checkpoint.")
    if others := [name for name in state if not name.startswith(prefix)]:
        notices.append(
            f"The weights under {prefix[:-1]} in {path} were loaded, "
            f"and not {len(others)} more, such as {others[0]}."
        )
    with data_files.reading(path, "a file from torch.save"):
        tensors = load(inside)
    if unread := [name for name, value in tensors.items() if isinstance(value, Inert)]:
        raise _pickled(path, f"{unread[0]} in ")
    return Checkpoint(path, tensors, _versions(table, prefix))


def uncompiled(name: str) -> str:
    """Return a name as it is without torch.compile's wrappers."""
    return _COMPILED.sub("", name)


def _versions(table: Any, prefix: str) -> dict[str, Any] | None:
    """Return the `_metadata` of the modules under a prefix; None if the table has none."""
    metadata = as_mapping(inert_pickle.attribute(table, "_metadata"))
    if not metadata:
        return None
    versions = {}
    for module, facts in metadata.items():  # a compiled module follows its wrapper, and so replaces it
        dotted = uncompiled(f"{module}.")
        if dotted.startswith(prefix):
            # The file does not choose how it is loaded: `assign=True` leaves this key in a state dict.
            kept = {k: v for k, v in (as_mapping(facts) or {}).items() if k != "assign_to_params_buffers"}
            versions[dotted.removeprefix(prefix).removesuffix(".")] = kept
    return versions


def hyper_parameters(spec: StrPath, wanted: Callable[[str], bool], notices: list[str]) -> dict[str, Any]:
    """Return the wanted arguments of the constructor in a Lightning checkpoint, if they are plain values."""
    content = as_mapping(_open(specs.weights_of(spec)[0])[0]) or {}
    saved = as_mapping(content.get("hyper_parameters")) or {}
    plain = {name: value for name, value in saved.items() if wanted(name) and _is_plain(value)}
    if plain:
        notices.append(f"The model got {', '.join(plain)} from the checkpoint's hyper_parameters.")
    if objects := [name for name in saved if wanted(name) and name not in plain]:
        notices.append(
            f"These hyper_parameters are pickled objects, and were not read: {', '.join(objects)}."
        )
    return plain


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, str | int | float)


def _open(path: Path) -> tuple[Any, Callable[[Table], dict[str, Any]]]:
    """Return the content of a file, or of all shards, and what gives a table of it real tensors."""
    files = shards.files_of(path)
    if len(files) == 1:
        return _open_file(files[0])
    merged: dict[str, Any] = {}
    for file in files:
        content, load = _open_file(file)
        tensors = load(as_mapping(content) or {})
        if twice := merged.keys() & tensors.keys():
            raise InputError(f"{file} holds {min(twice)}, as another shard does.", "save the model again.")
        merged |= tensors
    return merged, dict


def _open_file(path: Path) -> tuple[Any, Callable[[Table], dict[str, Any]]]:
    data_files.check_file(path)
    if path.suffix.lower() == ".safetensors":
        return data_files.read_safetensors(path), dict
    try:
        # timm has always saved its arguments, also in torch's format from before 1.6, which is no zip file.
        with safe_globals(list({argparse.Namespace} - set(get_safe_globals()))):
            return data_files.read_torch(path, mapped=zipfile.is_zipfile(path)), dict
    except InputError as error:
        if not (isinstance(error.__cause__, pickle.UnpicklingError) and zipfile.is_zipfile(path)):
            raise
    with data_files.reading(path, "a file from torch.save"):
        archive = inert_pickle.Archive(path)
    return archive.content, archive.tensors


def _table_in(content: Any, path: Path, key: str | None, notices: list[str]) -> tuple[Any, str | None]:
    """Return the table of weights or its stand-in, and the user's key if that is still to be a prefix."""
    top = as_mapping(content)
    if top is None:
        if isinstance(content, Inert):
            raise _pickled(path)
        raise InputError(f"{path} holds a {type(content).__name__}.", "save the model's state_dict().")
    tables = {name: table for name, value in top.items() if (table := as_mapping(value)) is not None}
    if key in tables:
        return top[key], None
    weighty = [name for name, table in tables.items() if table and all(map(_is_tensor, table.values()))]
    name = next((name for name in _NESTED_UNDER if name in tables), None)
    if name is None and weighty and not any(map(_is_tensor, top.values())):
        if len(weighty) > 1:
            raise _several(path, weighty)
        name = weighty[0]
    if name is None:
        if any(isinstance(top.get(name), Inert) for name in _NESTED_UNDER):
            raise _pickled(path)
        return content, key
    if averaged := next((other for other in _AVERAGED if other in tables and other != name), None):
        notices.append(f"The {name} of {path} was loaded. For its averaged weights, give {path}:{averaged}.")
    return top[name], key


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or inert_pickle.is_tensor(value)


def _prefix(state: Table, own: set[str], renamed: Callable[[str], str], path: Path) -> str:
    """Return the name that the model had in whatever was trained: the one with most of its weights."""
    if all(name in own or renamed(name) in own for name in state):
        return ""
    known, unchanged = collections.Counter[str](), collections.Counter[str]()
    for name in state:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            prefix, rest = name[:start], name[start:]
            unchanged[prefix] += rest in own
            known[prefix] += rest in own or renamed(rest) in own
    if not known.total():  # a hook of the model may know these names, so only a wrapper's are taken off
        wrappers = (prefix for prefix in known if _WRAPPERS.fullmatch(prefix))
        return max((p for p in wrappers if all(name.startswith(p) for name in state)), key=len)
    most = max((known[prefix], unchanged[prefix]) for prefix in known)
    best = [prefix for prefix in known if (known[prefix], unchanged[prefix]) == most]
    if usual := [prefix for prefix in best if _WRAPPERS.fullmatch(prefix)]:
        return min(usual, key=len)
    if len(best) > 1:
        raise _several(path, [prefix[:-1] for prefix in best])
    return best[0]


def _several(path: Path, keys: list[str]) -> InputError:
    return InputError(
        f"{path} holds several sets of weights: {', '.join(map(str, keys[:8]))}.",
        f"choose one, as in --weights {path}:{keys[0]}.",
    )


def _pickled(path: Path, part: str = "") -> InputError:
    return InputError(
        f"{part}{path} is a pickled object and no table of tensors; loading it could run code.",
        "save plain tensors, such as model.state_dict().",
    )
