"""Makes static QDQ files, in int8 and fp8, and plants wrong scales and zero points in them."""

from __future__ import annotations

import copy
import logging

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import planting
import torch
from onnx import helper, numpy_helper, version_converter
from onnxruntime import quantization

_CALIBRATION_BATCHES = 8
_FP8_OPSET, _FP8_IR, _FP8_LARGEST = 21, 10, 448


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, name, x):
        generator = torch.Generator().manual_seed(1)
        picks = (torch.randint(x.numel(), x.shape, generator=generator) for _ in range(_CALIBRATION_BATCHES))
        self.batches = ({name: batch.numpy()} for batch in (x, *(x.flatten()[pick] for pick in picks)))

    def get_next(self):
        return next(self.batches, None)


def quantize(source, target, x, *, per_channel):
    """Per channel with int8 throughout, which is the quantizer's default type, or per tensor with uint8."""
    kind = quantization.QuantType.QInt8 if per_channel else quantization.QuantType.QUInt8
    graph = onnx.load(source).graph
    batches, masked = _Batches(graph.input[0].name, x), set()
    for node in graph.node:  # no grid holds a mask's -inf
        if node.op_type == "Where" or (
            node.op_type in ("Add", "Softmax") and masked.intersection(node.input)
        ):
            masked.update([node.name, *node.output] if node.op_type != "Softmax" else [node.name])
    logging.disable(logging.WARNING)
    quantization.quantize_static(
        source,
        target,
        batches,
        per_channel=per_channel,
        reduce_range=per_channel,
        activation_type=kind,
        weight_type=kind,
        nodes_to_exclude=sorted(masked),
    )
    logging.disable(logging.NOTSET)
    return onnx.load(target)


def _shifted(zero):
    """Half of the range, towards the side that has room."""
    middle = 0 if zero.dtype == np.int8 else 128
    return zero.astype(int) + np.where(zero < middle, 127, -127)


def _one_channel(scale):
    return scale * np.where(np.arange(scale.size) == scale.size // 2, 4, 1) if scale.size > 1 else None


# Whose parameter; its position among the node's inputs; the change; whether only DequantizeLinear gets it.
KINDS = {
    "coarse x32": ("activation", 1, lambda scale: scale * 32, False),
    "coarse x12": ("activation", 1, lambda scale: scale * 12, False),
    "fine /8": ("activation", 1, lambda scale: scale / 8, False),
    "fine /32": ("activation", 1, lambda scale: scale / 32, False),
    "read x2": ("activation", 1, lambda scale: scale * 2, True),
    "zero point": ("activation", 2, _shifted, False),
    "zero point read": ("activation", 2, _shifted, True),
    "weight x2": ("weight", 1, lambda scale: scale * 2, False),
    "weight /2": ("weight", 1, lambda scale: scale / 2, False),
    "weight channel x4": ("weight", 1, _one_channel, False),
}


def places(model, whose, modules):
    """Return each node that first uses an activation's or a weight's scale, with the modules that own it."""
    graph, found = model.graph, {}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    maker = {name: node for node in graph.node for name in node.output}
    varying = {graph.input[0].name}
    for node in graph.node:
        if node.op_type != "Shape" and varying.intersection(node.input):
            varying.update(node.output)
    for node in graph.node:
        if whose == "activation" and node.op_type == "QuantizeLinear" and node.input[0] in varying:
            owners = [maker[node.input[0]]] if node.input[0] in maker else []
        elif whose == "weight" and node.op_type == "DequantizeLinear" and node.input[0] in weights:
            owners = [other for other in graph.node if node.output[0] in other.input]
            owners *= len(weights[node.input[0]].dims) > 1
        else:
            continue
        found.setdefault(node.input[1], (node, {planting.module_of(o, modules) for o in owners} - {None}))
    return [(node, owners) for node, owners in found.values() if owners]


def plant(model, node, kind):
    """Return a copy with one wrong parameter; None where the kind does not apply."""
    _, position, change, only_read = KINDS[kind]
    faulty = onnx.ModelProto()
    faulty.CopyFrom(model)
    tensor = next(t for t in faulty.graph.initializer if t.name == node.input[position])
    old = numpy_helper.to_array(tensor)
    if (new := change(old)) is None:
        return None
    new = numpy_helper.from_array(np.asarray(new).astype(old.dtype), tensor.name + "_read" * only_read)
    if only_read:
        faulty.graph.initializer.append(new)
        for reader in (other for other in faulty.graph.node if node.output[0] in other.input):
            reader.input[position] = new.name
    else:
        tensor.CopyFrom(new)
    return faulty


def in_fp8(source, feeds):
    """Round both operands of each product with a weight to e4m3, scaled by their largest value."""
    model = version_converter.convert_version(onnx.load(source), _FP8_OPSET)
    model.ir_version, graph = max(model.ir_version, _FP8_IR), model.graph
    known = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    products = [n for n in graph.node if n.op_type in ("Conv", "Gemm", "MatMul") and n.input[1] in known]
    tapped, names = copy.deepcopy(model), [*dict.fromkeys(node.input[0] for node in products)]
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    results = onnxruntime.InferenceSession(tapped.SerializeToString()).run(names, feeds)
    weights, nodes, done = {node.input[1] for node in products}, [], set()
    known |= dict(zip(names, results, strict=True))
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored["zero"] = numpy_helper.from_array(np.zeros((), ml_dtypes.float8_e4m3fn), "zero")
    for node in graph.node:
        for position, name in enumerate(node.input[:2] if node in products else ()):
            scale, ints = np.float32(np.abs(known[name]).max() / _FP8_LARGEST), f"{name}_fp8"
            node.input[position], parameters = f"{name}_rounded", [f"{name}_scale", "zero"]
            if name in done:
                continue
            done.add(name)
            stored[parameters[0]] = numpy_helper.from_array(scale, parameters[0])
            if name in weights:
                rounded = (known[name] / scale).astype(ml_dtypes.float8_e4m3fn)
                stored[ints] = numpy_helper.from_array(rounded, ints)
            else:
                nodes.append(helper.make_node("QuantizeLinear", [name, *parameters], [ints], ints))
            nodes.append(helper.make_node("DequantizeLinear", [ints, *parameters], [node.input[position]]))
        nodes.append(node)
    read = {name for node in nodes for name in node.input}
    kept = [tensor for name, tensor in stored.items() if name in read]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, kept))
    return model
