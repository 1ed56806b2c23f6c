"""Reads the tensors of a `torch.save` file whose pickle also names classes, and imports or calls none.

torch's own safe loader refuses the whole file for one `argparse.Namespace`, numpy scalar or Hydra config.
"""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}
_DTYPES = {f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()}
_DTYPES |= {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_TENSOR, _TYPED_TENSOR = "torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")


class Inert:
    """Stands for any class or function that a pickle names, and only remembers what it was given."""

    name = ""
    args: tuple[Any, ...]
    entries: dict[Any, Any]
    attributes: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Inert:
        self = super().__new__(cls)
        self.args, self.entries = args, {}
        return self

    def __call__(self, *args: Any) -> Inert:
        return Inert(*args)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def __setstate__(self, attributes: Any) -> None:
        self.attributes = attributes

    def _ignore(self, _: Any) -> None:
        pass

    append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        return pid  # ("storage", its class, its file in the archive, its device, its length)


class Archive:
    """Such a file. Its tensors are read only when asked for, so an optimizer's state costs nothing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            self._root = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{self._root}/data.pkl") as file:
                self.content = _Unpickler(file).load()

    def tensors(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """Return a part of `content` with real tensors in place of their stand-ins."""
        with zipfile.ZipFile(self._path) as archive:
            return {name: self._tensor(archive, value) for name, value in table.items()}

    def _tensor(self, archive: zipfile.ZipFile, value: Any) -> Any:
        if not is_tensor(value):
            return value
        if value.name in _PARAMETERS:
            return self._tensor(archive, value.args[0])
        (_, storage, key, *_), offset, shape, strides = value.args[:4]
        dtype = _DTYPES[(value.args[6] if value.name == _TYPED_TENSOR else storage).name]
        data = bytearray(archive.read(f"{self._root}/data/{key}"))
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        return flat.as_strided(shape, strides, offset)


def is_tensor(value: Any) -> bool:
    """Say whether this stands for a tensor."""
    return isinstance(value, Inert) and value.name in (_TENSOR, _TYPED_TENSOR, *_PARAMETERS)


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Return the items of a dict, or of the stand-in for a subclass of dict."""
    if isinstance(value, Inert):
        return value.entries or None
    return value if isinstance(value, Mapping) else None


def attribute(value: Any, name: str) -> Any:
    """Return an attribute of an object, or the one that its stand-in was given; None if there is none."""
    if isinstance(value, Inert):
        return (as_mapping(value.attributes) or {}).get(name)
    return getattr(value, name, None)
