"""Finds the layers whose rounding costs an output most, in all the files of a candidate.

The idea: a layer's own error is no guide, so each is tried alone, which takes a replay. A large model has too
many layers for that. They are tried in groups first, and the group that does most harm is halved, again and
again, until the allowance is spent. From there the search goes straight down to single layers.

Errors may also cancel. So of the layers with the largest effects, the first is the one without which the
least is left. That takes no further replay: its effect is subtracted from that of all layers together.

The invariant: the effect that is given for a layer was measured for that layer alone.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphcheck import progress
from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.check.probes.allowance import work_of
from graphcheck.check.totals import lossy_layers
from graphcheck.check.totals.effects import KEPT_BYTES, Loss, Route
from graphcheck.check.totals.lossy_layers import LossyLayer
from graphcheck.results import Cost

_NAMED = 3
# Of the largest effect. Far smaller ones may seem to help more only where errors are too large to add up.
_CONTENDS = 0.5
# Work is counted and never timed, so that every machine names the same layers.
_MOST_WORK = 1 << 36  # a few seconds of one core
_LEAST_RUNS = 8  # of the whole model, however large it is; that is less than aligning it costs
_FIRST_GROUPS_SHARE = 1 / 3  # of the allowance; the rest goes into halving


class Costly(NamedTuple):
    """A layer, with what it costs an output."""

    layer: LossyLayer
    cost: Cost
    route: Route  # on which that was measured


@dataclass(frozen=True, eq=False)
class _Trial:
    """What some layers do to the outputs."""

    route: Route
    layers: Sequence[LossyLayer]
    effect: float  # the error if only these lose anything
    without: float | None = None  # the error if all others do
    gain: float = 0.0  # how much of the squared error goes with them

    @property
    def largest_row_error(self) -> float:
        """What decides between equal effects, as on labels that no one layer flips."""
        return max(row.verdict.error for layer in self.layers for row in layer.rows)

    @property
    def promise(self) -> tuple[float, float]:
        """The effect of one of its layers, if all are alike. Independent errors add up in their squares."""
        return self.effect / math.sqrt(len(self.layers)), self.largest_row_error


class Costs:
    """The searches of one check, each of which is made once."""

    def __init__(self, *, thorough: bool = True) -> None:
        """Unless it is `thorough`, a small model gets no more runs than a large one."""
        self._most_work = _MOST_WORK if thorough else 0
        self._found: dict[tuple[object, str], list[Costly]] = {}

    def costliest(self, seen: Examination, output: str, examined: Sequence[Examination]) -> list[Costly]:
        """Return the layers that cost an output of one call most. `examined` has the other files' calls."""
        if (seen.case, output) not in self._found:
            progress.step("finding the layers that cost most")
            routes = _routes(seen, output, examined)
            trials = []
            for route in routes:
                trials += _Search(route).singles(self._most_work // len(routes))
            self._found[seen.case, output] = _first_few(trials)
        return self._found[seen.case, output]

    def known(self, output: str) -> list[Costly]:
        """Return what an earlier search found for an output, on whichever call; nothing if none was made."""
        return next((found for (_, name), found in self._found.items() if name == output), [])


def _routes(seen: Examination, output: str, examined: Sequence[Examination]) -> list[Route]:
    """Return the ways to an output: that of one call and, in a folder, those of each file's first calls."""
    calls = {(seen.case.file, bool(seen.case.step), seen.case.index): seen}
    if len({other.case.file for other in examined}) > 1:
        first_sample = min(other.case.index for other in examined)
        for other in examined:
            if not other.case.probe and other.case.index == first_sample:
                calls.setdefault((other.case.file, bool(other.case.step), first_sample), other)

    routes = []
    for call in calls.values():
        positions = [position for position in call.pairs if call.case.tape.outputs[position].name == output]
        if call.alignment and positions:
            routes.append(Route(call, positions, examined, KEPT_BYTES // len(calls)))
    return [route for route in routes if route.is_faithful]


def _first_few(trials: list[_Trial]) -> list[Costly]:
    """Return the costliest of some single layers, each once although several files have it."""
    least_effect = _CONTENDS * max((trial.effect for trial in trials), default=0.0)

    def rank(trial: _Trial) -> tuple[bool, float, float, float]:
        contends = trial.effect >= least_effect
        return contends, trial.gain if contends else 0.0, trial.effect, trial.largest_row_error

    first_by_step: dict[object, Costly] = {}
    for trial in sorted(trials, key=rank, reverse=True):
        (layer,) = trial.layers
        modules = blame.modules_of(layer.steps)[: blame.MOST_MODULES]
        key = layer.steps[0].site, layer.steps[0].op, *modules[:1]
        if key not in first_by_step and len(first_by_step) < _NAMED:
            file, op = layer.seen.case.file, layer.steps[0].op
            cost = Cost(modules, layer.nodes, layer.own_error(), trial.effect, trial.without, file, op)
            first_by_step[key] = Costly(layer, cost, trial.route)
    return list(first_by_step.values())


class _Search:
    """The trials of the layers on one route."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._layers = [layer for run in route.runs for layer in lossy_layers.layers_of(run.seen, run.steps)]
        self._with_all = route.outputs_with(_losses(self._layers))
        self._whole_error = route.error_of(self._with_all)

    def singles(self, most_work: int) -> list[_Trial]:
        """Return the trials of single layers, which are all of them if the work allows."""
        route, layers = self._route, self._layers
        if not layers:
            return []
        run_work = sum(work_of(run.steps) for run in route.runs)
        allowance = max(most_work, _LEAST_RUNS * run_work)
        replays = 2 * allowance // run_work  # one starts half way through the model, on average

        count = len(layers) if len(layers) <= replays else math.ceil(replays * _FIRST_GROUPS_SHARE)
        bounds = [len(layers) * number // count for number in range(count + 1)]
        trials = [self._tried(layers[start:end]) for start, end in itertools.pairwise(bounds)]

        while route.work < allowance and (group := _undecided(trials)):
            self._halve(group, trials)
        while len((best := max(trials, key=lambda trial: trial.promise)).layers) > 1:
            self._halve(best, trials)
        return [trial for trial in trials if len(trial.layers) == 1]

    def _halve(self, group: _Trial, trials: list[_Trial]) -> None:
        middle = len(group.layers) // 2
        trials.remove(group)
        trials += [self._tried(group.layers[:middle]), self._tried(group.layers[middle:])]

    def _tried(self, layers: Sequence[LossyLayer]) -> _Trial:
        route = self._route
        alone = route.outputs_with(_losses(layers))
        effect = route.error_of(alone)
        trial = _Trial(route, layers, math.inf if effect is None else effect)

        without = route.error_of(route.difference(self._with_all, alone))
        if without is None or self._whole_error is None or not math.isfinite(without + self._whole_error):
            return trial
        return dataclasses.replace(trial, without=without, gain=self._whole_error**2 - without**2)


def _undecided(trials: list[_Trial]) -> _Trial | None:
    """Return the most harmful group that may hold a layer worth naming, as none does more than its group."""
    by_effect = sorted(trials, key=lambda trial: -trial.effect)
    for place, trial in enumerate(by_effect):
        may_matter = place < _NAMED or trial.effect >= _CONTENDS * by_effect[0].effect
        if may_matter and len(trial.layers) > 1:
            return trial
    return None


def _losses(layers: Sequence[LossyLayer]) -> list[Loss]:
    return [loss for layer in layers for loss in layer.losses]


def placed(cause: Cause, costly: Costly) -> Cause:
    """Return the cause of an exceeded budget or bound, moved to a layer that costs much."""
    layer, finding = costly.layer, cause.finding
    there = blame.finding_at(layer.steps, finding.kind, finding.error, finding.limit, finding.detail)
    return dataclasses.replace(cause, shadow=layer.shadow, row=layer.rows[0]).but(
        modules=there.modules,
        op=there.op,
        source=there.source,
        code=there.code,
        torch_code=there.torch_code,
        nodes=costly.cost.nodes,
        file=costly.cost.file,
        effect=costly.cost.effect,
    )
