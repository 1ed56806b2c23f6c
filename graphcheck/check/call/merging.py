"""One fault is one finding, however many samples and runs show it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from graphcheck.align.blame import Cause
from graphcheck.verdict.severity import UNSHOWN

T = TypeVar("T")


def same_fault(one: Cause, other: Cause, *, loosely: bool = False) -> bool:
    """Say whether two runs found the same fault. Graphs that are fused differently agree only `loosely`."""
    a, b = one.finding, other.finding
    if one.value is None or other.value is None:  # faults of the whole model
        return (
            one.value is other.value
            and a.kind == b.kind
            and (a.kind != "interface" or a.modules == b.modules)
        )
    shared = set(a.modules) & set(b.modules)
    heads = [{each.finding.modules[0] for each in (cause, *cause.twins)} for cause in (one, other)]
    known = a.modules[0] in heads[1] or b.modules[0] in heads[0]
    return known or bool(shared and (loosely or set(a.nodes) & set(b.nodes)))


def shows_more(causes: Iterable[Cause], known: Collection[Cause]) -> bool:
    """Say whether one of the causes is a fault that none of the known ones is, or is as gravely."""
    for cause in causes:
        as_grave = ("error", cause.finding.severity)
        if not any(same_fault(cause, other) and other.finding.severity in as_grave for other in known):
            return True
    return False


def _repeats(cause: Cause, earlier: Cause) -> bool:
    """A fault that no output showed at first may be placed otherwise on the input that does show it."""
    return same_fault(earlier, cause, loosely=earlier.finding.leniency == UNSHOWN)


def merged(runs: Iterable[list[T]], cause_of: Callable[[T], Cause]) -> list[T]:
    """Keep each fault's first run, or its first run that makes it an error; in execution order."""
    kept: list[T] = []
    for run in runs:
        earlier = len(kept)
        for item in run:
            cause = cause_of(item)
            twin = next((i for i in range(earlier) if _repeats(cause, cause_of(kept[i]))), None)
            if twin is None:
                kept.append(item)
            elif cause.finding.severity == "error" != cause_of(kept[twin]).finding.severity:
                kept[twin] = item
    files = list(dict.fromkeys(cause_of(item).finding.file for item in kept))

    def place(item: T) -> tuple[int, ...]:
        cause = cause_of(item)
        return cause.finding.step or 0, files.index(cause.finding.file), cause.position

    return sorted(kept, key=place)
