"""Code that steers an export although the model does not refer to it: it was registered, or patched in.

No registry has a public way to list it. One whose module is not imported holds nothing yet.
"""

from __future__ import annotations

import functools
import inspect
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
_HOLDERS_OF_CODE = {
    types.FunctionType: "__wrapped__",
    types.MethodType: "__func__",
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.partial: "func",
}


def custom_code() -> list[tuple[str, Any]]:
    """Return each piece with the place that holds it. Raises if a registry is not as expected."""
    found = [*_symbolics(), *_patches()]
    for place, held in (*translations(), *_decompositions(), *_custom_operators()):
        if code := _foreign_code(held):
            found.append((place, (held, code)))
    return sorted(found, key=lambda pair: pair[0])


def switches() -> list[Any]:
    """Return torch's settings that are not at their defaults, as those of an unloaded module are."""
    changed: list[Any] = [torch.are_deterministic_algorithms_enabled()]
    configs = {
        name: m for name, m in sys.modules.copy().items() if type(m).__name__ == "ConfigModuleInstance"
    }
    for name, module in sorted(configs.items()):
        for line in module.codegen_config().splitlines():  # also those that an export set and put back
            setting, assigns, value = line.partition(" = ")
            if assigns and value != repr(module._config[setting.removeprefix(f"{name}.")].default):
                changed.append(line)
    return changed


def _symbolics() -> Iterator[tuple[str, Any]]:
    import torch.onnx.utils  # noqa: F401  (fills the registry)

    for name, group in sys.modules[_SYMBOLICS].registry._registry.items():
        if name.startswith("::"):  # the exporter's own note of an `autograd.Function`, renewed on each use
            continue
        for opset, function in group._functions._merged.items():
            if group._functions.overridden(opset) or _foreign_code(function):
                yield f"symbolic {name} {opset}", function


def translations() -> Iterator[tuple[str, Any]]:
    """Yield all that the dynamo exporter builds its table from, the built-in functions too."""
    if module := sys.modules.get(_TORCH_TRANSLATIONS):
        yield from (
            (f"translation {m.fx_target} {m.opset_introduced}", m.onnx_function) for m in module._registry
        )
    if module := sys.modules.get(_ONNXSCRIPT_TRANSLATIONS):
        for name, group in module.default_registry.items():
            yield from ((f"translation {name}", function) for function in (*group.overloads, *group.complex))


def _decompositions() -> Iterator[tuple[str, Any]]:
    if module := sys.modules.get("torch._decomp"):
        for kind, table in module.global_decomposition_table.items():
            yield from ((f"decomposition {kind} {op}", function) for op, function in table.items())


def _custom_operators() -> Iterator[tuple[str, Any]]:
    """The exporter takes an operator's shapes and dtypes from its fake kernel."""
    if module := sys.modules.get("torch._library.custom_ops"):
        yield from ((f"fake {name}", op._abstract_fn) for name, op in module.OPDEFS.items())
    if module := sys.modules.get("torch._library.simple_registry"):
        for name, entry in module.singleton._data.items():
            yield f"fake {name}", getattr(entry.fake_impl.kernel, "func", None)


def _patches() -> Iterator[tuple[str, Any]]:
    """Yield what was put into the modules of torch and the exporters, or into their classes, from outside."""
    for module, names in sources.namespaces().items():
        if module.partition(".")[0] not in _EXPORTING_PACKAGES:
            continue
        spaces: dict[str, Mapping[str, Any]] = {module: names}
        if f"{module}.".startswith((*EXPORTERS, "torch.nn.")):
            spaces |= {f"{module}.{kind.__name__}": vars(kind) for kind in classes_of(module, names)}
        for place, space in spaces.items():
            for name, value in list(space.items()):
                if (callable(value) or type(value) in _HOLDERS_OF_CODE) and _is_patch(value):
                    yield f"{place}.{name}", (value, _foreign_code(value))


def classes_of(module: str, names: dict[str, Any]) -> list[type]:
    """Return the classes that a module with these globals defines."""
    classes = [value for value in list(names.values()) if issubclass(type(value), type)]
    return [kind for kind in classes if kind.__module__ == module]


def _is_patch(value: Any) -> bool:
    """This is asked of some thirty thousand members, so the usual case comes first."""
    kind = type(value)
    if kind is types.FunctionType and not hasattr(value, "__wrapped__"):
        owner = sources.owner_of(value.__code__.co_filename)
        return owner is not Owner.TOOLCHAIN and _foreign_code(value) is not None
    if kind in _HOLDERS_OF_CODE:
        return _foreign_code(value) is not None
    return _is_users_module(str((value if issubclass(kind, type) else kind).__module__))


@functools.lru_cache(1 << 12)
def _is_users_module(name: str) -> bool:
    """A class of the user's, or a mock, is a patch. The toolchain imports many of a library's by itself."""
    file = sources.names_of(sys.modules.get(name)).get("__file__")
    return name in ("__main__", "unittest.mock") or bool(file and sources.is_users(file))


def _foreign_code(held: Any) -> Any:
    """Return the user's or a library's function inside decorators and onnxscript's wrappers, or None."""
    seen = set()
    while held is not None and id(held) not in seen:
        seen.add(id(held))
        if type(held) is types.FunctionType:
            owner = sources.owner_of(held.__code__.co_filename)
            typed_in = owner is Owner.NOBODY and held.__globals__.get("__name__") == "__main__"
            if typed_in or owner in sources.OF_THE_MODEL:
                return held
            held = getattr(held, "__wrapped__", None)
        elif type(held) in _HOLDERS_OF_CODE:
            held = getattr(held, _HOLDERS_OF_CODE[type(held)])
        else:
            inner = (inspect.getattr_static(held, name, None) for name in ("__wrapped__", "func", "function"))
            held = next(filter(callable, inner), None)
    return None
