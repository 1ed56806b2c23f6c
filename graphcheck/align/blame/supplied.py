"""Tells a fault of the user's `to_onnx_inputs` from one of the file that it feeds.

Where a file holds only the later part of a model, the hook stands for the first part, and what it supplies is
a result like any other. If that result is the one that differs, no node of the file has run yet. Where the
file prepares the hook's result before the two sides meet, only the pair of them is known to be wrong.
"""

from __future__ import annotations

import dataclasses

from graphcheck.align import blame
from graphcheck.align.blame import Cause
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import weights
from graphcheck.reference.tape import Step, Value, descendants
from graphcheck.tensors.trace import Op

_WRONG = "to_onnx_inputs gives the file other values for {name} than the model has here"
_EITHER = "the file works on what to_onnx_inputs gives for {name} here, so check that the two fit together"


def attributed(cause: Cause) -> Cause:
    """Return a cause as the hook's where that is shown, and with a word of the hook where it may be."""
    shadow, value, partner = cause.shadow, cause.value, cause.partner
    if shadow is None or value is None or partner is None:
        return cause
    catalog = shadow.catalog
    unchecked = [i for i in catalog.span(partner.index)[0] if Op.SUPPLIED in catalog.items[i].kind]
    if not unchecked:
        return cause
    name = catalog.items[unchecked[0]].name
    is_prepared = catalog.family[partner.index] not in unchecked
    if is_prepared or _is_the_files_step(shadow, value, unchecked[0]):
        either = is_prepared and value.step is None  # the two do not give the model's input back
        return dataclasses.replace(cause.adding(_EITHER.format(name=name)), maybe_supplied=either)
    steps = [step for step in blame.busy_steps(shadow, value) if step.outputs]
    modules = dict.fromkeys([*_stood_for(steps, value), *cause.finding.modules])
    detail = _WRONG.format(name=name)
    if cause.finding.kind != "value" and cause.finding.detail:
        detail = f"{cause.finding.detail}; {detail}"
    located = cause.but(modules=[*modules][: blame.MOST_MODULES], nodes=[], detail=detail)
    return dataclasses.replace(located, supplied=True)


def _is_the_files_step(shadow: Shadow, value: Value, supplied: int) -> bool:
    """Say whose step is missing, where what the hook supplies agrees with an earlier value.

    A hook that only rearranges an input stands for no step. Else the step goes with the side that holds more
    of its module, and between equals with the file if it has weights.
    """
    earlier = [holder for holder in shadow.catalog.claims.get(supplied, ()) if holder.index < value.index]
    if not earlier or value.step is None:
        return False
    before = earlier[-1].step
    if before is None:
        return True
    following = [later.step for later in descendants(value) if later.step and not later.step.moves]
    after = min(following, key=lambda step: step.index, default=None)
    with_hook = len(_common_path([before, value.step]))
    with_file = len(_common_path([value.step, after])) if after else 0
    return with_file > with_hook or (with_file == with_hook and bool(weights.leaves_of(value.step)))


def _stood_for(steps: list[Step], value: Value) -> list[str]:
    """Return the outermost module that holds all of these steps and nothing after `value`, if one does."""
    later = {each.step.site.module for each in descendants(value) if each.step and not each.step.moves}
    path = _common_path(steps)
    for depth in range(1, len(path) + 1):
        module = ".".join(path[:depth])
        if not any(f"{other}.".startswith(f"{module}.") for other in later):
            return [module]
    return []


def _common_path(steps: list[Step]) -> list[str]:
    """Return the names on the path of the innermost module that holds all of these steps."""
    common = []
    for names in zip(*(step.site.module.split(".") for step in steps), strict=False):
        if len(set(names)) > 1 or not names[0]:
            break
        common.append(names[0])
    return common
