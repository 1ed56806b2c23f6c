"""The parts of a torch model that can be exported anew, each with the graph's tensors at its borders."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.candidates.onnx.export.adapting import refill
from graphcheck.check.call.examination import Examination
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample
from graphcheck.reference import record, sampling
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Tape, Value
from graphcheck.repair.bugs import borders
from graphcheck.repair.bugs.faults import Fault, has_other_sizes
from graphcheck.repair.surgery import Unfit
from graphcheck.tensors.convert import to_torch
from graphcheck.tensors.metrics import difference

Tensors = tuple[torch.Tensor, ...]

_MOST_GROWTH = 4  # an example may be so much larger than the sample; a batch of 1 grows to 3
_REPLAYED = 1e-5  # a replay runs the same kernels, at most with other strides


@dataclass(frozen=True)
class Scope:
    """A function of tensors that can stand in for the nodes between some of the graph's."""

    label: str
    module: str
    function: torch.nn.Module
    example: Tensors
    axes: list[set[int]]  # of each tensor, those whose size varies
    inputs: list[str]  # the graph's name for each
    outputs: dict[str, torch.Tensor]  # the graph's name for each result, with what that should be
    steps: Sequence[Step]  # that it runs on the sample which shows the fault


class Called(torch.nn.Module):
    """A module as a function of some of its tensors; its other arguments stay those of one call."""

    def __init__(
        self,
        module: torch.nn.Module,
        call: Sample,
        fed: list[int],
        kept: list[int],
        numbers: Collection[int] = (),
    ) -> None:
        super().__init__()
        self.module, self.call, self.fed, self.kept = module, call, fed, kept
        self.numbers = numbers  # those of the `fed` that the module gets as Python numbers

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        given = dict(zip(self.fed, tensors, strict=True))
        leaves: list[Any] = [given.get(i, t).clone() for i, t in enumerate(trees.tensors(self.call))]
        for position in self.numbers:
            leaves[position] = leaves[position].item()
        call = refill(self.call, leaves)
        results = trees.tensors(self.module(*call.args, **call.kwargs))
        return tuple(results[position] for position in self.kept)


