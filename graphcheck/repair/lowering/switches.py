"""Measures what the rounding of any set of nodes does to the outputs, with one session for all sets.

Each node's rounding is put into the float graph behind switches, which are further inputs. A computed operand
goes through an `If` that rounds it or not. A weight becomes an input itself, and is fed rounded or not.

The invariant: with every switch off, the graph computes what the float graph does. So all that a run differs
by comes from the nodes that are switched on.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import onnx_ir as ir

from graphcheck.repair.lowering.float_session import Arrays, FloatSession
from graphcheck.repair.lowering.recipes import OUTPUTS, OperandRoundings, Recipe, Rounder
from graphcheck.repair.surgery import Editor
from graphcheck.tensors.metrics import difference

RUINED = 4.0  # an error of this size, or one that is no number, says only that nothing is left


class SwitchedGraph:
    """A recipe's float graph, in which the rounding of some nodes can be switched on."""

    def __init__(self, recipe: Recipe, samples: Sequence[Arrays], switched: Collection[str]) -> None:
        self._samples = samples
        self._feeds_for_off: dict[str, np.ndarray] = {}  # for every switch
        self._feeds_for_on: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)  # by node

        model = recipe.model.clone()
        edit = Editor(model)
        nodes = {node.name: node for node in model.graph}
        for name in switched:
            roundings = recipe.roundings[name]
            if name == OUTPUTS:
                for position, value in self._switched(edit, name, model.graph.outputs, roundings).items():
                    model.graph.outputs[position] = value
            else:
                for position, value in self._switched(edit, name, nodes[name].inputs, roundings).items():
                    nodes[name].replace_input_with(position, value)

        # Labels and indices seldom move, so the floats that they are chosen from count too.
        behind_labels = last_floats(model.graph.outputs) - set(model.graph.outputs)
        model.graph.outputs.extend(sorted(behind_labels, key=lambda value: value.name))

        self._output_names = [value.name for value in model.graph.outputs]
        self._session = FloatSession(model)
        self._float_outputs = [self._run(feeds, low_nodes=()) for feeds in samples]

    def effect(self, nodes: Collection[str]) -> float:
        """Return the worst output's error if only these nodes are low, as a root mean square over samples."""
        errors = []
        for feeds, expected in zip(self._samples, self._float_outputs, strict=True):
            errors.append(list(map(_error, expected, self._run(feeds, low_nodes=nodes))))
        return float(np.sqrt(np.square(errors).mean(axis=0).max(initial=0)))

    def _run(self, feeds: Arrays, *, low_nodes: Collection[str]) -> list[np.ndarray]:
        """Return the outputs that are tensors."""
        all_feeds = {**feeds, **self._feeds_for_off}
        for node in low_nodes:
            all_feeds.update(self._feeds_for_on[node])
        values = self._session.run(all_feeds)
        return [values[name] for name in self._output_names if isinstance(values[name], np.ndarray)]

    def _switched(
        self, edit: Editor, node: str, operands: Sequence[ir.Value], roundings: OperandRoundings
    ) -> dict[int, ir.Value]:
        """Add a node's switches, and return what it is to read in place of each operand that it rounds."""
        is_on = self._add_switch(edit, node, off=np.array(False), on=np.array(True))
        replacements = {}
        for position, rounding in roundings.items():
            operand = operands[position]
            if isinstance(rounding, np.ndarray):
                unrounded = operand.const_value.numpy()
                replacements[position] = self._add_switch(edit, node, off=unrounded, on=rounding)
            else:
                replacements[position] = rounded_if(edit, is_on, operand, rounding)
        return replacements

    def _add_switch(self, edit: Editor, node: str, *, off: np.ndarray, on: np.ndarray) -> ir.Value:
        """Add an input that is fed `on` while the node is low, and else `off`."""
        switch = ir.val(edit.fresh_name("switch"), ir.DataType.from_numpy(off.dtype), off.shape)
        edit.graph.inputs.append(switch)
        self._feeds_for_off[switch.name] = off
        self._feeds_for_on[node][switch.name] = on
        return switch


def rounded_if(edit: Editor, condition: ir.Value, value: ir.Value, rounder: Rounder) -> ir.Value:
    """Add an `If` that rounds a value or not. To round all tensors on each run would outlast the model."""
    rounding = _branch(edit, "then_branch", value, rounder)
    copying = _branch(edit, "else_branch", value, _add_copy)
    result = edit.add("If", [condition], value.name, then_branch=rounding, else_branch=copying)
    result.dtype = ir.DataType.FLOAT
    return result


def _branch(edit: Editor, name: str, value: ir.Value, add_nodes: Rounder) -> ir.Graph:
    with edit.apart() as nodes:
        result = add_nodes(edit, value)
    result.dtype = ir.DataType.FLOAT
    return ir.Graph([], [result], nodes=nodes, name=name)


def _add_copy(edit: Editor, value: ir.Value) -> ir.Value:
    return edit.add("Identity", [value], value.name)


def last_floats(outputs: Iterable[ir.Value]) -> set[ir.Value]:
    """Return those of some outputs that are floats, and the last floats that each other is computed from."""
    floats = set()
    visited = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or value in visited:
            continue
        visited.add(value)
        if value.dtype == ir.DataType.FLOAT:
            floats.add(value)
        elif node.op_type not in ("Shape", "Size"):  # which read no element
            pending += [operand for operand in node.inputs if operand is not None]
    return floats


def _error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the relative error of floats, or the share of any other elements that differ."""
    if expected.shape != actual.shape:
        return 1.0
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual)) if expected.size else 0.0
    measured = difference(expected, actual, masks=True)
    return RUINED if measured.nonfinite else min(measured.l2, RUINED)
