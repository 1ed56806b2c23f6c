"""The reference run as data, so that any part of it can be run again from other values.

A tape is in single-assignment form: a write in place makes a new value. It holds weights and inputs,
but no intermediate tensor.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import linecache
import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from graphcheck.results import spelled_module
from graphcheck.tensors.convert import to_numpy


@dataclass(frozen=True)
class Site:
    """Where an op ran. A line of a shared module is one site, whatever path a call of it took."""

    module: str = field(default="", compare=False)  # innermost, by the path through which it was called
    file: str | None = None
    line: int = 0
    first_path: str = ""  # of that module, as `named_modules()` spells it; `module` unless it is shared
    in_torch: bool = field(default=False, compare=False)  # the line is torch's, as none of the user's ran
    built_at: tuple[str, int] | None = field(default=None, compare=False)  # then the line that built it

    def __post_init__(self) -> None:
        object.__setattr__(self, "first_path", self.first_path or self.module)

    @property
    def running_line(self) -> tuple[str | None, int]:
        """The file and line that ran, which all the modules of one class share."""
        return self.file, self.line

    @property
    def users_line(self) -> tuple[str, int] | None:
        """The file and line to show. torch's own would send the user to the wrong code."""
        if self.in_torch:
            return self.built_at
        return None if self.file is None else (self.file, self.line)

    @property
    def source(self) -> str | None:
        """The user's line as "resnet.py:93"."""
        if self.users_line is None:
            return None
        file, line = self.users_line
        return file.replace("\\", "/").rpartition("/")[2] + f":{line}"

    @property
    def code(self) -> str | None:
        """The text of the user's line, if it can be read."""
        if self.users_line is None:
            return None
        return linecache.getline(*self.users_line).strip() or None

    @property
    def torch_code(self) -> str | None:
        """The text of torch's line, where none of the user's ran."""
        if not (self.in_torch and self.file):
            return None
        return linecache.getline(self.file, self.line).strip() or None

    @property
    def place(self) -> str:
        """The module, as it stands in a sentence."""
        return spelled_module(self.module) or "the model"


@dataclass(eq=False, repr=False)
class Value:
    """One tensor at one moment of the run."""

    index: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    stride: tuple[int, ...] | None = None  # None unless it fills its memory exactly
    step: Step | None = None  # None for an input or a weight
    data: Any = None  # the tensor of an input or a weight
    name: str = ""  # of an input, a weight or an output, and of any result of an ONNX graph
    dynamic: bool = False  # depends on an input's elements or on a random draw
    random: bool = False  # depends on a random draw
    opaque: bool = False  # sparse or not a tensor: replayed, never paired
    grid: tuple[float, int] | None = None  # the scale and zero point of a quantized tensor
    glimpse: np.ndarray | None = None  # a sample of its elements in the plain run
    quietness: float = 1.0  # how much coarser a grid may be that also fits the other samples; see `ranges`
    users: list[Step] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<{self.index} {self.step or self.name} {self.shape}>"


@dataclass(eq=False, repr=False)
class Step:
    """One op call. `run(tensors, wide)` repeats it; `wide` asks for float64."""

    index: int
    op: str  # "aten.convolution", or an ONNX op type
    site: Site
    inputs: list[Value]
    run: Callable[[list[Any], bool], list[Any]]
    outputs: list[Value] = field(default_factory=list)
    moves: bool = False  # a view or a copy: it computes nothing
    draws: bool = False  # random; `run` repeats the recorded draw
    inner: bool = False  # inside a recurrent layer, which ONNX has as one node
    call: Any = None  # the `calls.Call` of a torch op

    @functools.cached_property
    def name(self) -> str:
        """The op without its namespace or in-place mark, in lower case."""
        return self.op.rpartition(".")[2].strip("_").lower()

    def __repr__(self) -> str:
        return f"{self.op}@{self.site.module}"


@dataclass(frozen=True)
class Return:
    """A module handed a value back to its caller."""

    module: str
    site: Site  # of the last op that it ran itself, or else of its `forward`
    position: int  # steps recorded so far
    passed_through: bool  # the value existed before the module was called
    custom: bool  # not one of torch.nn's own classes, so it may branch
    place: int = 0  # among the tensors that the call returned


