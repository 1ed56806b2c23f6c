"""Reads files of tensors. These are data, so nothing in them is ever run."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphcheck.dumps import arrays, checks, onnx_data, polygraphy
from graphcheck.errors import InputError, first_line
from graphcheck.files import StrPath
from graphcheck.loading import look_alikes
from graphcheck.loading.look_alikes import Format
from graphcheck.tensors.convert import to_torch

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_SUFFIXES = (*_TORCH_SUFFIXES, ".json", ".npy", ".npz", ".safetensors")


@dataclasses.dataclass(frozen=True)
class Named:
    """One sample as a flat list of named tensors."""

    names: list[str]
    tensors: list[torch.Tensor]
    ordered: bool  # in the order of an ONNX graph's inputs, so usable whatever the names


def named(pairs: Any, *, ordered: bool = False) -> Named:
    """Make a `Named` of `(name, array or tensor)` pairs."""
    pairs = list(pairs)
    tensors = [to_torch(np.array(v)) if isinstance(v, np.ndarray) else v for _, v in pairs]
    return Named([str(name) for name, _ in pairs], tensors, ordered)


def holds_tensors(path: Path) -> bool:
    """Say whether this is one of the files, or an ONNX test-data folder, that `read_inputs` is for."""
    if path.is_dir():
        return any(path.glob("test_data_set_*")) or any(path.glob("input_*.pb"))
    return path.suffix.lower() in _SUFFIXES


def read_inputs(file: StrPath) -> Any:
    """Return a list of `Named`, or from a `.pt` file whatever `get_inputs()` might return."""
    path = Path(file)
    if path.is_dir():
        folders = sorted(path.glob("test_data_set_*"), key=lambda p: checks.natural(p.name)) or [path]
        return [named(onnx_data.read_inputs(folder), ordered=True) for folder in folders]
    check_file(path)
    suffix = path.suffix.lower()
    if suffix in _TORCH_SUFFIXES:
        return _read_torch(path)
    if suffix == ".json":
        return [named(feed.items(), ordered=True) for feed in polygraphy.read_inputs(path)]
    if suffix == ".npy":
        return [named([("", arrays.npy_from_bytes(path.read_bytes(), str(path)))])]
    if suffix == ".npz":
        return [named(_read_npz(path))]
    if suffix == ".safetensors":
        return [named(read_safetensors(path).items())]
    raise InputError(
        f"{path} is no known kind of input file.",
        "give .npz, .npy, .pt, .safetensors, Polygraphy's .json, an image, a sound, .txt, .tsv, .csv, "
        ".jsonl or a folder; "
        "for another kind, define preprocess(item) in a model file.",
    )


def check_file(path: Path) -> None:
    """Refuse a file that is missing or empty."""
    if not path.is_file():
        raise InputError(
            f"{path} {'is not a file' if path.exists() else 'does not exist'}.", "check the path."
        )
    if not path.stat().st_size:
        raise InputError(f"{path} is empty.", "save or copy it again.")


@contextlib.contextmanager
def reading(path: Path, kind: str, expected: Format | None = None) -> Iterator[None]:
    """Turn whatever a damaged file raises, or one of another format, into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        look_alikes.refuse(path, unless=expected)
        raise InputError(
            f"{path} is truncated, damaged, or not {kind} ({first_line(error, 160)}).",
            "save or copy it again.",
        ) from error


def _read_npz(path: Path) -> list[tuple[str, np.ndarray]]:
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        return [
            (name.removesuffix(".npy"), arrays.npy_from_bytes(archive.read(name), f"{name} in {path}"))
            for name in archive.namelist()
        ]


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """Return the tensors of a safetensors file."""
    import safetensors.torch

    with reading(path, "a safetensors file", Format.WEIGHTS):
        return safetensors.torch.load_file(path)


def _read_torch(path: Path) -> Any:
    """Return what `torch.save` wrote, if that is only tensors and plain values."""
    with reading(path, "a file from torch.save", Format.WEIGHTS):
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            look_alikes.refuse(path, unless=Format.WEIGHTS)
            raise InputError(
                f"{path} holds more than tensors, or is not from torch.save; such a pickle could run code.",
                "save plain tensors, such as model.state_dict().",
            ) from error
