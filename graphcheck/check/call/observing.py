"""Runs a candidate as deployed on one sample, and measures its outputs. No layer is looked at yet."""

from __future__ import annotations

import dataclasses
import math

from graphcheck.candidates import Candidate
from graphcheck.candidates.onnx.candidate import OnnxCandidate
from graphcheck.check.call.examination import Examination, Refusal
from graphcheck.errors import GraphcheckError, KernelCrash, ProviderCrash, ProviderError
from graphcheck.interface.matching import Misfit
from graphcheck.options import Options, is_skipped
from graphcheck.outputs import draws
from graphcheck.outputs.expectation import Expectation
from graphcheck.outputs.gauge import Gauge
from graphcheck.reference.model import Case
from graphcheck.results import Gap, Output
from graphcheck.runtime.providers import CPU
from graphcheck.verdict.excuses import TIGHT


def begin(case: Case, candidate: Candidate, options: Options, *, shallow: bool = False) -> Examination:
    """Return an examination that has seen nothing yet."""
    tolerance = candidate.tolerance(options, case)
    if case.probe:  # the user's budget is for the user's samples
        tolerance = dataclasses.replace(tolerance, max_error=None, uncalibrated=case.quick)
    gauge = Gauge(Expectation(case, tolerance), single_operator=shallow)

    skip = {p for p, value in enumerate(case.tape.outputs) if is_skipped(value.name, options.skip_output)}
    gaps = list(case.gaps)
    for name, kind in case.tape.unread.items():
        if not is_skipped(name, options.skip_output):
            gaps.append(Gap(name, f"it is a {kind}, whose contents graphcheck cannot list"))
    return Examination(case, candidate, options, gauge, skip, gaps=tuple(gaps))


def observe(case: Case, candidate: OnnxCandidate, options: Options, *, shallow: bool = False) -> Examination:
    """Run the untapped graph, and measure its outputs. A `shallow` caller makes its own random draws."""
    seen = begin(case, candidate, options, shallow=shallow)
    try:
        seen = seen.but(deployed=candidate.outputs(case))
    except (Misfit, ProviderError) as error:
        if shallow or not is_refusal(
            error, candidate, has_run=bool(case.index or case.step), probe=case.probe
        ):
            raise
        return seen.but(refusal=Refusal(error.cause, traceable=not isinstance(error, Misfit | ProviderCrash)))

    seen = seen.but(pairing=seen.paired())
    seen = seen.but(outputs=seen.measured(seen.deployed, calibrate=shallow))
    if case.quick:
        seen = seen.adding(outputs=_undrawn(seen))
    elif not shallow:
        drawn = draws.judged(case, candidate.repeat, seen.pairs, seen.outputs, seen.tolerance)
        seen = seen.adding(outputs=drawn)
    return seen.adding(outputs=_lacking(seen))


def is_refusal(
    error: GraphcheckError, candidate: OnnxCandidate, *, has_run: bool, probe: str | None = None
) -> bool:
    """Say whether an error on some input shows the graph to be wrong, and not the check to be impossible."""
    if isinstance(error, ProviderCrash):  # memory or a device may fail whatever the graph is
        return isinstance(error, KernelCrash) and probe is not None
    if has_run or probe is not None:
        return True
    # On the first sample, other inputs mean another model's file, and a vendor's provider may lack a kernel.
    is_loaded_on_the_cpu = candidate.provider == CPU and candidate.target.unloaded is None
    return isinstance(error, ProviderError) and is_loaded_on_the_cpu


def _undrawn(seen: Examination) -> dict[int, Output]:
    """Leave a quick probe's random outputs to its layers: a draw may set their shape, and many are slow."""
    found = {}
    for position, output in seen.outputs.items():
        if seen.case.tape.outputs[position].random and output.kind == "shape":
            found[position] = Output(output.name, output.sample, math.inf, None, True, "distribution")
    return found


def _lacking(seen: Examination) -> dict[int, Output]:
    """Somebody's file may leave an output out on purpose; an export may not, and none may lack all."""
    tape = seen.case.tape
    missing = [
        position
        for position, value in enumerate(tape.outputs)
        if position not in seen.pairs and position not in seen.skip and value not in tape.numbers
    ]
    if seen.pairs and not (missing and seen.onnx.source.exported):
        return {}
    position = missing[0] if missing else 0
    name = tape.outputs[position].name
    detail = f"the graph has {len(seen.deployed)} outputs, none of which is {name}"
    return {position: Output(name, seen.case.index, math.inf, 0.0, False, "shape", detail)}


def calibrated(seen: Examination) -> Examination:
    """Give a measured limit to each output that is over its floor, unless a fault plainly spoils it."""
    measured = {}
    for position in seen.failing:
        output = seen.outputs[position]
        plainly_spoiled = bool(seen.causes) and output.error > TIGHT
        if position in seen.pairs and output.kind == "value" and not plainly_spoiled:
            measured[position] = seen.gauge.measure(position, seen.actual(position))
    return seen.adding(outputs=measured)
