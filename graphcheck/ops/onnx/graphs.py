"""Which nodes of a pack's graph belong to which call, who ran them, and what was fused."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

ANY = "any"
# Layout changes and copies: an optimizer adds and drops them freely.
_PLUMBING = frozenset(
    ("ReorderInput", "ReorderOutput", "Transpose", "MemcpyFromHost", "MemcpyToHost", "Identity", "Constant")
)
# A provider may leave these to the CPU and still have run the operator.
_BOOKKEEPING = _PLUMBING | {"Shape", "Size", "Reshape", "Squeeze", "Unsqueeze", "Cast", "CastLike"}
_LAYOUTS = {"com.microsoft.nchwc": "nchwc", "com.ms.internal.nhwc": "nhwc"}


def nodes_by_call(path: Path, outputs: Sequence[slice]) -> list[list[ir.Node]]:
    """Return, in graph order, the nodes that each call's outputs depend on."""
    graph = ir.load(path).graph
    order = {node: at for at, node in enumerate(graph)}
    return [sorted(_ancestors(graph.outputs[span]) & order.keys(), key=order.__getitem__) for span in outputs]


def cut_apart(path: Path, outputs: Sequence[slice]) -> Iterator[Path]:
    """Yield each call's part of the graph as a file of its own, which the next one replaces."""
    model, part = ir.load(path), path.with_name("part.onnx")
    whole = model.graph
    for span in outputs:
        values = list(whole.outputs[span])
        nodes = _ancestors(values)
        read = {*values, *(value for node in nodes for value in _reads(node))}
        view = ir.GraphView(
            [value for value in whole.inputs if value in read],
            values,
            nodes=[node for node in whole if node in nodes],
            initializers=[value for value in whole.initializers.values() if value in read],
            opset_imports=whole.opset_imports,
            name=whole.name,
        )
        ir.save(ir.Model(view, ir_version=model.ir_version, functions=list(model.functions.values())), part)
        yield part


def _ancestors(values: Sequence[ir.Value]) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending = [value.producer() for value in values]
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found.add(node)
            pending += [value.producer() for value in _reads(node)]
    return found


def _reads(node: ir.Node) -> list[ir.Value]:
    """The bodies of If and Loop read values that are no inputs of the node."""
    return [v for inner in ir.traversal.RecursiveGraphIterator([node]) for v in inner.inputs if v is not None]


def work_of(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Return the nodes of a call that a provider must run itself. Bookkeeping counts if that is all."""
    work = [node for node in nodes if node.op_type not in _BOOKKEEPING]
    return work or [node for node in nodes if node.op_type not in ("Identity", "Constant")]


def fusion_problem(optimized: Sequence[ir.Node], wanted: Sequence[str]) -> str | None:
    """Compare the op types that remain of a call with the expected ones."""
    remaining = [node.op_type for node in optimized if node.op_type not in _PLUMBING]
    return None if remaining == list(wanted) else f"expected the ops {list(wanted)}, and {remaining} remain"


def kernel_problem(optimized: Sequence[ir.Node], dtype: str, layout: str) -> str | None:
    """Check the precision and layout that a call's nodes really got."""
    for node in optimized:
        if node.op_type in _BOOKKEEPING:
            continue
        got = _LAYOUTS.get(node.domain, "nchw")
        if layout not in (ANY, got):
            return f"{node.op_type} runs in the layout {got}, not {layout}"
        if dtype not in (ANY, got := _working_dtype(node)):
            return f"{node.op_type} runs in {got}, not {dtype}"
    return None


def _working_dtype(node: ir.Node) -> str:
    """Return the dtype of a node's first input; values that the optimizer made carry none."""
    value = node.inputs[0] if node.inputs else node.outputs[0]
    producer = value.producer()
    if producer is not None and producer.op_type == "Cast":
        return ir.DataType(producer.attributes["to"].as_int()).numpy().name
    if value.dtype is not None:
        return value.dtype.numpy().name
    return "an unknown dtype" if producer in (None, node) else _working_dtype(producer)
