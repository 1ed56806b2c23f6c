"""Cuts out the call of a submodule in which a fault lies.

The tape says which call that is. It does not hold the call's arguments, so the model runs again, with hooks
on the submodule.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from graphcheck.loading import trees
from graphcheck.loading.subject import Sample
from graphcheck.reference import record
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Tape, Value
from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.scopes import borders
from graphcheck.repair.bugs.scopes.examples import example_for, is_same_tensor
from graphcheck.repair.bugs.scopes.scope import Called, Scope, Tensors
from graphcheck.repair.surgery import Unfit

_RETURNS_NOTHING = "it returns nothing of its own"


class _CallOnTape(NamedTuple):
    """One call of a module, by the path through which it was made."""

    module: str
    turn: int  # how many calls through that path came before it
    turns: int  # how many there are in all
    start: int  # the number of steps that were recorded when the call before it returned, or 0
    end: int  # the same when it returned itself


class _HookedCall(NamedTuple):
    """One call of a module, as its hooks saw it."""

    arguments: Sample
    results: Tensors


def of_module(fault: Fault, name: str, reference: Reference, others: Sequence[Case]) -> Scope:
    """Return the call of a submodule in which the fault lies. `others` show what varies in it."""
    subject = reference.subject
    tape = fault.shadow.tape
    try:
        module = subject.module.get_submodule(name.removeprefix(f"{subject.prefix}."))
    except AttributeError as error:
        raise Unfit("it is no module that is called") from error
    call = _faulty_call(fault, name)
    number = _count_earlier_calls(tape, call)
    hooked = _hooked_call(reference, module, fault.seen.case.sample, number)
    if hooked is None:
        raise Unfit(_RETURNS_NOTHING)

    results = _results_in_graph(fault, call, hooked)
    inputs = _arguments_in_graph(fault, hooked)
    outputs = {tensor: position for tensor, position in results.items() if tensor not in inputs.values()}
    if not outputs:
        raise Unfit("the graph has no tensor of its own for its result")

    other_calls = _arguments_on(others, reference, module, number)
    example = example_for(hooked.arguments, other_calls, fed=list(inputs))
    return Scope(
        label=name,
        module=name,
        function=Called(module, hooked.arguments, fed=list(inputs), kept=list(outputs.values())),
        example=example.tensors,
        axes=example.axes,
        inputs=list(inputs.values()),
        outputs={tensor: hooked.results[position] for tensor, position in outputs.items()},
        steps=_steps_inside(name, tape.steps[call.start : call.end]),
    )


# Which call it is.


def _faulty_call(fault: Fault, name: str) -> _CallOnTape:
    """Return the call of a module during which the fault shows, or else the last one before it."""
    tape = fault.shadow.tape
    ends = _ends_of_calls(tape, name)
    if not ends:
        raise Unfit(_RETURNS_NOTHING)
    value = fault.cause.value
    faulty_step = value.step.index if value and value.step else -1

    ended_before = [end for end in ends if end <= faulty_step]
    turn = min(len(ended_before), len(ends) - 1)
    # That call may not have begun yet. The one before it may have fed the step an error that was magnified.
    if turn > 0 and not _steps_inside(name, tape.steps[ends[turn - 1] : faulty_step + 1]):
        turn -= 1
    start = ends[turn - 1] if turn > 0 else 0
    return _CallOnTape(name, turn, turns=len(ends), start=start, end=ends[turn])


def _ends_of_calls(tape: Tape, name: str) -> list[int]:
    """Return how many steps were recorded when each call of a module returned, in order."""
    ends: set[int] = set()
    for returns in tape.returns.values():
        ends.update(entry.position for entry in returns if entry.module == name)
    return sorted(ends)


def _count_earlier_calls(tape: Tape, call: _CallOnTape) -> int:
    """Count the calls of a module before this one, through any of its paths, as its hooks see them all."""
    first_paths = tape.first_paths()
    ends = set()
    for returns in tape.returns.values():
        for entry in returns:
            if first_paths[entry.module] == first_paths[call.module] and entry.position < call.end:
                ends.add(entry.position)
    return len(ends)


def _steps_inside(module: str, steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if borders.lies_in(step.site.module, module)]


# Its arguments and results.


def _hooked_call(
    reference: Reference, module: torch.nn.Module, sample: Sample, number: int
) -> _HookedCall | None:
    """Run the model, and return a submodule's call of this number; None if the sample makes fewer."""
    # Each call gets an entry, and only the wanted one is copied.
    arguments: list[Sample] = []
    results: list[Tensors] = []

    def note_arguments(_module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if len(arguments) == number:
            arguments.append(trees.copy_sample(Sample(args, kwargs)))
        else:
            arguments.append(Sample())

    def note_results(_module: Any, _args: Any, output: Any) -> None:
        if len(results) == number:
            results.append(tuple(tensor.detach().clone() for tensor in trees.tensors(output)))
        else:
            results.append(())

    with (
        module.register_forward_pre_hook(note_arguments, with_kwargs=True, prepend=True),
        module.register_forward_hook(note_results),
    ):
        record.call(reference.subject, sample, reference.seed)
    if number >= len(results):
        return None
    return _HookedCall(arguments[number], results[number])


def _arguments_on(
    cases: Sequence[Case], reference: Reference, module: torch.nn.Module, number: int
) -> Iterator[Sample]:
    """Yield the arguments of a submodule's call of this number, on each case that makes so many."""
    for case in cases:
        hooked = _hooked_call(reference, module, case.sample, number)
        if hooked:
            yield hooked.arguments


def _arguments_in_graph(fault: Fault, hooked: _HookedCall) -> dict[int, str]:
    """Return the graph's name for each of a call's tensors that it holds, by the tensor's position."""
    names = {}
    for position, tensor in enumerate(trees.tensors(hooked.arguments)):
        name = borders.name_of_argument(fault, tensor)
        if name:
            names[position] = name
    return names


def _results_in_graph(fault: Fault, call: _CallOnTape, hooked: _HookedCall) -> dict[str, int]:
    """Return the position of each of a call's results that the graph holds, by the graph's name."""
    values = _dynamic_values_returned(fault.shadow.tape, call)
    positions = {}
    for value, tensor in zip(values, Replay().get_all(values), strict=True):
        position = None if tensor is None else _position_of(tensor, hooked.results)
        if position is None:
            continue
        name = borders.name_of_result(fault, value, call.module, turn=call.turn, turns=call.turns)
        if name:
            positions[name] = position
    return positions


def _dynamic_values_returned(tape: Tape, call: _CallOnTape) -> list[Value]:
    """Return the results of a call that depend on an input, in the order in which they were computed."""
    values = []
    for value, returns in tape.returns.items():
        is_returned = any(entry.module == call.module and entry.position == call.end for entry in returns)
        if is_returned and value.dynamic:
            values.append(value)
    return sorted(values, key=lambda value: value.index)


def _position_of(tensor: torch.Tensor, results: Tensors) -> int | None:
    for position, result in enumerate(results):
        if is_same_tensor(result, tensor):
            return position
    return None
