"""Makes the CPU provider round each result of an fp16 graph, as a GPU does.

The CPU has few fp16 kernels. It computes such a node in float32, and drops the casts between two of them, so
a result that fp16 cannot hold lives on. It does copy fp16, unless a copy stands alone between such nodes. So
each result is read through two copies, in a session without optimization.
"""

from __future__ import annotations

import re

import onnx
from onnx import helper

from graphcheck.graph.file import bodies, reads

# In the name of each copy, which is also the name of its result. Exporters name a node by its modules' path,
# so this is nothing that a module would be called.
_MARK = "/rounded-by-graphcheck"
_CONTAINER_OP = re.compile("Sequence|Optional")  # older opsets copy only tensors


def round_each_result(graph: onnx.GraphProto, outer: dict[str, str] | None = None) -> None:
    """Change a graph in place, so that its nodes read each other's results through two copies.

    Args:
        graph: A model's graph, or a branch or a body in it.
        outer: For a branch or a body, the name of the last copy of each value around it.
    """
    copies = dict(outer or {})
    containers = {node.input[0] for node in graph.node if node.input and _CONTAINER_OP.search(node.op_type)}
    nodes = []
    for node in graph.node:
        node.input[:] = [copies.get(name, name) for name in node.input]
        for body in bodies(node):
            round_each_result(body, copies)
        nodes.append(node)
        if node.op_type == "Constant" or _CONTAINER_OP.search(node.op_type):
            continue
        for name in node.output:
            if name and name not in containers:
                first = f"{name}{_MARK}.1"
                second = f"{name}{_MARK}.2"
                nodes += [_copy(name, first), _copy(first, second)]
                copies[name] = second

    # The nodes are copied out first, as some of them belong to the list that is emptied.
    rounded = onnx.GraphProto(node=_without_unread_copies(nodes))
    del graph.node[:]
    graph.node.extend(rounded.node)


def is_copy(node: str) -> bool:
    """Say whether the node of this name is a copy, or a cast that onnxruntime has named after one."""
    return _MARK in node


def _copy(source: str, name: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [name], name=name)


def _without_unread_copies(nodes: list[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Return the nodes without each pair of copies that none of the file's own nodes reads."""
    read: set[str] = set()
    for node in nodes:
        if not is_copy(node.name):
            read.update(reads(node))
    return [node for node in nodes if not is_copy(node.name) or _second_of_pair(node.name) in read]


def _second_of_pair(copy: str) -> str:
    """Return the name of the second copy, given that of either one. They differ in their last digit."""
    return f"{copy[:-1]}2"
