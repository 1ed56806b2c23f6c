"""Writes a span of the tape as the torch calls that compute it."""

from __future__ import annotations

import math
import re
import string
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
_PORTABLE = {
    r"(cudnn|miopen)_batch_norm": "torch.nn.functional.batch_norm({input}, {running_mean}, {running_var}, "
    "{weight}, {bias}, {training}, {exponential_average_factor}, {epsilon})",
    r"scaled_dot_product_(efficient|cudnn|flash)_attention": "torch.nn.functional."
    "scaled_dot_product_attention({query}, {key}, {value}, {attn_bias}, 0.0, {is_causal}, scale={scale}, "
    "enable_gqa=True)",
    r"cudnn_grid_sampler": "torch.nn.functional.grid_sample({self}, {grid}, align_corners=True)",
    r"cudnn_affine_grid_generator": "torch.nn.functional.affine_grid({theta}, [{N}, {C}, {H}, {W}], True)",
}


class _Unwritable(Exception):
    """An op or an argument has no literal form."""


def function_body(value: Value, given: Given) -> tuple[str, dict[str, np.ndarray]] | None:
    """Return the body of `run_torch(data)`, and the arrays that it reads from `data`, if it has one."""
    steps, roots = span([value], given)
    if len(steps) > _MOST_STEPS or any(root.opaque or root.grid for root in roots):
        return None
    tensors = zip(roots, Replay(given).get_all(roots), strict=True)
    arrays = {f"t{root.index}": to_numpy(tensor) for root, tensor in tensors}
    device = next((str(step.outputs[0].device) for step in steps if _needs_its_device(step)), "cpu")
    lines = ["import torch", "", f'device = "{device}"']
    lines += ["torch.backends.cudnn.allow_tf32 = False"] * (device != "cpu")
    lines += [f't{v.index} = torch.from_numpy(data["t{v.index}"]).to(device, {v.dtype})' for v in roots]
    try:
        lines += [_statement(step) for step in steps]
    except _Unwritable:
        return None
    result = f"torch.view_as_real(t{value.index})" if value.dtype.is_complex else f"t{value.index}"
    lines.append(f"return {result}{'.double()' * value.dtype.is_floating_point}.cpu().numpy()")
    return "\n".join(f"    {line}" if line else "" for line in lines), arrays


def _portable(step: Step) -> str | None:
    first_only = not any(value.users for value in step.outputs[1:])
    return next((form for op, form in _PORTABLE.items() if first_only and re.fullmatch(op, step.name)), None)


def _needs_its_device(step: Step) -> bool:
    """Say whether an op has no CPU kernel and no other form, as cuDNN's recurrent layers."""
    if step.call is None or not _ATEN.fullmatch(str(step.call.op)) or _portable(step):
        return False
    return not torch._C._dispatch_has_computed_kernel_for_dispatch_key(step.call.op.name(), "CPU")


def _statement(step: Step) -> str:
    targets = ", ".join(f"t{value.index}" for value in step.outputs)
    if step.op == "output":
        return f"{targets} = t{step.inputs[0].index}"
    if step.call is None or step.draws or not _ATEN.fullmatch(str(step.call.op)):
        raise _Unwritable
    if form := _portable(step):
        fields = filter(None, (field for _, field, _, _ in string.Formatter().parse(form)))
        given = {field: _literal(step.call.argument(field), step) for field in fields}
        return f"t{step.outputs[0].index} = {form.format_map(given)}"
    arguments = [_literal(argument, step) for argument in step.call.args]
    arguments += [f"{name}={_literal(argument, step)}" for name, argument in step.call.kwargs.items()]
    views = step.name in ("view", "unsafe_view") and "dtype" not in str(step.call.op)
    op = "aten.reshape.default" if views else step.call.op
    several = len(step.call.op._schema.returns) > 1 or "List" in str(step.call.op._schema.returns[0].type)
    return f"{targets}{', *_' * several} = torch.ops.{op}({', '.join(arguments)})"


def _literal(argument: Any, step: Step) -> str:
    if isinstance(argument, Slot):
        suffix = ".clone()" if argument.written else ".item()" if argument.scalar else ""
        return f"t{step.inputs[argument.position].index}{suffix}"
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
