"""Judges a lowered ONNX file against its float original, with onnxruntime, onnx and numpy alone."""

import dataclasses
import math

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

EIGHT_BITS = {TensorProto.INT8, TensorProto.UINT8, TensorProto.INT4, TensorProto.UINT4}
# Each product's family, and the position of its second operand.
PRODUCTS = {
    "Conv": ("Conv", 1),
    "ConvInteger": ("Conv", 1),
    "QLinearConv": ("Conv", 3),
    "Gemm": ("Gemm", 1),
    "QGemm": ("Gemm", 3),
    "MatMul": ("MatMul", 1),
    "MatMulInteger": ("MatMul", 1),
    "MatMulIntegerToFloat": ("MatMul", 1),
    "QLinearMatMul": ("MatMul", 3),
}
# These only move or select values, so what was dequantized before them is still on its grid after them.
MOVES = {"Expand", "Flatten", "Gather", "Identity", "MaxPool", "Reshape", "Slice", "Split", "Squeeze"}
MOVES |= {"Transpose", "Unsqueeze"}


def samples(folder):
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def session(model, options=None):
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def outputs(model, feeds):
    """What onnxruntime gives at its defaults, for a path or a serialized model."""
    runner = session(model)
    return [runner.run(None, feed) for feed in feeds]


def errors(expected, actual):
    """The relative L2 error of all samples pooled, and that of each sample."""
    wrong, whole = np.zeros((2, len(expected)))
    for i, sample in enumerate(zip(expected, actual, strict=True)):
        for reference, value in zip(*sample, strict=True):
            if value.shape != reference.shape:
                raise ValueError(f"an output has shape {value.shape}, not {reference.shape}")
            wrong[i] += np.square(value.astype(np.float64) - reference).sum()
            whole[i] += np.square(reference.astype(np.float64)).sum()
    return math.sqrt(wrong.sum() / whole.sum()), np.sqrt(wrong / whole)


def size(path):
    """The bytes of the file and of its external data."""
    tensors = onnx.load(path, load_external_data=False).graph.initializer
    beside = {entry.value for t in tensors for entry in t.external_data if entry.key == "location"}
    return sum((path.parent / name).stat().st_size for name in {path.name, *beside})


def reads(node):
    """The node's inputs, with every name that its subgraphs read."""
    inner = {name for a in node.attribute for child in a.g.node for name in reads(child)}
    return {*node.input, *inner}


def multiply_adds(node, family, left, right, result):
    if family == "Conv":
        return result.size * math.prod(right[1:])
    transposed = family == "Gemm" and any(a.name == "transA" and a.i for a in node.attribute)
    return result.size * left[0 if transposed else -1]


class Stepper:
    """Runs each node in a session of its own, so that every result is rounded to its declared type.

    Given a whole graph, the CPU provider computes most fp16 nodes in float32 and drops the casts between
    them, which hides the overflows of a GPU. Here each fp16 result is a float16 array before it is read.
    """

    def __init__(self, model):
        self.model = model
        self.weights = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.sessions = {}

    def alone(self, node, feed):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
            for name, value in feed.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        weights = [self.weights[name] for name in reads(node) if name in self.weights]
        model = helper.make_model(
            helper.make_graph([node], "node", inputs, results, weights),
            ir_version=self.model.ir_version,
            opset_imports=self.model.opset_import,
            functions=self.model.functions,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
        return session(model.SerializeToString(), options)

    def values(self, sample):
        values = dict(sample)
        for i, node in enumerate(self.model.graph.node):
            feed = {name: values[name] for name in reads(node) if name in values}
            if i not in self.sessions:
                self.sessions[i] = self.alone(node, feed)
            values.update(zip(filter(None, node.output), self.sessions[i].run(None, feed), strict=True))
        return values

    def outputs(self, feeds):
        return [[values[o.name] for o in self.model.graph.output] for values in map(self.values, feeds)]

    def types(self, values):
        computed = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in values.items()}
        return computed | {name: tensor.data_type for name, tensor in self.weights.items()}

    def low(self, values):
        """The names of the tensors in low precision."""
        types = self.types(values)
        low = {name for name, kind in types.items() if kind in EIGHT_BITS or kind == TensorProto.FLOAT16}
        for node in self.model.graph.node:
            if node.op_type in {"DequantizeLinear", *MOVES} and node.input[0] in low:
                low.update(node.output)
        return low

    def work(self, feeds):
        """The multiply-adds whose two operands are low, and all multiply-adds."""
        cheap = total = 0
        for values in map(self.values, feeds):
            low = self.low(values)
            for node in self.model.graph.node:
                if node.op_type in PRODUCTS:
                    family, second = PRODUCTS[node.op_type]
                    operands = node.input[0], node.input[second]
                    shapes = [values[n].shape if n in values else self.weights[n].dims for n in operands]
                    count = multiply_adds(node, family, *shapes, values[node.output[0]])
                    total += count
                    cheap += count * low.issuperset(operands)
        return cheap, total


@dataclasses.dataclass
class Score:
    given: float
    unseen: float
    worst: float  # of the unseen samples
    on_cpu: float  # of the unseen samples, without real fp16 rounding
    low: float
    size: int


class Judge:
    def __init__(self, original, given, unseen):
        self.given, self.unseen = samples(given), samples(unseen)
        self.expected_given = outputs(original, self.given)
        self.expected_unseen = outputs(original, self.unseen)
        _, self.work = Stepper(onnx.load(original)).work(self.unseen)

    def score(self, path):
        stepper = Stepper(onnx.load(path))
        given, unseen = outputs(path, self.given), outputs(path, self.unseen)
        on_cpu, _ = errors(self.expected_unseen, unseen)
        if TensorProto.FLOAT16 in stepper.types(stepper.values(self.given[0])).values():
            given, unseen = stepper.outputs(self.given), stepper.outputs(self.unseen)
        pooled, each = errors(self.expected_unseen, unseen)
        cheap, total = stepper.work(self.unseen)
        low = cheap / max(total, self.work)  # work that moved into an op unknown here counts as float
        return Score(errors(self.expected_given, given)[0], pooled, each.max(), on_cpu, low, size(path))
