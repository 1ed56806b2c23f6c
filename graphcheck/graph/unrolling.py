"""Puts the branch that a sample takes, and each turn of a loop, in the place of `If`, `Loop` and `Scan`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from graphcheck.graph.file import Graph, bodies
from graphcheck.tensors.trace import Op

Evaluate = Callable[[Graph, list[str]], Mapping[str, np.ndarray]]  # some of a graph's values on the sample

MOST_NODES = 20_000  # a larger graph takes minutes to tap, so a loop that would pass this stays one layer
_MIN_OF_INTEGERS = 12  # the opset from which Min takes them
_AXES_AS_INPUT = 13  # the opset from which Unsqueeze takes them so


def unrolled(graph: Graph, evaluate: Evaluate) -> Graph:
    """Return a graph that computes the same on one sample, one level of nesting after another."""
    kept: set[str] = set()
    while nested := [n for n in graph.nodes if Op.BRANCHES in graph.kind(n) and n.name not in kept]:
        asking = _Unrolling(graph)
        questions = {node.name: asking.question(node) for node in nested}
        answers = evaluate(
            asking.graph_of([*graph.nodes, *asking.nodes], [*questions.values()]), [*questions.values()]
        )
        flat, room = _Unrolling(graph), MOST_NODES - len(graph.nodes)
        for node in graph.nodes:
            answer = answers[questions[node.name]] if node.name in questions else None
            if answer is not None and node.op_type == "If":
                flat.branch(node, bool(answer.item()))
            elif (
                answer is not None and 0 < (size := _turns(node, answer) * len(bodies(node)[0].node)) <= room
            ):
                flat.loop(node, _turns(node, answer))
                room -= size
            else:
                flat.nodes.append(node)
                kept.add(node.name)
        graph = flat.graph_of(flat.nodes, graph.outputs)
    return graph


def _settings(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _turns(node: onnx.NodeProto, shape: np.ndarray) -> int:
    return int(shape[_settings(node).get("scan_input_axes", [0])[0]])


class _Unrolling:
    """The nodes and weights of a new graph. What comes out of a body keeps its name where that is free."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._weights = graph, dict(graph.weights)
        self.nodes: list[onnx.NodeProto] = []
        self._values = {*graph.producer, *graph.weights, *(port.name for port in graph.inputs)}
        self._names = {node.name for node in graph.nodes}
        self._opset = next((o.version for o in graph.model.opset_import if o.domain in ("", "ai.onnx")), 0)

    def graph_of(self, nodes: list[onnx.NodeProto], outputs: list[str]) -> Graph:
        other = copy.copy(self._graph)
        other.weights, other.outputs = self._weights, outputs
        other.index(nodes)
        return other

    def question(self, node: onnx.NodeProto) -> str:
        """Return a value that tells the branch, or a shape that holds the number of turns."""
        if node.op_type == "If":
            return self._add("Identity", node, [node.input[0]])
        if node.op_type == "Scan":
            return self._add("Shape", node, [node.input[-_settings(node)["num_scan_inputs"]]])
        counting = copy.deepcopy(node)
        counting.name, body = _fresh(node.name, self._names), bodies(counting)[0]
        counting.input[0] = self._most_turns(node)
        turn = _fresh(f"{node.name}/turn", self._values)
        body.node.append(helper.make_node("Identity", [body.input[0].name], [turn]))
        body.output.append(onnx.ValueInfoProto(name=turn))
        counting.output[:] = [_fresh(turn, self._values) for _ in body.output[1:]]
        self.nodes.append(counting)
        return self._add("Shape", node, [counting.output[-1]])

    def _most_turns(self, loop: onnx.NodeProto) -> str:
        """Return where to stop counting. Each turn takes memory, and the loop may never end."""
        too_many = self._constant(loop, np.array(MOST_NODES + 1, np.int64))
        if not loop.input[0]:
            return too_many
        if self._opset < _MIN_OF_INTEGERS:
            return loop.input[0]
        return self._add("Min", loop, [loop.input[0], too_many])

    def branch(self, node: onnx.NodeProto, taken: bool) -> None:
        body = _settings(node)["then_branch" if taken else "else_branch"]
        for result, name in zip(self._inline(body, []), node.output, strict=False):
            self._add("Identity", node, [result], name)

    def loop(self, node: onnx.NodeProto, turns: int) -> None:
        settings, body = _settings(node), bodies(node)[0]
        scanned = list(node.input[-settings["num_scan_inputs"] :]) if node.op_type == "Scan" else []
        state = list(node.input[: -len(scanned)] if scanned else node.input[2:])
        stacks: list[list[str]] = [[] for _ in node.output[len(state) :]]

        def setting(name: str, position: int) -> int:
            return settings[name][position] if name in settings else 0

        going = "" if scanned else node.input[1] or self._constant(node, np.array(True))
        for turn in range(turns):
            if scanned:
                pieces = []
                for position, name in enumerate(scanned):
                    index = turns - 1 - turn if setting("scan_input_directions", position) else turn
                    operands = [name, self._constant(node, np.array(index, np.int64))]
                    pieces.append(
                        self._add("Gather", node, operands, axis=setting("scan_input_axes", position))
                    )
                results = self._inline(body, [*state, *pieces])
            else:
                going, *results = self._inline(
                    body, [self._constant(node, np.array(turn, np.int64)), going, *state]
                )
            state = results[: len(state)]
            for stack, result in zip(stacks, results[len(state) :], strict=False):
                stack.append(result)
        for result, name in zip(state, node.output, strict=False):
            self._add("Identity", node, [result], name)
        for position, (stack, name) in enumerate(zip(stacks, node.output[len(state) :], strict=True)):
            axis, order = (
                setting("scan_output_axes", position),
                -1 if setting("scan_output_directions", position) else 1,
            )
            self._add(
                "Concat",
                node,
                [self._unsqueezed(node, each, axis) for each in stack[::order]],
                name,
                axis=axis,
            )

    def _inline(self, body: onnx.GraphProto, given: list[str]) -> list[str]:
        """Add a body's nodes, and return its results."""
        renamed = dict(zip((port.name for port in body.input), given, strict=True))
        for tensor in body.initializer:
            if self._weights.get(tensor.name) != tensor:  # a loop's turns share one
                renamed[tensor.name] = name = _fresh(tensor.name, self._values)
                self._weights[name] = copy.deepcopy(tensor)
                self._weights[name].name = name
        renamed |= {name: _fresh(name, self._values) for node in body.node for name in node.output if name}
        for node in map(copy.deepcopy, body.node):
            _rename(node, renamed)
            node.name = _fresh(node.name or node.op_type, self._names)
            self.nodes.append(node)
        return [renamed.get(port.name, port.name) for port in body.output]

    def _add(
        self, op: str, owner: onnx.NodeProto, inputs: list[str], output: str = "", **settings: Any
    ) -> str:
        output = output or _fresh(f"{owner.name}/{op}", self._values)
        self.nodes.append(helper.make_node(op, inputs, [output], _fresh(owner.name, self._names), **settings))
        return output

    def _constant(self, owner: onnx.NodeProto, array: np.ndarray) -> str:
        return self._add("Constant", owner, [], value=numpy_helper.from_array(array))

    def _unsqueezed(self, owner: onnx.NodeProto, name: str, axis: int) -> str:
        if self._opset < _AXES_AS_INPUT:
            return self._add("Unsqueeze", owner, [name], axes=[axis])
        return self._add("Unsqueeze", owner, [name, self._constant(owner, np.array([axis], np.int64))])


def _fresh(name: str, taken: set[str]) -> str:
    """Take a name, with a number after it if it is in use."""
    numbered = (f"{name}#{number}" for number in itertools.count(len(taken)))
    free = next(each for each in itertools.chain([name], numbered) if each not in taken)
    taken.add(free)
    return free


def _rename(node: onnx.NodeProto, renamed: Mapping[str, str]) -> None:
    node.input[:] = [renamed.get(name, name) for name in node.input]
    node.output[:] = [renamed.get(name, name) for name in node.output]
    for body in bodies(node):
        own = {v.name for v in (*body.input, *body.initializer)} | {o for n in body.node for o in n.output}
        outer = {name: new for name, new in renamed.items() if name not in own}
        for inner in body.node:
            _rename(inner, outer)
        for port in body.output:
            port.name = outer.get(port.name, port.name)
