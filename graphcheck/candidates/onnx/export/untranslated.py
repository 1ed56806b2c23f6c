"""Lets an exporter go on past an op that it cannot translate, so that one run names all such ops.

The op stays in the graph as torch has it, so that later ones have their operands. That graph is never used.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from graphcheck.candidates.onnx.export import failing_steps, patches
from graphcheck.candidates.onnx.export.failing_steps import FailingStep


class RefusedStep(NamedTuple):
    """A step without a translation, and what the exporter raised for it."""

    step: FailingStep
    error: Exception


class UntranslatedSteps(Exception):
    """The steps that an exporter could not translate, in the order of the graph."""

    def __init__(self, refused: list[RefusedStep]) -> None:
        super().__init__(f"{len(refused)} steps have no translation")
        self.refused = refused


@contextlib.contextmanager
def collecting(exporter: str) -> Iterator[None]:
    """Raise `UntranslatedSteps` at the end of a block in which the exporter refused any step."""
    refused: list[RefusedStep] = []
    if exporter == "dynamo":
        patch = patches.node_translation(lambda original: functools.partial(_past_fx_node, refused, original))
    else:
        patch = patches.legacy_node_translation(
            lambda original: functools.partial(_past_legacy_node, refused, original)
        )
    try:
        with patch:
            yield
    except Exception:
        if not refused:  # otherwise this is only what those steps led to
            raise
    if refused:
        raise UntranslatedSteps(refused) from refused[0].error


def _past_fx_node(
    refused: list[RefusedStep],
    translate: Callable[..., None],
    model: Any,
    node: torch.fx.Node,
    values: dict[str, Any],
    **keywords: Any,
) -> None:
    """Translate a node for the dynamo exporter, or note its refusal."""
    graph = keywords["graph_like"]
    try:
        translate(model, node, values, **keywords)
    except Exception as error:
        from torch.onnx._internal.exporter._core import _handle_call_function_node as keep_as_it_is

        refused.append(RefusedStep(failing_steps.of_fx_node(node), error))
        keep_as_it_is(graph, node, values)

    is_the_last_node = graph is model.graph and node.next.op == "output"
    if refused and is_the_last_node:  # or the exporter would optimize and write that graph
        raise UntranslatedSteps(refused)


def _past_legacy_node(
    refused: list[RefusedStep], translate: Callable[..., Any], graph: Any, block: Any, node: Any, *rest: Any
) -> Any:
    """Translate a node for the legacy exporter, or note its refusal. None tells it to keep the node."""
    try:
        return translate(graph, block, node, *rest)
    except Exception as error:
        refused.append(RefusedStep(failing_steps.of_legacy_node(node), error))
        return None
