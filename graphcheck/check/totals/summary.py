"""Gathers a logbook into the one result that reports show."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.totals import layer_table, remarks
from graphcheck.check.totals.logbook import Logbook
from graphcheck.interface.candidate import Runnable
from graphcheck.interface.feeding import OWN
from graphcheck.loading.subject import Subject
from graphcheck.options import Options
from graphcheck.precision import PrecisionPolicy, coarsest
from graphcheck.reference import kinds
from graphcheck.reference.nan_origin import origin_of_nan
from graphcheck.results import Binding, Comparison, Coverage, Finding, Output
from graphcheck.verdict import Evidence, nothing_compared, verdict
from graphcheck.verdict.severity import errors_first
from graphcheck.versions import environment

_MOST_NOTICES = 8  # of samples, which tend to repeat each other
_NOTHING_COMPARED = "No output was really compared: each is empty or all NaN on both sides, or is left out."


def summarize(
    subject: Subject, log: Logbook, evidence: list[Evidence], causes: Sequence[Cause], options: Options
) -> Comparison:
    """Return the report of one candidate. The verdict comes from the evidence alone; `causes` explain it."""
    decided = verdict(evidence, strict=options.strict)
    candidate = log.examined[0].candidate
    description = candidate.describe()
    samples = _without_probes(log.examined)
    shown = shown_of(log.examined)
    coverage = _coverage(shown)

    placement = collections.Counter[str]()
    for seen in shown:
        placement.update(seen.candidate.describe().placement)
    only_provider = candidate.provider if len(placement) == 1 else None
    layers, findings = layer_table.table(shown, causes, pictures=options.pictures, provider=only_provider)

    precision = coarsest(*map(_precision, shown))
    if precision.lossy:
        findings.sort(key=_rank)
    findings = [_with_module_class(finding, subject) for finding in errors_first(findings)]

    bindings: list[Binding] = []
    for calls in _by_file(samples):
        bindings += _bindings(calls[0])
    frozen = candidate.frozen if isinstance(candidate, Runnable) else {}
    is_blank = decided == "error" and nothing_compared(evidence)
    return Comparison(
        verdict=decided,
        error=_why_nothing_was_compared(samples) if is_blank else None,
        model=subject.name,
        against=candidate.label,
        runtime=description.runtime,
        environment=environment() | dict(description.versions),
        cached=description.cached,
        providers=dict(placement),
        precision=precision.name,
        budget=_widest_budget(shown),
        findings=findings,
        layers=layers,
        coverage=coverage,
        outputs=[dataclasses.replace(row, provider=candidate.provider) for row in _output_rows(log)],
        metrics=log.metrics,
        bindings=bindings,
        frozen={path: value.item() for path, value in frozen.items()},
        probes=len(log.examined) - len(samples),
        sizes=log.sizes,
        gaps=list(dict.fromkeys(gap for piece in evidence for gap in piece.gaps)),
        notices=_notices(subject, log, coverage, options),
    )


def _why_nothing_was_compared(samples: Sequence[Examination]) -> str:
    """Return the error of a run that has only blank outputs, with where the first NaN starts, if any does."""
    for seen in samples:
        tape = seen.case.tape
        for position in seen.outputs:
            output = tape.outputs[position]
            if output.size and seen.is_blank(position):
                return (
                    f"{_NOTHING_COMPARED}\n"
                    f"The model itself returns NaN on {seen.case.label}. "
                    f"It starts at {origin_of_nan(tape, output)}.\n"
                    "Next: correct the weights or the sample, so that the model returns numbers."
                )
    return (
        f"{_NOTHING_COMPARED}\n"
        "Next: give a sample on which the model returns numbers, such as a picture with something to detect."
    )


def _with_module_class(finding: Finding, subject: Subject) -> Finding:
    has_classes = subject.module is not None and subject.program is None
    if not (has_classes and finding.modules):
        return finding
    path = finding.modules[0].removeprefix(subject.prefix).removeprefix(".")
    try:
        module = subject.module.get_submodule(path)
    except AttributeError:  # the finding names something else, such as a node
        return finding
    return dataclasses.replace(finding, module_class=type(module).__name__)


def _rank(finding: Finding) -> float:
    """Return a finding's place at low precision, where the largest effect comes first.

    One whose effect is unknown may be the gravest, unless it only says that a budget or a bound is exceeded.
    """
    effect = finding.effect
    if effect is None:
        effect = -math.inf if finding.kind == "budget" else math.inf
    return -effect


def shown_of(examined: Sequence[Examination]) -> list[Examination]:
    """Return the call of each file whose layers a report lists: the first with a fault, or the first."""
    shown = []
    for calls in _by_file(_without_probes(examined)):
        with_a_fault = [seen for seen in calls if seen.causes]
        shown.append((with_a_fault or calls)[0])
    return shown


def _without_probes(examined: Sequence[Examination]) -> list[Examination]:
    return [seen for seen in examined if seen.case.probe is None]


def _by_file(examined: Sequence[Examination]) -> list[list[Examination]]:
    calls = collections.defaultdict(list)
    for seen in examined:
        calls[seen.case.file].append(seen)
    return list(calls.values())


def _coverage(shown: list[Examination]) -> Coverage:
    parts = [seen.alignment.coverage for seen in shown if seen.alignment]
    return Coverage(
        aligned=sum(part.aligned for part in parts),
        total=sum(part.total for part in parts),
        with_neighbour=sum(part.with_neighbour for part in parts),
        incomparable=sum(part.incomparable for part in parts),
    )


def _widest_budget(shown: list[Examination]) -> float | None:
    budgets = [seen.tolerance.budget for seen in shown]
    for seen in shown:
        budgets += [seen.gauge.budget(position) for position in seen.outputs]
    return max(budgets, key=lambda budget: budget or 0.0)


def _output_rows(log: Logbook) -> list[Output]:
    rows = []
    for seen in _without_probes(log.examined):
        for position, output in seen.reported.items():
            # The ledger has the rows of all steps, but for those of a cache that is wrong.
            is_a_wrong_cache = not output.passed and position in seen.cached
            if seen.case.step is None or is_a_wrong_cache:
                rows.append(dataclasses.replace(output, step=seen.case.step, file=seen.case.file))
    rows += log.outputs
    return sorted(rows, key=lambda output: (output.sample, output.step or 0))


def _notices(subject: Subject, log: Logbook, coverage: Coverage, options: Options) -> list[str]:
    samples = _without_probes(log.examined)
    first_of_the_last_file = _by_file(samples)[-1][0]
    notices = list(subject.notices)
    for seen in shown_of(samples):
        notices += seen.candidate.describe().notices
    notices += remarks.about_the_method(subject, first_of_the_last_file, coverage)
    notices += remarks.about_unused_patterns([calls[0] for calls in _by_file(samples)], log.left_out, options)
    notices += remarks.about_the_reach(subject, log.longest_text)
    notices += [notice for seen in samples for notice in seen.notices][:_MOST_NOTICES]
    notices += log.notices
    return list(dict.fromkeys(notices))


def _bindings(seen: Examination) -> Iterator[Binding]:
    if isinstance(seen.candidate, Runnable):
        for port in seen.candidate.interface.input_names:
            path = seen.candidate.feeding.paths.get(port)
            yield Binding("input", None if path == OWN else path, port, seen.case.file)
    for position, name in seen.pairs.items():
        yield Binding("output", seen.case.tape.outputs[position].name, name, seen.case.file)


def _precision(seen: Examination) -> PrecisionPolicy:
    """Return the candidate's precision, or the model's own where most of its products are in a lower one."""
    steps = list(filter(kinds.is_product, seen.case.tape.steps)) or seen.case.tape.steps
    low = [step for step in steps if kinds.policy_of([step]).lossy]
    if 2 * len(low) > len(steps):
        return coarsest(seen.tolerance.policy, kinds.policy_of(low))
    return seen.tolerance.policy
