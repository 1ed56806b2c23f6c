"""Gathers the metrics over all samples, in constant memory, and holds them to their bounds."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.shadow import Row
from graphcheck.check import costs, pairing, parts
from graphcheck.check.checked import Checked
from graphcheck.check.examination import Examination
from graphcheck.errors import InputError, first_line
from graphcheck.options import Options
from graphcheck.precision import Tolerance
from graphcheck.reference import sampling
from graphcheck.results import Cost, Gap, Metric, Output, Scored
from graphcheck.tensors import asked
from graphcheck.tensors.agreement import Fit, Pair
from graphcheck.tensors.asked import Asked
from graphcheck.verdict import Evidence, State

_WORST = 5  # samples that are named for each metric
_EXAMINED = 3  # worst samples of different metrics; each keeps its taps on disk
_LISTED_OUTPUTS = 8
_REPLACED = "held to the bound of --metric, in place of the default budget"


@dataclass
class _Tally:
    """One metric of one output. A sample's steps come one after another, and count as its rows."""

    fit: Fit
    rising: bool
    total: float = 0.0
    rows: int = 0
    _worst: list[Scored] = field(default_factory=list)
    _last: tuple[Scored, float, int] | None = None  # the latest sample, with its own total and rows

    def add(self, index: int, name: str, values: np.ndarray) -> None:
        if not values.size:
            return
        total, rows = float(values.sum(dtype=np.float64)), values.size
        self.total, self.rows = self.total + total, self.rows + rows
        if self._last and self._last[0].sample == index:
            total, rows = total + self._last[1], rows + self._last[2]
        else:
            self._worst = self.worst
        self._last = Scored(index, name, total / rows), total, rows

    @property
    def worst(self) -> list[Scored]:
        def rank(scored: Scored) -> float:
            return -math.inf if math.isnan(scored.value) else scored.value * (1 if self.rising else -1)

        return sorted([*self._worst, *(self._last or ())[:1]], key=rank)[:_WORST]


