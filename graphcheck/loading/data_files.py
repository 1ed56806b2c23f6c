"""Reads `--inputs` and `--weights`. These are data, so nothing in them is ever run."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphcheck.dumps import arrays, checks, onnx_data, polygraphy
from graphcheck.errors import InputError, first_line
from graphcheck.files import StrPath
from graphcheck.tensors.convert import to_torch

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_NESTED_UNDER = ("state_dict", "model_state_dict", "model")  # where training scripts put the weights
_WRAPPERS = ("module.", "_orig_mod.", "model.")  # what DataParallel, torch.compile and Lightning prepend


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
        return [named(_read_safetensors(path).items())]
    raise InputError(
        f"{path} is no known kind of input file.",
        "give .npz, .npy, .pt, .safetensors, Polygraphy's .json, or a test_data_set_N folder.",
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
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a damaged file raises into an error that names it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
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


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    import safetensors.torch

    with reading(path, "a safetensors file"):
        return safetensors.torch.load_file(path)


def _read_torch(path: Path) -> Any:
    with reading(path, "a file from torch.save"):
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} holds more than tensors, or is not from torch.save; such a pickle could run code.",
                "save plain tensors, such as model.state_dict().",
            ) from error


def read_weights(file: StrPath, own: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state dict that fits the state dict `own`."""
    path = Path(file)
    check_file(path)
    state = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_torch(path)
    if not isinstance(state, Mapping):
        raise InputError(f"{path} holds a {type(state).__name__}.", "save the model's state_dict().")
    state = next((state[key] for key in _NESTED_UNDER if isinstance(state.get(key), Mapping)), state)
    state = {str(name): value for name, value in state.items()}
    for prefix in _WRAPPERS:
        if not state.keys() & own.keys() and all(name.startswith(prefix) for name in state):
            state = {name.removeprefix(prefix): value for name, value in state.items()}
    tied = {id(own[name]) for name in state.keys() & own.keys()}  # safetensors stores a shared tensor once
    faults = {
        "missing": [k for k in own if id(own[k]) not in tied and not k.endswith("num_batches_tracked")],
        "unknown": [k for k in state if k not in own],
        "of another shape": [k for k in state if k in own and _shape(state[k]) != _shape(own[k])],
    }
    if found := [f"{len(keys)} {fault}, such as {keys[0]}" for fault, keys in faults.items() if keys]:
        raise InputError(
            f"The weights in {path} do not fit the model: {'; '.join(found)}.",
            "give this model's checkpoint.",
        )
    return state


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)
