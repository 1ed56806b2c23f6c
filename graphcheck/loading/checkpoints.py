"""Finds a model's weights in `--weights`: a state dict, or a training checkpoint. Nothing in it is run."""

from __future__ import annotations

import argparse
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_safe_globals, safe_globals

from graphcheck.errors import InputError
from graphcheck.files import StrPath
from graphcheck.loading import data_files, inert_pickle, specs
from graphcheck.loading.inert_pickle import Inert, as_mapping

_NESTED_UNDER = ("state_dict", "model_state_dict", "model")  # where training scripts put the weights
_AVERAGED = ("state_dict_ema", "model_ema")
# What DataParallel and Lightning's usual attribute prepend; torch.compile's name may stand at any depth.
_WRAPPERS = re.compile(r"((module|model)\.)*")
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_OPTIONAL = "num_batches_tracked"  # older checkpoints lack it, and eval mode never reads it

Table = Mapping[str, Any]


def read_weights(spec: StrPath, own: Table, notices: list[str]) -> dict[str, Any]:
    """Return a state dict that fits the state dict `own`."""
    path, key = specs.weights_of(spec)
    content, load = _open(path)
    state, key = _table_in(content, path, key, notices)
    names = {_COMPILED.sub("", name): name for name in own}
    state = {_COMPILED.sub("", str(name)): value for name, value in state.items()}
    prefix = f"{key}." if key else _prefix(state, {short: own[name] for short, name in names.items()}, path)
    inside = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    if not inside:
        raise InputError(f"{path} has no weights under {key or 'any key'}.", "give this model's checkpoint.")
    if others := [name for name in state if not name.startswith(prefix)]:
        notices.append(
            f"The weights under {prefix[:-1]} in {path} were loaded, "
            f"and not {len(others)} more, such as {others[0]}."
        )
    with data_files.reading(path, "a file from torch.save"):
        weights = load({names.get(name, name): value for name, value in inside.items()})
    if unread := [name for name, value in weights.items() if isinstance(value, Inert)]:
        raise _pickled(path, f"{unread[0]} in ")
    _check_fit(weights, own, path)
    return weights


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
    """Return a file's content, and what gives a table of it real tensors."""
    data_files.check_file(path)
    if path.suffix.lower() == ".safetensors":
        return data_files.read_safetensors(path), dict
    try:
        # timm has always saved its arguments, also in torch's format from before 1.6, which is no zip file.
        with safe_globals(list({argparse.Namespace} - set(get_safe_globals()))):
            return data_files.read_torch(path), dict
    except InputError as error:
        if not (isinstance(error.__cause__, pickle.UnpicklingError) and zipfile.is_zipfile(path)):
            raise
    with data_files.reading(path, "a file from torch.save"):
        archive = inert_pickle.Archive(path)
    return archive.content, archive.tensors


def _table_in(content: Any, path: Path, key: str | None, notices: list[str]) -> tuple[Table, str | None]:
    """Return the table of weights, and the user's key if that is still to be used as a prefix."""
    top = as_mapping(content)
    if top is None:
        if isinstance(content, Inert):
            raise _pickled(path)
        raise InputError(f"{path} holds a {type(content).__name__}.", "save the model's state_dict().")
    tables = {name: table for name, value in top.items() if (table := as_mapping(value)) is not None}
    if key in tables:
        return tables[key], None
    weighty = [name for name, table in tables.items() if table and all(map(_is_tensor, table.values()))]
    name = next((name for name in _NESTED_UNDER if name in tables), None)
    if name is None and weighty and not any(map(_is_tensor, top.values())):
        if len(weighty) > 1:
            raise _several(path, weighty)
        name = weighty[0]
    if name is None:
        if any(isinstance(top.get(name), Inert) for name in _NESTED_UNDER):
            raise _pickled(path)
        return top, key
    if averaged := next((other for other in _AVERAGED if other in tables and other != name), None):
        notices.append(f"The {name} of {path} was loaded. For its averaged weights, give {path}:{averaged}.")
    return tables[name], key


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or inert_pickle.is_tensor(value)


def _prefix(state: Table, own: Table, path: Path) -> str:
    """Return the name that the model had in whatever was trained: the one with most of its weights."""
    counts: dict[str, int] = {"": 0}
    for name in state:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            if name[start:] in own:
                counts[name[:start]] = counts.get(name[:start], 0) + 1
    best = [prefix for prefix, count in counts.items() if count == max(counts.values())]
    if usual := [prefix for prefix in best if _WRAPPERS.fullmatch(prefix)]:
        return min(usual, key=len)
    if len(best) > 1:
        raise _several(path, [prefix[:-1] for prefix in best])
    return best[0]


def _check_fit(state: Table, own: Table, path: Path) -> None:
    tied = {id(own[name]) for name in state.keys() & own.keys()}  # safetensors stores a shared tensor once
    faults = {
        "missing": [k for k in own if id(own[k]) not in tied and not k.endswith(_OPTIONAL)],
        "unknown": [k for k in state if k not in own],
        "of another shape": [k for k in state if k in own and _shape(state[k]) != _shape(own[k])],
    }
    if found := [f"{len(keys)} {fault}, such as {keys[0]}" for fault, keys in faults.items() if keys]:
        raise InputError(
            f"The weights in {path} do not fit the model: {'; '.join(found)}.",
            "give this model's checkpoint, or with --arg the arguments that it was built with.",
        )


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)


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
