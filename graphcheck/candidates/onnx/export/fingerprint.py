"""A digest of a model's whole state: weights, attributes, and the code that it can run, with all it names.

The walk starts at the model and follows references. It enters the user's code and installed libraries alike,
and stops at the toolchain, whose functions count by name.

A library is too large to take whole, and holds values that differ in each process, such as a session's id. So
a member of a library's class, or of any module, counts once some code that was met spells its name. That
finds whatever the model can reach by names in its code, in every branch, whether or not it has run.
"""

from __future__ import annotations

import collections
import contextvars
import copyreg
import dis
import enum
import functools
import gc
import hashlib
import logging
import marshal
import os
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from graphcheck.loading.sources import OF_THE_MODEL, Owner, names_of, owner_of

MAX_OBJECTS = 2_000_000

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_PRINTED = (enum.Enum, np.generic, np.dtype, range, os.PathLike, torch.layout, torch.memory_format)
_NAMED = (logging.Logger, np.ufunc, torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_NATIVE_MEMBERS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_WITHOUT_EFFECT = (type(threading.Lock()), type(threading.RLock()), logging.Handler)  # on any graph
_ONNXSCRIPT_FUNCTIONS = "onnxscript._internal.values"
# These steer no export. transformers makes the first two anew in each process, and the exporter notes a
# translation's signature on it.
_VOLATILE = frozenset({"_original_object_hash", "SESSION_ID", "_pt_onnx_signature"})
# What a class holds besides behaviour.
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__annotations__", "_abc_impl", "__slotnames__"}
_BOOKKEEPING |= {
    "__dataclass_fields__",
    "__dataclass_params__",
    "__orig_bases__",
    "__parameters__",
    "__doc__",
}
_IMPORT_SYSTEMS = {"__builtins__", "__loader__", "__spec__"}  # a module's globals that are not its own
_SWITCHES = (bool, int, float)  # these count wherever they lie, since a name may be computed
_CALLED_BY_TORCH = ("forward", "symbolic", "setup_context")
_CONSTRUCTORS = {"__init__", "__new__"}
_NO_PART_OF_A_RUN = {"__init_subclass__", "__repr__", "__str__", "__dir__"}
_IMPORT_NAME = dis.opmap["IMPORT_NAME"]
_PROTOCOL_WITHOUT_SHARING = 2  # later ones mark the objects that happen to have other references


class Opaque(Exception):
    """Something could change without changing the digest."""


class Fingerprint:
    """Digests objects by content, never by address."""

    def __init__(self) -> None:
        self.files: set[str] = set()  # the user's source files that were met
        self.words: set[str] = set(_CALLED_BY_TORCH)  # the names, and name-like strings, of the code met
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that its id is not reused
        self._spaces: dict[int, Any] = {}  # the globals of the functions that were met
        self._unnamed: dict[str, list[Any]] = collections.defaultdict(list)  # members that wait for a word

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
                pending += parts if isinstance(value, types.ModuleType) else [*parts, type(value)]

    def _parts(self, value: Any) -> Iterable[Any]:
        if type(value) in (list, tuple):
            return value
        if type(value) is types.FunctionType:
            return self._function(value)
        if isinstance(value, dict):
            items = [part for item in dict.items(value) if item[0] not in _VOLATILE for part in item]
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
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools._lru_cache_wrapper):
            return self._memoized(value)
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
        content = _bulk_digest(flat.view(torch.uint8).numpy())
        return [
            content,
            tensor.dtype,
            tensor.device,
            tensor.shape,
            str(tensor.stride()),
            tensor.requires_grad,
        ]

    def _array(self, array: np.ndarray) -> Iterable[Any]:
        content = _bulk_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return [content, str(array.dtype), str(array.shape)]

    def _class(self, kind: type) -> Iterable[Any]:
        members = {k: v for k, v in vars(kind).items() if k not in _BOOKKEEPING}
        bare = {k: v.__func__ if isinstance(v, staticmethod | classmethod) else v for k, v in members.items()}
        functions = {k: v for k, v in bare.items() if isinstance(v, types.FunctionType)}
        if "forward" in functions and not os.path.isfile(functions["forward"].__code__.co_filename):
            raise Opaque(f"{kind.__qualname__} has no source file")
        owners = {k: owner_of(v.__code__.co_filename) for k, v in functions.items()}
        data = {k: v for k, v in members.items() if k not in functions and not isinstance(v, _NATIVE_MEMBERS)}
        # Generated methods, such as a dataclass's, follow from the source.
        written = {k: v for k, v in functions.items() if owners[k] in OF_THE_MODEL}

        home = self._owner(getattr(sys.modules.get(kind.__module__), "__file__", None))
        if home is Owner.USER or (home is Owner.NOBODY and written):
            counted = _flat(written | data)
        elif home is Owner.LIBRARY:
            counted = self._of_a_library(kind, functions | data)
        else:
            counted = _flat(written)  # patched in
        return [kind.__module__, kind.__qualname__, *counted, *kind.__bases__]

    def _of_a_library(self, kind: type, members: Mapping[str, Any]) -> list[Any]:
        """Return the members that count now. Python calls the special ones, though no code names them."""
        # A layer's constructor has run, and what that did is in the layer's attributes.
        left_out = _NO_PART_OF_A_RUN | (_CONSTRUCTORS if issubclass(kind, torch.nn.Module) else set())
        members = {name: value for name, value in members.items() if name not in left_out}
        return self._offer(members, {name for name in members if _is_special(name)})

    def _module(self, module: types.ModuleType) -> Iterable[Any]:
        names = names_of(module)
        if (
            self._owner(names.get("__file__")) is Owner.TOOLCHAIN
            or names["__name__"] in sys.builtin_module_names
        ):
            return [names["__name__"]]
        members = {k: v for k, v in names.items() if not _is_special(k) and k not in _VOLATILE}
        return [names["__name__"], *self._offer(members, ())]

    def _offer(self, members: Mapping[str, Any], unasked: Iterable[str]) -> list[Any]:
        """Return the members that count now, with their names; the others wait until their name is met."""
        counted = []
        for name, value in sorted(members.items(), key=lambda item: item[0]):
            if name in self.words or name in unasked or type(value) in _SWITCHES:
                counted += [name, value]
            else:
                self._unnamed[name].append(value)
        return counted

    def _function(self, function: types.FunctionType) -> Iterable[Any]:
        code = function.__code__
        cells = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
        owner = self._owner(code.co_filename)
        if owner is Owner.NOBODY and _home_of(function) is Owner.TOOLCHAIN:
            owner = Owner.TOOLCHAIN  # it generated this function for itself
        if owner is Owner.TOOLCHAIN:
            return [function.__module__, function.__qualname__, code.co_firstlineno, *cells]

        codes = list(_nested(code))
        words = {name for each in codes for name in each.co_names}
        words.update(text for each in codes for text in each.co_consts if _is_name(text))
        space = function.__globals__
        named = [space[word] for word in sorted(words - _VOLATILE - _IMPORT_SYSTEMS) if word in space]
        if id(space) not in self._spaces:
            self._spaces[id(space)] = space
            named += _flat({name: value for name, value in space.items() if type(value) in _SWITCHES})
        for word in sorted(words - self.words):
            named += self._unnamed.pop(word, ())
        self.words |= words
        imported = [module for each in codes for module in _imported_by(each, space.get("__package__"))]
        attributes = {k: v for k, v in vars(function).items() if not _is_special(k) and k not in _VOLATILE}
        body = (
            _bulk_digest(marshal.dumps(code, _PROTOCOL_WITHOUT_SHARING)) if owner is Owner.LIBRARY else code
        )
        defaults = [*(function.__defaults__ or ()), *_flat(function.__kwdefaults__ or {})]
        return [body, *cells, *defaults, *_flat(attributes), *named, *imported]

    def _memoized(self, function: Any) -> Iterable[Any]:
        code = getattr(function.__wrapped__, "__code__", None)
        owner = owner_of(code.co_filename) if code else Owner.NOBODY
        if owner is Owner.TOOLCHAIN or not function.cache_info().currsize:
            return [function.__wrapped__]
        if owner is Owner.USER:
            raise Opaque("a memoized function hides what it has kept")
        # Libraries memoize a great deal. Only the collector can list what was kept.
        kept = [each for each in gc.get_referents(function) if each is not vars(function)]
        is_bounded = function.cache_info().maxsize is not None  # its table then holds only links to the rest
        return [each for each in kept if not (is_bounded and _is_table_of_links(each))]

    def _owner(self, file: str | None) -> Owner:
        """Return whose a source file is, and keep it if it is the user's."""
        owner = owner_of(file) if file else Owner.NOBODY
        if file and owner is Owner.USER:
            self.files.add(file)
        return owner


