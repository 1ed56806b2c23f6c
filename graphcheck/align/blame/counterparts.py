"""Says which module of a port does the work of which module of the model, although their names differ.

The idea: a row ties a step of the model to an op of the port, and each of those ran in some module. So the
counterpart of a module is the smallest one on the other side that holds all the partners of its rows. This
places a fault for which one side has no op at all: a step that the port left out, or one that it added.

The invariant: only a row whose partner was made for it counts, so a mask that every layer reads ties no
layers together.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from graphcheck.align.match.shadow import Shadow


def module_of_node(shadow: Shadow, node: str) -> str | None:
    """Return the model's module for one of the candidate's nodes: as noted on it, or else as rows show."""
    noted = shadow.catalog.trace.module_of(node)
    if noted is not None:
        return noted
    for tensor in shadow.catalog.items:
        if tensor.node == node and tensor.place:
            ties = [(theirs, ours) for ours, theirs in _tied_modules(shadow)]
            is_unfinished = shadow.catalog.trace.failed is not None
            return _counterpart(tensor.place.modules[0], ties, has_more_layers=is_unfinished)
    return None


def in_the_candidate(shadow: Shadow, module: str) -> str:
    """Return the candidate's module for one of the model's, or for the nearest parent that has one."""
    ties = list(_tied_modules(shadow))
    while (found := _counterpart(module, ties, has_more_layers=True)) is None:
        module = module.rpartition(".")[0]
    return found


def _tied_modules(shadow: Shadow) -> Iterator[tuple[str, str]]:
    """Yield the model's and the candidate's module for each row whose partner was made for it."""
    catalog = shadow.catalog
    for value, row in shadow.rows.items():
        if catalog.trace.failed and row.kind == "shape":  # a guess among what the refusal left unfinished
            continue
        family = catalog.family[row.partner.index]
        place = catalog.items[family].place
        is_first_claim = all(value.index <= holder.index for holder in catalog.claims.get(family, ()))
        if place and value.step and value.step.op != "output" and value.dynamic and is_first_claim:
            yield value.step.site.module, place.modules[0]


def _counterpart(module: str, ties: list[tuple[str, str]], *, has_more_layers: bool) -> str | None:
    """Return the other side's module; None if no row lies in this one.

    A module whose rows all lie in one child is that child's work, unless it `has_more_layers` without rows.
    """
    if not module:
        return ""
    inside = [(own, other) for own, other in ties if _holds(module, own)]
    if not inside:
        return None
    counterpart = _smallest_holder(other for _, other in inside)
    lie_in_one_child = _smallest_holder(own for own, _ in inside) != module
    return counterpart.rpartition(".")[0] if lie_in_one_child and has_more_layers else counterpart


def _smallest_holder(modules: Iterable[str]) -> str:
    """Return the innermost module that holds all of these."""
    holder, *others = modules
    while not all(_holds(holder, other) for other in others):
        holder = holder.rpartition(".")[0]
    return holder


def _holds(parent: str, module: str) -> bool:
    return not parent or f"{module}.".startswith(f"{parent}.")
