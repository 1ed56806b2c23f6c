"""Lets a step read its own operand, where the graph gives it another tensor."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.surgery import Editor
from graphcheck.tensors.trace import Traced


def moves(fault: Fault) -> Iterator[Move]:
    """Yield the move, if the alignment found a wrong operand and the graph has the right one too."""
    row = fault.cause.row
    shadow = fault.shadow
    if not (row and row.operand and fault.cause.shadow is shadow):
        return
    operand, wrong_partner = row.operand
    if operand not in shadow.rows:
        return
    right = fault.graph_tensor(operand)
    wrong = shadow.catalog.items[wrong_partner.index]
    if right.shape == wrong.shape:
        readers = fault.span_node_names(row.partner)
        what = f"let {fault.place} read {right.name} in place of {wrong.name}"
        yield Move("connections", what, functools.partial(_reconnect, readers, right=right, wrong=wrong))


def _reconnect(readers: Sequence[str], model: ir.Model, *, right: Traced, wrong: Traced) -> Edited:
    """Return the graph in which these nodes read the right tensor wherever they read the wrong one."""
    editor = Editor(model)
    changed = [wrong.node] if wrong.node else []
    uses = [use for use in editor[wrong.name].uses() if use.node.name in readers]
    for node, position in uses:
        node.replace_input_with(position, editor[right.name])
        changed.append(str(node.name))
    return Edited(model, changed)
