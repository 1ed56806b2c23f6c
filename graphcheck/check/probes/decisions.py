"""Ordinary values on which the model decides otherwise than on the sample, and so takes its other branch."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch

from graphcheck.check.probes import varying
from graphcheck.check.probes.probe import Allowance, Probe, replacing, work_of
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Tape, Value, span

_MOST_DRAWS = 32  # a branch that one input in ten takes stays hidden in 3% of models


def turning(
    tape: Tape, fixed: Collection[str], allowance: Allowance, generator: torch.Generator, *, in_range: bool
) -> Iterator[Probe]:
    """Yield inputs that turn a decision. Each draw replays only the steps that lead to the decisions."""
    free = [v for v in tape.inputs if v.name not in fixed and not v.opaque and varying.is_loose(v.data)]
    unturned = [value for value in _decisions(tape) if set(free).intersection(span([value], ())[1])]
    if not unturned or not allowance.searched(work_of(span(unturned, ())[0])):
        return
    on_sample = dict(zip(unturned, map(_outcome, Replay().get_all(unturned)), strict=True))

    for _ in range(_MOST_DRAWS):
        if not unturned or not allowance.searched(work_of(span(unturned, ())[0])):
            return
        drawn = {value: varying.redrawn(value.data, generator, in_range=in_range) for value in free}
        results = Replay({value: tensor.clone for value, tensor in drawn.items()}).get_all(unturned)
        outcomes = dict(zip(unturned, map(_outcome, results), strict=True))
        turned = [value for value in unturned if outcomes[value] not in (None, on_sample[value])]
        if turned:
            unturned = [value for value in unturned if value not in turned]
            yield Probe(_name(turned[0]), replacing({value.name: tensor for value, tensor in drawn.items()}))


def _decisions(tape: Tape) -> list[Value]:
    """Return the single truth values that the inputs set, and the numbers that Python reads."""
    found = []
    for step in tape.steps:
        if step.name == "local_scalar_dense":
            found += step.inputs
        elif not step.moves:
            found += [value for value in step.outputs if value.dtype == torch.bool and value.size == 1]
    return [value for value in dict.fromkeys(found) if value.dynamic and not value.dtype.is_complex]


def _outcome(result: torch.Tensor | None) -> bool | None:
    """What Python compares a number with is not on the tape, so its sign stands for that."""
    return None if result is None or result.numel() != 1 else bool(result > 0)


def _name(decision: Value) -> str:
    module = decision.step.site.module if decision.step else ""
    return f"values on which {module or 'the model'} decides otherwise"
