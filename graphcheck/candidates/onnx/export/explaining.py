"""Says why an export failed, with the op, module and source line of each step that it failed on.

Neither exporter puts them in its exception. `untranslated` notes the steps that have no translation. For any
other failure, the node that the exporter was working on may still be a local variable in the traceback.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from graphcheck.candidates.onnx.export import failing_steps
from graphcheck.candidates.onnx.export.failing_steps import FailingStep
from graphcheck.candidates.onnx.export.untranslated import RefusedStep, UntranslatedSteps
from graphcheck.errors import ExportError, GraphcheckError, first_line
from graphcheck.loading import failures, guard, trees
from graphcheck.loading.quiet import quiet
from graphcheck.loading.subject import Subject

_OTHER_EXPORTER = {"dynamo": "legacy", "legacy": "dynamo"}
_LONGEST_REASON = 300  # characters; an exporter's message may go on to print a whole graph
_NODE_VARIABLES = ("n", "node")  # what the exporters call the node that they work on
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_LEGACY_OP = re.compile(r"(?:operator|namespace::op_name) '?(\w+)::(\w+)")

_Causes = list[BaseException]  # an exception, then its cause, and so on


def explain(error: BaseException, subject: Subject, exporter: str, seed: int) -> GraphcheckError:
    """Return the error to show. The inputs are at fault if eager PyTorch rejects them too."""
    sample = trees.copy_sample(subject.samples[0])
    try:
        with quiet(), guard.preserved(subject.module, seed):
            subject.module(*sample.args, **sample.kwargs)
    except Exception as eager_error:
        return failures.forward_failed(subject, subject.samples[0], eager_error)

    # A zoo's baseline knows a failure by its first line, so that line speaks of the first step alone.
    step = _first_step(error, subject)
    cause = (
        f"The {exporter} exporter cannot export {step.describe(subject.name)}: {_reason(error)}{step.line}"
    )
    others = _of_other_ops(error.refused) if isinstance(error, UntranslatedSteps) else []
    if others:
        cause += f"\nIn all, {1 + len(others)} ops do not export. The others:"
        cause += "".join(f"\n- {_listed(refusal)}" for refusal in others)
    steps = "those steps" if others else "that step"
    other_exporter = _OTHER_EXPORTER[exporter]
    return ExportError(
        cause, f"try --exporter {other_exporter} or another --opset, or rewrite {steps}; --debug shows more."
    )


def _of_other_ops(refused: list[RefusedStep]) -> list[RefusedStep]:
    """Return the first step of each op but the first. The blocks of a model repeat the same few ops."""
    first_by_op: dict[str | None, RefusedStep] = {}
    for refusal in refused:
        first_by_op.setdefault(refusal.step.op, refusal)
    return list(first_by_op.values())[1:]


def _listed(refusal: RefusedStep) -> str:
    step = refusal.step
    where = f" {step.place}" if step.place else ""
    return f"{step.op}{where}: {_reason(refusal.error)}{step.line}"


def _reason(error: BaseException) -> str:
    *_, deepest = failures.causes(error)
    return _COLOURS.sub("", first_line(deepest, _LONGEST_REASON))


def _first_step(error: BaseException, subject: Subject) -> FailingStep:
    """Return all that can be found out about the first step that the export failed on."""
    causes = list(failures.causes(error))
    if isinstance(error, UntranslatedSteps):
        step = error.refused[0].step
    else:
        step = _from_fx_node(causes) or _from_legacy_node(causes) or _from_message(causes[-1])
    if step.module is None:
        step.module = failures.innermost_module(causes, subject.module)
    if not step.line:
        step.line = failures.innermost_users_line(causes)
    return step


def _nodes_in_frames(causes: _Causes, kind: type) -> list[Any]:
    """Return the nodes of a type that the tracebacks hold as local variables, outermost first."""
    nodes = []
    for frame in failures.frames_of(causes):
        for name in _NODE_VARIABLES:
            value = frame.f_locals.get(name)
            if type(value) is kind:
                nodes.append(value)
    return nodes


def _from_fx_node(causes: _Causes) -> FailingStep | None:
    """Return the step that the dynamo exporter could not translate, if that is how it failed."""
    if type(causes[0]).__name__ != "ConversionError":
        return None
    calls = [node for node in _nodes_in_frames(causes, torch.fx.Node) if node.op == "call_function"]
    return failing_steps.of_fx_node(calls[0]) if calls else None


def _from_legacy_node(causes: _Causes) -> FailingStep | None:
    """Return the step that the legacy exporter could not translate, if that is how it failed."""
    nodes = _nodes_in_frames(causes, torch._C.Node)
    return failing_steps.of_legacy_node(nodes[0]) if nodes else None


def _from_message(error: BaseException) -> FailingStep:
    """Return a step of which at most the op is known, from the words of the legacy exporter."""
    match = _LEGACY_OP.search(str(error))
    return FailingStep(op=f"{match[1]}.{match[2]}" if match else None)
