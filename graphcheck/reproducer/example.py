"""What a reproducer shows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graphcheck.runtime.client import Worker
from graphcheck.tensors.metrics import as_real

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class OwnScript:
    """How a reproducer runs the file of another runtime than onnxruntime."""

    title: str  # of that runtime
    source: str  # of a module that has `run(path, tensor, feeds, device, plain)`
    folder: Path  # with the files that it reads
    arguments: tuple[str, str, str | None, bool]  # those of `run` but the feeds; the path is a name there
    # The reference's shape, and its axes in the order in which the result has them; None if it has no such.
    arrangement: tuple[tuple[int, ...], tuple[int, ...] | None] | None
    versions: Mapping[str, str]


@dataclass
class Example:
    """Something to run, and what PyTorch makes of the same inputs."""

    expected: np.ndarray
    limit: float
    model: onnx.ModelProto | None = None
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    actual: np.ndarray | None = None  # a dump's own result
    opt_level: str = "none"
    output: int | None = 0  # the position of the one that shows it; None where a `Judge` reads them all
    worker: Worker | None = None  # whose provider runs the graph; None for recorded values
    dynamo: bool = False  # the version of onnxscript matters
    own_script: OwnScript | None = None


def storable(array: np.ndarray) -> np.ndarray:
    """Return an array that numpy alone can load: bfloat16 and the like become float32."""
    return array if array.dtype.isbuiltin == 1 else as_real(array)
