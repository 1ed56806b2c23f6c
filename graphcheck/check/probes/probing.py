"""Takes the probes through a candidate. Outputs come first, and layers only where they differ."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from graphcheck import progress
from graphcheck.align.blame import Cause, frozen_calls, frozen_numbers
from graphcheck.check.call import tap_shift
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import shows_more
from graphcheck.check.call.observing import calibrated, observe
from graphcheck.check.probes import thorough
from graphcheck.check.probes.axes import DynamicAxes
from graphcheck.check.probes.pursuit import Pursuit
from graphcheck.check.probes.quick import QuickProbes, Tried
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.errors import ProviderCrash
from graphcheck.interface.candidate import Runnable
from graphcheck.options import Options
from graphcheck.reference.model import Case, Reference
from graphcheck.reference.tape import Site
from graphcheck.results import Gap, Sizes
from graphcheck.verdict import severity

# Failing probes in a row that show only what is known, after which the like of them are not looked into.
_MOST_REPEATS = 3


@dataclass
class Probed:
    """What the probes of one sample showed."""

    examined: list[Examination] = field(default_factory=list)
    sizes: list[Sizes] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


@dataclass(frozen=True)
class ProbeStart:
    """The examined call that probes are derived from."""

    reference: Reference
    first: Examination[Runnable]
    options: Options


def probed(start: ProbeStart, *, fails: bool) -> Probed:
    """Try the probes that the options ask for. The quick ones add nothing to a run that `fails` already."""
    asked = start.options.probe
    if asked is False or (fails and not asked):
        return Probed()
    return _Probing(start.reference, start.first, start.options).through()


class _Probing:
    def __init__(self, reference: Reference, first: Examination[Runnable], options: Options) -> None:
        self._first = first
        self._options = options
        self._runner = ProbeRunner(reference, first.candidate, first.case, options.skip_input)
        self._low_precision = first.tolerance.policy.lossy
        self._found = Probed()
        self._repeats = {True: 0, False: 0}  # among the degenerate probes, and among the others
        self._passed_over = 0
        self._examined_lines = _lines_of(first.case)

    def through(self) -> Probed:
        # Such a provider compiles the graph again for each size, which may take minutes.
        recompiles = self._first.candidate.compiles
        quick = QuickProbes(self._runner, policy=self._first.tolerance.policy, extras=not recompiles)
        try:
            for tried in quick:
                self._found.examined.append(seen := self._narrowed(tried, quick))
                if seen.is_faulty:
                    break
            self._pursue()
            if self._options.probe:
                notices = self._found.notices
                for case in thorough.cases(self._runner, low_precision=self._low_precision, notices=notices):
                    self._try_thoroughly(case)
        except ProviderCrash as crash:  # as for lack of memory, which must not cost the samples their verdict
            self._found.gaps.append(Gap("the remaining probes", crash.cause.splitlines()[0]))
        if self._passed_over:
            self._found.notices.append(
                f"{self._passed_over} more probes were not compared, as the last ones showed nothing new."
            )
        self._found.sizes = self._sizes(quick.axes)
        return self._found

    def _pursue(self) -> None:
        """Try to make an output show a wrong layer, where none has so far."""
        known = [self._first, *self._found.examined]
        start = next(filter(_hides_a_wrong_layer, known), None)
        if start is None or self._low_precision or any(seen.is_faulty for seen in known):
            return
        for case in Pursuit(self._runner, start.case):
            self._found.examined.append(seen := _as_one_story(self._examined_if_due(self._observed(case))))
            if seen.is_faulty:
                return

    def _observed(self, case: Case) -> Examination[Runnable]:
        progress.step(f"trying {case.label}")
        return calibrated(observe(case, self._first.candidate, self._options))

    def _narrowed(self, tried: Tried, quick: QuickProbes) -> Examination:
        """Return the examination of a quick probe or, if it shows a fault, of the one change that does."""
        seen = self._examined_if_due(self._observed(tried.case))
        for part in tried.parts if seen.is_faulty else ():
            case = quick.run(part)
            if case and (alone := self._examined_if_due(self._observed(case))).is_faulty:
                return _as_one_story(alone)
        return _as_one_story(seen)

    def _examined_if_due(self, seen: Examination[Runnable]) -> Examination[Runnable]:
        # No draws are spent on a quick probe, so only its layers can tell about a random output.
        is_random = seen.case.quick and any(output.kind == "distribution" for output in seen.outputs.values())
        lines = _lines_of(seen.case)
        takes_a_new_path = seen.case.quick and not lines <= self._examined_lines
        if seen.is_suspect or is_random or takes_a_new_path or tap_shift.loses_much_more(seen, self._first):
            self._examined_lines |= lines
            seen = examine(seen)
        if seen.causes:
            return seen.but(causes=tuple(map(self._where_it_was_frozen, seen.causes)))
        seen.observation.discard()
        return seen.released()

    def _where_it_was_frozen(self, cause: Cause) -> Cause:
        first = self._first
        at_a_caller = first.written and frozen_calls.relocated(cause, first.written.shadow)
        return at_a_caller or frozen_numbers.relocated(cause, first.case.tape)

    def _try_thoroughly(self, case: Case) -> None:
        known = [self._first, *self._found.examined]
        # Only a probe that could still change the verdict must be compared.
        is_settled = case.degenerate or any(each.is_faulty for each in known)
        if is_settled and self._repeats[case.degenerate] >= _MOST_REPEATS:
            self._passed_over += 1
            return
        seen = self._observed(case)
        if self._low_precision:  # a budget would hide most of what such a probe is aimed at
            seen = examine(seen)
        seen = self._examined_if_due(seen) if seen.alignment is None else seen
        if seen.causes:
            is_news = shows_more(seen.causes, [cause for each in known for cause in each.causes])
            self._repeats[case.degenerate] = 0 if is_news else self._repeats[case.degenerate] + 1
        self._found.examined.append(seen if seen.causes else seen.released())

    def _sizes(self, axes: DynamicAxes) -> list[Sizes]:
        cases = [self._first.case, *(seen.case for seen in self._found.examined)]
        found = []
        for path, number in axes.names:
            tried = {case.inputs[path].shape[number] for case in cases}
            found.append(Sizes(path, number, sorted(tried), self._first.case.file))
        return found


def _lines_of(case: Case) -> set[Site]:
    """Return the lines of the model that compute something from the inputs."""
    return {step.site for step in case.tape.steps if not step.moves and any(v.dynamic for v in step.outputs)}


def _hides_a_wrong_layer(seen: Examination) -> bool:
    """Say whether a layer is only warned of, although it feeds an output."""
    unshown = [cause for cause in seen.causes if cause.finding.leniency == severity.UNSHOWN]
    return any(seen.reach(cause).intersection(seen.case.tape.outputs) for cause in unshown)


def _as_one_story(seen: Examination) -> Examination:
    """Keep a probe's first fault. The sample passed, so what else differs follows from the same change."""
    errors = [cause for cause in seen.causes if cause.finding.severity == "error"]
    if len(errors) < 2:
        return seen
    warnings = [cause for cause in seen.causes if cause not in errors]
    return seen.but(causes=(*warnings, functools.reduce(Cause.with_twin, errors)))
