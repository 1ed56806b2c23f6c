"""Leaves a large checkpoint's 16-bit weights in their files, behind tensors that act as float32 ones.

transformers maps a checkpoint, and then casts each tensor to the model's dtype. That cast is what takes the
memory, so it is the one thing changed here: finding the files, renaming keys and tying weights stay the
library's. Should a version cast in another way, the model is the same, and only larger.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from graphcheck.tensors.deferred import Deferred, is_large

# In float32. Any laptop holds so much, and ordinary weights are faster while they fit in the caches.
MOST_WIDENED_BYTES = 1 << 30
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"  # a mode holds only in the thread that entered it
_NARROW_TYPES = (torch.bfloat16, torch.float16)


class _DeferringCasts(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.to and _widens_a_weight(args[0], kwargs):
            return Deferred.widening(args[0])
        return function(*args, **kwargs)


def _widens_a_weight(tensor: torch.Tensor, to: dict[str, Any]) -> bool:
    stays_on_the_cpu = torch.device(to.get("device") or "cpu").type == "cpu"
    return to.get("dtype") is torch.float32 and stays_on_the_cpu and _is_worth_deferring(tensor)


def _is_worth_deferring(stored: Any) -> bool:
    is_narrow = isinstance(stored, torch.Tensor) and stored.dtype in _NARROW_TYPES
    return is_narrow and stored.is_cpu and stored.is_contiguous() and is_large(stored.shape)


def deferred(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's tensors in a form that a deferred weight takes over without a copy."""
    return {
        name: Deferred.widening(stored) if _is_worth_deferring(stored) else stored
        for name, stored in tensors.items()
    }


@contextlib.contextmanager
def deferring_casts() -> Iterator[None]:
    """Have transformers load weights as deferred tensors."""
    before = os.environ.get(_NO_THREADS)
    os.environ[_NO_THREADS] = "1"
    try:
        with _DeferringCasts():
            yield
    finally:
        if before is None:
            del os.environ[_NO_THREADS]
        else:
            os.environ[_NO_THREADS] = before


def widen_if_small(model: torch.nn.Module) -> None:
    """Give a model ordinary weights, unless they would take much memory."""
    weights = [weight for weight in model.parameters() if isinstance(weight, Deferred)]
    if sum(weight.nbytes for weight in weights) <= MOST_WIDENED_BYTES:
        widen(model)


def widen(model: torch.nn.Module | None) -> None:
    """Give a model ordinary weights, as an exporter or another device needs them. Tied ones stay tied."""
    widened: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules() if model is not None else ():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if not isinstance(tensor, Deferred):
                    continue
                if tensor not in widened:
                    widened[tensor] = tensor.ordinary()
                    if isinstance(tensor, torch.nn.Parameter):
                        widened[tensor] = torch.nn.Parameter(widened[tensor], tensor.requires_grad)
                table[name] = widened[tensor]
