"""Turns rows into findings: which modules, which op and which line."""

from __future__ import annotations

import dataclasses
import linecache
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.align.match.catalog import Partner
from graphcheck.align.match.shadow import Row, Shadow
from graphcheck.align.search.weights import leaves_of
from graphcheck.reference import kinds
from graphcheck.reference.channels import channel_axis
from graphcheck.reference.replay import own_value
from graphcheck.reference.tape import Return, Site, Step, Value, descendants
from graphcheck.results import Finding, Picture
from graphcheck.tensors.metrics import difference, nonfinite_detail, worst_element
from graphcheck.tensors.picture import picture
from graphcheck.tensors.trace import Op

MOST_MODULES = 3  # a product, its norm and its activation, which a runtime fuses
_MOST_UNSURE_NODES = 8  # an unconfirmed span runs to the end of the graph, and only its start tells


@dataclass(frozen=True, eq=False)
class Cause:
    """A finding, with the evidence that explaining works from."""

    finding: Finding
    shadow: Shadow | None = None
    value: Value | None = None  # where the two sides part; None for a fault of the whole model
    partner: Partner | None = None
    row: Row | None = None  # the span that shows it; for a wrong operand, the step that read it
    meant: str | None = None  # why the deviation is no fault: the user accepts it, or it is a known one
    only_deployed: bool = False  # the graph as it is written does not have it
    training: bool = False  # a node in training mode, which only some optimizers take out
    supplied: bool = False  # the user's `to_onnx_inputs` has it, and not the candidate
    maybe_supplied: bool = False  # that and the candidate do not fit together, and either may be wrong
    frozen: tuple[str, ...] = ()  # inputs that the graph lacks: tensors, and Python numbers that differ here
    twins: tuple[Cause, ...] = ()  # where the same fault shows again

    @property
    def values(self) -> list[Value]:
        """All the places where the two sides part by it."""
        return [each.value for each in (self, *self.twins) if each.value]

    @property
    def position(self) -> int:
        """Its place in execution order; a fault of the whole model comes first."""
        return self.value.index if self.value else -1

    def but(self, **fields: Any) -> Cause:
        """Return it with other fields in its finding."""
        return dataclasses.replace(self, finding=dataclasses.replace(self.finding, **fields))

    def adding(self, detail: str) -> Cause:
        """Return it with more said in its finding's detail."""
        return self.but(detail="; ".join(filter(None, (self.finding.detail, detail))))

    def with_twin(self, other: Cause) -> Cause:
        """Return it as the cause of what another one spoils too."""
        return dataclasses.replace(self, twins=(*self.twins, other, *other.twins))

    def arrays(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the reference's and the candidate's values, from the same operands."""
        if self.shadow is None or self.value is None or self.partner is None:
            return None
        adopted = self.row is not None and self.row.operand is not None
        expected = own_value(self.shadow.given, self.value, adopted=adopted)
        return None if expected is None else (expected, self.shadow.catalog.read(self.partner))


def modules_of(steps: list[Step]) -> list[str]:
    """Name the modules of these steps. A child whose weights its parent uses counts as having run."""
    names = []
    for step in steps:
        module, first_path = step.site.module, step.site.first_path  # weights are named after the first
        for leaf in leaves_of(step):
            owner = leaf.name.rpartition(".")[0]
            if owner and (not first_path or owner.startswith(f"{first_path}.")):
                names.append(module + owner.removeprefix(first_path))
        names.append(module)
    return list(dict.fromkeys(names))


def busy_steps(shadow: Shadow, value: Value) -> list[Step]:
    """Return the steps of a value's span that compute something or, if none does, its views."""
    steps = [step for step in shadow.span(value) if step.op != "output"]
    return [step for step in steps if not step.moves] or steps


def cause_of(shadow: Shadow, row: Row) -> Cause:
    """Describe a failing row."""
    value, partner = row.operand or (row.value, row.partner)
    # A step that an agreeing row needs too, such as the making of a mask, has been checked there.
    checked = set(
        shadow.span(*(v for v, other in shadow.rows.items() if other.verdict.passed and v is not value))
    )
    steps = busy_steps(shadow, value)
    steps = likeliest_first(
        [step for step in steps if step not in checked or leaves_of(step)] or steps, row.sure
    )
    steps.sort(key=lambda step: step in checked and not step.outputs[0].dynamic)
    steps += folded_into(shadow, steps, partner)
    if not row.operand and row.sure and _is_shared(shadow, value, partner):
        steps.sort(key=lambda step: -step.index)  # what fed a dropped step was dropped with it
    # A line that had a partner in an earlier call, and runs on without one, is a loop that the graph left.
    lines = {
        v.step.site for v in shadow.rows if v.step and v.index < value.index and kinds.is_product(v.step)
    }
    if kinds.count_products(steps) > shadow.catalog.products(partner.index):
        steps.sort(key=lambda step: step.site not in lines)
    if row.operand and value not in shadow.rows and value.step is not None:
        steps = [value.step, *steps]  # a view that the candidate takes otherwise
    sites, op = [step.site for step in steps], steps[0].op if steps else None
    modules, detail = modules_of(steps), None
    if row.operand and value in shadow.rows and (other := _misread(shadow, value, partner)):
        readers = [step for step in busy_steps(shadow, row.value) if value in step.inputs]
        steps = readers or busy_steps(shadow, row.value) or busy_steps(shadow, value) or value.users[:1]
        sites, op, modules = [step.site for step in steps], steps[0].op, modules_of(steps)
        own = shadow.catalog.items[shadow.rows[value].partner.index].name
        detail = f"the graph takes {other} here, in place of {own}"
    elif (row.operand and value in shadow.rows) or not steps:
        changed = value if row.operand or value.step is None else value.step.inputs[0]
        holders = _gap_holders(shadow, changed, row)
        made = likeliest_first(busy_steps(shadow, changed), True)
        reader = [step for step in busy_steps(shadow, row.value) if step.outputs[0].dynamic][:1]
        modules = [*(site.module for site in holders), *modules_of(made)[:2], *modules_of(reader)] or [""]
        sites = [*holders, *(step.site for step in (*made, *reader))]
        op = None if holders or not made else made[0].op
        detail = "the graph changes this result before it is used, and the reference does not"
    if not row.sure and len(set(modules)) > MOST_MODULES:
        detail = "nothing agrees after this point, so later layers were not checked"
    if training := any(Op.TRAINING in kind for kind in shadow.catalog.kinds(row.partner.index)):
        detail = "a node of the graph is in training mode here; call eval() before the export"
    site, modules = (
        next((site for site in sites if site.file), Site()),
        [*dict.fromkeys(modules)][:MOST_MODULES],
    )
    measures = row.kind, row.verdict.error, row.verdict.limit
    finding = Finding(modules, op, site.source, [], *measures, detail=detail, code=code_at(site))
    cause = Cause(finding, shadow, value, partner, row, training=training)
    return _with_difference(_with_nodes(cause, row), row)


def known_shape(value: Value) -> tuple[int, ...]:
    """A product flattens its batch, and the user knows it unflattened."""
    views = [step.outputs[0].shape for step in value.users if "view" in step.name and step.outputs]
    if len(value.users) == len(views) == 1 and (added := len(views[0]) - len(value.shape)) > 0:
        return views[0] if value.shape[1:] and views[0][1 + added :] == value.shape[1:] else value.shape
    return value.shape


def unflattened(value: Value, expected: np.ndarray, actual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both sides of a value in its `known_shape`, unless they have another than the value."""
    if not expected.shape == actual.shape == value.shape:
        return expected, actual
    return expected.reshape(known_shape(value)), actual.reshape(known_shape(value))


def picture_of(value: Value, expected: np.ndarray, actual: np.ndarray) -> Picture | None:
    """Draw both sides of a value."""
    shown, axis = unflattened(value, expected, actual), channel_axis(value)
    return picture(*shown, axis and axis + shown[0].ndim - expected.ndim)


def nodes_of(shadow: Shadow, partner: Partner) -> list[str]:
    """Name the nodes of a partner's span."""
    return shadow.catalog.nodes(shadow.catalog.span(partner.index)[0])


def located(cause: Cause) -> Cause:
    """Add the nodes and the worst element of a cause's pair."""
    assert cause.shadow and cause.partner
    arrays = cause.arrays()
    arrays = unflattened(cause.value, *arrays) if arrays and cause.value else arrays
    worst = worst_element(*arrays) if arrays and arrays[0].shape == arrays[1].shape else None
    return cause.but(nodes=nodes_of(cause.shadow, cause.partner), worst=worst)


def folded_into(shadow: Shadow, steps: list[Step], partner: Partner) -> list[Step]:
    """A quantizer folds a ReLU into the range of the layer before it, so the scale is that layer's too."""
    quantized = Op.QUANTIZED in shadow.catalog.items[partner.index].kind
    if quantized and len(steps) == 1 and kinds.clips(steps[0]):
        return likeliest_first(busy_steps(shadow, steps[0].inputs[0]))
    return []


def finding_at(steps: list[Step], kind: str, error: float, limit: float, detail: str | None) -> Finding:
    """Return a finding at the first of `steps`."""
    site = steps[0].site if steps else Site()
    modules = modules_of(steps)[:MOST_MODULES] or [""]
    op = steps[0].op if steps else None
    return Finding(modules, op, site.source, [], kind, error, limit, detail=detail, code=code_at(site))


def moved_to(cause: Cause, step: Step) -> Cause:
    """Return a cause with this step as its culprit."""
    modules = list(dict.fromkeys([*modules_of([step]), *cause.finding.modules]))[:MOST_MODULES]
    return cause.but(modules=modules, op=step.op, source=step.site.source, code=code_at(step.site))


def _misread(shadow: Shadow, value: Value, partner: Partner) -> str | None:
    """Name the tensor that the graph took for an operand, if that is the partner of another value."""
    catalog = shadow.catalog
    holders = catalog.claims.get(family := catalog.family[partner.index], ())
    apart = holders and not {value, *descendants(value)}.intersection(holders)
    return catalog.items[family].name if apart else None


def _is_shared(shadow: Shadow, value: Value, partner: Partner) -> bool:
    """A partner that an earlier row holds too was not made for this step: the graph went on without it."""
    holders = shadow.catalog.claims.get(shadow.catalog.family[partner.index], ())
    return any(holder.index < value.index for holder in holders)


def _with_nodes(cause: Cause, row: Row) -> Cause:
    assert cause.shadow and cause.partner and cause.value
    catalog, shared = cause.shadow.catalog, _is_shared(cause.shadow, cause.value, cause.partner)
    cause = cause.but(provider=catalog.items[cause.partner.index].provider)
    if shared and not row.operand and row.sure:
        return cause.but(detail="the graph has no node for this step")
    assert cause.shadow and cause.partner
    nodes = nodes_of(cause.shadow, row.partner if shared else cause.partner)
    nodes = nodes or catalog.nodes(catalog.children[cause.partner.index][:1])  # a folded constant
    return cause.but(nodes=nodes if row.sure else nodes[:_MOST_UNSURE_NODES])


def _with_difference(cause: Cause, row: Row) -> Cause:
    """Set the kind of difference and the worst element."""
    assert cause.shadow and cause.partner and cause.value
    item, arrays = cause.shadow.catalog.items[cause.partner.index], cause.arrays()
    if arrays is None or arrays[0].shape != arrays[1].shape:
        detail = f"shape {list(item.shape)}, where the reference has {list(cause.value.shape)}"
        return cause.but(kind="shape", error=np.inf, detail=cause.finding.detail or detail)
    if row.kind == "distribution":
        frozen = "the reference draws random numbers here, and the graph does not"
        return cause.but(
            detail="the random draws follow another distribution" if row.verdict.limit else frozen
        )
    arrays = unflattened(cause.value, *arrays)
    found, ours = difference(*arrays, masks=True), arrays[0].dtype
    cause = cause.but(worst=worst_element(*arrays), error=found.error if row.operand else row.verdict.error)
    if found.nonfinite:
        return cause.but(kind="nonfinite", detail=nonfinite_detail(*arrays))
    if ours.kind in "iu" and item.dtype.kind in "iu" and not np.can_cast(ours, item.dtype):
        return cause.but(kind="dtype", detail=f"dtype {item.dtype}, where the reference has {ours}")
    return cause


def likeliest_first(steps: list[Step], sure: bool = True) -> list[Step]:
    """Order a span's steps by how likely each is to hold its fault."""
    if not sure:  # the first step that found no partner is where the chain broke
        return sorted(steps, key=lambda step: (not step.outputs[0].dynamic, step.index))
    return sorted(
        steps,
        key=lambda step: (
            not (kinds.is_product(step) and step.outputs[0].dynamic),
            not leaves_of(step),
            -step.index,
        ),
    )


def _gap_holders(shadow: Shadow, value: Value, row: Row) -> list[Site]:
    """Return the modules that may hold what the graph does between a value and its reader."""
    steps = shadow.span(row.value)
    reader = next((step for step in steps if value in step.inputs), steps[-1])
    returns = [entry for entry in shadow.tape.returns.get(value, ()) if entry.position <= reader.index]
    start = value.step.index if value.step else 0
    deciding = [
        step.site for step in shadow.tape.steps[start : reader.index] if not step.outputs and step.inputs
    ]
    # A frozen branch lies in a module that let the value through, as does a dropout that was left on.
    drawn = any(Op.DRAWS in kind for kind in shadow.catalog.kinds(row.partner.index))
    through = [entry.site for entry in returns if entry.passed_through and (entry.custom or drawn)]
    return [*_noted(shadow, value, row, returns), *deciding[::-1], *through, *[Site()] * (value.step is None)]


def _noted(shadow: Shadow, value: Value, row: Row, returns: list[Return]) -> list[Site]:
    """Return the module that the exporter noted for the extra nodes, under whatever wrapper was exported."""
    own = shadow.rows[value].partner.index if value in shadow.rows else -1
    inside = shadow.catalog.span((row.operand[1] if row.operand else row.partner).index)[0]
    nodes = shadow.catalog.nodes(index for index in inside if index > own)
    noted = next((name for name in map(shadow.catalog.trace.module_of, nodes) if name is not None), None)
    everyone = (entry for entries in shadow.tape.returns.values() for entry in entries)
    known = (
        entry for entry in (*returns, *everyone) if entry.custom or not entry.module
    )  # torch's own add nothing
    sites = [entry.site for entry in known if f".{noted}".endswith(f".{entry.module}")]
    return [max(sites, key=lambda site: len(site.module))] if sites and noted is not None else []


def code_at(site: Site) -> str | None:
    return (linecache.getline(site.file, site.line).strip() or None) if site.file else None
