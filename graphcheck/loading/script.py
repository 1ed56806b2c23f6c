"""Runs a `model.py`, and takes the model and its inputs from it."""

from __future__ import annotations

import hashlib
import importlib
import inspect
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from graphcheck.errors import InputError
from graphcheck.loading.failures import blamed_on

_PACKAGE = "_graphcheck_model"
_added_folders: list[str] = []


def run_file(path: Path) -> types.ModuleType:
    """Execute a model file as a module that can import the files beside it, relatively too."""
    source = path.read_bytes()
    if not source.strip():
        raise InputError(f"{path} is empty.", "define get_model() and get_inputs() in it.")
    path = path.resolve()
    _enter_folder(str(path.parent))
    package = types.ModuleType(f"{_PACKAGE}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    package.__path__ = [str(path.parent)]
    module = types.ModuleType(f"{package.__name__}.{path.stem.replace('.', '_')}")
    module.__file__, module.__package__ = str(path), package.__name__
    sys.modules.update({package.__name__: package, module.__name__: module})
    arguments, sys.argv = sys.argv, [str(path)]  # a script's own argparse must not see our options
    try:
        with blamed_on(path.name):
            exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    finally:
        sys.argv = arguments
    return module


def _enter_folder(folder: str) -> None:
    """Put a folder on the import path, and forget an earlier model's: both may hold a `layers.py`."""
    while _added_folders:
        earlier = _added_folders.pop()
        if earlier in sys.path:
            sys.path.remove(earlier)
        for name, module in list(sys.modules.items()):
            file = inspect.getattr_static(module, "__file__", None)
            top = name.partition(".")[0]
            if isinstance(file, str) and file.startswith(str(Path(earlier, top))) and top != "graphcheck":
                del sys.modules[name]
    if folder not in sys.path:
        sys.path.insert(0, folder)
        _added_folders.append(folder)
    importlib.invalidate_caches()


def build_model(script: types.ModuleType, path: Path, name: str | None) -> torch.nn.Module:
    """Return `name`, or what `get_model()` makes, or KernelBench's `Model`."""
    names = vars(script)
    if name is None:
        name = "get_model" if "get_model" in names or "Model" not in names else "Model"
    owner, *attributes = name.split(".")
    if owner not in names:
        candidates = [key for key, value in names.items() if _is_own_module(value, script)]
        example = f", or name a module, class or factory: {path}:{candidates[-1]}" if candidates else ""
        raise InputError(f"{path} defines no {name}.", f"define get_model() and get_inputs(){example}.")
    with blamed_on(f"{name} of {path.name}"):
        model = names[owner]
        for attribute in attributes:
            model = getattr(model, attribute)
        if callable(model) and not isinstance(model, torch.nn.Module):
            model = _construct(model, name, names.get("get_init_inputs"))
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"{name} of {path} gave {type(model).__name__}, not a torch.nn.Module.",
            "return the model itself.",
        )
    return model


def _is_own_module(value: Any, script: types.ModuleType) -> bool:
    if inspect.isclass(value):
        return issubclass(value, torch.nn.Module) and value.__module__ == script.__name__
    return isinstance(value, torch.nn.Module)


def _construct(factory: Any, name: str, get_init_inputs: Any) -> Any:
    given = get_init_inputs() if get_init_inputs and inspect.isclass(factory) else ()
    args, kwargs = ((), given) if isinstance(given, Mapping) else (given or (), {})
    try:
        inspect.signature(factory).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(
            f"Cannot call {name}: {error}.", "define get_model(), or get_init_inputs() with its arguments."
        ) from error
    return factory(*args, **kwargs)


def call_get_inputs(script: types.ModuleType, path: Path) -> Any:
    """Return what the file's `get_inputs()` does."""
    if "get_inputs" not in vars(script):
        raise InputError(f"{path} defines no get_inputs().", "define it, or give --inputs FILE.")
    with blamed_on(f"get_inputs() of {path.name}"):
        return script.get_inputs()
