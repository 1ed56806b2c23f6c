"""The versions that a result depends on."""

from __future__ import annotations

import importlib.metadata
import platform
import sys

from graphcheck._version import __version__

_LIBRARIES = ("torch", "onnx", "transformers", "timm", "torchvision")


def environment() -> dict[str, str]:
    """Return the versions of those libraries that this process has used."""
    versions = {"graphcheck": __version__, "python": platform.python_version()}
    return versions | {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}


def of_onnx(runtime: str | None, *, dynamo: bool) -> dict[str, str]:
    """Return those of the dynamo exporter, if it was used, and of the worker's onnxruntime."""
    versions = {}
    if dynamo:
        versions["onnxscript"] = importlib.metadata.version("onnxscript")
    if runtime:
        versions["onnxruntime"] = runtime
    return versions
