"""Finds the module in which the candidate does something to a value, where the reference does nothing.

No step of the tape can be blamed for such nodes. But they lie between the step that made the value and the
step that reads it, and few modules had the value in their hands in between.
"""

from __future__ import annotations

import itertools

from graphcheck.align.blame import counterparts
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.reference.tape import Return, Site, Step, Value
from graphcheck.tensors.trace import Op


def holders_of(shadow: Shadow, value: Value, row: Row) -> list[Site]:
    """Return the sites that may hold what the candidate does to a value before `row` reads it.

    The likeliest comes first.
    """
    reader = _first_reader(shadow.span(row.value), value)
    returns = [entry for entry in shadow.tape.returns.get(value, ()) if entry.position <= reader.index]

    sites = []
    noted = _site_of_extra_nodes(shadow, value, row, returns)
    if noted is not None:
        sites.append(noted)
    if _is_one_layers_state(shadow, value, reader):
        sites.append(reader.site)
    sites += reversed(_decisions_between(shadow, value, reader))
    sites += _passing_through(shadow, row, returns)
    if value.step is None:
        sites.append(Site())  # before the first layer, there is only the model itself
    return sites


def _is_one_layers_state(shadow: Shadow, value: Value, reader: Step) -> bool:
    """Say whether a value is an input that one module alone reads, and that module also hands on its like."""
    module = reader.site.module
    if value.step is not None or any(step.site.module != module for step in value.users):
        return False
    for output in shadow.tape.outputs:
        maker = output.step.inputs[0].step if output.step else None
        if maker is not None and maker.site.module == module and output.name == value.name:
            return True
    return False


def _first_reader(steps: list[Step], value: Value) -> Step:
    """Return the first of these steps that reads a value, or the last step if none does."""
    for step in steps:
        if value in step.inputs:
            return step
    return steps[-1]


def _decisions_between(shadow: Shadow, value: Value, reader: Step) -> list[Site]:
    """Return where Python looked at a tensor, as an `if` does, between a value's making and its reader."""
    start = value.step.index if value.step else 0
    between = shadow.tape.steps[start : reader.index]
    return [step.site for step in between if step.inputs and not step.outputs]


def _passing_through(shadow: Shadow, row: Row, returns: list[Return]) -> list[Site]:
    """Return the sites of the modules that handed a value back untouched, and might not have.

    A frozen branch lies in such a module, as does a dropout that was left on. torch's own modules have no
    branch, so they count only where the candidate draws random numbers.
    """
    candidate_draws = any(Op.DRAWS in kind for kind in shadow.catalog.kinds(row.partner.index))
    return [entry.site for entry in returns if entry.passed_through and (entry.custom or candidate_draws)]


def _site_of_extra_nodes(shadow: Shadow, value: Value, row: Row, returns: list[Return]) -> Site | None:
    """Return the site of the module that the extra nodes belong to, where that is known.

    The model may have been exported inside a wrapper, so only the end of the noted path has to match. Among
    equal matches, a module that returned this very value is preferred.
    """
    noted = _module_of_extra_nodes(shadow, value, row)
    if noted is None:
        return None
    is_written_anew = shadow.catalog.trace.has_source
    sites = []
    for entry in itertools.chain(returns, *shadow.tape.returns.values()):
        # torch's own modules add nothing to an export, but a port has written them anew.
        may_add_nodes = entry.custom or not entry.module or is_written_anew
        if may_add_nodes and f".{noted}".endswith(f".{entry.module}"):
            sites.append(entry.site)
    return max(sites, key=lambda site: len(site.module), default=None)


def _module_of_extra_nodes(shadow: Shadow, value: Value, row: Row) -> str | None:
    """Return the first module that is known for a node after the value's own partner."""
    catalog = shadow.catalog
    own_index = shadow.rows[value].partner.index if value in shadow.rows else -1
    _, changed = row.operand or (row.value, row.partner)
    inside, _ = catalog.span(changed.index)
    for node in catalog.nodes(index for index in inside if index > own_index):
        module = counterparts.module_of_node(shadow, node)
        if module is not None:
            return module
    return None
