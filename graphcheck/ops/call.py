"""One call of one operator."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from graphcheck.ops.model import Target
from graphcheck.tensors.convert import dtype_name

_SHOWN_ELEMENTS = 4
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Observed:
    """Both sides' outputs of one call."""

    expected: list[np.ndarray]
    actual: list[np.ndarray]
    again: Callable[[], list[np.ndarray]]  # runs the provider a second time
    epsilon: float  # of the arithmetic that the user accepts


@dataclass(frozen=True)
class Rule:
    """Judges outputs whose values torch leaves open. Their shapes and dtypes are compared as usual."""

    violation: Callable[[OpCall, Observed], str | None]
    outputs: tuple[int, ...] | None = None  # the positions that it judges; None for all
    kind: str = "value"


@dataclass(frozen=True)
class OpCall:
    """Tensors among the arguments become graph inputs, and parameters become the graph's weights."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    rule: Rule | None = None
    output_names: Sequence[str] = ()
    text: str | None = None  # in place of the name and the arguments
    fused_on: Callable[[Target], Sequence[str] | None] = lambda target: None  # the op types that must remain
    kernel: str | None = None  # "provider/dtype/layout"
    valid_on: Callable[[Target], bool] = lambda target: True
    rtol: float | None = None
    atol: float | None = None
    uses_autograd: bool = False  # a runtime that has none gets `variants.traced` of it

    def __str__(self) -> str:
        if self.text:
            return self.text
        parts = [*map(_show, self.args), *(f"{key}={_show(value)}" for key, value in self.kwargs.items())]
        return f"{self.name}({', '.join(parts)})"

    def tensors(self) -> list[torch.Tensor]:
        """Return the tensors among the arguments, however nested."""
        leaves = pytree.tree_leaves((self.args, dict(self.kwargs)))
        return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> OpCall:
        """Return the call with each tensor changed; a parameter stays a parameter."""

        def changed(tensor: torch.Tensor) -> torch.Tensor:
            new = change(tensor.detach())
            return weight(new) if isinstance(tensor, torch.nn.Parameter) else new

        args, kwargs = pytree.tree_map_only(torch.Tensor, changed, (self.args, dict(self.kwargs)))
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def cast(self, old: torch.dtype, new: torch.dtype) -> OpCall:
        """Return the call with every tensor of one dtype in another."""
        call = self.map_tensors(lambda tensor: tensor.to(new) if tensor.dtype == old else tensor)
        if isinstance(self.function, torch.nn.Module) and old != new:
            return dataclasses.replace(call, function=copy.deepcopy(self.function).to(new))
        return call

    def has_channels(self) -> bool:
        """Say whether a channels-last layout would mean something for this call."""
        return any(tensor.ndim in _CHANNELS_LAST for tensor in self.tensors())

    def channels_last(self) -> OpCall:
        """Return the call with its images and volumes in channels-last strides."""
        return self.map_tensors(
            lambda x: x.contiguous(memory_format=_CHANNELS_LAST[x.ndim]) if x.ndim in _CHANNELS_LAST else x
        )


# Cases are built only when their turn comes: a gradient's costs a forward pass.
Builder = Callable[[], OpCall]


def weight(tensor: torch.Tensor) -> torch.nn.Parameter:
    """Mark a tensor as a constant of the graph."""
    return torch.nn.Parameter(tensor, requires_grad=False)


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        text = f"{dtype_name(value.dtype)}[{','.join(map(str, value.shape))}]"
        if 0 < value.numel() <= _SHOWN_ELEMENTS and value.layout == torch.strided:
            numbers = value.flatten().tolist()
            text += "{" + ", ".join(f"{x:.4g}" if isinstance(x, float) else str(x) for x in numbers) + "}"
        return text
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_show, value))}]"
    if callable(value) and hasattr(value, "__name__"):  # its repr would hold an address
        return value.__name__
    return repr(value)
