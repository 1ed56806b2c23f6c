"""Reads the op, module and source line off a node of either exporter, which remembers where it came from."""

from __future__ import annotations

import dataclasses
import linecache
import re
from pathlib import Path
from typing import Any

from graphcheck.loading import sources

_FX_STACK_LINE = re.compile(r'File "([^"]+)", line (\d+), in .*\n\s*(.*)')
_LEGACY_STACK_LINE = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)


@dataclasses.dataclass
class FailingStep:
    """What is known of the step that an exporter failed on."""

    op: str | None = None
    module: str | None = None  # its path; "" is the model itself
    line: str = ""  # of the user's code, as it is appended to a message

    @property
    def place(self) -> str:
        """Its module, as in "in module 'fc'"; empty if that is not known."""
        if self.module is None:
            return ""
        return f"in module '{self.module}'" if self.module else "in the model's own forward"

    def describe(self, model: str) -> str:
        """Return the words that follow "cannot export"."""
        if not self.place:
            return f"{self.op} of {model}" if self.op else model
        return f"{self.op} {self.place} of {model}" if self.op else f"{model}, failing {self.place}"


def of_fx_node(node: Any) -> FailingStep:
    """Return the step of a node that the dynamo exporter works on."""
    step = FailingStep(op=_name_of_fx_op(node))
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    if modules:
        step.module = modules[-1]
    for file, number, code in reversed(_FX_STACK_LINE.findall(node.meta.get("stack_trace") or "")):
        if sources.is_users(file):
            step.line = _quoted_line(file, number, code)
            break
    return step


def _name_of_fx_op(node: Any) -> str:
    """Return a node's op, and also the one that the user wrote if a decomposition has replaced that."""
    op = str(node.target).removesuffix(".default")
    torch_function = node.meta.get("torch_fn") or [""]
    written = str(torch_function[-1]).rpartition(".")[2]
    if written in ("", "default") or written.strip("_") in op:
        return op
    return f"{op} (from {written})"


def of_legacy_node(node: Any) -> FailingStep:
    """Return the step of a node that the legacy exporter works on."""
    step = FailingStep(op=node.kind().replace("::", "."), module=_module_of_scope(node.scopeName()))
    for file, number in _LEGACY_STACK_LINE.findall(node.sourceRange()):  # the innermost comes first
        if sources.is_users(file):
            step.line = _quoted_line(file, number, linecache.getline(file, int(number)).strip())
            break
    return step


def _quoted_line(file: str, number: str, code: str) -> str:
    return f"\n  {Path(file).name}:{number}: {code}"


def _module_of_scope(scope: str) -> str | None:
    """Turn the tracer's `Model::/Block::blocks.0/Linear::fc` into `blocks.0.fc`."""
    if not scope:
        return None
    path = ""
    for part in scope.split("/"):
        name = part.rpartition("::")[2]
        if not name:
            continue
        # A child of a Sequential repeats its parent's name.
        parent = name.rpartition(".")[0]
        if parent and f".{path}".endswith(f".{parent}"):
            name = name.removeprefix(f"{parent}.")
        path = f"{path}.{name}".lstrip(".")
    return path
