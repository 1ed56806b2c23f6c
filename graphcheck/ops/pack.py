"""Many calls as one module, so that they share an export or a compilation."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from graphcheck.errors import first_line
from graphcheck.loading import guard, trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.ops.call import OpCall

STEP_PREFIX = "case"
_PACK_ELEMENTS = 1 << 24
_OTHER_PATH = 0.1  # another way to the same result differs by far less, even in 16 bits
_NUMBER_DTYPES = (
    (bool | torch.SymBool, torch.bool),
    (int | torch.SymInt, torch.int64),
    (float | torch.SymFloat, torch.float32),
    (complex, torch.complex64),
)


class PackStep(torch.nn.Module):
    """One call, as a module from flat tensors to flat tensors."""

    def __init__(self, call: OpCall) -> None:
        super().__init__()
        self.function = call.function
        self.leaves, self.spec = pytree.tree_flatten((call.args, dict(call.kwargs)))
        tensors = [(at, leaf) for at, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        self.weight_slots = [at for at, leaf in tensors if isinstance(leaf, torch.nn.Parameter)]
        self.input_slots = [at for at, _ in tensors if at not in self.weight_slots]
        self.weights = torch.nn.ParameterList(self.leaves[at] for at in self.weight_slots)
        self.mutated: list[int] = []
        for at, _ in tensors:
            self.leaves[at] = None

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        leaves = self.filled(inputs)
        for at in self.mutated:  # a mutated input is no output of an ONNX graph, but a mutated copy can be
            leaves[at] = leaves[at].clone()
        return self.outputs(self.invoke(leaves), leaves)

    def filled(self, inputs: Sequence[torch.Tensor]) -> list[Any]:
        leaves = list(self.leaves)
        for at, tensor in zip(self.input_slots + self.weight_slots, (*inputs, *self.weights), strict=True):
            leaves[at] = tensor
        return leaves

    def invoke(self, leaves: list[Any]) -> list[torch.Tensor]:
        args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        result = self.function(*args, **kwargs)
        return [_as_tensor(leaf) for _, leaf in trees.leaves(result)]

    def outputs(self, results: list[torch.Tensor], leaves: list[Any]) -> list[torch.Tensor]:
        changed = [leaves[at] for at in self.mutated]
        return results + [tensor for tensor in changed if not any(tensor is result for result in results)]


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    for kind, dtype in _NUMBER_DTYPES:
        if isinstance(value, kind):
            return torch.scalar_tensor(value, dtype=dtype)
    raise TypeError(f"the call returns a {type(value).__name__}, which is no tensor or number")


@dataclass(frozen=True, eq=False)
class Ready:
    """A call that eager torch has run."""

    index: int
    call: OpCall
    step: PackStep
    inputs: list[torch.Tensor]
    expected: list[torch.Tensor]
    random: bool

    @property
    def size(self) -> int:
        return sum(x.numel() for x in (*self.inputs, *self.step.parameters(), *self.expected))


class _Draws(TorchDispatchMode):
    """Notes whether an op drew random numbers: OpInfo's wrappers put the generator's state back."""

    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seeded = torch.Tag.nondeterministic_seeded in func.tags
        before = torch.get_rng_state() if seeded else None
        result = func(*args, **(kwargs or {}))
        self.drew |= seeded and not torch.equal(before, torch.get_rng_state())
        return result


def prepare(index: int, call: OpCall, seed: int) -> Ready:
    """Run the call on copies, to learn its outputs and what it mutates. Raises whatever torch raises."""
    step = PackStep(call)
    inputs = [x.detach().clone() for x in call.tensors() if not isinstance(x, torch.nn.Parameter)]
    original = step.filled(inputs)
    slots = step.input_slots + step.weight_slots
    leaves = [leaf.detach().clone() if at in slots else leaf for at, leaf in enumerate(original)]
    with guard.preserved(step, seed), warnings.catch_warnings(action="ignore"), _Draws() as draws:
        results = step.invoke(leaves)
    step.mutated = [at for at in slots if _changed(original[at], leaves[at])]
    expected = step.outputs(results, leaves)
    if not expected:
        raise ValueError("the call returns no tensor and changes none")
    return Ready(index, call, step, inputs, expected, draws.drew)


def changes_when_recorded(member: Ready, seed: int) -> bool:
    """Say whether plain torch gives another result than the reference, which ran under a dispatch mode.

    Some operators take another path there, and `linalg.matrix_rank` then leaves its `out=` unwritten.
    """
    if member.random or member.call.rule:
        return False
    with guard.preserved(member.step, seed), warnings.catch_warnings(action="ignore"):
        plain = member.step(*member.inputs)
    try:
        torch.testing.assert_close(plain, member.expected, rtol=_OTHER_PATH, atol=_OTHER_PATH, equal_nan=True)
    except AssertionError:
        return True
    return False


def _changed(before: torch.Tensor, after: torch.Tensor) -> bool:
    if after._version or before.layout != torch.strided:
        return bool(after._version)
    # Batch norm writes its statistics without counting a version.
    return before.is_floating_point() and not bool(((before == after) | before.isnan()).all())


class Uncaptured(BaseException):
    """The calls that raised while a pack was traced, by position.

    It is no `Exception`, so that the exporter does not go on to its slower ways of capturing.
    """

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


class Pack(torch.nn.Module):
    """Runs its steps side by side: each has inputs and outputs of its own."""

    def __init__(self, members: Sequence[Ready]) -> None:
        super().__init__()
        for position, member in enumerate(members):
            self.add_module(f"{STEP_PREFIX}{position}", member.step)
        self.names = [f"{STEP_PREFIX}{position}" for position in range(len(members))]
        self.spans = spans([len(member.inputs) for member in members])

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs, reasons = [], {}
        for position, (name, span) in enumerate(zip(self.names, self.spans, strict=True)):
            try:
                outputs += getattr(self, name)(*inputs[span])
            except Exception as error:
                if len(self.names) == 1 or not torch.compiler.is_exporting():
                    raise
                reasons[position] = first_line(error)
        if reasons:
            raise Uncaptured(reasons)
        return tuple(outputs)


def spans(lengths: Sequence[int]) -> list[slice]:
    """Return where each of several runs lies in their concatenation."""
    return [slice(*pair) for pair in itertools.pairwise([0, *itertools.accumulate(lengths)])]


def output_spans(members: Sequence[Ready]) -> list[slice]:
    """Return where each call's outputs lie among its pack's."""
    return spans([len(member.expected) for member in members])


def subject_of(members: Sequence[Ready]) -> Subject:
    """Return the pack as `compare` takes it."""
    inputs = tuple(tensor for member in members for tensor in member.inputs)
    return Subject(members[0].call.name, [Sample(inputs)], module=Pack(members).eval())


def packs(members: Sequence[Ready]) -> Iterator[list[Ready]]:
    """Split calls into packs of bounded size that can share options. Random calls keep to themselves."""
    for _, alike in itertools.groupby(sorted(members, key=_needs), key=_needs):
        pack: list[Ready] = []
        elements = 0
        for member in alike:
            if pack and elements + member.size > _PACK_ELEMENTS:
                yield pack
                pack, elements = [], 0
            pack.append(member)
            elements += member.size
        yield pack


def _needs(member: Ready) -> tuple[bool, str]:
    return member.random, repr((member.call.rtol, member.call.atol))
