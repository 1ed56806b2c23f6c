"""Feeds the samples to the user's metrics, and gives a bound that is not met its finding."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Row
from graphcheck.candidates import Outputs
from graphcheck.check.call.examination import Examination
from graphcheck.check.totals import costs
from graphcheck.check.totals.checked import Checked
from graphcheck.options import Options
from graphcheck.outputs.metrics import Sides, Tallies
from graphcheck.reference import sampling
from graphcheck.results import Cost, Gap, Metric, Scored
from graphcheck.verdict import Evidence, State


class Measures(Tallies):
    """The metrics of one check."""

    def __init__(self, options: Options) -> None:
        super().__init__(options.metric)

    def add_examined(self, seen: Examination) -> None:
        """Measure a sample that has a tape."""
        case = seen.case
        results = {
            value.name: result for value, result in zip(case.tape.outputs, case.tape.results, strict=True)
        }
        self.add_like(seen, case.index, case.sample.name, results, seen.deployed, case.inputs)

    def add_like(
        self,
        like: Examination,
        index: int,
        name: str,
        results: Mapping[str, np.ndarray],
        deployed: Outputs,
        inputs: Mapping[str, np.ndarray],
    ) -> None:
        """Measure any sample's `results`, by their names, with the pairing of one that is like it."""
        outputs = {}
        for position, theirs in like.pairs.items() if self else ():
            own = like.case.tape.outputs[position].name
            if own in results and theirs in deployed and position not in like.cached:
                counted = functools.partial(_counted, like, position, inputs)
                outputs[own] = Sides(results[own], deployed[theirs].read(), counted)
        self.add(index, name, outputs)

    def lenient(self, seen: Examination) -> Examination:
        """Apply `excused` to an examination."""
        excused = seen.adding(outputs={p: self.excused(o, seen.tolerance) for p, o in seen.outputs.items()})
        if excused.failing or not seen.failing:
            return excused
        return excused.but(causes=tuple(cause for cause in seen.causes if cause.finding.kind != "budget"))

    def concluded(self, checked: Checked) -> Checked:
        """Add the metrics and, where a bound is not met, the evidence and one finding."""
        if not self:
            return checked
        self.require_fit()
        examined = [self.lenient(seen) for seen in checked.examined]
        ranked = functools.cache(_costs)
        metrics, states, gaps, unmet = [], [], [], []
        for metric in self.metrics():
            seen = _showing(examined, metric.worst, metric.output)
            found = ranked(seen, metric.output) if seen.tolerance.policy.lossy or not metric.passed else []
            layers = [cost for _, cost in found]
            metrics.append(dataclasses.replace(metric, layers=layers, provider=seen.candidate.provider))
            states.append(State.MATCHED if metric.passed else State.WRONG)
            if not metric.passed:
                unmet.append((metrics[-1], seen, found))
        for each in self.unmeasured:
            gaps.append(Gap(f"the metric {each.name}", "no output had values to measure"))
            states.append(State.WAIVED if each.bound is None else State.UNPROVED)
        if unmet:
            _, seen, found = unmet[0]
            cause = _cause([metric for metric, *_ in unmet], seen, found)
            examined = [one.but(causes=(cause, *one.causes)) if one is seen else one for one in examined]
        return dataclasses.replace(
            checked,
            examined=examined,
            evidence=[*checked.evidence, Evidence(tuple(states), (), tuple(gaps), secondary=True)],
            metrics=[*checked.metrics, *metrics],
            notices=[*checked.notices, *self.notices],
        )


def _counted(
    like: Examination, position: int, inputs: Mapping[str, np.ndarray], shape: tuple[int, ...]
) -> np.ndarray:
    return like.case.counted(position, shape, inputs)


def _showing(examined: list[Examination], worst: list[Scored], output: str) -> Examination:
    """Return the examination of the worst sample that has its layers compared."""
    ranks = {scored.sample: rank for rank, scored in enumerate(worst)}
    able = (
        seen
        for seen in examined
        if seen.alignment and not seen.case.probe and output in (v.name for v in seen.case.tape.outputs)
    )
    return min(able, key=lambda seen: ranks.get(seen.case.index, math.inf), default=examined[0])


def _costs(seen: Examination, output: str) -> list[tuple[Row, Cost]]:
    names = [value.name for value in seen.case.tape.outputs]
    if not seen.alignment or output not in names:
        return []
    position = names.index(output)
    return costs.costliest(seen.alignment, position, sampling.plain_array(seen.case.tape.results[position]))


def _cause(unmet: list[Metric], seen: Examination, found: list[tuple[Row, Cost]]) -> Cause:
    first = unmet[0]
    said = (
        f"{m.name} of {m.output} is {m.value:.6g}, {'over' if m.at_most else 'under'} {m.bound:g}"
        for m in unmet
    )
    detail = "; ".join(said) + "; these layers cost most" * bool(found)
    shadow, row = seen.alignment.shadow if seen.alignment else None, found[0][0] if found else None
    steps = blame.likeliest_first(blame.busy_steps(shadow, row.value)) if shadow and row else []
    finding = blame.finding_at(steps, "budget", first.value, first.bound or 0.0, detail)
    modules = list(dict.fromkeys(module for _, cost in found for module in cost.modules[:1]))
    return Cause(finding, shadow, row=row).but(
        modules=modules or [""],
        nodes=found[0][1].nodes if found else [],
        sample=seen.case.index,
        sample_name=seen.case.sample.name or None,
        provider=seen.candidate.provider,
    )
