"""Code that steers an export although the model does not refer to it: it was registered, or patched in.

No registry has a public way to list it. One whose module is not imported holds nothing yet.
"""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from graphcheck.loading.sources import is_users

_SYMBOLICS = "torch.onnx._internal.torchscript_exporter.registration"
_TORCH_TRANSLATIONS = "torch.onnx._internal.exporter._torchlib._torchlib_registry"
_ONNXSCRIPT_TRANSLATIONS = "onnxscript.function_libs.torch_lib.registration"
_EXPORTING_PACKAGES = ("torch", "torchvision", "onnx", "onnx_ir", "onnxscript")


def custom_code() -> list[tuple[str, Any]]:
    """Return each piece with the place that holds it. Raises if a registry is not as expected."""
    others = (*translations(), *_decompositions(), *_custom_operators(), *_module_members())
    found = [*_symbolics(), *((place, (held, code)) for place, held in others if (code := _users_code(held)))]
    return sorted(found, key=lambda pair: pair[0])


def _symbolics() -> Iterator[tuple[str, Any]]:
    import torch.onnx.utils  # noqa: F401  (fills the registry)

    for name, group in sys.modules[_SYMBOLICS].registry._registry.items():
        if name.startswith("::"):  # the exporter's own note of an `autograd.Function`, renewed on each use
            continue
        for opset, function in group._functions._merged.items():
            if group._functions.overridden(opset) or _users_code(function):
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


def _module_members() -> Iterator[tuple[str, Any]]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _EXPORTING_PACKAGES and type(module) is types.ModuleType:
            functions = ((k, v) for k, v in list(vars(module).items()) if type(v) is types.FunctionType)
            yield from ((f"{name}.{key}", function) for key, function in functions)


def _users_code(held: Any) -> Any:
    """Return the user's function inside decorators and onnxscript's wrappers, or None."""
    seen = set()
    while held is not None and id(held) not in seen:
        seen.add(id(held))
        if isinstance(held, types.FunctionType):
            file = held.__code__.co_filename
            typed_in = file.startswith("<") and held.__globals__.get("__name__") == "__main__"
            if typed_in or is_users(file):
                return held
            held = vars(held).get("__wrapped__")
        else:
            inner = (inspect.getattr_static(held, name, None) for name in ("__wrapped__", "func", "function"))
            held = next(filter(callable, inner), None)
    return None
