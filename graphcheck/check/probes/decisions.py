"""Ordinary values on which the model decides otherwise than on the sample, and so takes its other branch.

A decision is a single truth value that the inputs set, or a number that Python reads. Many inputs are tried,
each by replaying only the steps that lead to the decisions. One that turns a decision becomes a probe. The
way from the sample to that input is then bisected, which gives a probe on either side of the threshold.

A number that Python reads is compared with another that no step shows. So the inputs that make it least and
greatest are tried too, as are the tokens that the reader's code names. They are probes if the model computes
otherwise on them.

The invariant: a decision that has been turned is not looked at again, so it gives three probes at most.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator

import torch

from graphcheck.check.probes import constants, contents, varying
from graphcheck.check.probes.aiming.hazards import hazards_of
from graphcheck.check.probes.allowance import Allowance, work_of
from graphcheck.check.probes.bisection import Bisection
from graphcheck.check.probes.probe import Probe, TapeInputs, replacing_on_tape, replay_on
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.reference.model import Case
from graphcheck.reference.tape import Site, Step, Tape, Value, span

_MOST_DRAWS = 32  # a branch that one input in ten takes stays hidden in 3% of models
_MOST_EXTREMES = 4  # each costs a run; those of many readings are mostly the same few inputs
_HALVINGS = 8  # shows a threshold that is off by 1% of the way between two inputs, and stays far from ties


def probes(
    runner: ProbeRunner, allowance: Allowance, generator: torch.Generator, *, in_range: bool
) -> Iterator[Probe]:
    """Yield inputs that turn a decision. At low precision they must stay `in_range` of the sample's."""
    tape = runner.first.tape
    unturned = _decisions_of(tape)
    steps, roots = span(unturned, ())
    work = work_of(steps)
    measurements = [value for value in roots if value in tape.inputs and value.name in runner.measurements]
    tries = itertools.chain(
        _with_sought_tokens(steps, runner.fixed),
        _without_padding(tape, runner.fixed),
        _drawn(measurements, generator, in_range=in_range),
    )

    on_sample = None
    for inputs in tries:
        if not unturned or not allowance.pay_for_search(work):
            return
        if on_sample is None:
            on_sample = _outcomes(unturned, {})
        outcomes = _outcomes(unturned, inputs)
        turned = [decision for decision in unturned if outcomes[decision] not in (None, on_sample[decision])]
        if not turned:
            continue

        unturned = [decision for decision in unturned if decision not in turned]
        yield Probe(f"values on which {_module_of(turned[0])} decides otherwise", replacing_on_tape(inputs))
        for decision in turned:
            if _has_an_edge(decision, inputs) and not in_range:  # low precision blurs the edge
                yield from _beside_the_edge(decision, inputs, allowance, on_sample=on_sample[decision])


def _decisions_of(tape: Tape) -> list[Value]:
    """Return the single truth values that the inputs set, and the numbers that Python reads."""
    decisions = []
    for step in tape.steps:
        if step.name == "local_scalar_dense":
            decisions += step.inputs
        elif not step.moves:
            decisions += [value for value in step.outputs if value.dtype == torch.bool and value.size == 1]
    return [value for value in dict.fromkeys(decisions) if value.dynamic and not value.dtype.is_complex]


def _outcomes(decisions: list[Value], inputs: TapeInputs) -> dict[Value, bool | None]:
    """Return how each decision comes out on these inputs; None for one that cannot be replayed.

    What Python compares a number with is not on the tape, so the number's sign stands for that.
    """
    replay = replay_on(inputs)
    outcomes: dict[Value, bool | None] = {}
    for decision, result in zip(decisions, replay.get_all(decisions), strict=True):
        if result is None or result.numel() != 1:
            outcomes[decision] = None
        else:
            outcomes[decision] = bool(result > 0)
    return outcomes


def _module_of(decision: Value) -> str:
    if decision.step and decision.step.site.module:
        return decision.step.site.module
    return "the model"


# Numbers that Python reads.


def by_python(
    runner: ProbeRunner, allowance: Allowance, generator: torch.Generator, *, in_range: bool
) -> Iterator[Case]:
    """Yield cases on which Python reads other numbers, and the model computes otherwise."""
    tape = runner.first.tape
    readings = [value for value in tape.read_by_python if _is_of_numbers(value)]
    # An integer may be a size, and another size is no other choice.
    with_arguments = all(value.dtype.is_floating_point for value in readings)
    extremes = _at_extremes(runner, readings, allowance, generator, in_range=in_range)
    for inputs in itertools.chain(extremes, _with_named_tokens(runner, readings, allowance)):
        if hazards_of(tape, inputs).has_huge_count:
            continue
        case = runner.run_quick(
            Probe("values on which the model decides otherwise", replacing_on_tape(inputs))
        )
        if case is not None and _computations(case.tape, with_arguments) != _computations(
            tape, with_arguments
        ):
            yield case


def _is_of_numbers(value: Value) -> bool:
    is_plain_float = value.dtype.is_floating_point and not value.opaque
    return value.size > 0 and (is_plain_float or contents.holds_integers(value))


def _with_named_tokens(
    runner: ProbeRunner, readings: list[Value], allowance: Allowance
) -> Iterator[TapeInputs]:
    """Yield tokens of which one is a number in the code of the module that reads them as a list."""
    tape = runner.first.tape
    for reading in readings:
        tokens = before_any_view(reading)
        if not _are_free_tokens(tokens, runner.fixed):
            continue
        numbers = constants.of_module(runner.reference.subject.module, tape.read_by_python[reading].module)
        for number in numbers:
            is_a_token = isinstance(number, int) and 0 <= number <= torch.iinfo(tokens.dtype).max
            if is_a_token and allowance.buy_probe(work_of(tape.steps)):
                yield from _with_token(tokens, number)


