"""Orders the steps of a span by how likely each is to hold the span's fault.

The idea: no tensor inside a span has a partner, so values cannot tell its steps apart. What kind of step each
is can, and so can what the other rows have shown of it. The first step gives a finding its op and its line.

The invariant: every sort here is stable. Each later rule overrides the earlier ones only where it has
something to say, and leaves their order alone elsewhere.
"""

from __future__ import annotations

from graphcheck.align.blame.side_results import convicted
from graphcheck.align.blame.tables import wrong_lookups
from graphcheck.align.match.partner import Partner
from graphcheck.align.match.shadow import Shadow
from graphcheck.align.match.state import Row
from graphcheck.align.search.tape_queries import views_of
from graphcheck.align.search.weights import cleared_products, leaves_of
from graphcheck.reference import kinds
from graphcheck.reference.tape import Site, Step, Value
from graphcheck.tensors.trace import Op


def busy_steps(shadow: Shadow, value: Value) -> list[Step]:
    """Return the steps of a value's span that compute something or, if none does, its views."""
    steps = [step for step in shadow.span(value) if step.op != "output"]
    computing = [step for step in steps if not step.moves]
    return computing or steps


def likeliest_first(steps: list[Step], sure: bool = True) -> list[Step]:
    """Order steps by their kind: products on the input, then steps with weights, and the latest first.

    A fault that later layers could not confirm is not `sure`, and there the earliest step comes first.
    """
    if not sure:
        return _earliest_first(steps)

    def rank(step: Step) -> tuple[bool, bool, int]:
        is_product_on_input = kinds.is_product(step) and step.outputs[0].dynamic
        has_weights = bool(leaves_of(step))
        return not is_product_on_input, not has_weights, -step.index

    return sorted(steps, key=rank)


def folded_into(shadow: Shadow, steps: list[Step], partner: Partner) -> list[Step]:
    """Return the steps of the layer before, if `steps` are a lone ReLU or clip with a quantized partner.

    A quantizer folds a ReLU into the range of the layer before it, so the scale is that layer's too.
    """
    is_quantized = Op.QUANTIZED in shadow.catalog.items[partner.index].kind
    if is_quantized and len(steps) == 1 and kinds.clips(steps[0]):
        return likeliest_first(busy_steps(shadow, steps[0].inputs[0]))
    return []


def suspects_of(shadow: Shadow, row: Row) -> list[Step]:
    """Return the steps that may hold a failing row's fault, the likeliest first."""
    value, partner = row.operand or (row.value, row.partner)
    steps = _unchecked_steps(shadow, value, sure=row.sure)
    steps += folded_into(shadow, steps, partner)

    if lacks_a_node(shadow, row):
        steps.sort(key=lambda step: -step.index)  # what fed a dropped step was dropped with it

    if kinds.count_products(steps) > shadow.catalog.count_products(partner.index):
        # A line that had a partner in an earlier call, and has none now, is a loop that the graph left.
        aligned_before = _sites_of_earlier_products(shadow, value)
        steps.sort(key=lambda step: step.site not in aligned_before)

    if kinds.count_products(steps) > 1:
        cleared = cleared_products(shadow, steps, partner)
        steps.sort(key=lambda step: step in cleared)

    folded = norms_that_no_reader_clears(shadow, steps)
    steps.sort(key=lambda step: step not in folded)

    if len(steps) > 1:
        shown_wrong = convicted(shadow, steps, partner) + wrong_lookups(shadow, steps, partner)
        steps.sort(key=lambda step: step not in shown_wrong)

    if row.operand and value not in shadow.rows and value.step is not None:
        # A view of a right result is taken in another way. One of an unchecked product only shows that.
        has_unchecked_product = value.step.moves and kinds.count_products(shadow.span(value)) > 0
        if not has_unchecked_product:
            steps.insert(0, value.step)
    return steps


def norms_that_no_reader_clears(shadow: Shadow, steps: list[Step]) -> list[Step]:
    """Return those of a span's norms that were folded into several products, of which none agrees.

    One wrong norm is likelier than a fault in each of its readers.
    """
    shared = []
    for step in steps:
        if "norm" in step.name and step.outputs[0].dynamic and step.outputs[0] not in shadow.rows:
            readers = [reader for value in views_of(step.outputs[0]) for reader in value.users]
            if kinds.count_products(readers) > 1:
                shared.append(step)
    if not shared:
        return []
    checked = _checked_steps(shadow)
    return [step for step in shared if step not in checked]


def lacks_a_node(shadow: Shadow, row: Row) -> bool:
    """Say whether the candidate went on without a row's step, so that an earlier result stands for it."""
    return row.sure and not row.operand and is_claimed_earlier(shadow, row.value, row.partner)


def is_claimed_earlier(shadow: Shadow, value: Value, partner: Partner) -> bool:
    """Say whether an earlier value has this partner too, which was then not made for `value`."""
    catalog = shadow.catalog
    holders = catalog.claims.get(catalog.family[partner.index], ())
    return any(holder.index < value.index for holder in holders)


def _checked_steps(shadow: Shadow, *, but_for: Value | None = None) -> set[Step]:
    """Return the steps that lie in an agreeing row."""
    agreeing = [value for value, row in shadow.rows.items() if row.verdict.passed and value is not but_for]
    return set(shadow.span(*agreeing))


def _unchecked_steps(shadow: Shadow, value: Value, *, sure: bool) -> list[Step]:
    """Return the busy steps of a value's span in order, without those that another row has cleared.

    A step that an agreeing row needs too, such as the making of a mask, has been checked there. It stays a
    last suspect if it has weights, or if no other is left.
    """
    checked = _checked_steps(shadow, but_for=value)
    busy = busy_steps(shadow, value)
    steps = [step for step in busy if step not in checked or leaves_of(step)] or busy
    steps = likeliest_first(steps, sure=sure)
    steps.sort(key=lambda step: step in checked)
    return steps


def _earliest_first(steps: list[Step]) -> list[Step]:
    """Order the steps of a fault that nothing confirmed: those on the input first, in execution order.

    The first step that found no partner is where the chain broke.
    """
    return sorted(steps, key=lambda step: (not step.outputs[0].dynamic, step.index))


def _sites_of_earlier_products(shadow: Shadow, value: Value) -> set[Site]:
    """Return the lines of the products that were aligned before a value."""
    sites = set()
    for aligned in shadow.rows:
        if aligned.step and aligned.index < value.index and kinds.is_product(aligned.step):
            sites.add(aligned.step.site)
    return sites
