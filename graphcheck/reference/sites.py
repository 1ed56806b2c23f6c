"""Knows which module and which source line is running."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphcheck.reference.tape import Site

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_MODULES = os.path.join(_TORCH, "nn", "modules") + os.sep
_PLUMBING = tuple(os.path.join(_TORCH_MODULES, name) for name in ("module.py", "container.py"))
_INTERPRETER = os.path.join(_TORCH, "fx", "interpreter.py")
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAME = re.compile(r'File "(.+)", line (\d+)')


class Sites:
    """The module stack of a running model."""

    def __init__(self, model: torch.nn.Module, prefix: str = "") -> None:
        self._names = {id(module): name for name, module in model.named_modules(prefix=prefix)}
        self._thread = threading.get_ident()
        self._stack: list[tuple[str, int]] = []  # a module, and the caller's mark from when it began

    def current(self) -> Site:
        """Return the innermost module, and the innermost line that is not torch's, or else torch.nn's."""
        module = self._stack[-1][0] if self._stack else ""
        fallback = Site(module)
        frame: Any = sys._getframe(1)
        while frame and frame.f_code.co_name != "_run_reference":
            file = frame.f_code.co_filename
            if file == _INTERPRETER and frame.f_code.co_name == "run_node":  # a saved exported program
                return Site(module, *place_in(frame.f_locals["n"].meta.get("stack_trace") or ""))
            if not file.startswith((_TORCH, _OURS, "<frozen", "<eval_with_key")):
                return Site(module, file, frame.f_lineno)
            if file.startswith(_TORCH_MODULES) and file not in _PLUMBING and not fallback.file:
                fallback = Site(module, file, frame.f_lineno)
            frame = frame.f_back
        return fallback

    @contextlib.contextmanager
    def following(
        self, mark: Callable[[], int], left: Callable[[Any, str, int, Any], None]
    ) -> Iterator[None]:
        """Keep the stack, and call `left(module, name, mark at entry, output)` as each module returns.

        The hooks are global, so the user's modules are not touched.
        """

        def ours(module: torch.nn.Module) -> bool:
            return id(module) in self._names and threading.get_ident() == self._thread

        def enter(module: torch.nn.Module, _: Any) -> None:
            if ours(module):
                self._stack.append((self._names[id(module)], mark()))

        def leave(module: torch.nn.Module, _: Any, output: Any) -> None:
            if ours(module):
                left(module, *self._stack[-1], output)
                self._stack.pop()

        hooks = torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
        ):
            yield


def place_in(stack_trace: str) -> tuple[str | None, int]:
    """Return the innermost file and line of a recorded stack trace, preferring those outside torch."""
    frames = _FRAME.findall(stack_trace)
    own = [frame for frame in frames if "/torch/" not in frame[0].replace("\\", "/")] or frames
    return (own[-1][0], int(own[-1][1])) if own else (None, 0)
