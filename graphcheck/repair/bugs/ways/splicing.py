"""Puts a piece into a graph, in place of the nodes that computed the same results.

The old nodes are not looked for. The readers of each old result get the piece's, and whatever then feeds no
output is dropped. All other nodes stay as they are, under their names.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from graphcheck.repair import surgery
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.tensors.convert import to_numpy


class Spliced(NamedTuple):
    """A graph with a piece in it."""

    model: ir.Model
    replaced: list[str]  # the names of the nodes that the piece made needless


def spliced(
    model: ir.Model,
    piece: ir.Model,
    *,
    inputs: Mapping[str, str],
    outputs: Mapping[str, torch.Tensor],
    module: str,
    tensors: Mapping[str, Any],
) -> Spliced:
    """Return the graph in which a piece computes some of its values.

    Args:
        inputs: The graph's name for each of the piece's inputs.
        outputs: The graph's name for each of the piece's outputs, in order, with what that should be.
        module: The path of the module that the new nodes are named after.
        tensors: What the graph holds on one sample, which gives each value's shape and dtype.
    """
    try:
        piece = surgery.at_opset(piece, surgery.opset_of(model))
    except Unfit:
        if surgery.opset_of(piece) < surgery.opset_of(model):
            raise
        model = surgery.at_opset(model, surgery.opset_of(piece))  # the piece needs its newer opset

    editor = Editor(model)
    old_nodes = [str(node.name) for node in model.graph]
    operands = _operands_for(piece, editor, inputs, tensors)
    needs_more_inputs = any(
        not port.is_initializer() and port.name not in operands for port in piece.graph.inputs
    )
    if needs_more_inputs or len(piece.graph.outputs) != len(outputs):
        raise Unfit("the exporter changed its inputs or outputs")

    old_readers = {name: tuple(editor[name].uses()) for name in outputs}
    prefix = "/" + module.replace(".", "/") if module else ""
    new_results = editor.splice(piece, operands, prefix)
    _replace_results(editor, outputs, new_results, old_readers, tensors)
    surgery.prune(model)
    remaining = {node.name for node in model.graph}
    return Spliced(model, [name for name in old_nodes if name not in remaining])


def _operands_for(
    piece: ir.Model, editor: Editor, inputs: Mapping[str, str], tensors: Mapping[str, Any]
) -> dict[str, ir.Value]:
    """Return the graph's value for each of the piece's inputs, cast to the type that the piece takes."""
    operands = {}
    for port in piece.graph.inputs:
        if port.name not in inputs:
            continue
        name = inputs[port.name]
        value = editor[name]
        if surgery.dtype_of(tensors[name].dtype) != port.dtype:
            value = editor.cast(value, port.dtype)
        operands[port.name] = value
    return operands


def _replace_results(
    editor: Editor,
    outputs: Mapping[str, torch.Tensor],
    new_results: Sequence[ir.Value],
    old_readers: Mapping[str, Sequence[Any]],
    tensors: Mapping[str, Any],
) -> None:
    """Give the readers of each old result the new one, and drop the notes on shapes that this outdates."""
    changed_form = []
    for name, new in zip(outputs, new_results, strict=True):
        old = editor[name]
        right = to_numpy(outputs[name])
        before = tensors.get(name, right)
        old_dtype = surgery.dtype_of(before.dtype)
        new_dtype = surgery.dtype_of(right.dtype)
        # Another width of float is the file's precision, which stays. Any other change of type was the fault.
        if old_dtype != new_dtype and old_dtype.is_floating_point() and new_dtype.is_floating_point():
            new = editor.cast(new, old_dtype)
            new_dtype = old_dtype
        editor.replace(old, new, old_readers[name])
        if before.shape != right.shape or old_dtype != new_dtype:
            changed_form.append(editor[name])
    editor.forget_shapes(changed_form)
