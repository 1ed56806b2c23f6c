"""Lists the reference's weights that have a rounded copy, and gives a replay those copies in their place."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphcheck.align.match.catalog import Catalog
from graphcheck.align.match.few_bits.locating import (
    RoundedCopy,
    WeightKey,
    as_rows,
    from_rows,
    key_of,
    locate_copies,
)
from graphcheck.align.match.few_bits.scaling import Factors, factors_of
from graphcheck.precision import FP16
from graphcheck.reference import kinds, sampling
from graphcheck.reference.replay import Replay
from graphcheck.reference.tape import Step, Value
from graphcheck.tensors.deferred import Deferred, is_large
from graphcheck.tensors.trace import Op, Stored

# Every sample and step meets the same weights, and measuring them all takes seconds. A graph is known here
# by its first stored matrix; None stands for a weight that has no copy in it. No value may refer to a
# stored matrix, or its entry would keep the graph alive for ever.
_COPIES_BY_GRAPH: weakref.WeakKeyDictionary[Stored, dict[WeightKey, RoundedCopy | None]] = (
    weakref.WeakKeyDictionary()
)
# Likewise, by the first row of each wrong copy.
_FACTORS: weakref.WeakKeyDictionary[Stored, dict[int, Factors | None]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Weight:
    """An operand of the reference, and the candidate's rounded copy of it."""

    step: Step
    operand: Value
    match: RoundedCopy
    stored: Stored  # the matrix that holds the copy
    factors: Factors | None = None  # by which the copy was scaled, and which its stand-in is without

    def tensor(self) -> torch.Tensor:
        """Return the copy as a stand-in for the operand."""
        shape = (self.match.rows.stop - self.match.rows.start, self.stored.shape[1])
        if self.operand.device.type == "cpu" and is_large(shape):
            rows: torch.Tensor = Deferred.of_rows(self._rows, shape, torch.float32)
        else:
            rows = self._rows(slice(0, shape[0]))
        arranged = from_rows(rows, self.operand.shape, transposed=self.match.transposed)
        return arranged.to(self.operand.device, self.operand.dtype)

    def _rows(self, rows: slice) -> torch.Tensor:
        """Return some rows of the copy, counted from its first."""
        first = self.match.rows.start
        numbers = torch.from_numpy(self.stored.read(slice(first + rows.start, first + rows.stop)))
        return self.factors.taken_from(numbers, rows) if self.factors else numbers


def rounded_weights(steps: list[Step], stored: Sequence[Stored]) -> list[Weight]:
    """Return each weight that a product or a lookup reads, and that has a copy among the `stored` ones."""
    if not stored:
        return []
    copies = _COPIES_BY_GRAPH.setdefault(stored[0], {})
    keys: dict[tuple[Step, Value], WeightKey] = {}
    new_tensors: dict[WeightKey, torch.Tensor] = {}
    for step, operand in _weight_operands(steps):
        tensor = Replay().get(operand).detach()
        key = key_of(tensor, gathered=not kinds.is_product(step), is_stack=kinds.runs_experts(step))
        keys[step, operand] = key
        if key not in copies:
            new_tensors[key] = tensor

    located = locate_copies(new_tensors, stored)
    for key in new_tensors:
        copies[key] = located.get(key)

    weights = []
    for (step, operand), key in keys.items():
        copy = copies[key]
        if copy is None:
            continue
        # A scale that follows may have been folded into the weight. Then only the layer's result can tell.
        if copy.verdict.passed or not _is_scaled_next(step):
            weights.append(Weight(step, operand, copy, stored[copy.matrix]))
    return weights


def unscaled(weight: Weight) -> Weight:
    """Return a wrong copy without its factors, if those are all that is wrong with it."""
    if weight.match.verdict.passed:
        return weight
    known = _FACTORS.setdefault(weight.stored, {})
    start = weight.match.rows.start
    if start not in known:
        tensor = Replay().get(weight.operand).detach()
        exact = as_rows(tensor, transposed=weight.match.transposed, is_stack=bool(weight.stored.experts))
        known[start] = factors_of(exact, weight.stored, weight.match.rows)
    return dataclasses.replace(weight, factors=known[start])


def stand_ins(weights: list[Weight], catalog: Catalog) -> dict[Value, Callable[[], Any]]:
    """Return what a replay takes for those operands; a tied weight's other readers keep the exact one.

    A module that is called twice may have one product quantized and one not. Nothing says which, so its
    layers are judged by their results alone.
    """
    readers = collections.Counter((weight.stored, weight.match.rows.start) for weight in weights)
    weights = [
        weight
        for weight in weights
        if readers[weight.stored, weight.match.rows.start] == 1 or not _is_also_exact(weight, catalog)
    ]
    given: dict[Value, Callable[[], Any]] = {}
    for weight in weights:
        for reader in weight.operand.users:
            if reader.moves:
                for view in reader.outputs:
                    given[view] = functools.partial(Replay().get, view)
    for weight in weights:  # last, since such a view may have a rounded copy of its own
        given[weight.operand] = weight.tensor
    return given


def _is_also_exact(weight: Weight, catalog: Catalog) -> bool:
    """Say whether some product of the candidate reads a weight in floats."""
    constants = (item for item in catalog.items if item.role == "constant")
    if not any(math.prod(constant.shape) == weight.operand.size for constant in constants):
        return False  # without widening a table that may take gigabytes
    exact = sampling.plain(Replay().get(weight.operand))
    for arranged in (exact, exact.T):
        for _, partner in catalog.lookalikes(arranged, FP16.epsilon, constants=True):
            is_stored = catalog.items[partner.index].role == "constant"
            members = catalog.members[catalog.family[partner.index]]
            readers = [child for member in members for child in catalog.children[member]]
            if is_stored and any(Op.PRODUCT in catalog.items[reader].kind for reader in readers):
                return True
    return False


def _weight_operands(steps: list[Step]) -> Iterator[tuple[Step, Value]]:
    """Yield each product and lookup with each matrix, kernel or stack that it reads as a weight."""
    for step in steps:
        if not (kinds.is_product(step) or step.name in ("embedding", "gather")):
            continue
        for operand in step.inputs:
            is_matrix = len(operand.shape) == 2
            is_kernel = len(operand.shape) > 2 and "conv" in step.name
            is_stack = len(operand.shape) == 3 and kinds.runs_experts(step)
            has_floats = operand.size > 0 and operand.dtype.is_floating_point
            if (is_matrix or is_kernel or is_stack) and has_floats and _is_weight(operand):
                yield step, operand


def _is_weight(value: Value) -> bool:
    """Say whether a value is one of the model's own tensors, or a view of one."""
    while value.step and value.step.moves and value.step.inputs:
        value = value.step.inputs[0]
    return value.step is None and not value.dynamic and not value.opaque


def _is_scaled_next(step: Step) -> bool:
    """Say whether a step's result, views aside, only goes into a batch norm or is only scaled by a constant.

    With another reader, no scale can be folded. A rotation, for one, is a product with a constant and more.
    """
    value = step.outputs[0]
    while len(value.users) == 1 and value.users[0].moves and value.users[0].outputs:
        value = value.users[0].outputs[0]
    if len(value.users) != 1:
        return False
    (reader,) = value.users
    scales = "batch" in reader.name or reader.name in ("mul", "div")
    return scales and sum(operand.dynamic for operand in reader.inputs) == 1
