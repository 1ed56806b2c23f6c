"""Finds a model's weights in `--weights`: a state dict, or a training checkpoint. Nothing in it is run."""

from __future__ import annotations

import collections
import dataclasses
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from graphcheck.errors import InputError
from graphcheck.files import StrPath
from graphcheck.loading import data_files, inert_pickle, look_alikes, shards, specs
from graphcheck.loading.inert_pickle import Inert, as_mapping

_NESTED_UNDER = ("state_dict", "model_state_dict", "model")  # where training scripts put the weights
_DEEPEST = 3  # of the tables in a checkpoint, as in {"state": {"models": {"net": weights}}}
_MOST_KEYS = 8  # that a message lists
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
    plain_names = set(map(uncompiled, own))

    def is_own(name: str) -> bool:
        return any(rest in plain_names or renamed(rest) in plain_names for _, rest in _splits(name))

    table, key = _table_in(_open(path), path, key, is_own, notices)
    state = {uncompiled(str(name)): value for name, value in table.items()}
    prefix = f"{key}." if key else _prefix(state, plain_names, renamed, path)
    inside = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
    if not inside:
        raise InputError(f"{path} has no weights under {key or 'any key'}.", "give this model's checkpoint.")
    if others := [name for name in state if not name.startswith(prefix)]:
        notice = (
            f"The weights under {prefix[:-1]} in {path} were loaded, "
            f"and not {len(others)} more, such as {others[0]}."
        )
        if rivals := _prefixes_with_all(inside, others):
            notice += f" {_on_others(path, rivals)}"
        notices.append(notice)
    if unread := [name for name, value in inside.items() if isinstance(value, Inert)]:
        raise _pickled(path, f"{unread[0]} in ")
    return Checkpoint(path, inside, _versions(table, prefix))


def uncompiled(name: str) -> str:
    """Return a name as it is without torch.compile's wrappers."""
    return _COMPILED.sub("", name)


def _versions(table: Table, prefix: str) -> dict[str, Any] | None:
    """Return the `_metadata` of the modules under a prefix; None if the table has none."""
    metadata = as_mapping(getattr(table, "_metadata", None))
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
    content = as_mapping(_open(specs.weights_of(spec)[0])) or {}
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


def _open(path: Path) -> Any:
    """Return the content of a file, or of all shards."""
    files = shards.files_of(path)
    if len(files) == 1:
        return _open_file(files[0])
    merged: dict[str, Any] = {}
    for file in files:
        tensors = as_mapping(_open_file(file)) or {}
        if twice := merged.keys() & tensors.keys():
            raise InputError(f"{file} holds {min(twice)}, as another shard does.", "save the model again.")
        merged |= tensors
    return merged


def _open_file(path: Path) -> Any:
    data_files.check_file(path)
    if look_alikes.format_of(path) is look_alikes.Format.TORCHSCRIPT:
        raise InputError(
            f"{path} is a TorchScript archive, which holds code, and no table of tensors.",
            f"if you trust it, save torch.jit.load({str(path)!r}).state_dict() with torch.save.",
        )
    if path.suffix.lower() == ".onnx":
        raise InputError(
            f"{path} is named like an ONNX file, and --weights is for torch.", "give it with --onnx."
        )
    if path.suffix.lower() == ".safetensors":
        return data_files.read_safetensors(path)
    reading = data_files.reading(path, "a file from torch.save", look_alikes.Format.WEIGHTS)
    with reading, warnings.catch_warnings(action="ignore"):
        # torch warns of a pickle protocol that is not its own. Its format from before 1.6 is no zip file.
        return inert_pickle.load(path, mapped=zipfile.is_zipfile(path))


