"""The subclass of `torch.Tensor`. It hands each op to a kernel, or else gives it ordinary copies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from graphcheck.tensors.deferred import tiles
from graphcheck.tensors.deferred.sources import ComputedRows, ElementSource, Pieces

_aten = torch.ops.aten
_FEWEST_ELEMENTS = 1 << 16  # a smaller tensor takes less time to widen than an op takes to get here
_WIDE_TYPES = (torch.float32, torch.float64)  # which hold any source's elements exactly


def is_large(shape: Sequence[int]) -> bool:
    """Say whether a tensor of this shape is worth deferring."""
    return len(shape) > 1 and math.prod(shape) >= _FEWEST_ELEMENTS


@dataclass
class Storage:
    """What a tensor shares with its views. A write gives it another source."""

    source: ElementSource


class Deferred(torch.Tensor):
    """A float tensor on the CPU whose elements stay in their source."""

    shared: Storage
    view_layout: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, shared: Storage, layout: torch.Tensor) -> Deferred:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device="cpu"
        )
        tensor.shared = shared
        tensor.view_layout = layout
        return tensor

    @classmethod
    def over(
        cls, source: ElementSource, shape: Sequence[int], dtype: torch.dtype = torch.float32
    ) -> Deferred:
        """Return a whole source in some shape."""
        return cls(Storage(source), torch.empty(shape, dtype=dtype, device="meta"))

    @classmethod
    def widening(cls, narrow: torch.Tensor) -> Deferred:
        """Return the float32 form of a contiguous tensor, which is not copied."""
        return cls.over(Pieces([narrow.detach().view(-1)]), narrow.shape)

    @classmethod
    def of_rows(
        cls, compute: Callable[[slice], torch.Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> Deferred:
        """Return the tensor whose entries along the first axis a function works out."""
        return cls.over(ComputedRows(compute, shape[0], math.prod(shape[1:])), shape, dtype)

    def ordinary(self) -> torch.Tensor:
        """Return a copy in memory."""
        return tiles.read(self.shared.source, self.view_layout)

    def snapshot(self) -> Deferred:
        """Return the same values, which a later write to this tensor leaves alone."""
        return Deferred(Storage(self.shared.source), self.view_layout)

    def numpy(self, *, force: bool = False) -> Any:
        return self.ordinary().numpy()

    def tolist(self) -> Any:
        return self.ordinary().tolist()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = self.snapshot()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self) -> str:
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view and isinstance(args[0], Deferred):
            return _view(op, args, kwargs)
        if op._schema.is_mutable:
            return _write(op, args, kwargs)
        if op in _KERNELS:
            result = _KERNELS[op](*args, **kwargs)
            if result is not None:
                return result
        return op(*ordinary(args), **ordinary(kwargs))


def ordinary(tree: Any) -> Any:
    """Return a tensor, or a nest of them, with a copy in memory for each deferred one."""
    return tree_map_only(Deferred, Deferred.ordinary, tree)


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    base, *rest = args
    layouts = op(base.view_layout, *rest, **kwargs)
    if any(layout.dtype != base.dtype for layout in tree_leaves(layouts)):  # its bits, or a cast
        return op(base.ordinary(), *rest, **kwargs)
    views = tree_map_only(torch.Tensor, lambda layout: Deferred(base.shared, layout), layouts)
    return return_and_correct_aliasing(op, args, kwargs, views)


def _write(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an op that writes to some arguments. A deferred one of those lives in memory from then on."""
    if torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"{op} reshapes a mapped weight in place")
    if op is _aten.copy_.default and _are_whole_and_alike(*args[:2]):
        args[0].shared.source = args[1].shared.source
        return args[0]
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    for argument in op._schema.arguments:
        if argument.alias_info and argument.alias_info.is_write and argument.name in given:
            given[argument.name] = tree_map_only(Deferred, _writable, given[argument.name])
    real = ordinary(given)
    result = op(*list(real.values())[: len(args)], **{name: real[name] for name in kwargs})
    return return_and_correct_aliasing(op, args, kwargs, result)


def _are_whole_and_alike(*tensors: torch.Tensor) -> bool:
    """Say whether each tensor is all of its source, in order, and in the first one's shape and dtype."""
    for tensor in tensors:
        if not isinstance(tensor, Deferred) or (tensor.shape, tensor.dtype) != (
            tensors[0].shape,
            tensors[0].dtype,
        ):
            return False
        if not tensor.is_contiguous() or tensor.numel() != tensor.shared.source.size:
            return False
    return True


