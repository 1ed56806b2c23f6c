"""Runs a torch model as a device would, and returns the ops that the device's tool would dump."""

import copy
import io
import itertools
import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from dumps.vendors import Op

_RESHAPES = {"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
_FUSED_AFTER = {"Conv": {"Relu", "Clip", "Add"}, "MatMul": {"Add"}, "Gemm": {"Relu"}, "Add": {"Relu"}}


def to_half(array):
    with np.errstate(over="ignore"):
        return (
            np.where(array < -65504, -65504, array).astype(np.float16) if array.dtype == np.float32 else array
        )


def eager_ops(model, args, kwargs, style, half):
    """One op for each call of a leaf module; with `half`, weights and results are rounded to float16."""
    model, ops, calls = copy.deepcopy(model), [], itertools.count()
    kinds = {name: type(module).__name__ for name, module in model.named_modules()}
    if half:
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(tensor.half())

    def arrays(values):
        values = values if isinstance(values, tuple | list) else [values]
        found = [value.detach().numpy().copy() for value in values if isinstance(value, torch.Tensor)]
        return [to_half(array) for array in found] if half else found

    def op_name(path):
        if style == "msprobe":
            return f"Module.{path}.{kinds[path]}.forward.{sum(op.module == path for op in ops)}"
        parts = path.split(".")
        scopes = (
            f"{part.replace('_', '')}-{kinds['.'.join(parts[: i + 1])]}" for i, part in enumerate(parts)
        )
        return f"Default_{'_'.join(scopes)}_{kinds[path]}-op{next(calls)}"

    def watch(path, module):
        given = []

        def after(_, __, output):
            if half and isinstance(output, torch.Tensor) and output.is_floating_point():
                output = output.half().float()
            operands = given.pop()
            ops.append(
                Op(op_name(path), kinds[path], operands if style == "msprobe" else [], arrays(output), path)
            )
            return output

        module.register_forward_pre_hook(lambda _, inputs: given.append(arrays(inputs)))
        module.register_forward_hook(after)

    for path, module in model.named_modules():
        if path and not list(module.children()):
            watch(path, module)
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            model(*copy.deepcopy(args), **copy.deepcopy(kwargs))
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
    return ops


def compiled_ops(model, args, kwargs):
    """As a compiler: batch norm folded, activations fused, float16 between ops, no file for a reshape."""
    graph = _export(model, args, kwargs)
    groups = _fuse(graph.graph)
    feeds = [value.numpy() for value in (*args, *kwargs.values())]
    values = dict(zip((value.name for value in graph.graph.input), feeds, strict=False))
    ops = [
        Op(f"trans_Cast_{i}", "Cast", [feed], [to_half(feed)])
        for i, feed in enumerate(feeds)
        if feed.dtype == "f4"
    ]
    values = _run_in_half(graph, groups, values)
    for group in groups:
        if group[-1].op_type not in _RESHAPES:
            made = {name for node in group for name in node.output}
            operands = [
                values[name] for node in group for name in node.input if name in values and name not in made
            ]
            results = [values[name] for name in group[-1].output if name in values]
            name, tensors = "".join(node.name for node in group), [n for n in group[-1].output if n in values]
            ops.append(Op(name, group[0].op_type, operands, results, tensors=tuple(tensors)))
    return [op for op in ops if op.outputs]


class _Flat(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *values):
        split = len(values) - len(self.names)
        output = self.model(*values[:split], **dict(zip(self.names, values[split:], strict=True)))
        return tuple(
            leaf for leaf in torch.utils._pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor)
        )


def _export(model, args, kwargs):
    stream = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        flat = _Flat(model, list(kwargs)).eval()
        torch.onnx.export(flat, (*args, *kwargs.values()), stream, dynamo=False, opset_version=17)
    graph = onnx.load_from_string(stream.getvalue())
    for node in graph.graph.node:
        node.name = node.name.removeprefix("/model")
    return graph


def _fuse(graph):
    """Group the nodes that depend on an input's values; a compiler folds the others."""
    live, groups, ends = {value.name for value in graph.input}, [], {}
    readers = [name for node in graph.node for name in node.input] + [value.name for value in graph.output]
    for node in graph.node:
        fed = [name for name in node.input if name in live]
        if not fed or node.op_type == "Shape":
            continue
        live.update(node.output)
        group = ends.get(fed[0]) if len(fed) == 1 and readers.count(fed[0]) == 1 else None
        if group is None or node.op_type not in _FUSED_AFTER.get(group[-1].op_type, ()):
            groups.append(group := [])
        group.append(node)
        ends[node.output[0]] = group
    return groups


def _run_in_half(model, groups, feeds):
    for weight in model.graph.initializer:
        array = onnx.numpy_helper.to_array(weight)
        weight.CopyFrom(onnx.numpy_helper.from_array(to_half(array).astype(array.dtype), weight.name))
    names = [name for group in groups for name in group[-1].output if name]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    feeds = {name: to_half(feed).astype(feed.dtype) for name, feed in feeds.items()}
    floats = {name for name, array in _run(model, feeds).items() if array.dtype == np.float32}
    nodes = []
    for node in copy.deepcopy(list(model.graph.node)):
        nodes.append(node)
        for slot, name in enumerate(node.output):
            if name in floats:
                node.output[slot] = f"{name} wide"
                nodes.append(onnx.helper.make_node("Cast", [f"{name} wide"], [f"{name} half"], to=10))
                nodes.append(onnx.helper.make_node("Cast", [f"{name} half"], [name], to=1))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return {name: to_half(array) for name, array in (feeds | _run(model, feeds)).items()}


def _run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))
