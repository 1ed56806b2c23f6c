"""A torch op call with its tensors taken out, which can be made again and changes none of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.loading.guard import plain_kernels
from graphcheck.reference import bounds

_aten = torch.ops.aten
# A replayed tensor may have other strides than `view` needs.
_SUBSTITUTES = {_aten.view.default: _aten.reshape.default, _aten._unsafe_view.default: _aten.reshape.default}


@dataclass(frozen=True)
class Slot:
    """Stands for one of a step's inputs."""

    position: int
    written: bool = False
    scalar: bool = False  # the model read it with `.item()`


@dataclass(frozen=True)
class Blank:
    """Stands for a tensor of which the op reads only the shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to the leaves of an op's arguments."""
    if isinstance(tree, list):
        return [map_leaves(function, item) for item in tree]
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, item) for item in tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the tensors among an op's arguments or results."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    if isinstance(tree, list | tuple):
        return [tensor for item in tree for tensor in tensors_in(item)]
    return []


@functools.cache
def _has_one_precision(op: Any) -> bool:
    """Most ops are such, and cost less than setting the switches does."""
    return getattr(op, "is_view", False) or torch.Tag.pointwise in getattr(op, "tags", ())


@dataclass(frozen=True)
class RecordedCall:
    """An op with `Slot`s and `Blank`s in place of its tensor arguments."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, tensors: list[torch.Tensor], wide: bool) -> list[torch.Tensor]:
        """Return the written arguments, then the op's other results."""
        written: list[torch.Tensor] = []
        name = str(self.op)
        # cuDNN's batch norm may update the running statistics, and its schema does not say so.
        hidden_writes = "batch_norm" in name

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, Slot):
                tensor = tensors[leaf.position]
                if leaf.written:
                    written.append(tensor := tensor.clone())
                elif hidden_writes and tensor.dim() == 1:
                    tensor = tensor.clone()
                return tensor.item() if leaf.scalar else tensor
            if isinstance(leaf, Blank):
                return torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device)
            if wide and isinstance(leaf, torch.dtype) and leaf.is_floating_point:
                return torch.float64
            return leaf

        if wide and self.op is _aten.view.dtype:
            raise TypeError("bits cannot be reinterpreted in another width")
        args = map_leaves(fill, self.args)
        if not all(tensor.is_cpu for tensor in tensors):  # the candidate's indices may be anything
            bounds.require_in_range(self.op, args)
        # As in the recorded run; by default cuDNN convolves in TF32, which would pass for the layer's noise.
        with contextlib.nullcontext() if _has_one_precision(self.op) else plain_kernels():
            result = _SUBSTITUTES.get(self.op, self.op)(*args, **map_leaves(fill, self.kwargs))
        results = written + [t for t in tensors_in(result) if not any(t is w for w in written)]
        return [t.zero_() for t in results] if "empty" in name else results

    def argument(self, name: str, default: Any = None) -> Any:
        """Return the argument that the op's schema calls `name`."""
        for position, declared in enumerate(getattr(getattr(self.op, "_schema", None), "arguments", ())):
            if declared.name == name:
                if position < len(self.args):
                    return self.args[position]
                return self.kwargs.get(name, declared.default_value)
        return default

    def with_argument(self, name: str, value: Any) -> RecordedCall:
        """Return the call with another value for the argument that the op's schema calls `name`."""
        position = [declared.name for declared in self.op._schema.arguments].index(name)
        if position >= len(self.args):
            return RecordedCall(self.op, self.args, self.kwargs | {name: value})
        return RecordedCall(self.op, (*self.args[:position], value, *self.args[position + 1 :]), self.kwargs)
