"""Torch module paths, read from the names that other tools give their ops."""

from __future__ import annotations

import re

_OP = re.compile(r"[A-Z][A-Za-z0-9]*(_\d+)?(_output_\d+)?")


def from_onnx(name: str) -> tuple[str, ...]:
    """Read the legacy exporter's names, fused ones too: `/a/a.0/Conv/a/a.2/Relu` is in `a.0` and `a.2`."""
    if not name.startswith("/"):
        return ()
    modules: list[str] = []
    path: list[str] = []
    for part in name[1:].split("/"):
        if _OP.fullmatch(part):
            modules.append(".".join(path))
            path = []
        elif path and part.startswith(f"{path[-1]}."):  # a numbered child repeats its parent's name
            path[-1] = part
        else:
            path.append(part)
    return tuple(dict.fromkeys(modules))


def from_mindspore(name: str) -> tuple[str, ...]:
    """Read a scope as file names spell it: `Default_a-SequentialCell_0-Conv2d_Conv2D-op0` is in `a.0`."""
    if not name.startswith("Default_"):
        return ()
    # Between two hyphens stand a class, an underscore, and the next attribute.
    return (".".join(piece.lstrip("_").partition("_")[2] for piece in name.split("-")[:-2]),)
