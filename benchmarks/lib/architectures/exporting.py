"""Exports a model in float32, and measures files by plain runs of onnxruntime beside eager torch."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import plain
import torch
from plain import Sample
from torch import nn
from torch.utils._pytree import tree_leaves

from architectures.running import Unusable, call, tensors_in
from architectures.samples import BATCH

_LEGACY_OPSET = 18
_MASKED = 1e30  # a value from here up stands for infinity, as a mask's does


class Positional(nn.Module):
    """The wrapper that users write where an exporter refuses keywords, or what the model returns."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        keywords = dict(zip(self.names, inputs, strict=True))
        return tuple(tensors_in(self.model(**keywords)))


@dataclass(frozen=True)
class Export:
    """A float32 file that gives its model's outputs on the sample."""

    model: nn.Module  # as it was exported, so perhaps in a wrapper
    sample: Sample
    path: Path
    feeds: dict[str, np.ndarray]
    outputs: list[np.ndarray]  # the file's

    def distance_to(self, other: Path) -> float:
        """Return how far the worst output of another file is from this one's."""
        return distance(self.outputs, plain.open_session(other).run(None, self.feeds))


def export(model: nn.Module, sample: Sample, exporter: str, path: Path) -> Export:
    """Write the model's file and return it, or raise `Unusable` if a plain run does not confirm it."""
    if isinstance(sample, dict) and (exporter == "legacy" or not _returns_only_tensors(model, sample)):
        model = Positional(model, list(sample)).eval()
        sample = tuple(sample.values())
    inputs = _named_inputs(model, sample)

    options = {"dynamo": True}
    if exporter == "legacy":  # a dynamic batch costs this exporter no time
        axes = {name: {0: "batch"} for name, tensor in inputs.items() if len(tensor) == BATCH}
        options = {
            "dynamo": False,
            "opset_version": _LEGACY_OPSET,
            "input_names": list(inputs),
            "dynamic_axes": axes,
        }
    path.write_bytes(plain.export(model, sample, **options))

    session = plain.open_session(path)
    ports = plain.as_a_user(list(inputs), [port.name for port in session.get_inputs()])
    feeds = {port: tensor.numpy() for port, tensor in zip(ports, inputs.values(), strict=True) if port}
    outputs = session.run(None, feeds)

    expected = [tensor.numpy() for tensor in tensors_in(call(model, copy.deepcopy(sample)))]
    if any(np.isnan(output).any() for output in expected):
        raise Unusable("the model's own outputs hold NaN")
    error = distance(expected, outputs)
    if error > plain.TOLERANCE:
        raise Unusable(f"the float32 file is {error:.2g} off")
    return Export(model, sample, path, feeds, outputs)


def distance(expected: Sequence[np.ndarray], actual: Sequence[np.ndarray]) -> float:
    """Return the relative error of the worst output: in L2 or at its worst element, whichever is larger."""
    if len(expected) != len(actual):
        return math.inf
    return max(map(_relative_error, expected, actual))


def _relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    if expected.shape != actual.shape:
        return math.inf
    expected = expected.astype(np.float64).ravel()
    actual = actual.astype(np.float64).ravel()
    is_usual = np.abs(expected) < _MASKED
    if (is_usual != (np.abs(actual) < _MASKED)).any():
        return math.inf
    expected = expected[is_usual]
    gap = actual[is_usual] - expected
    if not gap.any():
        return 0.0
    if not expected.any():
        return math.inf
    in_l2 = np.linalg.norm(gap) / np.linalg.norm(expected)
    at_worst = np.abs(gap).max() / np.abs(expected).max()
    return float(max(in_l2, at_worst))


def _returns_only_tensors(model: nn.Module, sample: Sample) -> bool:
    return all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in tree_leaves(call(model, sample)))


def _named_inputs(model: nn.Module, sample: Sample) -> dict[str, torch.Tensor]:
    if isinstance(sample, dict):
        return sample
    if isinstance(model, Positional):
        return dict(zip(model.names, sample, strict=True))
    return {f"input_{position}": tensor for position, tensor in enumerate(sample)}
