"""Gives a file's inputs and outputs the names that their values have in the model.

Names are only exchanged. The file keeps the same names in the same order, and each now has its right value.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Literal

import onnx_ir as ir

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.interface import assignments
from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.surgery import Unfit

_Role = Literal["input", "output"]


def moves(fault: Fault) -> Iterator[Move]:
    """Yield a move for the inputs and one for the outputs, as far as they have each other's names."""
    seen = fault.seen
    new_names = _right_names_of_inputs(seen)
    if new_names:
        yield Move("names", _in_words("input", new_names), functools.partial(_rename, "input", new_names))

    new_names = _right_names_of_outputs(seen)
    if new_names:
        yield Move("names", _in_words("output", new_names), functools.partial(_rename, "output", new_names))
    elif seen.pairing.reordered:
        new_names = _names_in_the_models_order(fault)
        if new_names:
            yield Move("names", _in_words("output", new_names), functools.partial(_put_in_order, new_names))


def _in_words(role: _Role, new_names: Mapping[str, str]) -> str:
    return f"exchanged the names of the {role}s {', '.join(new_names)}"


def _right_names_of_inputs(seen: Examination[OnnxCandidate]) -> dict[str, str]:
    """Return the right name for each input that takes a tensor after which another input is named."""
    paths_by_name = assignments.by_name(seen.candidate.interface, seen.case.inputs)
    named_after = {path: name for name, path in paths_by_name.items()}
    new_names = {}
    for name, path in seen.candidate.feeding.paths.items():
        if path in named_after and named_after[path] != name:
            new_names[name] = named_after[path]
    return new_names


def _right_names_of_outputs(seen: Examination[OnnxCandidate]) -> dict[str, str]:
    """Return the right name for each output that holds a result after which another output is named."""
    new_names = {}
    for position, right_name in seen.pairing.misnamed.items():
        if position in seen.pairs:
            new_names[seen.pairs[position]] = right_name
    return new_names


def _names_in_the_models_order(fault: Fault) -> dict[str, str]:
    """Return for each output that is out of order the name of the one in whose place it belongs."""
    pairs = fault.seen.pairs
    in_models_order = [pairs[position] for position in sorted(pairs)]
    in_files_order = sorted(in_models_order, key=fault.graph.outputs.index)
    new_names = {}
    for old, new in zip(in_models_order, in_files_order, strict=True):
        if old != new:
            new_names[old] = new
    return new_names


def _rename(role: _Role, new_names: Mapping[str, str], model: ir.Model) -> Edited:
    """Return the graph with names exchanged, and the list of names that the user's export should have had."""
    old_order = _exchange(role, new_names, model)
    right_order = [new_names.get(name, name) for name in old_order]
    return Edited(model, [], code=f"torch.onnx.export(..., {role}_names={right_order!r})")


def _put_in_order(new_names: Mapping[str, str], model: ir.Model) -> Edited:
    """Return the graph with its results in the model's order, which no `output_names` would bring about."""
    _exchange("output", new_names, model)
    moved = ", ".join(f"{new} now holds what {old} held" for old, new in new_names.items())
    advice = f"The outputs are in the model's order: {moved}. Check any code that reads them by name."
    return Edited(model, [], advice=advice)


def _exchange(role: _Role, new_names: Mapping[str, str], model: ir.Model) -> list[str]:
    """Give inputs or outputs their new names, each name in its old place. Return all names in that order."""
    if new_names.keys() != set(new_names.values()):
        raise Unfit("no exchange of the file's own names gives each value its name")
    ports = model.graph.inputs if role == "input" else model.graph.outputs
    order = [port.name for port in ports]
    for port in ports:
        port.name = new_names.get(port.name, port.name)
    ordered = sorted(ports, key=lambda port: order.index(port.name))
    ports.clear()
    ports.extend(ordered)
    return order
