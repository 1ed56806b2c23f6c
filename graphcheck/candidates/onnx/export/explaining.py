"""Finds the op, module and source line in an exporter's exception.

Neither exporter puts them in the exception itself. But the node that it was working on is still a local
variable in the traceback, and a node remembers where it came from.
"""

from __future__ import annotations

import dataclasses
import linecache
import re
from pathlib import Path
from typing import Any

import torch

from graphcheck.errors import ExportError, GraphcheckError, first_line
from graphcheck.loading import failures, guard, sources, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Subject

_OTHER_EXPORTER = {"dynamo": "legacy", "legacy": "dynamo"}
_LONGEST_REASON = 300  # characters; an exporter's message may go on to print a whole graph
_NODE_VARIABLES = ("n", "node")  # what the exporters call the node that they work on
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_FX_STACK_LINE = re.compile(r'File "([^"]+)", line (\d+), in .*\n\s*(.*)')
_LEGACY_STACK_LINE = re.compile(r"^(.+)\((\d+)\): ", re.MULTILINE)
_LEGACY_OP = re.compile(r"(?:operator|namespace::op_name) '?(\w+)::(\w+)")

_Causes = list[BaseException]  # an exception, then its cause, and so on


@dataclasses.dataclass
class _FailingStep:
    """What is known of the step that an exporter failed on."""

    op: str | None = None
    module: str | None = None  # its path; "" is the model itself
    line: str = ""  # of the user's code, as it is appended to a message

    def describe(self, model: str) -> str:
        """Return the words that follow "cannot export"."""
        if self.module is None:
            return f"{self.op} of {model}" if self.op else model
        where = f"in module '{self.module}'" if self.module else "in the model's own forward"
        return f"{self.op} {where} of {model}" if self.op else f"{model}, failing {where}"


def explain(error: BaseException, subject: Subject, exporter: str, seed: int) -> GraphcheckError:
    """Return the error to show. The inputs are at fault if eager PyTorch rejects them too."""
    sample = trees.copy_sample(subject.samples[0])
    causes = list(failures.causes(error))
    step = _from_fx_node(causes) or _from_legacy_node(causes) or _from_message(causes[-1])
    try:
        with quiet(), guard.preserved(subject.module, seed):
            subject.module(*sample.args, **sample.kwargs)
    except Exception as eager_error:
        return failures.forward_failed(subject, subject.samples[0], eager_error)
    if step.module is None:
        step.module = failures.innermost_module(causes, subject.module)
    if not step.line:
        step.line = failures.innermost_users_line(causes)
    reason = _COLOURS.sub("", first_line(causes[-1], _LONGEST_REASON))
    other = _OTHER_EXPORTER[exporter]
    return ExportError(
        f"The {exporter} exporter cannot export {step.describe(subject.name)}: {reason}{step.line}",
        f"try --exporter {other} or another --opset, or rewrite that step; --debug shows more.",
    )


def _nodes_in_frames(causes: _Causes, kind: type) -> list[Any]:
    """Return the nodes of a type that the tracebacks hold as local variables, outermost first."""
    nodes = []
    for frame in failures.frames_of(causes):
        for name in _NODE_VARIABLES:
            value = frame.f_locals.get(name)
            if type(value) is kind:
                nodes.append(value)
    return nodes


def _quoted_line(file: str, number: str, code: str) -> str:
    return f"\n  {Path(file).name}:{number}: {code}"


def _from_fx_node(causes: _Causes) -> _FailingStep | None:
    """Return the step that the dynamo exporter could not translate, if that is how it failed."""
    if type(causes[0]).__name__ != "ConversionError":
        return None
    calls = [node for node in _nodes_in_frames(causes, torch.fx.Node) if node.op == "call_function"]
    if not calls:
        return None
    node = calls[0]
    step = _FailingStep(op=_name_of_fx_op(node))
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


def _from_legacy_node(causes: _Causes) -> _FailingStep | None:
    """Return the step that the legacy exporter could not translate, if that is how it failed."""
    nodes = _nodes_in_frames(causes, torch._C.Node)
    if not nodes:
        return None
    node = nodes[0]
    step = _FailingStep(op=node.kind().replace("::", "."), module=_module_of_scope(node.scopeName()))
    for file, number in _LEGACY_STACK_LINE.findall(node.sourceRange()):  # the innermost comes first
        if sources.is_users(file):
            step.line = _quoted_line(file, number, linecache.getline(file, int(number)).strip())
            break
    return step


def _from_message(error: BaseException) -> _FailingStep:
    """Return a step of which at most the op is known, from the words of the legacy exporter."""
    match = _LEGACY_OP.search(str(error))
    return _FailingStep(op=f"{match[1]}.{match[2]}" if match else None)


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
