"""The reference's tensors, as the patterns by which a dump of bare files is read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphcheck.dumps.qnn import arranging
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Tape, Value
from graphcheck.tensors.metrics import is_exact


def of(tape: Tape) -> Iterator[arranging.Template]:
    """Run the tape once more, since it keeps nothing of its views, and a device dumps those too."""
    for value in tape.inputs:
        yield from _template(value, value.data, "input", ())
    replay = Replay()
    for step in tape.steps:
        role = "output" if step.op == "output" else "result"
        for value, tensor in zip(step.outputs, replay.advance(step), strict=True):
            yield from _template(value, tensor, role, (step.site.module,))


def _template(value: Value, tensor: Any, role: str, modules: tuple[str, ...]) -> Iterator[arranging.Template]:
    if tensor is not None and value.dynamic and value.size and not value.opaque:
        array = sampling.plain(tensor)
        sample = arranging.sample(array)
        yield arranging.Template(value.name, array.shape, is_exact(array.dtype), sample, role, modules)
