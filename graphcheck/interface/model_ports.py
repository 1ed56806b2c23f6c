"""What a model says of its own inputs and outputs, for a candidate that does not say it."""

from __future__ import annotations

import collections

import numpy as np
import torch

from graphcheck.interface.state_links import StateLinks
from graphcheck.loading import dynamic_shapes, trees
from graphcheck.loading.subject import Subject
from graphcheck.reference.model import Case, Reference


def exported_names(model: Subject, case: Case) -> tuple[dict[str, str], dict[str, str]]:
    """Return the names that an export gives to the inputs and to the outputs of a model with a state.

    `STATE`, and the usual names of a cache, speak of those names. Any candidate answers to them, so that one
    model file serves every runtime.
    """
    input_names = model.export_options.get("input_names") or ()
    output_names = model.export_options.get("output_names") or ()
    if not model.state and not StateLinks.by_convention(input_names, output_names).loops:
        return {}, {}
    inputs = [value.name for value in case.tape.inputs]
    outputs = [value.name for value in case.tape.outputs if value not in case.tape.numbers]
    return dict(zip(inputs, input_names, strict=False)), dict(zip(outputs, output_names, strict=False))


def steady_sizes(reference: Reference, *, batch_varies: bool = True) -> dict[tuple[str, int], int]:
    """Return the size of each axis that nothing says will vary: no batch, no sample and no export option."""
    model = reference.subject
    sizes = collections.defaultdict(set)
    for sample in model.known_samples:
        for path, leaf in trees.named_inputs(model, sample):
            if isinstance(leaf, torch.Tensor | np.ndarray):
                for axis in range(1 if batch_varies else 0, leaf.ndim):
                    sizes[path, axis].add(leaf.shape[axis])

    declared = dynamic_shapes.of_model(model)
    steady = {}
    for (path, axis), seen in sizes.items():
        if len(seen) == 1 and axis not in declared.get(path, ()):
            (steady[path, axis],) = seen
    return steady
