"""Fills in where a finding is: its modules and source line in the model, and its nodes in the candidate."""

from __future__ import annotations

from collections.abc import Iterable

from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.shapes import unflattened
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search.weights import leaves_of
from graphcheck.reference.tape import Site, Step
from graphcheck.results import Finding
from graphcheck.tensors.metrics import worst_element

MOST_MODULES = 3  # a product, its norm and its activation, which a runtime fuses


def modules_of(steps: list[Step]) -> list[str]:
    """Name the modules of these steps, each once. A child whose weights its parent uses counts as run."""
    names = []
    for step in steps:
        names += _owners_of_weights(step)
        names.append(step.site.module)
    return list(dict.fromkeys(names))


def _owners_of_weights(step: Step) -> list[str]:
    """Name the modules below a step's own module whose weights the step reads."""
    # A shared module's weights are named after its first path, and this call may have taken another.
    first_path = step.site.first_path
    names = []
    for leaf in leaves_of(step):
        owner = leaf.name.rpartition(".")[0]
        is_below = not first_path or owner.startswith(f"{first_path}.")
        if owner and is_below:
            names.append(step.site.module + owner.removeprefix(first_path))
    return names


def leading_modules(names: Iterable[str]) -> list[str]:
    """Return the first different names, as many as a finding shows."""
    return list(dict.fromkeys(names))[:MOST_MODULES]


def nodes_of(shadow: Shadow, partner: Partner) -> list[str]:
    """Name the nodes of a partner's span."""
    inside, _ = shadow.catalog.span(partner.index)
    return shadow.catalog.nodes(inside)


def finding_at(steps: list[Step], kind: str, error: float, limit: float, detail: str | None) -> Finding:
    """Return a finding at the first of `steps`, or at the model itself if there are none."""
    site = steps[0].site if steps else Site()
    return Finding(
        modules=leading_modules(modules_of(steps)) or [""],
        op=steps[0].op if steps else None,
        source=site.source,
        nodes=[],
        kind=kind,
        error=error,
        limit=limit,
        detail=detail,
        code=site.code,
        torch_code=site.torch_code,
    )


def frozen_hint(what: str, shadow: Shadow) -> str:
    """Say that the candidate holds something fixed which varies in the model."""
    trace = shadow.catalog.trace
    how = f"is fixed in the {trace.noun}" if trace.has_source else "was frozen at export"
    return f"{what} here {how}, and holds for that sample only"


def moved_to(cause: Cause, step: Step) -> Cause:
    """Return a cause with this step as its culprit. The modules that it named before come after."""
    return cause.but(
        modules=leading_modules([*modules_of([step]), *cause.finding.modules]),
        op=step.op,
        source=step.site.source,
        code=step.site.code,
        torch_code=step.site.torch_code,
    )


def with_nodes_and_worst(cause: Cause) -> Cause:
    """Return a cause with the nodes and the worst element of its pair filled in."""
    assert cause.shadow and cause.value and cause.partner
    worst = None
    arrays = cause.arrays()
    if arrays is not None:
        expected, actual = unflattened(cause.value, *arrays)
        if expected.shape == actual.shape:
            worst = worst_element(expected, actual)
    return cause.but(nodes=nodes_of(cause.shadow, cause.partner), worst=worst)
