"""Runs a candidate as deployed on one call, and measures its outputs. No layer is looked at yet."""

from __future__ import annotations

import dataclasses
import math
from typing import TypeVar

import numpy as np

from graphcheck.check.call.examination import C, Examination, R
from graphcheck.interface import pairing
from graphcheck.interface.candidate import Candidate, Runnable
from graphcheck.interface.pairing import Pairing
from graphcheck.interface.ports import Origin
from graphcheck.options import Options, is_skipped
from graphcheck.outputs import draws
from graphcheck.outputs.expectation import Expectation
from graphcheck.outputs.gauge import Gauge
from graphcheck.reference.model import Case
from graphcheck.results import Gap, Output
from graphcheck.verdict.excuses import TIGHT

_Any = TypeVar("_Any", bound=Candidate)


def begin(case: Case, candidate: _Any, options: Options, *, shallow: bool = False) -> Examination[_Any]:
    """Return an examination that has seen nothing yet."""
    tolerance = candidate.arithmetic.tolerance(options, model_quantizes=case.quantizes)
    if case.probe:  # the user's budget is for the user's samples
        tolerance = dataclasses.replace(tolerance, max_error=None, uncalibrated=case.quick)
    gauge = Gauge(Expectation(case, tolerance), single_operator=shallow)

    skip = set()
    for position, value in enumerate(case.tape.outputs):
        if is_skipped(value.name, options.skip_output):
            skip.add(position)
    gaps = list(case.gaps)
    for name, kind in case.tape.unread.items():
        if not is_skipped(name, options.skip_output):
            gaps.append(Gap(name, f"it is a {kind}, whose contents graphcheck cannot list"))
    return Examination(case, candidate, options, gauge, skip, gaps=tuple(gaps))


def observe(case: Case, candidate: R, options: Options, *, shallow: bool = False) -> Examination[R]:
    """Return an examination of the outputs. They have their floors for limits, which `calibrated` may raise.

    A `shallow` caller will look at no layer. It gets calibrated limits at once, makes its own random draws,
    and gets any refusal as an exception.
    """
    observation = candidate.observe(case)
    seen = begin(case, candidate, options, shallow=shallow)
    seen = seen.but(observation=observation).adding(gaps=observation.gaps)
    if observation.refusal:
        has_run = bool(case.index or case.step)
        if shallow or not observation.refusal.is_a_fault(has_run=has_run, on_probe=bool(case.probe)):
            raise observation.refusal.error
        return seen

    seen = seen.but(pairing=paired(seen))
    seen = seen.but(outputs=seen.measured(seen.deployed, calibrate=shallow))
    if case.quick:
        seen = seen.adding(outputs=_shapes_left_to_the_layers(seen))
    elif not shallow:
        random = draws.judged(case, candidate.repeat, seen.pairs, seen.outputs, seen.tolerance)
        seen = seen.adding(outputs=random)
    return seen.adding(outputs=_wrongly_missing(seen))


def calibrated(seen: Examination[C]) -> Examination[C]:
    """Return it with a measured limit for each output over its floor, unless a fault plainly spoils that."""
    measured = {}
    for position in seen.failing:
        output = seen.outputs[position]
        is_plainly_spoiled = bool(seen.causes) and output.error > TIGHT
        if position in seen.pairs and output.kind == "value" and not is_plainly_spoiled:
            measured[position] = seen.gauge.measure(position, seen.actual(position))
    return seen.adding(outputs=measured)


def paired(seen: Examination[Runnable], results: list[np.ndarray] | None = None) -> Pairing:
    """Return the pairing of the deployed outputs with the reference's, or with `results` in their place."""
    interface = seen.candidate.interface
    shapes = {value.name: value.shape for value in seen.case.tape.outputs}
    known, actual = {}, {}
    for name, tensor in seen.deployed.items():
        if name in seen.candidate.cache:
            path = seen.candidate.cache[name]
            if path is None or tensor.shape != shapes.get(path):
                continue  # its form is the candidate's own business, and the next step shows if it is wrong
            known[name] = path
        actual[name] = tensor
    return pairing.pair(
        seen.case.tape,
        actual,
        interface.named_outputs,
        ordered=interface.origin is Origin.CONVERTED,
        skip=seen.skip,
        results=results,
        known=known,
        listed=interface.outputs,
    )


def _shapes_left_to_the_layers(seen: Examination) -> dict[int, Output]:
    """Return a quick probe's random outputs of another shape: a draw may set that, and many are slow."""
    outputs = {}
    for position, output in seen.outputs.items():
        if seen.case.tape.outputs[position].random and output.kind == "shape":
            outputs[position] = Output(output.name, output.sample, math.inf, None, True, "distribution")
    return outputs


def _wrongly_missing(seen: Examination[Runnable]) -> dict[int, Output]:
    """Return a failing row for the first output that the candidate had to have, and lacks.

    Somebody's file may leave an output out on purpose. A conversion made here may not, and none may lack all.
    """
    tape = seen.case.tape
    interface = seen.candidate.interface
    missing = []
    for position, value in enumerate(tape.outputs):
        if position not in seen.pairs and position not in seen.skip and value not in tape.numbers:
            missing.append(position)
    conversion_lacks_one = bool(missing) and interface.origin is Origin.CONVERTED
    if seen.pairs and not conversion_lacks_one:
        return {}

    position = missing[0] if missing else 0
    name = tape.outputs[position].name
    detail = f"the {interface.noun} has {len(seen.deployed)} outputs, none of which is {name}"
    return {position: Output(name, seen.case.index, math.inf, 0.0, False, "shape", detail)}
