"""What a reproducer shows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from graphcheck.runtime.client import Worker
from graphcheck.tensors.metrics import as_real

if TYPE_CHECKING:
    import onnx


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


def storable(array: np.ndarray) -> np.ndarray:
    """Return an array that numpy alone can load: bfloat16 and the like become float32."""
    return array if array.dtype.isbuiltin == 1 else as_real(array)
