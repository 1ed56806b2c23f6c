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

_MARK = "/rounded"
_NO_TENSOR = re.compile("Sequence|Optional")  # older opsets copy only tensors


def round_each_result(graph: onnx.GraphProto, outer: dict[str, str] | None = None) -> None:
    """Change a graph in place. `outer` has the copies of the values that a branch or a body may read."""
    copies = dict(outer or {})
    containers = {node.input[0] for node in graph.node if node.input and _NO_TENSOR.search(node.op_type)}
    nodes = []
    for node in graph.node:
        node.input[:] = [copies.get(name, name) for name in node.input]
        for body in bodies(node):
            round_each_result(body, copies)
        nodes.append(node)
        if node.op_type == "Constant" or _NO_TENSOR.search(node.op_type):
            continue
        for name in node.output:
            if name and name not in containers:
                once, twice = f"{name}{_MARK}.1", f"{name}{_MARK}.2"
                nodes.append(helper.make_node("Identity", [name], [once], name=once))
                nodes.append(helper.make_node("Identity", [once], [twice], name=twice))
                copies[name] = twice

    read = {name for node in nodes if not is_copy(node.name) for name in reads(node)}
    kept = [node for node in nodes if not is_copy(node.name) or f"{node.name[:-1]}2" in read]
    rounded = onnx.GraphProto(node=kept)
    del graph.node[:]
    graph.node.extend(rounded.node)


def is_copy(node: str) -> bool:
    """Say whether a node was added here, and is none of the file's."""
    return _MARK in node
