"""Makes calls that were written for the CPU run on a device.

Moving a module and its inputs is not enough. A call may close over a tensor, say `device="cpu"`, or create a
tensor on the default device. Each torch function is therefore caught, and gets all of these on the device.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

# `scalar_tensor` is left out: a pack wraps the Python numbers that a call returns in it, which is no work.
_FACTORIES = frozenset(function.__name__ for function in _device_constructors()) - {"scalar_tensor"}
# The position of the argument that torch wants on the CPU, whatever device the others are on.
_HOST_ARGUMENTS = {
    "tensor_split": 1,
    "_pack_padded_sequence": 1,
    "_pad_packed_sequence": 1,
    "numpy": 0,
    "__array__": 0,
}


def _name_of(function: Callable[..., Any]) -> str:
    """Return the name by which a function is looked up here; dynamo cannot hash all of torch's functions."""
    return getattr(function, "__name__", "")


def host_argument(function: Callable[..., Any], args: Sequence[Any]) -> int | None:
    """Return the position of the tensor that a function reads on the CPU, if it has one."""
    position = _HOST_ARGUMENTS.get(_name_of(function))
    if position is not None and position < len(args) and isinstance(args[position], torch.Tensor):
        return position
    return None


def takes_the_device(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Say whether a call's `device=` decides where it runs."""
    if kwargs.get("device") is not None or _name_of(function) in _FACTORIES:
        return True
    operands = (*args, *kwargs.values())
    return _name_of(function) == "normal" and not any(
        isinstance(operand, torch.Tensor) for operand in operands
    )


class OnDevice(TorchFunctionMode):
    """Runs each torch function of the block on a device. Dynamo traces this, so it is kept plain."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        placed_args = [self._placed(argument) for argument in args]
        placed_kwargs = {name: self._placed(argument) for name, argument in kwargs.items()}
        position = host_argument(func, args)
        if position is not None:
            placed_args[position] = args[position].cpu()
        if takes_the_device(func, args, kwargs):
            placed_kwargs["device"] = self.device
        return func(*placed_args, **placed_kwargs)

    def _placed(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor) and argument.device.type == "cpu":
            return argument.to(self.device)
        if isinstance(argument, torch.device):
            return self.device
        if type(argument) in (list, tuple):
            return type(argument)([self._placed(item) for item in argument])
        return argument
