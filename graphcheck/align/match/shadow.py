"""The shadow run: replay the reference, pair each result by value, measure it, and adopt its partner.

After adoption the next step starts from what the candidate's next node started from, so each error is
that layer's own. Only agreeing pairs are adopted here; `resync` pairs the ones that disagree.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphcheck.align.match import limits, stored
from graphcheck.align.match.catalog import Catalog, Found, Partner
from graphcheck.align.match.limits import Judgement, Span
from graphcheck.precision import FP32, INT8, PrecisionPolicy, Tolerance, coarsest, of_dtype
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Tape, Value, span
from graphcheck.tensors import ties
from graphcheck.tensors.metrics import MASKED, clipped_like, difference, is_exact
from graphcheck.tensors.trace import Op, Trace

NEXT_NODES = 16  # an exporter makes one torch op into fewer nodes than this
ABOUT_EQUAL = 1.5  # two distances within this factor, taken from samples, cannot be told apart
SMALLEST_TELLING = 4  # a constant with fewer elements equals some initializer by chance
_DROPPING = Op.DRAWS | Op.TRAINING
_WHOLE_READS = 4  # a result, its casts and its quantized copies look alike
_PEEK_STEPS = 3  # a bias, a norm and an activation are folded into the product before them
_OVER_FIXED = 10  # samples of a pair within --rtol and --atol may lie this much further apart
# A rounded replay of a longer span is so noisy that its limit would pass a stranger.
_MOST_CALIBRATED_PRODUCTS, _MOST_CALIBRATED_STEPS = 2, 48


@dataclass(frozen=True, eq=False)
class Row:
    """A reference value and its partner."""

    value: Value
    partner: Partner
    verdict: Judgement
    sure: bool = True  # False for a fault that later layers could not confirm
    kind: str = "value"
    # Set where the step is right and an operand was not: that operand, and what the candidate had for it.
    operand: tuple[Value, Partner] | None = None


class Shadow:
    """The state of one alignment."""

    def __init__(
        self,
        tape: Tape,
        trace: Trace,
        tolerance: Tolerance,
        outputs: dict[Value, str],
        ends: Sequence[Value] = (),
    ) -> None:
        """`outputs` names the candidate's tensor for each of the reference's outputs that has one.

        What leads to the further `ends` seeks partners too.
        """
        self._names, self._ends = outputs, ends
        self.tape, self.tolerance = tape, tolerance
        self.catalog = Catalog(trace)
        position = self.catalog.position
        self.outputs = {value: position[name] for value, name in outputs.items() if name in position}
        self._drops = any(item.kind == _DROPPING for item in trace.tensors)
        self.rows: dict[Value, Row] = {}
        self.given: dict[Value, Callable[[], Any]] = {}
        self.pinned: set[Value] = set()  # both sides go on from the reference's own value
        self.searched = False  # for faults, to the end
        self._roots: dict[Step, frozenset[int]] = {}
        # What feeds only Python's control flow, or only an output that the candidate lacks, has no partner.
        targets = [*(outputs or tape.outputs), *ends]
        self.steps, _ = span(targets, ())
        self.live = {value for step in self.steps for value in step.inputs} | set(targets)
        self.unreplayed: dict[Step, str] = {}  # steps that refused the candidate's values, and why
        gridded = [INT8] * any(value.grid for value in self.live)
        self.gate = coarsest(tolerance.policy, kinds.policy_of(self.steps), *gridded).gate
        widest = _OVER_FIXED * max(tolerance.rtol or 0, tolerance.atol or 0)
        self.gate = min(max(self.gate, widest), INT8.gate)
        self.weights = stored.matched(self.steps, trace.stored)
        self.given |= stored.given(self.weights)
        for value in tape.inputs:
            self._pair_input(value)

    def anew(self, trace: Trace, ends: Sequence[Value] = ()) -> Shadow:
        """Return a fresh alignment of the same tape, with further `ends`."""
        return Shadow(self.tape, trace, self.tolerance, self._names, [*self._ends, *ends])

    def _pair_input(self, value: Value) -> None:
        if value.opaque:
            return
        array = sampling.plain(value.data)
        found = self.catalog.lookalikes(array, self.gate, constants=False)
        found = found or self.catalog.transposed(array, self.catalog.frontier([])[:NEXT_NODES], self.gate)
        items = self.catalog.items
        found.sort(key=lambda pair: (self.catalog.claimed(pair[1].index), pair[1].index))
        for _, partner in found:
            if items[partner.index].role == "input" or not self.catalog.has_graph:
                verdict = self.judge(value, array, partner)
                if verdict.passed:
                    self.adopt(Row(value, partner, verdict))
                    return

    @property
    def faults(self) -> list[Row]:
        """The rows that disagree, in execution order."""
        failing = (row for row in self.rows.values() if not row.verdict.passed)
        return sorted(failing, key=lambda row: row.value.index)

    def operands(self, value: Value) -> list[Value]:
        """Return the adopted values, inputs and weights that a value's span starts from."""
        return span([value], self.given)[1]

    def span(self, *values: Value) -> list[Step]:
        """Return the steps that lead to these values from adopted ones."""
        return span(values, self.given)[0]

    def adopt(self, row: Row) -> None:
        self._roots.clear()
        self.rows[row.value] = row
        self.given[row.value] = functools.partial(self._stand_in, row)
        self.catalog.claim(row.partner.index, row.value)

    def pin(self, row: Row, tensor: Any) -> None:
        """Keep a row whose partner's readers got `tensor` in its place, and go on from that."""
        self.adopt(row)
        self.given[row.value] = lambda: tensor
        self.pinned.add(row.value)

    @contextlib.contextmanager
    def supposing(self, value: Value, partner: Partner) -> Iterator[None]:
        """Let a value be another of the candidate's tensors, for replays and limits alone."""
        before = self.given, self._drops
        self.given = {**self.given, value: functools.partial(self.catalog.tensor, partner, value)}
        self._drops = False  # that tensor may be the dropped one
        try:
            yield
        finally:
            self.given, self._drops = before

    def _stand_in(self, row: Row) -> Any:
        tensor = self.catalog.tensor(row.partner, row.value)
        # A fully masked row tells -inf from the lowest float, and that is the reader's fault to show.
        return tensor if row.verdict.fill is None else tensor.masked_fill(tensor <= MASKED, row.verdict.fill)

    def drop(self, row: Row) -> None:
        self._roots.clear()
        del self.rows[row.value], self.given[row.value]
        self.catalog.unclaim(row.partner.index, row.value)

    def seeks_partner(self, value: Value) -> bool:
        """Say whether a value is a computed result that the outputs depend on, and is still alone."""
        if value.step is None or value.step.inner or value.opaque:
            return False
        if value not in self.live or value in self.rows:
            return False
        return not value.step.moves or self._reorders_lone_product(value.step)

    def _reorders_lone_product(self, step: Step) -> bool:
        """Say whether a step copies, in another order, a batched product that has no partner.

        torch merges batch and heads for the product, and a fused attention gives its heads side by side.
        No order of the product's axes is that one, so only the copy can be paired.
        """
        if step.name != "clone":
            return False
        source = step.inputs[0]
        while source not in self.rows and source.step and source.step.moves and source.step.inputs:
            source = source.step.inputs[0]
        return source not in self.rows and source.step is not None and source.step.name == "bmm"

    def sweep(self, start: int) -> Iterator[tuple[int, int]]:
        """Pair what agrees from `steps[start]` on; yield each position, and how many in a row missed."""
        replay, missed = Replay(self.given), 0
        self.unreplayed = replay.failures
        for position in range(start, len(self.steps)):
            step = self.steps[position]
            if all(value in self.rows or value not in self.live for value in step.outputs):
                replay.release(step)
                continue
            for value, tensor in zip(step.outputs, replay.advance(step), strict=True):
                if tensor is None or not (self.seeks_partner(value) or value in self.outputs):
                    continue
                if row := self.find(value, tensor, peek=True):
                    self.adopt(row)
                    replay.held.pop(value, None)
                missed = missed if not value.dynamic else 0 if row else missed + 1
            yield position, missed

    def find(self, value: Value, tensor: Any, *, peek: bool = False) -> Row | None:
        """Return a partner that agrees with `tensor`, which is what `value` now computes to."""
        array = sampling.plain(tensor)
        if value in self.outputs:
            partner = Partner(self.outputs[value], array.shape)
            if not self.catalog.fits(partner.index, array.shape):
                return None
            verdict = self.judge(value, array, partner)
            return Row(value, partner, verdict) if verdict.passed else None
        if array.size < (1 if value.dynamic else SMALLEST_TELLING):
            return None
        if value.step and kinds.leaves_ties_open(value.step) and (row := self._own_sorting(value, array)):
            return row
        if row := self._ordered_otherwise(value, array):
            return row
        found = self.catalog.lookalikes(array, self.gate, constants=not value.dynamic)
        if not is_exact(array.dtype):  # the integers from before a cast are not its result
            found = [pair for pair in found if not is_exact(self.catalog.items[pair[1].index].dtype)]
        roots = self.roots(value)
        if value.dynamic and all(self.catalog.claimed(partner.index) for _, partner in found):
            found += self.catalog.transposed(array, self.catalog.frontier(roots)[:NEXT_NODES], self.gate)
        if self.gate > FP32.gate:  # an operand may have taken a later look-alike, which `resync` repairs
            found = [pair for pair in found if not self.catalog.leads_to(pair[1].index, roots)]
        ranked = self._ranked(self._in_turn(found, value, array.shape), roots)[:_WHOLE_READS]
        if self.gate > FP32.gate:
            ranked = self._by_whole_error(ranked, array)
        for gap, partner in ranked:
            if peek and gap and self.belongs_to_next(value, tensor, partner, gap):
                return None
            # Only low precision needs calibrating as a rule; in fp32 that waits until a pair is in doubt.
            steps = span([value], self.given)[0]
            shallow = (
                len(steps) < _MOST_CALIBRATED_STEPS
                and kinds.count_products(steps) <= _MOST_CALIBRATED_PRODUCTS
            )
            ceiling = self.gate if shallow and self.gate > FP32.gate else 0.0
            verdict = self.judge(value, array, partner, calibrate_below=ceiling)
            # Adopting an operand for a result that is nearly that operand would hide a deleted step.
            hides = verdict.error and self.catalog.family[partner.index] in roots
            if verdict.passed and not hides:
                return Row(value, partner, verdict)
        return None

    def _own_sorting(self, value: Value, array: np.ndarray) -> Row | None:
        """Among ties, two right orders look unrelated, so a sort's partner is the sort of its operand."""
        catalog = self.catalog
        readers = {
            i for root in self.roots(value) for m in catalog.members[root] for i in catalog.children[m]
        }
        readers |= {i for reader in readers for i in catalog.children[reader]}  # fp16 is widened first
        for index in sorted(readers, key=lambda i: (catalog.claimed(i), i)):
            item = catalog.items[index]
            alike = item.shape == array.shape and is_exact(item.dtype) == is_exact(array.dtype)
            if Op.SORTS in item.kind and alike:
                verdict = self.judge(value, array, Partner(index, array.shape), calibrate_below=math.inf)
                if verdict.passed:
                    return Row(value, Partner(index, array.shape), verdict)
        return None

    def _ordered_otherwise(self, value: Value, array: np.ndarray) -> Row | None:
        """Indices that a sort put in order, where the graph sorts inside another node, as NMS does."""
        ordering = value.step.inputs[-1].step if value.step and value.step.name == "index" else None
        if not (ordering and kinds.leaves_ties_open(ordering) and array.ndim == 1 and is_exact(array.dtype)):
            return None
        keys = Replay(self.given).get(ordering.outputs[0])
        if keys is None or keys.shape != array.shape or len(keys.unique()) == len(keys):
            return None
        for index, item in reversed([*enumerate(self.catalog.items)]):
            if item.role == "result" and item.shape == array.shape and is_exact(item.dtype):
                actual = self.catalog.read(partner := Partner(index, array.shape))
                if ties.same_but_for_ties(sampling.plain(keys), array, actual):
                    return Row(value, partner, Judgement(0.0, 0.0, True, "tie"))
        return None

    def _in_turn(self, found: list[Found], value: Value, shape: tuple[int, ...]) -> list[Found]:
        """Equal blocks and a loop's calls give results that look alike. Keep those whose turn it is."""
        catalog, roots = self.catalog, self.roots(value)
        if len(found) < 2 or not catalog.has_graph:
            return found
        ours, depths = kinds.count_products(self.span(value)), catalog.depths(roots)
        if not any(depth == ours and catalog.fits(index, shape) for index, depth in depths.items()):
            return found

        def turn(index: int) -> float:
            if catalog.family[index] in roots:  # a step that changed nothing
                return -1 if ours else 0
            if not catalog.claimed(index) and index not in depths:
                return ours if index < max(depths) else math.inf
            if index in depths:
                return max(depths[index], ours)
            # The graph may compute once what the reference computes twice.
            return (
                ours
                if any(self.roots(holder) == roots for holder in catalog.claims[catalog.family[index]])
                else -1
            )

        turns = [turn(partner.index) for _, partner in found]
        alone = len(set(turns)) == 1 and -1 not in turns  # a step that the graph makes of several products
        return [pair for pair, each in zip(found, turns, strict=True) if alone or each == ours]

    def _ranked(self, found: list[Found], roots: frozenset[int]) -> list[Found]:
        """Order look-alikes: the nearest first; among equals, the next one in the graph."""
        if not found:
            return []
        catalog, latest = self.catalog, max(roots, default=-1)
        best = min(gap for gap, _ in found)
        near = ABOUT_EQUAL * best
        front = set(catalog.frontier(roots)) if len(found) > 1 and roots else set()

        def rank(pair: Found) -> tuple[Any, ...]:
            gap, index = pair[0], pair[1].index
            return max(gap, near), catalog.claimed(index), index not in front, index < latest, index

        families: dict[int, Found] = {}
        for pair in sorted(found, key=rank):
            families.setdefault(catalog.family[pair[1].index], pair)
        return list(families.values())

    def _by_whole_error(self, ranked: list[Found], array: np.ndarray) -> list[Found]:
        """At low precision a sample cannot tell a result from itself before its bias, and the whole can."""
        near = (pair for pair in ranked if pair[0] <= ABOUT_EQUAL * ranked[0][0])
        free = [pair for pair in near if not self.catalog.claimed(pair[1].index)]
        if len(free) < 2 or not ranked[0][0]:
            return ranked
        free.sort(key=lambda pair: difference(array, self.catalog.read(pair[1]), masks=True).l2)
        if self.tolerance.declared.grid:  # its noise may hide a bias even from the whole
            later = self.catalog.scaled(free[0][1].index)
            free.sort(key=lambda pair: pair[1].index != later)
        return [*free, *(pair for pair in ranked if pair not in free)]

    def belongs_to_next(self, value: Value, tensor: Any, partner: Partner, gap: float) -> bool:
        """Say whether a light step that follows is nearer to the partner, as a folded batch norm is."""
        replay, target = Replay(self.given), None
        replay.held[value] = tensor
        for _ in range(_PEEK_STEPS):
            step = value.users[0] if len(value.users) == 1 else None
            if step is None or not _is_light(step, value):
                return False
            tensor, value = replay.compute(step)[0], step.outputs[0]
            if tensor is None or (array := sampling.plain(tensor)).shape != partner.shape:
                return False
            replay.held[value] = tensor
            target = sampling.glimpse(self.catalog.read(partner)) if target is None else target
            # A grid's noise hides a norm that is nearly the identity, so there a draw goes to the later step.
            hidden = self.tolerance.declared.grid and len(step.inputs) > 1
            nearer = gap * ABOUT_EQUAL if hidden else gap / ABOUT_EQUAL
            if sampling.distances(target[None], sampling.glimpse(array))[0] < nearer:
                return True
        return False

    def roots(self, value: Value) -> frozenset[int]:
        """Return the families of the partners that a value is computed from."""
        known = self._roots  # by step, so that a long run without a pair is not walked again and again
        pending = [value.step] if value.step else []
        while pending:
            step = pending[-1]
            before = [v.step for v in step.inputs if v.step and v not in self.rows and v.dynamic]
            if waiting := [earlier for earlier in before if earlier not in known]:
                pending += waiting
                continue
            paired = (self.rows[v].partner.index for v in step.inputs if v in self.rows and v.dynamic)
            own = frozenset(self.catalog.family[index] for index in paired)
            known[pending.pop()] = own.union(*(known[earlier] for earlier in before))
        return known[value.step] if value.step else frozenset()

    def judge(
        self, value: Value, array: np.ndarray, partner: Partner, *, calibrate_below: float = 0.0
    ) -> Judgement:
        """Measure a value against a partner, with the limit of its span."""
        actual = self.catalog.read(partner)
        if actual.size != array.size:
            return Judgement(math.inf, 0.0, False)
        fresh = self._drops and not (value.random or self.catalog.claimed(partner.index))
        if fresh and _DROPPING in self.catalog.kinds(partner.index):
            return Judgement(
                difference(array, actual).error, 0.0, False
            )  # however little it dropped this time
        if self.tolerance.fixed:
            return limits.judge_fixed(array, actual, self.tolerance, masks=True)
        steps = span([value], self.given)[0]
        policy = self._policy(steps, partner)
        # After a fault, or on a derived input, values leave the ranges that layers were calibrated for.
        if policy.grid and (
            self.tolerance.uncalibrated or any(r.value.index < value.index for r in self.faults)
        ):
            array = clipped_like(array, actual)
        # What a ReLU will cut off may be gone already, as is a bias that a dead channel's scale cannot hold.
        cut = policy.grid and value.users and all(user.name == "relu" for user in value.users)
        if cut and math.isinf(calibrate_below):
            array = np.where(np.abs(actual) < -array * policy.epsilon, actual, array)
        measured = Span(value, steps, self.given, policy, self.tolerance)
        return measured.judge(array, actual, calibrate_below=calibrate_below)

    def _policy(self, steps: list[Step], partner: Partner) -> PrecisionPolicy:
        everywhere, declared = self.tolerance.everywhere, self.tolerance.declared
        shown = [kinds.policy_of(steps)]
        # The graph may use a product where torch has an op of its own, as for a distance.
        if not everywhere.products_only or any(map(kinds.is_product, steps)) or self._multiplies(partner):
            shown.append(everywhere)
        if declared.lossy:
            inside, roots = (
                [self.catalog.items[i] for i in some] for some in self.catalog.span(partner.index)
            )
            shown += map(of_dtype, {item.dtype for item in (*inside, *roots)})
            shown += [declared] * bool(declared.bits and any(Op.QUANTIZED in item.kind for item in inside))
        return coarsest(*shown)

    def _multiplies(self, partner: Partner) -> bool:
        return any(Op.PRODUCT in kind for kind in self.catalog.kinds(partner.index))


def _is_light(step: Step, operand: Value) -> bool:
    """An elementwise step with no other operand that depends on the input."""
    alone = all(value is operand or not value.dynamic for value in step.inputs)
    same = bool(step.outputs) and step.outputs[0].shape == operand.shape and not step.outputs[0].opaque
    return alone and same and not kinds.is_product(step) and kinds.reduction_length(step) == 1