class Measures:
    """The running value of each metric that the options ask for."""

    def __init__(self, options: Options) -> None:
        self._asked = asked.parse(options.metric)
        self._tallies: dict[Asked, dict[str, _Tally]] = {each: {} for each in self._asked}
        self._refusals: dict[tuple[Asked, str], str] = {}
        self._shapes: dict[str, str] = {}
        self._beside: dict[str, set[str]] = {}  # outputs with one row for each of another's rows
        self._replaced = False

    def __bool__(self) -> bool:
        return bool(self._asked)

    def add(
        self,
        index: int,
        name: str,
        pairs: Mapping[str, tuple[np.ndarray, np.ndarray]],
        inputs: Mapping[str, np.ndarray],
    ) -> None:
        """Measure one sample, or one step of it. `pairs` holds each output's expected and actual values."""
        numeric = {output: two for output, two in pairs.items() if self and two[1].dtype.kind != "O"}
        for output, (expected, actual) in numeric.items():
            expected = sampling.plain_array(expected)
            self._shapes.setdefault(output, f"{output} {expected.dtype} {list(expected.shape)}")
            if expected.size == actual.size == 1:  # a Python number may be a tensor of any rank
                actual = actual.reshape(expected.shape)
            others = {other: two for other, two in numeric.items() if other != output}
            if expected.shape != actual.shape:
                rows = expected.shape[:-1], actual.shape[:-1]
                alike = (
                    o for o, two in others.items() if tuple(x.shape[: len(rows[0])] for x in two) == rows
                )
                self._beside.setdefault(output, set()).update(alike)
            pair = Pair(expected, actual, parts.unpadded(expected.shape, inputs), tuple(others.values()))
            for each in self._asked:
                with np.errstate(all="ignore"):
                    self._measure(each, output, pair, index, name or f"sample {index}")

    def add_examined(self, seen: Examination) -> None:
        """The same for a sample that has a tape."""
        case, paired = seen.case, seen.pairs.items() if self else ()
        pairs = {
            case.tape.outputs[p].name: (case.tape.results[p], seen.deployed[n].read()) for p, n in paired
        }
        self.add(case.index, case.sample.name, pairs, case.inputs)

    def _measure(self, each: Asked, output: str, pair: Pair, index: int, name: str) -> None:
        tallies, fit = self._tallies[each], each.measure.fit(output, pair.expected)
        if each.output is not None:
            fit = Fit.NAMED if fit and pairing.is_skipped(output, [each.output]) else Fit.NO
        if not fit or any(fit < tally.fit for tally in tallies.values()) or (each, output) in self._refusals:
            return
        try:
            values = each.measure.rows(pair)
            if output not in tallies:
                tallies[output] = _Tally(fit, _is_rising(each, pair))
        except Exception as error:
            if not each.own:
                raise
            if output in tallies:
                cause = f"The metric {each.name} raised {first_line(error)} on {output} of {name}."
                raise InputError(cause, "let it give a number for every sample.") from error
            self._refusals[each, output] = first_line(error)  # it is not meant for this output
            return
        tallies[output].add(index, name, values)
        self._tallies[each] = {other: tally for other, tally in tallies.items() if tally.fit >= fit}

    def require_fit(self) -> None:
        """Raise unless each metric fits one of the outputs so far."""
        for each in (each for each, tallies in self._tallies.items() if self._shapes and not tallies):
            raised = [
                f"On {output} it raised {why}" for (a, output), why in self._refusals.items() if a is each
            ]
            shapes = ", ".join(list(self._shapes.values())[:_LISTED_OUTPUTS])
            named = f" named {each.output}" if each.output else ""
            cause = f"The metric {each.name} fits no output{named}: it needs {each.measure.needs}."
            raise InputError(
                "\n  ".join([cause, f"The model gives: {shapes}", *raised]), "choose another metric."
            )

    @property
    def worst(self) -> list[int]:
        """The worst sample so far of each of the first metrics, whose layers say what they cost."""
        tallies = (tally for each in self._tallies.values() for tally in each.values())
        return list(dict.fromkeys(scored.sample for tally in tallies for scored in tally.worst[:1]))[
            :_EXAMINED
        ]

    @property
    def are_met(self) -> bool:
        """Whether every bound holds on the samples so far."""
        tallies = ((each, tally) for each, by_output in self._tallies.items() for tally in by_output.values())
        return all(each.is_met(tally.total / tally.rows) for each, tally in tallies if tally.rows)

    def excused(self, output: Output, tolerance: Tolerance) -> Output:
        """At low precision, the user's bound replaces the default budget of the outputs that it measures.

        One on boxes also decides how many there may be, and so speaks for their scores and labels.
        """
        if output.passed or not tolerance.budgeted or tolerance.max_error is not None:
            return output
        bounded = [
            (a, name) for a, tallies in self._tallies.items() if a.bound is not None for name in tallies
        ]
        covered = {name for _, name in bounded if output.kind == "value"}
        for name in (name for each, name in bounded if each.name in ("boxes", "iou")):
            if output.kind in ("value", "shape") and name in self._beside:
                covered |= {name, *self._beside[name]}
        if output.name not in covered:
            return output
        self._replaced = True
        return dataclasses.replace(output, passed=True, limit=None, detail=_REPLACED)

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
        for each, tallies in self._tallies.items():
            for output, tally in ((output, tally) for output, tally in tallies.items() if tally.rows):
                value = tally.total / tally.rows
                passed, seen = each.is_met(value), _showing(examined, tally.worst, output)
                found = ranked(seen, output) if seen.tolerance.policy.lossy or not passed else []
                metric = Metric(
                    each.name, output, value, each.bound, passed, tally.worst, each.at_most, tally.rows
                )
                layers = [cost for _, cost in found]
                metrics.append(dataclasses.replace(metric, layers=layers, provider=seen.candidate.provider))
                states.append(State.MATCHED if passed else State.WRONG)
                unmet += [] if passed else [(metrics[-1], seen, found)]
            if not any(tally.rows for tally in tallies.values()):
                gaps.append(Gap(f"the metric {each.name}", "no output had values to measure"))
                states.append(State.WAIVED if each.bound is None else State.UNPROVED)
        if unmet:
            _, seen, found = unmet[0]
            cause = _cause([metric for metric, *_ in unmet], seen, found)
            examined = [one.but(causes=(cause, *one.causes)) if one is seen else one for one in examined]
        notices = [
            f"The metric {a.name} leaves {o} out: it raised {why}." for (a, o), why in self._refusals.items()
        ]
        if self._replaced:
            notices.append(
                "Some outputs exceed the default budget. The bound of --metric decides in its place."
            )
        return dataclasses.replace(
            checked,
            examined=examined,
            evidence=[*checked.evidence, Evidence(tuple(states), (), tuple(gaps))],
            metrics=[*checked.metrics, *metrics],
            notices=[*checked.notices, *notices],
        )


def _is_rising(each: Asked, pair: Pair) -> bool:
    """Without a bound, the user's function shows its good end by what it gives for two equal outputs."""
    if not each.own:
        return each.measure.rising
    if each.bound is not None:
        return not each.at_most
    try:
        return bool(each.measure.rows(dataclasses.replace(pair, actual=pair.expected)).any())
    except ArithmeticError:  # a ratio to the error, as decibels are, has no upper end
        return True


def _showing(examined: list[Examination], worst: list[Scored], output: str) -> Examination:
    """Return the examination of the worst sample that has its layers compared."""
    ranks = {scored.sample: rank for rank, scored in enumerate(worst)}
    able = (
        seen
        for seen in examined
        if seen.alignment and not seen.case.probe and output in (v.name for v in seen.case.tape.outputs)
    )
    return min(able, key=lambda seen: ranks.get(seen.case.index, _WORST), default=examined[0])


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
