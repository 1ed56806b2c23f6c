"""The versions that a result depends on."""

from __future__ import annotations

import importlib.metadata
import platform
import sys

from graphcheck._version import __version__

_LIBRARIES = ("torch", "onnx", "transformers", "timm", "torchvision")


def environment(runtime: str | None = None, dynamo: bool = False) -> dict[str, str]:
    """Name those of the libraries that this process has used, and the `runtime` of the worker."""
    versions = {"graphcheck": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    versions |= {"onnxscript": importlib.metadata.version("onnxscript")} if dynamo else {}
    return versions | ({"onnxruntime": runtime} if runtime else {})
