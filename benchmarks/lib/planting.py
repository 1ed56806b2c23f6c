"""Plants faults in real exports, for the accuracy benchmark and the tests.

The module of a fault is read from what the exporter recorded, before `strip` removes all of that.
"""

from __future__ import annotations

import ast
import collections
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

_ACTIVATIONS = {
    "Relu": "Elu",
    "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign",
    "Erf": "Tanh",
    "HardSwish": "Relu",
}
_WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Gather", "LayerNormalization", "LSTM")


@dataclass(frozen=True)
class Fault:
    kind: str
    node: str
    module: str


def module_of(node: onnx.NodeProto, modules: set[str]) -> str | None:
    """Return the innermost module that the exporter says a node came from."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            return next((name for name in ast.literal_eval(entry.value)[-2::-1] if name in modules), None)
    if not node.name.startswith("/"):
        return None
    found = ""
    for scope in node.name.split("/")[1:-1]:  # /layer1/layer1.0/conv1/Conv
        inside = [m for m in modules if f".{m}".endswith(f".{scope}") and m.startswith(found) and m != found]
        if not inside:
            return None
        found = min(inside, key=len)
    return found


def _weight(model: onnx.ModelProto, node: onnx.NodeProto) -> onnx.TensorProto | None:
    """Return the float weight that this node alone reads."""
    if node.op_type not in _WEIGHTED:
        return None
    name = node.input[0 if node.op_type == "Gather" else 1]
    tensor = next((t for t in model.graph.initializer if t.name == name), None)
    alone = sum(name in other.input for other in model.graph.node) == 1
    if tensor is None or not alone or tensor.data_type != onnx.TensorProto.FLOAT:
        return None
    return tensor if np.unique(numpy_helper.to_array(tensor).ravel()[:4096]).size > 4 else None


def _on_weight(change: Callable, *, tables: bool = True) -> Callable:
    def plant(model, node, rng):
        tensor = _weight(model, node)
        if tensor is None or (node.op_type == "Gather" and not tables):
            return False
        changed = change(numpy_helper.to_array(tensor).copy(), rng).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
        return True

    return plant


def _negate_row(array, rng):
    rows = array[0] if len(array) == 1 else array
    rows[rng.integers(len(rows))] *= -1
    return array


def _one_nan(array, rng):
    array.flat[rng.integers(array.size)] = np.nan
    return array


def _attribute(node, name):
    return next((a for a in node.attribute if a.name == name), None)


def _pads(model, node, rng):
    """Move all padding to the front, which keeps the shape."""
    pads = _attribute(node, "pads")
    if node.op_type != "Conv" or pads is None or not pads.ints[-1]:
        return False
    half = len(pads.ints) // 2
    pads.ints[:] = [a + b for a, b in zip(pads.ints[:half], pads.ints[half:], strict=True)] + [0] * half
    return True


def _epsilon(model, node, rng):
    if epsilon := _attribute(node, "epsilon"):
        epsilon.f = 1e-3 if epsilon.f < 1e-4 else 1e-2
    return epsilon is not None


def _axis(model, node, rng):
    axis = _attribute(node, "axis")
    if node.op_type != "Softmax" or axis is None:
        return False
    axis.i -= 1
    return True


def _activation(model, node, rng):
    if node.op_type == "Gelu":
        tanh = (form := _attribute(node, "approximate")) and form.s == b"tanh"
        node.ClearField("attribute")
        node.attribute.append(helper.make_attribute("approximate", "none" if tanh else "tanh"))
    elif node.op_type in _ACTIVATIONS:
        node.op_type = _ACTIVATIONS[node.op_type]
    else:
        return False
    return True


KINDS = {
    "scale": _on_weight(lambda array, _: array * 1.001),
    "shuffle": _on_weight(lambda array, rng: rng.permutation(array.ravel()).reshape(array.shape)),
    "fp16": _on_weight(lambda array, _: array.astype(np.float16)),
    # A row of an embedding table that the input never reads would be no fault of this run.
    "negate": _on_weight(_negate_row, tables=False),
    "nan": _on_weight(_one_nan, tables=False),
    "pads": _pads,
    "epsilon": _epsilon,
    "axis": _axis,
    "activation": _activation,
    "five-percent": _on_weight(lambda array, _: array * 1.05),
}


def plant(model, kind, modules, rng, *, where=lambda module: True) -> Fault | None:
    """Plant one fault at a random node whose module is known, and passes `where`."""
    for index in rng.permutation(len(model.graph.node)):
        node = model.graph.node[int(index)]
        module = module_of(node, modules)
        if module is not None and where(module) and KINDS[kind](model, node, rng):
            return Fault(kind, node.name, module)
    return None


def strip(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace every name by a number, and remove all metadata."""
    names = collections.defaultdict(lambda: f"v{len(names)}", {"": ""})

    def clean(graph):
        graph.ClearField("value_info")
        graph.ClearField("metadata_props")
        for value in (*graph.input, *graph.initializer, *graph.output):
            value.name = names[value.name]
            value.ClearField("metadata_props")
        for node in graph.node:
            node.input[:] = [names[name] for name in node.input]
            node.output[:] = [names[name] for name in node.output]
            for field in ("name", "doc_string", "metadata_props"):
                node.ClearField(field)
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    clean(attribute.g)

    clean(model.graph)
    model.ClearField("metadata_props")
    return model