def _bulk_digest(content: Any) -> bytes:
    """SHA-1 is twice as fast as SHA-256 where the processor has no instructions for either."""
    return hashlib.sha1(content, usedforsecurity=False).digest()


def _home_of(value: Any) -> Owner:
    return _home_of_module(sys.modules.get(value.__module__))


def _flat(members: Mapping[str, Any]) -> list[Any]:
    return [part for item in members.items() for part in item]


def _hooks(table: Any) -> Any:
    return (list(table.values()) or None) if isinstance(table, dict) else table


def _is_filled(cell: types.CellType) -> bool:
    return not repr(cell).endswith("empty>")


def _is_table_of_links(value: Any) -> bool:
    return type(value) is dict and any(type(each).__name__ == "_lru_list_elem" for each in value.values())


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_name(constant: Any) -> bool:
    return type(constant) is str and constant.isidentifier()


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _nested(constant)


def _imported_by(code: types.CodeType, package: str | None) -> list[types.ModuleType]:
    """Return the loaded modules of the model that a function may import as it runs, relatively too."""
    if _IMPORT_NAME not in code.co_code[::2]:
        return []
    parts = package.split(".") if package else []
    prefixes = ["".join(f"{part}." for part in parts[:length]) for length in range(len(parts) + 1)]
    found = []
    for index in _arguments_of(_IMPORT_NAME, code):
        name = code.co_names[index]
        for spelling in dict.fromkeys(
            [name.partition(".")[0], *(f"{p}{name}".rstrip(".") for p in prefixes)]
        ):
            module = sys.modules.get(spelling)
            if module is not None and _home_of_module(module) is not Owner.TOOLCHAIN:
                found.append(module)
    return found


def _home_of_module(module: Any) -> Owner:
    file = names_of(module).get("__file__")
    return owner_of(file) if isinstance(file, str) else Owner.NOBODY


def _arguments_of(operation: int, code: types.CodeType) -> list[int]:
    """Return the arguments of one operation. `dis.get_instructions` would double the time of a digest."""
    found = []
    high_bytes = 0
    for opcode, argument in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if opcode == operation:
            found.append(high_bytes | argument)
        high_bytes = (high_bytes | argument) << 8 if opcode == dis.EXTENDED_ARG else 0
    return found


def _state(value: Any) -> Iterable[Any]:
    """Any other object counts as what `copy` would copy of it."""
    if isinstance(value, _WITHOUT_EFFECT):
        return []
    if isinstance(value, contextvars.ContextVar):
        try:
            return [value.name, value.get()]
        except LookupError:  # it has no value
            return [value.name]
    if isinstance(value, threading.local):
        return [value.__dict__]
    if isinstance(value, types.MappingProxyType):
        return [dict(value)]
    try:
        reduced = copyreg.dispatch_table.get(type(value), lambda v: v.__reduce_ex__(4))(value)
    except Exception as error:
        raise Opaque(f"a {type(value).__name__} hides its state") from error
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