class Replayed(torch.nn.Module):
    """Some steps of a tape. What depends on no input is computed by torch, and becomes a constant."""

    def __init__(self, steps: list[Step], roots: list[Value], target: Value, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.steps, self.roots, self.target, self.shape = steps, roots, target, shape
        self.fixed = [*{v: None for step in steps for v in step.inputs if not v.dynamic}]
        for number, tensor in enumerate(Replay().get_all(self.fixed)):
            if tensor is None:
                raise Unfit("one of its constants cannot be computed again")
            self.register_buffer(f"constant{number}", tensor.detach().clone())

    def forward(self, *tensors: torch.Tensor) -> Tensors:
        held = {value: getattr(self, f"constant{number}") for number, value in enumerate(self.fixed)}
        held |= {v: _shaped(t, v, v.shape) for v, t in zip(self.roots, tensors, strict=True)}
        for step in self.steps:
            held.update(zip(step.outputs, step.run([held[v] for v in step.inputs], False), strict=True))
        return (_shaped(held[self.target], self.target, self.shape),)


def _shaped(tensor: torch.Tensor, value: Value, shape: tuple[int, ...]) -> torch.Tensor:
    """A tensor in its recorded shape keeps sizes that may vary."""
    same = shape == value.shape and tensor.dim() == len(shape) and all(map(_may_be, tensor.shape, shape))
    return tensor if same else tensor.reshape(shape)


def _may_be(size: Any, recorded: int) -> bool:
    return not isinstance(size, int) or size == recorded


def of_steps(fault: Fault, target: Value, others: Sequence[Case]) -> Scope:
    """Return the steps of one result. A tape holds sizes as numbers, so they must be alike at any size."""
    shadow, (steps, roots) = fault.shadow, fault.cut(target)
    busy, roots = [s for s in steps if s.outputs[0].dynamic], [value for value in roots if value.dynamic]
    if any(step.draws for step in steps) or not all(value in shadow.rows for value in roots):
        raise Unfit("it reads something that the graph does not hold")
    # A tape follows a number that Python read into the op that gets it, but holds only one side of a branch.
    read = {value for step in steps for value in step.inputs if value.dtype.is_floating_point}
    if not all(read.issuperset(step.inputs) for step in fault.decisions):
        raise Unfit("its module branches on what it computes")
    partners = [shadow.rows[value].partner for value in (*roots, target)]
    items = [shadow.catalog.items[partner.index] for partner in partners]
    if any(partner.order for partner in partners) or items[-1] in items[:-1]:
        raise Unfit("the graph has no tensor of its own for its result")
    tapes = [case.tape for case in others if case.tape.steps[:1] and has_other_sizes(case, fault.seen.case)]
    for tape in tapes:
        twins = tape.steps[steps[0].index : steps[-1].index + 1]
        if [*map(_spelling, twins)] != [*map(_spelling, shadow.tape.steps[steps[0].index :][: len(twins)])]:
            raise Unfit("its steps depend on the sizes of the inputs")
    axes = [{a for t in tapes for a in _differing(t.values[v.index].shape, v.shape)} for v in roots]
    if any(axes) and any(item.shape != v.shape for item, v in zip(items, (*roots, target), strict=True)):
        raise Unfit("the graph holds its tensors in other shapes")
    *tensors, result = Replay().get_all([*roots, target])
    shape = (
        items[-1].shape
        if fault.finding.kind != "shape" and math.prod(items[-1].shape) == target.size
        else target.shape
    )
    example = tuple(t.detach().reshape(item.shape).clone() for t, item in zip(tensors, items, strict=False))
    ops, folded = (
        ", ".join(dict.fromkeys(s.op for s in steps if not s.moves and (s in busy) == varies))
        for varies in (True, False)
    )
    return Scope(
        f"the recorded {ops or steps[-1].op} of {fault.place}"
        + f" ({folded} computed by torch)" * bool(folded),
        fault.finding.modules[0],
        Replayed(busy, roots, target, shape),
        example,
        axes,
        [item.name for item in items[:-1]],
        {items[-1].name: result.reshape(shape)},
        steps,
    )


def _spelling(step: Step) -> object:
    return step.op, repr(step.call), [v.shape for v in (*step.inputs, *step.outputs) if not v.dynamic]


def _differing(one: Sequence[int], other: Sequence[int]) -> set[int]:
    if len(one) != len(other):
        raise Unfit("the rank of one of its tensors varies")
    return {axis for axis, sizes in enumerate(zip(one, other, strict=True)) if sizes[0] != sizes[1]}


def of_module(fault: Fault, name: str, reference: Reference, others: Sequence[Case]) -> Scope:
    """Return the call of a submodule in which the fault lies."""
    subject, tape, value = reference.subject, fault.shadow.tape, fault.cause.value
    try:
        module = subject.module.get_submodule(name.removeprefix(f"{subject.prefix}."))
    except AttributeError as error:
        raise Unfit("it is no module that is called") from error
    returned = {(e.position, v) for v, entries in tape.returns.items() for e in entries if e.module == name}
    ends, start = sorted({end for end, _ in returned}), value.step.index if value and value.step else -1
    # A module that ends before the fault shows may have fed it an error that was magnified.
    turn = next((turn for turn, end in enumerate(ends) if end > start), len(ends) - 1)
    turn -= turn > 0 and not any(_is_inside(s, name) for s in tape.steps[ends[turn - 1] : start + 1])
    number = _call_number(tape, name, ends[turn]) if ends else 0
    if not ends or not (own := _call(reference, module, fault.seen.case.sample, number)):
        raise Unfit("it returns nothing of its own")
    call, results = own
    values = sorted((v for end, v in returned if end == ends[turn] and v.dynamic), key=lambda v: v.index)
    kept: dict[str, int] = {}
    for value, tensor in zip(values, Replay().get_all(values), strict=True):
        equal = (i for i, result in enumerate(results) if tensor is not None and _is_same(result, tensor))
        if (position := next(equal, None)) is not None and (
            held := borders.result(fault, value, name, turn, len(ends))
        ):
            kept[held] = position
    fed = {
        i: held for i, tensor in enumerate(trees.tensors(call)) if (held := borders.operand(fault, tensor))
    }
    kept = {held: position for held, position in kept.items() if held not in fed.values()}
    if not kept:
        raise Unfit("the graph has no tensor of its own for its result")
    calls = (found[0] for case in others if (found := _call(reference, module, case.sample, number)))
    example, axes = _generalized(call, calls, fed)
    inside = [s for s in tape.steps[: ends[turn]] if _is_inside(s, name)]
    return Scope(
        name,
        name,
        Called(module, call, [*fed], [*kept.values()]),
        example,
        axes,
        [*fed.values()],
        {held: results[position] for held, position in kept.items()},
        [step for step in inside if not turn or step.index >= ends[turn - 1]],
    )


def _call_number(tape: Tape, name: str, end: int) -> int:
    """Count the calls of a module before the one that ends at this step, through any of its paths."""
    paths = tape.first_paths()
    returns = (entry for entries in tape.returns.values() for entry in entries)
    return len({e.position for e in returns if paths[e.module] == paths[name] and e.position < end})


def _is_inside(step: Step, module: str) -> bool:
    return f"{step.site.module}.".startswith(f"{module}.")


def of_model(
    seen: Examination[OnnxCandidate],
    reference: Reference,
    others: Sequence[Case],
    added: Mapping[str, str] | None = None,
    *,
    as_numbers: bool = False,
) -> Scope:
    """Return the whole model, between the file's own inputs and outputs.

    Args:
        added: Further inputs of the file, by the paths of the model's.
        as_numbers: The model gets a Python number where it had one, and not the tensor that the file takes.
    """
    subject, way, tape = reference.subject, seen.candidate.feeding.paths, seen.case.tape
    ports = {path: name for name, path in way.items()} | dict(added or {})
    call = with_tensors(reference, seen.case.sample, ports)
    paths = {id(leaf): path for path, leaf in trees.named_inputs(subject, call)}
    fed_paths = {i: paths[id(t)] for i, t in enumerate(trees.tensors(call)) if paths.get(id(t)) in ports}
    if seen.candidate.feeding.convert or len(fed_paths) < len(way) + len(added or {}):
        raise Unfit("the file takes other inputs than the model")

    tensors = [position for position, value in enumerate(tape.outputs) if value not in tape.numbers]
    kept = {name: position for position, name in _pairs(seen).items() if position in tensors}
    if not kept:
        raise Unfit("the file has none of the model's outputs")

    calls = (with_tensors(reference, case.sample, ports) for case in others)
    example, axes = _generalized(call, calls, fed_paths)
    own = dict(trees.named_inputs(subject, seen.case.sample))
    numbers = [i for i, path in fed_paths.items() if as_numbers and isinstance(own[path], int | float)]
    function = Called(subject.module, call, [*fed_paths], [*map(tensors.index, kept.values())], numbers)
    inputs = [ports[path] for path in fed_paths.values()]
    results = {name: to_torch(tape.results[position]) for name, position in kept.items()}
    return Scope("the whole model", subject.prefix, function, example, axes, inputs, results, tape.steps)


def with_tensors(reference: Reference, sample: Sample, paths: Collection[str]) -> Sample:
    """Return a sample in which the Python numbers at these paths are tensors without an axis."""

    def converted(path: str, leaf: Any) -> Any:
        return torch.tensor(leaf) if path in paths and isinstance(leaf, int | float) else leaf

    return trees.map_inputs(converted, reference.subject, sample)


def output_shapes(
    seen: Examination[OnnxCandidate], others: Sequence[Case]
) -> dict[str, list[tuple[int, ...]]]:
    """Return the shapes that the model gives each of the file's outputs, over all these inputs."""
    tapes = [case.tape for case in others if len(case.tape.outputs) == len(seen.case.tape.outputs)]
    return {name: [tape.outputs[position].shape for tape in tapes] for position, name in _pairs(seen).items()}


def _pairs(seen: Examination[OnnxCandidate]) -> dict[int, str]:
    """A file that raises has no values to pair its outputs by, which leaves their order."""
    tape, names = seen.case.tape, seen.candidate.source.graph.outputs
    tensors = [position for position, value in enumerate(tape.outputs) if value not in tape.numbers]
    if seen.refusal and len(tensors) == len(names):
        return dict(zip(tensors, names, strict=True))
    return seen.pairs


def _call(reference: Reference, module: Any, sample: Sample, turn: int) -> tuple[Sample, Tensors] | None:
    """Return the arguments and the results of one call of a submodule, if the sample makes so many."""
    calls: list[Sample] = []
    results: list[Tensors] = []

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(trees.copy_sample(Sample(args, kwargs)) if len(calls) == turn else Sample())

    def after(_: Any, __: Any, output: Any) -> None:
        results.append(tuple(t.detach().clone() for t in trees.tensors(output) if len(results) == turn))

    with (
        module.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
        module.register_forward_hook(after),
    ):
        record.call(reference.subject, sample, reference.seed)
    return (calls[turn], results[turn]) if turn < len(results) else None


def _generalized(
    call: Sample, others: Iterable[Sample], fed: Iterable[int]
) -> tuple[Tensors, list[set[int]]]:
    """Return tensors to export with, and their dynamic axes. What is not `fed` must never change."""
    fed, own = list(fed), trees.tensors(call)
    axes: list[set[int]] = [set() for _ in fed]
    shaped = {tuple(own[i].shape for i in fed): tuple(own[i] for i in fed)}
    for other in others:
        theirs = trees.tensors(other)
        if _numbers(other) != _numbers(call) or len(theirs) != len(own):
            raise Unfit("an argument that is no tensor varies with the inputs")
        if not all(_is_same(own[i], theirs[i]) for i in range(len(own)) if i not in fed):
            raise Unfit("the graph has no tensor for one of its arguments")
        for varying, i in zip(axes, fed, strict=True):
            varying |= _differing(own[i].shape, theirs[i].shape)
        if sum(theirs[i].numel() for i in fed) <= _MOST_GROWTH * sum(own[i].numel() for i in fed):
            shaped.setdefault(tuple(theirs[i].shape for i in fed), tuple(theirs[i] for i in fed))

    def cramped(example: Tensors) -> int:
        """torch.export takes an axis of size 1 for a constant."""
        return sum(
            tensor.shape[axis] < 2 for tensor, varying in zip(example, axes, strict=True) for axis in varying
        )

    return min(shaped.values(), key=cramped), axes


def _numbers(call: Sample) -> list[Any]:
    return [
        leaf
        for _, leaf in trees.leaves((call.args, call.kwargs))
        if isinstance(leaf, bool | int | float | str)
    ]


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return alike and difference(sampling.plain(one), sampling.plain(other)).error <= _REPLAYED
