"""Tells a wrong norm from the product that its weights were folded into.

Once its scale and shift are folded away, a norm's result has no partner, and shares a span with the product.
But torch's norms also return the deviation that they divided by, which nothing reads. A candidate computes
that too, inside the same span, and folding leaves it alone.
"""

from __future__ import annotations

from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search.resemblance import NEAR
from graphcheck.reference import sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step


def convicted(shadow: Shadow, steps: list[Step], partner: Partner) -> list[Step]:
    """Return the norms among a failing span's steps whose deviation the candidate has only roughly."""
    norms = [step for step in steps if "norm" in step.name and len(step.outputs) > 1]
    inside = set(shadow.catalog.span(partner.index).inside) if norms else set()
    # A further result of one of its nodes is read by none of the others.
    nodes = {shadow.catalog.items[index].node for index in inside}
    return [step for step in norms if _deviation_differs(shadow, step, nodes)]


def _deviation_differs(shadow: Shadow, norm: Step, nodes: set[str]) -> bool:
    deviation = norm.outputs[-1]
    tensor = Replay(shadow.given).get(deviation) if deviation.size else None
    if tensor is None:
        return False
    array = sampling.plain(tensor)
    verdicts = []
    for _, lookalike in shadow.catalog.lookalikes(array, NEAR, constants=False):
        if shadow.catalog.items[lookalike.index].node in nodes:
            verdicts.append(shadow.judge(deviation, array, lookalike, calibrate_below=shadow.gate))
    return bool(verdicts) and not any(verdict.passed for verdict in verdicts)
