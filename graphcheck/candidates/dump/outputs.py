"""Reads the model's outputs from an aligned dump.

A dump holds what a layer computed, and seldom the views that the model takes of that before it returns. So
an output is followed back to a result with a partner, and those views are replayed on the partner.
"""

from __future__ import annotations

from graphcheck.align.match.shadow import Shadow
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Value
from graphcheck.tensors.trace import Traced


def in_the_dump(shadow: Shadow) -> dict[int, Traced]:
    """Return the outputs that the dump holds, by their position among the model's."""
    outputs = {}
    earlier_sources = set()
    for position, output in enumerate(shadow.tape.outputs):
        source = source_of(shadow, output)
        shares_its_source = source in earlier_sources
        earlier_sources.add(source)
        if source not in shadow.rows:
            continue
        tensor = Replay(shadow.given).get(output)
        if tensor is None:
            continue

        name = shadow.catalog.items[shadow.rows[source].partner.index].name
        if shares_its_source:  # each output needs a name of its own
            name = f"{name} as {output.name}"
        array = sampling.plain(tensor)
        outputs[position] = Traced(name, array.shape, array.dtype, array.view)
    return outputs


def source_of(shadow: Shadow, output: Value) -> Value:
    """Return the value of which an output is a view: the last that has a partner, or else the first."""
    value = output
    while value not in shadow.rows and value.step is not None and value.step.moves and value.step.inputs:
        value = value.step.inputs[0]
    return value
