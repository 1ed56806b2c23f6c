"""A loaded MODEL: what every later step works on."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Sample:
    """The arguments of one call; tensors may be nested in tuples, dicts, dataclasses and KV caches."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class Subject:
    """The reference model with its inputs."""

    name: str  # as the user spelled it
    samples: list[Sample]  # the first is the one exported
    module: Any = None  # a torch.nn.Module; None for `model.onnx`
    program: Any = None  # the ExportedProgram of `model.pt2`; `module` is then its `module()`
    onnx: Path | None = None  # the reference file of `model.onnx`; samples are then kwargs by input name
    export_options: dict[str, Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
