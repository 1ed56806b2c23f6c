"""Tells a wrong table, as of position biases, from the layer that reads its rows.

Rows that do not depend on the input share a span with their reader. The table itself can still be compared.
"""

from __future__ import annotations

from graphcheck.align.match.choosing import SMALLEST_TELLING
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search.weights import leaves_of
from graphcheck.reference import sampling
from graphcheck.reference.tape import Step
from graphcheck.tensors.metrics import difference

_LOOKUPS = frozenset({"embedding", "index", "index_select", "gather"})


def wrong_lookups(shadow: Shadow, steps: list[Step], partner: Partner) -> list[Step]:
    """Return the steps that look up fixed rows in a table which the candidate has with other values."""
    catalog = shadow.catalog
    constants = [catalog.items[index] for index in catalog.span(partner.index).starts]
    constants = [constant for constant in constants if constant.role == "constant"]

    wrong = []
    for step in steps:
        if step.outputs[0].dynamic or step.name not in _LOOKUPS:
            continue
        for table in leaves_of(step):
            expected = sampling.plain(table.data)
            copies = [constant.read() for constant in constants if constant.shape == expected.shape]
            is_telling = expected.size >= SMALLEST_TELLING and bool(copies)
            if is_telling and all(difference(expected, copy).error > shadow.gate for copy in copies):
                wrong.append(step)
    return wrong
