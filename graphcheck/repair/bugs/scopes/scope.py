"""A part of a model as a function of tensors, which is what an exporter takes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.candidates.onnx.export.adapting import refill
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value
from graphcheck.repair.surgery import Unfit

Tensors = tuple[torch.Tensor, ...]


@dataclass(frozen=True, kw_only=True)
class Scope:
    """A function of tensors that can stand in for the nodes between some of the graph's."""

    label: str  # what the report calls it
    module: str  # the path of the module that it is, or lies in
    function: torch.nn.Module  # a `Called` or a `Replayed`
    example: Tensors  # the arguments to export it with
    axes: list[set[int]]  # of each argument, those whose size varies
    inputs: list[str]  # the graph's name for each argument
    outputs: dict[str, torch.Tensor]  # the graph's name for each result, with what that should be
    steps: Sequence[Step]  # that it runs on the sample which shows the fault

    @property
    def calls_a_module(self) -> bool:
        """Whether it runs the model's own code, and not steps that were recorded of it."""
        return isinstance(self.function, Called)

    @property
    def inputs_by_port(self) -> dict[str, str]:
        """The graph's name for each argument, by the name that an export gives it."""
        return {f"input{position}": name for position, name in enumerate(self.inputs)}


class Called(torch.nn.Module):
    """A module as a function of some of its tensors; its other arguments stay those of one call.

    Args:
        fed: The positions, among the call's tensors, of those that the function takes.
        kept: The positions, among the tensors that the module returns, of those that the function returns.
        numbers: Those of the `fed` that the module gets as Python numbers.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        call: Sample,
        *,
        fed: list[int],
        kept: list[int],
        numbers: Collection[int] = (),
    ) -> None:
        super().__init__()
        self.module = module
        self.call = call
        self.fed = fed
        self.kept = kept
        self.numbers = numbers

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        given = dict(zip(self.fed, tensors, strict=True))
        arguments: list[Any] = []
        for position, recorded in enumerate(trees.tensors(self.call)):
            arguments.append(given.get(position, recorded).clone())  # the module may write to it
        for position in self.numbers:
            arguments[position] = arguments[position].item()
        call = refill(self.call, arguments)
        results = trees.tensors(self.module(*call.args, **call.kwargs))
        return tuple(results[position] for position in self.kept)


class Replayed(torch.nn.Module):
    """Some steps of a tape. What depends on no input is computed by torch, and becomes a constant.

    Args:
        steps: Those that depend on an input.
        roots: The values that the function takes.
        target: The value that it returns, in the given `shape`.
    """

    def __init__(self, steps: list[Step], roots: list[Value], target: Value, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.steps = steps
        self.roots = roots
        self.target = target
        self.shape = shape

        fixed = []
        for step in steps:
            fixed += [value for value in step.inputs if not value.dynamic]
        self.fixed = list(dict.fromkeys(fixed))
        for number, tensor in enumerate(Replay().get_all(self.fixed)):
            if tensor is None:
                raise Unfit("one of its constants cannot be computed again")
            self.register_buffer(f"constant{number}", tensor.detach().clone())

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        known = {value: getattr(self, f"constant{number}") for number, value in enumerate(self.fixed)}
        for root, tensor in zip(self.roots, tensors, strict=True):
            known[root] = _in_shape(tensor, root.shape, recorded=root.shape)
        for step in self.steps:
            results = run_step(step, [known[value] for value in step.inputs])
            known.update(zip(step.outputs, results, strict=True))
        return (_in_shape(known[self.target], self.shape, recorded=self.target.shape),)


def run_step(step: Step, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the results of a recorded step for other operands, in their own precision."""
    in_float64 = False
    return step.run(operands, in_float64)


def _in_shape(tensor: torch.Tensor, shape: tuple[int, ...], *, recorded: tuple[int, ...]) -> torch.Tensor:
    """Return a tensor in a shape. One that has its recorded shape is left alone, so its sizes may vary."""
    if shape == recorded and _may_have(tensor, shape):
        return tensor
    return tensor.reshape(shape)


def _may_have(tensor: torch.Tensor, shape: tuple[int, ...]) -> bool:
    """Say whether a tensor has a shape, but for the sizes that are symbols during an export."""
    if tensor.dim() != len(shape):
        return False
    for size, wanted in zip(tensor.shape, shape, strict=True):
        if isinstance(size, int) and size != wanted:
            return False
    return True
