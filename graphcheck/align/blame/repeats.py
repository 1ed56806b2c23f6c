"""Joins the causes that are one fault: a node that does several modules' work, or a setting that they share.

The idea: each cause gets *marks*, such as its nodes or its stored weight, and two causes with a mark in
common are one. Then, where a line without weights fails in too many of the modules that run it, those causes
are one too, since such modules have nothing of their own that could be wrong.

The invariant: no cause is lost. The earliest of a group is kept, and the others become its twins.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.findings import MOST_MODULES, leading_modules, modules_of
from graphcheck.align.blame.span_steps import busy_steps, norms_that_no_reader_clears
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import resync, weights
from graphcheck.reference.tape import Step
from graphcheck.results import spelled_module

_FEWEST_ALIKE = 3  # two faults on one line may be chance, unless no other module runs it
_LEAST_SHARE = 1 / 6  # of the modules that run a line: Gemma's layers without a window are as rare


class _OpOnLine(NamedTuple):
    """An op on a line of the model's source, whichever module runs it."""

    line: tuple[str | None, int]
    op: str

    @classmethod
    def of(cls, step: Step) -> _OpOnLine:
        return cls(step.site.running_line, step.op)


def once(causes: list[Cause]) -> list[Cause]:
    """Return one cause for each fault, with the other places that show it as its twins."""
    return _joined_by_setting(_joined_by_marks(causes))


def _joined_by_marks(causes: list[Cause]) -> list[Cause]:
    """Return the causes in execution order, each joined to the first one with which it shares a mark."""
    kept: list[Cause] = []
    owners: dict[Hashable, int] = {}  # for each mark, the position in `kept` of the first cause that had it
    for cause in sorted(causes, key=lambda cause: cause.position):
        marks = _marks_of(cause)
        owner = min((owners[mark] for mark in marks if mark in owners), default=None)
        if owner is None:
            owner = len(kept)
            kept.append(cause)
        else:
            kept[owner] = _joined(kept[owner], cause)
        for mark in marks:
            owners.setdefault(mark, owner)
    return kept


def _marks_of(cause: Cause) -> set[Hashable]:
    """Return what another cause shares with this one if the two are one fault."""
    marks: set[Hashable] = set()
    for occurrence in cause.occurrences:
        if occurrence.finding.nodes:
            marks.add(tuple(occurrence.finding.nodes))
        marks.update(_swapped_tensors(occurrence))
        marks.update(_stored_weights(occurrence))
        if occurrence.shadow is not None:
            marks.update(norms_that_no_reader_clears(occurrence.shadow, _steps_of_row(occurrence)))
    if _is_weightless(cause):  # two calls of one submodule, as of a rotation for queries and for keys
        for step in _steps_of_row(cause):
            if step.site.module and step.outputs[0].dynamic:
                marks.add((_place_of(step, cause.shadow), step.op))
    return marks


def _place_of(step: Step, shadow: Shadow | None) -> Hashable:
    """Return a step's line; or its module if that is one op, since the line is then each caller's own."""
    assert shadow is not None
    module = step.site.first_path
    ops = {other.op for other in shadow.steps if other.site.first_path == module and not other.moves}
    has_children = any(other.site.first_path.startswith(f"{module}.") for other in shadow.steps)
    return module if len(ops) == 1 and not has_children else step.site


def _swapped_tensors(cause: Cause) -> list[int]:
    """Return the families of the tensor that was taken for a wrong operand, and of the right one.

    Where two operands changed places, both causes have the same two.
    """
    shadow = cause.shadow
    if shadow is None or cause.row is None or cause.row.operand is None:
        return []
    operand, taken = cause.row.operand
    partners = [taken]
    if operand in shadow.rows:
        partners.append(shadow.rows[operand].partner)
    return [shadow.catalog.family[partner.index] for partner in partners]


def _stored_weights(cause: Cause) -> list[str]:
    """Name the weights in a few bits that a cause is about. Such a cause has no partner."""
    if cause.shadow is None or cause.partner is not None:
        return []
    matched = cause.shadow.weights
    return [weight.stored.name for weight in matched if weight.step.outputs[0] is cause.value]


def _joined(first: Cause, other: Cause) -> Cause:
    """Return the first cause with the other as its twin.

    One node may do the work of several modules, and each of them is then named.
    """
    if first.finding.nodes == other.finding.nodes:
        likeliest = [first.finding.modules[0], other.finding.modules[0]]
        first = first.but(modules=leading_modules(likeliest + first.finding.modules + other.finding.modules))
    return first.with_twin(other)


