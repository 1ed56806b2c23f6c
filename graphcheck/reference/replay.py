"""Evaluates any value of a tape, from given values in place of the recorded ones."""

from __future__ import annotations

import collections
import dataclasses
import warnings
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from graphcheck.errors import first_line
from graphcheck.reference import kinds, sampling
from graphcheck.reference.tape import Step, Value, span
from graphcheck.tensors import heap
from graphcheck.tensors.deferred import Deferred

Given = Mapping[Value, Callable[[], Any]]

_MOST_GROWTH = 16  # no draw, and no flip of a threshold, makes an axis so many times longer
_SMALL_SIZE = 64  # a shorter axis may grow as far as one of this length


class ReplayMode:
    """How steps are run; this one runs them as recorded."""

    def enter(self, value: Value, tensor: Any) -> Any:
        """Return what a step should see of a weight, an input or a given value."""
        return tensor

    def run(self, step: Step, tensors: list[Any]) -> list[Any]:
        """Return the step's results."""
        return step.run(tensors, False)


class _Known(Container[Value]):
    def __init__(self, *parts: Container[Value]) -> None:
        self._parts = parts

    def __contains__(self, value: object) -> bool:
        return any(value in part for part in self._parts)


class Replay:
    """A lazy run. A value is None where its step fails, as it may when a given value has another shape."""

    def __init__(self, given: Given | None = None, arithmetic: ReplayMode | None = None) -> None:
        self._given = {} if given is None else given
        self._arithmetic = arithmetic or ReplayMode()
        self.held: dict[Value, Any] = {}
        self.known = _Known(self.held, self._given)
        self.failures: dict[Step, str] = {}  # why each step that could not be run was refused

    def get(self, value: Value) -> Any:
        """Return a value, computing what it needs."""
        return self.get_all([value])[0]

    def get_all(self, values: Iterable[Value]) -> list[Any]:
        """Return several values, holding each intermediate tensor only until its last use."""
        values = list(values)
        known = self.known
        steps, _ = span([value for value in values if value not in known], known)
        uses = collections.Counter([*values, *(value for step in steps for value in step.inputs)])
        local: dict[Value, Any] = {}
        for step in steps:
            results = self._run(step, [self._fetch(value, local) for value in step.inputs])
            local.update(
                (v, r) for v, r in zip(step.outputs, results, strict=True) if uses[v] and v not in known
            )
            for value in step.inputs:
                uses[value] -= 1
                if not uses[value]:
                    local.pop(value, None)
        return [self._fetch(value, local) for value in values]

    def compute(self, step: Step) -> list[Any]:
        """Return a step's own results, whatever is given for them."""
        return self._run(step, self.get_all(step.inputs))

    def advance(self, step: Step) -> list[Any]:
        """Run one step of a walk in tape order, holding what later steps read, as eager mode would."""
        tensors = self.get_all(step.inputs)
        self.held.update(zip(step.inputs, tensors, strict=True))
        results = self._run(step, tensors)
        self.held.update(
            (v, r) for v, r in zip(step.outputs, results, strict=True) if v.users and v not in self._given
        )
        self.release(step)
        return results

    def release(self, step: Step) -> None:
        """Let go of the values that no step after this one reads."""
        for value in step.inputs:
            if value.users[-1] is step:
                self.held.pop(value, None)

    def _fetch(self, value: Value, local: dict[Value, Any]) -> Any:
        if value in self.held:
            return self.held[value]
        if value not in local:
            tensor = self._given[value]() if value in self._given else value.data
            local[value] = None if tensor is None else self._arithmetic.enter(value, tensor)
        return local[value]

    def _run(self, step: Step, tensors: list[Any]) -> list[Any]:
        heap.made(0 if step.moves else sum(value.size * value.dtype.itemsize for value in step.outputs))
        if step.outputs and not any(tensor is None for tensor in tensors):
            try:
                _check_sizes(step, tensors)
                with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                    results = self._arithmetic.run(
                        _resized(step, tensors), list(map(_as_recorded, step.inputs, tensors))
                    )
                if len(results) == len(step.outputs):
                    return results
                self.failures[step] = f"it gave {len(results)} results, and {len(step.outputs)} at first"
            except Exception as error:  # any op may refuse values that it did not see in the recorded run
                self.failures[step] = first_line(error)
        return [None] * len(step.outputs)


class PlainWalk:
    """The recorded run's values, computed again on request. In execution order, all cost one run."""

    def __init__(self, steps: list[Step]) -> None:
        self._replay = Replay()
        self._pending = collections.deque(steps)

    def get_all(self, values: list[Value]) -> list[Any]:
        """Return some values, walking on as far as the last of them."""
        last = max((value.step.index for value in values if value.step), default=-1)
        while self._pending and self._pending[0].index <= last:
            self._replay.advance(self._pending.popleft())
        return self._replay.get_all(values)

    def get(self, value: Value) -> Any:
        """Return one value."""
        return self.get_all([value])[0]


def own_value(given: Given, value: Value, *, adopted: bool = False) -> np.ndarray | None:
    """Return what the reference computes for a value from its adopted operands."""
    replay = Replay(given)
    if adopted or value.step is None:
        tensor = replay.get(value)
    else:
        tensor = replay.compute(value.step)[value.step.outputs.index(value)]
    return None if tensor is None else sampling.plain(tensor)


def _check_sizes(step: Step, tensors: list[Any]) -> None:
    """Refuse a size that is far over the recorded one. A wrong pair on trial may ask for all the memory."""
    for position in kinds.size_operands(step):
        value, tensor = step.inputs[position], tensors[position]
        if not value.dynamic or value.opaque or value.dtype == torch.bool or not tensor.numel():
            continue
        known = () if value.glimpse is None else np.abs(value.glimpse)
        recorded = max(_SMALL_SIZE, *step.outputs[0].shape, *known)
        if (asked := float(tensor.abs().max())) > _MOST_GROWTH * recorded:
            raise ValueError(f"a size of {asked:.0f} is over {_MOST_GROWTH} times the recorded one")


def _resized(step: Step, tensors: list[Any]) -> Step:
    """A view's sizes are numbers on the tape. Where a selection kept other rows, they follow its operand."""
    if step.name not in ("view", "unsafe_view", "expand") or tensors[0].shape == step.inputs[0].shape:
        return step
    sizes = list(step.outputs[0].shape)
    for old, new in zip(step.inputs[0].shape, tensors[0].shape, strict=True):
        if old != new:
            axis = sizes.index(old) if old in sizes else [size % old for size in sizes].index(0)
            sizes[axis] = sizes[axis] // old * new
    change = torch.Tensor.expand if step.name == "expand" else torch.Tensor.reshape
    return dataclasses.replace(step, run=lambda operands, wide: [change(operands[0], sizes)])


def _as_recorded(value: Value, tensor: Any) -> Any:
    """Restore the recorded strides, which some kernels rely on."""
    if value.stride is None or tensor.stride() == value.stride or tensor.shape != value.shape:
        return tensor
    if isinstance(tensor, Deferred):  # whose own kernels take any
        return tensor
    return tensor.new_empty_strided(value.shape, value.stride).copy_(tensor)
