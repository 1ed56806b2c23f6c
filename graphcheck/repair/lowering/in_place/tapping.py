"""Makes a value an output of its graph, even from within a branch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphcheck.repair.surgery import Editor, dtype_of


def owners_of_bodies(graph: ir.Graph) -> dict[ir.Graph, ir.Node]:
    """Return the node of each branch and of each loop's body."""
    return {body: node for node in graph.all_nodes() for body in _bodies_of(node)}


def tap(edit: Editor, value: ir.Value, dtype: np.dtype, owners: Mapping[ir.Graph, ir.Node]) -> str | None:
    """Make a value an output, empty unless its branch is taken. Return its name; None in a loop."""
    graph = value.graph
    way_out = []
    while graph is not edit.graph:
        way_out.append((graph, owners[graph]))
        graph = owners[graph].graph
    if any(owner.op_type != "If" for _, owner in way_out):
        return None

    def give(graph: ir.Graph, op: str, inputs: Sequence[ir.Value], **attributes: Any) -> ir.Value:
        with edit.apart() as nodes:
            result = edit.add(op, inputs, "tap", **attributes)
        result.dtype = dtype_of(dtype)
        graph.extend(nodes)
        graph.outputs.append(result)
        return result

    for branch, owner in way_out:
        for body in _bodies_of(owner):
            if body is branch:
                give(body, "Identity", [value])
            else:
                give(body, "Constant", [], value=ir.tensor(np.zeros(0, dtype)))
        owner.resize_outputs(len(owner.outputs) + 1)
        value = owner.outputs[-1]
        value.name = edit.fresh_name("tap")
    return give(edit.graph, "Identity", [value]).name


def _bodies_of(node: ir.Node) -> list[ir.Graph]:
    return [each.value for each in node.attributes.values() if each.type == ir.AttributeType.GRAPH]
