"""Looks at the layers of an observed sample: each failing output gets a cause, and each cause a severity."""

from __future__ import annotations

import dataclasses
import functools
import math

from graphcheck import progress
from graphcheck.align import blame, hidden
from graphcheck.align.alignment import adopted_outputs
from graphcheck.align.blame import Cause
from graphcheck.check import deployed, unexplained
from graphcheck.check.examination import Examination
from graphcheck.check.judge import TIGHT, Judge
from graphcheck.reference.tape import span
from graphcheck.tensors.trace import Trace


def examine(seen: Examination) -> Examination:
    """Add the layers and the causes. A dump comes with its alignment, which is what showed its outputs."""
    if seen.alignment is None:
        progress.step(f"comparing layers on {seen.case.label}")
        trace = seen.candidate.trace(seen.case)
        seen = _paired_again(seen, trace)
        written = seen.align(trace, as_written=True)
        seen = seen.but(written=written, alignment=written, causes=written.causes)
        if seen.refusal:
            first, *others = seen.causes or [hidden.refused(written.shadow, seen.refusal)]
            # Before a node that refuses its operands, their wrong shapes are one story.
            others = [cause for cause in others if not (trace.failed and cause.finding.kind == "shape")]
            return _weighed(
                seen.but(causes=(dataclasses.replace(first, only_deployed=not trace.failed), *others))
            )
        seen = _after_overflow(deployed.follow(calibrated(seen), trace.results()))
    return accounted(seen)


def accounted(seen: Examination) -> Examination:
    """Give each failing output of an aligned sample its cause."""
    return _weighed(_misnamed(unexplained.explain(seen)))


def calibrated(seen: Examination) -> Examination:
    """Give a measured limit to each output that is over its floor, unless a fault plainly spoils it."""
    doubted = [p for p in seen.failing if p in seen.pairs and seen.outputs[p].kind == "value"]
    doubted = [p for p in doubted if not (seen.causes and seen.outputs[p].error > TIGHT)]
    return seen.adding(outputs={p: seen.judge.judge(p, seen.deployed[seen.pairs[p]].read()) for p in doubted})


def _after_overflow(seen: Examination) -> Examination:
    """An overflow that the provider seems to avoid is harmless only if the outputs show no trace of it."""
    if not any(cause.harmless for cause in seen.causes):
        return seen
    tolerance = dataclasses.replace(seen.tolerance, overflows=True)
    seen = seen.but(tolerance=tolerance, judge=Judge(seen.case, tolerance))
    passed = [p for p in seen.pairs if seen.outputs[p].passed and seen.outputs[p].kind == "value"]
    return seen.adding(outputs={p: seen.judge.judge(p, seen.deployed[seen.pairs[p]].read()) for p in passed})


def _paired_again(seen: Examination, trace: Trace) -> Examination:
    """After a gross fault, values cannot tell nameless outputs of one size apart; adopted values can."""
    tape = seen.case.tape
    sides = [math.prod(output.shape) for output in seen.deployed.values()], [r.size for r in tape.results]
    alike = any(len(set(sizes)) < len(sizes) for sizes in sides)
    spoiled = any(seen.outputs[p].kind == "value" and seen.outputs[p].error > TIGHT for p in seen.failing)
    if not (seen.onnx.source.foreign and alike and spoiled) or seen.cached:
        return seen
    again = seen.but(pairing=seen.paired(adopted_outputs(tape, trace, seen.tolerance)))
    drawn = {p: output for p, output in seen.outputs.items() if output.kind == "distribution"}
    kept = all(again.pairs.get(position) == seen.pairs[position] for position in drawn)
    return again.but(outputs=again.judged(seen.deployed, calibrate=False) | drawn) if kept else seen


def _misnamed(seen: Examination) -> Examination:
    """Whoever asks for an output by its name gets other values, however right the layers are."""
    if not (misnamed := seen.pairing.misnamed):
        return seen
    names = {position: seen.case.tape.outputs[position].name for position in misnamed}
    held = (f"the model's {names[p]} is the graph's {seen.pairs.get(p, 'nowhere')}" for p in misnamed)
    detail = f"the output names contradict the values: {', '.join(held)}"
    wrong = {
        p: seen.judge.judge(p, seen.deployed[name].read(), calibrate=False) for p, name in misnamed.items()
    }
    outputs = {
        p: dataclasses.replace(o, passed=False, kind="interface", detail=detail) for p, o in wrong.items()
    }
    # The order of a cache is the work of the modules that fill it.
    made = [seen.case.tape.outputs[p] for p in misnamed if misnamed[p] in seen.onnx.cache]
    steps = [step for value in made for step in span([value], ())[0][-2:-1]]
    cause = Cause(blame.finding_at(steps, "interface", math.inf, 0.0, detail))
    if len(made) == len(misnamed):
        if {*made} <= {value for other in seen.causes for value in unexplained.reach(seen, other)}:
            return seen.adding(outputs=outputs)
        cause = functools.reduce(Cause.with_twin, (dataclasses.replace(cause, value=value) for value in made))
    return seen.but(causes=(cause, *seen.causes)).adding(outputs=outputs)


def _weighed(seen: Examination) -> Examination:
    """A fault is a warning only where every output that it reaches was shown to be unharmed."""
    case, tolerance = seen.case, seen.tolerance

    def unharmed(position: int) -> bool:
        output = seen.outputs[position]
        tight = output.limit is not None and (tolerance.fixed or output.limit <= TIGHT)
        return output.passed and tight and not (tolerance.budgeted or seen.says_nothing(position))

    # A dump's one input shows too little to clear any fault.
    proven = {case.tape.outputs[p] for p in seen.outputs if unharmed(p) and seen.candidate.runs}
    unproven = {case.tape.outputs[p] for p in seen.outputs or range(len(case.tape.outputs))} - proven

    def weighed(cause: Cause) -> Cause:
        # Healthy runtimes differ on a degenerate input; a graph that refuses a probe does so loudly; and a
        # budget is for inputs like those that the file was made for.
        lenient = case.degenerate or (case.probe and (seen.refusal or cause.finding.kind == "budget"))
        sure = cause.value is None or cause.training or not proven
        harmful = (sure or unproven & unexplained.reach(seen, cause)) and not (lenient or cause.harmless)
        provider = cause.finding.provider or seen.candidate.provider
        return cause.but(
            severity="error" if harmful else "warning",
            sample=case.index,
            probe=case.probe,
            provider=provider,
            step=case.step,
            file=case.file,
        )

    return seen.but(causes=tuple(map(weighed, seen.causes)))
