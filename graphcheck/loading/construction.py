"""Remembers the line at which the user built each of torch's own layers.

A layer of a bare `nn.Sequential` runs with no line of the user's on the stack, so this is the one to show.
"""

from __future__ import annotations

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from graphcheck.loading import sources

_LOADER = os.path.join(os.path.dirname(__file__), "models.py")  # whoever called that built no layer
_LINES: weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, int]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """Note the layers that the block builds: as each gets its first weight, or else joins a container."""

    def on_weight(module: torch.nn.Module, _name: str, _weight: Any) -> None:
        _note(module)

    def on_child(_parent: torch.nn.Module, _name: str, child: torch.nn.Module | None) -> None:
        if child is not None:
            _note(child)

    hooks = torch.nn.modules.module
    with (
        hooks.register_module_parameter_registration_hook(on_weight),
        hooks.register_module_buffer_registration_hook(on_weight),
        hooks.register_module_module_registration_hook(on_child),
    ):
        yield


def line_of(module: torch.nn.Module) -> tuple[str, int] | None:
    """Return the file and line that built a layer, if that was noted."""
    return _LINES.get(module) if _is_torchs(module) else None


def _is_torchs(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _note(module: torch.nn.Module) -> None:
    if not _is_torchs(module) or module in _LINES:
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != _LOADER:
        if sources.owner_of(frame.f_code.co_filename) in sources.OF_THE_MODEL:
            _LINES[module] = (frame.f_code.co_filename, frame.f_lineno)
            return
        frame = frame.f_back
