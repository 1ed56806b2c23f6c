"""Code that steers an export although the model does not refer to it: it was registered, or patched in.

No registry has a public way to list it. One whose module is not imported holds nothing yet.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from graphcheck.loading import sources
from graphcheck.loading.sources import Owner

EXPORTERS = ("torch.onnx.", "torch.export.", "torch._export.", "onnxscript.", "onnx_ir.")

_SYMBOLICS = "torch.onnx._internal.torchscript_exporter.registration"
_TORCH_TRANSLATIONS = "torch.onnx._internal.exporter._torchlib._torchlib_registry"
_ONNXSCRIPT_TRANSLATIONS = "onnxscript.function_libs.torch_lib.registration"
_EXPORTING_PACKAGES = ("torch", "onnx", "onnx_ir", "onnxscript")
# What may hold a function, and in which attribute.
_HOLDERS_OF_CODE = {
    types.FunctionType: "__wrapped__",
    types.MethodType: "__func__",
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.partial: "func",
}
_WRAPPING_ATTRIBUTES = ("__wrapped__", "func", "function")  # where any other object may hold one

Registration = tuple[str, Any]  # a text that names a place, and what lies there


def custom_code() -> list[Registration]:
    """Return each piece of such code, sorted by its place. Raises if a registry is not as expected."""
    pieces = [*_symbolics(), *_patches()]
    for place, held in (*translations(), *_decompositions(), *_fake_kernels()):
        code = _foreign_code(held)
        if code:
            pieces.append((place, (held, code)))
    return sorted(pieces, key=operator.itemgetter(0))


def switches() -> list[Any]:
    """Return torch's settings that are not at their defaults, as those of an unloaded module are."""
    changed: list[Any] = [torch.are_deterministic_algorithms_enabled()]
    modules = sys.modules.copy()
    configs = [name for name, module in modules.items() if type(module).__name__ == "ConfigModuleInstance"]
    for name in sorted(configs):
        changed += _changed_settings(name, modules[name])
    return changed


def _changed_settings(name: str, config: Any) -> Iterator[str]:
    """Yield a line of Python for each setting in one of torch's config modules that is not its default."""
    for line in config.codegen_config().splitlines():  # also those that an export set and put back
        setting, equals_sign, value = line.partition(" = ")
        if equals_sign and value != repr(config._config[setting.removeprefix(f"{name}.")].default):
            yield line


def _symbolics() -> Iterator[Registration]:
    """Yield the legacy exporter's translations that are not its own."""
    import torch.onnx.utils  # noqa: F401  (fills the registry)

    for name, group in sys.modules[_SYMBOLICS].registry._registry.items():
        if name.startswith("::"):  # the exporter's own note of an `autograd.Function`, renewed on each use
            continue
        for opset, function in group._functions._merged.items():
            if group._functions.overridden(opset) or _foreign_code(function):
                yield f"symbolic {name} {opset}", function


def translations() -> Iterator[Registration]:
    """Yield all that the dynamo exporter builds its table from, the built-in functions too."""
    if module := sys.modules.get(_TORCH_TRANSLATIONS):
        for entry in module._registry:
            yield f"translation {entry.fx_target} {entry.opset_introduced}", entry.onnx_function
    if module := sys.modules.get(_ONNXSCRIPT_TRANSLATIONS):
        for name, group in module.default_registry.items():
            for function in (*group.overloads, *group.complex):
                yield f"translation {name}", function


def _decompositions() -> Iterator[Registration]:
    """Yield the functions that spell an operator in terms of others."""
    if module := sys.modules.get("torch._decomp"):
        for kind, table in module.global_decomposition_table.items():
            for op, function in table.items():
                yield f"decomposition {kind} {op}", function


def _fake_kernels() -> Iterator[Registration]:
    """Yield the fake kernel of each custom operator, from which the exporter takes its shapes and dtypes."""
    if module := sys.modules.get("torch._library.custom_ops"):
        for name, op in module.OPDEFS.items():
            yield f"fake {name}", op._abstract_fn
    if module := sys.modules.get("torch._library.simple_registry"):
        for name, entry in module.singleton._data.items():
            yield f"fake {name}", getattr(entry.fake_impl.kernel, "func", None)


def _patches() -> Iterator[Registration]:
    """Yield what was put into the modules of torch and the exporters, or into their classes, from outside."""
    for module, names in sources.namespaces().items():
        if module.partition(".")[0] not in _EXPORTING_PACKAGES:
            continue
        for place, members in _patchable_places(module, names).items():
            for name, value in list(members.items()):
                may_hold_code = callable(value) or type(value) in _HOLDERS_OF_CODE
                if may_hold_code and _is_patch(value):
                    yield f"{place}.{name}", (value, _foreign_code(value))


def _patchable_places(module: str, names: dict[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Return the members of a module by its name; and of its classes, if it is an exporter's or of layers."""
    places: dict[str, Mapping[str, Any]] = {module: names}
    if f"{module}.".startswith((*EXPORTERS, "torch.nn.")):
        for kind in classes_of(module, names):
            places[f"{module}.{kind.__name__}"] = vars(kind)
    return places


def classes_of(module: str, names: dict[str, Any]) -> list[type]:
    """Return the classes that a module with these globals defines."""
    classes = [value for value in list(names.values()) if issubclass(type(value), type)]
    return [kind for kind in classes if kind.__module__ == module]


def _is_patch(value: Any) -> bool:
    """Say whether a member of the toolchain came from outside it.

    This is asked of some thirty thousand members, so the usual case comes first.
    """
    kind = type(value)
    if kind is types.FunctionType and not hasattr(value, "__wrapped__"):
        owner = sources.owner_of(value.__code__.co_filename)
        return owner is not Owner.TOOLCHAIN and _foreign_code(value) is not None
    if kind in _HOLDERS_OF_CODE:
        return _foreign_code(value) is not None
    defining_class = value if issubclass(kind, type) else kind
    return _is_users_module(str(defining_class.__module__))


@functools.lru_cache(1 << 12)
def _is_users_module(name: str) -> bool:
    """Say whether a module is the user's, or makes mocks, so that a class from it is a patch.

    A library's class is none: the toolchain imports many of those by itself.
    """
    if name in ("__main__", "unittest.mock"):
        return True
    file = sources.names_of(sys.modules.get(name)).get("__file__")
    return bool(file and sources.is_users(file))


def _foreign_code(held: Any) -> Any:
    """Return the user's or a library's function inside decorators and onnxscript's wrappers, or None."""
    seen = set()
    while held is not None and id(held) not in seen:
        seen.add(id(held))
        if type(held) is types.FunctionType and _is_foreign(held):
            return held
        held = _unwrapped(held)
    return None


def _is_foreign(function: types.FunctionType) -> bool:
    """Say whether a function is the user's or a library's. One that was typed in has no file."""
    owner = sources.owner_of(function.__code__.co_filename)
    typed_in = owner is Owner.NOBODY and function.__globals__.get("__name__") == "__main__"
    return typed_in or owner in sources.OF_THE_MODEL


def _unwrapped(wrapper: Any) -> Any:
    """Return what lies one layer inside a wrapper of code, or None."""
    if type(wrapper) in _HOLDERS_OF_CODE:
        return getattr(wrapper, _HOLDERS_OF_CODE[type(wrapper)], None)
    for name in _WRAPPING_ATTRIBUTES:
        inner = inspect.getattr_static(wrapper, name, None)
        if callable(inner):
            return inner
    return None
