"""Other nodes that mean the same by the ONNX specification, for a kernel that computes one wrongly."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir

from graphcheck.repair import surgery
from graphcheck.repair.bugs.faults import Edited, Fault, Move
from graphcheck.repair.surgery import Editor, Unfit
from graphcheck.tensors.trace import Op

_WIDER = {"float16": ir.DataType.FLOAT, "float32": ir.DataType.DOUBLE}
_WIDER |= dict.fromkeys(("int8", "uint8", "int16", "uint16", "int32"), ir.DataType.INT64)
_IDLE = Op.REARRANGES | Op.MEASURES | Op.CONSTANT


def moves(fault: Fault) -> Iterator[Move]:
    for target in fault.targets[:1]:
        found = filter(None, map(fault.graph.node, fault.nodes(fault.shadow.rows[target].partner)))
        for node in (node for node in found if not (node.domain or fault.graph.kind(node) & _IDLE)):
            if node.output[0] not in fault.tensors:
                continue
            schema: Any = onnx.defs.get_schema(node.op_type, surgery.opset_of(fault.graph.model))
            if schema.has_function or schema.has_context_dependent_function:
                what = f"replaced {node.name} by the nodes that define {node.op_type} in the specification"
                yield Move("expand", what, functools.partial(_expanded, fault, node, schema))
            if (
                first := fault.tensors.get(next(iter(node.input), ""))
            ) is not None and first.dtype.name in _WIDER:
                what = f"computed {node.name} in {_WIDER[first.dtype.name].numpy().name}"
                yield Move("widen", what, functools.partial(_widened, fault, node.name, schema))


def _expanded(fault: Fault, proto: onnx.NodeProto, schema: Any, model: ir.Model) -> Edited:
    opset, tensors = surgery.opset_of(model), fault.tensors

    def port(name: str) -> onnx.ValueInfoProto:
        dtype = onnx.helper.np_dtype_to_tensor_dtype(tensors[name].dtype)
        return onnx.helper.make_tensor_value_info(name, dtype, [None] * len(tensors[name].shape))

    if not all(name in tensors for name in filter(None, proto.input)):
        raise Unfit("the type of one of its operands is not known")
    if schema.has_function:
        version = max(v for v in schema.function_opset_versions if v <= opset)
        body = schema.get_function_with_opset_version(version)
    else:
        version = max(v for v in schema.context_dependent_function_opset_versions if v <= opset)
        types = [(port(n).type if n else onnx.TypeProto()).SerializeToString() for n in proto.input]
        body = schema.get_context_dependent_function_with_opset_version(
            version, proto.SerializeToString(), types
        )
    function, call = onnx.FunctionProto.FromString(body), onnx.NodeProto.FromString(proto.SerializeToString())
    if not function.node:
        raise Unfit("the specification has no definition for these operands")
    function.domain = call.domain = "specification"
    given = {attribute.name for attribute in call.attribute}
    call.attribute.extend(
        a.default_value for n, a in schema.attributes.items() if n not in given and a.default_value.name
    )
    ports, results = [*map(port, dict.fromkeys(filter(None, call.input)))], [*filter(None, call.output)]
    graph = onnx.helper.make_graph(
        [call], "node", ports, [onnx.ValueInfoProto(name=name) for name in results]
    )
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid(call.domain, 1)]
    piece = ir.from_proto(
        onnx.helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=model.ir_version)
    )
    piece.functions[call.domain, call.op_type, ""].opset_imports[""] = opset
    ir.passes.common.InlinePass()(piece)
    del piece.opset_imports[call.domain]
    edit = Editor(model)
    for name, new in zip(
        results, edit.splice(piece, {p.name: edit[p.name] for p in ports}, proto.name), strict=True
    ):
        edit.replace(edit[name], new)
    return Edited(model, [proto.name])


def _widened(fault: Fault, name: str, schema: Any, model: ir.Model) -> Edited:
    edit, node, kind = Editor(model), model.graph.node(name), schema.inputs[0].type_str
    dtype = fault.tensors[node.inputs[0].name].dtype
    for position, value in enumerate(node.inputs):
        if value is not None and schema.inputs[min(position, len(schema.inputs) - 1)].type_str == kind:
            node.replace_input_with(position, edit.cast(value, _WIDER[dtype.name]))
    for position, value in enumerate(node.outputs):
        if value.name and schema.outputs[min(position, len(schema.outputs) - 1)].type_str == kind:
            readers = tuple(value.uses())
            edit.replace(value, edit.cast(value, surgery.dtype_of(dtype)), readers)
            value.type = value.shape = None
    return Edited(model, [name])
