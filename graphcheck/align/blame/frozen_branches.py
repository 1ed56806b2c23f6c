"""Says so where a fault comes from an `if` on a tensor's values, of which an export kept one way.

The invariant: that is said only where the tapes show that the model went another way than on the sample, in
a blamed module that then computed something else, and the graph has nothing to choose by.
"""

from __future__ import annotations

import math

from graphcheck.align.blame.cause import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.reference.tape import Tape, span
from graphcheck.tensors.trace import Op


def with_frozen_branch(cause: Cause, first: Tape) -> Cause:
    """Return a cause with a hint at the branch that explains it, if one does. `first` is the sample's."""
    shadow = cause.shadow
    if shadow is None or _may_choose(shadow):
        return cause
    for site, answers in shadow.tape.answers.items():
        went_another_way = site in first.answers and first.answers[site] != answers
        if not went_another_way or site.module not in cause.finding.modules:
            continue
        if _work_of(site.module, shadow.tape) != _work_of(site.module, first):
            return cause.but(
                hint=f"the export kept only the branch that the sample took at {site.source or site.place}, "
                "and this input takes the other"
            )
    return cause


def _may_choose(shadow: Shadow) -> bool:
    """Say whether the candidate may have branches of its own, or a single truth value to select by."""
    catalog = shadow.catalog
    if not catalog.has_graph or catalog.trace.has_source:
        return True
    for index, item in enumerate(catalog.items):
        is_a_condition = item.dtype == bool and math.prod(item.shape) == 1 and catalog.from_inputs[index]
        if is_a_condition or Op.BRANCHES in item.kind:
            return True
    return False


def _work_of(module: str, tape: Tape) -> list[tuple[int, str, str]]:
    """Return the line, op and arguments of each step that a module itself computes towards an output."""
    steps, _ = span(tape.outputs, ())
    own = [step for step in steps if step.site.module == module and not step.moves]
    return [(step.site.line, step.op, repr(step.call)) for step in own]
