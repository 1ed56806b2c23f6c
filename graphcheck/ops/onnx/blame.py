"""Finds which calls of a pack the exporter fails on, which saves most of a bisection."""

from __future__ import annotations

import contextlib
import functools
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from graphcheck.candidates.onnx.export import patches
from graphcheck.errors import GraphcheckError, first_line
from graphcheck.ops.pack import STEP_PREFIX

_STEP = re.compile(rf"{STEP_PREFIX}(\d+)")


class Untranslated(BaseException):
    """Why calls of a pack have no translation, by position. No handler in the exporter may catch it."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


@contextlib.contextmanager
def translating_on() -> Iterator[None]:
    """Let the exporter go on after a node that it cannot translate, and raise for all of them at the end."""
    reasons: dict[int, str] = {}

    def tolerant(translate: Any, model: Any, node: torch.fx.Node, *args: Any, **kwargs: Any) -> None:
        position = _position(node)
        try:
            if position not in reasons:
                translate(model, node, *args, **kwargs)
        except Exception as error:
            if position is None:
                raise
            reasons[position] = _reason(node, error)

    try:
        with patches.node_translation(lambda translate: functools.partial(tolerant, translate)):
            yield
    except GraphcheckError:  # the outputs of a call that was left out are missing
        if not reasons:
            raise
    if reasons:
        raise Untranslated(reasons)


def explain(error: GraphcheckError) -> tuple[int | None, str]:
    """Return the position of the call that an export failed on, where its traceback tells, and the reason."""
    chain = _chain(error)
    for frame, _ in (step for cause in chain for step in traceback.walk_tb(cause.__traceback__)):
        node = frame.f_locals.get("n") if frame.f_code.co_name == "run_node" else None
        if isinstance(node, torch.fx.Node) and _position(node) is not None:
            return _position(node), _reason(node, error)
    return None, first_line(chain[-1]) if chain[1:] else error.cause


def _chain(error: BaseException) -> list[BaseException]:
    return [error, *_chain(error.__cause__)] if error.__cause__ else [error]


def _reason(node: torch.fx.Node, error: BaseException) -> str:
    last = _chain(error)[-1]
    if type(last).__name__ != "DispatchError":
        return f"exporting {node.target} raised {first_line(last)}"
    return f"no ONNX translation of {node.target}" + " for complex numbers" * ("complex-valued" in str(last))


def _position(node: torch.fx.Node) -> int | None:
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return next((int(match[1]) for path in paths if (match := _STEP.fullmatch(path))), None)
