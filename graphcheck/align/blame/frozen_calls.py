"""Finds the module whose branch or loop an export froze, where that decides which other modules run.

The layers that then differ are innocent: the model calls them more or less often than on the sample, and the
graph goes on as it did there.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.reference.tape import Site, Step, Tape, Value


def relocated(cause: Cause, first: Shadow) -> Cause | None:
    """Return a fault at the module that made other calls than on the `first` input; None if none did."""
    shadow = cause.shadow
    if shadow is None or cause.value is None or not _goes_on_as_before(cause, shadow, first):
        return None

    before, now = first.tape.calls(), shadow.tape.calls()
    for step in _involved(cause, shadow, first):
        path = list(_outwards(step.site.module))
        varying = [module for module in path if before[module] != now[module]]
        if not varying:
            continue
        called = varying[-1]
        caller = next((module for module in path[path.index(called) + 1 :] if now[module]), "")
        site = _deciding_line(shadow.tape, caller, cause.value, step)
        counts = f"calls of {called}: {now[called]} here, {before[called]} on the sample"
        return cause.but(
            modules=list(dict.fromkeys([caller, called, *cause.finding.modules]))[: blame.MOST_MODULES],
            op=step.op,
            source=site.source,
            code=blame.code_at(site),
            detail=counts if cause.row else cause.finding.detail,
            hint="a branch or a loop here was frozen at export, and holds for that sample only",
        )
    return None


def _goes_on_as_before(cause: Cause, shadow: Shadow, first: Shadow) -> bool:
    """A graph that follows the model runs other nodes, or gives a result that the sample had no use for."""
    if not {item.name for item in shadow.catalog.items} <= {item.name for item in first.catalog.items}:
        return False
    if cause.row is None:
        return True
    return first.catalog.claimed(first.catalog.position[shadow.catalog.items[cause.row.partner.index].name])


def _involved(cause: Cause, shadow: Shadow, first: Shadow) -> Iterator[Step]:
    """Yield the steps of the faulty span, and those for which its nodes stood on the first input."""
    assert cause.value
    yield from shadow.span(cause.row.value if cause.row else cause.value)
    for index in shadow.catalog.span(cause.row.partner.index)[0] if cause.row else ():
        same = first.catalog.position[shadow.catalog.items[index].name]
        for value in first.catalog.claims.get(first.catalog.family[same], ()):
            if value.step:
                yield value.step


def _outwards(module: str) -> Iterator[str]:
    """Yield a module and those that hold it, but for the model itself."""
    while module:
        yield module
        module = module.rpartition(".")[0]


def _deciding_line(tape: Tape, caller: str, faulty: Value, called: Step) -> Site:
    """Return where the caller last read a tensor's value, or else the nearest known line to its call."""
    end = faulty.step.index if faulty.step else 0
    for step in reversed(tape.steps[:end]):
        if step.name == "local_scalar_dense" and step.site.module == caller:
            return step.site

    # An op of one of torch's own modules is noted at the line that called that.
    own = [entry.site for entries in tape.returns.values() for entry in entries if entry.module == caller]
    return own[0] if own and own[0].file != called.site.file else called.site
