"""Knows which module and which source line is running."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from graphcheck.loading import construction
from graphcheck.reference.tape import Site

_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_MODULES = os.path.join(_TORCH, "nn", "modules") + os.sep
_PLUMBING = tuple(os.path.join(_TORCH_MODULES, name) for name in ("module.py", "container.py"))
_INTERPRETER = os.path.join(_TORCH, "fx", "interpreter.py")
_TORCHVISION_OPS = os.sep + os.path.join("torchvision", "ops") + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_ATTRIBUTE = re.compile(r"\.([A-Za-z_]\w*)")
_FRAME = re.compile(r'File "(.+)", line (\d+)')


@dataclass
class _Call:
    """A module that is running."""

    module: torch.nn.Module
    path: str
    first_path: str
    mark: int  # the caller's, from when it began
    called: Counter[str] = field(default_factory=Counter)  # the shared modules inside it, by first path


class Sites:
    """The module stack of a running model."""

    def __init__(self, model: torch.nn.Module, prefix: str = "") -> None:
        self._paths: dict[int, list[str]] = {}  # a shared module has several
        for path, module in _every_path(model, prefix, ()):
            self._paths.setdefault(id(module), []).append(path)
        self._thread = threading.get_ident()
        self._stack: list[_Call] = []

    def first_path(self, module: torch.nn.Module) -> str:
        """Return the path under which `named_modules()` lists a module."""
        return self._paths[id(module)][0]

    def current(self) -> Site:
        """Return the innermost module, and the innermost line that is not torch's, or else torch.nn's."""
        file, line = _running_line()
        in_torch = file is not None and file.startswith(_TORCH)
        if not self._stack:
            return Site("", file, line, in_torch=in_torch)
        call = self._stack[-1]
        built_at = self._built_at() if in_torch else None
        return Site(call.path, file, line, call.first_path, in_torch=in_torch, built_at=built_at)

    def _built_at(self) -> tuple[str, int] | None:
        """Return the line that built the running module; for a copy, that of the nearest one around it."""
        for call in reversed(self._stack):
            line = construction.line_of(call.module)
            if line is not None:
                return line
        return None

    def _path_taken(self, module: torch.nn.Module) -> str:
        """Return the path through which a module is being called.

        It lies in the innermost running module that holds one, and as near to that as can be. Of several
        such, the calling line may name one; else they take turns, as a container's members do.
        """
        paths = self._paths[id(module)]
        for caller in reversed(self._stack) if len(paths) > 1 else ():
            inside = [path for path in paths if not caller.path or path.startswith(f"{caller.path}.")]
            if not inside:
                continue
            depth = min(path.count(".") for path in inside)
            nearest = [path for path in inside if path.count(".") == depth]
            likeliest = _named_by_line(nearest) or nearest
            turn = caller.called[paths[0]]
            caller.called[paths[0]] += 1
            return likeliest[turn % len(likeliest)]
        return paths[0]

    @contextlib.contextmanager
    def following(
        self, mark: Callable[[], int], left: Callable[[Any, str, int, Any], None]
    ) -> Iterator[None]:
        """Keep the stack, and call `left(module, name, mark at entry, output)` as each module returns.

        The hooks are global, so the user's modules are not touched.
        """

        def ours(module: torch.nn.Module) -> bool:
            return id(module) in self._paths and threading.get_ident() == self._thread

        def enter(module: torch.nn.Module, _: Any) -> None:
            if ours(module):
                self._stack.append(_Call(module, self._path_taken(module), self.first_path(module), mark()))

        def leave(module: torch.nn.Module, _: Any, output: Any) -> None:
            if ours(module):
                left(module, self._stack[-1].path, self._stack[-1].mark, output)
                self._stack.pop()

        hooks = torch.nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
        ):
            yield


def _every_path(
    module: torch.nn.Module, path: str, holders: tuple[torch.nn.Module, ...]
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield each module under each of its paths. torch's own walk never ends where one holds its parent."""
    yield path, module
    holders = (*holders, module)
    for name, child in module._modules.items():
        if child is not None and not any(child is holder for holder in holders):
            yield from _every_path(child, f"{path}.{name}" if path else name, holders)


def _named_by_line(paths: list[str]) -> list[str]:
    """Return the paths whose last attribute stands in the running line."""
    file, line = _running_line()
    attributes = _ATTRIBUTE.findall(linecache.getline(file, line)) if file else []
    return [path for path in paths if path.rpartition(".")[2] in attributes]


def is_the_users(file: str) -> bool:
    """Say whether a source file is neither torch's, graphcheck's nor generated."""
    return not file.startswith((_TORCH, _OURS, "<frozen", "<eval_with_key"))


def _running_line() -> tuple[str | None, int]:
    fallback: tuple[str | None, int] = (None, 0)
    frame: Any = sys._getframe(1)
    while frame and frame.f_code.co_name != "call_model":
        file = frame.f_code.co_filename
        if file == _INTERPRETER and frame.f_code.co_name == "run_node":  # a saved exported program
            return place_in(frame.f_locals["n"].meta.get("stack_trace") or "")
        # A function such as `nms` is an op to its caller, as those of `torch.nn.functional` are.
        is_a_library_op = _TORCHVISION_OPS in file and "." not in frame.f_code.co_qualname
        if is_the_users(file) and not is_a_library_op:
            return file, frame.f_lineno
        if file.startswith(_TORCH_MODULES) and file not in _PLUMBING and not fallback[0]:
            fallback = (file, frame.f_lineno)
        frame = frame.f_back
    return fallback


def place_in(stack_trace: str) -> tuple[str | None, int]:
    """Return the innermost file and line of a recorded stack trace, preferring those outside torch."""
    frames = _FRAME.findall(stack_trace)
    own = [frame for frame in frames if "/torch/" not in frame[0].replace("\\", "/")] or frames
    return (own[-1][0], int(own[-1][1])) if own else (None, 0)
