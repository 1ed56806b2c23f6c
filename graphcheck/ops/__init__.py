"""Single-operator conformance. The names in `__all__` let users check operators and patterns of their own."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphcheck.ops.api import check
    from graphcheck.ops.patterns import Case, pattern, tensors

__all__ = ["Case", "check", "pattern", "tensors"]


def __getattr__(name: str) -> Any:
    """Import torch and Hypothesis only for whoever uses these names; the command's own process does not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'api' if name == 'check' else 'patterns'}"), name)
