"""Avoids a faulty kernel, by other nodes that mean the same by the ONNX specification.

The specification defines many ops as functions of simpler ones, which can stand in for a node. And a node in
a wider type runs on another kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from graphcheck.repair import surgery
from graphcheck.repair.bugs.fault import Fault
from graphcheck.repair.bugs.moves.move import Edited, Move
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.tensors.trace import Op

_Schema = Any  # `onnx.defs.OpSchema`, whose stubs lack what it says about functions

_WIDER = {
    "float16": ir.DataType.FLOAT,
    "float32": ir.DataType.DOUBLE,
    "int8": ir.DataType.INT64,
    "uint8": ir.DataType.INT64,
    "int16": ir.DataType.INT64,
    "uint16": ir.DataType.INT64,
    "int32": ir.DataType.INT64,
}
_COMPUTES_NOTHING = Op.REARRANGES | Op.MEASURES | Op.CONSTANT
_DOMAIN = "specification"  # of an op's definition, for as long as that is a function of its own


def moves(fault: Fault) -> Iterator[Move]:
    """Yield the moves for each standard node of the faulty span that computes something."""
    target = fault.nearest_target
    if target is None:
        return
    for node in fault.span_nodes(target):
        is_standard = not node.domain
        computes = not fault.graph.kind(node) & _COMPUTES_NOTHING
        if is_standard and computes and node.output[0] in fault.tensors:
            yield from _moves_for_node(fault, node)


def _moves_for_node(fault: Fault, node: onnx.NodeProto) -> Iterator[Move]:
    schema: _Schema = onnx.defs.get_schema(node.op_type, surgery.opset_of(fault.graph.model))
    if schema.has_function or schema.has_context_dependent_function:
        what = f"replaced {node.name} by the nodes that define {node.op_type} in the specification"
        yield Move("expand", what, functools.partial(_expand, node, schema, fault.tensors))

    first_operand = fault.tensors.get(node.input[0]) if node.input else None
    if first_operand is not None and first_operand.dtype.name in _WIDER:
        what = f"computed {node.name} in {_WIDER[first_operand.dtype.name].numpy().name}"
        yield Move("widen", what, functools.partial(_widen, node.name, schema, fault.tensors))


# A node's definition.


def _expand(node: onnx.NodeProto, schema: _Schema, tensors: Mapping[str, Any], model: ir.Model) -> Edited:
    """Return the graph with a node's definition in its place."""
    operands = list(dict.fromkeys(name for name in node.input if name))
    results = [name for name in node.output if name]
    if not all(name in tensors for name in operands):
        raise Unfit("the type of one of its operands is not known")
    ports = {name: _port(name, tensors[name]) for name in operands}

    function = _definition(node, schema, ports, surgery.opset_of(model))
    call = _call_of_definition(node, schema)
    result_ports = [onnx.ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph([call], "node", list(ports.values()), result_ports)
    piece = _with_function_inlined(graph, function, like=model)

    editor = Editor(model)
    new_results = editor.splice(piece, {name: editor[name] for name in operands}, node.name)
    for name, new in zip(results, new_results, strict=True):
        editor.replace(editor[name], new)
    return Edited(model, [node.name])


def _port(name: str, tensor: Any) -> onnx.ValueInfoProto:
    """Return an input with a tensor's dtype and rank, and any sizes."""
    dtype = helper.np_dtype_to_tensor_dtype(tensor.dtype)
    return helper.make_tensor_value_info(name, dtype, [None] * len(tensor.shape))


def _definition(
    node: onnx.NodeProto, schema: _Schema, ports: Mapping[str, onnx.ValueInfoProto], opset: int
) -> onnx.FunctionProto:
    """Return the function that defines a node at an opset. It may depend on the operands' types."""
    if schema.has_function:
        version = _newest(schema.function_opset_versions, up_to=opset)
        serialized = schema.get_function_with_opset_version(version)
    else:
        version = _newest(schema.context_dependent_function_opset_versions, up_to=opset)
        types = []
        for name in node.input:
            operand_type = ports[name].type if name else onnx.TypeProto()
            types.append(operand_type.SerializeToString())
        serialized = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    function = onnx.FunctionProto.FromString(serialized)
    if not function.node:
        raise Unfit("the specification has no definition for these operands")
    function.domain = _DOMAIN
    return function


def _newest(versions: Sequence[int], *, up_to: int) -> int:
    return max(version for version in versions if version <= up_to)


def _call_of_definition(node: onnx.NodeProto, schema: _Schema) -> onnx.NodeProto:
    """Return a copy of a node that calls its definition, with the defaults of its attributes written out."""
    call = onnx.NodeProto.FromString(node.SerializeToString())
    call.domain = _DOMAIN
    given = {attribute.name for attribute in call.attribute}
    for name, attribute in schema.attributes.items():
        has_a_default = bool(attribute.default_value.name)
        if name not in given and has_a_default:
            call.attribute.append(attribute.default_value)
    return call


def _with_function_inlined(graph: onnx.GraphProto, function: onnx.FunctionProto, like: ir.Model) -> ir.Model:
    """Return a graph that calls one function as a model of standard nodes, in the versions of another."""
    opset = surgery.opset_of(like)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(_DOMAIN, 1)]
    proto = helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=like.ir_version)
    piece = ir.from_proto(proto)
    (definition,) = piece.functions.values()
    definition.opset_imports[""] = opset
    ir.passes.common.InlinePass()(piece)
    del piece.opset_imports[_DOMAIN]
    return piece


# A wider type.


def _widen(node_name: str, schema: _Schema, tensors: Mapping[str, Any], model: ir.Model) -> Edited:
    """Return the graph with casts around a node, on each operand and result that has its first one's type."""
    editor = Editor(model)
    node = model.graph.node(node_name)
    type_variable = schema.inputs[0].type_str
    dtype = tensors[node.inputs[0].name].dtype
    for position, operand in enumerate(node.inputs):
        if operand is not None and _type_variable_at(schema.inputs, position) == type_variable:
            node.replace_input_with(position, editor.cast(operand, _WIDER[dtype.name]))
    for position, result in enumerate(node.outputs):
        if result.name and _type_variable_at(schema.outputs, position) == type_variable:
            readers = tuple(result.uses())
            editor.replace(result, editor.cast(result, surgery.dtype_of(dtype)), readers)
            result.type = None
            result.shape = None
    return Edited(model, [node_name])


def _type_variable_at(parameters: Sequence[Any], position: int) -> str:
    """Return a schema's name for a parameter's type, such as "T". Its last parameter may stand for many."""
    return parameters[min(position, len(parameters) - 1)].type_str
