"""Writes a call as a script that makes it on the CPU and on the device, and needs only torch.

The call is run once on the CPU, and each torch function that it calls becomes a line. Those are the functions
that a user writes, `torch.autograd.grad` among them, so the device still chooses its own kernels.
"""

from __future__ import annotations

import importlib.resources
import io
import math
import pkgutil
import string
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from graphcheck import files
from graphcheck.candidates.kind import FailedCall
from graphcheck.candidates.torch.operators import placing
from graphcheck.candidates.torch.setup import Setup
from graphcheck.loading import guard, trees
from graphcheck.reference.calls import tensors_in
from graphcheck.versions import environment

_LITERALS = (bool, int, str, torch.dtype, torch.layout, torch.memory_format, type(None), type(...))


class _Unwritable(Exception):
    """A function or an argument has no form as source code."""


def write(call: FailedCall, setup: Setup, home: Path) -> Path | None:
    """Write `repro.py` and its inputs into `home`, and return the script; None if it cannot be spelled."""
    module = call.subject.module
    sample = trees.copy_sample(call.subject.samples[0])
    writer = _Writer()
    try:
        with guard.preserved(module, 0), warnings.catch_warnings(action="ignore"), writer:
            outputs = module(*sample.args)
        shown = outputs if call.output is None else [outputs[call.output]]
        writer.lines.append(f"return [{', '.join(map(writer.name_of_result, shown))}]")
    except _Unwritable:
        return None

    constants = {
        "case": call.text,
        "versions": environment(),
        "device": setup.device,
        "compiled": setup.compiled,
        "tf32": setup.tf32,
        "limit": None if call.output is None else float(call.limit),
    }
    template = importlib.resources.files(__package__).joinpath("script.txt").read_text(encoding="utf-8")
    text = string.Template(template).substitute(
        {key: ascii(value) for key, value in constants.items()},
        parameters=", ".join(["device", *writer.inputs]),
        body="\n".join(f"    {line}" for line in writer.lines),
    )
    data = io.BytesIO()
    torch.save(list(writer.inputs.values()), data)
    files.write_atomically(home / "repro.py", text)
    files.write_atomically(home / "inputs.pt", data.getvalue())
    return home / "repro.py"


class _Writer(TorchFunctionMode):
    """Writes a line for each function that gives or changes a tensor. Other results become literals."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.inputs: dict[str, torch.Tensor] = {}  # the tensors that no line made, as they first were
        self._names: dict[int, str] = {}
        self._alive: list[torch.Tensor] = []  # so that no id is used twice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = tensors_in([*args, *kwargs.values()])
        for tensor in operands:
            if id(tensor) not in self._names:
                self.inputs[self._named(tensor)] = tensor.detach().clone()

        result = func(*args, **kwargs)
        only_writes = result is None and bool(operands) and func.__name__ != "__get__"
        wraps_a_number = func is torch.scalar_tensor and "device" not in kwargs
        if only_writes:
            self.lines.append(self._expression(func, args, kwargs))
        elif tensors_in(result) and not wraps_a_number:
            expression = self._expression(func, args, kwargs)
            self.lines.append(f"{self._targets(result)} = {expression}")
        return result

    def name_of_result(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._names:
            raise _Unwritable
        return self._names[id(tensor)]

    def _named(self, tensor: torch.Tensor) -> str:
        if id(tensor) not in self._names:
            self._names[id(tensor)] = f"t{len(self._names)}"
            self._alive.append(tensor)
        return self._names[id(tensor)]

    def _targets(self, result: Any) -> str:
        if isinstance(result, torch.Tensor):
            return self._named(result)
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._targets, result))}]"
        return "_"

    def _expression(self, function: Any, args: Any, kwargs: dict[str, Any]) -> str:
        positional = [self._literal(argument) for argument in args]
        position = placing.host_argument(function, args)
        if position is not None:
            positional[position] += ".cpu()"
        keywords = {name: self._literal(argument) for name, argument in kwargs.items()}
        if placing.takes_the_device(function, args, kwargs):
            keywords["device"] = "device"
        arguments = [*positional, *(f"{name}={literal}" for name, literal in keywords.items())]
        return f"{_spelling(function)}({', '.join(arguments)})"

    def _literal(self, argument: Any) -> str:
        if isinstance(argument, torch.Tensor):
            return self.name_of_result(argument)
        if isinstance(argument, list):
            return f"[{', '.join(map(self._literal, argument))}]"
        if isinstance(argument, tuple):
            items = ", ".join(map(self._literal, argument))
            return f"({items},)" if len(argument) == 1 else f"({items})"
        if isinstance(argument, slice):
            return f"slice{self._literal((argument.start, argument.stop, argument.step))}"
        if isinstance(argument, torch.device):
            return "device"
        if isinstance(argument, float):
            return repr(float(argument)) if math.isfinite(argument) else f'float("{argument}")'
        if isinstance(argument, complex):
            return f"complex{self._literal((argument.real, argument.imag))}"
        if type(argument) in _LITERALS:
            return ascii(argument)
        raise _Unwritable


def _spelling(function: Any) -> str:
    """Return the name by which a script that imports only torch finds a function."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        if not str(function).startswith("aten."):
            raise _Unwritable
        return f"torch.ops.{function}"
    name = resolve_name(function) or f"{getattr(function, '__module__', None)}.{function.__name__}"
    if not name.startswith("torch."):
        raise _Unwritable
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError):
        raise _Unwritable from None
    return name
