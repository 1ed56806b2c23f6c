"""How a MODEL is spelled. Imports no torch."""

from __future__ import annotations

import os
from pathlib import Path

from graphcheck.files import StrPath

HUBS = ("hf", "timm", "torchvision")


def file_of(spec: str) -> tuple[Path | None, str | None]:
    """Return the file of a MODEL, or None for one from a hub, and the `Name` of `model.py:Name`."""
    before, colon, name = spec.rpartition(":")
    if colon and spec.partition(":")[0] in HUBS:
        return None, None
    if before.lower().endswith(".py"):
        return Path(before), name or None
    return Path(spec), None


def on_hub(path: StrPath) -> bool:
    """Say whether `--onnx` names something on the Hugging Face hub."""
    return os.fspath(path).startswith("hf:")
