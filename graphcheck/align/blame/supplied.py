"""Tells a fault of the user's `to_onnx_inputs`, the hook, from one of the file that it feeds.

The idea: where a file holds only the later part of a model, the hook stands for the first part, and what it
supplies is a result like any other. If that result is the one that differs, no node of the file has run yet.
Where the file prepares the hook's result before the two sides meet, only the pair of them is known to be
wrong.

The invariant: the hook alone is blamed only where the wrong tensor is the hook's own, at most rearranged.
"""

from __future__ import annotations

import dataclasses

from graphcheck.align.blame.cause import Cause
from graphcheck.align.blame.findings import leading_modules
from graphcheck.align.blame.span_steps import busy_steps
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.search import weights
from graphcheck.reference.tape import Step, Value, descendants
from graphcheck.tensors.trace import Op

_HOOK_IS_WRONG = "to_onnx_inputs gives the file other values for {name} than the model has here"
_EITHER_IS_WRONG = (
    "the file works on what to_onnx_inputs gives for {name} here, so check that the two fit together"
)


def attributed(cause: Cause) -> Cause:
    """Return a cause as the hook's where that is shown, and with a word about the hook where it may be."""
    if cause.shadow is None or cause.value is None or cause.partner is None:
        return cause
    catalog = cause.shadow.catalog
    inside, _ = catalog.span(cause.partner.index)
    supplied = [index for index in inside if Op.SUPPLIED in catalog.items[index].kind]
    if not supplied:
        return cause

    name = catalog.items[supplied[0]].name
    is_prepared_by_file = catalog.family[cause.partner.index] not in supplied
    if is_prepared_by_file or _belongs_to_file(cause.shadow, cause.value, supplied[0]):
        # Where the hook and the file together do not give the model's input back, either may be wrong.
        spoils_an_input = is_prepared_by_file and cause.value.step is None
        with_advice = cause.adding(_EITHER_IS_WRONG.format(name=name))
        return dataclasses.replace(with_advice, maybe_supplied=spoils_an_input)
    return _blamed_on_hook(cause, cause.shadow, cause.value, name)


def _blamed_on_hook(cause: Cause, shadow: Shadow, value: Value, name: str) -> Cause:
    """Return a cause at the module for which the hook stands, and at no node of the file."""
    steps = [step for step in busy_steps(shadow, value) if step.outputs]
    modules = cause.finding.modules
    replaced = _module_replaced_by_hook(steps, value)
    if replaced is not None:
        modules = [replaced, *modules]

    cause = cause.but(modules=leading_modules(modules), nodes=[])
    if cause.finding.kind == "value":  # a wrong shape or dtype keeps its own description
        cause = cause.but(detail=None)
    return dataclasses.replace(cause.adding(_HOOK_IS_WRONG.format(name=name)), supplied=True)


def _belongs_to_file(shadow: Shadow, value: Value, supplied: int) -> bool:
    """Say whether a step that both left out is the file's, where the hook's result is an earlier value.

    A hook that only rearranges an input stands for no step. Otherwise the step goes with the side that holds
    more of its module, and between equals with the file if it has weights.
    """
    earlier = [holder for holder in shadow.catalog.claims.get(supplied, ()) if holder.index < value.index]
    missing = value.step
    if not earlier or missing is None:
        return False
    hooks_last_step = earlier[-1].step
    if hooks_last_step is None:
        return True

    depth_with_hook = len(_common_path([hooks_last_step, missing]))
    depth_with_file = 0
    later_steps = _computing_steps_after(value)
    if later_steps:
        files_first_step = min(later_steps, key=lambda step: step.index)
        depth_with_file = len(_common_path([missing, files_first_step]))

    if depth_with_file == depth_with_hook:
        return bool(weights.leaves_of(missing))
    return depth_with_file > depth_with_hook


def _module_replaced_by_hook(steps: list[Step], value: Value) -> str | None:
    """Return the outermost module that holds all of these steps and nothing after `value`, if one does."""
    later_modules = {step.site.module for step in _computing_steps_after(value)}
    path = _common_path(steps)
    for depth in range(1, len(path) + 1):
        module = ".".join(path[:depth])
        if not any(f"{later}.".startswith(f"{module}.") for later in later_modules):
            return module
    return None


def _computing_steps_after(value: Value) -> list[Step]:
    """Return the steps that compute something from a value, however indirectly, in no order."""
    return [later.step for later in descendants(value) if later.step and not later.step.moves]


def _common_path(steps: list[Step]) -> list[str]:
    """Return the names on the path of the innermost module that holds all of these steps."""
    paths = [step.site.module.split(".") for step in steps]
    common = []
    for names in zip(*paths, strict=False):
        if len(set(names)) > 1 or not names[0]:
            break
        common.append(names[0])
    return common
