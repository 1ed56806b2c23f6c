"""Finds what a module really computes in, from the products of one eager run.

A module declares nothing: autocast and torchao leave its parameters looking like float32. One stray cast
between two layers makes no module a low-precision one, and so stays a fault.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.candidates.torch import op_kinds
from graphcheck.graph.ops import kind_of
from graphcheck.precision import FP8, FP32, INT4, INT8, POLICIES, PrecisionPolicy, coarsest, of_dtype
from graphcheck.reference.calls import tensors_in
from graphcheck.reference.watching import Watching
from graphcheck.tensors.trace import Op

_LARGEST_INT4 = 8  # torchao may keep 4-bit numbers in a byte each


@dataclass(frozen=True)
class Survey:
    """What one run showed of a module."""

    outputs: list[str]  # none if it raised
    # The names of policies, since a policy is known by its identity, and this crosses between processes.
    floats: str
    quantized: str | None

    @property
    def is_lossy(self) -> bool:
        return POLICIES[self.floats].lossy or self.quantized is not None


class ProductWatcher(Watching):
    """Notes the types in which products are computed."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self.has_quantized_op = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Op.PRODUCT in kind_of(op_kinds.name_of(op)):
            self.dtypes.update(tensor.dtype for tensor in tensors_in(args))
        if getattr(op, "namespace", "") == "quantized":
            self.has_quantized_op = True
        return op(*args, **(kwargs or {}))

    def survey(self, module: torch.nn.Module, outputs: list[str], input_dtype: torch.dtype | None) -> Survey:
        """Return what the run and the weights showed, where inputs are cast to `input_dtype`."""
        grids = [_grid_of(weight) for weight in (*module.parameters(), *module.buffers()) if weight.dim() > 1]
        if self.has_quantized_op or torch.int8 in self.dtypes:
            grids.append(INT8)
        grid = coarsest(*grids)
        floats = coarsest(*map(of_dtype, [*self.dtypes, input_dtype]))
        return Survey(outputs, floats.name, grid.name if grid.lossy else None)


def _grid_of(weight: torch.Tensor) -> PrecisionPolicy:
    if not op_kinds.is_quantized(weight):
        return FP32
    numbers = getattr(weight, "qdata", weight)  # as torchao calls them
    if numbers.is_floating_point() and numbers.dtype.itemsize == 1:
        return FP8
    if numbers is weight:
        return INT8
    is_packed = numbers.numel() < weight.numel()
    return INT4 if is_packed or numbers.int().abs().max() <= _LARGEST_INT4 else INT8
