"""Edits the files here into the forms that other tools write. Each function returns a file's content."""

import copy

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

OPS = schema.BuiltinOperator
TYPES = schema.TensorType
ROOM = 2**15  # bytes, for any flatbuffer here
ALIGNMENT = 16


def read(path):
    return flatbuffer_utils.read_model_from_bytearray(bytearray(path.read_bytes()))


def packed(model):
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def add_tensor(model, graph, shape, kind, values=None):
    tensor = schema.TensorT(shape=list(shape), type=kind, hasRank=True)
    if values is not None:
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def node(model, op, inputs, outputs, options=None):
    model.operatorCodes.append(schema.OperatorCodeT(builtinCode=op, deprecatedBuiltinCode=min(op, 127)))
    made = schema.OperatorT(opcodeIndex=len(model.operatorCodes) - 1, inputs=inputs, outputs=outputs)
    if options is not None:
        made.builtinOptions = options
        made.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
    return made


def without_names(path):
    model = read(path)
    flatbuffer_utils.strip_strings(model)
    return packed(model)


def with_ports_reversed(path):
    """TensorFlow lists a graph's ports in any order, and only the signature has the model's."""
    model = read(path)
    model.subgraphs[0].inputs.reverse()
    model.subgraphs[0].outputs.reverse()
    return packed(model)


def with_buffers_appended(path):
    """Large files keep their weights after the flatbuffer."""
    model = read(path)
    appended = b""
    for buffer in model.buffers:
        if buffer.data is not None:
            appended += bytes(-len(appended) % ALIGNMENT)
            buffer.offset, buffer.size = ROOM + len(appended), len(buffer.data)
            appended += bytes(buffer.data)
            buffer.data = None
    return packed(model).ljust(ROOM, b"\0") + appended


def _with_outer_ports(path, kind, last_op):
    model = read(path)
    graph = model.subgraphs[0]
    model.signatureDefs = None
    outer = []
    for index in (*graph.inputs, *graph.outputs):
        outer.append(add_tensor(model, graph, graph.tensors[index].shape, kind))
        if kind == TYPES.UINT8:
            grid = graph.tensors[index].quantization
            shifted = schema.QuantizationParametersT(scale=grid.scale, zeroPoint=[grid.zeroPoint[0] + 128])
            graph.tensors[-1].quantization = shifted
    graph.operators.insert(0, node(model, OPS.QUANTIZE, outer[:1], graph.inputs))
    graph.operators.append(node(model, last_op, graph.outputs, outer[1:]))
    graph.inputs, graph.outputs = outer[:1], outer[1:]
    return packed(model)


def with_uint8_ports(path):
    return _with_outer_ports(path, TYPES.UINT8, OPS.QUANTIZE)


def with_float_ports(path):
    return _with_outer_ports(path, TYPES.FLOAT32, OPS.DEQUANTIZE)


def in_a_loop(path):
    """The second product, which keeps its operand's shape, is the body of a loop that runs once."""
    model = read(path)
    graph = model.subgraphs[0]
    go = add_tensor(model, graph, [], TYPES.BOOL, np.array(True))
    stop = add_tensor(model, graph, [], TYPES.BOOL, np.array(False))
    flag = add_tensor(model, graph, [], TYPES.BOOL)
    products = [each for each in graph.operators if len(each.inputs) == 3]
    inner = products[1]
    operand, result = inner.inputs[0], inner.outputs[0]

    def subgraph(outputs, operators):
        tensors = copy.deepcopy(graph.tensors)
        return schema.SubGraphT(tensors=tensors, inputs=[flag, operand], outputs=outputs, operators=operators)

    model.subgraphs += [subgraph([flag], []), subgraph([stop, result], [inner])]
    options = schema.WhileOptionsT(condSubgraphIndex=1, bodySubgraphIndex=2)
    graph.operators[graph.operators.index(inner)] = node(
        model, OPS.WHILE, [go, operand], [flag, result], options
    )
    return packed(model)


def with_an_empty_constant_for_output(path):
    model = read(path)
    model.signatureDefs = None
    model.subgraphs[0].outputs = [add_tensor(model, model.subgraphs[0], [0, 4], TYPES.FLOAT32)]
    return packed(model)


def with_custom_op(path, builtin, name):
    model = read(path)
    for code in model.operatorCodes:
        if code.builtinCode == getattr(OPS, builtin):
            code.builtinCode = code.deprecatedBuiltinCode = OPS.CUSTOM
            code.customCode = name
    return packed(model)


def with_metadata(path, name, value):
    model = read(path)
    model.metadata.append(schema.MetadataT(name=name, buffer=len(model.buffers)))
    model.buffers.append(schema.BufferT(data=list(value)))
    return packed(model)


def running_sum():
    """Its output is the sum of all inputs so far, which it keeps in a resource variable."""
    main = schema.SubGraphT(tensors=[])
    start = schema.SubGraphT(tensors=[], inputs=[], outputs=[])
    model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[main, start], buffers=[schema.BufferT()])

    def handle_in(graph):
        handle = add_tensor(model, graph, [], TYPES.RESOURCE)
        options = schema.VarHandleOptionsT(container="", sharedName="sum")
        return handle, node(model, OPS.VAR_HANDLE, [], [handle], options)

    handle, finding = handle_in(start)
    zeros = add_tensor(model, start, [4], TYPES.FLOAT32, np.zeros(4, np.float32))
    start.operators = [finding, node(model, OPS.ASSIGN_VARIABLE, [handle, zeros], [])]

    handle, finding = handle_in(main)
    x, before, after = (add_tensor(model, main, [4], TYPES.FLOAT32) for _ in range(3))
    main.inputs, main.outputs = [x], [after]
    main.operators = [
        node(model, OPS.CALL_ONCE, [], [], schema.CallOnceOptionsT(initSubgraphIndex=1)),
        finding,
        node(model, OPS.READ_VARIABLE, [handle], [before]),
        node(model, OPS.ADD, [before, x], [after], schema.AddOptionsT()),
        node(model, OPS.ASSIGN_VARIABLE, [handle, after], []),
    ]
    return packed(model)
