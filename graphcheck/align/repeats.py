"""One fault that several rows show is one cause: a node that does several modules' work, or a setting."""

from __future__ import annotations

import dataclasses

from graphcheck.align import blame, weights
from graphcheck.align.blame import Cause
from graphcheck.reference.tape import Step, Value


def once(causes: list[Cause]) -> list[Cause]:
    """Keep the first of each such group."""
    kept: list[Cause] = []
    for cause in sorted(causes, key=lambda cause: cause.position):
        twin = next((i for i, other in enumerate(kept) if _shared(other) & _shared(cause)), None)
        if twin is None:
            kept.append(cause)
        else:
            ours, theirs = kept[twin].finding.modules, cause.finding.modules
            kept[twin] = kept[twin].but(
                modules=[*dict.fromkeys([ours[0], theirs[0], *ours, *theirs])][: blame.MOST_MODULES]
            )
    lines: dict[object, list[Cause]] = {}
    for cause in kept:
        lines.setdefault((cause.finding.source, cause.finding.op), []).append(cause)
    return [cause for group in lines.values() for cause in _of_one_line(group)]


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


def _of_one_line(group: list[Cause]) -> list[Cause]:
    """A line with no weights of its own that fails in every module that runs it has one wrong setting."""
    shadow, rows = group[0].shadow, [cause.row for cause in group if cause.row and cause.partner]
    if len(group) < 2 or shadow is None or len(rows) < len(group):
        return group
    spans = [set(blame.busy_steps(shadow, row.value)) for row in rows]
    common = set.intersection(*spans)
    if any(weights.leaves_of(step) for steps in spans for step in steps - common):
        return group
    # Modules of one kind, as a model's windowed layers are, are told by what they alone compute with.
    line, reads = group[0].finding.source, _tables(common)
    passing = (row.value for row in shadow.rows.values() if row.verdict.passed and row.value.dynamic)
    sound = [
        steps
        for steps in map(shadow.span, passing)
        if any(s.site.source == line and s.op == group[0].finding.op for s in steps)
    ]
    if any(reads <= _tables(set(steps)) for steps in sound):
        return group
    first, others = group[0], [cause.finding.modules[0] for cause in group[1:]]
    names = ", ".join(others[: blame.MOST_MODULES]) + ", ..." * (len(others) > blame.MOST_MODULES)
    detail = "; ".join(
        filter(
            None,
            (first.finding.detail, f"it errs likewise in {names}, so a setting that they share is wrong"),
        )
    )
    tables = blame.modules_of(
        sorted((step for step in common if weights.leaves_of(step)), key=lambda step: step.index)
    )
    modules = [*dict.fromkeys([first.finding.modules[0], *tables, *first.finding.modules])][
        : blame.MOST_MODULES
    ]
    return [
        dataclasses.replace(first, also=tuple(c.value for c in group[1:] if c.value)).but(
            modules=modules, detail=detail
        )
    ]


def _tables(steps: set[Step]) -> set[Value]:
    return {value for step in steps for value in step.outputs}
