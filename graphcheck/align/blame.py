"""Turns rows into findings: which modules, which op and which line."""

from __future__ import annotations

import dataclasses
import linecache
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.align import kinds
from graphcheck.align.candidates import Partner
from graphcheck.align.outputs import nonfinite_detail
from graphcheck.align.replay import own_value
from graphcheck.align.shadow import QUANTIZED_OP, Row, Shadow
from graphcheck.align.tape import Site, Step, Value, span
from graphcheck.align.weights import leaves_of
from graphcheck.results import Finding
from graphcheck.tensors.metrics import difference, worst_element

MOST_MODULES = 3


@dataclass(eq=False)
class Cause:
    """A finding, with the evidence that diagnosis works from."""

    finding: Finding
    shadow: Shadow | None = None
    value: Value | None = None  # where the two sides part
    partner: Partner | None = None
    row: Row | None = None  # the span that shows it; for a wrong operand, the step that read it

    harmless: bool = False  # the graph as deployed was seen not to have it

    @property
    def position(self) -> int:
        """Its place in execution order; a fault of the whole model comes first."""
        return self.value.index if self.value else -1

    def update(self, **fields: Any) -> None:
        """Change fields of the finding."""
        self.finding = dataclasses.replace(self.finding, **fields)

    def arrays(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the reference's and the candidate's values, from the same operands."""
        if self.shadow is None or self.value is None or self.partner is None:
            return None
        adopted = self.row is not None and self.row.operand is not None
        expected = own_value(self.shadow.given, self.value, adopted=adopted)
        return None if expected is None else (expected, self.shadow.candidates.read(self.partner))


def modules_of(steps: list[Step]) -> list[str]:
    """Name the modules of these steps. A child whose weights its parent uses counts as having run."""
    names = []
    for step in steps:
        owners = (leaf.name.rpartition(".")[0] for leaf in leaves_of(step))
        inside = step.site.module + "." if step.site.module else ""
        names += [*(owner for owner in owners if owner.startswith(inside) and owner), step.site.module]
    return list(dict.fromkeys(names))


def busy_steps(shadow: Shadow, value: Value) -> list[Step]:
    """Return the steps of a value's span that compute something or, if none does, its views."""
    steps = [step for step in span([value], shadow.given)[0] if step.op != "output"]
    return [step for step in steps if not step.moves] or steps


def cause_of(shadow: Shadow, row: Row) -> Cause:
    """Describe a failing row."""
    value, partner = row.operand or (row.value, row.partner)
    # A step that an agreeing row needs too, such as the making of a mask, has been checked there.
    checked = set(
        span(
            [v for v, other in shadow.rows.items() if other.verdict.passed and v is not value], shadow.given
        )[0]
    )
    steps = busy_steps(shadow, value)
    steps = likeliest_first(
        [step for step in steps if step not in checked or leaves_of(step)] or steps, row.sure
    )
    steps += folded_into(shadow, steps, partner)
    if not row.operand and row.sure and _is_shared(shadow, value, partner):
        steps.sort(key=lambda step: -step.index)  # what fed a dropped step was dropped with it
    if row.operand and value not in shadow.rows and value.step is not None:
        steps = [value.step, *steps]  # a view that the candidate takes otherwise
    sites, op = [step.site for step in steps], steps[0].op if steps else None
    modules, detail = modules_of(steps), None
    if (row.operand and value in shadow.rows) or not steps:
        value = value if row.operand or value.step is None else value.step.inputs[0]
        holders = _gap_holders(shadow, value, row)
        made = likeliest_first(busy_steps(shadow, value), True)
        reader = [step for step in busy_steps(shadow, row.value) if step.outputs[0].dynamic][:1]
        modules = [*(site.module for site in holders), *modules_of(made)[:2], *modules_of(reader)] or [""]
        sites = [*holders, *(step.site for step in (*made, *reader))]
        op = None if holders or not made else made[0].op
        detail = "the graph changes this result before it is used, and the reference does not"
        value = value if row.operand else row.value
    cause = Cause(_finding(modules, op, sites, row, detail), shadow, value, partner, row)
    _add_nodes(cause, row)
    _add_difference(cause, row)
    return cause


def folded_into(shadow: Shadow, steps: list[Step], partner: Partner) -> list[Step]:
    """A quantizer folds a ReLU into the range of the layer before it, so the scale is that layer's too."""
    quantized = QUANTIZED_OP.search(shadow.candidates.items[partner.index].op)
    if quantized and len(steps) == 1 and kinds.clips(steps[0]):
        return likeliest_first(busy_steps(shadow, steps[0].inputs[0]))
    return []


def finding_at(steps: list[Step], kind: str, error: float, limit: float, detail: str | None) -> Finding:
    """Return a finding at the first of `steps`."""
    site = steps[0].site if steps else Site()
    modules = modules_of(steps)[:MOST_MODULES] or [""]
    op = steps[0].op if steps else None
    return Finding(modules, op, site.source, [], kind, error, limit, detail=detail, code=_code(site))


def _finding(modules: list[str], op: str | None, sites: list[Site], row: Row, detail: str | None) -> Finding:
    site = next((site for site in sites if site.file), Site())
    if not row.sure and len(set(modules)) > MOST_MODULES:
        detail = "nothing agrees after this point, so later layers were not checked"
    modules = list(dict.fromkeys(modules))[:MOST_MODULES]
    verdict = row.verdict
    return Finding(
        modules, op, site.source, [], row.kind, verdict.error, verdict.limit, detail=detail, code=_code(site)
    )


def _is_shared(shadow: Shadow, value: Value, partner: Partner) -> bool:
    """A partner that an earlier row holds too was not made for this step: the graph went on without it."""
    holders = shadow.candidates.claims.get(shadow.candidates.family[partner.index], ())
    return any(holder.index < value.index for holder in holders)


def _add_nodes(cause: Cause, row: Row) -> None:
    assert cause.shadow and cause.partner and cause.value
    candidates, shared = cause.shadow.candidates, _is_shared(cause.shadow, cause.value, cause.partner)
    nodes = candidates.nodes(candidates.span((row.partner if shared else cause.partner).index)[0])
    nodes = nodes or candidates.nodes(candidates.children[cause.partner.index][:1])  # a folded constant
    cause.update(
        nodes=nodes if row.sure else nodes[:8], provider=candidates.items[cause.partner.index].provider
    )
    if shared and not row.operand and row.sure:
        cause.update(nodes=[], detail="the graph has no node for this step")


def _add_difference(cause: Cause, row: Row) -> None:
    """Set the kind of difference and the worst element."""
    assert cause.shadow and cause.partner and cause.value
    item, arrays = cause.shadow.candidates.items[cause.partner.index], cause.arrays()
    if arrays is None or arrays[0].shape != arrays[1].shape:
        detail = f"shape {list(item.shape)}, where the reference has {list(cause.value.shape)}"
        cause.update(kind="shape", error=np.inf, detail=cause.finding.detail or detail)
    elif row.kind == "distribution":
        frozen = "the reference draws random numbers here, and the graph does not"
        cause.update(detail="the random draws follow another distribution" if row.verdict.limit else frozen)
    else:
        readers = cause.value.users
        if (
            len(readers) == 1
            and readers[0].name in ("view", "unsafe_view")
            and readers[0].outputs[0].size == arrays[0].size
        ):
            shape = (
                readers[0].outputs[0].shape
            )  # Linear flattens its batch, and the user knows it unflattened
            arrays = arrays[0].reshape(shape), arrays[1].reshape(shape)
        found, ours = difference(*arrays, masks=True), arrays[0].dtype
        cause.update(worst=worst_element(*arrays), error=found.error if row.operand else row.verdict.error)
        if found.nonfinite:
            cause.update(kind="nonfinite", detail=nonfinite_detail(*arrays))
        elif ours.kind in "iu" and item.dtype.kind in "iu" and not np.can_cast(ours, item.dtype):
            cause.update(kind="dtype", detail=f"dtype {item.dtype}, where the reference has {ours}")


def likeliest_first(steps: list[Step], sure: bool = True) -> list[Step]:
    """Order a span's steps by how likely each is to hold its fault."""
    if not sure:  # the first step that found no partner is where the chain broke
        return sorted(steps, key=lambda step: (not step.outputs[0].dynamic, step.index))
    return sorted(steps, key=lambda step: (not kinds.is_product(step.name), not leaves_of(step), -step.index))


def _gap_holders(shadow: Shadow, value: Value, row: Row) -> list[Site]:
    """Return the modules that may hide a branch which the graph froze, between a value and its reader."""
    steps = span([row.value], shadow.given)[0]
    reader = next((step for step in steps if value in step.inputs), steps[-1])
    returns = [entry for entry in shadow.tape.returns.get(value, ()) if entry.position <= reader.index]
    start = value.step.index if value.step else 0
    deciding = [
        step.site for step in shadow.tape.steps[start : reader.index] if not step.outputs and step.inputs
    ]
    holders = [*deciding[::-1], *(entry.site for entry in returns if entry.passed_through and entry.custom)]
    # A random op in the graph where torch has none is a dropout that was left on.
    inside = shadow.candidates.span(row.partner.index)[0]
    if any(shadow.candidates.items[index].op == "Dropout" for index in inside):
        holders += [entry.site for entry in returns if entry.passed_through]
    return holders


def _code(site: Site) -> str | None:
    return (linecache.getline(site.file, site.line).strip() or None) if site.file else None
