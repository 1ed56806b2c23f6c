"""Writes a reproducer's ONNX graph, in a form that numpy alone can feed."""

from __future__ import annotations

from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import helper

from graphcheck import files
from graphcheck.reproducer.example import Example, storable
from graphcheck.runtime.messages import OWN_DOMAINS

_INLINE_BYTES = 1 << 30  # half of protobuf's limit
# Any part of a model may have these. Exporters fill them with stack traces, paths and lines of source.
_NOTES = ("doc_string", "metadata_props")


def widen_ports(example: Example) -> None:
    """numpy has no bfloat16 or float8, so such inputs and outputs cross as float32, through a Cast."""
    assert example.model is not None
    graph = example.model.graph
    for port in graph.input:
        if port.name in example.inputs and example.inputs[port.name].dtype.isbuiltin != 1:
            narrow, name = port.type.tensor_type.elem_type, port.name
            port.name, port.type.tensor_type.elem_type = f"{name}_float32", onnx.TensorProto.FLOAT
            graph.node.insert(0, helper.make_node("Cast", [port.name], [name], to=narrow))
            example.inputs[port.name] = example.inputs.pop(name)
    expected, port = storable(example.expected), graph.output[example.output or 0]
    if example.expected.dtype.isbuiltin != 1:
        name, port.name, example.expected = port.name, f"{port.name}_float32", expected
        graph.node.append(helper.make_node("Cast", [name], [port.name], to=onnx.TensorProto.FLOAT))
    # A bug report's file should pass onnx.checker, which wants a type for each output.
    if example.model.ByteSize() < _INLINE_BYTES:
        try:
            inferred = onnx.shape_inference.infer_shapes(example.model).graph
        except onnx.shape_inference.InferenceError:  # a shape that the graph declares wrongly may be the bug
            inferred = graph
        types = (v.type.tensor_type for v in (*inferred.output, *inferred.value_info) if v.name == port.name)
        if known := next((each for each in types if each.elem_type), None):
            rank = len(known.shape.dim) if known.HasField("shape") else expected.ndim
            port.CopyFrom(helper.make_tensor_value_info(port.name, known.elem_type, [None] * rank))


def has_custom_ops(model: onnx.ModelProto) -> bool:
    """Say whether a graph has a node that neither onnxruntime nor one of its own functions defines."""
    defined = {*OWN_DOMAINS, *(function.domain for function in model.functions)}
    pending = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while pending:
        node = pending.pop()
        if node.domain not in defined:
            return True
        for attribute in node.attribute:
            pending += attribute.g.node  # of a branch or a loop
    return False


def save_graph(model: onnx.ModelProto, home: Path) -> None:
    """Write `model.onnx`, with large weights in a file beside it. The model loses its notes first."""
    _clear_notes(model)
    if model.ByteSize() < _INLINE_BYTES:
        files.write_atomically(home / "model.onnx", model.SerializeToString(), lambda _: True)
        return
    (home / "model.data").unlink(missing_ok=True)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save_model(copy, home / "model.onnx", save_as_external_data=True, location="model.data")


def _clear_notes(part: Message) -> None:
    """Clear them at any depth: in branches, functions, attributes and tensors."""
    for field in part.DESCRIPTOR.fields:
        if field.name in _NOTES:
            part.ClearField(field.name)
        elif field.message_type is not None:
            inner = getattr(part, field.name)
            if not isinstance(inner, Message):
                for each in inner:
                    _clear_notes(each)
            elif part.HasField(field.name):
                _clear_notes(inner)