def _writable(tensor: Deferred) -> torch.Tensor:
    """Move a tensor's whole storage to memory, and return the tensor as a view of that."""
    source = tensor.shared.source
    flat = Deferred.over(source, [source.size], tensor.dtype).ordinary()
    tensor.shared.source = Pieces([flat])
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


# The kernels. Each returns None for a call that it does not cover.


def _mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    if not isinstance(right, Deferred) or not right.numel() or not _can_multiply(left, right):
        return None
    return tiles.product(ordinary(left), right.shared.source, right.view_layout)


def _can_multiply(left: torch.Tensor, right: torch.Tensor) -> bool:
    return left.dim() == 2 and left.dtype == right.dtype and left.shape[1] == right.shape[-2]


def _addmm(bias: torch.Tensor, left: torch.Tensor, right: torch.Tensor, **factors: Any) -> Any:
    product = None if factors else _mm(left, right)
    return None if product is None else product.add_(ordinary(bias))


def _grouped_mm(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *more: Any, **named: Any) -> Any:
    is_plain = offs is not None and all(option is None for option in (*more, *named.values()))
    if not (is_plain and isinstance(right, Deferred) and right.dim() == 3 and _can_multiply(left, right)):
        return None
    return tiles.grouped_product(ordinary(left), right.shared.source, right.view_layout, offs.tolist())


def _embedding(table: Deferred, indices: torch.Tensor, *for_training: Any) -> torch.Tensor:
    rows = _aten.embedding(torch.arange(len(table))[:, None], indices)[..., 0]  # which refuses a wrong index
    return tiles.read_rows(table.shared.source, table.view_layout, rows)


def _index(table: torch.Tensor, indices: list[torch.Tensor | None]) -> torch.Tensor | None:
    if len(indices) != 1 or indices[0] is None or indices[0].dtype not in (torch.int32, torch.int64):
        return None
    assert isinstance(table, Deferred)
    return tiles.read_rows(table.shared.source, table.view_layout, torch.arange(len(table))[indices[0]])


def _to_copy(tensor: Deferred, dtype: torch.dtype | None = None, **place: Any) -> Deferred | None:
    stays = place.get("device") in (None, tensor.device) and place.get("memory_format") is None
    if not (stays and tensor.dtype in _WIDE_TYPES and dtype is torch.float64 and is_large(tensor.shape)):
        return None
    layout = tensor.view_layout
    storage = torch.empty(tensor.shared.source.size, dtype=dtype, device="meta")
    wider = storage.as_strided(layout.shape, layout.stride(), layout.storage_offset())
    return Deferred(Storage(tensor.shared.source), wider)


def _cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> Deferred | None:
    """Join tensors without copying them, where the result has long runs of each."""
    parts = [tensor for tensor in tensors if _lies_in_pieces(tensor)]
    if len(parts) < len(tensors):
        return None
    first = parts[0]
    dim %= first.dim()
    others = {(part.shape[:dim], part.shape[dim + 1 :], part.dtype) for part in parts}
    has_long_runs = all(math.prod(part.shape[dim:]) >= _FEWEST_ELEMENTS for part in parts)
    if len(others) > 1 or not has_long_runs:
        return None

    pieces: list[torch.Tensor] = []
    for outer in range(math.prod(first.shape[:dim])):
        for part in parts:
            run = math.prod(part.shape[dim:])
            start = part.storage_offset() + outer * run
            pieces += part.shared.source.parts(start, start + run)
    length = sum(part.shape[dim] for part in parts)
    return Deferred.over(Pieces(pieces), (*first.shape[:dim], length, *first.shape[dim + 1 :]), first.dtype)


def _lies_in_pieces(tensor: torch.Tensor) -> bool:
    return (
        isinstance(tensor, Deferred) and isinstance(tensor.shared.source, Pieces) and tensor.is_contiguous()
    )


def _stack(tensors: Sequence[torch.Tensor], dim: int = 0) -> Deferred | None:
    return _cat([tensor.unsqueeze(dim) for tensor in tensors], dim)


_KERNELS: dict[Any, Callable[..., torch.Tensor | None]] = {
    _aten.mm.default: _mm,
    _aten.addmm.default: _addmm,
    _aten._grouped_mm.default: _grouped_mm,
    _aten.embedding.default: _embedding,
    _aten.index.Tensor: _index,
    _aten._to_copy.default: _to_copy,
    _aten.cat.default: _cat,
    _aten.stack.default: _stack,
}
