"""Inputs for a `model.onnx` that comes with none: of sizes that it takes, with indices in range."""

from __future__ import annotations

import collections
import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import torch

from graphcheck.errors import InputError
from graphcheck.loading import data_files, failures, look_alikes
from graphcheck.loading.subject import Sample, Subject
from graphcheck.tensors.convert import dtype_name, to_torch

MAX_ELEMENTS = 1 << 30

# (image side, sequence length), in the order in which they are tried.
_SIZES = ((224, 16), (256, 128), (128, 64), (64, 32), (32, 8), (28, 4))
_AUDIO_SAMPLES = 16000
_SMALL_TENSOR = 1024
_PASSES_INDICES_ON = ("Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice")

_MADE_UP = "The inputs were made up"
_MOST_NUMBERS = 8  # in a constant that is a shape or a setting, and no weight

Shapes = dict[str, list[int]]
Feeds = dict[str, np.ndarray]


def read_model(path: Path) -> onnx.ModelProto:
    """Parse an ONNX file, without its external data."""
    with data_files.reading(path, "an ONNX model"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
    if not model.graph.output or not model.opset_import:
        look_alikes.refuse(path)
        raise InputError(f"{path} is truncated, or not an ONNX model.", "save or copy it again.")
    return model


def fed_inputs(model: onnx.ModelProto, path: Path) -> list[onnx.ValueInfoProto]:
    """Return the graph's inputs that have no value of their own."""
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored]
    for value in inputs:
        if value.type.tensor_type.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
            raise InputError(
                f"Input {value.name} of {path} is not a tensor of numbers.",
                "check the part of the graph that takes tensors.",
            )
    return inputs


def interface(model: onnx.ModelProto, path: Path) -> list[onnx.ValueInfoProto]:
    """Return a copy of the inputs as they are declared, which holds on to none of the model."""
    return [onnx.ValueInfoProto.FromString(value.SerializeToString()) for value in fed_inputs(model, path)]


def placeholder(model: onnx.ModelProto, path: Path) -> Sample:
    """Return tensors that take no memory, with the inputs' names, dtypes and likely shapes."""
    inputs = interface(model, path)
    shapes = _likely_shapes(model, inputs)
    return Sample((), {v.name: to_torch(np.zeros((), _dtype(v))).expand(shapes[v.name]) for v in inputs})


def fixed_length(inputs: list[onnx.ValueInfoProto]) -> int | None:
    """Return how many tokens a graph takes, if that is one number."""
    for value in inputs:
        dims = declared(value)
        if value.name == "input_ids" and dims and isinstance(dims[-1], int):
            return dims[-1]
    return None


def check_fit(inputs: list[onnx.ValueInfoProto], path: Path, sample: Sample, origin: str) -> None:
    """Refuse inputs of a dtype or size that the graph does not declare."""
    for value in inputs:
        tensor = sample.kwargs.get(value.name)
        if not isinstance(tensor, torch.Tensor):
            raise InputError(f"{origin} has no tensor for input {value.name} of {path}.", "add one.")
        dims = declared(value)
        sized = not value.type.tensor_type.HasField("shape") or (
            len(dims) == tensor.ndim
            and all(isinstance(dim, str) or dim == size for dim, size in zip(dims, tensor.shape, strict=True))
        )
        if not sized or dtype_name(tensor.dtype) != _dtype(value).name:
            raise InputError(
                f"{origin} gives {value.name} as {dtype_name(tensor.dtype)}{list(tensor.shape)}, "
                f"but {path} takes {_dtype(value).name}{dims}.",
                "give inputs that fit the model.",
            )


def make_up(model: onnx.ModelProto, path: Path) -> Feeds:
    """Draw one sample from numpy's global generator. The model loses its weights."""
    inputs = interface(model, path)
    shapes = _likely_shapes(model, inputs)
    if sum(map(math.prod, shapes.values())) > MAX_ELEMENTS:
        raise InputError(f"The inputs of {path} have over {MAX_ELEMENTS} elements.", "give --inputs FILE.")
    return drawn(inputs, shapes, Uses(model.graph))


