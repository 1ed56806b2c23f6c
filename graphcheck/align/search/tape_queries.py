"""Questions about the reference's steps that several parts of the search ask."""

from __future__ import annotations

from collections.abc import Iterator

from graphcheck.reference import kinds
from graphcheck.reference.tape import Step, Value


def count_graph_products(steps: list[Step]) -> int:
    """Count the products in some steps as a graph has them, where attention is two."""
    products = sum(kinds.is_product(step) for step in steps)
    attentions = sum("scaled_dot" in step.name for step in steps)
    return products + attentions


def views_of(value: Value) -> Iterator[Value]:
    """Yield a value, and what its readers make of it by moving its elements alone."""
    yield value
    for step in value.users:
        if step.moves and len(step.outputs) == len(step.inputs) == 1 and step.outputs[0].size == value.size:
            yield from views_of(step.outputs[0])
