"""Whether a graph hands each part of its state on to the input that the model hands it to."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.graph import names
from graphcheck.interface.state_links import Carried
from graphcheck.reference.tape import Tape, Value, span


def crossed(
    tape: Tape, carried: Carried, paths: Mapping[str, str], sources: Mapping[str, str]
) -> Cause | None:
    """Find outputs that come back in each other's place.

    For each slot, `paths` has the model's input, and `sources` the model's output whose values the graph
    puts there.
    """
    inputs, outputs = ({value.name: value for value in side} for side in (tape.inputs, tape.outputs))
    alike: dict[object, dict[Value, str]] = collections.defaultdict(dict)
    for slot in (slot for slot in sources if paths.get(slot) in inputs):
        taken = inputs[paths[slot]]
        alike[taken.shape, taken.dtype][outputs[sources[slot]]] = slot
    for slots in alike.values():
        meant = _successors([*slots], [inputs[paths[slot]] for slot in slots.values()])
        if wrong := [made for made, slot in slots.items() if meant[made].name != paths[slot]]:
            gives = {slot: name for name, slot in carried.gives.items()}
            held = (
                f"{gives[slots[v]]} feeds {paths[slots[v]]} with the model's next {meant[v].name}"
                for v in wrong
            )
            steps = [step for value in wrong for step in span([value], ())[0][-2:-1]]
            return Cause(
                blame.finding_at(
                    steps, "interface", math.inf, 0.0, f"the state is crossed: {', '.join(held)}"
                )
            )
    return None


def _successors(made: list[Value], taken: list[Value]) -> dict[Value, Value]:
    """Return the input that each output carries on: the one of its name, that it extends, or in its turn."""
    inputs, outputs = ({value.name: value for value in side} for side in (taken, made))
    found = {outputs[name]: inputs[path] for name, path in names.matching(inputs, outputs).items()}
    for value in made:
        extended = _extended(value).intersection(taken).difference(found.values())
        if value not in found and len(extended) == 1:
            found[value] = extended.pop()
    rest = (
        sorted({*side} - {*known}, key=lambda v: v.index)
        for side, known in ((made, found), (taken, found.values()))
    )
    return found | dict(zip(*rest, strict=True))


def _extended(value: Value) -> set[Value]:
    """Return the inputs that a value appends to, as a cache does."""
    pending, seen = [(value, False)], set[tuple[Value, bool]]()
    while pending:
        each, joined = entry = pending.pop()
        if entry not in seen and each.step and (each.step.moves or each.step.name == "cat"):
            pending += ((operand, joined or each.step.name == "cat") for operand in each.step.inputs)
        seen.add(entry)
    return {each for each, joined in seen if joined and each.step is None}
