"""One fault is one finding, however many calls and runs show it."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from graphcheck.align.blame import Cause
from graphcheck.check.call.examination import Examination
from graphcheck.verdict.severity import UNSHOWN

Shown = tuple[Cause, Examination]  # a cause, and the call that shows it


def same_fault(one: Cause, other: Cause, *, loosely: bool = False) -> bool:
    """Say whether two runs found the same fault. Runs that are fused differently agree only `loosely`."""
    if one.value is None or other.value is None:  # a fault of the whole model
        if one.value is not other.value or one.finding.kind != other.finding.kind:
            return False
        return one.finding.kind != "interface" or one.finding.modules == other.finding.modules

    if one.finding.modules[0] in _culprits(other) or other.finding.modules[0] in _culprits(one):
        return True
    share_a_module = not set(one.finding.modules).isdisjoint(other.finding.modules)
    share_a_node = not set(one.finding.nodes).isdisjoint(other.finding.nodes)
    return share_a_module and (loosely or share_a_node)


def _culprits(cause: Cause) -> set[str]:
    """Return the likeliest module of each place where a fault shows."""
    return {place.finding.modules[0] for place in (cause, *cause.twins)}


def shows_more(causes: Iterable[Cause], known: Collection[Cause]) -> bool:
    """Say whether one of the causes is a new fault, or a known one that is graver here."""
    for cause in causes:
        as_grave = [other for other in known if other.finding.severity in ("error", cause.finding.severity)]
        if not any(same_fault(cause, other) for other in as_grave):
            return True
    return False


def merged(examined: Iterable[Examination]) -> list[Shown]:
    """Return each fault once, in execution order: from its first call, or the first to make it an error."""
    kept: list[Shown] = []
    for seen in examined:
        from_earlier_calls = len(kept)
        for cause in seen.causes:
            twin = _index_of_twin(cause, kept[:from_earlier_calls])
            if twin is None:
                kept.append((cause, seen))
            elif cause.finding.severity == "error" and kept[twin][0].finding.severity != "error":
                kept[twin] = (cause, seen)

    files = [cause.finding.file for cause, _ in kept]

    def place(shown: Shown) -> tuple[int, int, int]:
        cause, _ = shown
        return cause.finding.step or 0, files.index(cause.finding.file), cause.position

    return sorted(kept, key=place)


def _index_of_twin(cause: Cause, known: list[Shown]) -> int | None:
    for index, (earlier, _) in enumerate(known):
        # A fault that no output showed at first may be placed otherwise on the input that does show it.
        if same_fault(earlier, cause, loosely=earlier.finding.leniency == UNSHOWN):
            return index
    return None
