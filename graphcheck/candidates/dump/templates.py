"""Describes the reference's tensors as the patterns by which a dump of bare files is read."""

from __future__ import annotations

from typing import Any

from graphcheck.dumps.qnn import arranging
from graphcheck.dumps.qnn.arranging import Template
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Tape, Value
from graphcheck.tensors.metrics import is_exact


def of(tape: Tape) -> list[Template]:
    """Return a template for each input and result that a device may have dumped, in execution order.

    The tape is run once more, since it keeps nothing of its views, and a device dumps those too.
    """
    templates = []
    for value in tape.inputs:
        if _may_be_dumped(value, value.data):
            templates.append(_template(value, value.data, role="input", modules=()))

    replay = Replay()
    for step in tape.steps:
        role = "output" if step.op == "output" else "result"
        for value, tensor in zip(step.outputs, replay.advance(step), strict=True):
            if _may_be_dumped(value, tensor):
                templates.append(_template(value, tensor, role=role, modules=(step.site.module,)))
    return templates


def _may_be_dumped(value: Value, tensor: Any) -> bool:
    """Say whether a value is a plain tensor that has elements and depends on the inputs."""
    return tensor is not None and value.dynamic and value.size > 0 and not value.opaque


def _template(value: Value, tensor: Any, *, role: str, modules: tuple[str, ...]) -> Template:
    array = sampling.plain(tensor)
    return Template(value.name, array.shape, is_exact(array.dtype), arranging.sample(array), role, modules)