def drawn(inputs: list[onnx.ValueInfoProto], shapes: Shapes, uses: Uses) -> Feeds:
    """Draw inputs of these shapes from numpy's global generator."""
    length = max((shape[1] for shape in shapes.values() if len(shape) > 1), default=1)
    return {v.name: np.array(_values(v, shapes[v.name], uses, length), _dtype(v)) for v in inputs}


def adopt(subject: Subject, feeds: Feeds) -> None:
    """Make these made-up inputs the subject's one sample, in place of any earlier guess, and say so."""
    sample = Sample((), {name: to_torch(array) for name, array in feeds.items()})
    subject.samples[:] = [sample]
    subject.made_up = True
    subject.notices[:] = [notice for notice in subject.notices if not notice.startswith(_MADE_UP)]
    subject.notices.append(
        f"{_MADE_UP} ({failures.describe(subject, sample)}); give real ones with --inputs."
    )


def _likely_shapes(model: onnx.ModelProto, inputs: list[onnx.ValueInfoProto]) -> Shapes:
    choices = [shapes_for(inputs, *sizes) for sizes in _SIZES]
    if choices[0] == choices[1]:
        return choices[0]
    _drop_weights(model)
    return next((choice for choice in choices if _infers(model, choice)), choices[0])


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def declared(value: onnx.ValueInfoProto) -> list[int | str]:
    """Return each axis of a value as its size, or else as its name, which may be empty."""
    dims = value.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in dims]


def shapes_for(inputs: list[onnx.ValueInfoProto], side: int, length: int) -> Shapes:
    """Return shapes in which each free side of an image, and each free length, has this size."""
    known: dict[str, int] = {}
    cached = any("past" in value.name for value in inputs)
    leading = {value.name: dim for value in inputs for dim in declared(value)[:1]}
    has_free_batch = any(isinstance(dim, str) for dim in leading.values())

    def size(dim: int | str, axis: int, value: onnx.ValueInfoProto) -> int:
        if isinstance(dim, int):
            return dim
        rank, real = len(declared(value)), _dtype(value).kind not in "biu"
        if cached and axis == rank - 1 and value.name == "attention_mask":
            return 2 * length  # it covers the cached tokens and the new ones
        if "+" in dim:
            return sum(
                int(t) if t.isdigit() else size(t, axis, value) for t in map(str.strip, dim.split("+"))
            )
        # Beside a free batch, a fixed first axis counts layers or directions, as in a recurrent state.
        is_stacked = has_free_batch and rank > 2 and isinstance(leading[value.name], int)
        batch_axis = 1 if is_stacked and leading[value.name] != 1 else 0
        is_batch = axis == batch_axis and rank > 1 and not re.search("seq|len|time", dim)
        if is_batch or "batch" in dim.lower():
            guess = 1
        elif real and rank == 4 and "past" not in value.name:
            guess = 3 if axis == 1 and all(isinstance(d, str) for d in declared(value)[2:]) else side
        else:
            audio = (
                real and axis == rank - 1 and re.search("audio|wav|input_values|samples", value.name + dim)
            )
            guess = _AUDIO_SAMPLES if audio else length
        return known.setdefault(dim, guess) if dim.strip("?") else guess

    return {v.name: [size(dim, axis, v) for axis, dim in enumerate(declared(v))] for v in inputs}


def _drop_weights(model: onnx.ModelProto) -> None:
    """Shape inference copies the model, and needs only the weights' shapes."""
    graph = model.graph
    declared = {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if math.prod(tensor.dims) > _SMALL_TENSOR or tensor.data_location == tensor.EXTERNAL:
            if tensor.name not in declared:
                graph.input.append(
                    onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                )
            del graph.initializer[index]


def _infers(model: onnx.ModelProto, shapes: Shapes) -> bool:
    for value in model.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, shapes.get(value.name, ()), strict=False):
            dim.dim_value = size
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        return True
    return False


def nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield a graph's nodes, each followed by those of its branches and bodies."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_in(attribute.g)


def constants_in(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers and the tensors of Constant nodes, also those of branches and bodies."""
    found = {tensor.name: tensor for tensor in graph.initializer}
    for node in nodes_in(graph):
        for attribute in node.attribute:
            found |= {tensor.name: tensor for tensor in attribute.g.initializer}
            if node.op_type == "Constant" and attribute.HasField("t"):
                found[node.output[0]] = attribute.t
    return found


def whole_numbers(tensor: onnx.TensorProto) -> list[int]:
    """Return the values of a constant of a few integers; nothing for any other."""
    is_whole = tensor.data_type in (tensor.INT64, tensor.INT32)
    if not is_whole or math.prod(tensor.dims) > _MOST_NUMBERS or tensor.data_location == tensor.EXTERNAL:
        return []
    return [int(number) for number in onnx.numpy_helper.to_array(tensor).ravel()]


class Uses:
    """What the graph does with an input."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.dims = {v.name: declared(v) for v in (*graph.value_info, *graph.input)}
        self.constants = constants_in(graph)
        self.dims |= {name: list(tensor.dims) for name, tensor in self.constants.items()}
        self.readers = collections.defaultdict(list)
        for node in nodes_in(graph):
            for position, name in enumerate(node.input):
                self.readers[name].append((node, position))
            if node.op_type in ("DequantizeLinear", "Cast", "Identity") and node.input[0] in self.dims:
                self.dims.setdefault(node.output[0], self.dims[node.input[0]])

    def of(self, name: str) -> list[tuple[onnx.NodeProto, int]]:
        found, names = [], [name]
        seen = {name}
        while names:
            for node, position in self.readers[names.pop()]:
                found.append((node, position))
                if node.op_type in _PASSES_INDICES_ON and position == 0 and node.output[0] not in seen:
                    seen.add(node.output[0])
                    names.append(node.output[0])
        return found

    def awaited(self, name: str) -> int | None:
        """Return the first number that the graph tests this input for, such as a sampling rate."""
        for node, position in self.of(name):
            other = self.constants.get(node.input[1 - position]) if node.op_type == "Equal" else None
            if other is not None and (numbers := whole_numbers(other)):
                return numbers[0]
        return None

    def rows(self, name: str) -> int | None:
        """Return the size of the smallest table that this input indexes."""
        sizes = []
        for node, position in self.of(name):
            if node.op_type in ("Gather", "GatherElements") and position == 1:
                axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
                dims = self.dims.get(node.input[0], [])
                sizes += dims[axis:][:1]
        return min((size for size in sizes if isinstance(size, int) and size), default=None)


def _values(value: onnx.ValueInfoProto, shape: list[int], uses: Uses, length: int) -> object:
    name, dtype = value.name.lower(), _dtype(value)
    if "mask" in name:
        return np.full(shape, not re.search("pad|ignore", name))
    if dtype.kind == "b":
        return np.random.random(shape) < 0.5
    if dtype.kind not in "iu":
        positive = any(node.op_type in ("Log", "Sqrt", "Pow") for node, _ in uses.of(value.name))
        return np.random.uniform(0.5, 1.5, shape) if positive else np.random.standard_normal(shape)
    is_a_setting = math.prod(shape) == 1 and not uses.rows(value.name)
    if is_a_setting and (awaited := uses.awaited(value.name)) is not None:
        return np.full(shape, awaited)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]) % (uses.rows(value.name) or shape[-1] or 1), shape)
    if re.search(r"len(gth)?s?$", name) and not uses.rows(value.name):
        return np.full(shape, length)
    return np.random.randint(
        uses.rows(value.name) or (np.iinfo(dtype).max if dtype.itemsize == 1 else 2), size=shape
    )
