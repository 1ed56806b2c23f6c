"""How a MODEL, and a file of its options, is spelled. Imports no torch."""

from __future__ import annotations

import os
from pathlib import Path

from graphcheck.files import StrPath

HUBS = ("hf", "timm", "torchvision")


def file_of(spec: str) -> tuple[Path | None, str | None]:
    """Return the file of a MODEL, or None for one from a hub or a module, and the `Name` after its colon."""
    before, colon, name = spec.rpartition(":")
    if colon and spec.partition(":")[0] in HUBS:
        return None, None
    if before.lower().endswith(".py"):
        return Path(before), name or None
    return (None, name) if module_of(spec) else (Path(spec), None)


def module_of(spec: str) -> str | None:
    """Return the module of `package.module:Name`."""
    module, _, name = spec.partition(":")
    dotted = all(part.isidentifier() for part in f"{module}.{name}".split("."))
    is_other = module in HUBS or module.lower().endswith(".py") or os.path.exists(spec)
    return module if dotted and not is_other else None


def on_hub(path: StrPath) -> bool:
    """Say whether `--onnx` names something on the Hugging Face hub."""
    return os.fspath(path).startswith("hf:")


def weights_of(spec: StrPath) -> tuple[Path, str | None]:
    """Return the file or folder of `--weights FILE` or `FILE:KEY`, and the key."""
    file, _, key = os.fspath(spec).rpartition(":")
    if key and os.path.exists(file) and not os.path.exists(spec):
        return Path(file), key
    return Path(spec), None
