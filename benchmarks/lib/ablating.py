"""Returns one layer of a lowered ONNX file to float, and measures what that helps. It imports no graphcheck.

A layer is a module's own nodes, as the legacy exporter names them. In float it has its exact weights, its
float op and an unrounded result.
"""

from __future__ import annotations

import collections
import copy
import types

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

_UNSIGNED = quantization.QuantType.QUInt8  # signed weights saturate on a CPU without VNNI
_PRODUCTS = ["Conv", "Gemm", "MatMul"]
_COPYING = (
    "Constant",
    "Identity",
    "Reshape",
    "Flatten",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "Slice",
)


def lower(kind, source, target, feeds):
    """Write a float file in a lower precision, with onnxruntime's own tools."""
    if kind == "dynamic":
        quantization.quantize_dynamic(source, target, weight_type=_UNSIGNED)
    elif kind == "static":
        batches = iter([feeds])
        reader = types.SimpleNamespace(get_next=lambda: next(batches, None))
        has_a_mask = "attention_mask" in feeds  # whose fill no grid holds
        ops = _PRODUCTS if has_a_mask else None
        quantization.quantize_static(
            source, target, reader, op_types_to_quantize=ops, activation_type=_UNSIGNED, weight_type=_UNSIGNED
        )
    elif kind == "int4":
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
        quantizer.process()
        onnx.save(quantizer.model.model, target)
    else:
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def errors_without(kind, source, target, feeds, modules):
    """Return the file's output error, and for each module the error that is left when it is in float."""
    exact, low = onnx.load(source), onnx.load(target)
    expected = _run(exact, feeds)

    def error_of(model):
        return float(np.linalg.norm(_run(model, feeds) - expected) / np.linalg.norm(expected))

    left = {}
    for module, nodes in _nodes_by_module(exact, modules).items():
        if kind == "fp16":
            model = _as_in_fp16(exact, nodes)
        else:
            model = (_without_grids if kind == "static" else _with_float_nodes)(low, exact, nodes)
        if model is not None:
            left[module] = error_of(model)
    return error_of(_as_in_fp16(exact, []) if kind == "fp16" else low), left


def _run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, feeds)[0].astype(np.float64)


