"""A digest of a model's whole state: weights, attributes, and the user's code with the globals it names."""

from __future__ import annotations

import copyreg
import enum
import functools
import hashlib
import inspect
import logging
import os
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from graphcheck.loading.sources import is_users

MAX_OBJECTS = 2_000_000

_ATOMS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_PRINTED = (enum.Enum, np.generic, np.dtype, range, os.PathLike, torch.layout, torch.memory_format)
_NAMED = (logging.Logger, np.ufunc, torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_ONNXSCRIPT_FUNCTIONS = "onnxscript._internal.values"
_VOLATILE = frozenset({"_original_object_hash"})  # transformers stores `hash(config)`, new in each process
# What a class holds besides behaviour.
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__annotations__", "_abc_impl", "__slotnames__"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__orig_bases__", "__parameters__"}


class Opaque(Exception):
    """Something could change without changing the digest."""


class Fingerprint:
    """Digests objects by content, never by address."""

    def __init__(self) -> None:
        self.files: set[str] = set()  # the user's source files that were met
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id is not reused

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add(self, value: Any) -> None:
        """Digest a value and all that it refers to, or raise `Opaque`."""
        pending = [value]
        while pending:
            value = pending.pop()
            if type(value) in _ATOMS:
                self._hash.update(f"{value!r},".encode())
            elif known := self._seen.get(id(value)):
                self._hash.update(b"@%d," % known[0])
            elif len(self._seen) > MAX_OBJECTS:
                raise Opaque("the model holds too many objects")
            else:
                self._seen[id(value)] = len(self._seen), value
                parts = list(self._parts(value))
                self._hash.update(b"(%d," % len(parts))
                pending += [*parts, type(value)] if not isinstance(value, type) else parts

    def _parts(self, value: Any) -> Iterable[Any]:
        if type(value) in (list, tuple):
            return value
        if isinstance(value, dict):
            items = [part for item in value.items() if item[0] not in _VOLATILE for part in item]
            return [*items, getattr(value, "__dict__", None)]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, set | frozenset):  # its order changes from run to run
            return sorted(value, key=repr)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise Opaque("TorchScript hides its state")
        if isinstance(value, torch.nn.Module):
            # Hooks are filed under a counter of the process.
            return [p for k, v in vars(value).items() for p in (k, _hooks(v) if "hook" in k else v)]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return self._array(value)
        if isinstance(value, _PRINTED):
            return [repr(value)]
        if isinstance(value, _NAMED):
            return [str(value)]
        return self._code_parts(value)

    def _code_parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.ModuleType):
            self._note(vars(value).get("__file__"))
            return [value.__name__]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools._lru_cache_wrapper):
            code = getattr(value.__wrapped__, "__code__", None)
            if code and is_users(code.co_filename) and value.cache_info().currsize:
                raise Opaque("a memoized function hides what it has kept")
            return [value.__wrapped__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__wrapped__]
        if type(value).__module__ == _ONNXSCRIPT_FUNCTIONS and hasattr(value, "__wrapped__"):
            # A compiled one took the values of its globals when it was defined.
            compiled = hasattr(value, "to_function_proto")
            return [value.__wrapped__, compiled and value.to_function_proto().SerializeToString()]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, types.BuiltinFunctionType):
            return [value.__qualname__, value.__module__, value.__self__]
        return _state(value)

    def _tensor(self, tensor: torch.Tensor) -> Iterable[Any]:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise Opaque("it holds an unusual kind of tensor")
        if tensor.is_quantized or tensor.is_meta or tensor.is_nested:
            raise Opaque("it holds an unusual kind of tensor")
        flat = tensor.detach().resolve_conj().resolve_neg().cpu().reshape(-1)
        if flat.stride(0) != 1:
            flat = flat.clone(memory_format=torch.contiguous_format)
        self._hash.update(flat.view(torch.uint8).numpy())
        return [tensor.dtype, tensor.device, tensor.shape, str(tensor.stride()), tensor.requires_grad]

    def _array(self, array: np.ndarray) -> Iterable[Any]:
        self._hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return [str(array.dtype), str(array.shape)]

    def _class(self, kind: type) -> Iterable[Any]:
        members = {k: v for k, v in vars(kind).items() if k not in _BOOKKEEPING}
        bare = {k: v.__func__ if isinstance(v, staticmethod | classmethod) else v for k, v in members.items()}
        functions = {k: v for k, v in bare.items() if isinstance(v, types.FunctionType)}
        if "forward" in functions and not os.path.isfile(functions["forward"].__code__.co_filename):
            raise Opaque(f"{kind.__qualname__} has no source file")
        own = {k: v for k, v in functions.items() if is_users(v.__code__.co_filename)}
        home = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if self._note(home) or (own and home is None):
            # Generated methods, such as a dataclass's, follow from the source.
            own |= {
                k: v for k, v in members.items() if k not in functions and not inspect.ismemberdescriptor(v)
            }
        return [kind.__module__, kind.__qualname__, own, *kind.__bases__]

    def _function(self, function: types.FunctionType) -> Iterable[Any]:
        code = function.__code__
        cells = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
        installed = not self._note(code.co_filename) and not code.co_filename.startswith("<")
        if installed:
            return [function.__module__, function.__qualname__, code.co_firstlineno, cells]
        names = sorted(_names(code))
        spaces = [function.__globals__]
        for space in spaces:  # grows: `config.SCALE` reads a global of the module `config`
            modules = (space[name] for name in names if isinstance(space.get(name), types.ModuleType))
            found = [vars(m) for m in modules if self._note(vars(m).get("__file__"))]
            spaces += [new for new in found if not any(new is known for known in spaces)]
        read = [space[name] for space in spaces for name in names if name in space]
        return [code, cells, function.__defaults__, function.__kwdefaults__, read]

    def _note(self, file: str | None) -> bool:
        """Keep a source file if it is the user's, and say whether it is."""
        if file and is_users(file):
            self.files.add(file)
            return True
        return False


def _hooks(table: Any) -> Any:
    return (list(table.values()) or None) if isinstance(table, dict) else table


def _is_filled(cell: types.CellType) -> bool:
    return not repr(cell).endswith("empty>")


def _names(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def _state(value: Any) -> Iterable[Any]:
    """Any other object counts as what `copy` would copy of it."""
    try:
        reduced = copyreg.dispatch_table.get(type(value), lambda v: v.__reduce_ex__(4))(value)
    except Exception as error:
        raise Opaque(f"a {type(value).__name__} hides its state") from error
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
