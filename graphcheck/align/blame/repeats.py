"""One fault that several rows show is one cause: a node that does several modules' work, or a setting."""

from __future__ import annotations

import collections
import functools

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.search import resync, weights
from graphcheck.reference.tape import Step

_FEWEST_ALIKE = 3  # two faults on one line may be chance, unless no other module runs it
_LEAST_SHARE = 1 / 6  # of the modules that run a line: Gemma's layers without a window are as rare


def once(causes: list[Cause]) -> list[Cause]:
    """Keep the first of each such group."""
    kept: list[Cause] = []
    owners: dict[object, int] = {}  # each mark's place among the kept
    for cause in sorted(causes, key=lambda cause: cause.position):
        marks = {mark for each in (cause, *cause.twins) for mark in _shared(each)}
        if _is_weightless(cause):  # two calls of one submodule, as of a rotation for queries and for keys
            marks.update((s.site, s.op) for s in _steps(cause) if s.site.module and s.outputs[0].dynamic)
        twin = min((owners[mark] for mark in marks if mark in owners), default=len(kept))
        kept[twin : twin + 1] = [_joined(kept[twin], cause) if twin < len(kept) else cause]
        owners = dict.fromkeys(marks, twin) | owners
    lines = (_place(step) for cause in kept if _is_weightless(cause) for step in _wrong_steps(cause))
    for line, count in collections.Counter(lines).items():
        if count > 1 and len(failing := _of_one_setting(kept, line)) > 1:
            group = [cause for cause in kept if cause.partner and {*failing} & {*_homes(cause)}]
            kept = [cause for cause in kept if cause not in group] + [_as_one(group, failing)]
    return kept


def _joined(first: Cause, other: Cause) -> Cause:
    """One node may do the work of several modules, and each of them is then named."""
    ours, theirs = first.finding.modules, other.finding.modules
    if first.finding.nodes == other.finding.nodes:
        first = first.but(
            modules=[*dict.fromkeys([ours[0], theirs[0], *ours, *theirs])][: blame.MOST_MODULES]
        )
    return first.with_twin(other)


def _wrong_steps(cause: Cause) -> list[Step]:
    """Return the last step that computes something of each row that shows a cause."""
    steps: list[Step] = []
    for each in (cause, *cause.twins):
        if each.row and each.partner and each.row.value.step and each.row.value.step.op != "output":
            steps += [step for step in _steps(each) if not step.moves][-1:]
    return steps


def _homes(cause: Cause) -> list[str]:
    return [*(step.site.module for step in _wrong_steps(cause)), cause.finding.modules[0]]


def _place(step: Step) -> object:
    return step.site.source, step.op


def _shared(cause: Cause) -> set[object]:
    """What two causes share if they are one: their nodes, a weight, or two operands that changed places."""
    marks: set[object] = {tuple(cause.finding.nodes)} if cause.finding.nodes else set()
    shadow, row = cause.shadow, cause.row
    if shadow and row and row.operand:
        own = [shadow.rows[row.operand[0]].partner] if row.operand[0] in shadow.rows else []
        marks.update(shadow.catalog.family[partner.index] for partner in (row.operand[1], *own))
    for weight in shadow.weights if shadow and not cause.partner else ():
        marks.update([weight.match.stored.name] * (weight.step.outputs[0] is cause.value))
    return marks


def _steps(cause: Cause) -> list[Step]:
    return blame.busy_steps(cause.shadow, cause.row.value) if cause.shadow and cause.row else []


def _is_weightless(cause: Cause) -> bool:
    """A table that is made without the data, as the rotary one is, belongs to no single module."""
    return bool(cause.partner) and not any(
        s.outputs[0].dynamic and weights.leaves_of(s) for s in _steps(cause)
    )


def _of_one_setting(causes: list[Cause], line: object) -> list[str]:
    """Return the failing modules among those that run a line, if they are too many for chance."""
    shadow = next(cause.shadow for cause in causes if cause.shadow)
    stopped = len(shadow.faults) >= resync.MAX_FAULTS
    steps = [
        step for step in shadow.steps if not stopped or step.outputs[0].index <= shadow.faults[-1].value.index
    ]
    running = dict.fromkeys(step.site.module for step in steps if _place(step) == line)
    homes = {module for cause in causes if cause.partner for module in _homes(cause)}
    failing = [module for module in running if module in homes]
    many = len(failing) >= max(_FEWEST_ALIKE, _LEAST_SHARE * len(running))
    return failing if many or len(failing) == len(running) else []


def _as_one(group: list[Cause], modules: list[str]) -> Cause:
    first, *others = sorted(group, key=lambda cause: cause.position)
    names = ", ".join(modules[1 : 1 + blame.MOST_MODULES]) + ", ..." * (len(modules) > 1 + blame.MOST_MODULES)
    said = f"it errs likewise in {names}, so look for what they share"
    tables = blame.modules_of([s for s in _steps(first) if weights.leaves_of(s) and not s.outputs[0].dynamic])
    named = [*dict.fromkeys([first.finding.modules[0], modules[0], *tables, *first.finding.modules])]
    detail = "; ".join(filter(None, (first.finding.detail, said)))
    return functools.reduce(Cause.with_twin, others, first).but(
        modules=named[: blame.MOST_MODULES], detail=detail
    )
