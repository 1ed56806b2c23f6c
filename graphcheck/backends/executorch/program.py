"""What a `.pte` file's method consists of, in terms that no version of ExecuTorch changes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphcheck.backends.driver import Scale

# By the numbers of torch's ScalarType, which the runtime's API gives too.
DTYPES = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32", 7: "float64"}
DTYPES |= {9: "complex64", 10: "complex128", 11: "bool", 15: "bfloat16"}
DTYPES |= {27: "uint16", 28: "uint32", 29: "uint64"}


@dataclass(frozen=True, eq=False, kw_only=True)
class PteTensor:
    """A tensor of a method, or one inside a delegate."""

    index: int  # among the values of the method or of the delegate
    dtype: str  # as torch spells it, or "int4"; "" if it is none that the runtime can hand out
    shape: tuple[int, ...]  # the largest, if it is dynamic
    order: tuple[int, ...] = ()  # of its axes in memory, if that is not their own
    is_dynamic: bool = False
    place: tuple[int, int] | None = None  # its arena and its offset there, if its memory is planned
    data: memoryview | None = None  # of a constant
    # Inside a delegate, each tensor says itself how it is quantized.
    scale: Scale | None = None
    steps: np.ndarray | None = None  # one for each channel, or for each block of each
    channel_axis: int = 0
    is_rounded_at_run_time: bool = False
    argument: int | None = None  # its position in the delegate's call, if it is seen from outside

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """Those of one element."""
        digits = re.search(r"\d+", self.dtype)
        return int(digits[0]) if digits else 8


@dataclass(frozen=True)
class KernelCall:
    """A kernel's call, or a node of a delegate."""

    op: str
    operands: Sequence[Any]  # tensors, lists of them, numbers and None; an op's `out` is among them
    results: Sequence[PteTensor]


@dataclass(frozen=True)
class DelegateCall:
    """A part of the model that another backend runs."""

    backend: str
    arguments: Sequence[PteTensor]  # its inputs and then its outputs
    nodes: Sequence[KernelCall] = ()
    why_closed: str = ""  # if its nodes could not be read


class JumpCall(NamedTuple):
    destination: int


class MoveCall(NamedTuple):
    """Makes a value stand for another."""

    source: Any
    target: Any


class PteTap(NamedTuple):
    """Where a tensor's values can be had."""

    position: int  # of the instruction before which they are there, or of the delegate that has them inside
    tensor: PteTensor
    is_inside: bool = False


@dataclass(frozen=True)
class PteMethod:
    """One entry point of a file."""

    name: str
    inputs: Sequence[Any]  # tensors, and the numbers that it was exported with
    outputs: Sequence[Any]
    instructions: Sequence[KernelCall | DelegateCall | JumpCall | MoveCall | None] = ()
    # For each argument and result of the exported model, its keyword or key, or "". Empty if unknown.
    input_keys: Sequence[str] = ()
    output_keys: Sequence[str] = ()


def tensors_in(values: Sequence[Any]) -> Iterator[PteTensor]:
    """Yield the tensors among some operands, also those in lists."""
    for value in values:
        if isinstance(value, PteTensor):
            yield value
        elif isinstance(value, list):
            yield from tensors_in(value)
