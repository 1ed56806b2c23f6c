"""What one alignment has paired so far, and what follows from that.

Three records always agree: a paired value has a row in `rows`, a stand-in in `given`, and a claim in the
catalog. Only `adopt`, `pin` and `drop` change them for good, so a pairing can be tried and taken back.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graphcheck.align.match import routing
from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.few_bits import adopting
from graphcheck.align.match.grids import Grid, grids_of
from graphcheck.align.match.limits import Judgement
from graphcheck.align.match.partner import Partner
from graphcheck.precision import FP32, INT8, Tolerance, coarsest
from graphcheck.reference import kinds
from graphcheck.reference.replay import PlainWalk
from graphcheck.reference.tape import Step, Tape, Value, span
from graphcheck.tensors.metrics import MASKED
from graphcheck.tensors.trace import Op, Trace

ACTIVE_DROPOUT = Op.DRAWS | Op.TRAINING  # the kind of a dropout node in training mode
_OVER_FIXED = 10  # samples of a pair within --rtol and --atol may lie this much further apart


@dataclass(frozen=True, eq=False)
class Row:
    """A reference value and its partner."""

    value: Value
    partner: Partner
    verdict: Judgement  # of this pair alone; the run's verdict is made in `verdict/`
    sure: bool = True  # False for a fault that later layers could not confirm
    kind: str = "value"  # what was compared: "value", "shape" or "distribution"
    # Set where the step is right and an operand was not: that operand, and what the candidate had for it.
    operand: tuple[Value, Partner] | None = None


class ShadowState:
    """The pairs between one tape and one trace.

    Attributes:
        outputs: The index of the candidate's tensor for each of the reference's outputs that has one.
        steps: The steps that the outputs depend on, in execution order.
        live: The values that those steps read, and the outputs.
        gate: How far apart the samples of a healthy pair can be.
        weights: The weights that the candidate keeps in a few bits.
        rows: The row of each paired value.
        given: What a replay takes in place of each paired value, and of each of those weights.
        pinned: The paired values at which both sides go on from the reference's own.
        plain_run: The reference's own values, with nothing adopted.
        watches_dropout: Whether a partner that comes from a dropout in training mode must fail.
    """

    def __init__(
        self,
        tape: Tape,
        trace: Trace,
        tolerance: Tolerance,
        outputs: dict[Value, str],
        ends: Sequence[Value] = (),
    ) -> None:
        self.tape = tape
        self.tolerance = tolerance
        self.catalog = Catalog(trace)
        position = self.catalog.position
        self.outputs = {value: position[name] for value, name in outputs.items() if name in position}

        # What feeds only Python's control flow, or only an output that the candidate lacks, has no partner.
        targets = [*(outputs or tape.outputs), *ends]
        self.steps, _ = span(targets, ())
        self.live = set(targets)
        for step in self.steps:
            self.live.update(step.inputs)

        has_fused_experts = any(Op.ROUTES in item.kind for item in trace.tensors)
        self._inside_experts = routing.inside_experts(self.steps) if has_fused_experts else set()

        self.gate = self._widest_healthy_gap()
        self.weights = adopting.rounded_weights(self.steps, trace.stored)
        self.rows: dict[Value, Row] = {}
        self.given: dict[Value, Callable[[], Any]] = adopting.stand_ins(self.weights, self.catalog)
        self.pinned: set[Value] = set()
        self.plain_run = PlainWalk(self.steps)
        self.watches_dropout = any(item.kind == ACTIVE_DROPOUT for item in trace.tensors)
        # Kept by step, so that a long run without a pair is not walked again and again.
        self._roots: dict[Step, frozenset[int]] = {}

    def _widest_healthy_gap(self) -> float:
        """Return the gate of the coarsest arithmetic on either side, or what a fixed tolerance needs."""
        policies = [self.tolerance.policy, kinds.policy_of(self.steps)]
        if any(value.grid for value in self.live):
            policies.append(INT8)
        for_fixed_tolerance = _OVER_FIXED * max(self.tolerance.rtol or 0, self.tolerance.atol or 0)
        gate = max(coarsest(*policies).gate, for_fixed_tolerance)
        return min(gate, INT8.gate)

    @functools.cached_property
    def grids(self) -> dict[int, Grid]:
        """The grids of the candidate's activations, each by the index of its integers."""
        return {grid.quantized: grid for grid in grids_of(self.catalog)}

    def grid_holding(self, index: int) -> Grid | None:
        """Return the grid whose integers a tensor is, or is made of."""
        for candidate in (index, *self.catalog.parents[index][:1]):
            if candidate in self.grids:
                return self.grids[candidate]
        return None

    @property
    def has_wide_gate(self) -> bool:
        """Whether healthy pairs may lie further apart than in float32, so that look-alikes abound."""
        return self.gate > FP32.gate

    @property
    def faults(self) -> list[Row]:
        """The rows that disagree, in execution order."""
        failing = [row for row in self.rows.values() if not row.verdict.passed]
        return sorted(failing, key=lambda row: row.value.index)

    def unscale_weights(self) -> None:
        """Take the factors off each copy that is wrong only by those, before anything is computed with it."""
        self.weights = [adopting.unscaled(weight) for weight in self.weights]
        self.given.update(adopting.stand_ins(self.weights, self.catalog))

    def adopt(self, row: Row) -> None:
        """Keep a row, and go on from its partner in place of its value."""
        self._roots.clear()
        self.rows[row.value] = row
        self.given[row.value] = functools.partial(self._stand_in, row)
        self.catalog.claim(row.partner.index, row.value)

    def _stand_in(self, row: Row) -> Any:
        """Return a row's partner as a tensor, with "masked out" written as the reference writes it."""
        tensor = self.catalog.tensor(row.partner, row.value)
        if row.verdict.fill is None:
            return tensor
        # A fully masked row tells -inf from the lowest float, and that is the reader's fault to show.
        return tensor.masked_fill(tensor <= MASKED, row.verdict.fill)

    def pin(self, row: Row, tensor: Any) -> None:
        """Keep a row whose partner's readers got `tensor` in its place, and go on from that."""
        self.adopt(row)
        self.given[row.value] = lambda: tensor
        self.pinned.add(row.value)

    def drop(self, row: Row) -> None:
        """Take an adoption back."""
        self._roots.clear()
        del self.rows[row.value]
        del self.given[row.value]
        self.catalog.unclaim(row.partner.index, row.value)

    @contextlib.contextmanager
    def supposing(self, value: Value, partner: Partner) -> Iterator[None]:
        """Let a value be another of the candidate's tensors, for replays and limits alone."""
        given = self.given
        watches_dropout = self.watches_dropout
        self.given = {**given, value: functools.partial(self.catalog.tensor, partner, value)}
        self.watches_dropout = False  # that tensor may be the dropout's result
        try:
            yield
        finally:
            self.given = given
            self.watches_dropout = watches_dropout

    def span(self, *values: Value) -> list[Step]:
        """Return the steps that lead to these values from adopted ones."""
        steps, _ = span(values, self.given)
        return steps

    def operands(self, value: Value) -> list[Value]:
        """Return the adopted values, inputs and weights that a value's span starts from."""
        _, operands = span([value], self.given)
        return operands

    def roots(self, value: Value) -> frozenset[int]:
        """Return the families of the partners that a value is computed from, constants aside."""
        if value.step is None:
            return frozenset()
        pending = [value.step]  # a stack, as a long run without a pair is too deep for recursion
        while pending:
            step = pending[-1]
            families: set[int] = set()
            unvisited = []
            for operand in step.inputs:
                if not operand.dynamic:
                    continue
                if operand in self.rows:
                    families.add(self.catalog.family[self.rows[operand].partner.index])
                elif operand.step in self._roots:
                    families |= self._roots[operand.step]
                elif operand.step is not None:
                    unvisited.append(operand.step)
            if unvisited:
                pending += unvisited
            else:
                self._roots[pending.pop()] = frozenset(families)
        return self._roots[value.step]

    def seeks_partner(self, value: Value) -> bool:
        """Say whether a value is a computed result that the outputs depend on, and is still alone."""
        if value.step is None or value.step.inner or value.opaque:
            return False
        if value not in self.live or value in self.rows or value in self._inside_experts:
            return False
        if not value.step.moves:
            return True
        return self._reorders_lone_product(value.step) or self._is_part_of_split_product(value)

    def _is_part_of_split_product(self, value: Value) -> bool:
        """Say whether a view is a part of a product that the candidate never computes whole.

        One product may give queries, keys and values, where a port has a product for each.
        """
        product = self._lone_source(value)
        if (
            product is None
            or product.step is None
            or not (product.dynamic and kinds.is_product(product.step))
        ):
            return False
        assert value.step is not None
        is_cut_from_the_whole = value.size < value.step.inputs[0].size == product.size
        if not is_cut_from_the_whole:
            return False
        depths = self.catalog.depths(self.roots(product))
        wholes = [
            index for index, depth in depths.items() if depth <= 1 and self.catalog.fits(index, product.shape)
        ]
        return bool(depths) and all(self._is_a_state(index) for index in wholes)

    def _is_a_state(self, index: int) -> bool:
        """Say whether a tensor is one that a fused node takes or hands on, beside its result."""
        items = self.catalog.items
        is_read_by_one = any(Op.CACHES in items[child].kind for child in self.catalog.children[index])
        return Op.CACHES in items[index].kind or (is_read_by_one and not items[index].node)

    def _lone_source(self, view: Value) -> Value | None:
        """Return the result that a chain of views starts from; None if one of them has a partner."""
        source = view
        while source.step is not None and source.step.moves and source.step.inputs:
            source = source.step.inputs[0]
            if source in self.rows:
                return None
        return source

    def _reorders_lone_product(self, step: Step) -> bool:
        """Say whether a step copies, in another order, a batched product that has no partner.

        torch merges batch and heads for the product, and a fused attention gives its heads side by side.
        No order of the product's axes is that one, so only the copy can be paired.
        """
        source = self._lone_source(step.outputs[0]) if step.name == "clone" else None
        return source is not None and source.step is not None and source.step.name == "bmm"
