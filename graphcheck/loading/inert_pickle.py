"""Reads the tensors of a `torch.save` file whose pickle also names classes, and imports or calls none.

torch's safe loader refuses the whole file for one `argparse.Namespace`, numpy scalar or Hydra config. Stubs
in `safe_globals` do not cure that: it sets items on no stub, so a `defaultdict` or an `EasyDict` still fails,
and it reads no pickle of protocol 4. So `torch.load` reads the file, with an unpickler that has a stand-in
for every name but those that make a tensor.
"""

from __future__ import annotations

import collections
import functools
import pickle
import types
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch

_MAKERS_OF_TENSORS = (  # in torch._utils; torch's safe loader calls them too
    "_rebuild_tensor",
    "_rebuild_tensor_v2",
    "_rebuild_tensor_v3",
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
)
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class Inert:
    """Stands for any class or function that a pickle names, and keeps only the items that it is given."""

    entries: dict[Any, Any]

    def __new__(cls, *_: Any, **__: Any) -> Inert:
        self = super().__new__(cls)
        self.entries = {}
        return self

    def __call__(self, *_: Any) -> Inert:
        return Inert()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def _ignore(self, _: Any) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Return what is immutable or new, since a pickle can set attributes on whatever it names."""
        path = f"{module}.{name}"
        if module == "torch._utils" and name in _MAKERS_OF_TENSORS:
            return functools.partial(getattr(torch._utils, name))
        if path == "torch.storage.UntypedStorage":  # torch asks the class of a storage only for its dtype
            return types.SimpleNamespace(dtype=torch.uint8)
        if path == "collections.OrderedDict":
            return collections.OrderedDict
        if path in _DTYPES:
            return _DTYPES[path]
        return type("Inert", (Inert,), {})

    def load(self) -> Any:
        """Hand only storages to torch. For a module's class in an old file, it may write a patch file."""
        of_torch = getattr(self, "persistent_load", None)

        def persistent_load(saved: Any) -> Any:
            if of_torch and saved[0] == "storage":
                return of_torch(saved)
            return type("Inert", (Inert,), {})

        self.persistent_load = persistent_load  # type: ignore[method-assign]
        return super().load()


class _InertPickle:
    """What `torch.load` uses of a pickle module."""

    __name__ = "inert_pickle"
    Unpickler = _Unpickler

    def load(self, file: IO[bytes], **keywords: Any) -> Any:
        return _Unpickler(file, **keywords).load()


def load(path: Path, *, mapped: bool) -> Any:
    """Return what `torch.save` wrote, with an `Inert` for each object that is no tensor or plain value."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        # The safe loader must come first. It refuses TorchScript with another error, and this call would not.
        return torch.load(
            path, map_location="cpu", weights_only=False, pickle_module=_InertPickle(), mmap=mapped
        )


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Return the items of a dict, or of the stand-in for a subclass of dict."""
    if isinstance(value, Inert):
        return value.entries or None
    return value if isinstance(value, Mapping) else None
