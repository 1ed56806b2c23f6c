"""Reads from a graph what the protocol asks about it: its interface, and the constants of its ops."""

from __future__ import annotations

import math
from collections.abc import Mapping

from graphcheck.graph.file import Graph
from graphcheck.interface.capabilities import Use
from graphcheck.interface.ports import Interface, Origin
from graphcheck.interface.state_links import StateLinks

_LONGEST_LIST = 8  # of sizes or bounds; a longer one is data
_OPS_FOR = {
    Use.SIZE: ("Slice", "Split", "Range", "Min", "Max", "Clip", "Less", "Greater", "Mod", "Div", "Trilu"),
    Use.BOUND: ("Clip", "Min", "Max", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"),
}


def interface_of(graph: Graph, origin: Origin, input_paths: Mapping[str, str] | None) -> Interface:
    """Return a graph's interface; `input_paths` are the exporter's word, if it was exported here."""
    return Interface(
        name=str(graph.given),
        origin=origin,
        inputs=graph.inputs,
        outputs=graph.outputs,
        named_outputs=[name for name in graph.outputs if not _is_named_after_its_op(name, graph)],
        state=StateLinks.by_convention((port.name for port in graph.inputs), graph.outputs),
        input_paths=input_paths,
        windows=_windows(graph),
        part=None if origin is Origin.CONVERTED else graph.path.name,
        gives_last_logits=_gives_last_logits(graph),
    )


def _gives_last_logits(graph: Graph) -> bool:
    """Say whether a decoder declares the logits of one position for a text of any length."""
    texts = [port.shape for port in graph.inputs if port.name in ("input_ids", "inputs_embeds")]
    takes_several = any(shape and len(shape) > 1 and shape[1] != 1 for shape in texts)
    for output in graph.model.graph.output:
        axes = output.type.tensor_type.shape.dim
        if output.name == "logits" and len(axes) == 3:
            return takes_several and axes[1].dim_value == 1
    return False


def _is_named_after_its_op(output: str, graph: Graph) -> bool:
    """Say whether the dynamo exporter made a name up, as it does where nobody chose one."""
    return output in graph.producer and graph.producer[output].name == f"node_{output}"


def _windows(graph: Graph) -> dict[str, int]:
    """Return the inputs and outputs that are buffers of one attention window, each with its length.

    onnxruntime fills such a buffer from its start, and keeps the latest positions in order.
    """
    lengths: dict[str, int] = {}
    for node in graph.every_node():
        if node.op_type != "GroupQueryAttention":
            continue
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        if settings.get("sliding_window_cache"):
            past, present = node.input[3:5], node.output[1:3]
            lengths |= dict.fromkeys((*past, *present), settings.get("local_window_size", 0))
    return lengths


def constants_of(graph: Graph, use: Use) -> list[float]:
    """Return the finite numbers in the short constants that ops read for such a use, each once."""
    numbers = []
    for node in graph.nodes:
        if node.op_type not in _OPS_FOR[use]:
            continue
        for name in filter(None, node.input):
            is_a_long_weight = name in graph.weights and math.prod(graph.weights[name].dims) > _LONGEST_LIST
            array = None if is_a_long_weight else graph.constant(name)
            if array is not None and array.size <= _LONGEST_LIST:
                numbers += array.ravel().tolist()
    return list(
        dict.fromkeys(number for number in numbers if type(number) in (int, float) and math.isfinite(number))
    )
