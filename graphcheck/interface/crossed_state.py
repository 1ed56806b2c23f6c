"""Finds parts of the state that a candidate hands on to each other's inputs."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.interface import names
from graphcheck.interface.state_links import StateLinks
from graphcheck.reference.tape import Step, Tape, Value, span


def found_in(
    tape: Tape, links: StateLinks, input_paths: Mapping[str, str], sources: Mapping[str, str]
) -> Cause | None:
    """Return a cause if some outputs come back in each other's place.

    For each slot, `input_paths` has the model's input, and `sources` the model's output whose values the
    candidate puts there.
    """
    inputs = {value.name: value for value in tape.inputs}
    outputs = {value.name: value for value in tape.outputs}
    # Only parts of one shape and dtype can be crossed.
    slots_by_form: dict[object, dict[Value, str]] = collections.defaultdict(dict)
    for slot, source in sources.items():
        if input_paths.get(slot) in inputs:
            taken = inputs[input_paths[slot]]
            slots_by_form[taken.shape, taken.dtype][outputs[source]] = slot

    port_of = {slot: name for name, slot in links.gives.items()}
    for slot_of in slots_by_form.values():
        meant = _successors(list(slot_of), [inputs[input_paths[slot]] for slot in slot_of.values()])
        steps, crossings = [], []
        for output, slot in slot_of.items():
            if meant[output].name != input_paths[slot]:
                steps += maker_of(output)
                crossings.append(
                    f"{port_of[slot]} feeds {input_paths[slot]} with the model's next {meant[output].name}"
                )
        if crossings:
            detail = (
                f"the state is crossed: {', '.join(crossings)}. If the model returns its states in another "
                "order than it takes them, have it return a dict with the names of its arguments"
            )
            return Cause(blame.finding_at(steps, "interface", math.inf, 0.0, detail))
    return None


def maker_of(output: Value) -> list[Step]:
    """Return the step that made an output, before the one that marks it as such; none for an input."""
    steps, _ = span([output], ())
    return steps[-2:-1]


def _successors(outputs: list[Value], inputs: list[Value]) -> dict[Value, Value]:
    """Return the input that each output carries on: the one of its name, that it extends, or in its turn."""
    input_named = {value.name: value for value in inputs}
    output_named = {value.name: value for value in outputs}
    successors = {}
    for name, path in names.matching(input_named, output_named).items():
        successors[output_named[name]] = input_named[path]

    for output in outputs:
        extended = _extended_by(output).intersection(inputs).difference(successors.values())
        if output not in successors and len(extended) == 1:
            successors[output] = extended.pop()

    other_outputs = _in_order(set(outputs) - set(successors))
    other_inputs = _in_order(set(inputs) - set(successors.values()))
    successors.update(zip(other_outputs, other_inputs, strict=True))
    return successors


def _in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: value.index)


def _extended_by(output: Value) -> set[Value]:
    """Return the inputs that reach an output through views and at least one `cat`, as a cache does."""
    extended = set()
    visited = set()
    pending = [(output, False)]
    while pending:
        value, is_joined = pending.pop()
        if (value, is_joined) in visited:
            continue
        visited.add((value, is_joined))
        step = value.step
        if step is None and is_joined:
            extended.add(value)
        elif step and (step.moves or step.name == "cat"):
            pending += [(operand, is_joined or step.name == "cat") for operand in step.inputs]
    return extended
