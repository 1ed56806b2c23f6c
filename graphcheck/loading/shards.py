"""Which files make up a checkpoint that is named by a folder, or by an index of shards. Imports no torch."""

from __future__ import annotations

import json
import re
from pathlib import Path

from graphcheck.errors import InputError, first_line

# Of a folder, the first of these that it has is taken. transformers' own names come first, in its own order.
_PATTERNS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "*.index.json",
    "*-00001-of-*.safetensors",
    "*.safetensors",
)
_NUMBERED = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.\w+)")


def leads_to_shards(path: Path) -> bool:
    """Say whether a file is named as an index of shards, or as one of a numbered set."""
    return path.name.lower().endswith(".index.json") or _NUMBERED.fullmatch(path.name) is not None


def files_of(path: Path) -> list[Path]:
    """Return the files that hold the tensors of a checkpoint, which may be one file itself."""
    file = _in_folder(path) if path.is_dir() else path
    if file.suffix.lower() != ".json":
        return _with_its_siblings(file)
    try:
        names = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
        shards = [file.parent / name for name in names]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{file} is no index of shards ({first_line(error)}).",
            "give model.safetensors.index.json, or its folder.",
        ) from error
    for name, shard in zip(names, shards, strict=True):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{file} names {name}, outside its folder.", "save the model again.")
        if not shard.is_file():
            raise InputError(f"{file} names the shard {name}, which is missing.", "copy the whole folder.")
    return shards


def _with_its_siblings(file: Path) -> list[Path]:
    """Return all shards of the set that a numbered one belongs to; any other file alone."""
    name = _NUMBERED.fullmatch(file.name)
    if not name or not file.is_file():
        return [file]
    numbers = range(1, int(name["count"]) + 1)
    shards = [file.with_name(f"{name['stem']}-{n:05}-of-{name['count']}{name['suffix']}") for n in numbers]
    if file not in shards:  # some sets count from 0, and then the name does not tell where they end
        return [file]
    for shard in shards:
        if not shard.is_file():
            raise InputError(
                f"{file} is one of several shards, and {shard.name} is missing.", "copy them all."
            )
    return shards


def _in_folder(folder: Path) -> Path:
    for pattern in _PATTERNS:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{folder} holds {found[0].name} and {len(found) - 1} more, and no one index for them.",
                "name one file, or the index of the shards.",
            )
    raise InputError(f"{folder} holds no safetensors file and no index.", "name the checkpoint's file.")