def _at_extremes(
    runner: ProbeRunner,
    readings: list[Value],
    allowance: Allowance,
    generator: torch.Generator,
    *,
    in_range: bool,
) -> list[TapeInputs]:
    """Return measurements that take the readings as far as ordinary inputs do."""
    steps, roots = span(readings, ())
    free = [value for value in runner.first.tape.inputs if value.name in runner.measurements]
    measurements = [value for value in free if value in roots or value in readings]
    tries = _drawn(measurements, generator, in_range=in_range)
    if not in_range and measurements and all(varying.has_both_signs(value.data) for value in measurements):
        tries = itertools.chain(tries, [{value: value.data * -max(varying.GAINS) for value in measurements}])
    return _extremes(readings, tries, allowance, work=work_of(steps))


def _extremes(
    readings: list[Value], tries: Iterator[TapeInputs], allowance: Allowance, *, work: int
) -> list[TapeInputs]:
    """Return those of the tries on which one of the readings is greatest, least or nearest to zero."""
    furthest: dict[tuple[Value, str], tuple[float, TapeInputs]] = {}
    for inputs in tries:
        if not allowance.pay_for_search(work):
            break
        results = replay_on(inputs).get_all(readings)
        for reading, result in zip(readings, results, strict=True):
            if result is None or not result.numel():
                continue
            result = result.double()
            reaches = {"greatest": result.max(), "least": -result.min(), "quietest": -result.abs().max()}
            for way, reach in reaches.items():
                best, _ = furthest.get((reading, way), (-math.inf, None))
                if best < float(reach) < math.inf:
                    furthest[reading, way] = float(reach), inputs
    distinct = {id(inputs): inputs for _, inputs in furthest.values()}
    return list(distinct.values())[:_MOST_EXTREMES]


def _computations(tape: Tape, with_arguments: bool) -> set[tuple[Site, str]]:
    """Return what a run computed: each op with its line, and perhaps with its plain arguments."""
    computing = [step for step in tape.steps if not step.moves]
    return {(step.site, repr(step.call) if with_arguments else step.op) for step in computing}


# The inputs that are tried.


def _with_sought_tokens(steps: list[Step], fixed: Collection[str]) -> Iterator[TapeInputs]:
    """Yield tokens of which one is a number that the model looks for among them, such as an end of text."""
    for step in steps:
        if step.name not in ("eq", "ne"):
            continue
        tokens = before_any_view(step.inputs[0])
        if _are_free_tokens(tokens, fixed):
            for number in constants.of_call(step):
                yield from _with_token(tokens, number)


def _without_padding(tape: Tape, fixed: Collection[str]) -> Iterator[TapeInputs]:
    """Yield masks that hide nothing, where Python asks about one. Either value may stand for padding."""
    asked = [value for values in tape.asked.values() for value in values]
    _, roots = span(asked, ())
    for mask in tape.inputs:
        if mask.name in fixed or mask not in roots or not contents.may_be_mask(mask.data):
            continue
        low, high = mask.data.min(), mask.data.max()
        if low != high:
            yield {mask: torch.full_like(mask.data, high.item())}
            yield {mask: torch.full_like(mask.data, low.item())}


def _are_free_tokens(value: Value, fixed: Collection[str]) -> bool:
    is_a_free_input = value.dynamic and value.step is None and value.name not in fixed
    return is_a_free_input and contents.holds_integers(value) and not contents.may_be_mask(value.data)


def _with_token(tokens: Value, number: float) -> Iterator[TapeInputs]:
    for place in (tokens.size // 2, -1):
        changed = tokens.data.flatten().clone()
        changed[place] = number
        yield {tokens: changed.view(tokens.shape)}


def before_any_view(value: Value) -> Value:
    """Return the value of which this one is only a view or a copy."""
    while value.step and value.step.moves and value.step.inputs:
        value = value.step.inputs[0]
    return value


def _drawn(measurements: list[Value], generator: torch.Generator, *, in_range: bool) -> Iterator[TapeInputs]:
    """Yield draws like the sample, and then what users give too: silence, and data in another unit."""
    if not measurements:
        return
    for _ in range(_MOST_DRAWS):
        yield {value: varying.redrawn(value.data, generator, in_range=in_range) for value in measurements}
    if not in_range:
        for gain in (0, *varying.GAINS):
            yield {value: value.data * gain for value in measurements}


# The edge at which a decision turns.


def _has_an_edge(decision: Value, inputs: TapeInputs) -> bool:
    """Say whether the decision turns at some input between the sample and these.

    Between tokens or masks there is no input, and the edge towards silence is silence itself.
    """
    are_draws = all(tensor.is_floating_point() and bool(tensor.any()) for tensor in inputs.values())
    return are_draws and decision.dtype == torch.bool and not any(map(contents.may_be_mask, inputs.values()))


def _beside_the_edge(
    decision: Value, turning: TapeInputs, allowance: Allowance, *, on_sample: bool | None
) -> Iterator[Probe]:
    """Yield an input just before the decision turns, and one just after. Another threshold fails one."""
    steps, _ = span([decision], ())
    work = work_of(steps)
    bisection = Bisection(start={value: value.data for value in turning}, end=turning)
    for _ in range(_HALVINGS):
        if not allowance.pay_for_search(work):
            return
        outcome = _outcomes([decision], bisection.middle())[decision]
        bisection.halve(changed_at_middle=outcome != on_sample)

    module = _module_of(decision)
    yield Probe(f"values just before {module} decides otherwise", replacing_on_tape(bisection.just_before()))
    yield Probe(f"values just after {module} decides otherwise", replacing_on_tape(bisection.just_after()))
