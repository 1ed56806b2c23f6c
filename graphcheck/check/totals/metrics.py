"""Feeds the calls to the user's metrics, and gives a bound that is not met its finding."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import C, Examination
from graphcheck.check.totals import costs
from graphcheck.check.totals.costs import Costly
from graphcheck.check.totals.logbook import Logbook
from graphcheck.interface.assignments import Inputs
from graphcheck.outputs.metrics import Sides, Tallies
from graphcheck.precision import Tolerance
from graphcheck.results import Gap, Metric, Output
from graphcheck.tensors.lazy import Outputs
from graphcheck.verdict import Evidence, State

# Of the costliest layer's effect. Errors add up in their squares, so a layer below it adds a millionth.
_NEGLIGIBLE_SHARE = 1e-3


class Metrics(Tallies):
    """The metrics of one check. It is false if the user asked for none."""

    def add_examined(self, seen: Examination) -> None:
        """Measure a call that has a tape."""
        case = seen.case
        names = [value.name for value in case.tape.outputs]
        results = dict(zip(names, case.tape.results, strict=True))
        sample = case.sample
        self.add_like(seen, case.index, sample.name, results, seen.deployed, case.inputs, sample.query)

    def add_like(
        self,
        like: Examination,
        index: int,
        name: str,
        results: Mapping[str, np.ndarray],
        deployed: Outputs,
        inputs: Inputs,
        query: str | None = None,
    ) -> None:
        """Measure any call's `results`, by their names, with the pairing of one that is like it."""
        if not self:
            return
        outputs = {}
        for position, theirs in like.pairs.items():
            own = like.case.tape.outputs[position].name
            if own in results and theirs in deployed and position not in like.cached:
                counted = functools.partial(_counted, like, position, inputs)
                outputs[own] = Sides(results[own], deployed[theirs].read(), counted)
        self.add(index, name, outputs, query)

    def in_place_of_budgets(self, seen: Examination[C]) -> Examination[C]:
        """Return a call with each output excused from its default budget that a metric's bound speaks for."""
        outputs = {
            position: self.excused(output, seen.tolerance) for position, output in seen.outputs.items()
        }
        excused = seen.adding(outputs=outputs)
        if excused.failing or not seen.failing:
            return excused
        return excused.but(causes=tuple(cause for cause in seen.causes if cause.finding.kind != "budget"))

    def conclude(self, log: Logbook) -> None:
        """Enter the metrics and their evidence and, where some bounds are not met, one finding."""
        if not self:
            return
        self.require_fit()
        log.examined = [self.in_place_of_budgets(seen) for seen in log.examined]
        states, gaps = [], []
        first_unmet = None
        for metric in self.metrics():
            seen = _worst_with_layers(log.examined, metric)
            has_losses = seen.tolerance.policy.lossy or not metric.passed
            rows = log.costs.costliest(seen, metric.output, log.examined) if has_losses else []
            layers = [row.cost for row in rows]
            log.metrics.append(dataclasses.replace(metric, layers=layers, provider=seen.candidate.provider))
            states.append(State.MATCHED if metric.passed else State.WRONG)
            if not metric.passed and first_unmet is None:
                first_unmet = seen, rows

        for state, gap in self._without_values(log):
            states.append(state)
            gaps.append(gap)

        if first_unmet:
            seen, rows = first_unmet
            unmet = [metric for metric in log.metrics if not metric.passed]
            log.examined[log.examined.index(seen)] = seen.led_by(_cause(unmet, seen, rows))
        log.of_metrics.append(Evidence(tuple(states), (), tuple(gaps), secondary=True))
        log.notices += self.notices

    def _without_values(self, log: Logbook) -> Iterator[tuple[State, Gap]]:
        """Yield what had nothing to measure. Raises if that is a whole metric, and would hide no fault."""
        unmeasured = self.unmeasured
        for asked in unmeasured:
            why, remedy = self.obstacle(asked)
            if not log.is_faulty and all(metric.passed for metric in log.metrics):
                cause = f"The metric {asked.name} has nothing to measure: {why}."
                raise self.refusal(asked, cause, remedy)
            state = State.WAIVED if asked.bound is None else State.UNPROVED
            yield state, Gap(f"the metric {asked.name}", why)
        for asked, output, has_yielded in self.blanks:
            if asked not in unmeasured:
                state = State.UNPROVED if has_yielded else State.WAIVED
                yield state, Gap(f"the metric {asked.name} of {output}", self.obstacle(asked).why)


class Excusing(Metrics):
    """For a second pass over samples that have been measured: the bounds hold, and nothing counts twice."""

    def __init__(self, measured: Metrics) -> None:
        super().__init__(())
        self._measured = measured

    def excused(self, output: Output, tolerance: Tolerance) -> Output:
        return self._measured.excused(output, tolerance)


def _counted(like: Examination, position: int, inputs: Inputs, shape: tuple[int, ...]) -> np.ndarray:
    return like.case.counted(position, shape, inputs)


def _worst_with_layers(examined: list[Examination], metric: Metric) -> Examination:
    """Return the metric's worst sample among those whose layers were compared; or else the first."""
    rank_of = {scored.sample: rank for rank, scored in enumerate(metric.worst)}
    with_layers = []
    for seen in examined:
        has_the_output = any(value.name == metric.output for value in seen.case.tape.outputs)
        if seen.alignment and not seen.case.probe and has_the_output:
            with_layers.append(seen)
    return min(with_layers, key=lambda seen: rank_of.get(seen.case.index, math.inf), default=examined[0])


def _cause(unmet: list[Metric], seen: Examination, costly: list[Costly]) -> Cause:
    """Return one cause for all unmet bounds, at the layers that cost the first of them most."""
    phrases = []
    for metric in unmet:
        side = "over" if metric.at_most else "under"
        phrases.append(f"{metric.name} of {metric.output} is {metric.value:.6g}, {side} {metric.bound:g}")
    if costly:
        phrases.append("these layers cost most")

    finding = blame.finding_at([], "budget", unmet[0].value, unmet[0].bound or 0.0, "; ".join(phrases))
    cause = Cause(finding, seen.alignment.shadow if seen.alignment else None, over_budget=unmet[0].output)
    if costly:
        cause = costs.placed(cause, costly[0])
    modules = []
    for layer in costly:
        if layer.cost.effect >= _NEGLIGIBLE_SHARE * costly[0].cost.effect:
            modules += layer.cost.modules[:1]
    return cause.but(
        modules=list(dict.fromkeys(modules)) or [""],
        sample=seen.case.index,
        sample_name=seen.case.sample.name or None,
        provider=seen.candidate.provider,
    )
