"""Confirms, by a plain run, what a stock tool is known to break. A layer finding in such a file is fair."""

from __future__ import annotations

import collections
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from architectures.lowering import Feeds

_FILL = -9e3  # a mask is written as -10000, or as something lower still
_FP16_MAX = 65504
_NEEDS_NONZERO = ("Sqrt", "Log", "Reciprocal")


def defect_of(source: Path, lowered: Path, kind: str, feeds: Feeds) -> str | None:
    """Return what the tool did to a tensor of the float file that no such tensor survives, if anything."""
    if kind == "fp16":
        return _mask_over_whole_rows(source, feeds)
    if not kind.startswith("static"):
        return None

    graph = onnx.load(lowered).graph
    constants = {weight.name: weight for weight in graph.initializer}
    steps = {}
    for node in graph.node:
        if node.op_type == "QuantizeLinear" and not constants[node.input[1]].dims:
            steps[node.input[0]] = float(numpy_helper.to_array(constants[node.input[1]]))

    readers = collections.defaultdict(set)
    for node in onnx.load(source).graph.node:
        for name in node.input:
            readers[name].add(node.op_type)

    for name, values in _tensors_of(source, set(steps), feeds).items():
        others = np.abs(values[values > _FILL])
        if values.min() <= _FILL and others.any() and not others.max() >= steps[name] / 2:
            return f"{name} shares one scale with a mask's fill, and all else in it becomes 0"
        if readers[name].intersection(_NEEDS_NONZERO) and 0 < values.min() < steps[name] / 2:
            return f"{name} is rounded to 0 before a root, a logarithm or a division"
    return None


def _mask_over_whole_rows(source: Path, feeds: Feeds) -> str | None:
    """Name a softmax whose rows are masked whole by a fill that swallows the scores, as fp16's cannot."""
    scores = {node.input[0] for node in onnx.load(source).graph.node if node.op_type == "Softmax"}
    for name, values in _tensors_of(source, scores, feeds).items():
        if (values.max(-1) < -_FP16_MAX).any():
            return f"{name} has rows that are all masked, by a fill that fp16 cannot hold"
    return None


def _tensors_of(path: Path, names: set[str], feeds: Feeds) -> dict[str, np.ndarray]:
    """Return those of the named float tensors that a file's nodes compute, in their order."""
    model = onnx.load(path)
    computed = [name for node in model.graph.node for name in node.output if name in names]
    if not computed:
        return {}
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in computed)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    tensors = zip(computed, session.run(None, feeds), strict=True)
    return {name: values for name, values in tensors if values.size}