def _joined_by_setting(causes: list[Cause]) -> list[Cause]:
    """Return the causes with one in place of all those that a weightless line has in many modules."""
    failures: collections.Counter[_OpOnLine] = collections.Counter()
    for cause in causes:
        if _is_weightless(cause):
            failures.update(_OpOnLine.of(step) for step in _wrong_steps(cause))

    joined: list[Cause] = []
    for line, count in failures.items():
        if count < 2:
            continue
        modules = _modules_failing_alike(causes, line)
        if len(modules) < 2:
            continue
        group = [cause for cause in causes if not _faulty_modules(cause).isdisjoint(modules)]
        if len(group) == 1 and group[0] in joined:  # another of their lines has joined them already
            continue
        causes = [cause for cause in causes if cause not in group]
        joined.append(_cause_of_setting(group, modules))
        causes.append(joined[-1])
    return causes


def _modules_failing_alike(causes: list[Cause], line: _OpOnLine) -> list[str]:
    """Return the failing modules among those that run a line, if they are too many for chance."""
    shadows = [cause.shadow for cause in causes if cause.shadow]
    steps = [step for step in _searched_steps(shadows[0]) if _OpOnLine.of(step) == line]
    running = list(dict.fromkeys(step.site.module for step in steps))

    faulty: set[str] = set()
    for cause in causes:
        faulty |= _faulty_modules(cause)
    failing = [module for module in running if module in faulty]

    all_fail = len(failing) == len(running)
    many_fail = len(failing) >= max(_FEWEST_ALIKE, _LEAST_SHARE * len(running))
    return failing if all_fail or many_fail else []


def _searched_steps(shadow: Shadow) -> list[Step]:
    """Return the steps up to where the search for faults stopped. Nothing is known of the later ones."""
    faults = shadow.faults
    if len(faults) < resync.MAX_FAULTS:
        return shadow.steps
    return [step for step in shadow.steps if step.outputs[0].index <= faults[-1].value.index]


def _cause_of_setting(group: list[Cause], modules: list[str]) -> Cause:
    """Return the earliest cause of a group, saying that the other `modules` err in the same way."""
    first, *later = sorted(group, key=lambda cause: cause.position)
    # What the modules share may be a table that is made from a buffer, as the rotary one is.
    table_steps = [
        step for step in _steps_of_row(first) if weights.leaves_of(step) and not step.outputs[0].dynamic
    ]
    named = [first.finding.modules[0], modules[0], *modules_of(table_steps), *first.finding.modules]

    others = modules[1:]
    listed = ", ".join(map(spelled_module, others[:MOST_MODULES]))
    if len(others) > MOST_MODULES:
        listed += ", ..."

    joined = first.but(modules=leading_modules(named))
    for cause in later:
        joined = joined.with_twin(cause)
    return joined.adding(f"it errs likewise in {listed}, so look for what they share")


def _faulty_modules(cause: Cause) -> set[str]:
    """Return the module that a cause blames, and those of its wrong steps; none if it has no partner."""
    if cause.partner is None:
        return set()
    modules = {step.site.module for step in _wrong_steps(cause)}
    modules.add(cause.finding.modules[0])
    return modules


def _wrong_steps(cause: Cause) -> list[Step]:
    """Return, for each row that shows a cause, its last step that computes something."""
    steps = []
    for occurrence in cause.occurrences:
        if occurrence.row is None or occurrence.partner is None:
            continue
        last = occurrence.row.value.step
        if last is not None and last.op != "output":
            computing = [step for step in _steps_of_row(occurrence) if not step.moves]
            steps += computing[-1:]
    return steps


def _steps_of_row(cause: Cause) -> list[Step]:
    """Return the busy steps of the row that shows a cause, if a row does."""
    if cause.shadow is None or cause.row is None:
        return []
    return busy_steps(cause.shadow, cause.row.value)


def _is_weightless(cause: Cause) -> bool:
    """Say whether a cause is a pair whose span applies no weights to the data.

    A table that is made without the data, as the rotary one is, belongs to no single module.
    """
    if cause.partner is None:
        return False
    return not any(step.outputs[0].dynamic and weights.leaves_of(step) for step in _steps_of_row(cause))
