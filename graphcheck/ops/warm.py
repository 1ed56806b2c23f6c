"""Spares the exporter from rebuilding, for every pack, tables that never change between packs."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

# Together they take over four fifths of a small export.
_PURE = (
    ("torch.onnx._internal.exporter._registration", "ONNXRegistry.from_torchlib"),
    ("torch._export.utils", "_materialize_cpp_cia_ops"),
)


@functools.lru_cache(maxsize=1)
def _tables(operators: int) -> dict[Any, Any]:
    """They hold until a library, such as torchvision, registers more operators."""
    return {}


def _memoized(path: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def kept(*args: Any, **kwargs: Any) -> Any:
        key = (path, *args, *kwargs.items())
        if key not in tables:
            tables[key] = function(*args, **kwargs)
        return tables[key]

    tables = _tables(len(torch._C._dispatch_get_all_op_names()))
    return staticmethod(kept)


@contextlib.contextmanager
def exporter_tables_kept() -> Iterator[None]:
    """Memoize those functions inside the block. A torch that lacks one is merely slower."""
    with contextlib.ExitStack() as stack:
        for module, path in _PURE:
            *parents, name = path.split(".")
            with contextlib.suppress(ImportError, AttributeError):
                owner = functools.reduce(getattr, parents, importlib.import_module(module))
                stack.enter_context(mock.patch.object(owner, name, _memoized(path, getattr(owner, name))))
        yield


def export_once() -> None:
    """Fill the tables, and import what the exporter imports only on first use."""
    with exporter_tables_kept():
        torch.onnx.export(torch.nn.ReLU().eval(), (torch.ones(1),), verbose=False)
