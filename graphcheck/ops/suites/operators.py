"""The torch operators that a recorded name may stand for. Nothing else is ever called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F

_NAMESPACES = {"Torch": torch, "Tensor": torch.Tensor, "Functional": F}
_SUBMODULES = ("linalg", "fft", "special")
_ARITHMETIC = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHER_SYNTAX = "eq ne lt le gt ge neg pos abs invert getitem setitem"
_PYTHON_METHODS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r", "i")),
    *(f"__{name}__" for name in _OTHER_SYNTAX.split()),
    *("float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool"),
)
# Operators that reach files, the terminal, other processes or raw memory.
_UNSAFE = (
    "from_file",
    "_print",
    "set_",
    "set_data",
    "_reshape_alias",
    "record_stream",
    "backward",
    "_backward",
)


@functools.cache
def _aten() -> dict[str, Callable[..., Any]]:
    """Return the overloads that have tensor kernels, by names such as "add.Tensor"."""
    found = {}
    for spelled in torch._C._dispatch_get_all_op_names():
        namespace, _, full = spelled.partition("::")
        name, _, overload = full.partition(".")
        if namespace == "aten" and name not in _UNSAFE and torch._C._dispatch_has_kernel(spelled):
            found[f"{name}.{overload or 'default'}"] = getattr(
                getattr(torch.ops.aten, name), overload or "default"
            )
    return found


@functools.cache
def table() -> dict[str, Callable[..., Any]]:
    """Return the operators by the names that dumps use: "Functional.conv2d", "aten.add.Tensor"."""
    names = {name.partition(".")[0] for name in _aten() if not name.startswith("_")}
    functionals = {function.__name__ for function in torch.overrides.get_overridable_functions()[F]}
    extra = {"Torch": (), "Tensor": _PYTHON_METHODS, "Functional": (*functionals, "pad", "upsample")}
    found = {
        f"{prefix}.{name}": getattr(owner, name)
        for prefix, owner in _NAMESPACES.items()
        for name in (*names, *extra[prefix])
        if callable(getattr(owner, name, None))
    }
    for name in names:
        submodule, _, rest = name.partition("_")
        if submodule in _SUBMODULES and hasattr(getattr(torch, submodule), rest):
            found[f"Torch.{submodule}.{rest}"] = found[f"Torch.{name}"] = getattr(
                getattr(torch, submodule), rest
            )
    return found | {f"aten.{name}": overload for name, overload in _aten().items()}
