"""What a run leaves behind: tensors in a file, and plain data that says what they are."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from graphcheck.results import Place
from graphcheck.runtime import tensor_files
from graphcheck.runtime.tensor_files import TensorFile
from graphcheck.tensors.convert import to_numpy
from graphcheck.tensors.trace import Op


@dataclass(eq=False)
class Tap:
    """One tensor of a run. It becomes a `Traced` in the process that asked for it."""

    name: str
    role: str = "result"
    values: TensorFile | None = None  # none for a parameter, which the module itself holds
    dtype: torch.dtype | None = None  # of a parameter, as the module runs
    op: str = ""
    node: str = ""
    kind: Op = Op.OTHER
    parents: list[int] | None = None  # positions among the taps; None where they are not known
    place: Place | None = None
    varies: bool = True  # it depends on an input or on a random draw


@dataclass
class Taps:
    """All tensors of one run."""

    taps: list[Tap] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    failed: str | None = None  # the node at which the module raised

    def add(self, tap: Tap) -> int:
        """Append a tensor, and return its position."""
        self.taps.append(tap)
        return len(self.taps) - 1


class TensorStore:
    """A new file, to which tensors are appended."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{uuid.uuid4().hex}.out"

    def __enter__(self) -> Self:
        self._file = self._path.open("wb")
        return self

    def __exit__(self, *_: Any) -> None:
        self._file.close()

    def save(self, tensor: torch.Tensor) -> TensorFile:
        """Copy a tensor from its device, as the numbers that it stands for."""
        if hasattr(tensor, "__tensor_flatten__"):
            tensor = tensor.dequantize()
        return tensor_files.append(to_numpy(tensor), self._file)