@dataclass(eq=False)
class Tape:
    """One run of the reference on one sample."""

    steps: list[Step] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)  # each made by a last step of its own, "output"
    results: list[np.ndarray] = field(default_factory=list)  # the outputs of the plain run
    returns: dict[Value, list[Return]] = field(default_factory=dict)
    numbers: set[Value] = field(default_factory=set)  # outputs that were Python's or numpy's numbers
    unread: dict[str, str] = field(default_factory=dict)  # outputs that may hide tensors, with their types
    # What Python took from values that depend on the input. What it did with them is on no step.
    read_by_python: dict[Value, Site] = field(default_factory=dict)
    answers: dict[Site, set[bool]] = field(default_factory=dict)  # that each `if` or `while` got
    asked: dict[Site, list[Value]] = field(default_factory=dict)  # the values that gave those answers

    def add_value(self, tensor: Any, **fields: Any) -> Value:
        """Append a value that describes `tensor`."""
        value = Value(len(self.values), (), torch.bool, torch.device("cpu"), opaque=True, **fields)
        if isinstance(tensor, torch.Tensor) and not tensor.is_nested:
            value.shape, value.dtype, value.device = tuple(tensor.shape), tensor.dtype, tensor.device
            dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)
            value.stride = tensor.stride() if dense and is_dense(tensor) else None
            if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
                value.grid = tensor.q_scale(), tensor.q_zero_point()
            value.opaque = not (dense or value.grid)
        self.values.append(value)
        return value

    def add_step(
        self, op: str, site: Site, inputs: list[Value], run: Any, results: Iterable[Any], **fields: Any
    ) -> Step:
        """Append a step, and a value for each of its results."""
        step = Step(len(self.steps), op, site, inputs, run, **fields)
        random = step.draws or any(value.random for value in inputs)
        dynamic = random or any(value.dynamic for value in inputs)
        step.outputs = [self.add_value(r, step=step, dynamic=dynamic, random=random) for r in results]
        for value in dict.fromkeys(inputs):
            value.users.append(step)
        self.steps.append(step)
        return step

    def add_output(self, name: str, value: Value, tensor: torch.Tensor, result: np.ndarray) -> None:
        """Mark `value` as the model's output `name`."""
        (output,) = self.add_step(
            "output", Site(), [value], lambda xs, _: xs[:1], [tensor], moves=True
        ).outputs
        output.name = name
        self.outputs.append(output)
        self.results.append(result)

    def keep_end_of_output(self, position: int, columns: int) -> None:
        """Make an output only its last columns, as a candidate may keep no more of a state."""
        output = self.outputs[position]
        assert output.step is not None
        output.step.run = lambda tensors, _: [tensors[0][..., -columns:]]
        output.shape, output.stride = (*output.shape[:-1], columns), None
        self.results[position] = self.results[position][..., -columns:]

    def make_random(self, output: Value, draws: list[Value]) -> None:
        """Note that an output depends on these draws in a way that no step shows."""
        assert output.step is not None
        output.random = output.dynamic = True
        for value in draws:
            output.step.inputs.append(value)
            value.users.append(output.step)

    def first_paths(self) -> dict[str, str]:
        """Return for each path through which a module was called the first path of that module."""
        returning = (entry.site for entries in self.returns.values() for entry in entries)
        return {site.module: site.first_path for site in (*returning, *(step.site for step in self.steps))}

    def calls(self) -> collections.Counter[str]:
        """Count the calls of each module that returned a tensor."""
        counts: collections.Counter[str] = collections.Counter()
        for entries in self.returns.values():
            for entry in entries:
                counts[entry.module] += entry.place == 0
        return counts

    def by_turn(self) -> dict[object, Step]:
        """Key each step by its line and its turn there, which another input or a longer loop leaves alone."""
        turns: collections.Counter[object] = collections.Counter()
        keyed: dict[object, Step] = {}
        for step in self.steps:
            turns[step.site, step.op] += 1
            keyed[step.site, step.op, turns[step.site, step.op]] = step
        return keyed

    def digest(self) -> str:
        """A hash of the ops, their arguments, their wiring, and the tensors that are no input or weight."""
        hasher = hashlib.sha256()
        for step in self.steps:
            wiring = [(value.index, value.shape, value.dtype) for value in step.inputs]
            hasher.update(repr((step.op, step.site.module, wiring, step.call)).encode())
        for value in self.values:
            if isinstance(value.data, torch.Tensor) and not (value.name or value.opaque or value.grid):
                hasher.update(to_numpy(value.data).tobytes())
        return hasher.hexdigest()


def repeating(results: list[Any]) -> Callable[[list[Any], bool], list[Any]]:
    """Return the `run` of a step that cannot be computed again, such as a random draw."""
    return lambda tensors, wide: results


def is_dense(tensor: torch.Tensor) -> bool:
    """Say whether the tensor's elements fill a block of memory, each place once."""
    if tensor.is_contiguous():
        return True
    return bool(tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous())


def span(targets: Iterable[Value], known: Container[Value]) -> tuple[list[Step], list[Value]]:
    """Return the steps that lead to `targets` from known values and leaves, and those values."""
    steps = {value.step for value in targets if value.step}
    roots: set[Value] = set()
    pending = list(steps)
    while pending:
        for value in pending.pop().inputs:
            if value.step is None or value in known:
                roots.add(value)
            elif value.step not in steps:
                steps.add(value.step)
                pending.append(value.step)
    return sorted(steps, key=lambda s: s.index), sorted(roots, key=lambda v: v.index)


def descendants(value: Value) -> set[Value]:
    """Return every value computed from `value`."""
    found: set[Value] = set()
    pending = [value]
    while pending:
        for step in pending.pop().users:
            fresh = [output for output in step.outputs if output not in found]
            found.update(fresh)
            pending += fresh
    return found
