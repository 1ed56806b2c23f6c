"""Cuts out the largest scope: the whole model, between the file's own inputs and outputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination
from graphcheck.loading import trees
from graphcheck.loading.subject import Sample, Subject
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.tape import Tape
from graphcheck.repair.bugs.scopes.examples import example_for
from graphcheck.repair.bugs.scopes.scope import Called, Scope
from graphcheck.repair.surgery import Unfit
from graphcheck.tensors.convert import to_torch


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
        others: Further inputs, which show what varies.
        added: The names of further inputs of the file, by the paths of the model's.
        as_numbers: The model gets a Python number where it had one, and not the tensor that the file takes.
    """
    added = added or {}
    subject = reference.subject
    feeding = seen.candidate.feeding
    tape = seen.case.tape

    input_names = {path: name for name, path in feeding.paths.items()}
    input_names.update(added)
    call = with_tensors(reference, seen.case.sample, input_names)
    fed_paths = _paths_by_position(subject, call, input_names)
    if feeding.convert or len(fed_paths) < len(feeding.paths) + len(added):
        raise Unfit("the file takes other inputs than the model")

    tensor_outputs = _positions_of_tensor_outputs(tape)
    outputs = {name: position for position, name in _output_names(seen).items() if position in tensor_outputs}
    if not outputs:
        raise Unfit("the file has none of the model's outputs")

    other_calls = (with_tensors(reference, case.sample, input_names) for case in others)
    example = example_for(call, other_calls, fed=list(fed_paths))
    function = Called(
        subject.module,
        call,
        fed=list(fed_paths),
        kept=[tensor_outputs.index(position) for position in outputs.values()],
        numbers=_positions_of_numbers(subject, seen.case.sample, fed_paths) if as_numbers else [],
    )
    return Scope(
        label="the whole model",
        module=subject.prefix,
        function=function,
        example=example.tensors,
        axes=example.axes,
        inputs=[input_names[path] for path in fed_paths.values()],
        outputs={name: to_torch(tape.results[position]) for name, position in outputs.items()},
        steps=tape.steps,
    )


def with_tensors(reference: Reference, sample: Sample, paths: Collection[str]) -> Sample:
    """Return a sample in which the Python numbers at these paths are tensors without an axis."""

    def converted(path: str, leaf: Any) -> Any:
        if path in paths and isinstance(leaf, int | float):
            return torch.tensor(leaf)
        return leaf

    return trees.map_inputs(converted, reference.subject, sample)


def output_shapes(
    seen: Examination[OnnxCandidate], others: Sequence[Case]
) -> dict[str, list[tuple[int, ...]]]:
    """Return the shapes that the model gives each of the file's outputs, over all these inputs."""
    tapes = [case.tape for case in others if len(case.tape.outputs) == len(seen.case.tape.outputs)]
    shapes = {}
    for position, name in _output_names(seen).items():
        shapes[name] = [tape.outputs[position].shape for tape in tapes]
    return shapes


def _paths_by_position(subject: Subject, call: Sample, wanted: Collection[str]) -> dict[int, str]:
    """Return those of the wanted paths at which a call has a tensor, by its position among the tensors."""
    path_by_identity = {id(leaf): path for path, leaf in trees.named_inputs(subject, call)}
    paths = {}
    for position, tensor in enumerate(trees.tensors(call)):
        path = path_by_identity.get(id(tensor))
        if path is not None and path in wanted:
            paths[position] = path
    return paths


def _positions_of_numbers(subject: Subject, sample: Sample, fed_paths: Mapping[int, str]) -> list[int]:
    """Return the positions of the fed tensors for which the user's sample has a Python number."""
    inputs = dict(trees.named_inputs(subject, sample))
    return [position for position, path in fed_paths.items() if isinstance(inputs[path], int | float)]


def _positions_of_tensor_outputs(tape: Tape) -> list[int]:
    return [position for position, value in enumerate(tape.outputs) if value not in tape.numbers]


def _output_names(seen: Examination[OnnxCandidate]) -> dict[int, str]:
    """Return the file's name for each of the model's outputs that it has, by the output's position."""
    names = seen.candidate.source.graph.outputs
    positions = _positions_of_tensor_outputs(seen.case.tape)
    # A file that raises has no values to pair its outputs by, which leaves their order.
    if seen.refusal and len(positions) == len(names):
        return dict(zip(positions, names, strict=True))
    return seen.pairs
