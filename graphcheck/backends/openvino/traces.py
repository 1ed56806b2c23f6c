"""Undoes what saving a trace does to Python's numbers, so that the converter sees what it would have traced.

The tracer keeps a number such as 0.5 as a float64 tensor with a mark that stops it from widening its
neighbours. The mark is not saved, and `arange(4) + 0.5` would then be converted as float64.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def as_it_was_traced(module: Any) -> Any:
    """Return a loaded trace with its numbers in float32, unless it has float64 weights."""
    import torch

    if any(tensor.dtype == torch.float64 for tensor in module.state_dict().values()):
        return module
    for graph in _graphs(module):
        for node in graph.findAllNodes("prim::Constant"):
            value = node.output().toIValue()
            if isinstance(value, torch.Tensor) and value.dtype == torch.float64 and not value.dim():
                node.t_("value", value.float())
    return module


def _graphs(module: Any) -> Iterator[Any]:
    """Yield the graph of each method. A submodule has one for each time that it was called."""
    for submodule in module.modules():
        for name in submodule._c._method_names():
            yield submodule._c._get_method(name).graph