def _as_in_fp16(exact, in_float):
    """Return a float file that rounds its inputs, and the weights and results of all but some nodes, to fp16.

    That is what a GPU does with an fp16 file. The CPU provider would keep most results in float32.
    """
    model = onnx.shape_inference.infer_shapes(exact)
    graph, weights = model.graph, _weights_of(exact)
    described = [*graph.input, *graph.value_info, *graph.output]
    floats = {each.name for each in described if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    spared = {node.name for node in in_float}
    nodes = []

    def round_into(source, target):
        # Without the copies, onnxruntime would drop the pair of casts.
        nodes.append(helper.make_node("Cast", [source], [f"{target} 1"], to=onnx.TensorProto.FLOAT16))
        nodes.append(helper.make_node("Identity", [f"{target} 1"], [f"{target} 2"]))
        nodes.append(helper.make_node("Identity", [f"{target} 2"], [f"{target} 3"]))
        nodes.append(helper.make_node("Cast", [f"{target} 3"], [target], to=onnx.TensorProto.FLOAT))

    inputs = {each.name for each in graph.input} & floats
    for node in graph.node:
        is_rounded = node.name not in spared and node.op_type not in _COPYING
        for position, name in enumerate(node.input if is_rounded else ()):
            if name in inputs or (name in weights and weights[name].data_type == onnx.TensorProto.FLOAT):
                node.input[position] = f"{name} for {node.name} {position}"
                round_into(name, node.input[position])
        nodes.append(node)
        for position, name in enumerate(node.output if is_rounded else ()):
            if name in floats:
                node.output[position] = f"{name} unrounded"
                round_into(node.output[position], name)
    rounding = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    return helper.make_model(rounding, opset_imports=model.opset_import, ir_version=model.ir_version)


def _nodes_by_module(model, modules):
    """Return each module's own nodes. The exporter writes a.0.b as /a/a.0/b, and its second call as b_1."""
    by_scope = {"": ""}
    for module in modules:
        names = module.split(".")
        scopes = []
        for depth, name in enumerate(names):
            if ".".join(names[: depth + 1]) in modules:  # a list is never called, and so is no scope
                start = depth
                while start and names[start].isdigit():
                    start -= 1
                scopes.append(".".join([*names[start:depth], name]))
        by_scope["/".join(scopes)] = module

    nodes = collections.defaultdict(list)
    for node in model.graph.node:
        scope = "/".join(node.name.split("/")[1:-1])
        module = by_scope.get(scope, by_scope.get(scope.rpartition("_")[0]))
        if module is not None and node.op_type != "Constant":
            nodes[module].append(node)
    return nodes


def _weights_of(model):
    """Return the initializers by name; the exporter reads equal ones through an Identity."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Identity" and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
    return weights


def _exact_copy(weight, graph):
    """Add a float weight to a graph under a name of its own, and return that."""
    added = graph.initializer.add()
    added.CopyFrom(weight)
    added.name = f"exact {len(graph.initializer)}"
    return added.name


def _with_float_nodes(low, exact, nodes):
    """Return a file with these float nodes in place of what was made of them; None if they are in float."""
    weights = _weights_of(exact)
    makers = {name: node for node in low.graph.node for name in node.output}
    stored = {tensor.name for tensor in low.graph.initializer}
    lowered = []
    for node in nodes:
        maker = makers.get(node.output[0])
        has_a_matrix = any(name in weights and len(weights[name].dims) > 1 for name in node.input)
        if has_a_matrix and maker is not None and (maker.op_type != node.op_type):
            lowered.append(node)
    if not lowered:
        return None

    model = copy.deepcopy(low)
    for node in lowered:
        original = copy.deepcopy(node)
        original.name += " in float"
        for position, name in enumerate(node.input):
            if name in weights and (name not in stored or position):
                original.input[position] = _exact_copy(weights[name], model.graph)
        next(other for other in model.graph.node if node.output[0] in other.output).CopyFrom(original)
    return model


def _without_grids(low, exact, nodes):
    """Return a Q/DQ file in which these nodes have exact weights and unrounded results; None if they have."""
    model = copy.deepcopy(low)
    graph, weights = model.graph, _weights_of(exact)
    originals = {node.name: node for node in nodes}
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    results, has_changed = set(), False
    for node in graph.node:
        if node.name in originals:
            results.update(node.output)
            for position, name in enumerate(originals[node.name].input):
                if name in weights and node.input[position] in dequantized:
                    node.input[position] = _exact_copy(weights[name], graph)
                    has_changed = True

    # A Reshape or a pool that follows rounds to the same grid again, so a grid is known by its scale.
    first_users = {}
    for node in graph.node:
        if node.op_type == "QuantizeLinear":
            first_users.setdefault(node.input[1], node)
    scales = {scale for scale, node in first_users.items() if node.input[0] in results}
    for node in graph.node:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.input[1] in scales:
            node.CopyFrom(_unrounded(node, graph))
    del graph.value_info[:]
    return model if has_changed or scales else None


def _unrounded(node, graph):
    """Return what stands for a Q or a DQ in float. A Q still clips, as it may stand for a ReLU too."""
    if node.op_type == "DequantizeLinear":
        return helper.make_node("Identity", node.input[:1], node.output, node.name)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    scale, zero = (float(numpy_helper.to_array(stored[name])) for name in node.input[1:])
    ends = [numpy_helper.from_array(np.float32((level - zero) * scale)) for level in (0, 255)]
    operands = [node.input[0], *(_exact_copy(end, graph) for end in ends)]
    return helper.make_node("Clip", operands, node.output, node.name)
