"""Looks at the layers of an observed sample: each failing output gets a cause, and each cause a severity."""

from __future__ import annotations

import dataclasses
import math

from graphcheck import progress
from graphcheck.align import blame
from graphcheck.align.alignment import adopted_outputs
from graphcheck.align.blame import Cause, hidden
from graphcheck.check.call import acceptance, output_order, tap_shift, unexplained
from graphcheck.check.call.examination import Examination, Refusal
from graphcheck.check.call.observing import calibrated
from graphcheck.check.schedules import frozen_inputs
from graphcheck.errors import ProviderError
from graphcheck.reference.tape import Value
from graphcheck.results import Gap
from graphcheck.tensors.trace import Trace
from graphcheck.verdict.excuses import TIGHT
from graphcheck.verdict.severity import Circumstances, why_only_a_warning

# Of the budget. An overflow did no harm only if the outputs are as good as a healthy file's.
_AFTER_OVERFLOW = 0.1


def examine(seen: Examination) -> Examination:
    """Add the layers and the causes. A dump comes with its alignment, which is what showed its outputs."""
    if seen.refusal:
        return _weighed(_refused(seen, seen.refusal))
    if seen.alignment is None:
        trace = _trace(seen)
        seen = _aligned(_paired_again(seen, trace), trace)
        seen = tap_shift.follow(calibrated(seen), trace.results())
    return accounted(seen)


def accounted(seen: Examination) -> Examination:
    """Give each failing output of an aligned sample its excuse or its cause."""
    seen = seen.but(causes=acceptance.Acceptance.of(seen.options, seen.tolerance).marked(seen.causes))
    seen = unexplained.explain(seen)
    seen = output_order.checked(seen)
    return _weighed(frozen_inputs.with_other_numbers(seen))


def _trace(seen: Examination) -> Trace:
    progress.step(f"comparing layers on {seen.case.label}")
    return seen.candidate.trace(seen.case)


def _aligned(seen: Examination, trace: Trace) -> Examination:
    written = seen.align(trace, as_written=True)
    return seen.but(written=written, alignment=written, causes=written.causes)


def _refused(seen: Examination, refusal: Refusal) -> Examination:
    """Give its cause to a sample on which the graph stopped with an error."""
    unplaced = seen.but(causes=(Cause(blame.finding_at([], "interface", math.inf, 0.0, refusal.message)),))
    if not refusal.traceable:
        return unplaced
    try:
        trace = _trace(seen)
    except ProviderError as error:
        return unplaced.adding(gaps=[Gap(f"the layers on {seen.case.label}", error.cause)])

    seen = _aligned(seen, trace)
    assert seen.written
    marked = acceptance.Acceptance.of(seen.options, seen.tolerance).marked(seen.causes)
    causes = [cause for cause in marked if not (cause.meant or hidden.is_only_cut_off(cause))]
    first, *others = causes or [hidden.refused(seen.written.shadow, refusal.message)]
    if trace.failed:  # before a node that refuses its operands, their wrong shapes are one story
        others = [cause for cause in others if cause.finding.kind != "shape"]
    return seen.but(causes=(dataclasses.replace(first, only_deployed=not trace.failed), *others))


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
    if any(again.pairs.get(position) != seen.pairs[position] for position in drawn):
        return seen
    return again.but(outputs=again.measured(seen.deployed, calibrate=False) | drawn)


def _weighed(seen: Examination) -> Examination:
    """Give each cause its severity, and the sample that shows it."""
    case, causes = seen.case, []
    for cause in seen.causes:
        leniency = why_only_a_warning(
            Circumstances(
                accepted=cause.meant == acceptance.ACCEPTED,
                approximation=cause.meant == acceptance.APPROXIMATION,
                degenerate_input=case.degenerate,
                budget_on_probe=bool(case.probe) and cause.finding.kind == "budget",
                outputs_unharmed=_spares_the_outputs(seen, cause),
            )
        )
        causes.append(
            cause.but(
                severity="warning" if leniency else "error",
                leniency=leniency,
                sample=case.index,
                probe=case.probe,
                provider=cause.finding.provider or seen.candidate.provider,
                step=case.step,
                file=case.file,
            )
        )
    return seen.but(causes=tuple(causes))


def _spares_the_outputs(seen: Examination, cause: Cause) -> bool:
    """Say whether every output that a fault reaches was shown to be unharmed."""
    # A dump's one input shows too little to clear any fault.
    if cause.value is None or cause.training or not seen.candidate.runs:
        return False
    overflows = cause.finding.kind == "nonfinite" and seen.tolerance.policy.largest < math.inf
    outputs = seen.case.tape.outputs
    doubted: set[Value] = {outputs[p] for p in seen.outputs if not _is_cleared(seen, p, overflows)}
    return len(doubted) < len(seen.outputs) and not doubted & seen.reach(cause)


def _is_cleared(seen: Examination, position: int, after_overflow: bool) -> bool:
    """Say whether an output agrees so closely that no fault can have harmed it."""
    output, tolerance = seen.outputs[position], seen.tolerance
    if not output.passed or output.excuse or output.limit is None or seen.is_blank(position):
        return False
    if tolerance.budgeted:
        return after_overflow and output.error <= _AFTER_OVERFLOW * (tolerance.policy.budget or 0.0)
    return tolerance.fixed or output.limit <= TIGHT