def _table_in(
    content: Any, path: Path, key: str | None, is_own: Callable[[str], bool], notices: list[str]
) -> tuple[Table, str | None]:
    """Return the table of weights, and the user's key if that is still to be a prefix of its names."""
    if isinstance(content, Inert) and not content.entries:
        raise _pickled(path)
    tables = dict(_tables(content))
    if not tables:
        raise InputError(f"{path} holds a {type(content).__name__}.", "save the model's state_dict().")
    weighty = {place: names for place, table in tables.items() if (names := _names_of_tensors(table))}
    if key in weighty:
        return tables[key], None
    if key and (below := [place for place in weighty if place.startswith(f"{key}.")]):
        weighty, key = {place: weighty[place] for place in below}, None

    places = [place for place, names in weighty.items() if any(map(is_own, names))]
    if "" in places and len(weighty[""]) < max(len(weighty[place]) for place in places):
        places.remove("")  # a score or a count beside the weights, which has the name of one
    if not places:  # a hook of the model may know these names, or they are another model's
        top = tables.get("", {})
        if any(isinstance(top.get(name), Inert) and name not in tables for name in _NESTED_UNDER):
            raise _pickled(path)
        most = max(map(len, weighty.values()), default=0)
        places = [place for place, names in weighty.items() if place in _NESTED_UNDER or len(names) == most]
    if not places:
        raise InputError(f"{path} holds no tensors.", "save the model's state_dict().")

    place = _usual(places, path)
    fitting = {other: sum(map(is_own, weighty[other])) for other in places}
    # No key names the top of a file.
    rivals = [other for other in places if other not in (place, "") and fitting[other] >= fitting[place]]
    if rivals:
        taken = f"under {place}" if place else "at the top"
        notices.append(f"The weights {taken} in {path} were loaded. {_on_others(path, rivals)}")
    return tables[place], key


def _tables(content: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, Table]]:
    """Yield each dict in a checkpoint with its dotted place, which is "" for the top."""
    children: Iterable[tuple[Any, Any]] = ()
    if (table := as_mapping(content)) is not None:
        yield ".".join(place), table
        children = table.items()
    elif isinstance(content, list | tuple):
        children = enumerate(content)
    if len(place) < _DEEPEST:
        for name, child in children:
            yield from _tables(child, (*place, str(name)))


def _names_of_tensors(table: Table) -> list[str]:
    return [uncompiled(str(name)) for name, value in table.items() if isinstance(value, torch.Tensor)]


def _usual(places: list[str], path: Path) -> str:
    """Return the one place, or of several that where training scripts put the weights."""
    if len(places) == 1:
        return places[0]
    for name in (*_NESTED_UNDER, ""):
        if name in places:
            return name
    raise _several(path, places)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each prefix of a dotted name, the empty one first, with the rest."""
    for start in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
        yield name[:start], name[start:]


def _prefix(state: Table, own: set[str], renamed: Callable[[str], str], path: Path) -> str:
    """Return the name that the model had in whatever was trained: the one with most of its weights."""
    if all(name in own or renamed(name) in own for name in state):
        return ""
    known, unchanged = collections.Counter[str](), collections.Counter[str]()
    for name in state:
        for prefix, rest in _splits(name):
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


def _prefixes_with_all(wanted: Collection[str], names: list[str]) -> list[str]:
    """Return the keys under which `names` hold each of the wanted ones."""
    counts = collections.Counter[str]()
    for name in names:
        counts.update(prefix for prefix, rest in _splits(name) if prefix and rest in wanted)
    return [prefix[:-1] for prefix, count in counts.items() if count == len(wanted)]


def _on_others(path: Path, keys: list[str]) -> str:
    listed = ", ".join(keys[:_MOST_KEYS])
    return f"Those under {listed} fit the model too; choose with --weights {path}:{keys[0]}."


def _several(path: Path, keys: list[str]) -> InputError:
    return InputError(
        f"{path} holds several sets of weights: {', '.join(map(str, keys[:_MOST_KEYS]))}.",
        f"choose one, as in --weights {path}:{keys[0]}.",
    )


def _pickled(path: Path, part: str = "") -> InputError:
    return InputError(
        f"{part}{path} is a pickled object and no table of tensors; loading it could run code.",
        "save plain tensors, such as model.state_dict().",
    )
