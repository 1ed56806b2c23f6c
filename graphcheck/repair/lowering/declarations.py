"""Makes a graph that was lowered anew declare all that the given file does, so that it can replace that."""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from graphcheck.graph.file import Graph
from graphcheck.repair.surgery import Editor

_HEADER_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


def declared_like(model: ir.Model, given: Graph) -> ir.Model:
    """Give a model the types, axes and metadata of the given file, and return it.

    Its inputs and outputs must have the file's names already. One of another type gets a cast.
    """
    edit = Editor(model)
    for port in given.model.graph.input:
        if port.name not in given.weights:
            _declare_input(edit, ir.from_proto(port))
    for port in given.model.graph.output:
        _declare_output(edit, ir.from_proto(port))
    _copy_metadata(given.model, model)
    passes.RemoveUnusedOpsetsPass()(model)
    return model


def _declare_input(edit: Editor, port: ir.Value) -> None:
    value = edit[port.name]
    if value.dtype != port.dtype:
        readers = tuple(value.uses())
        in_former_type = edit.cast(value, value.dtype)
        for node, position in readers:
            node.replace_input_with(position, in_former_type)
    _copy_declaration(port, value)


def _declare_output(edit: Editor, port: ir.Value) -> None:
    value = edit[port.name]
    if value.dtype != port.dtype:
        edit.replace(value, edit.cast(value, port.dtype), readers=())
    _copy_declaration(port, edit[port.name])


def _copy_declaration(port: ir.Value, value: ir.Value) -> None:
    value.type = port.type
    value.shape = port.shape
    value.doc_string = port.doc_string
    value.metadata_props.clear()
    value.metadata_props.update(port.metadata_props)


def _copy_metadata(given: onnx.ModelProto, model: ir.Model) -> None:
    for name in _HEADER_FIELDS:
        setattr(model, name, getattr(given, name) or None)
    model.metadata_props.clear()
    model.metadata_props.update({entry.key: entry.value for entry in given.metadata_props})

    model.graph.name = given.graph.name
    model.graph.doc_string = given.graph.doc_string or None
    model.graph.metadata_props.clear()
    model.graph.metadata_props.update({entry.key: entry.value for entry in given.graph.metadata_props})
