"""Finds the op, module and source line in an exporter's exception."""

from __future__ import annotations

import linecache
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from graphcheck.errors import ExportError, GraphcheckError, first_line
from graphcheck.loading import failures, guard, sources, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Subject

_OTHER = {"dynamo": "legacy", "legacy": "dynamo"}
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_STACK_LINE = re.compile(r'File "([^"]+)", line (\d+), in .*\n\s*(.*)')
_LEGACY_OP = re.compile(r"(?:operator|namespace::op_name) '?(\w+)::(\w+)")


def explain(error: BaseException, subject: Subject, exporter: str, seed: int) -> GraphcheckError:
    """Return the error to show; the inputs are at fault if eager PyTorch rejects them too."""
    sample = trees.copy_sample(subject.samples[0])
    chain = list(_causes(error))
    op, module, line = _from_fx_node(chain) or _from_legacy_frames(chain)
    try:
        with quiet(), guard.preserved(subject.module, seed):
            subject.module(*sample.args, **sample.kwargs)
    except Exception as eager:
        return failures.forward_failed(subject, subject.samples[0], eager)
    if module is None:
        frames = [frame for cause in chain for frame, _ in traceback.walk_tb(cause.__traceback__)]
        module = _innermost(reversed(frames), subject.module)
    line = line or next(filter(None, map(failures.users_line, reversed(chain))), "")
    where = ""
    if module is not None:
        where = f" in module '{module}'" if module else " in the model's own forward"
    what = (
        f"{op}{where} of {subject.name}"
        if op
        else f"{subject.name}, failing{where}"
        if where
        else subject.name
    )
    reason = _COLOURS.sub("", first_line(chain[-1], 300))
    return ExportError(
        f"The {exporter} exporter cannot export {what}: {reason}{line}",
        f"try --exporter {_OTHER[exporter]} or another --opset, or rewrite that step; --debug shows more.",
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _locals(chain: list[BaseException], kind: type) -> list[Any]:
    """Return the local variables of a type in the tracebacks, outermost first."""
    frames = [frame for cause in chain for frame, _ in traceback.walk_tb(cause.__traceback__)]
    return [
        frame.f_locals[k] for frame in frames for k in ("n", "node") if type(frame.f_locals.get(k)) is kind
    ]


def _from_fx_node(chain: list[BaseException]) -> tuple[str, str | None, str] | None:
    if type(chain[0]).__name__ != "ConversionError":
        return None
    nodes = [node for node in _locals(chain, torch.fx.Node) if node.op == "call_function"]
    if not nodes:
        return None
    node = nodes[0]
    stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    lines = [m for m in _STACK_LINE.findall(node.meta.get("stack_trace") or "") if sources.is_users(m[0])]
    line = "".join(f"\n  {Path(file).name}:{number}: {code}" for file, number, code in lines[-1:])
    # A decomposition may have replaced the op that the user wrote.
    op = str(node.target).removesuffix(".default")
    written = str((node.meta.get("torch_fn") or [""])[-1]).rpartition(".")[2]
    if written and written.strip("_") not in op and written != "default":
        op = f"{op} (from {written})"
    return op, stack[-1] if stack else None, line


def _from_legacy_frames(chain: list[BaseException]) -> tuple[str | None, str | None, str]:
    nodes = _locals(chain, torch._C.Node)
    if nodes:
        lines = re.findall(r"^(.+)\((\d+)\): ", nodes[0].sourceRange(), re.MULTILINE)
        line = "".join(
            f"\n  {Path(file).name}:{number}: {linecache.getline(file, int(number)).strip()}"
            for file, number in [m for m in lines if sources.is_users(m[0])][:1]
        )
        return nodes[0].kind().replace("::", "."), _scope(nodes[0].scopeName()), line
    named = _LEGACY_OP.search(str(chain[-1]))
    return f"{named[1]}.{named[2]}" if named else None, None, ""


def _scope(scope: str) -> str | None:
    """Turn the tracer's `Model::/Block::blocks.0/Linear::fc` into `blocks.0.fc`."""
    if not scope:
        return None
    path = ""
    for name in filter(None, (part.rpartition("::")[2] for part in scope.split("/"))):
        # A child of a Sequential repeats its parent's name.
        parent, _, _ = name.rpartition(".")
        repeated = parent and f".{path}".endswith(f".{parent}")
        path = f"{path}.{name.removeprefix(parent + '.') if repeated else name}".lstrip(".")
    return path


def _innermost(frames: Iterator[FrameType], root: torch.nn.Module) -> str | None:
    names = {id(module): name for name, module in root.named_modules()}
    owners = (
        f.f_locals.get(next(iter(f.f_code.co_varnames), "")) for f in frames if f.f_code.co_name == "forward"
    )
    # While it traces, torch.export stands proxies in for submodules.
    found = (names.get(id(owner), _proxied(owner, names)) for owner in owners)
    return next((name for name in found if name is not None), None)


def _proxied(owner: Any, names: dict[int, str]) -> str | None:
    return names.get(id(owner.get_base())) if hasattr(type(owner), "get_base") else None
