"""Every replacement of another package's function, each with its reason. None has a public hook.

A patch lasts for its block. Where a version lacks the function, the block runs without the patch.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphcheck.candidates.onnx.export import registered

Wrapper = Callable[[Any], Any]  # takes a function, and returns what stands in for it

_EXPORTER = "torch.onnx._internal.exporter"


@contextlib.contextmanager
def exporter_tables_kept() -> Iterator[None]:
    """Build once the tables that the exporter builds for every model: over four fifths of a small export."""
    with (
        _patched(f"{_EXPORTER}._registration", "onnxscript_apis.get_torchlib_ops", _kept),
        _patched(f"{_EXPORTER}._registration", "ONNXRegistry.from_torchlib", _kept_registry),
        _patched("torch.export.decomp_utils", "_collect_all_valid_cia_ops", _kept),
        _patched("torch.export.exported_program", "_collect_all_valid_cia_ops", _kept),
    ):
        yield


def node_translation(wrap: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Wrap each node's translation. The exporter stops at the first failure, and users want them all."""
    return _patched(f"{_EXPORTER}._core", "_handle_call_function_node_with_lowering", wrap)


def legacy_node_translation(wrap: Wrapper) -> contextlib.AbstractContextManager[None]:
    """Wrap each node's translation by the legacy exporter, for the same reason."""
    return _patched("torch.onnx._internal.torchscript_exporter.utils", "_run_symbolic_function", wrap)


@contextlib.contextmanager
def hypothesis_without_local_constants() -> Iterator[None]:
    """Make Hypothesis draw the same examples in every process.

    It mixes in numbers from whichever source files are imported, and those vary by process.
    """
    name = "hypothesis.internal.conjecture.providers"
    with _patched(name, "_get_local_constants", lambda _: importlib.import_module(name).Constants):
        yield


@contextlib.contextmanager
def lookups_heard(
    on_variable: Callable[[str, types.FrameType], None], on_path: Callable[[Any, types.FrameType], None]
) -> Iterator[None]:
    """Tell of each environment variable that is read, and each path that is asked about, with the asker.

    Python raises no audit event for either.
    """

    def telling_paths(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def asking(path: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dir_fd") is None:
                on_path(path, sys._getframe(1))
            return function(path, *args, **kwargs)

        return asking

    environ_class: Any = type(os.environ)
    read = environ_class.__getitem__

    def telling_read(environment: Any, name: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # dynamo would trace the telling, and refuse it
            on_variable(os.fsdecode(name), sys._getframe(1))
        return read(environment, name)

    with contextlib.ExitStack() as stack:
        stack.callback(setattr, environ_class, "__getitem__", read)
        environ_class.__getitem__ = telling_read
        for name in ("stat", "lstat", "access"):
            stack.enter_context(_patched("os", name, telling_paths))
        yield


@contextlib.contextmanager
def _patched(module: str, path: str, wrap: Wrapper) -> Iterator[None]:
    """Wrap the function at a dotted `path` in a module, for the block."""
    *parents, name = path.split(".")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):  # a version that lacks it
            owner = functools.reduce(getattr, parents, importlib.import_module(module))
            stack.callback(setattr, owner, name, inspect.getattr_static(owner, name))
            stand_in = wrap(getattr(owner, name))
            setattr(owner, name, staticmethod(stand_in) if isinstance(owner, type) else stand_in)
        yield


@functools.lru_cache(maxsize=1)
def _tables(operators: int, translations: int) -> dict[Any, Any]:
    """Return the kept tables, which start empty for each new count of operators and translations.

    They hold until a model or a library, such as torchvision, registers more of either.
    """
    return {}


def _current_tables() -> dict[Any, Any]:
    operators = len(torch._C._dispatch_get_all_op_names())
    translations = len(list(registered.translations()))
    return _tables(operators, translations)


def _kept(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stand-in for a function that builds a table, which builds it only once."""

    @functools.wraps(function)
    def kept(*args: Any, **kwargs: Any) -> Any:
        key = (function.__qualname__, *args, *kwargs.items())
        tables = _current_tables()
        if key in tables:
            return tables[key]
        table = function(*args, **kwargs)
        # The first call registers the built-in translations, after which other tables are current.
        return _current_tables().setdefault(key, table)

    return kept


def _kept_registry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stand-in like `_kept` that gives copies, as an export adds its translations to a registry."""
    kept = _kept(function)

    @functools.wraps(function)
    def copied(*args: Any, **kwargs: Any) -> Any:
        registry = copy.copy(kept(*args, **kwargs))
        registry.functions = {op: list(overloads) for op, overloads in registry.functions.items()}
        return registry

    return copied
