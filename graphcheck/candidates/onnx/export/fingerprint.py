"""A digest of a model's whole state: weights, attributes, and the code that it can run, with all it names.

The walk starts at the model and follows references. It enters the user's code and installed libraries alike,
and stops at the toolchain, whose functions count by name.

A library is too large to take whole, and holds values that differ in each process, such as a session's id. So
a member of a library's class, or of any module, counts once some code that was met spells its name. That
finds whatever the model can reach by names in its code, in every branch, whether or not it has run.

The invariant: the same state gives the same digest in every process, and what cannot be seen into raises
`Opaque`, so that the model is exported afresh.
"""

from __future__ import annotations

import collections
import enum
import functools
import gc
import hashlib
import itertools
import logging
import marshal
import os
import sys
import types
import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from graphcheck.candidates.onnx.export import bytecode, object_state
from graphcheck.candidates.onnx.export.object_state import Opaque
from graphcheck.loading.sources import OF_THE_MODEL, Owner, names_of, owner_of

_MOST_OBJECTS = 2_000_000  # bounds the time and the memory of a walk

# These have no parts, and count by their `repr`.
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
# These count by their `repr` or their name, and by their class.
_PRINTED = (enum.Enum, np.generic, np.dtype, range, os.PathLike, torch.layout, torch.memory_format)
_NAMED = (logging.Logger, np.ufunc, torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_NATIVE_MEMBERS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_ONNXSCRIPT_FUNCTIONS = "onnxscript._internal.values"
# These steer no export. transformers makes the first two anew in each process, and the exporter notes a
# translation's signature on it.
_VOLATILE = frozenset({"_original_object_hash", "SESSION_ID", "_pt_onnx_signature"})
# What a class holds besides behaviour.
_BOOKKEEPING = {
    "__annotations__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "__dict__",
    "__doc__",
    "__module__",
    "__orig_bases__",
    "__parameters__",
    "__slotnames__",
    "__weakref__",
    "_abc_impl",
}
_IMPORT_SYSTEMS = {"__builtins__", "__loader__", "__spec__"}  # a module's globals that are not its own
_SWITCHES = (bool, int, float)  # these count wherever they lie, since a name may be computed
_CALLED_BY_TORCH = ("forward", "symbolic", "setup_context")
_CONSTRUCTORS = {"__init__", "__new__"}
_NO_PART_OF_A_RUN = {"__init_subclass__", "__repr__", "__str__", "__dir__"}
_PROTOCOL_WITHOUT_SHARING = 2  # later ones mark the objects that happen to have other references


class Fingerprint:
    """Digests objects by content, never by address."""

    def __init__(self) -> None:
        self.files: set[str] = set()  # the user's source files that were met
        self.words: set[str] = set(_CALLED_BY_TORCH)  # the names, and name-like strings, of the code met
        self._hash = hashlib.sha256()
        # By id, the serial number of each object, and the object itself so that its id is not reused.
        self._seen: dict[int, tuple[int, Any]] = {}
        self._globals_met: dict[int, Any] = {}  # of the functions that were met, by id
        self._waiting: dict[str, list[Any]] = collections.defaultdict(list)  # members, for their name

    def hexdigest(self) -> str:
        return self._hash.hexdigest()

    def add(self, value: Any) -> None:
        """Digest a value and all that it refers to, or raise `Opaque`."""
        pending = [value]
        while pending:
            value = pending.pop()
            if type(value) in _ATOMS:
                self._hash.update(f"{value!r},".encode())
            elif id(value) in self._seen:
                serial, _ = self._seen[id(value)]
                self._hash.update(b"@%d," % serial)
            elif len(self._seen) > _MOST_OBJECTS:
                raise Opaque("the model holds too many objects")
            else:
                self._seen[id(value)] = (len(self._seen), value)
                parts = list(self._parts(value))
                self._hash.update(b"(%d," % len(parts))
                pending += parts
                if not isinstance(value, types.ModuleType):
                    pending.append(type(value))

    def _parts(self, value: Any) -> Iterable[Any]:
        """Return the objects that stand for a value in the digest. The commonest kinds come first."""
        if type(value) in (list, tuple):
            return value
        if type(value) is types.FunctionType:
            return self._function_parts(value)
        if isinstance(value, dict):
            return _dict_parts(value)
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, set | frozenset):  # its order changes from run to run
            return sorted(value, key=repr)
        if isinstance(value, torch.Tensor):
            return object_state.of_tensor(value)
        if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            raise Opaque("TorchScript hides its state")
        if isinstance(value, torch.nn.Module):
            return object_state.of_layer(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return object_state.of_array(value)
        if isinstance(value, _PRINTED):
            return [repr(value)]
        if isinstance(value, _NAMED):
            return [str(value)]
        parts = self._code_parts(value)
        return object_state.of_other(value) if parts is None else parts

    def _code_parts(self, value: Any) -> list[Any] | None:
        """Return the parts of a class, a module or something that holds code; None for any other value."""
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, types.ModuleType):
            return self._module_parts(value)
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, functools._lru_cache_wrapper):
            return _memoized_parts(value)
        if isinstance(value, staticmethod | classmethod):
            return [value.__wrapped__]
        if type(value).__module__ == _ONNXSCRIPT_FUNCTIONS and hasattr(value, "__wrapped__"):
            return _onnxscript_parts(value)
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, types.BuiltinFunctionType):
            return [value.__qualname__, value.__module__, value.__self__]
        return None

    def _class_parts(self, kind: type) -> list[Any]:
        """Return a class's name, its bases, and those members that count for a class of its owner."""
        methods, data = _methods_and_data(kind)
        if "forward" in methods and not os.path.isfile(methods["forward"].__code__.co_filename):
            raise Opaque(f"{kind.__qualname__} has no source file")
        # Generated methods, such as a dataclass's, follow from the source.
        written = {}
        for name, method in methods.items():
            if owner_of(method.__code__.co_filename) in OF_THE_MODEL:
                written[name] = method

        owner = self._note_owner(getattr(sys.modules.get(kind.__module__), "__file__", None))
        if owner is Owner.USER or (owner is Owner.NOBODY and written):
            counted = _names_and_values(written | data)
        elif owner is Owner.LIBRARY:
            counted = self._library_members(kind, methods | data)
        else:
            counted = _names_and_values(written)  # patched in
        return [kind.__module__, kind.__qualname__, *counted, *kind.__bases__]

    def _library_members(self, kind: type, members: Mapping[str, Any]) -> list[Any]:
        """Return the members of a library's class that count now."""
        left_out = _NO_PART_OF_A_RUN
        if issubclass(kind, torch.nn.Module):
            # A layer's constructor has run, and what that did is in the layer's attributes.
            left_out = left_out | _CONSTRUCTORS
        members = {name: value for name, value in members.items() if name not in left_out}
        # Python calls the special ones, though no code names them.
        return self._named_members(members, always={name for name in members if _is_special(name)})

    def _module_parts(self, module: types.ModuleType) -> list[Any]:
        """Return a Python module's name and, unless it is the toolchain's, its members that count now."""
        names = names_of(module)
        name = names["__name__"]
        if self._note_owner(names.get("__file__")) is Owner.TOOLCHAIN or name in sys.builtin_module_names:
            return [name]
        return [name, *self._named_members(_ordinary_members(names))]

    def _named_members(self, members: Mapping[str, Any], always: Container[str] = ()) -> list[Any]:
        """Return the members that count now, with their names; the others wait until their name is met."""
        counted = []
        for name in sorted(members):
            value = members[name]
            if name in self.words or name in always or type(value) in _SWITCHES:
                counted += [name, value]
            else:
                self._waiting[name].append(value)
        return counted

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        """Return a function's code, the values that it holds, and all that it may reach by a name."""
        code = function.__code__
        cells = [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
        owner = self._note_owner(code.co_filename)
        if (
            owner is Owner.NOBODY
            and _owner_of_module(sys.modules.get(function.__module__)) is Owner.TOOLCHAIN
        ):
            owner = Owner.TOOLCHAIN  # it generated this function for itself
        if owner is Owner.TOOLCHAIN:
            return [function.__module__, function.__qualname__, code.co_firstlineno, *cells]

        body: Any = code
        if owner is Owner.LIBRARY:
            body = object_state.bulk_digest(marshal.dumps(code, _PROTOCOL_WITHOUT_SHARING))
        defaults = [*(function.__defaults__ or ()), *_names_and_values(function.__kwdefaults__ or {})]
        attributes = _names_and_values(_ordinary_members(vars(function)))
        codes = list(bytecode.with_nested(code))
        words = bytecode.words_in(codes)
        named_globals = self._globals_named(words, function.__globals__)
        woken = self._learn(words)
        imported = _imported_modules(codes, function.__globals__.get("__package__"))
        return [body, *cells, *defaults, *attributes, *named_globals, *woken, *imported]

    def _globals_named(self, words: set[str], names: dict[str, Any]) -> list[Any]:
        """Return the globals that these words name. The first time, the module's switches come too."""
        named = [names[word] for word in sorted(words - _VOLATILE - _IMPORT_SYSTEMS) if word in names]
        if id(names) not in self._globals_met:
            self._globals_met[id(names)] = names
            switches = {name: value for name, value in names.items() if type(value) in _SWITCHES}
            named += _names_and_values(switches)
        return named

    def _learn(self, words: set[str]) -> list[Any]:
        """Add to the words that were met, and return the members that waited for them."""
        woken: list[Any] = []
        for word in sorted(words - self.words):
            woken += self._waiting.pop(word, ())
        self.words |= words
        return woken

    def _note_owner(self, file: str | None) -> Owner:
        """Return whose a source file is, and keep it if it is the user's."""
        if not file:
            return Owner.NOBODY
        owner = owner_of(file)
        if owner is Owner.USER:
            self.files.add(file)
        return owner


def _dict_parts(table: dict[Any, Any]) -> list[Any]:
    """Return a dict's keys and values, and the attributes that one of a subclass may have."""
    parts = []
    for key, value in dict.items(table):
        if key not in _VOLATILE:
            parts += [key, value]
    return [*parts, getattr(table, "__dict__", None)]


def _onnxscript_parts(function: Any) -> list[Any]:
    """Return the source of an onnxscript function, and its graph, or False if it is not compiled."""
    if not hasattr(function, "to_function_proto"):
        return [function.__wrapped__, False]
    # A compiled one took the values of its globals when it was defined.
    return [function.__wrapped__, function.to_function_proto().SerializeToString()]


def _memoized_parts(function: Any) -> list[Any]:
    """Return the function inside an `lru_cache` and, if it is a library's, the results that it has kept."""
    code = getattr(function.__wrapped__, "__code__", None)
    owner = owner_of(code.co_filename) if code else Owner.NOBODY
    if owner is Owner.TOOLCHAIN or not function.cache_info().currsize:
        return [function.__wrapped__]
    if owner is Owner.USER:
        raise Opaque("a memoized function hides what it has kept")
    # Libraries memoize a great deal. Only the collector can list what was kept.
    kept = [referent for referent in gc.get_referents(function) if referent is not vars(function)]
    if function.cache_info().maxsize is None:
        return kept
    # The table of a bounded cache holds only links to the rest.
    return [referent for referent in kept if not _is_table_of_links(referent)]


def _methods_and_data(kind: type) -> tuple[dict[str, types.FunctionType], dict[str, Any]]:
    """Return a class's own functions, without `staticmethod` and `classmethod`, and its other members."""
    methods = {}
    data = {}
    for name, member in list(vars(kind).items()):
        if name in _BOOKKEEPING:
            continue
        bare = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if isinstance(bare, types.FunctionType):
            methods[name] = bare
        elif not isinstance(member, _NATIVE_MEMBERS):
            data[name] = member
    return methods, data


def _imported_modules(codes: list[types.CodeType], package: str | None) -> list[types.ModuleType]:
    """Return the loaded modules, other than the toolchain's, that some code may import as it runs."""
    modules = []
    for code in codes:
        for name in bytecode.modules_imported_by(code, package):
            module = sys.modules.get(name)
            if module is not None and _owner_of_module(module) is not Owner.TOOLCHAIN:
                modules.append(module)
    return modules


def _owner_of_module(module: Any) -> Owner:
    file = names_of(module).get("__file__")
    return owner_of(file) if isinstance(file, str) else Owner.NOBODY


def _ordinary_members(members: Mapping[str, Any]) -> dict[str, Any]:
    """Return the members of a module or a function that are neither Python's own nor volatile."""
    return {name: value for name, value in members.items() if not _is_special(name) and name not in _VOLATILE}


def _names_and_values(members: Mapping[str, Any]) -> list[Any]:
    """Return each member's name followed by its value, in one flat list."""
    return list(itertools.chain.from_iterable(members.items()))


def _is_filled(cell: types.CellType) -> bool:
    return not repr(cell).endswith("empty>")


def _is_table_of_links(value: Any) -> bool:
    return type(value) is dict and any(type(link).__name__ == "_lru_list_elem" for link in value.values())


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")
