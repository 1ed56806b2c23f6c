"""Says whether a conversion is wrong, from plain torch.onnx.export, onnxruntime and eager torch.

Tests and benchmarks ask here whether a bug of the exporter or the runtime still exists. If they asked
graphcheck, its going blind would look like a fix upstream. So this file imports nothing of graphcheck.
"""

from __future__ import annotations

import copy
import inspect
import runpy
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch.utils._pytree import tree_leaves

# Of an element's own size plus its tensor's usual size: a thousand roundings of float32.
TOLERANCE = 1e-4

Sample = tuple[Any, ...] | Mapping[str, Any]  # arguments, or keywords


@dataclass(frozen=True)
class ModelFile:
    """What a `model.py` defines. Its `fresh_inputs()`, if it has one, adds samples that show its fault."""

    model: torch.nn.Module
    samples: list[Sample]
    export_options: dict[str, Any]


class Function(torch.nn.Module):
    """A function of one tensor, as a model to export."""

    def __init__(self, function: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(x)


def load(path: Path) -> ModelFile:
    """Run a model file, which may import the files beside it."""
    sys.path.insert(0, str(path.parent))
    try:
        torch.manual_seed(0)
        names = runpy.run_path(str(path))
        model, given = names["get_model"](), names["get_inputs"]()
        samples = given if isinstance(given, list) else [given]
        if "fresh_inputs" in names:
            samples = [*samples, *names["fresh_inputs"]()]
    finally:
        sys.path.remove(str(path.parent))
    samples = [(sample,) if isinstance(sample, torch.Tensor) else sample for sample in samples]
    return ModelFile(model, samples, names.get("EXPORT_OPTIONS", {}))


def export(model: torch.nn.Module, sample: Sample, **options: Any) -> bytes:
    """Return the export of a copy of the model, since a trace may change its state and its inputs."""
    model, sample = copy.deepcopy((model, sample))
    args, kwargs = _split(sample)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            model.eval(), args, path, kwargs=kwargs, external_data=False, verbose=False, **options
        )
        return path.read_bytes()


def open_session(graph: bytes | Path) -> onnxruntime.InferenceSession:
    """Open a graph on the CPU, at onnxruntime's default level of optimization."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4
    settings.intra_op_num_threads = 1  # the models are small, and idle threads spin
    return onnxruntime.InferenceSession(graph, settings, ["CPUExecutionProvider"])


def converted(function: Callable[[torch.Tensor], Any], x: torch.Tensor) -> list[np.ndarray]:
    """Return what onnxruntime makes of a function's export."""
    session = open_session(export(Function(function), (x,)))
    return session.run(None, {port.name: x.numpy() for port in session.get_inputs()})


def fault_of(path: Path) -> str | None:
    """Return how the export of a model file differs from its model, or None where it does not."""
    file = load(path)
    graph = export(file.model, file.samples[0], **file.export_options)
    return fault(file.model, file.samples, open_session(graph))


def fault(
    model: torch.nn.Module,
    samples: Sequence[Sample],
    session: onnxruntime.InferenceSession,
    tolerance: float = TOLERANCE,
) -> str | None:
    """Return the first difference between a model and a graph that are called in turn, or None.

    Inputs and outputs go by name where both sides have it, and else in order. Of a model that draws
    random numbers, this only sees whether the graph draws too.
    """
    is_random = _is_random(model, samples[0])
    model = copy.deepcopy(model)
    ports = [port.name for port in session.get_outputs()]
    for index, sample in enumerate(samples):
        feeds = _feeds(model, sample, session)
        try:
            results = session.run(None, feeds)
        except Exception as error:  # onnxruntime's errors have no other base class
            return f"sample {index} raises {error}"
        if is_random:
            repeats = all(map(np.array_equal, results, session.run(None, feeds)))
            return "the model draws random numbers, and the graph does not" if repeats else None
        actual = dict(zip(ports, results, strict=True))
        expected = _outputs(model, sample)
        partners = as_a_user([name for name, _ in expected], ports)
        for position, ((_, ours), port) in enumerate(zip(expected, partners, strict=True)):
            if port is None or not _agree(ours, actual[port], tolerance):
                return f"output {position} differs on sample {index}"
    return None


def as_a_user(ours: Sequence[str | None], theirs: Sequence[str]) -> list[str | None]:
    """Return the file's name for each of ours: the same name where there is one, else the next in order."""
    spare = (name for name in theirs if name not in ours)
    return [name if name in theirs else next(spare, None) for name in ours]


def _split(sample: Sample) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(sample, Mapping):
        return (), dict(sample)
    return sample, {}


def _feeds(
    model: torch.nn.Module, sample: Sample, session: onnxruntime.InferenceSession
) -> dict[str, np.ndarray]:
    args, kwargs = _split(sample)
    tensors = _named_tensors(inspect.signature(model.forward).bind(*args, **kwargs).arguments)
    ports = as_a_user([name for name, _ in tensors], [port.name for port in session.get_inputs()])
    return {port: array for port, (_, array) in zip(ports, tensors, strict=True) if port}


def _outputs(model: torch.nn.Module, sample: Sample) -> list[tuple[str | None, np.ndarray]]:
    args, kwargs = _split(copy.deepcopy(sample))
    with torch.no_grad():
        result = model(*args, **kwargs)
    return _named_tensors(result if isinstance(result, Mapping) else {None: result})


def _named_tensors(values: Mapping[Any, Any]) -> list[tuple[str | None, np.ndarray]]:
    """List the tensors in order. One that lies deeper than a key has no name."""
    found = []
    for name, value in values.items():
        for leaf in tree_leaves(value):
            if isinstance(leaf, torch.Tensor):
                found.append((name if leaf is value else None, leaf.detach().numpy().copy()))
    return found


def _is_random(model: torch.nn.Module, sample: Sample) -> bool:
    before = torch.get_rng_state()
    _outputs(copy.deepcopy(model), sample)
    return not torch.equal(before, torch.get_rng_state())


def _agree(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> bool:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    # A median, so that a mask's -1e9 hides nothing beside it.
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    usual = np.median(sizes) if sizes.size else 0.0
    return np.allclose(actual, expected, rtol=tolerance, atol=tolerance * usual, equal_nan=True)
