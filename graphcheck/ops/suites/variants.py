"""Other ways to make the same call: in place, into `out=`, and backward."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from graphcheck.ops.call import OpCall
from graphcheck.ops.pack import PackStep


def in_place(call: OpCall, function: Callable[..., Any]) -> OpCall:
    """Return the call of the operator's in-place entry point; the mutated input is among its outputs."""
    return dataclasses.replace(call, name=f"{call.name}_", function=function)


def into_out(call: OpCall) -> OpCall:
    """Return the call with `out=` tensors, which are then its only results."""
    copy = call.map_tensors(torch.clone)
    buffers = pytree.tree_map_only(torch.Tensor, torch.ones_like, copy.function(*copy.args, **copy.kwargs))

    def function(*args: Any, out: Any, **kwargs: Any) -> Any:
        call.function(*args, out=out, **kwargs)
        return out

    out = buffers if isinstance(buffers, torch.Tensor) else tuple(buffers)
    return dataclasses.replace(call, function=function, kwargs={**call.kwargs, "out": out})


def backward(call: OpCall, wanted: Sequence[bool]) -> OpCall:
    """Return the call of autograd on a call, with one upstream gradient per differentiable output.

    Args:
        call: The forward call.
        wanted: For each of `call.tensors()`, whether to differentiate by it.
    """
    call = call.map_tensors(torch.clone)
    primals = [tensor.detach() for tensor in call.tensors()]
    step = PackStep(call)
    slots = sorted(step.input_slots + step.weight_slots)
    chosen = [at for at, want in enumerate(wanted) if want]

    def forward(tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        sources = [tensor.detach().requires_grad_(want) for tensor, want in zip(tensors, wanted, strict=True)]
        leaves = list(step.leaves)
        for slot, source in zip(slots, sources, strict=True):
            leaves[slot] = source.clone()  # no leaf, so that an in-place op may write to it
        return [out for out in step.invoke(leaves) if out.requires_grad], [sources[at] for at in chosen]

    def gradients(*tensors: torch.Tensor) -> list[torch.Tensor]:
        with torch.enable_grad():
            outputs, sources = forward(tensors[: len(primals)])
            return list(
                torch.autograd.grad(outputs, sources, tensors[len(primals) :], materialize_grads=True)
            )

    with torch.enable_grad():
        upstream = [torch.randn_like(output) for output in forward(primals)[0]]
    if not upstream:
        raise ValueError("no output of the call has a gradient")
    names = _argument_names(call)
    return OpCall(
        f"{call.name} backward",
        gradients,
        (*primals, *upstream),
        output_names=[f"gradient of {names[at]}" for at in chosen],
        text=f"backward of {call}",
        uses_autograd=True,
    )


def traced(call: OpCall) -> OpCall:
    """Return a call of autograd as the graph of the ops that it runs on the CPU, which can be exported."""
    with torch.enable_grad():
        graph = make_fx(call.function, _error_on_data_dependent_ops=False)(*call.args)
    graph.graph.eliminate_dead_code()  # what remains of the forward pass is the state that it saves
    graph.recompile()
    return dataclasses.replace(call, function=graph, uses_autograd=False)


def _argument_names(call: OpCall) -> list[str]:
    """Name each tensor of a call. Torch's built-in functions have stand-ins that carry a signature."""
    try:
        function = torch.overrides.get_testing_overrides().get(call.function, call.function)
        parameters = inspect.signature(function).parameters.values()
        known = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):
        known = ["input"]
    named = [(known[at] if at < len(known) else f"argument {at}", arg) for at, arg in enumerate(call.args)]
    return [
        name
        for name, value in (*named, *call.kwargs.items())
        for leaf in pytree.tree_leaves(value)
        if isinstance(leaf, torch.Tensor)
    ]
