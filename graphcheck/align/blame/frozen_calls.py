"""Finds the module whose branch or loop an export froze, where that decides which other modules run.

The idea: the layers that then differ are innocent. The model calls them more or less often than on the first
input, which is the sample, and the graph goes on as it did there. So count each module's calls on both tapes,
and blame the caller of the outermost module whose count changed.

The invariant: a fault is moved only where the graph did the same on both inputs, and the model did not.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.findings import frozen_hint, leading_modules
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference.tape import Site, Step, Tape, Value


def moved_to_frozen_call(cause: Cause, first: Shadow) -> Cause | None:
    """Return a fault at the module that made other calls than on the `first` input; None if none did."""
    shadow = cause.shadow
    if shadow is None or cause.value is None or not _graph_runs_as_before(shadow, cause.row, first):
        return None

    calls_before = first.tape.calls()
    calls_now = shadow.tape.calls()
    for step in _involved_steps(shadow, cause.value, cause.row, first):
        path = _with_parents(step.site.module)
        varying = [module for module in path if calls_before[module] != calls_now[module]]
        if not varying:
            continue

        called = varying[-1]
        caller = _caller_of(called, calls_now)
        site = _deciding_line(shadow.tape, caller, cause.value, step)
        counts = f"calls of {called}: {calls_now[called]} here, {calls_before[called]} on the sample"
        return cause.but(
            modules=leading_modules([caller, called, *cause.finding.modules]),
            op=step.op,
            source=site.source,
            code=site.code,
            torch_code=site.torch_code,
            detail=counts if cause.row else cause.finding.detail,
            hint=frozen_hint("a branch or a loop", shadow),
        )
    return None


def _graph_runs_as_before(shadow: Shadow, row: Row | None, first: Shadow) -> bool:
    """Say whether the graph did on this input what it did on the first.

    A graph that follows the model runs other nodes, or gives a result that the first input had no use for.
    """
    runs_other_nodes = any(item.name not in first.catalog.position for item in shadow.catalog.items)
    if runs_other_nodes:
        return False
    if row is None:
        return True
    return first.catalog.claimed(_index_on_first(shadow, row.partner.index, first))


def _index_on_first(shadow: Shadow, index: int, first: Shadow) -> int:
    """Return where the first input's trace has the tensor of the same name."""
    return first.catalog.position[shadow.catalog.items[index].name]


def _involved_steps(shadow: Shadow, faulty: Value, row: Row | None, first: Shadow) -> Iterator[Step]:
    """Yield the steps of the faulty span, then those for which its nodes stood on the first input."""
    if row is None:
        yield from shadow.span(faulty)
        return

    yield from shadow.span(row.value)
    inside, _ = shadow.catalog.span(row.partner.index)
    for index in inside:
        family = first.catalog.family[_index_on_first(shadow, index, first)]
        for value in first.catalog.claims.get(family, ()):
            if value.step:
                yield value.step


def _with_parents(module: str) -> list[str]:
    """Return a module and those that hold it, from the inside out, without the model itself."""
    path = []
    while module:
        path.append(module)
        module = module.rpartition(".")[0]
    return path


def _caller_of(module: str, calls: Mapping[str, int]) -> str:
    """Return the nearest parent of a module that was called itself, which a ModuleList never is."""
    for parent in _with_parents(module)[1:]:
        if calls[parent]:
            return parent
    return ""


def _deciding_line(tape: Tape, caller: str, faulty: Value, called: Step) -> Site:
    """Return where the caller last read a tensor's value, or else the nearest known line to its call."""
    end = faulty.step.index if faulty.step else 0
    for step in reversed(tape.steps[:end]):
        if step.name == "local_scalar_dense" and step.site.module == caller:
            return step.site

    # An op of one of torch's own modules is noted at the line that called that module. So a step that is
    # noted in the caller's file is nearer to the call than the caller's return is.
    returning = _site_of_return(tape, caller)
    if returning is None or returning.file == called.site.file:
        return called.site
    return returning


def _site_of_return(tape: Tape, module: str) -> Site | None:
    """Return a site at which a module returned a tensor, if it did."""
    for entries in tape.returns.values():
        for entry in entries:
            if entry.module == module:
                return entry.site
    return None
