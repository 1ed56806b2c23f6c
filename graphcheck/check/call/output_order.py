"""Whoever asks for an output by its name or its place must get its values, whatever the layers show."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import C, Examination
from graphcheck.interface.binding import interface_fault
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.crossed_state import maker_of
from graphcheck.interface.names import is_nameless, matching
from graphcheck.interface.pairing import UNRELATED
from graphcheck.interface.ports import Interface, Origin


def checked(seen: Examination[C]) -> Examination[C]:
    """Return the call with a cause, where the outputs have other names or places than the model's."""
    if not isinstance(seen.candidate, Runnable):
        return seen
    interface = seen.candidate.interface
    if seen.pairing.misnamed:
        return _with_misnamed(seen, interface.noun)
    if interface.origin is Origin.CONVERTED or seen.cached:
        return seen
    detail = _dropped(seen, interface.noun) or _reordered(seen, interface.noun)
    seen = seen.adding(notices=list(_guessed(seen, interface)))
    return seen.led_by(interface_fault(detail)) if detail else seen


def _guessed(seen: Examination, interface: Interface) -> Iterator[str]:
    """Yield each pair of outputs that nothing but their being left over speaks for."""
    if len(seen.pairs) < 2:  # a lone output can be meant for no other
        return
    for position in seen.failing:
        own = seen.case.tape.outputs[position].name
        name = seen.pairs.get(position, "")
        both_are_named = name in interface.named_outputs and not is_nameless(own)
        have_other_names = both_are_named and not matching([own], [name])
        if have_other_names and seen.outputs[position].error >= UNRELATED:
            yield (
                f"The {interface.noun}'s {name} was taken for the model's {own}, as both were left over. "
                f"If it is meant to be something else, add --skip-output {own}."
            )


def _dropped(seen: Examination, noun: str) -> str | None:
    """Describe a missing output that has no name. A user unpacks such results in turn, and is misled."""
    tape = seen.case.tape
    for position, value in enumerate(tape.outputs):
        is_left_out = position not in seen.outputs and position not in seen.skip and value not in tape.numbers
        if is_left_out and is_nameless(value.name):
            place = value.name.removeprefix("output ")
            return (
                f"the {noun} lacks the model's {value.name}, which has only its place to be known by; "
                f"if that is meant, add --skip-output {place}"
            )
    return None


def _reordered(seen: Examination, noun: str) -> str | None:
    """Describe nameless outputs that come in another order."""
    if not seen.pairing.reordered:
        return None
    their_order = list(seen.deployed)
    outputs = seen.case.tape.outputs
    places = []
    for position, name in seen.pairs.items():
        own = outputs[position].name
        places.append(f"the model's {own} is the {noun}'s output {their_order.index(name)} ({name!r})")

    if len(seen.pairs) < len(their_order):
        advice = (
            f"Make the model return the {noun}'s other outputs too, in its order, or move those to the end"
        )
    else:
        advice = "Export them in the model's order"
    return (
        f"no names pair the outputs, so a caller who takes them by their places gets the wrong tensor: "
        f"{', '.join(places)}, counting from 0. {advice}; or have the model return a dict, and give the "
        f"{noun}'s outputs its keys as names"
    )


def _with_misnamed(seen: Examination[C], noun: str) -> Examination[C]:
    """Return the call with each output that bears another's name marked wrong, and with the cause of that."""
    misnamed = seen.pairing.misnamed
    values = seen.case.tape.outputs
    places = []
    for position in misnamed:
        places.append(
            f"the model's {values[position].name} is the {noun}'s {seen.pairs.get(position, 'nowhere')}"
        )
    detail = f"the output names contradict the values: {', '.join(places)}"

    for position, name in misnamed.items():
        by_name = seen.gauge.measure(position, seen.deployed[name].read(), calibrate=False)
        wrong = dataclasses.replace(by_name, passed=False, excuse=None, kind="interface", detail=detail)
        seen = seen.adding(outputs={position: wrong})

    # The order of a cache is the work of the modules that fill it.
    assert isinstance(seen.candidate, Runnable)
    caches = [values[position] for position, name in misnamed.items() if name in seen.candidate.cache]
    steps = [step for value in caches for step in maker_of(value)]
    cause = Cause(blame.finding_at(steps, "interface", math.inf, 0.0, detail))
    if len(caches) < len(misnamed):
        return seen.led_by(cause)

    spoiled = {value for other in seen.causes for value in seen.reach(other)}
    if spoiled.issuperset(caches):  # a known fault explains why their values are others
        return seen
    at_each_cache = [dataclasses.replace(cause, value=value) for value in caches]
    return seen.led_by(functools.reduce(Cause.with_twin, at_each_cache))
