"""Ranks nodes by what their rounding does to the outputs, for the work that it saves.

A node's own error is no guide: a norm may undo it, or a softmax magnify it. So each is rounded alone in the
float graph, behind a switch that is an input, and one session serves all runs.
"""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from graphcheck.repair.lowering.observing import Feeds, RangeObserver
from graphcheck.repair.lowering.recipes import OUTPUTS, Recipe
from graphcheck.repair.lowering.work import is_product
from graphcheck.repair.surgery import Editor
from graphcheck.tensors.metrics import difference

# Products are measured one by one up to this number. So many more runs go to splitting the worst groups.
_MOST_PRODUCTS, _MOST_SPLITS = 128, 32
_RUINED = 4.0  # an error of this size, or one that is no number, says only that nothing is left


class Unit(NamedTuple):
    """Nodes that go back to float together."""

    nodes: tuple[str, ...]
    effect: float  # the outputs' relative error, if only these are low
    work: int


def nodes_of(units: Sequence[Unit]) -> list[str]:
    return [name for unit in units for name in unit.nodes]


def ranked(
    recipe: Recipe, samples: Sequence[Feeds], work: Mapping[str, int], go_on: Callable[[], None]
) -> list[Unit]:
    """Return all nodes that may be low, those first that are least worth it."""
    switched, ops = _Switched(recipe, samples), {node.name: node.op_type for node in recipe.model.graph}

    def measured(nodes: Sequence[str]) -> tuple[float, Unit]:
        go_on()
        effect = switched.effect(nodes)
        return -effect, Unit(tuple(nodes), effect, sum(work.get(name, 0) for name in nodes) or 1)

    products = [name for name in recipe.roundings if is_product(ops.get(name))]
    size, others = -(-len(products) // _MOST_PRODUCTS) or 1, collections.defaultdict(list)
    for name in (name for name in recipe.roundings if not is_product(ops.get(name))):
        others[ops.get(name)].append(name)
    groups = [*(products[i : i + size] for i in range(0, len(products), size)), *others.values()]
    heap, units, splits = sorted(map(measured, groups)), [], itertools.count()
    while heap:
        _, unit = heapq.heappop(heap)
        if len(unit.nodes) == 1 or not unit.effect or next(splits) >= _MOST_SPLITS:
            units.append(unit)
            continue
        for half in (unit.nodes[: len(unit.nodes) // 2], unit.nodes[len(unit.nodes) // 2 :]):
            heapq.heappush(heap, measured(half))
    # Independent errors add up in their squares.
    return sorted(units, key=lambda unit: -(unit.effect**2) / unit.work)


class _Switched:
    def __init__(self, recipe: Recipe, samples: Sequence[Feeds]) -> None:
        model = recipe.model.clone()
        edit, nodes = Editor(model), {node.name: node for node in model.graph}
        self._off: dict[str, np.ndarray] = {}
        self._on: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
        for name, roundings in recipe.roundings.items():
            switch = self._input(edit, name, np.array(False), np.array(True))
            for position, rounding in roundings.items():
                plain = model.graph.outputs[position] if name == OUTPUTS else nodes[name].inputs[position]
                if isinstance(rounding, np.ndarray):
                    new = self._input(edit, name, plain.const_value.numpy(), rounding)
                else:
                    new = _either(edit, switch, plain, rounding)
                if name == OUTPUTS:
                    model.graph.outputs[position] = new
                else:
                    nodes[name].replace_input_with(position, new)
        # Labels and indices seldom move, so the floats that they are chosen from count too.
        model.graph.outputs.extend(
            sorted(_floats_before(model) - {*model.graph.outputs}, key=lambda v: v.name)
        )
        self._names, self._samples = [value.name for value in model.graph.outputs], samples
        self._run = RangeObserver(model)
        self._plain = [self._results(feeds, ()) for feeds in samples]

    def _input(self, edit: Editor, node: str, off: np.ndarray, on: np.ndarray) -> ir.Value:
        value = ir.val(edit.fresh("switch"), ir.DataType.from_numpy(off.dtype), off.shape)
        edit.graph.inputs.append(value)
        self._off[value.name], self._on[node][value.name] = off, on
        return value

    def _results(self, feeds: Feeds, nodes: Collection[str]) -> list[np.ndarray]:
        on = {name: array for node in nodes for name, array in self._on[node].items()}
        values = self._run({**feeds, **self._off, **on})
        return [values[name] for name in self._names if isinstance(values[name], np.ndarray)]

    def effect(self, nodes: Collection[str]) -> float:
        """The worst output's error, as a mean of its squares over the samples."""
        errors = [
            [*map(_error, plain, self._results(feeds, nodes))]
            for feeds, plain in zip(self._samples, self._plain, strict=True)
        ]
        return float(np.sqrt(np.square(errors).mean(axis=0).max(initial=0)))


def _error(plain: np.ndarray, rounded: np.ndarray) -> float:
    if plain.shape != rounded.shape:
        return 1.0
    found = difference(plain, rounded, masks=True)
    if plain.dtype.kind != "f":
        return float(np.mean(plain != rounded)) if plain.size else 0.0
    return _RUINED if found.nonfinite else min(found.l2, _RUINED)


def _either(
    edit: Editor, switch: ir.Value, plain: ir.Value, rounding: Callable[[Editor, ir.Value], ir.Value]
) -> ir.Value:
    """Rounding all tensors on each run would take longer than the model."""
    branches = {}
    for role, make in (
        ("then_branch", rounding),
        ("else_branch", lambda e, x: e.add("Identity", [x], x.name)),
    ):
        with edit.apart() as nodes:
            result = make(edit, plain)
        result.dtype = ir.DataType.FLOAT
        branches[role] = ir.Graph([], [result], nodes=nodes, name=role)
    result = edit.add("If", [switch], plain.name, **branches)
    result.dtype = ir.DataType.FLOAT
    return result


def _floats_before(model: ir.Model) -> set[ir.Value]:
    pending, seen, found = list(model.graph.outputs), set(), set()
    while pending:
        if (value := pending.pop()) in seen or (node := value.producer()) is None:
            continue
        seen.add(value)
        if value.dtype == ir.DataType.FLOAT:
            found.add(value)
        elif node.op_type not in ("Shape", "Size"):
            pending += filter(None, node.inputs)
    return found
