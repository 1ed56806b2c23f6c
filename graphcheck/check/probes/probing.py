"""Takes the probes through a candidate. Outputs come first, and layers only where they differ.

The quick probes run until one fails. If none does and a wrong layer is only warned of, the pursuit tries to
make an output show it. With `--probe`, the thorough probes follow in any case.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from graphcheck import progress
from graphcheck.align.blame import Cause, frozen_calls, frozen_numbers
from graphcheck.check.call import tap_shift
from graphcheck.check.call.examination import Examination
from graphcheck.check.call.layers import examine
from graphcheck.check.call.merging import shows_more
from graphcheck.check.call.observing import calibrated, observe
from graphcheck.check.probes import branches, idle_settings, table_rows, thorough
from graphcheck.check.probes.pursuit import Pursuit
from graphcheck.check.probes.quick import QuickProbes, Tried
from graphcheck.check.probes.runner import ProbeRunner
from graphcheck.check.probes.sizes.axes import DynamicAxes
from graphcheck.check.probes.waking import Waking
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


def try_probes(start: ProbeStart, *, fails_already: bool, checked: Sequence[Case] = ()) -> Probed:
    """Try the probes that the options ask for. The quick ones add nothing to a run that fails already.

    The branches that the `checked` calls took need no probe.
    """
    is_turned_off = start.options.probe is False
    is_thorough = bool(start.options.probe)
    if is_turned_off or (fails_already and not is_thorough):
        return Probed()
    return _Probing(start, checked).run()


@dataclass
class _Streak:
    """Counts the failing probes in a row that showed only what was known."""

    length: int = 0

    def note(self, *, is_news: bool) -> None:
        self.length = 0 if is_news else self.length + 1


class _Probing:
    """One pass through the probes of a sample."""

    def __init__(self, start: ProbeStart, checked: Sequence[Case]) -> None:
        first = start.first
        self._checked = checked
        self._first = first
        self._options = start.options
        self._runner = ProbeRunner(start.reference, first.candidate, first.case, start.options.skip_input)
        self._low_precision = first.tolerance.policy.lossy
        self._probed = Probed()
        self._examined_lines = _computing_lines(first.case)
        self._ordinary_repeats = _Streak()
        self._degenerate_repeats = _Streak()
        self._passed_over = 0  # thorough probes that were not compared, after too many repeats

    def run(self) -> Probed:
        """Try all the probes, and return what they showed."""
        # Such a provider compiles the candidate again for each size, which may take minutes.
        recompiles = self._first.candidate.compiles
        quick = QuickProbes(self._runner, policy=self._first.tolerance.policy, extras=not recompiles)
        try:
            self._try_quick_probes(quick)
            self._try_table_rows()
            self._try_idle_settings()
            self._pursue_hidden_fault()
            if self._options.probe:
                self._try_thorough_probes()
        except ProviderCrash as crash:  # as for lack of memory, which must not cost the samples their verdict
            self._probed.gaps.append(Gap("the remaining probes", crash.cause.splitlines()[0]))

        if not self._has_failed:
            self._probed.gaps += branches.untaken(self._runner, self._checked_cases)
        if self._passed_over:
            self._probed.notices.append(
                f"{self._passed_over} more probes were not compared, as the last ones showed nothing new."
            )
        self._probed.sizes = self._sizes_tried(quick.axes)
        return self._probed

    @property
    def _calls(self) -> list[Examination]:
        """The sample, and the probes so far."""
        return [self._first, *self._probed.examined]

    @property
    def _checked_cases(self) -> list[Case]:
        return [*self._checked, *(seen.case for seen in self._calls)]

    @property
    def _has_failed(self) -> bool:
        return any(seen.is_faulty for seen in self._calls)

    def _sizes_tried(self, axes: DynamicAxes) -> list[Sizes]:
        sizes = []
        for path, number in axes.names:
            tried = {seen.case.inputs[path].shape[number] for seen in self._calls}
            sizes.append(Sizes(path, number, sorted(tried), self._first.case.file))
        return sizes

    # The kinds of probe.

    def _try_quick_probes(self, quick: QuickProbes) -> None:
        for tried in quick:
            seen = _with_errors_merged(self._narrowed(tried))
            self._probed.examined.append(seen)
            if seen.is_faulty:
                return

    def _narrowed(self, tried: Tried) -> Examination:
        """Return the examination of a quick probe or, if a bundle fails, of the first part that does."""
        seen = self._compared(tried.case)
        if not seen.is_faulty:
            return seen
        for part in tried.parts:
            case = self._runner.run_quick(part)
            if case is None:
                continue
            alone = self._compared(case)
            if alone.is_faulty:
                return alone
        return seen

    def _try_table_rows(self) -> None:
        written = self._first.written
        if written is None or self._has_failed:
            return
        constants = [item for item in written.shadow.catalog.items if item.role == "constant"]
        for suspect in table_rows.suspects(self._runner, constants):
            # At low precision one wrong row among many is within the budget, so only its layer shows it.
            self._try_until_one_fails(table_rows.cases(self._runner, suspect), layers=self._low_precision)
            if self._has_failed:
                return
            gap = table_rows.unread(self._runner, suspect, self._checked_cases)
            if gap:
                self._probed.gaps.append(gap)

    def _try_idle_settings(self) -> None:
        written = self._first.written
        if written is None or self._has_failed or self._first.tolerance.policy.grid:
            return
        idle = idle_settings.find(self._first.candidate, written.shadow)
        waking = Waking(self._runner, idle, low_precision=self._low_precision)
        self._try_until_one_fails(waking, layers=True)  # a label or a budget may hide what they do
        if not self._has_failed:
            self._probed.gaps += waking.gaps()

    def _try_until_one_fails(self, cases: Iterable[Case], *, layers: bool = False) -> None:
        """Compare probes in turn; with `layers`, those are compared even where the outputs agree."""
        for case in cases:
            seen = _with_errors_merged(self._with_layers_if_due(self._observed(case), always=layers))
            self._probed.examined.append(seen)
            if seen.is_faulty:
                return

    def _pursue_hidden_fault(self) -> None:
        """Try to make an output show a wrong layer, where none has so far."""
        if self._low_precision or self._has_failed:
            return
        start = next(filter(_hides_a_wrong_layer, self._calls), None)
        if start is None:
            return
        self._try_until_one_fails(Pursuit(self._runner, start.case))

    def _try_thorough_probes(self) -> None:
        notices = self._probed.notices
        for case in thorough.cases(self._runner, low_precision=self._low_precision, notices=notices):
            self._try_thorough_probe(case)

    def _try_thorough_probe(self, case: Case) -> None:
        repeats = self._degenerate_repeats if case.degenerate else self._ordinary_repeats
        may_change_the_verdict = not case.degenerate and not self._has_failed
        if not may_change_the_verdict and repeats.length >= _MOST_REPEATS:
            self._passed_over += 1
            return

        seen = self._observed(case)
        if self._low_precision:  # a budget would hide most of what such a probe is aimed at
            seen = examine(seen)
        if seen.alignment is None:
            seen = self._with_layers_if_due(seen)

        if seen.causes:
            known_causes = [cause for earlier in self._calls for cause in earlier.causes]
            repeats.note(is_news=shows_more(seen.causes, known_causes))
        else:
            seen = seen.released()
        self._probed.examined.append(seen)

    # One probe.

    def _compared(self, case: Case) -> Examination[Runnable]:
        """Return the examination of a probe's outputs and, if they call for it, of its layers."""
        return self._with_layers_if_due(self._observed(case))

    def _observed(self, case: Case) -> Examination[Runnable]:
        progress.step(f"trying {case.label}")
        return calibrated(observe(case, self._first.candidate, self._options))

    def _with_layers_if_due(
        self, seen: Examination[Runnable], *, always: bool = False
    ) -> Examination[Runnable]:
        """Return a probe with its causes, or with its tensors freed if it has none."""
        lines = _computing_lines(seen.case)
        if always or self._needs_layers(seen, lines):
            self._examined_lines |= lines
            seen = examine(seen)
        if seen.causes:
            return seen.but(causes=tuple(map(self._moved_to_where_it_was_frozen, seen.causes)))
        seen.observation.discard()
        return seen.released()

    def _needs_layers(self, seen: Examination, lines: set[Site]) -> bool:
        """Say whether the outputs alone cannot settle a probe, which runs these lines of the model."""
        if seen.is_suspect:
            return True
        if seen.case.quick:
            # No draws are spent on a quick probe, so only its layers can tell about a random output.
            is_random = any(output.kind == "distribution" for output in seen.outputs.values())
            takes_a_new_path = not lines <= self._examined_lines
            if is_random or takes_a_new_path:
                return True
        return tap_shift.loses_much_more(seen, self._first)

    def _moved_to_where_it_was_frozen(self, cause: Cause) -> Cause:
        """Return a cause at the place where the conversion froze something of the sample's, if it did."""
        first = self._first
        if first.written:
            at_a_caller = frozen_calls.moved_to_frozen_call(cause, first.written.shadow)
            if at_a_caller:
                return at_a_caller
        return frozen_numbers.moved_to_frozen_number(cause, first.case.tape)


def _computing_lines(case: Case) -> set[Site]:
    """Return the lines of the model that compute something from the inputs."""
    lines = set()
    for step in case.tape.steps:
        if not step.moves and any(value.dynamic for value in step.outputs):
            lines.add(step.site)
    return lines


def _hides_a_wrong_layer(seen: Examination) -> bool:
    """Say whether a layer is only warned of, although it feeds an output."""
    unshown = [cause for cause in seen.causes if cause.finding.leniency == severity.UNSHOWN]
    return any(seen.reach(cause).intersection(seen.case.tape.outputs) for cause in unshown)


def _with_errors_merged(seen: Examination) -> Examination:
    """Return a probe with its later errors as twins of the first.

    The sample passed, so whatever else differs follows from the same change.
    """
    errors = [cause for cause in seen.causes if cause.finding.severity == "error"]
    if len(errors) < 2:
        return seen
    warnings = [cause for cause in seen.causes if cause not in errors]
    return seen.but(causes=(*warnings, functools.reduce(Cause.with_twin, errors)))
