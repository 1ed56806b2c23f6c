"""The exporter that is built on `torch.export`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree

from graphcheck import progress
from graphcheck.candidates.onnx.export.adapting import adapted, refill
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
    subject: Subject, sample: Sample, keywords: dict[str, Any], axes: dynamic.Axes | None, path: Path
) -> tuple[dict[str, str], Callable[[], Callable[..., Any]]]:
    """Export; return the path of each ONNX input, and a maker of the captured program's callable."""
    packed = _pack(sample)
    paths = {id(leaf): name for name, leaf in trees.named_inputs(subject, sample)}
    if axes:
        keywords = {**keywords, "dynamic_shapes": _dynamic_shapes(subject, sample, packed, axes)}
    # A dict at the end of the arguments would be taken for keywords.
    ending: tuple[Any, ...] = (
        ({},) if not packed.kwargs and packed.args and isinstance(packed.args[-1], dict) else ()
    )
    with quiet(_announce), contextlib.ExitStack() as stack:
        if subject.program is None:
            plain = trees.is_plain((sample.args, sample.kwargs), registered=True)
            unpack = None if plain else lambda given: refill(sample, trees.tensors(given))
            stack.enter_context(adapted(subject.module, unpack, registered=True))
        model = subject.module if subject.program is None else subject.program
        result = torch.onnx.export(
            model, packed.args + ending, path, kwargs=packed.kwargs or None, verbose=True, **keywords
        )
    program = result.exported_program
    flat = _pytree.tree_leaves((packed.args, packed.kwargs))
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    fed = [leaf for leaf, s in zip(flat, specs, strict=True) if type(s.arg).__name__ != "ConstantArgument"]
    inputs = {
        value.name: paths[id(leaf)] for value, leaf in zip(result.model.graph.inputs, fed, strict=False)
    }
    return inputs, lambda: _unguarded(program)


def _announce(printed: str) -> None:
    for start, stage in _STAGES.items():
        if printed.startswith(start) and printed.endswith("..."):
            progress.step(f"exporting with dynamo, stage {stage}")


def _pack(sample: Sample) -> Sample:
    def pack(value: Any) -> Any:
        return value if trees.is_plain(value, registered=True) else trees.tensors(value)

    return Sample(tuple(map(pack, sample.args)), {name: pack(value) for name, value in sample.kwargs.items()})


def _dynamic_shapes(subject: Subject, sample: Sample, packed: Sample, axes: dynamic.Axes) -> Any:
    shapes = torch.export.ShapesCollection()
    for path, leaf in trees.named_inputs(subject, sample):
        if path in axes and isinstance(leaf, torch.Tensor):
            shapes[leaf] = {axis % leaf.ndim: torch.export.Dim.DYNAMIC for axis in axes[path]}
    return shapes.dynamic_shapes(subject.module, packed.args, packed.kwargs)


def _unguarded(program: Any) -> Callable[..., Any]:
    """The ONNX graph has no guards on its inputs' sizes, so its source runs without them too."""
    module = program.module(check_guards=False)
    module.validate_inputs = False

    def call(*args: Any, **kwargs: Any) -> Any:
        packed = _pack(Sample(args, kwargs))
        return module(*packed.args, **packed.kwargs)

    return call
