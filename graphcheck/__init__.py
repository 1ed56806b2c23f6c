"""Find the one layer of a PyTorch model that ONNX export or a device got wrong."""

from __future__ import annotations

import importlib
from typing import Any

from graphcheck._version import __version__
from graphcheck.api import Report, assert_close, compare, fix
from graphcheck.errors import GraphcheckError, GraphcheckWarning
from graphcheck.results import Finding

__all__ = [
    "Finding",
    "GraphcheckError",
    "GraphcheckWarning",
    "Report",
    "__version__",
    "assert_close",
    "compare",
    "fix",
    "layouts",
]


def __getattr__(name: str) -> Any:
    if name in ("layouts", "ops"):  # these import numpy, which `graphcheck --help` can do without
        return importlib.import_module(f"graphcheck.{name}")
    raise AttributeError(f"module 'graphcheck' has no attribute {name!r}")
