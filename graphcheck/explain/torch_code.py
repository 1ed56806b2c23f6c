"""Writes a span of the tape as the torch calls that compute it.

Each value becomes a variable that is named by its index, such as `t12`, and each step one statement.
"""

from __future__ import annotations

import math
import re
import string
import textwrap
from typing import Any

import numpy as np
import torch

from graphcheck.reference.calls import Blank, Slot
from graphcheck.reference.replay import Given, Replay
from graphcheck.reference.tape import Step, Value, span
from graphcheck.tensors.convert import to_numpy

_MOST_STEPS = 200  # more is a model, and no reproducer
_LITERALS = (bool, int, float, complex, str, torch.dtype, torch.layout, torch.memory_format)
_ATEN = re.compile(r"aten\.\w+\.\w+")
# A model on a GPU is recorded with ops that have no CPU kernel. Each form gives such an op's first result.
_PORTABLE_FORMS = {
    r"(cudnn|miopen)_batch_norm": (
        "torch.nn.functional.batch_norm({input}, {running_mean}, {running_var}, "
        "{weight}, {bias}, {training}, {exponential_average_factor}, {epsilon})"
    ),
    r"scaled_dot_product_(efficient|cudnn|flash)_attention": (
        "torch.nn.functional.scaled_dot_product_attention({query}, {key}, {value}, "
        "{attn_bias}, 0.0, {is_causal}, scale={scale}, enable_gqa=True)"
    ),
    r"cudnn_grid_sampler": "torch.nn.functional.grid_sample({self}, {grid}, align_corners=True)",
    r"cudnn_affine_grid_generator": "torch.nn.functional.affine_grid({theta}, [{N}, {C}, {H}, {W}], True)",
}


class _Unwritable(Exception):
    """An op or an argument has no literal form."""


def function_body(value: Value, given: Given) -> tuple[str, dict[str, np.ndarray]] | None:
    """Return the body of `run_torch(data)`, and the arrays that it reads from `data`.

    The function computes `value` from the `given` values. Returns None if its steps cannot be written.
    """
    steps, operands = span([value], given)
    if len(steps) > _MOST_STEPS or any(operand.opaque or operand.grid for operand in operands):
        return None
    try:
        statements = [_statement(step) for step in steps]
    except _Unwritable:
        return None
    lines = [*_opening(steps, operands), *statements, _return_statement(value)]

    arrays = {}
    for operand, tensor in zip(operands, Replay(given).get_all(operands), strict=True):
        arrays[_variable(operand)] = to_numpy(tensor)
    return textwrap.indent("\n".join(lines), "    "), arrays


def _variable(value: Value) -> str:
    return f"t{value.index}"


def _opening(steps: list[Step], operands: list[Value]) -> list[str]:
    """Return the lines that choose a device, and put the operands on it."""
    device = _device_for(steps)
    lines = ["import torch", "", f'device = "{device}"']
    if device != "cpu":
        lines.append("torch.backends.cudnn.allow_tf32 = False")
    for operand in operands:
        name = _variable(operand)
        lines.append(f'{name} = torch.from_numpy(data["{name}"]).to(device, {operand.dtype})')
    return lines


def _return_statement(value: Value) -> str:
    """Return the line that hands a value back as an array of real numbers."""
    result = _variable(value)
    if value.dtype.is_complex:
        result = f"torch.view_as_real({result})"
    if value.dtype.is_floating_point:  # numpy lacks some of torch's narrow floats
        result += ".double()"
    return f"return {result}.cpu().numpy()"


def _device_for(steps: list[Step]) -> str:
    """Return the CPU, unless an op has no kernel there and no other form, as cuDNN's recurrent layers."""
    for step in steps:
        if not _is_aten(step) or _portable_form(step):
            continue
        if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(step.call.op.name(), "CPU"):
            return str(step.outputs[0].device)
    return "cpu"


def _is_aten(step: Step) -> bool:
    return step.call is not None and _ATEN.fullmatch(str(step.call.op)) is not None


def _portable_form(step: Step) -> str | None:
    """Return a call that does a GPU's op on any device, if no result but its first is read."""
    if any(value.users for value in step.outputs[1:]):
        return None
    for op, form in _PORTABLE_FORMS.items():
        if re.fullmatch(op, step.name):
            return form
    return None


def _statement(step: Step) -> str:
    """Return the line that runs a step, or raise `_Unwritable`."""
    targets = ", ".join(map(_variable, step.outputs))
    if step.op == "output":
        return f"{targets} = {_variable(step.inputs[0])}"
    if step.draws or not _is_aten(step):
        raise _Unwritable

    form = _portable_form(step)
    if form:
        return f"{_variable(step.outputs[0])} = {_filled_in(form, step)}"
    if _returns_several(step):
        targets += ", *_"
    return f"{targets} = {_aten_call(step)}"


def _filled_in(form: str, step: Step) -> str:
    """Return a form with the step's argument of that name in each of its fields."""
    arguments = {}
    for _, field, _, _ in string.Formatter().parse(form):
        if field:
            arguments[field] = _literal(step.call.argument(field), step)
    return form.format_map(arguments)


def _returns_several(step: Step) -> bool:
    returns = step.call.op._schema.returns
    return len(returns) > 1 or "List" in str(returns[0].type)


def _aten_call(step: Step) -> str:
    arguments = [_literal(argument, step) for argument in step.call.args]
    arguments += [f"{name}={_literal(argument, step)}" for name, argument in step.call.kwargs.items()]
    op = str(step.call.op)
    if step.name in ("view", "unsafe_view") and "dtype" not in op:
        op = "aten.reshape.default"  # a view needs the strides that the model's own tensor had
    return f"torch.ops.{op}({', '.join(arguments)})"


def _literal(argument: Any, step: Step) -> str:
    """Return the source code of one of a step's arguments, or raise `_Unwritable`."""
    if isinstance(argument, Slot):
        return _operand(argument, step)
    if isinstance(argument, Blank):
        return f"torch.empty({list(argument.shape)}, dtype={argument.dtype}, device=device)"
    if isinstance(argument, list | tuple):
        return f"[{', '.join(_literal(item, step) for item in argument)}]"
    if isinstance(argument, float) and not math.isfinite(argument):
        return f'float("{argument}")'
    if isinstance(argument, torch.device):
        return "device"
    if argument is None or type(argument) in _LITERALS:
        return repr(argument)
    raise _Unwritable


def _operand(slot: Slot, step: Step) -> str:
    variable = _variable(step.inputs[slot.position])
    if slot.written:  # later steps may read the value as it was
        return f"{variable}.clone()"
    if slot.scalar:
        return f"{variable}.item()"
    return variable
