"""The exporter that is built on `torch.export`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree

from graphcheck import progress
from graphcheck.candidates.onnx.export.adapting import adapted, refill
from graphcheck.candidates.onnx.export.export_options import Keywords
from graphcheck.candidates.onnx.export.exported import Exported
from graphcheck.loading import dynamic_shapes as dynamic
from graphcheck.loading import trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Sample, Subject

# How the exporter announces its steps, and the stage that each belongs to.
_STAGES = {
    "Obtain model graph": "capture",
    "Run decomposition": "translation",
    "Optimize the ONNX graph": "onnx-optimizer",
}


def run(
    subject: Subject, sample: Sample, keywords: Keywords, axes: dynamic.Axes | None, path: Path
) -> Exported:
    """Export one sample to `path`, with these dynamic axes unless the keywords have their own."""
    packed = _pack(sample)
    leaf_paths = {id(leaf): name for name, leaf in trees.named_inputs(subject, sample)}
    if axes:
        keywords = {**keywords, "dynamic_shapes": _dynamic_shapes(subject, sample, packed, axes)}
    args = packed.args
    if not packed.kwargs and args and isinstance(args[-1], dict):
        args += ({},)  # a dict at the end of the arguments is taken for keywords
    with quiet(_announce), _exportable(subject, sample) as model:
        result = torch.onnx.export(model, args, path, kwargs=packed.kwargs or None, verbose=True, **keywords)
    program = result.exported_program
    input_paths = {}
    for graph_input, leaf in zip(result.model.graph.inputs, _fed_leaves(program, packed), strict=False):
        input_paths[graph_input.name] = leaf_paths[id(leaf)]
    return Exported(path, "dynamo", input_paths, captured=lambda: _without_guards(program))


@contextlib.contextmanager
def _exportable(subject: Subject, sample: Sample) -> Iterator[Any]:
    """Give the block what to export: a captured program, or the model adapted to take a packed sample."""
    if subject.program is not None:
        yield subject.program
        return

    def unpack(packed: Sample) -> Sample:
        return refill(sample, trees.tensors(packed))

    is_plain = trees.is_plain((sample.args, sample.kwargs), registered=True)
    with adapted(subject.module, None if is_plain else unpack, registered=True):
        yield subject.module


def _announce(printed: str) -> None:
    """Show as progress a line in which the exporter announces a step."""
    for start, stage in _STAGES.items():
        if printed.startswith(start) and printed.endswith("..."):
            progress.step(f"exporting with dynamo, stage {stage}", runs_exporter=True)


def _pack(sample: Sample) -> Sample:
    """Return a sample in which each argument that the exporter does not know is replaced by its tensors."""

    def pack(value: Any) -> Any:
        return value if trees.is_plain(value, registered=True) else trees.tensors(value)

    return Sample(tuple(map(pack, sample.args)), {name: pack(value) for name, value in sample.kwargs.items()})


def _dynamic_shapes(subject: Subject, sample: Sample, packed: Sample, axes: dynamic.Axes) -> Any:
    """Return dynamic axes as `torch.export` spells them for the packed sample."""
    shapes = torch.export.ShapesCollection()
    for path, leaf in trees.named_inputs(subject, sample):
        if path in axes and isinstance(leaf, torch.Tensor):
            shapes[leaf] = {axis % leaf.ndim: torch.export.Dim.DYNAMIC for axis in axes[path]}
    return shapes.dynamic_shapes(subject.module, packed.args, packed.kwargs)


def _fed_leaves(program: Any, packed: Sample) -> list[Any]:
    """Return the leaves of a sample that became inputs of the graph, in order. The others were frozen."""
    leaves = _pytree.tree_leaves((packed.args, packed.kwargs))
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    fed = []
    for leaf, spec in zip(leaves, specs, strict=True):
        if type(spec.arg).__name__ != "ConstantArgument":
            fed.append(leaf)
    return fed


def _without_guards(program: Any) -> Callable[..., Any]:
    """Return the captured program as a function of the model's own arguments.

    The ONNX graph has no guards on its inputs' sizes, so its source runs without them too.
    """
    module = program.module(check_guards=False)
    module.validate_inputs = False

    def call(*args: Any, **kwargs: Any) -> Any:
        packed = _pack(Sample(args, kwargs))
        return module(*packed.args, **packed.kwargs)

    return call
