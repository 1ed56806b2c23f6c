"""Ordinary values on which the model decides otherwise than on the sample, and so takes its other branch."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator

import torch

from graphcheck.check.probes import constants, varying
from graphcheck.check.probes.probe import Allowance, Probe, is_whole, replacing, work_of
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Tape, Value, span

_MOST_DRAWS = 32  # a branch that one input in ten takes stays hidden in 3% of models
_GAINS = (0, 4, 16, 64, 256)  # up to pixels that are bytes, where the sample has fractions
_HALVINGS = 8  # shows a threshold that is off by 1% of the way between two inputs, and stays far from ties

Inputs = dict[Value, torch.Tensor]


def turning(
    runner: ProbeRunner, allowance: Allowance, generator: torch.Generator, *, in_range: bool
) -> Iterator[Probe]:
    """Yield inputs that turn a decision. Each try replays only the steps that lead to the decisions."""
    tape = runner.first.tape
    unturned = _decisions(tape)
    steps, roots = span(unturned, ())
    loose = [value for value in roots if value in tape.inputs and value.name in runner.loose]
    tries = itertools.chain(_with_named_integers(steps, runner.fixed), _drawn(loose, generator, in_range))

    on_sample = None
    for inputs in tries:
        if not unturned or not allowance.searched(work_of(steps)):
            return
        on_sample = on_sample or _outcomes(unturned, {})
        outcomes = _outcomes(unturned, inputs)
        turned = [value for value in unturned if outcomes[value] not in (None, on_sample[value])]
        if turned:
            unturned = [value for value in unturned if value not in turned]
            yield _probe(f"values on which {_place(turned[0])} decides otherwise", inputs)
        for decision in turned:
            if _has_an_edge(decision, inputs) and not in_range:  # low precision blurs it
                yield from _beside_the_edge(decision, on_sample[decision], inputs, allowance)


def _has_an_edge(decision: Value, inputs: Inputs) -> bool:
    """Between tokens there is no input, and the edge towards silence is silence itself."""
    are_draws = all(tensor.is_floating_point() and bool(tensor.any()) for tensor in inputs.values())
    return are_draws and decision.dtype == torch.bool


def _beside_the_edge(
    decision: Value, on_sample: bool | None, turned: Inputs, allowance: Allowance
) -> Iterator[Probe]:
    """Yield an input just before the decision turns, and one just after. Another threshold fails one."""

    def blend(share: float) -> Inputs:
        return {
            value: torch.lerp(value.data, other, min(max(share, 0), 1)) for value, other in turned.items()
        }

    work = work_of(span([decision], ())[0])
    before, after = 0.0, 1.0
    for _ in range(_HALVINGS):
        if not allowance.searched(work):
            return
        middle = (before + after) / 2
        if _outcomes([decision], blend(middle))[decision] == on_sample:
            before = middle
        else:
            after = middle

    margin = after - before  # either end may lie as near to the edge as rounding reaches
    yield _probe(f"values just before {_place(decision)} decides otherwise", blend(before - margin))
    yield _probe(f"values just after {_place(decision)} decides otherwise", blend(after + margin))


def _probe(name: str, inputs: Inputs) -> Probe:
    return Probe(name, replacing({value.name: tensor for value, tensor in inputs.items()}))


def _drawn(loose: list[Value], generator: torch.Generator, in_range: bool) -> Iterator[Inputs]:
    """Yield draws like the sample, and then what users give too: silence, and data in another unit."""
    for _ in range(_MOST_DRAWS if loose else 0):
        yield {value: varying.redrawn(value.data, generator, in_range=in_range) for value in loose}
    if loose and not in_range:
        for gain in _GAINS:
            yield {value: value.data * gain for value in loose}


def _with_named_integers(steps: list[Step], fixed: Collection[str]) -> Iterator[Inputs]:
    """Yield tokens of which one is a number that the model looks for among them, such as an end of text."""
    for step in steps:
        if step.name not in ("eq", "ne"):
            continue
        tokens = step.inputs[0]
        while tokens.step and tokens.step.moves and tokens.step.inputs:
            tokens = tokens.step.inputs[0]
        is_a_free_input = tokens.dynamic and tokens.step is None and tokens.name not in fixed
        if not (is_a_free_input and is_whole(tokens)) or varying.is_two_valued(tokens.data):
            continue
        for number in constants.of_call(step):
            for place in (tokens.size // 2, -1):
                changed = tokens.data.flatten().clone()
                changed[place] = number
                yield {tokens: changed.view(tokens.shape)}


def _decisions(tape: Tape) -> list[Value]:
    """Return the single truth values that the inputs set, and the numbers that Python reads."""
    found = []
    for step in tape.steps:
        if step.name == "local_scalar_dense":
            found += step.inputs
        elif not step.moves:
            found += [value for value in step.outputs if value.dtype == torch.bool and value.size == 1]
    return [value for value in dict.fromkeys(found) if value.dynamic and not value.dtype.is_complex]


def _outcomes(decisions: list[Value], inputs: Inputs) -> dict[Value, bool | None]:
    """What Python compares a number with is not on the tape, so its sign stands for that."""
    results = Replay({value: tensor.clone for value, tensor in inputs.items()}).get_all(decisions)
    return {
        value: None if result is None or result.numel() != 1 else bool(result > 0)
        for value, result in zip(decisions, results, strict=True)
    }


def _place(decision: Value) -> str:
    return (decision.step.site.module if decision.step else "") or "the model"
