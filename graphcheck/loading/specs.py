"""How a MODEL is spelled. Imports no torch."""

from __future__ import annotations

from pathlib import Path

HUBS = ("hf", "timm", "torchvision")


def file_of(spec: str) -> tuple[Path | None, str | None]:
    """Return the file of a MODEL, or None for one from a hub, and the `Name` of `model.py:Name`."""
    before, colon, name = spec.rpartition(":")
    if colon and spec.partition(":")[0] in HUBS:
        return None, None
    if before.lower().endswith(".py"):
        return Path(before), name or None
    return Path(spec), None
