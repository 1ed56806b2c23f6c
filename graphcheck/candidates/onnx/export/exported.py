"""What an export gives back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

# Makes the captured program or traced module, as a function of the model's own arguments. That takes time,
# and is needed only to find the stage of a fault.
Capture = Callable[[], Callable[..., Any]]


@dataclasses.dataclass(frozen=True)
class Exported:
    """An ONNX file, and what it was made from."""

    path: Path
    exporter: str  # "dynamo" or "legacy"
    input_paths: dict[str, str]  # ONNX input name -> path in `named_inputs`
    captured: Capture
    cached: bool = False
    notices: list[str] = dataclasses.field(default_factory=list)
