"""Reports a call that has another value for a Python number than the one that the candidate holds fixed."""

from __future__ import annotations

import dataclasses

from graphcheck.check.call.examination import C, Examination
from graphcheck.interface.binding import interface_fault
from graphcheck.interface.candidate import Runnable


def checked(seen: Examination[C]) -> Examination[C]:
    """Return the call with that said on its first fault, or as a fault, whatever it does to the outputs."""
    paths = tuple(seen.other_numbers)
    if not paths or not isinstance(seen.candidate, Runnable):
        return seen
    here, first = seen.case.inputs, seen.candidate.frozen
    values = [f"{path} is {here[path]} here and {first[path]} in the first sample" for path in paths]
    detail = (
        f"{', and '.join(values)}, and the {seen.candidate.interface.noun} has no input for a Python number: "
        "pass it as a tensor"
    )

    causes = list(seen.causes)
    for index, cause in enumerate(causes):
        if not cause.meant:
            causes[index] = dataclasses.replace(cause.adding(detail), frozen=paths)
            return seen.but(causes=tuple(causes))
    return seen.led_by(dataclasses.replace(interface_fault(detail), frozen=paths))
