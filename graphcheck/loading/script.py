"""Runs a `model.py` or imports a module, and takes the model from it."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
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
    with _no_arguments(str(path)), blamed_on(path.name):
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return module


def import_module(name: str) -> types.ModuleType:
    """Import a module from the current folder or the installed packages, as `python -m` would find it."""
    _enter_folder(os.getcwd())
    with _no_arguments(name), blamed_on(f"Importing {name}"):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
            raise InputError(
                f"There is no module {error.name} in {os.getcwd()}, or among the installed packages.",
                "check its name; run from the folder that holds it, or install it.",
            ) from error


@contextlib.contextmanager
def _no_arguments(program: str) -> Iterator[None]:
    """A script's own argparse must not see our options."""
    arguments, sys.argv = sys.argv, [program]
    try:
        yield
    finally:
        sys.argv = arguments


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


def build_model(
    script: types.ModuleType,
    origin: str,
    name: str | None,
    arg: Mapping[str, Any],
    saved: Callable[[Any], Mapping[str, Any]],
) -> torch.nn.Module:
    """Return `name`, or what `get_model()` makes, or KernelBench's `Model`.

    `saved` gives a factory's arguments from the checkpoint; `arg` overrides them.
    """
    names = vars(script)
    if name is None:
        name = "get_model" if "get_model" in names or "Model" not in names else "Model"
    owner, *attributes = name.split(".")
    with blamed_on(f"{name} of {Path(origin).name}"):
        if not hasattr(script, owner):  # a package may make its names only when asked
            candidates = [key for key, value in names.items() if _is_own_module(value, script)]
            example = f", or name a module, class or factory: {origin}:{candidates[-1]}" if candidates else ""
            raise InputError(f"{origin} defines no {name}.", f"define get_model() and get_inputs(){example}.")
        model = getattr(script, owner)
        for attribute in attributes:
            model = getattr(model, attribute)
        if callable(model) and not isinstance(model, torch.nn.Module):
            model = _construct(model, name, names.get("get_init_inputs"), {**saved(model), **arg})
        elif arg:
            raise built_already(f"{name} of {origin}")
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"{name} of {origin} gave {type(model).__name__}, not a torch.nn.Module.",
            "return the model itself.",
        )
    return model


def built_already(what: str) -> InputError:
    """Refuse `--arg` for a model that has no constructor to call."""
    return InputError(f"--arg is for a constructor, and {what} is built already.", "leave --arg out.")


def _is_own_module(value: Any, script: types.ModuleType) -> bool:
    if inspect.isclass(value):
        return issubclass(value, torch.nn.Module) and f"{value.__module__}.".startswith(f"{script.__name__}.")
    return isinstance(value, torch.nn.Module)


def _construct(factory: Any, name: str, get_init_inputs: Any, arg: Mapping[str, Any]) -> Any:
    given = get_init_inputs() if get_init_inputs and inspect.isclass(factory) else ()
    args, kwargs = ([], dict(given)) if isinstance(given, Mapping) else (list(given or ()), {})
    signature = inspect.signature(factory)
    positions = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD][
        : len(args)
    ]
    for key, value in arg.items():
        if key in positions:
            args[positions.index(key)] = value
        else:
            kwargs[key] = value
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise InputError(
            f"Cannot call {name}: {error}. It takes {takes}.",
            "give its arguments with --arg KEY=VALUE, or define get_model() or get_init_inputs().",
        ) from error
    return factory(*args, **kwargs)
