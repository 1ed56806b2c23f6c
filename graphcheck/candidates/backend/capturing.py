"""Captures the model into a file, in the form that a converter takes.

The converter runs in the worker, which may have another torch and none of the user's code. So it gets what
it would otherwise make first: a trace, or an exported program.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphcheck import collector, progress
from graphcheck.backend_registry import Backend
from graphcheck.backends.driver import Captured
from graphcheck.errors import ExportError, GraphcheckError, InputError, first_line
from graphcheck.loading import dynamic_shapes, failures, guard, mapping, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Sample, Subject
from graphcheck.reference.model import Reference
from graphcheck.reference.tape import Tape
from graphcheck.tensors.convert import to_numpy
from graphcheck.tensors.port import Port

_CAPTURERS = {"trace": "torch.jit.trace", "export": "torch.export"}
# An axis that must have an end gets this many times its longest sample, which leaves room for the probes.
_ROOM = 2


@dataclass(frozen=True)
class FlatModel:
    """A captured model, with the model's own name for each of its inputs."""

    captured: Captured
    paths: Sequence[str]


class _Flat(torch.nn.Module):
    """Takes the tensors of a sample one after the other, and returns those of the model's output."""

    def __init__(self, subject: Subject, sample: Sample, paths: Sequence[str]) -> None:
        super().__init__()
        self.model = subject.module
        self.training = False  # `eval()` would reach the user's modules

        def as_sample(tensors: Sequence[torch.Tensor]) -> Sample:
            return trees.map_inputs(dict(zip(paths, tensors, strict=True)).get, subject, sample)

        self._as_sample = as_sample

    def forward(self, *tensors: torch.Tensor) -> Any:
        sample = self._as_sample(tensors)
        outputs = trees.tensors(self.model(*sample.args, **sample.kwargs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def capture(reference: Reference, backend: Backend, scratch: Path, *, dynamic: bool) -> FlatModel:
    """Write the model into a new folder of `scratch`; unless `dynamic`, at its first sample's sizes."""
    subject = reference.subject
    folder = Path(tempfile.mkdtemp(dir=scratch.absolute()))
    if subject.onnx is not None and backend.converts_onnx:
        return _as_it_is(subject, folder)
    if subject.module is None or backend.capture is None:
        takes = "a torch model" if subject.module is None else "an ONNX file"
        cause = f"The converter of {backend.title} takes {takes}, and {subject.name} is none."
        raise InputError(cause, "convert it yourself, and name the result with --against.")

    mapping.widen(subject.module)
    axes = dynamic_shapes.of_model(subject) if dynamic else {}
    samples = subject.known_samples if dynamic else subject.samples[:1]
    # A size of 1 is taken for a constant, so a sample without one is captured if there is one.
    sample = trees.copy_sample(samples[dynamic_shapes.first_with_long_axes(subject, axes) or 0])
    tensors = _tensors_of(subject, sample)
    captured = Captured(
        folder / ("model.pt" if backend.capture == "trace" else "model.pt2"),
        [_port(position, path, tensor, axes) for position, (path, tensor) in enumerate(tensors.items())],
        _shapes(subject, [sample, *samples], list(tensors)),
        folder / "examples.pt",
        _op_libraries(reference.cases[0].tape),
    )
    examples = tuple(tensor.contiguous() for tensor in tensors.values())
    torch.save(examples, captured.examples_path)

    progress.step(f"capturing the model with {_CAPTURERS[backend.capture]}")
    flat = _Flat(subject, sample, list(tensors))
    try:
        with quiet(), guard.preserved(subject.module, reference.seed), collector.seldom():
            if backend.capture == "trace":
                torch.jit.trace(flat, examples, check_trace=False, strict=False).save(captured.path)
            else:
                dims = _dims(subject, list(tensors), captured, bounded=backend.needs_largest_sizes)
                torch.export.save(torch.export.export(flat, examples, dynamic_shapes=dims), captured.path)
    except GraphcheckError:
        raise
    except Exception as error:
        raise _refused(error, subject, backend) from error
    return FlatModel(captured, list(tensors))


def _as_it_is(subject: Subject, folder: Path) -> FlatModel:
    """Return an ONNX file, which declares its inputs itself."""
    assert subject.onnx is not None
    paths = [path for path, _ in trees.named_inputs(subject, subject.samples[0])]
    return FlatModel(Captured(subject.onnx.absolute(), (), (), folder / "examples.pt"), paths)


def _op_libraries(tape: Tape) -> list[str]:
    namespaces = {step.op.partition(".")[0] for step in tape.steps if "." in step.op}
    return sorted(namespaces - {"aten", "prim", "prims"})


def _tensors_of(subject: Subject, sample: Sample) -> dict[str, torch.Tensor]:
    leaves = trees.named_inputs(subject, sample)
    return {path: leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _port(position: int, path: str, tensor: torch.Tensor, axes: dynamic_shapes.Axes) -> Port:
    shape: list[int | str] = list(tensor.shape)
    for axis, name in axes.get(path, {}).items():
        shape[axis] = name
    dtype: np.dtype = to_numpy(torch.empty(0, dtype=tensor.dtype)).dtype
    return Port(f"{re.sub(r'[^A-Za-z0-9]+', '_', path)}_{position}", dtype, tuple(shape))


def _shapes(subject: Subject, samples: list[Sample], paths: list[str]) -> list[list[tuple[int, ...]]]:
    """Return the inputs' shapes in each sample that has these inputs, without repeats."""
    shapes = []
    for sample in samples:
        tensors = _tensors_of(subject, sample)
        own = [tuple(tensor.shape) for tensor in tensors.values()]
        if list(tensors) == paths and own not in shapes:
            shapes.append(own)
    return shapes


def _dims(subject: Subject, paths: list[str], captured: Captured, *, bounded: bool) -> Any:
    """Return the dynamic axes as `torch.export` spells them for `_Flat`; None if there are none."""
    declared = dynamic_shapes.declared_dims(subject)
    specs = []
    for position, (path, port) in enumerate(zip(paths, captured.inputs, strict=True)):
        spec = {}
        for axis, size in enumerate(port.shape or ()):
            if isinstance(size, int):
                continue
            dim = declared.get((path, axis))
            largest = getattr(dim, "max", None)
            if not isinstance(largest, int):
                longest = max(shapes[position][axis] for shapes in captured.shapes)
                largest = _ROOM * longest if bounded else None
            spec[axis] = torch.export.Dim.DYNAMIC(max=largest)
        specs.append(spec or None)
    return (tuple(specs),) if any(specs) else None


def _refused(error: Exception, subject: Subject, backend: Backend) -> ExportError:
    causes = list(failures.causes(error))
    module = failures.innermost_module(causes, subject.module)
    where = f" in module '{module}'" if module else ""
    assert backend.capture
    return ExportError(
        f"{_CAPTURERS[backend.capture]}, which the converter of {backend.title} starts with, fails on "
        f"{subject.name}{where}: {first_line(causes[-1])}{failures.innermost_users_line(causes)}",
        "rewrite that step, or convert the model yourself and name the file with --against.",
    )
