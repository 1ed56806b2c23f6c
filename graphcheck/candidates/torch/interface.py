"""Gives a module an `Interface`. It declares none, so its ports are the first sample's, at any size."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from graphcheck.candidates.torch.arguments import Arguments
from graphcheck.interface.ports import Interface, Origin
from graphcheck.interface.state_links import StateLinks
from graphcheck.loading import dynamic_shapes, trees
from graphcheck.loading.subject import Subject
from graphcheck.reference.model import Case, Reference
from graphcheck.tensors.port import Port


def exported_names(model: Subject, case: Case) -> tuple[dict[str, str], dict[str, str]]:
    """Return the names that an export gives to the inputs and to the outputs of a model with a state.

    `STATE`, and the usual names of a cache, speak of those names. A module answers to them too, so that one
    model file serves every runtime.
    """
    input_names = model.export_options.get("input_names") or ()
    output_names = model.export_options.get("output_names") or ()
    if not model.state and not StateLinks.by_convention(input_names, output_names).loops:
        return {}, {}
    inputs = [value.name for value in case.tape.inputs]
    outputs = [value.name for value in case.tape.outputs if value not in case.tape.numbers]
    return dict(zip(inputs, input_names, strict=False)), dict(zip(outputs, output_names, strict=False))


def interface_of(
    name: str,
    case: Case,
    arguments: Arguments,
    outputs: Sequence[str],
    *,
    is_port: bool,
    port_names: Mapping[str, str],
    state: StateLinks | None,
) -> Interface:
    """Return the interface of a module that takes these `arguments` for the first case."""
    ports, input_paths = [], {}
    for path, _ in arguments.leaves:
        if path in case.inputs:
            array = case.inputs[path]
            ports.append(Port(port_names.get(path, path), array.dtype, (None,) * array.ndim))
            input_paths[ports[-1].name] = path
    return Interface(
        name=name,
        origin=Origin.FOREIGN if is_port else Origin.CONVERTED,
        inputs=ports,
        outputs=outputs,
        named_outputs=outputs,
        state=state or StateLinks.by_convention(input_paths, outputs),
        input_paths=input_paths,
        takes_any_call=True,
        noun="port" if is_port else "candidate",
    )


def steady_sizes(reference: Reference) -> dict[tuple[str, int], int]:
    """Return the size of each axis that nothing says will vary: no batch, no sample and no export option."""
    model = reference.subject
    sizes = collections.defaultdict(set)
    for sample in (*model.samples, *model.unlike):
        for path, leaf in trees.named_inputs(model, sample):
            if isinstance(leaf, torch.Tensor | np.ndarray):
                for axis in range(1, leaf.ndim):
                    sizes[path, axis].add(leaf.shape[axis])

    declared: dynamic_shapes.Axes = {}
    if model.export_options.get("dynamic_shapes"):
        declared = dynamic_shapes.from_dynamic_shapes(model.export_options["dynamic_shapes"], model)
    elif model.export_options.get("dynamic_axes"):
        declared = dynamic_shapes.from_dynamic_axes(model.export_options, list(reference.cases[0].inputs))

    steady = {}
    for (path, axis), seen in sizes.items():
        if len(seen) == 1 and axis not in declared.get(path, ()):
            (steady[path, axis],) = seen
    return steady
