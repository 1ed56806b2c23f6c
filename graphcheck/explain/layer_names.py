"""Finds the value that a user means by a name: a module's, a tensor's or a node's."""

from __future__ import annotations

from collections.abc import Iterator

from graphcheck.align import blame
from graphcheck.align.match.shadow import Shadow
from graphcheck.reference.tape import Value


def value_called(shadow: Shadow, name: str, spoiled: set[Value], fault: Value | None = None) -> Value | None:
    """Return a value that both sides have for a name. The empty name is the whole model's.

    Args:
        shadow: The alignment to look in.
        name: A module's path, or the candidate's name for a tensor or a node.
        spoiled: The values that a fault reaches. Of one call's results, the first of those says most.
        fault: Of a module's calls, the one that this value lies in is taken, and without it the first.
    """
    results = sorted((value for value in shadow.rows if value.step), key=lambda value: value.index)
    if name:
        returned = _returned_by_module(shadow, name, spoiled, fault)
    else:
        returned = min(shadow.tape.outputs, key=lambda output: output not in spoiled, default=None)

    value = None if returned is None else _nearest_on_both_sides(shadow, returned, results)
    return value or _last_inside_module(shadow, name, results) or _named_by_candidate(shadow, name, results)


def known_names(shadow: Shadow) -> Iterator[str]:
    """Yield the names of the aligned results, and of the modules that returned a tensor."""
    for row in shadow.rows.values():
        if row.value.step:
            yield shadow.catalog.items[row.partner.index].name
    for returns in shadow.tape.returns.values():
        for returned in returns:
            yield returned.module


def _returned_by_module(
    shadow: Shadow, module: str, spoiled: set[Value], fault: Value | None
) -> Value | None:
    """Return a result of the first call of a module that ends after the `fault`."""
    fault_position = fault.step.index if fault and fault.step else -1
    by_rank = {}
    for value, returns in shadow.tape.returns.items():
        for returned in returns:
            if returned.module == module and returned.position > fault_position:
                rank = (returned.position, value not in spoiled, returned.place)
                by_rank[rank] = value
    return by_rank[min(by_rank)] if by_rank else None


def _nearest_on_both_sides(shadow: Shadow, value: Value, results: list[Value]) -> Value | None:
    """Return a value if it is aligned or a view of what is, or else the aligned result that takes it in."""
    computing = [step for step in shadow.span(value) if not step.moves]
    if value in shadow.rows or not computing:
        return value
    # The candidate has fused the module with what follows, as a convolution with its batch norm.
    for result in results:
        if computing[-1] in shadow.span(result):
            return result
    return None


def _last_inside_module(shadow: Shadow, module: str, results: list[Value]) -> Value | None:
    """Return the last result to which a module, or one inside it, has contributed a step."""
    for result in reversed(results):
        contributors = blame.modules_of(blame.busy_steps(shadow, result))
        if any(f"{contributor}.".startswith(f"{module}.") for contributor in contributors):
            return result
    return None


def _named_by_candidate(shadow: Shadow, name: str, results: list[Value]) -> Value | None:
    """Return the first result whose partner has a name, or else whose span has a node of that name."""
    for result in results:
        if shadow.catalog.items[shadow.rows[result].partner.index].name == name:
            return result
    for result in results:
        if name in blame.nodes_of(shadow, shadow.rows[result].partner):
            return result
    return None
