"""Refuses an index that lies past its table, before the kernel sees it.

On the CPU such an index raises. On a GPU it trips an assertion on the device, after which no kernel of the
process runs again. Probes and steps go past tables as a matter of course, so they are checked here first.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_BY_ROW = frozenset({"embedding", "embedding_renorm", "embedding_bag", "embedding_bag_forward_only"})
_ALONG_AN_AXIS = frozenset(
    {
        "index_select",
        "index_add",
        "index_copy",
        "index_reduce",
        "gather",
        "scatter",
        "scatter_add",
        "scatter_reduce",
    }
)
_BY_AXES = frozenset({"index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put"})
_BY_CLASS = frozenset({"nll_loss_forward", "nll_loss2d_forward"})


class OutOfRange(IndexError):
    """An op was about to index past a table."""


class _Lookup(NamedTuple):
    indices: torch.Tensor
    length: int
    wraps: bool = False  # a negative index counts from the end


def require_in_range(op: Any, args: Sequence[Any]) -> None:
    """Raise `OutOfRange` if an op's indices do not fit."""
    name = getattr(op, "overloadpacket", op).__name__.strip("_")
    # torch's fused attention takes the keys' length for the values' too, and reads past them unchecked.
    is_attention = name.startswith("scaled_dot_product") and "backward" not in name and not args[1].is_nested
    if is_attention and args[1].shape[-2] != args[2].shape[-2]:
        raise OutOfRange(f"{name} got {args[1].shape[-2]} keys and {args[2].shape[-2]} values")
    for indices, length, wraps in _lookups(name, args):
        if not indices.numel() or indices.is_meta:
            continue
        for index in (int(indices.min()), int(indices.max())):
            if not (-length if wraps else 0) <= index < length:
                raise OutOfRange(f"index out of range: {name} got {index}, for a length of {length}")


def _lookups(name: str, args: Sequence[Any]) -> Iterator[_Lookup]:
    if name in _BY_ROW:
        yield _Lookup(args[1], len(args[0]))
    elif name in _ALONG_AN_AXIS or name == "index_fill":
        table, axis, indices = args[:3]
        yield _Lookup(indices, table.shape[axis] if table.dim() else 1, wraps=name == "index_fill")
    elif name in ("take", "put"):
        yield _Lookup(args[1], args[0].numel(), wraps=True)
    elif name in _BY_CLASS:
        scores, targets, ignored = args[0], args[1], args[4]
        yield _Lookup(targets[targets != ignored], scores.shape[min(scores.dim() - 1, 1)])
    elif name in _BY_AXES:
        axis = 0
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask and axis < args[0].dim():
                yield _Lookup(indices, args[0].shape[axis], wraps=True)
            axis += indices.dim() if is_mask else 1


class _Guard(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require_in_range(op, args)
        return op(*args, **(kwargs or {}))


def guarded() -> contextlib.AbstractContextManager[Any]:
    """Check every op of the block."""
    return _Guard()


def guarded_off_the_cpu(
    module: torch.nn.Module, inputs: Sequence[torch.Tensor]
) -> contextlib.AbstractContextManager[Any]:
    """The same, unless the model runs on the CPU alone, where checking each op would only cost time."""
    tensors = itertools.chain(inputs, itertools.islice(module.parameters(), 1))
    return contextlib.nullcontext() if all(tensor.is_cpu for tensor in tensors) else guarded()
