"""The runtimes that have a converter and a file format of their own. Each is declared by a `Backend`."""

from __future__ import annotations

import functools
import os
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from graphcheck.errors import RunError, first_line
from graphcheck.files import StrPath

ENTRY_POINTS = "graphcheck.runtimes"  # the group in which other packages add theirs
BUILT_IN = {
    "openvino": "graphcheck.backends.openvino:BACKEND",
    "litert": "graphcheck.backends.litert:BACKEND",
    "executorch": "graphcheck.backends.executorch:BACKEND",
    "ncnn": "graphcheck.backends.ncnn:BACKEND",
}


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What is known of a runtime without importing it."""

    title: str  # as its makers spell it
    suffixes: tuple[str, ...]  # of its files, in lower case
    install: str  # the command that gets it
    driver: str  # "module:Class" of its `backends.driver.Driver`
    # The other files that its converter writes for a file, such as the weights.
    beside: Callable[[Path], Sequence[Path]] = lambda path: ()
    requirements: tuple[str, ...] = ()  # for pip, so that `providers install` can get it
    # What its converter takes: the result of `torch.jit.trace`, or of `torch.export.export`.
    capture: Literal["trace", "export"] | None = None
    converts_onnx: bool = False
    needs_largest_sizes: bool = False  # it plans its memory beforehand, so a dynamic axis must have an end
    # Its second set of kernels, which tells a wrong file from a wrong kernel, as in "it is right ...".
    plain_kernels: str | None = None
    plain_by_conversion: bool = False  # those are chosen when a model is converted, and not when it is loaded
    # A module that needs only the runtime and numpy, and is copied into reproducers; see `Executable.expose`.
    script: str | None = None

    @property
    def converts(self) -> bool:
        return self.capture is not None or self.converts_onnx


@functools.cache
def _declarations() -> dict[str, str]:
    from importlib.metadata import entry_points  # slow to import

    return {entry.name.lower(): entry.value for entry in entry_points(group=ENTRY_POINTS)} | BUILT_IN


def names() -> list[str]:
    """Return the name of each backend, graphcheck's own first."""
    return list(dict.fromkeys([*BUILT_IN, *_declarations()]))


def find(name: str) -> Backend | None:
    """Return the backend of this name, if there is one."""
    declaration = BUILT_IN.get(name) or _declarations().get(name)
    if declaration is None:
        return None
    advice = "repair or remove the package that registers it."
    try:
        backend = pkgutil.resolve_name(declaration)
    except Exception as error:  # another package's code
        raise RunError(f"The runtime {name} could not be imported: {first_line(error)}", advice) from error
    if not isinstance(backend, Backend):
        raise RunError(f"The runtime {name} is registered as {declaration}, which is no Backend.", advice)
    return backend


def name_for(path: StrPath) -> str | None:
    """Return the name of the backend whose files end like this one, if there is one."""
    # What is no file may be a MODEL's spelling, and no other package is imported for that.
    for name in names() if os.path.isfile(path) else BUILT_IN:
        backend = find(name)
        if backend and os.fspath(path).lower().endswith(backend.suffixes):
            return name
    return None
