"""Whoever asks for an output by its name or its place must get its values, whatever the layers show."""

from __future__ import annotations

import dataclasses
import functools
import math

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.interface.pairing import is_nameless
from graphcheck.reference.tape import span


def checked(seen: Examination) -> Examination:
    """Add a cause where the graph's outputs have other names or places than the model's."""
    if seen.pairing.misnamed:
        return _misnamed(seen)
    if not seen.candidate.runs or seen.onnx.source.exported or seen.cached:
        return seen
    detail = _dropped(seen) or _reordered(seen)
    if detail is None:
        return seen
    return seen.but(causes=(Cause(blame.finding_at([], "interface", math.inf, 0.0, detail)), *seen.causes))


def _dropped(seen: Examination) -> str | None:
    """Only a name can say that an output was left out. Without one, a user unpacks the results in turn."""
    tape = seen.case.tape
    for position, value in enumerate(tape.outputs):
        is_left_out = position not in seen.outputs and position not in seen.skip and value not in tape.numbers
        if is_left_out and is_nameless(value.name):
            place = value.name.removeprefix("output ")
            return (
                f"the graph lacks the model's {value.name}, which has only its place to be known by; "
                f"if that is meant, add --skip-output {place}"
            )
    return None


def _reordered(seen: Examination) -> str | None:
    if not seen.pairing.reordered:
        return None
    outputs, theirs = seen.case.tape.outputs, list(seen.deployed)
    places = [
        f"the model's {outputs[position].name} is the graph's {name}, its number {theirs.index(name)}"
        for position, name in seen.pairs.items()
    ]
    return f"no names pair the outputs, and they agree only in another order: {', '.join(places)}"


def _misnamed(seen: Examination) -> Examination:
    misnamed, values = seen.pairing.misnamed, seen.case.tape.outputs
    held = [f"the model's {values[p].name} is the graph's {seen.pairs.get(p, 'nowhere')}" for p in misnamed]
    detail = f"the output names contradict the values: {', '.join(held)}"
    for position, name in misnamed.items():
        by_name = seen.gauge.measure(position, seen.deployed[name].read(), calibrate=False)
        wrong = dataclasses.replace(by_name, passed=False, excuse=None, kind="interface", detail=detail)
        seen = seen.adding(outputs={position: wrong})

    # The order of a cache is the work of the modules that fill it.
    caches = [values[position] for position, name in misnamed.items() if name in seen.onnx.cache]
    steps = [step for value in caches for step in span([value], ())[0][-2:-1]]
    cause = Cause(blame.finding_at(steps, "interface", math.inf, 0.0, detail))
    if len(caches) == len(misnamed):
        spoiled = {value for other in seen.causes for value in seen.reach(other)}
        if spoiled.issuperset(caches):
            return seen
        cause = functools.reduce(Cause.with_twin, (dataclasses.replace(cause, value=v) for v in caches))
    return seen.but(causes=(cause, *seen.causes))
